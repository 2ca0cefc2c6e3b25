"""Head masks: the separation of a scan's foreground from air by thresholding.

The threshold depends on which error matters. `segment_head` is the fixed definition on which the
mask descriptors are comparable. `segment_tissue` must not include air, because defacing would then
expose the skin. `segment_coarse_head` selects the samples of a registration, so it must be fast
and adapt to any modality or slab.
"""

import numpy as np

from bregma.compute import Array
from bregma.geometry import Volume
from bregma.geometry.filters import gaussian_filter_mm
from bregma.geometry.morphology import compute_distance_map, fill_holes_along_axes
from bregma.measure.brain_volume import WHOLE_BRAIN_RANGE_ML
from bregma.measure.foreground import FOREGROUND_THRESHOLD, estimate_intensity_range

# These constants are heuristic.
_HEAD_SIGMA_MM = 1.0
# The background is constant if this fraction of the voxels equals it, within a relative tolerance.
_MIN_CONSTANT_FRACTION = 0.05
_CONSTANT_TOLERANCE = 1e-4
_PADDING_RIM_MM = (5, 20)
_NOISE_SIGMA_COUNT = 3.5
_MAX_BACKGROUND_SPREAD = 1.5
# The foreground threshold starts at a fraction of the maximum contrast, and is iterated as a
# fraction of the foreground's median contrast.
_INITIAL_CONTRAST_FRACTION, _MEDIAN_CONTRAST_FRACTION, _THRESHOLD_ITERATIONS = 0.05, 0.3, 3


def fill_head_mask(tissue: Array) -> Array:
    """Fill the skull and the cavities of `tissue`, also where the field of view truncates them."""
    return fill_holes_along_axes(tissue, min_axis_count=2)


def segment_head(normalised_image: Volume) -> Volume:
    """Return the head mask of an output of `rescale_intensities`, with its holes filled."""
    smoothed = gaussian_filter_mm(normalised_image, _HEAD_SIGMA_MM)
    return normalised_image.with_data(fill_head_mask(smoothed.data > FOREGROUND_THRESHOLD))


def segment_coarse_head(coarse: Volume) -> tuple[Volume, float, float] | None:
    """Return the foreground mask, the corners' median intensity, and the foreground's median.

    The result is None if `coarse` is constant.
    """
    corner_indices = [[0, min(1, size - 1), -min(2, size), -1] for size in coarse.grid.shape]
    background = float(np.median(np.nan_to_num(coarse.data[np.ix_(*corner_indices)])))
    contrast = np.nan_to_num(np.abs(coarse.data - background))
    if not contrast.any():
        return None
    foreground = contrast >= _INITIAL_CONTRAST_FRACTION * contrast.max()
    for _ in range(_THRESHOLD_ITERATIONS):
        foreground = contrast >= _MEDIAN_CONTRAST_FRACTION * np.median(contrast[foreground])
    return (
        coarse.with_data(foreground),
        background,
        float(np.quantile(coarse.data[foreground], 0.5, method="lower")),
    )


def segment_tissue(scan: Volume) -> tuple[Array, bool]:
    """Return the tissue mask, and whether the background is constant, as after skull stripping.

    The background may be dark, bright or noisy.
    """
    is_finite = np.isfinite(scan.data)
    if not is_finite.any():
        return is_finite, False
    data = np.where(is_finite, scan.data, scan.data[is_finite].min())
    low, high = estimate_intensity_range(scan) or (data.min(), data.max())
    is_end_index = [np.isin(np.arange(size), (0, size - 1)).astype(np.uint8) for size in data.shape]
    is_grid_edge = is_end_index[0][:, None, None] + is_end_index[1][:, None] + is_end_index[2] >= 2
    min_contrast = FOREGROUND_THRESHOLD * (high - min(low, float(np.median(data[is_grid_edge]))))
    # If the grid's edges pass through anatomy, the background is assumed to be dark.
    air_level, noise = _estimate_air_level(data[is_grid_edge], min_contrast) or (low, 0.0)
    tissue = (np.abs(data - air_level) > max(min_contrast, noise)) & (
        data > min(low, air_level) + min_contrast
    )
    is_constant = np.abs(data - air_level) <= _CONSTANT_TOLERANCE * min_contrast
    has_constant_background = bool(is_constant.mean() > _MIN_CONSTANT_FRACTION)
    if (
        not has_constant_background
        or scan.with_data(fill_head_mask(tissue)).compute_mask_ml() < WHOLE_BRAIN_RANGE_ML[1]
    ):
        return tissue, has_constant_background
    # The constant region may be padding around air of another intensity, seen as a uniform rim.
    padding_distance = compute_distance_map(scan.with_data(is_constant))
    if rim := _estimate_air_level(
        data[(padding_distance > _PADDING_RIM_MM[0]) & (padding_distance < _PADDING_RIM_MM[1])],
        min_contrast,
    ):
        min_contrast = max(min_contrast, rim[1])
        tissue &= (data > max(air_level, rim[0]) + min_contrast) | (
            data < min(air_level, rim[0]) - min_contrast
        )
    return tissue, has_constant_background


def _estimate_air_level(values: Array, min_contrast: float) -> tuple[float, float] | None:
    """Return the median and noise bound of `values`, or None if they vary too much to be air."""
    if not values.size:
        return None
    # Noise is estimated from the lower tail, since the neck adds bright values at the edge.
    lower, level, upper = np.percentile(values, (16, 50, 65))
    if upper - lower < _MAX_BACKGROUND_SPREAD * min_contrast:
        return float(level), float(_NOISE_SIGMA_COUNT * (level - lower))
    return None
