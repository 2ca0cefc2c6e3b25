"""The quality metrics of a registration to a template, and the verdict on them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bregma.compute import Array
from bregma.geometry import Affine, Transform, Volume, Warp, resample, resample_labels
from bregma.geometry.filters import downsample_volume, gaussian_filter_voxels
from bregma.geometry.morphology import dilate_mask, erode_mask
from bregma.measure.jacobian import JacobianStatistics, compute_jacobian_statistics
from bregma.preprocessing.template_registration import StrippedBrain
from bregma.registration.shared_rules import assess_distortion
from bregma.verdict import Status, Verdict

# Pairs are (review, fail), set on three real T1s, a FLAIR, and a T1 with a cut or a lesion.
_MIN_AFFINE_CORRELATION = (0.3, 0.2)  # T1s: from 0.44. The FLAIR: 0.06.
_MIN_CORRELATION = (0.78, 0.69)  # T1s: from 0.86. The FLAIR: 0.62.
_MAX_ANISOTROPY = (1.35, 1.6)  # T1s: up to 1.19.
_MAX_MISSING_PERCENT = (1.0, 5.0)  # Intact: 0. Without the top 3 cm: 7.
_MAX_UNMATCHED_ML = 6.0  # Healthy: under 1.
_MAX_STRAINED_PERCENT = (15.0, 30.0)  # T1s: up to 9.7.
_JACOBIAN_RANGE = (0.02, 60.0)  # T1s: 0.06 to 17.
# The rest are heuristic.
_MAX_OUTSIDE_VIEW_PERCENT = (2.0, 20.0)
_SPACING_MM = 2.0
_CONTRAST_SIGMA_VOXELS, _BIAS_SIGMA_VOXELS = 5.0, 11.0
_INTERIOR_DEPTH_MM = 6.0
_MISSING_DISTANCE_MM = 6.0
_MIN_TISSUE_LEVEL = 0.6
_MAX_DARK_RATIO = 0.72
_OPENING_RADIUS_MM = 3.0
_MIN_VOXEL_COUNT = 1000


@dataclass(frozen=True)
class TemplateQualityMetrics:
    """The metrics behind the verdict on a normalisation. They omit an excluded region.

    Attributes:
        affine_correlation: The correlation of local contrast with the template's inside the brain,
            under the affine transform, which cannot overfit.
        correlation: The same under the whole transform.
        anisotropy: The affine transform's largest scale factor over its smallest.
        outside_view_percent: The template's tissue that lies beyond the scan's field of view.
        missing_percent: The template's tissue that lies in view, but over 6 mm from the brain.
        unmatched_ml: The volume of solid regions that are much darker than the template, or None
            for the affine model.
    """

    affine_correlation: float
    correlation: float
    anisotropy: float
    outside_view_percent: float
    missing_percent: float
    unmatched_ml: float | None


def measure_template_fit(
    template: StrippedBrain,
    brain: StrippedBrain,
    transform: Transform,
    excluded: Volume | None = None,
) -> TemplateQualityMetrics:
    """Measure how well `transform`, from the template to the brain, aligns the two."""
    fixed, moving = (downsample_volume(item.image, _SPACING_MM) for item in (template, brain))
    grid, affine = fixed.grid, transform.linear
    present = resample_labels(brain.mask, affine, onto=grid)
    is_outside = resample(moving.with_data(np.isnan(moving.data)), affine, onto=grid).data > 0.5
    if excluded is not None:
        is_excluded = resample_labels(excluded, onto=moving.grid).data
        moving = moving.with_data(np.where(is_excluded, np.float32(np.nan), moving.data))
        present = present.with_data(
            present.data | resample_labels(excluded, affine, onto=grid).data
        )
    is_missing = ~dilate_mask(present, _MISSING_DISTANCE_MM).data & ~is_outside
    tissue = fixed.data > _MIN_TISSUE_LEVEL
    interior = erode_mask(resample_labels(template.mask, onto=grid), _INTERIOR_DEPTH_MM).data
    after_affine, after = (
        resample(moving, mapping, onto=grid, fill=np.nan).data for mapping in (affine, transform)
    )
    scales = np.linalg.svd(affine.matrix[:3, :3], compute_uv=False)
    return TemplateQualityMetrics(
        _compute_correlation(fixed.data, after_affine, interior),
        _compute_correlation(fixed.data, after, interior),
        float(scales[0] / scales[-1]),
        100 * float(is_outside[tissue].mean()),
        100 * float(is_missing[tissue].mean()),
        None if isinstance(transform, Affine) else _measure_unmatched_ml(fixed, moving, transform),
    )


def _compute_correlation(fixed: Array, moving: Array, region: Array) -> float:
    """Return the correlation of two images in `region`, each without its local mean."""
    region = region & np.isfinite(fixed + moving)
    if np.count_nonzero(region) < _MIN_VOXEL_COUNT:
        return 0.0
    first, second = (
        (image - _compute_local_mean(image, region, _CONTRAST_SIGMA_VOXELS))[region]
        for image in (fixed, moving)
    )
    return float(np.mean(first * second) / (first.std() * second.std() + 1e-9))


def _compute_local_mean(image: Array, region: Array, sigma: float) -> Array:
    total, weight = (
        gaussian_filter_voxels(values, sigma) for values in (np.where(region, image, 0), region)
    )
    return np.asarray(total / (weight + 1e-6))


def _measure_unmatched_ml(fixed: Volume, moving: Volume, transform: Transform) -> float:
    """Measure in the scan's own space, since the deformation shrinks what it cannot match."""
    expected = resample(fixed, transform.inverse(), onto=moving.grid).data
    tissue = (expected > _MIN_TISSUE_LEVEL) & np.isfinite(moving.data)
    ratios = moving.data / np.maximum(expected, _MIN_TISSUE_LEVEL)
    bias = _compute_local_mean(ratios, tissue, _BIAS_SIGMA_VOXELS)
    is_dark = tissue & (ratios < _MAX_DARK_RATIO * bias)
    core = erode_mask(moving.with_data(is_dark), _OPENING_RADIUS_MM)
    return dilate_mask(core, _OPENING_RADIUS_MM).compute_mask_ml()


