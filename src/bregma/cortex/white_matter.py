"""Segmentation of one hemisphere's white matter, as a level set of spherical topology."""

import numpy as np

from bregma.compute import Array
from bregma.cortex.surfaces import NoSurfaceError, get_side_name
from bregma.cortex.topology import correct_topology
from bregma.geometry import Volume
from bregma.geometry.filters import gaussian_filter_voxels
from bregma.geometry.morphology import compute_distance_map, dilate_mask
from bregma.preprocessing.atlas import Region
from bregma.preprocessing.tissue_segmentation import GREY_WHITE_LEVEL, Tissue
from bregma.types import Side

# All limits in this module are heuristic. Levels are those of `Tissue.ribbon`.
_MIDLINE_MARGIN_MM = 5
_MIN_WHITE_ML = 30
_MIN_CLIPPED_LEVEL = 0.8
_UNSHARP_GAIN = 1.0  # Chosen on one FreeSurfer subject and its simulated rescan.
_PERIVENTRICULAR_MM = 3.9
_HIPPOCAMPUS_MARGIN_MM = 2.5
_REGION_SIGMA_MM = 0.8
_COMMISSURE_MARGIN_MM = 10
_MAX_MIDLINE_CROSSING_MM = 4
_CORE_SIGMA_MM = 1.5
_MIN_CORE_FRACTION = 0.45
_MAX_PROTRUSION_MM = 5
_LEVEL_SET_LIMIT = 0.7
_CORRECTED_VOXEL_VALUE = 0.15


def segment_white_matter(tissue: Tissue, side: Side) -> Volume:
    """Return a level set that is positive in one hemisphere's white matter, ventricles and nuclei.

    After topology correction, the positive voxels are homeomorphic to a ball.
    """
    sign = -1 if side == "lh" else 1
    in_hemisphere = (
        tissue.mask.data
        & (sign * tissue.midline_distance.data > -_MIDLINE_MARGIN_MM)
        & (tissue.regions.data > Region.BRAINSTEM)
    )
    # The intensities decide this, because the network fills in what the atlas leads it to expect.
    if (in_hemisphere & (tissue.scale.data > GREY_WHITE_LEVEL)).sum() < _MIN_WHITE_ML * 1000:
        raise NoSurfaceError(f"The {get_side_name(side)} hemisphere shows almost no white matter.")
    # The right side is mirrored, so that the voxels' diagonal neighbours favour neither.
    box = tissue.mask.with_data(in_hemisphere).find_bounding_box(3)
    mirror = (slice(None, None, -sign), *np.s_[:, :])
    ribbon, regions, midline_distance = (
        volume.crop_to_box(box).crop_to_box(mirror)
        for volume in (tissue.ribbon, tissue.regions, tissue.midline_distance)
    )
    clipped = np.clip(ribbon.data, _MIN_CLIPPED_LEVEL, 2)
    sharpened = clipped + _UNSHARP_GAIN * (clipped - gaussian_filter_voxels(clipped, 1.0))
    level_set = _apply_atlas(sharpened - GREY_WHITE_LEVEL, regions, sign * midline_distance.data)
    core = gaussian_filter_voxels(level_set > 0, _CORE_SIGMA_MM) > _MIN_CORE_FRACTION
    core_distance = compute_distance_map(ribbon.with_data(core), _MAX_PROTRUSION_MM + 2)
    level_set = np.minimum(level_set, (_MAX_PROTRUSION_MM - core_distance) / 2)
    level_set = np.pad(
        np.clip(level_set, -_LEVEL_SET_LIMIT, _LEVEL_SET_LIMIT)[1:-1, 1:-1, 1:-1],
        1,
        constant_values=-_LEVEL_SET_LIMIT,
    )

    corrected = correct_topology(level_set)
    corrected_values = np.where(corrected, _CORRECTED_VOXEL_VALUE, -_CORRECTED_VOXEL_VALUE)
    return ribbon.with_data(
        np.where(corrected == (level_set > 0), level_set, corrected_values).astype(np.float32)
    )


def _apply_atlas(level_set: Array, regions: Volume, lateral_distance: Array) -> Array:
    """Fill the deep structures, and cut off the hindbrain and the other hemisphere."""

    def select_near(radius_mm: float, *selected: Region) -> Array:
        inside = np.isin(np.arange(max(Region) + 1), selected)[regions.data]
        return dilate_mask(regions.with_data(inside), radius_mm).data

    deep = (Region.VENTRICLE, Region.NUCLEI)
    # Unless it is filled, the hippocampus often disconnects the parahippocampal gyrus.
    near_deep = select_near(_PERIVENTRICULAR_MM, *deep)
    near_deep |= select_near(_HIPPOCAMPUS_MARGIN_MM, Region.HIPPOCAMPUS)
    filled = select_near(0, *deep, Region.HIPPOCAMPUS) | near_deep & (regions.data == Region.WHITE)
    excluded = regions.data <= Region.BRAINSTEM
    level_set = np.maximum(level_set, 2 * gaussian_filter_voxels(filled, _REGION_SIGMA_MM) - 1)
    level_set = np.minimum(level_set, 1 - 2 * gaussian_filter_voxels(excluded, _REGION_SIGMA_MM))
    # Cut at the midline only where the hemispheres join; elsewhere one may extend across it.
    near_commissures = select_near(_COMMISSURE_MARGIN_MM, *deep, Region.CALLOSUM, Region.BRAINSTEM)
    max_crossing = np.where(near_commissures, np.float32(-0.5), _MAX_MIDLINE_CROSSING_MM)
    return np.asarray(np.minimum(level_set, (lateral_distance + max_crossing) / 2))
