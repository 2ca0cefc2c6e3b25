"""A3PreCore: transfer of a T1's brain mask to a FLAIR by whole-head rigid registration."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bregma.compute import run_concurrently
from bregma.errors import InputError
from bregma.geometry import Affine, Volume, resample_labels, sample_volume
from bregma.geometry.morphology import dilate_mask
from bregma.measure.brain_volume import MIN_BRAIN_ML
from bregma.measure.masks import MaskDescription, describe_mask
from bregma.preprocessing.bias_field import correct_bias
from bregma.preprocessing.brain_extraction import estimate_head_pose, extract_brain
from bregma.preprocessing.contrast import compute_white_to_grey_ratio
from bregma.preprocessing.coverage import find_unmasked_brain
from bregma.preprocessing.location import describe_location
from bregma.preprocessing.template import load_mni_template
from bregma.progress import track_stage
from bregma.registration.linear import LinearFit, register_linear
from bregma.registration.pyramid import sample_mask_points
from bregma.registration.quality_metrics import HeadQualityMetrics, compute_quality_metrics
from bregma.registration.quality_rules import assess_head_registration
from bregma.result import Result
from bregma.verdict import Verdict
from bregma.workflows.inputs import track_inputs
from bregma.workflows.qc import assess_brain_volume

_MAX_DILATION_MM = 50.0
# (review, fail). Four real pairs whose T1 covers the brain have an unseen fraction of 0.
_MAX_UNSEEN_FRACTION = (0.005, 0.05)
# (review, fail). Those pairs have up to 3.3 mL.
_MAX_UNMASKED_ML = (6.0, 50.0)
# Their excess lies at the skull base, so the limit above the commissures is lower.
_MAX_UPPER_UNMASKED_ML = 2.5
# Heuristic limits on the agreement between the T1's mask and the template's brain.
_MIN_TEMPLATE_DICE = 0.7
_MAX_TEMPLATE_OFFSET_MM = 8.0
# White matter is brighter than grey matter in a T1.
_MIN_T1_WHITE_TO_GREY_RATIO = 1.0
# Heuristic: the scans are suspected of being swapped if the FLAIR's ratio is higher by this much.
_SWAP_RATIO_MARGIN = 0.01
_BIAS_SPACING_MM = 7.0
_TEMPLATE_BRAIN_THRESHOLD = 0.2
_TEMPLATE_SAMPLE_COUNT = 20_000
_CENTROID_SAMPLE_COUNT = 4000


@dataclass(frozen=True)
class BrainMaskMetrics:
    """Metrics that compare the inputs with a template brain registered to the T1.

    `mask_to_template_mm` is the distance between their centroids, within the T1's field of view.
    `unseen_fraction` is the fraction of the FLAIR's brain outside the T1's field of view.
    `unmasked_ml` is a lower bound on the FLAIR's brain tissue outside the mask, and
    `upper_unmasked_ml` is its part above the AC-PC plane. Each `_location` names sides and lobes,
    and is empty if there is nothing to locate.
    """

    t1_white_to_grey_ratio: float
    flair_white_to_grey_ratio: float
    mask_to_template_dice: float
    mask_to_template_mm: float
    unseen_fraction: float
    unseen_location: str
    unmasked_ml: float
    upper_unmasked_ml: float
    unmasked_location: str


@dataclass(frozen=True)
class MaskTransfer(Result):
    """The result of `transfer_mask`.

    Attributes:
        mask: The brain mask on the FLAIR's grid.
        transform: The rigid transform from FLAIR points to T1 points.
        t1_mask: The provided or extracted brain mask of the T1.
        verdict: The status and its reasons.
        description: The descriptors of `mask`, such as its volume.
        evidence: The quality metrics of the registration.
        brain: The metrics of tissue contrast and brain coverage.
    """

    mask: Volume
    transform: Affine
    t1_mask: Volume
    verdict: Verdict
    description: MaskDescription
    evidence: HeadQualityMetrics
    brain: BrainMaskMetrics


@track_inputs
def transfer_mask(
    t1: Volume, flair: Volume, t1_mask: Volume | None = None, *, dilation: float = 0.0
) -> MaskTransfer:
    """Transfer the T1's brain mask to a FLAIR of the same subject by rigid registration."""
    check_dilation(dilation)
    provided_mask = None if t1_mask is None else _validate_brain_mask(t1_mask.as_mask(), t1)
    with track_stage("Extracting the brain"):
        template_pose = estimate_head_pose(t1)
        brain_mask = provided_mask or _validate_brain_mask(extract_brain(t1, template_pose), t1)
    with track_stage("Correcting bias"):
        corrected = correct_bias(t1, brain_mask, spacing=_BIAS_SPACING_MM)
    with track_stage("Searching for the pose"):
        fit = register_linear(flair, corrected)
    del corrected  # `fit` holds its pyramid, which is far smaller for a fine scan.
    with track_stage("Carrying the mask"):
        mask = dilate_mask(resample_labels(brain_mask, fit.transform, onto=flair.grid), dilation)
    with track_stage("Checking"):
        metrics, evidence, description = run_concurrently(
            lambda: _compute_brain_mask_metrics(fit, brain_mask, template_pose),
            lambda: compute_quality_metrics(fit, fit.transform),
            lambda: describe_mask(mask, flair),
        )
        alignment_verdict = assess_head_registration(
            evidence, fit.transform, require_same_subject=True
        )
        volume_findings = assess_brain_volume("The T1's mask", brain_mask.compute_mask_ml())
        verdict = Verdict.from_findings(
            [alignment_verdict, *_assess_brain_mask(metrics), *volume_findings]
        )
    return MaskTransfer(mask, fit.transform, brain_mask, verdict, description, evidence, metrics)


