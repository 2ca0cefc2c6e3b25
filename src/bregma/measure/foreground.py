"""The robust intensity range of a scan's foreground, and rescaling to it."""

import numpy as np

from bregma.geometry import Volume
from bregma.measure.background import BACKGROUND_PERCENTILE

FOREGROUND_THRESHOLD = 0.1  # Of the intensity range. Heuristic.
_MAX_SAMPLE_COUNT = 500_000


def estimate_intensity_range(image: Volume) -> tuple[float, float] | None:
    """Return the 1st and 99th percentiles of the voxels above the background, or None if equal.

    The background is the image's lowest level, which is zero unless the file adds an offset.
    """
    values = image.data[image.grid.get_strided_box(_MAX_SAMPLE_COUNT)].astype(np.float64)
    values = values[np.isfinite(values)]
    if values.size:
        values = values[values > np.percentile(values, BACKGROUND_PERCENTILE)]
    if not values.size:
        return None
    low, high = np.percentile(values, (1, 99))
    return (float(low), float(high)) if high > low else None


def rescale_intensities(image: Volume, low: float, high: float) -> Volume:
    """Map `low` to 0 and `high` to 1, with clipping. Missing voxels become NaN."""
    data = image.subtract_level(low)
    if image.data.dtype.kind == "f":
        data[np.isinf(data)] = np.nan
    data *= np.float32(1 / (high - low))
    return image.with_data(np.clip(data, 0, 1, out=data))
