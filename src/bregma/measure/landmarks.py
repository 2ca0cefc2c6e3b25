"""Target registration error at paired landmarks."""

from dataclasses import dataclass

import numpy as np

from bregma.compute import Array
from bregma.errors import InputError
from bregma.geometry import Points, Transform, Volume
from bregma.geometry.morphology import compute_depth_map

NEAR_LESION_MM = 15.0  # Separates `near_mm` from `far_mm`, as defined in docs/intraop.md.


@dataclass(frozen=True)
class LandmarkError:
    """Target registration errors (TRE), as means except for `tre30_mm`, the 70th percentile.

    `near_mm` and `far_mm` split the landmarks at `NEAR_LESION_MM` from a lesion's boundary.
    """

    landmarks: int
    before_mm: float
    tre_mm: float
    tre30_mm: float
    without_mean_offset_mm: float
    near_mm: float | None
    far_mm: float | None


def compute_landmark_error(
    transform: Transform, fixed: Points, moving: Points, lesion: Volume | None = None
) -> LandmarkError:
    """Compare `transform(fixed)` with `moving`. `lesion` is a mask in the moving space."""
    if len(fixed) != len(moving) or not len(fixed):
        raise InputError(
            "expected pairs of landmarks, "
            f"received {len(fixed)} fixed and {len(moving)} moving points"
        )
    offsets = transform(fixed.coordinates) - moving.coordinates
    errors = np.linalg.norm(offsets, axis=1)
    group_errors: list[float | None] = [None, None]
    if lesion is not None:
        is_near = _compute_boundary_distances(moving.coordinates, lesion) < NEAR_LESION_MM
        group_errors = [
            float(errors[group].mean()) if group.any() else None for group in (is_near, ~is_near)
        ]
    return LandmarkError(
        len(errors),
        float(np.linalg.norm(fixed.coordinates - moving.coordinates, axis=1).mean()),
        float(errors.mean()),
        float(np.percentile(errors, 70)),
        float(np.linalg.norm(offsets - offsets.mean(axis=0), axis=1).mean()),
        *group_errors,
    )


def _compute_boundary_distances(points: Array, mask: Volume) -> Array:
    """Return the distance in mm from each of `points` to the nearest boundary voxel of `mask`."""
    mask = mask.crop_to_box(mask.find_bounding_box())
    depth = compute_depth_map(mask)
    boundary = mask.grid.to_world(
        np.argwhere((depth > 0) & (depth <= mask.grid.spacing.max() + 1e-4))
    )
    return np.array([np.linalg.norm(boundary - point, axis=1).min() for point in points])
