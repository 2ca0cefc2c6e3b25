"""A sweep's field of view, including fluid that has the background's value.

An open cavity whose fluid is exactly 0 looks like a deep concavity in the sweep's outline.
"""

import numpy as np

from bregma.compute import Array
from bregma.geometry import Volume, resample
from bregma.geometry.morphology import (
    compute_depth_map,
    dilate_mask,
    erode_mask,
    fill_holes_along_axes,
)

# Set on the 11 real sweeps, none of whose own concavities is filled.
_MIN_DEPTH_MM, _SCREENING_DEPTH_MM = 8.0, 5.5
# Heuristic. The closing's surface sags by 2.5 mm over an opening of 28 mm.
_CLOSING_RADIUS_MM, _SPACING_MM = 40.0, 1.5


def compute_field_of_view(foreground: Volume) -> Array:
    """Return the mask `foreground` with its holes and its concavities over 8 mm deep filled."""
    mask = fill_holes_along_axes(foreground.data)
    strides = np.maximum(np.round(_SPACING_MM / foreground.grid.spacing), 1).astype(int)
    coarse = foreground.crop_to_box(tuple(slice(None, None, stride) for stride in strides))
    # Most sweeps have no concavity, which this cheap hull shows.
    hull = coarse.with_data(fill_holes_along_axes(coarse.data, min_axis_count=1))
    if not (_find_thick_gaps(hull, coarse) & (compute_depth_map(hull) > _SCREENING_DEPTH_MM)).any():
        return mask

    from scipy import ndimage

    grid = coarse.grid.pad_by_margin(_CLOSING_RADIUS_MM + 2 * _SPACING_MM)
    padded = resample(coarse, onto=grid, interpolation="nearest")
    closed = erode_mask(dilate_mask(padded, _CLOSING_RADIUS_MM), _CLOSING_RADIUS_MM)
    box = closed.find_bounding_box(2 * _SPACING_MM)
    closed, padded = closed.crop_to_box(box), padded.crop_to_box(box)
    labels = ndimage.label(gaps := _find_thick_gaps(closed, padded))[0]
    deep_labels = labels[gaps & (compute_depth_map(closed) > _MIN_DEPTH_MM)]
    concavities = dilate_mask(closed.with_data(np.isin(labels, deep_labels)), 3 * _SPACING_MM)
    filled = concavities.with_data(concavities.data & closed.data)
    return np.asarray(mask | (resample(filled, onto=foreground.grid).data > 0.4))


def _find_thick_gaps(hull: Volume, foreground: Volume) -> Array:
    """Return the cores of the parts of `hull` outside `foreground` that are over 3 mm thick."""
    return compute_depth_map(hull.with_data(hull.data & ~foreground.data)) > 1.1 * _SPACING_MM
