"""Matching of aligned visits in bias field, resolution and contrast.

Every visit is matched to the mean of all, so that none is the reference.

References:
    Lewis and Fox, Correction of differential intensity inhomogeneity in longitudinal MR images,
    NeuroImage, 2004.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bregma.compute import Array
from bregma.errors import InputError
from bregma.geometry import Volume, resample
from bregma.geometry.filters import downsample_volume, gaussian_filter_mm
from bregma.geometry.morphology import compute_depth_map, dilate_mask, fill_from_nearest
from bregma.longitudinal.template import average_images
from bregma.preprocessing.bias_field import correct_bias
from bregma.preprocessing.brain_preparation import WHITE_PERCENTILE
from bregma.preprocessing.tissue_segmentation import estimate_class_means

# Set on simulated visits of the FreeSurfer sample head.
_SMOOTHING_MM = 0.7
_PURE_GRADIENT_PERCENTILE = 30
_BIAS_SPACING_MM, _BIAS_SIGMA_MM, _BIAS_ITERATIONS = 4.0, 10.0, 3
# The remaining constants are heuristic.
_BIAS_MARGIN_MM, _MIN_BIAS_WEIGHT = 40.0, 1e-4
_N4_SPACING_MM = 6.0
_CSF_PERCENTILE, _CSF_DEPTH_FRACTION = 1, 0.15
_MIN_LEVEL_STEP = 0.02
_MIN_INTENSITY = 0.05
_MAX_LOG_RATIO, _OUTLIER_LOG_RATIO = 0.5, 0.1
_FIT_SAMPLE_COUNT, _FIT_ITERATIONS, _OUTLIER_MEDIANS = 200_000, 3, 3.0
# The comparison extends this far beyond the mask, to contain the brain's edge in every visit.
_MASK_MARGIN_MM = 1.5


@dataclass(frozen=True)
class MatchedVisits:
    """Slightly smoothed T1s in which white matter is about 1.

    Attributes:
        images: The matched visits, which are NaN outside `region`.
        region: The voxels in and just around the brain that every visit covers.
        white_weights: Each voxel's weight as pure white matter.
        levels: The intensities of CSF, grey matter and white matter.
        level_offsets: Each visit's deviation from `levels` before matching, with shape (n, 3).
        log_biases: The logarithm of the smooth factor by which each visit exceeds the mean.
    """

    images: list[Volume]
    region: Volume
    white_weights: Volume
    levels: Array
    level_offsets: Array
    log_biases: list[Volume]


def match_t1_visits(images: Sequence[Volume], mask: Volume, coverage: Volume) -> MatchedVisits:
    """Match T1s on one grid, each with a median of 1 in the brain `mask` within `coverage`."""
    from scipy import ndimage

    brain = mask.data & coverage.data
    region = dilate_mask(mask, _MASK_MARGIN_MM).data & coverage.data
    gain = _estimate_common_gain(mask.with_data(average_images([i.data for i in images])), mask)
    visits = [_smooth_image(image.with_data(image.data * gain)) for image in images]
    mean = np.mean(visits, axis=0)
    reference = _smooth_image(mask.with_data(mean))
    gradients = np.gradient(reference)
    slope = np.sqrt(sum(gradient**2 for gradient in gradients))
    # A shift of a boundary changes no voxel whose gradient is zero.
    pure_slope = np.percentile(slope[brain], _PURE_GRADIENT_PERCENTILE) + np.float32(1e-6)
    purity = brain / (1 + np.square(np.square(slope / pure_slope)))
    levels = _estimate_levels(mean, mask.with_data(brain), purity)
    white_weights = mask.with_data(purity * (mean > levels[1:].mean()))
    log_biases = [_estimate_log_bias(visit, mean, white_weights) for visit in visits]
    values = [
        (visit * np.exp(-resample(log_bias, onto=mask.grid).data))[region]
        for visit, log_bias in zip(visits, log_biases, strict=True)
    ]

    # A residual is modelled as blur (second derivatives at two scales), contrast (one offset per
    # tissue) and boundary shift (the slope). The last is kept, and keeps atrophy out of the others.
    hessian = [np.gradient(gradients[a], axis=b)[region] for a in range(3) for b in range(a, 3)]
    blur_basis = np.stack([*hessian, ndimage.laplace(mean)[region]], axis=1)
    tissues = np.stack([np.interp(reference[region], levels, row) for row in np.eye(3)], axis=1)
    anatomy = np.hstack([tissues, tissues * slope[region][:, None]])
    design, target = np.hstack([blur_basis, anatomy]), np.mean(values, axis=0)
    matched, level_offsets = [], []
    for visit_values in values:
        blur = _fit_robustly(design, visit_values - target, brain[region])[: blur_basis.shape[1]]
        deblurred = visit_values - blur_basis @ blur
        offsets = _fit_robustly(anatomy, deblurred - target, purity[region])[: len(levels)]
        data = np.full(region.shape, np.nan, np.float32)
        data[region] = deblurred - tissues @ offsets
        matched.append(mask.with_data(data))
        level_offsets.append(offsets)
    return MatchedVisits(
        matched, mask.with_data(region), white_weights, levels, np.array(level_offsets), log_biases
    )


def match_bias_fields(images: Sequence[Volume], white_weights: Volume) -> list[Volume]:
    """Match scans of any one contrast in gain and bias field, with white matter at 1."""
    is_covered = np.all([np.isfinite(image.data) for image in images], axis=0)
    weights = white_weights.with_data(white_weights.data * is_covered)
    if not weights.data.any():
        raise InputError("the FLAIRs have no white matter in common")
    visits = [_smooth_image(image) for image in images]
    visits = [visit / np.average(visit, weights=weights.data) for visit in visits]
    mean = np.mean(visits, axis=0)
    log_biases = [resample(_estimate_log_bias(v, mean, weights), onto=weights.grid) for v in visits]
    return [
        weights.with_data(np.where(is_covered, visit * np.exp(-log_bias.data), np.nan))
        for visit, log_bias in zip(visits, log_biases, strict=True)
    ]


def _smooth_image(image: Volume) -> Array:
    """Return the smoothed values of `image`, with 0 for missing ones."""
    sigma_mm = _SMOOTHING_MM * float(image.grid.spacing.min())
    return np.nan_to_num(gaussian_filter_mm(image, sigma_mm).data)


def _estimate_common_gain(mean: Volume, mask: Volume) -> Array:
    """Return the factor that removes the bias field of `mean` and makes white matter about 1."""
    signal = mean.with_data(np.where(mask.data, np.nan_to_num(mean.data), 0))
    # The background of `signal` is 0, so `correct_bias` only divides it by the field.
    signal = signal.with_data(np.maximum(signal.data, np.float32(1e-6)))
    corrected = correct_bias(signal, mask, spacing=_N4_SPACING_MM).data
    inside = signal.data > _MIN_INTENSITY
    gain = fill_from_nearest(corrected / signal.data, inside)
    return np.asarray(gain / np.percentile(corrected[inside], WHITE_PERCENTILE), np.float32)


def _estimate_levels(mean: Array, brain: Volume, purity: Array) -> Array:
    """Return the increasing intensities of CSF, grey matter and white matter."""
    _, grey, white = estimate_class_means(mean[brain.data], purity[brain.data])
    depth = compute_depth_map(brain)  # Near the surface, the darkest voxels may be bone.
    csf = np.percentile(mean[depth > _CSF_DEPTH_FRACTION * depth.max()], _CSF_PERCENTILE)
    return np.array([min(csf, grey - _MIN_LEVEL_STEP), grey, max(white, grey + _MIN_LEVEL_STEP)])


def _estimate_log_bias(visit: Array, mean: Array, weights: Volume) -> Volume:
    """Return the smooth part of log(`visit` / `mean`), on a coarse grid with a wide margin."""
    ratio = np.maximum(visit, _MIN_INTENSITY) / np.maximum(mean, _MIN_INTENSITY)
    log_ratio = np.clip(np.log(ratio), -_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    weight, total = (
        downsample_volume(weights.with_data(part), _BIAS_SPACING_MM)
        for part in (weights.data, weights.data * log_ratio)
    )
    grid = weight.grid.pad_by_margin(_BIAS_MARGIN_MM)
    weight, total = (resample(part, onto=grid, interpolation="nearest") for part in (weight, total))
    local_ratio = total.data / np.maximum(weight.data, 1e-9)
    field, inlier_weight = np.zeros(grid.shape, np.float32), weight.data
    # Smoothing the residual again restores what one pass flattens at the brain's surface.
    for _ in range(_BIAS_ITERATIONS):
        residual, density = (
            gaussian_filter_mm(Volume(part, grid), _BIAS_SIGMA_MM).data
            for part in (inlier_weight * (local_ratio - field), inlier_weight)
        )
        field += residual / (density + _MIN_BIAS_WEIGHT)
        # A new lesion is no bias.
        inlier_weight = weight.data / (1 + ((local_ratio - field) / _OUTLIER_LOG_RATIO) ** 4)
    return Volume(field, grid)


def _fit_robustly(design: Array, values: Array, weights: Array) -> Array:
    """Return the coefficients of a weighted linear fit with a Cauchy loss, on a subsample."""
    stride = max(len(values) // _FIT_SAMPLE_COUNT, 1)
    design, values, prior = (a[::stride].astype(np.float64) for a in (design, values, weights))
    weights = prior
    for _ in range(_FIT_ITERATIONS):
        weighted = design.T * weights
        coefficients = np.linalg.lstsq(weighted @ design, weighted @ values)[0]
        errors = np.abs(values - design @ coefficients)
        scale = _OUTLIER_MEDIANS * np.median(errors[prior >= prior.mean()]) + 1e-9
        weights = prior / (1 + (errors / scale) ** 2)
    return np.asarray(coefficients)
