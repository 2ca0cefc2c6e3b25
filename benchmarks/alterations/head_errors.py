"""Errors to compose with a right transform between two head scans.

Each takes the brain's (n, 3) points, a size and a random generator. It returns a transform of the
fixed space and, if the error is local, its centre.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bregma import Affine, Grid, Warp
from bregma.geometry.filters import gaussian_filter_voxels
from harness import compute_mean_distance, sample_direction


def create_field_grid(points):
    return Grid.from_points(points, 3.0, margin=60.0)


def create_rigid_error(points, mean_mm, random):
    degrees, shift, size = sample_direction(random), sample_direction(random) * random.random(), 1.0
    for _ in range(6):
        error = Affine.rigid(size * degrees, size * shift, points.mean(axis=0))
        size *= mean_mm / compute_mean_distance(error, Affine.rigid(), points)
    return error, None


def create_uniform_field(points, shift_mm, random):
    grid = create_field_grid(points)
    return Warp(np.broadcast_to(shift_mm * sample_direction(random), (*grid.shape, 3)), grid), None


def create_local_field(points, peak_mm, random):
    """Return a Gaussian displacement that is just wide enough not to fold."""
    grid, centre = create_field_grid(points), random.choice(points)
    sigma_mm = max(15.0, 0.8 * peak_mm)
    profile = np.exp(-((grid.compute_points() - centre) ** 2).sum(axis=-1) / (2 * sigma_mm**2))
    return Warp(profile[..., None] * peak_mm * sample_direction(random), grid), centre


def create_scaling(points, fraction, _):
    return Affine.from_linear(points.mean(axis=0), (1 + fraction) * np.eye(3)), None


def create_shear(points, fraction, random):
    along = sample_direction(random)
    across = np.cross(along, sample_direction(random))
    shear = fraction * np.outer(along, across / np.linalg.norm(across))
    return Affine.from_linear(points.mean(axis=0), np.eye(3) + shear), None


def create_half_turn(points, axis, _):
    return Affine.rigid(180 * np.eye(3)[axis], centre=points.mean(axis=0)), None


def create_random_field(points, mean_mm, random):
    """Return a smooth random field, as a registration with too little regularisation leaves."""
    grid = create_field_grid(points)
    vectors = gaussian_filter_voxels(random.normal(size=(*grid.shape, 3)), 6.0)
    scale = mean_mm / compute_mean_distance(Warp(vectors, grid), Affine.rigid(), points)
    return Warp(scale * vectors, grid), None


def create_twist(points, mean_mm, random):
    """Return a rotation that grows along its own axis, which keeps volume."""
    grid, centre, axis = create_field_grid(points), points.mean(axis=0), sample_direction(random)
    offsets = grid.compute_points() - centre
    vectors = np.cross(axis, offsets) * (offsets @ axis)[..., None]
    scale = mean_mm / compute_mean_distance(Warp(vectors, grid), Affine.rigid(), points)
    return Warp(scale * vectors, grid), None


class ErrorKind(NamedTuple):
    name: str
    create_error: Callable
    sizes: tuple
    is_held_out: bool


def select_kinds(*, is_one_head, model):
    """Return the kinds of error for a pair, whose right transform is of the given `model`."""
    if is_one_head:
        return (
            ErrorKind("rigid error", create_rigid_error, (0.3, 0.6, 2.5, 12), False),
            ErrorKind("uniform field", create_uniform_field, (0.4, 5, 20, 40), False),
            ErrorKind("local field", create_local_field, (0.8, 5, 20, 40), False),
            ErrorKind("scale", create_scaling, (0.005, 0.04, -0.04), False),
            ErrorKind("shear", create_shear, (0.015, 0.09, 0.4), True),
            ErrorKind("half turn", create_half_turn, (2,), True),
            ErrorKind("random field", create_random_field, (0.5, 2.5, 12), True),
            ErrorKind("twist", create_twist, (0.4, 2.5, 12), True),
        )
    if model == "affine":
        return (
            ErrorKind("rigid error", create_rigid_error, (0.5, 6, 12), False),
            ErrorKind("scale", create_scaling, (0.01, 0.12, 0.25, -0.2), False),
            ErrorKind("shear", create_shear, (0.02, 0.4), True),
            ErrorKind("half turn", create_half_turn, (2,), True),
        )
    return (
        ErrorKind("uniform field", create_uniform_field, (0.5, 5, 20), False),
        ErrorKind("local field", create_local_field, (20, 40), False),
        ErrorKind("random field", create_random_field, (0.5, 6, 12), True),
        ErrorKind("twist", create_twist, (12,), True),
    )