def check_dilation(dilation_mm: float) -> None:
    """Raise InputError if `dilation_mm` is outside the range that `transfer_mask` accepts."""
    if not 0 <= dilation_mm <= _MAX_DILATION_MM:
        raise InputError(
            f"expected a dilation of 0-{_MAX_DILATION_MM:.0f} mm, received {dilation_mm}"
        )


def _validate_brain_mask(brain_mask: Volume, t1: Volume) -> Volume:
    """Return `brain_mask`, or raise InputError if it is outside `t1` or too small."""
    if not resample_labels(brain_mask, onto=t1.grid).data.any():
        raise InputError("the T1's mask is empty, or lies outside the T1")
    if (volume_ml := brain_mask.compute_mask_ml()) < MIN_BRAIN_ML:
        raise InputError(
            f"the T1's mask holds {volume_ml:.0f} mL, which is too little for a brain: "
            f"expected at least {MIN_BRAIN_ML} mL"
        )
    return brain_mask


def _compute_brain_mask_metrics(
    fit: LinearFit, brain_mask: Volume, template_pose: Affine
) -> BrainMaskMetrics:
    flair, t1 = (
        scan.get_level(scan.finest_spacing) for scan in (fit.scans.fixed, fit.scans.moving)
    )
    template = load_mni_template()
    template_mask = template.with_data(template.data > _TEMPLATE_BRAIN_THRESHOLD)
    points = sample_mask_points(template_mask, _TEMPLATE_SAMPLE_COUNT)

    # Registered to the whole head, the template locates the brain independently of the mask.
    t1_points = template_pose(points)
    t1_points = t1_points[np.isfinite(sample_volume(t1, t1_points, fill=np.nan))]
    mask_point_count = (
        len(points)
        * brain_mask.compute_mask_ml()
        / (template_mask.compute_mask_ml() * np.linalg.det(template_pose.matrix))
    )
    dice = (
        2
        * sample_volume(brain_mask, t1_points, "nearest").sum()
        / (len(t1_points) + mask_point_count)
    )
    mask_on_t1 = resample_labels(brain_mask, onto=t1.grid)
    if not mask_on_t1.data.any() or not len(t1_points):
        raise InputError("t1 or t1_mask contains too little brain to fit the template")
    offset_mm = np.linalg.norm(
        sample_mask_points(mask_on_t1, _CENTROID_SAMPLE_COUNT).mean(axis=0) - t1_points.mean(axis=0)
    )

    stripped = t1.with_data(t1.data * mask_on_t1.data)
    to_t1 = register_linear(template, stripped, model="affine").transform
    to_flair = fit.transform.inverse() @ to_t1
    in_t1, in_flair = (
        np.isfinite(sample_volume(scan, pose(points), fill=np.nan))
        for scan, pose in ((t1, to_t1), (flair, to_flair))
    )
    mask_on_flair = resample_labels(brain_mask, fit.transform, onto=flair.grid)
    unmasked = find_unmasked_brain(flair, mask_on_flair, to_flair)
    unmasked_points = to_flair.inverse()(unmasked.grid.to_world(np.argwhere(unmasked.data)))
    return BrainMaskMetrics(
        compute_white_to_grey_ratio(t1, to_t1),
        compute_white_to_grey_ratio(flair, to_flair),
        float(dice),
        float(offset_mm),
        float((in_flair & ~in_t1).sum() / max(in_flair.sum(), 1)),
        describe_location(points[in_flair & ~in_t1]),
        unmasked.compute_mask_ml(),
        float((unmasked_points[:, 2] > 0).sum() * unmasked.grid.voxel_volume / 1000),
        describe_location(unmasked_points),
    )


