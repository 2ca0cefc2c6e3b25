"""The region of the moving scan that a registration ignores, such as a lesion."""

import numpy as np

from bregma.errors import InputError
from bregma.geometry import Volume, resample_labels, sample_volume
from bregma.geometry.morphology import dilate_mask

# The margin covers partial volume. A wider one discards the tissue that constrains the lesion.
_MARGIN_MM = 1.05
_MIN_INSIDE_FRACTION = 0.9  # Heuristic.
_MAX_BRAIN_FRACTION = 0.4  # Heuristic.


def build_excluded_region(exclude: Volume, scan: Volume, margin_mm: float = _MARGIN_MM) -> Volume:
    """Return the Boolean mask `exclude` with a margin, on the grid of `scan`.

    A mask that is empty or lies outside `scan` raises InputError.
    """
    points = exclude.grid.to_world(np.argwhere(exclude.data))
    if not len(points):
        raise InputError("the mask in `exclude` is empty")
    inside_fraction = sample_volume(
        scan.with_data(np.ones(scan.grid.shape, bool)), points, "nearest"
    ).mean()
    if inside_fraction < _MIN_INSIDE_FRACTION:
        raise InputError(
            f"only {inside_fraction:.0%} of the mask in `exclude` lies within its scan, expected "
            f"at least {_MIN_INSIDE_FRACTION:.0%}. It must be in that scan's world coordinates"
        )
    return dilate_mask(resample_labels(exclude, onto=scan.grid), margin_mm)


def subtract_lesion(brain: Volume, excluded: Volume) -> Volume:
    """Return the mask `brain` without `excluded`, which must cover part of it but not most."""
    is_excluded = resample_labels(excluded, onto=brain.grid).data
    fraction = np.mean(is_excluded[brain.data])
    if not 0 < fraction <= _MAX_BRAIN_FRACTION:
        raise InputError(
            f"expected `exclude` to cover part of the brain, up to {_MAX_BRAIN_FRACTION:.0%}, "
            f"but it covers {fraction:.0%}. It must be in the T1's space, and nonzero in the lesion"
        )
    return brain.with_data(brain.data & ~is_excluded)


def remove_excluded_region(mask: Volume | None, excluded: Volume) -> Volume:
    """Return `mask`, or the whole grid if it is None, without `excluded` and on its grid."""
    inside = True if mask is None else resample_labels(mask.as_mask(), onto=excluded.grid).data
    return excluded.with_data(inside & ~excluded.data)
