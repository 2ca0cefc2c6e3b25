"""Detection of cerebrum that is cut away, resected, lost to an artefact or replaced by a mass."""

from dataclasses import dataclass

import numpy as np

from bregma.compute import Array
from bregma.geometry import Volume, resample
from bregma.geometry.morphology import dilate_mask, erode_mask, extract_largest_component
from bregma.measure.shape import extract_interior
from bregma.preprocessing.atlas import Region
from bregma.preprocessing.brain_preparation import Brain
from bregma.preprocessing.location import describe_location, describe_mask_location
from bregma.preprocessing.template import load_mni_template
from bregma.preprocessing.tissue_segmentation import Tissue

_STRIDE_2 = np.s_[::2, ::2, ::2]
# Relative to grey matter, whose partial volumes with fluid lie above it.
_MAX_VOID_LEVEL = 0.7
# Wider than the sulci and fissures of an atrophic brain.
_OPENING_RADIUS_MM = 6.0
_FACET_COUNT = 30
_LAYER_MM = 2.0
_SHELL_VOXELS = 7  # Deeper voxels lie below the first two layers.
# These and the limits above are heuristic.
_VENTRICLE_MARGIN_MM = 4.0
_MIN_TEMPLATE_VALUE = 0.3
_MIN_WHITE_LEVEL = 1.7
_MAX_WHITE_INTENSITY = 1.2
_RIM_MM = 2.0


@dataclass(frozen=True)
class Defects:
    """The largest defect of each kind, with its sides and lobes.

    `cavity_ml` is a region over 12 mm thick that has no tissue where the template does.
    `lesion_ml` is one that is as dark as grey matter where the template has white.
    `flat_cut_cm2` is the area over which the cerebrum ends in a plane, as after defacing.
    """

    cavity_ml: float
    cavity_location: str
    lesion_ml: float
    lesion_location: str
    flat_cut_cm2: float
    flat_cut_location: str


def find_defects(brain: Brain, regions: Volume, grey_level: float) -> Defects:
    """Find the defects, given each voxel's atlas `Region` and grey matter's level in `brain`."""
    # The deformable transform would shrink the template's tissue away from a defect.
    to_template = brain.to_template.linear
    is_void, cerebrum = (
        brain.image.data < _MAX_VOID_LEVEL * grey_level,
        regions.data >= Region.WHITE,
    )
    coarse = regions.crop_to_box(_STRIDE_2)
    near_ventricles = dilate_mask(
        coarse.with_data(coarse.data == Region.VENTRICLE), _VENTRICLE_MARGIN_MM
    ).data
    search_mask = cerebrum[_STRIDE_2] & ~near_ventricles
    template, white_prior = (
        resample(prior, to_template, onto=coarse.grid, antialias=False).data
        for prior in (load_mni_template(), load_mni_template("wm"))
    )
    is_grey = ~is_void[_STRIDE_2] & (brain.image.data[_STRIDE_2] < (1 + grey_level) / 2)
    cavity = _find_thick_component(
        coarse.with_data(search_mask & is_void[_STRIDE_2] & (template > _MIN_TEMPLATE_VALUE))
    )
    lesion = _find_thick_component(
        coarse.with_data(search_mask & is_grey & (white_prior > _MIN_TEMPLATE_VALUE))
    )
    cut_cm2, cut = _find_flat_cut(regions.with_data(~is_void & cerebrum))
    return Defects(
        cavity.compute_mask_ml(),
        describe_mask_location(cavity, to_template),
        lesion.compute_mask_ml(),
        describe_mask_location(lesion, to_template),
        cut_cm2,
        describe_location(to_template(cut)),
    )


def find_exposed_white(brain: Brain, tissue: Tissue) -> Volume:
    """Find the cerebral white matter within 2 mm of the edge of the brain's mask."""
    # Enhancing vessels, dura and fat are brighter than white matter, thin, or apart from it.
    core = extract_interior(
        (tissue.scale.data > _MIN_WHITE_LEVEL) & (brain.image.data < _MAX_WHITE_INTENSITY)
    )
    white = ~extract_interior(~extract_largest_component(core), border_value=True)
    rim = dilate_mask(brain.mask.with_data(~brain.mask.data), _RIM_MM).data
    return brain.mask.with_data(white & rim & (tissue.regions.data >= Region.WHITE))


def _find_thick_component(mask: Volume) -> Volume:
    """Return the largest connected component of the morphological opening of `mask`."""
    core = erode_mask(mask, _OPENING_RADIUS_MM)
    return dilate_mask(core.with_data(extract_largest_component(core.data)), _OPENING_RADIUS_MM)


def _find_flat_cut(tissue: Volume) -> tuple[float, Array]:
    """Return the largest flat area in square cm on the hull of `tissue`, and its points."""
    from scipy.spatial import ConvexHull

    # The erosion removes stray dura and vessels, which would lift the hull off a cut.
    core = extract_interior(tissue.data)
    interior = extract_interior(core)
    if not interior.any():
        return 0.0, np.empty((0, 3))
    hull = ConvexHull(_find_hull_candidates(core))
    first, second, third = np.moveaxis(hull.points[hull.simplices], 1, 0)
    facet_areas = np.linalg.norm(np.cross(second - first, third - first), axis=1)
    planes = hull.equations[np.argsort(-facet_areas)[:_FACET_COUNT]].astype(np.float32)
    for _ in range(_SHELL_VOXELS - 1):
        interior = extract_interior(interior)
    shell = np.argwhere(core & ~interior).astype(np.float32)
    heights = planes[:, :3] @ shell.T
    limits = [0.01 - planes[:, 3] - count * _LAYER_MM for count in (1, 2)]
    first_layer, two_layers = (
        np.array([np.count_nonzero(row > limit) for row, limit in zip(heights, level, strict=True)])
        / _LAYER_MM
        / 100
        for level in limits
    )
    # A curved surface's cross-section grows linearly with depth from zero, and a cut's from the
    # cut's area, so the first two layers are extrapolated to depth zero.
    areas = 1.5 * first_layer - 0.5 * (two_layers - first_layer)
    in_cut = heights[areas.argmax()] > limits[0][areas.argmax()]
    return max(float(areas.max()), 0.0), tissue.grid.to_world(shell[in_cut])


def _find_hull_candidates(mask: Array) -> Array:
    """Return the indices of the voxels that are the first or last of `mask` along every axis."""
    is_candidate = mask.copy()
    for axis, size in enumerate(mask.shape):
        indices = np.arange(size).reshape([-1 if other == axis else 1 for other in range(3)])
        first, last = (rows.argmax(axis, keepdims=True) for rows in (mask, np.flip(mask, axis)))
        is_candidate &= (indices == first) | (indices == size - 1 - last)
    return np.argwhere(is_candidate)
