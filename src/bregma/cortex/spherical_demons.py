"""Spherical Demons (Yeo et al., IEEE TMI 2010): multiresolution registration of surface maps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bregma.compute import Array
from bregma.geometry import Mesh
from bregma.geometry.meshes.sphere import Icosphere, get_icosphere, project_to_sphere
from bregma.geometry.meshes.sphere_locator import SphereLocator, create_face_cache
from bregma.geometry.meshes.unflip import untangle_sphere

MAP_LEVEL = 6
# Heuristic: the update's smoothing in edge lengths, and its damping relative to the mean.
_FLUID_SIGMA_EDGES = 1.5
_DAMPING = 0.3


@dataclass(frozen=True)
class SphericalDemonsLevel:
    """The settings of one resolution level.

    Attributes:
        level: The icosphere's subdivision level.
        sigma_mm: The smoothing of the maps on the sphere.
        iterations: The number of updates.
        weights: The weight of each channel.
        stiffness: The step of Laplacian smoothing of the displacement per iteration, from 0 to 1.
    """

    level: int
    sigma_mm: float
    iterations: int
    weights: tuple[float, ...]
    stiffness: float


def register_spheres(
    fixed: Array, variance: Array, moving: Array, schedule: Sequence[SphericalDemonsLevel]
) -> Mesh:
    """Return an icosphere whose vertices are moved from `fixed` to their matches in `moving`.

    `fixed`, `variance` and `moving` are (40962, channels) maps on the icosphere of `MAP_LEVEL`.
    Residuals are weighted by the inverse of `variance`. Flipped faces are removed from the result.
    """
    finest, sphere = get_icosphere(MAP_LEVEL), get_icosphere(schedule[0].level)
    warp, maps = sphere.vertices, np.hstack([fixed, variance, moving], dtype=np.float32)
    for settings in schedule:
        coarser, sphere = sphere, get_icosphere(settings.level)
        warp = project_to_sphere(coarser.locate_points(sphere.vertices).interpolate_values(warp))
        smoothed = finest.neighbours.smooth_values(maps, settings.sigma_mm)[: len(warp)]
        target, smoothed_variance, source = map(np.ascontiguousarray, np.split(smoothed, 3, axis=1))
        weights = (np.array(settings.weights) / smoothed_variance).astype(np.float32)
        warp = _optimise_level(sphere, target, source, weights, warp, settings)
    return Mesh(warp, sphere.mesh.faces)


def apply_inverse_warp(points: Array, warp: Mesh, level: int) -> Array:
    """Map `points` from the moving to the fixed sphere, given a `register_spheres` warp."""
    return project_to_sphere(
        SphereLocator(warp)(points).interpolate_values(get_icosphere(level).vertices)
    )


def _optimise_level(
    sphere: Icosphere,
    fixed: Array,
    moving: Array,
    weights: Array,
    warp: Array,
    settings: SphericalDemonsLevel,
) -> Array:
    """Return the vertices of `warp` after one level of symmetric, compositive Demons updates."""
    warp_faces, step_faces = create_face_cache(len(warp)), create_face_cache(len(warp))
    fixed_gradient = sphere.compute_gradient(fixed)
    for _ in range(settings.iterations):
        warped = sphere.locate_points(warp, warp_faces).interpolate_values(moving)
        gradient, residual = (fixed_gradient + sphere.compute_gradient(warped)) / 2, fixed - warped
        numerator = np.einsum("nic,nc->ni", gradient, weights * residual)
        denominator = (
            np.einsum("nic,nic->nc", gradient, gradient) + (residual / sphere.spacing) ** 2
        )
        force = np.column_stack([numerator, np.einsum("nc,nc->n", denominator, weights)])
        force = sphere.neighbours.smooth_values(force, _FLUID_SIGMA_EDGES * sphere.spacing)
        step = force[:, :3] / (force[:, 3:] + _DAMPING * force[:, 3].mean())
        coordinates = sphere.locate_points(sphere.vertices + step, step_faces)
        displacement = coordinates.interpolate_values(warp) - sphere.vertices
        displacement += settings.stiffness * (
            sphere.neighbours.average_neighbours(displacement) - displacement
        )
        warp = project_to_sphere(sphere.vertices + displacement)
    return untangle_sphere(Mesh(warp, sphere.mesh.faces), sphere.neighbours).vertices