def _assess_brain_mask(metrics: BrainMaskMetrics) -> Iterator[Verdict]:
    is_brain = metrics.mask_to_template_dice >= _MIN_TEMPLATE_DICE
    if is_brain:  # Tissue contrast is measured through the mask, so it needs a valid one.
        yield from _assess_contrast(metrics)
    if not is_brain or metrics.mask_to_template_mm > _MAX_TEMPLATE_OFFSET_MM:
        yield Verdict.from_reason(
            "review",
            "The T1's mask doesn't have the place and shape of a brain in the first scan.",
        )
    yield from _assess_coverage(metrics)


def _assess_coverage(metrics: BrainMaskMetrics) -> Iterator[Verdict]:
    """Report the FLAIR's brain that the mask omits, and its location."""
    if metrics.unseen_fraction > _MAX_UNSEEN_FRACTION[0]:
        yield Verdict.from_reason(
            "fail" if metrics.unseen_fraction > _MAX_UNSEEN_FRACTION[1] else "review",
            f"About {metrics.unseen_fraction:.0%} of the FLAIR's brain lies outside the T1's "
            f"field of view, so the mask leaves it out: in {metrics.unseen_location}.",
        )
    is_upper = metrics.upper_unmasked_ml > _MAX_UPPER_UNMASKED_ML
    if is_upper or metrics.unmasked_ml > _MAX_UNMASKED_ML[0]:
        yield Verdict.from_reason(
            "fail" if metrics.unmasked_ml > _MAX_UNMASKED_ML[1] else "review",
            f"The FLAIR shows at least {metrics.unmasked_ml:.0f} mL of brain outside the mask, in "
            f"{metrics.unmasked_location}. Check the T1 for wrap-around, cropping or signal loss.",
        )


def _assess_contrast(metrics: BrainMaskMetrics) -> Iterator[Verdict]:
    """Yield a finding if the white-to-grey ratios suggest swapped scans, or no T1 contrast."""
    t1_ratio, flair_ratio = metrics.t1_white_to_grey_ratio, metrics.flair_white_to_grey_ratio
    is_t1 = t1_ratio >= _MIN_T1_WHITE_TO_GREY_RATIO
    if flair_ratio > t1_ratio + _SWAP_RATIO_MARGIN and (
        is_t1 or flair_ratio >= _MIN_T1_WHITE_TO_GREY_RATIO
    ):
        yield Verdict.from_reason(
            "review" if is_t1 else "fail",
            "White matter stands out more in the second scan than in the first, so the T1 and "
            "the FLAIR seem to be swapped. Give the T1 first.",
        )
    elif not is_t1:
        yield Verdict.from_reason(
            "review",
            "The first scan doesn't look like a T1: its white matter is no brighter than its "
            "cortex. A brain is found reliably only in a T1.",
        )
