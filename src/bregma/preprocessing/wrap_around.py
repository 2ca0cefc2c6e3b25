"""Detection of wrap-around that folds the scalp onto the brain."""

import numpy as np

from bregma.compute import Array
from bregma.geometry import Volume

# Scalp and skull are about this thick, so a field of view with less to spare folds them inward.
_SCALP_MM = 14.0
# Two real heads give 0.29 to 0.71 when folded, and at most 0.09 when only cropped.
_MIN_CORRELATION = 0.2


def find_wrapped_points(scan: Volume, brain_points: Array) -> Array:
    """Return those of (n, 3) `brain_points` that an aliased scalp overlaps.

    After wrap-around, the first and last slices of an axis are neighbours in the head, so their
    fine detail correlates.
    """
    indices = scan.grid.to_index(brain_points)
    is_wrapped = np.zeros(len(indices), bool)
    for axis, (size, spacing) in enumerate(zip(scan.grid.shape, scan.grid.spacing, strict=True)):
        low, high = indices[:, axis] * spacing, (size - 1 - indices[:, axis]) * spacing
        overlap = np.minimum(low + high.min(), high + low.min()) < _SCALP_MM
        if overlap.any() and _correlate_end_slices(scan.data, axis) > _MIN_CORRELATION:
            is_wrapped |= overlap
    return np.asarray(brain_points[is_wrapped])


def _correlate_end_slices(data: Array, axis: int) -> float:
    """Return the correlation of the gradients of the first and last slices, or 0 if one is flat."""
    first, last = (
        np.nan_to_num(np.gradient(np.take(data, index, axis).astype(np.float64))).ravel()
        for index in (0, -1)
    )
    norm = np.linalg.norm(first) * np.linalg.norm(last)
    return float(first @ last / norm) if norm else 0.0
