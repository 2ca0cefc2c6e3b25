"""A fast, coarse intracranial mask from an MRI of any contrast."""

import numpy as np

from bregma.geometry import Grid, Volume, resample
from bregma.geometry.morphology import (
    compute_distance_map,
    dilate_mask,
    erode_mask,
    extract_largest_component,
    fill_holes_along_axes,
)
from bregma.registration.pyramid import Pyramid

# These are heuristic.
_SPACING_MM = 2.0
_WHOLE_HEAD_MM, _WHOLE_HEAD_ML = 140.0, 1000.0
_MIN_SCALP_AND_SKULL_MM = 8.0
_MIN_CORE_DEPTH_MM = 18.0
_EROSION_RADIUS_MM = 4.0
_CLOSING_RADIUS_MM = 14.0


def find_cranium(mri: Volume) -> Volume | None:
    """Return the intracranial mask, or None if `mri` does not show a whole head."""
    if np.median(mri.grid.spacing * mri.grid.shape) < _WHOLE_HEAD_MM:
        return None
    pyramid = Pyramid(mri, finest_spacing=_SPACING_MM / 2)
    foreground = pyramid.compute_foreground(_SPACING_MM)
    grid: Grid = foreground.grid.with_spacing(_SPACING_MM)
    tissue = resample(foreground, onto=grid).data
    head_mask = Volume(tissue > 0.5, grid)
    if head_mask.compute_mask_ml() < _WHOLE_HEAD_ML:
        return None
    depth = compute_distance_map(Volume(~fill_holes_along_axes(tissue > 0.25), grid))
    # After erosion removes thin connections, the dark skull separates brain from scalp.
    core = erode_mask(head_mask, _EROSION_RADIUS_MM).data & (depth > _MIN_CORE_DEPTH_MM)
    if not core.any():
        return None
    brain = Volume(extract_largest_component(core), grid)
    closed = erode_mask(
        dilate_mask(brain, _CLOSING_RADIUS_MM), _CLOSING_RADIUS_MM - _EROSION_RADIUS_MM - 1
    )
    return brain.with_data(fill_holes_along_axes(closed.data) & (depth > _MIN_SCALP_AND_SKULL_MM))
