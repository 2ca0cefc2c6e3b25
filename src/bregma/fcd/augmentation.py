"""Random changes of pose and image quality, for training the classifier and testing stability."""

import numpy as np
from scipy.spatial.transform import Rotation

from bregma.compute import Array
from bregma.geometry import Affine, Grid
from bregma.geometry.aligned_resampling import build_linear_matrix
from bregma.geometry.filters import filter_axes, gaussian_filter_voxels

# All ranges are heuristic.
PATCH_SIZE = 64
_CONTROL_POINT_COUNT, _DISPLACEMENT_SD_MM = 5, 0.9
_LEVELS = np.array([0, 0.5, 1, 1.5, 2, 4])
_LEVEL_SDS = np.array([0, 0.06, 0.04, 0.06, 0.03, 0])


def sample_patch_points(centre: Array, rng: np.random.Generator) -> Array:
    """Return the points of a 1 mm cube at `centre`, randomly rotated, mirrored and deformed."""
    axes = Rotation.random(rng=rng).as_matrix() * rng.uniform(0.88, 1.12, 3)
    pose = Affine.from_linear((0, 0, 0), axes * rng.choice((-1, 1)), centre)
    positions = np.linspace(0, _CONTROL_POINT_COUNT - 1, PATCH_SIZE)
    interpolation = build_linear_matrix(positions, _CONTROL_POINT_COUNT)
    shifts = rng.normal(0, _DISPLACEMENT_SD_MM, (*(_CONTROL_POINT_COUNT,) * 3, 3))
    displacement = filter_axes(shifts, [interpolation] * 3)
    return pose(Grid.from_centre(PATCH_SIZE, 1.0).compute_points() + displacement)


def perturb_intensities(scale: Array, rng: np.random.Generator, amplitude: float = 1.0) -> Array:
    """Randomise a tissue scale's sharpness, contrast and noise.

    An `amplitude` of 1 is about the difference between scanners.
    """
    blurred = gaussian_filter_voxels(scale, rng.uniform(0.4, 1, 3))
    scale = scale + amplitude * rng.uniform(-0.7, 0.6) * (blurred - scale)
    scale = np.interp(scale, _LEVELS, _LEVELS + rng.normal(0, amplitude * _LEVEL_SDS))
    noise = gaussian_filter_voxels(
        rng.standard_normal(scale.shape, np.float32), rng.uniform(0.3, 0.9)
    )
    noise *= amplitude * rng.uniform(0, 0.08) / noise.std()
    return np.asarray(scale + noise * np.minimum(scale, 1), np.float32)
