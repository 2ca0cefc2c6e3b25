"""The change of a lesion's volume under a transform."""

from dataclasses import dataclass

import numpy as np

from bregma.compute import Array
from bregma.geometry import Transform, Volume
from bregma.measure.jacobian import compute_jacobian_determinants


@dataclass(frozen=True)
class LesionVolume:
    """A lesion's volume in the moving scan and in the fixed space.

    Attributes:
        volume_ml: The volume in the moving scan.
        registered_volume_ml: The volume in the fixed space.
        volume_change_percent: The change from the first to the second.
        local_change_percent: That change without the transform's affine scaling of the whole head.
    """

    volume_ml: float
    registered_volume_ml: float
    volume_change_percent: float
    local_change_percent: float


def map_lesion_voxels(lesion: Volume, transform: Transform) -> tuple[Array, Array]:
    """Return the (n, 3) fixed points of the voxels of the mask `lesion`, and their volumes in mL.

    Integrating the Jacobian determinant is accurate for a lesion smaller than a fixed voxel too.
    """
    cropped = lesion.crop_to_box(lesion.find_bounding_box(float(lesion.grid.spacing.max())))
    inverse, inside = transform.inverse().to_warp(cropped.grid), cropped.data
    volumes_ml = compute_jacobian_determinants(inverse)[inside] * cropped.grid.voxel_volume / 1000
    return inverse(cropped.grid.to_world(np.argwhere(inside))), volumes_ml.astype(np.float64)


def measure_lesion_volume(lesion: Volume, transform: Transform) -> LesionVolume:
    """Measure the mask `lesion` of the moving space before and after `transform`."""
    volume_ml = lesion.compute_mask_ml()
    registered_ml = float(map_lesion_voxels(lesion, transform)[1].sum())
    ratio = registered_ml / volume_ml
    local_ratio = ratio * abs(float(np.linalg.det(transform.linear.matrix)))
    return LesionVolume(volume_ml, registered_ml, 100 * (ratio - 1), 100 * (local_ratio - 1))
