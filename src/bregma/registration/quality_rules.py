"""The rules that derive a verdict from two head scans' quality metrics. See docs/verdicts.md."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import inf

from bregma.geometry import Transform
from bregma.measure.jacobian import JacobianStatistics
from bregma.registration.quality_metrics import HeadQualityMetrics
from bregma.registration.shared_rules import (
    assess_distortion,
    assess_handedness,
    assess_overlap,
    assess_reflection,
)
from bregma.verdict import Verdict

_Range = tuple[float, float]


@dataclass(frozen=True)
class _Limits:
    """The (pass, fail) limits of each metric; a value between them gives `review`."""

    median_shift_mm: _Range
    upper_quartile_shift_mm: _Range
    prominence: _Range
    mean_deviation_mm: _Range
    peak_deviation_mm: _Range
    strained_percent: _Range


# Set on the tuning cases of benchmarks/alterations/heads.py. There, correct inter-subject results
# have median shifts up to 2.5 mm, peak deviations up to 5 mm and up to 12% strained.
_INTRA_SUBJECT_LIMITS = _Limits(
    (1.25, 2.2), (2.5, 5.0), (1.8, 1.3), (1.5, 2.0), (2.3, 6.0), (1.0, 5.0)
)
_INTER_SUBJECT_LIMITS = _Limits(
    (3.0, 4.0), (7.0, 9.0), (1.55, 1.3), (4.0, 7.0), (7.0, 10.0), (14.0, 20.0)
)
# Set on six simulated PETs. Right fields lie up to 0.85 mm from the linear fit. After a true
# deformation of 2.5 mm they lie 1.1-1.3 mm from it, and 1.3-2.3 mm from the truth.
_MAX_LOW_RESOLUTION_DEFORMATION_MM = 1.0
_MIN_BLOCK_COUNT = 12
_MIN_INTER_SUBJECT_BLOCK_COUNT = 80  # half of a stripped brain; fewer can match by chance
# Heuristic, as is _MIN_MARGIN_RATIO: the (pass, fail) limits.
_MAX_MIRRORED_RATIO = (0.96, 1.06)
_MIN_MARGIN_RATIO = 1.1
# Heuristic. A correct dense field has a few extreme voxels, so the range is wide and
# `strained_percent` is the main criterion.
_JACOBIAN_RANGE = (0.03, 30.0)


def assess_head_registration(
    metrics: HeadQualityMetrics,
    transform: Transform,
    *,
    require_same_subject: bool,
    deformation: JacobianStatistics | None = None,
) -> Verdict:
    """Return the verdict on `transform` between two head scans.

    `metrics.anatomy` selects the intra-subject or inter-subject limits. With
    `require_same_subject`, scans of different subjects fail.
    """
    limits = _INTER_SUBJECT_LIMITS if metrics.anatomy == "different" else _INTRA_SUBJECT_LIMITS
    findings = [
        *assess_reflection(transform),
        *assess_overlap(metrics.overlap_fraction, "the smaller head lies within the other"),
    ]
    if metrics.local.blocks < _MIN_BLOCK_COUNT:
        findings += _assess_small_overlap(metrics, limits)
    else:
        findings += _assess_anatomy(metrics, require_same_subject=require_same_subject)
        if metrics.anatomy == "different" and deformation is None:
            # Correct affine transforms differ most in the neck, which none of them can align.
            limits = replace(limits, peak_deviation_mm=(inf, inf))
        findings += _assess_regions(metrics, limits)
    if deformation is not None and metrics.low_resolution:
        findings += _assess_unresolved_deformation(metrics.distance_from_search_mm)
    findings += assess_distortion(deformation, _JACOBIAN_RANGE, limits.strained_percent)
    return Verdict.from_findings(findings)


def _assess_small_overlap(metrics: HeadQualityMetrics, limits: _Limits) -> Iterator[Verdict]:
    yield Verdict.from_reason(
        "review", "The scans share too little anatomy to check the alignment."
    )
    if (distance_mm := metrics.distance_from_search_mm) > limits.peak_deviation_mm[1]:
        yield Verdict.from_reason(
            "fail", f"An independent search ends {distance_mm:.1f} mm from this pose."
        )


def _assess_unresolved_deformation(distance_mm: float) -> Iterator[Verdict]:
    if distance_mm > _MAX_LOW_RESOLUTION_DEFORMATION_MM:
        yield Verdict.from_reason(
            "review",
            f"The transform deforms the head by {distance_mm:.1f} mm on average, and one scan is "
            "too blurred to check that. The true deformation may be twice as large.",
        )


def _assess_anatomy(
    metrics: HeadQualityMetrics, *, require_same_subject: bool
) -> Iterator[Verdict]:
    if metrics.anatomy == "mirrored":
        yield from assess_handedness(
            max(metrics.mirrored_ratio, *_MAX_MIRRORED_RATIO), _MAX_MIRRORED_RATIO
        )
    elif metrics.anatomy == "same":
        yield from assess_handedness(metrics.mirrored_ratio, _MAX_MIRRORED_RATIO)
        if metrics.margin_ratio is not None and metrics.margin_ratio < _MIN_MARGIN_RATIO:
            yield Verdict.from_reason(
                "review", "A quite different pose fits almost as well as the best."
            )
    elif require_same_subject:
        yield Verdict.from_reason(
            "fail",
            "No rigid pose makes the anatomy agree. The scans may be of different people, or one "
            "may be distorted.",
        )
    elif metrics.local.blocks < _MIN_INTER_SUBJECT_BLOCK_COUNT:
        yield Verdict.from_reason(
            "review", "The anatomy differs, and too little is shared to check the fit."
        )
    else:
        yield Verdict.from_reason(
            "pass",
            "The scans seem to be of different people, so left and right rest on their headers.",
        )


def _assess_regions(metrics: HeadQualityMetrics, limits: _Limits) -> Iterator[Verdict]:
    regional = metrics.regional
    distances = (
        (
            regional.mean_deviation_mm,
            limits.mean_deviation_mm,
            "The transform lies {:.1f} mm from an independent fit that matches the scans as well.",
        ),
        (
            regional.peak_deviation_mm,
            limits.peak_deviation_mm,
            "Part of the head is {:.1f} mm from an independent fit, unsupported by the images.",
        ),
        (
            regional.median_shift_mm,
            limits.median_shift_mm,
            "Half of the structure lies {:.1f} mm or more from where the transform puts it.",
        ),
        (
            regional.upper_quartile_shift_mm,
            limits.upper_quartile_shift_mm,
            "A quarter of the structure lies {:.1f} mm or more from where the transform puts it.",
        ),
    )
    for value, (pass_limit, fail_limit), message in distances:
        if value > pass_limit:
            yield Verdict.from_reason(
                "fail" if value > fail_limit else "review", message.format(value)
            )
    if regional.prominence < limits.prominence[0]:
        yield Verdict.from_reason(
            "fail" if regional.prominence < limits.prominence[1] else "review",
            "The structure fits little better in place than shifted, so the pose may be wrong.",
        )
    yield Verdict.from_reason(
        "pass",
        f"The structure in {metrics.local.blocks} regions lines up, with a median shift of "
        f"{regional.median_shift_mm:.1f} mm.",
    )
