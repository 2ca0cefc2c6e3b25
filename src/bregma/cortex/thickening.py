"""Detection of abnormally thick cortex, so that registration does not normalise it away."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import ndimage

from bregma.compute import Array, parallel_map
from bregma.cortex.hemisphere import Hemisphere, build_hemisphere
from bregma.cortex.reconstruction import Cortex
from bregma.geometry import Grid, Volume, sample_volume
from bregma.geometry.filters import downsample_volume, gaussian_filter_voxels
from bregma.geometry.meshes.shape import VertexAdjacency
from bregma.geometry.morphology import compute_distance_map, fill_from_nearest
from bregma.preprocessing.atlas import Region
from bregma.preprocessing.tissue_segmentation import GREY_WHITE_LEVEL, Tissue

# All limits in this module are heuristic. Levels are on the tissue scale.
_MIN_FLATNESS_RATIO = 3.0
_MIN_CONTRALATERAL_RATIO = 1.8
_PATCH_MARGIN_MM = 5.0
_MAX_DISTANCE_MM = 8.0  # Exceeds the margins and any regional thickness.
_MIDLINE_MARGIN_MM = 10.0
_WHITE_FILL_LEVEL = 1.95
_SUBCORTICAL_MARGIN_MM = 4
_MAX_CSF_LEVEL = 0.6
_MAX_SULCUS_LEVEL = 0.9
_MIN_SULCUS_CONTRAST = 0.05
_SULCUS_SIGMA_MM = 1.2
_PATCH_SIGMA_MM = 2.5
_REFERENCE_PERCENTILE = 80
_BORDER_HALF_WIDTH = 0.25
_FLATNESS_SIGMA_MM = 0.9
_RAMP_WIDTH = 0.2
_REGIONAL_SIGMA_MM = 25.0


def remove_thickening(cortex: Cortex) -> Cortex:
    """Return `cortex` rebuilt with the deep part of each thickened patch set to white matter.

    A transform that is estimated from the result leaves the patches visible as residuals.
    """
    excess = estimate_excess_grey(cortex).data
    if not excess.any():
        return cortex

    def blend_to_white(image: Volume, white: float) -> Volume:
        return image.with_data(image.data + excess * (white - image.data))

    brain = replace(cortex.brain, image=blend_to_white(cortex.brain.image, 1.0))
    tissue = replace(
        cortex.tissue,
        scale=blend_to_white(cortex.tissue.scale, _WHITE_FILL_LEVEL),
        ribbon=blend_to_white(cortex.tissue.ribbon, _WHITE_FILL_LEVEL),
    )

    def rebuild_hemisphere(hemisphere: Hemisphere) -> Hemisphere:
        midline_distance = tissue.midline_distance.data[excess > 0]
        if not (
            (midline_distance if hemisphere.side == "rh" else -midline_distance)
            > -_MIDLINE_MARGIN_MM
        ).any():
            return hemisphere
        return build_hemisphere(hemisphere.side, tissue, brain.to_template).align_to_template()

    hemispheres = parallel_map(rebuild_hemisphere, cortex.hemispheres)
    return replace(cortex, brain=brain, tissue=tissue, hemispheres=hemispheres)


def estimate_excess_grey(cortex: Cortex) -> Volume:
    """Return a weight from 0 to 1 for the thickened cortex that would normally be white matter.

    Such voxels are further from CSF and sulcal intensity minima than the regional thickness.
    """
    tissue, scale = cortex.tissue, cortex.tissue.clipped.data

    def compute_distance_to(mask: Array) -> Array:
        return compute_distance_map(tissue.scale.with_data(mask), _MAX_DISTANCE_MM)

    cortical = tissue.mask.data & (
        compute_distance_to(tissue.regions.data < Region.WHITE) > _SUBCORTICAL_MARGIN_MM
    )
    patches = _find_thickened_patches(cortex, cortical)
    if not patches.any():
        return tissue.scale.with_data(np.zeros_like(scale))
    is_sulcal_csf = (scale < _MAX_CSF_LEVEL) | (scale < _MAX_SULCUS_LEVEL) & (
        scale
        < gaussian_filter_voxels(np.minimum(scale, 1), _SULCUS_SIGMA_MM) - _MIN_SULCUS_CONTRAST
    )
    excess_depth = compute_distance_to(is_sulcal_csf) - compute_regional_thickness(
        tissue.scale.grid, cortex.hemispheres
    )
    patch_weight = np.clip(_PATCH_MARGIN_MM + 1 - compute_distance_to(patches), 0, 1)
    return tissue.scale.with_data(patch_weight * np.clip(excess_depth + 1, 0, 1) * cortical)


def _find_thickened_patches(cortex: Cortex, cortical: Array) -> Array:
    """Return the grey matter whose flatness is high both for this brain and for the other side.

    The contralateral test excludes normally thick cortex, such as the insula and the temporal pole.
    """
    scale, to_template = cortex.tissue.clipped, cortex.brain.to_template
    flatness = gaussian_filter_voxels(
        compute_flatness(cortex.tissue)
        * compute_range_membership(scale.data, 0.8, 1.45)
        * cortical,
        _PATCH_SIGMA_MM,
    )
    patches = flatness > _MIN_FLATNESS_RATIO * np.percentile(
        flatness[cortical & (np.abs(scale.data - 1) < 0.3)], _REFERENCE_PERCENTILE
    )
    mirrored = to_template(scale.grid.to_world(np.argwhere(patches))) * (-1, 1, 1)
    coarse = downsample_volume(scale.with_data(flatness), 2.0)
    contralateral = sample_volume(
        coarse.with_data(ndimage.maximum_filter(coarse.data, 5)), to_template.inverse()(mirrored)
    )
    patches[patches] = flatness[patches] > _MIN_CONTRALATERAL_RATIO * contralateral
    return np.asarray(patches)


def compute_flatness(tissue: Tissue) -> Array:
    """Return local homogeneity: 1 for a constant scale, and 0 at the grey-white border's SD."""
    scale = tissue.clipped.data
    border = (tissue.regions.data >= Region.WHITE) & (
        np.abs(scale - GREY_WHITE_LEVEL) < _BORDER_HALF_WIDTH
    )
    local_sd = np.sqrt(
        np.maximum(
            gaussian_filter_voxels(scale**2, _FLATNESS_SIGMA_MM)
            - gaussian_filter_voxels(scale, _FLATNESS_SIGMA_MM) ** 2,
            0,
        )
    )
    return np.asarray(np.maximum(1 - local_sd / np.median(local_sd[border]), 0) ** 3)


def compute_range_membership(scale: Array, low: float, high: float) -> Array:
    """Return a trapezoidal weight that is 1 inside (`low`, `high`) and falls to 0 at both ends."""
    return np.asarray(np.clip(np.minimum(scale - low, high - scale) / _RAMP_WIDTH, 0, 1))


def compute_regional_thickness(grid: Grid, hemispheres: Sequence[Hemisphere]) -> Array:
    """Return the smoothed cortical thickness in mm at the pial vertex closest to each voxel."""
    thickness = np.zeros(grid.shape, np.float32)
    for hemisphere in hemispheres:
        voxels = grid.round_indices(grid.to_index(hemisphere.pial.vertices))
        thickness[tuple(voxels.T)] = VertexAdjacency(hemisphere.white).smooth_values(
            hemisphere.thickness, _REGIONAL_SIGMA_MM, hemisphere.cortex
        )
    return fill_from_nearest(thickness, thickness > 0)