def measure_local_deformation(warp: Warp, region: Volume) -> JacobianStatistics:
    """Summarise the Jacobian in `region` without the affine scaling, which is the head's size."""
    to_fixed_axes = np.linalg.inv(warp.base.matrix[:3, :3]).T.astype(np.float32)
    return compute_jacobian_statistics(Warp(warp.vectors @ to_fixed_axes, warp.grid), region)


def assess_template_fit(
    metrics: TemplateQualityMetrics, deformation: JacobianStatistics | None
) -> Iterator[Verdict]:
    """Yield a finding for each limit that is exceeded, and the passing ones."""
    lower_limits = [(metrics.affine_correlation, _MIN_AFFINE_CORRELATION, "affine fit")]
    if deformation is not None:
        lower_limits.append((metrics.correlation, _MIN_CORRELATION, "deformation"))
    for value, (review_limit, fail_limit), stage in lower_limits:
        if value < review_limit:
            yield Verdict.from_reason(
                "fail" if value < fail_limit else "review",
                f"After the {stage}, the brain correlates with the template by {value:.2f}, where "
                f"{review_limit} is expected. Either may not be a T1, or the pose may be wrong.",
            )
    upper_limits = (
        (
            metrics.anisotropy,
            _MAX_ANISOTROPY,
            "The brain is stretched {:.2f} times as much along one axis as along another. Part of "
            "it may be missing, or its voxel size may be wrong.",
        ),
        (
            metrics.outside_view_percent,
            _MAX_OUTSIDE_VIEW_PERCENT,
            "About {:.0f}% of the brain lies outside the scan. Its position is extrapolated.",
        ),
        (
            metrics.missing_percent,
            _MAX_MISSING_PERCENT,
            "About {:.0f}% of the template has no brain near it in the scan, as after a cut, a "
            "resection or faulty skull stripping. Give a mask of the missing part in `exclude`.",
        ),
        (
            metrics.unmatched_ml or 0.0,
            (_MAX_UNMATCHED_ML, np.inf),
            "At least {:.0f} mL is much darker than the template, as in a lesion or a very wide "
            "ventricle, which distorts its surroundings. Give a lesion's mask in `exclude`.",
        ),
    )
    for value, (review_limit, fail_limit), message in upper_limits:
        if value > review_limit:
            status: Status = "fail" if value > fail_limit else "review"
            yield Verdict.from_reason(status, message.format(value))
    yield from assess_distortion(deformation, _JACOBIAN_RANGE, _MAX_STRAINED_PERCENT)
    yield Verdict.from_reason(
        "pass", f"The brain correlates with the template by {metrics.correlation:.2f}."
    )
    yield Verdict.from_reason(
        "pass", "A template can't confirm left and right, so they rest on the scan's header."
    )
