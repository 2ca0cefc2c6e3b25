"""The background level of a scan, and the padding that marks voxels without data."""

import numpy as np

from bregma.compute import Array
from bregma.geometry import Volume
from bregma.geometry.morphology import fill_holes_along_axes

# Both are heuristic.
BACKGROUND_PERCENTILE = 0.5
MAX_PADDING_INTENSITY = 1e-4  # in an image that is normalised to 0-1


def estimate_background_level(image: Volume) -> np.float64:
    """Return the lowest level of `image`, which is zero unless the file adds an offset."""
    values = image.data[::3, ::3, ::3]
    values = values[np.isfinite(values)]
    return np.float64(np.percentile(values, BACKGROUND_PERCENTILE) if values.size else np.nan)


def find_acquired_voxels(data: Array) -> Array:
    """Return the complement of the padding left by cropping, resampling or skull stripping.

    Padding is zero, the minimum or not finite. Such voxels count as acquired where data enclose
    them, as in a dark cavity.
    """
    return fill_holes_along_axes(np.isfinite(data) & (data != 0) & (data != np.nanmin(data)))
