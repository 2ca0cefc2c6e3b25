"""The verdict rules and the error bound for a transform from an ultrasound sweep to an MRI."""

from collections.abc import Iterator

import numpy as np

from bregma.geometry import Transform
from bregma.measure.jacobian import JacobianStatistics
from bregma.registration.shared_rules import assess_distortion, assess_handedness, assess_reflection
from bregma.ultrasound.registration import SweepQualityMetrics
from bregma.verdict import Verdict

# Pairs are limits for (pass, fail); between them lies review. All were set on three RESECT cases,
# under the kinds of alteration that benchmarks/alterations/sweeps.py doesn't leave out.
_MIN_IN_PLACE = (0.15, 0.1)
_MIN_PROMINENCE = (1.85, 1.5)
_MIN_CORRELATION = (0.13, 0.11)
_MIN_SIGNIFICANCE = (1.5, 1.5)
_MIN_MARGIN = (1.25, 1.1)
_MAX_RESIDUAL_MM = (2.5, 4.0)
_MAX_MIRRORED_RATIO = (0.9, 1.1)
_MAX_DISPLACED_GAIN = 0.28
_MIN_OVERLAP_FRACTION = 0.25
_MAX_EXTRAPOLATION_MM = 15.0
_MAX_UNOBSERVED_SAG_MM = 0.75
_MAX_ERROR_BOUND_MM = 7.0  # Case 3's thin slab meets every other limit, with a bound of 9 mm.
_MIN_MATCH_SCORE = 0.14  # Sweeps of other patients stay under this.
_JACOBIAN_RANGE = (0.4, 2.5)
# Eleven real sweeps reach 0.5, and nearly all of their simulated tracker jumps exceed 0.7.
_MAX_DISCONTINUITY = 0.65

# The error that no comparison of the two images can reveal. RESECT's case 2 has a T1 that lies
# this far off its FLAIR, and it is the least value that covers every pass of the altered cases.
_UNOBSERVABLE_ERROR_MM = 2.2
# The error per mm of distance from the MRI's coverage, which a rotation of 9 degrees would cause.
_EXTRAPOLATION_SLOPE = 0.15

ACCURACY_DISCLAIMER = (
    "A pass means that the two images agree. It is no promise of navigation accuracy: "
    "check a landmark with the pointer."
)


def estimate_error_bound(metrics: SweepQualityMetrics) -> float:
    """Return an upper bound in mm on the mean error in the sweep, or NaN without any evidence.

    It is the sum, by the triangle inequality, of the misalignment that blocks of the images still
    show, the error of extrapolating beyond the MRI, and an allowance for what neither reveals.
    """
    misalignment = np.hypot(metrics.local.block_shift_mm, metrics.local.residual_shift_mm)
    extrapolation = _EXTRAPOLATION_SLOPE * metrics.extrapolation_mm
    return float(misalignment + extrapolation + _UNOBSERVABLE_ERROR_MM)


def assess_sweep_registration(
    metrics: SweepQualityMetrics, transform: Transform, deformation: JacobianStatistics | None
) -> Verdict:
    """Return the verdict on `transform`, which maps an ultrasound sweep's points to an MRI's."""
    return Verdict.from_findings(
        [
            *assess_reflection(transform),
            *_assess_sweep_handedness(metrics),
            *_assess_tracking(metrics),
            *_assess_coverage(metrics),
            *_assess_agreement(metrics),
            *assess_distortion(deformation, _JACOBIAN_RANGE),
        ]
    )


def _assess_sweep_handedness(metrics: SweepQualityMetrics) -> Iterator[Verdict]:
    # If neither the original nor the mirrored MRI matches, their score ratio is noise.
    if metrics.score * max(metrics.mirrored_ratio, 1) >= _MIN_MATCH_SCORE:
        yield from assess_handedness(metrics.mirrored_ratio, _MAX_MIRRORED_RATIO)
    elif metrics.mirrored_ratio > _MAX_MIRRORED_RATIO[0]:
        yield Verdict.from_reason(
            "review", "No pose matches clearly, so left and right can't be confirmed."
        )


def _assess_tracking(metrics: SweepQualityMetrics) -> Iterator[Verdict]:
    if metrics.discontinuity > _MAX_DISCONTINUITY:
        yield Verdict.from_reason(
            "review",
            "The sweep is discontinuous across a plane, so the tracker probably jumped. "
            "Check the reference frame, and acquire the sweep again.",
        )


def _assess_coverage(metrics: SweepQualityMetrics) -> Iterator[Verdict]:
    if (
        metrics.overlap_fraction < _MIN_OVERLAP_FRACTION
        or metrics.extrapolation_mm > _MAX_EXTRAPOLATION_MM
        or metrics.unobserved_sag_mm > _MAX_UNOBSERVED_SAG_MM
    ):
        yield Verdict.from_reason(
            "review",
            f"Only {metrics.overlap_fraction:.0%} of the sweep lies within the MRI, and the rest "
            "is too far from it, or at too different a depth, for the shift to be extrapolated.",
        )


def _assess_agreement(metrics: SweepQualityMetrics) -> Iterator[Verdict]:
    local, regional, margin = metrics.local, metrics.regional, metrics.margin_ratio
    if np.isnan(local.block_shift_mm):
        yield Verdict.from_reason(
            "fail", "The sweep and the MRI share too little tissue to be aligned."
        )
        return
    if margin is not None and margin < _MIN_MARGIN[0]:
        yield Verdict.from_reason(
            "fail" if margin < _MIN_MARGIN[1] else "review",
            "No pose stands out: a quite different one fits almost as well.",
        )
    values = local.in_place_fraction, local.prominence, regional.correlation, regional.significance
    limits = _MIN_IN_PLACE, _MIN_PROMINENCE, _MIN_CORRELATION, _MIN_SIGNIFICANCE
    is_below_pass, is_below_fail = (row.any() for row in np.array(values) < np.transpose(limits))
    if is_below_pass:
        yield Verdict.from_reason(
            "fail" if is_below_fail else "review",
            f"The images agree too weakly: {local.in_place_fraction:.0%} of the structure lines "
            "up. The sweep may be of another patient, too faint, or too far off to recover.",
        )
    elif local.residual_shift_mm > _MAX_RESIDUAL_MM[0]:
        yield Verdict.from_reason(
            "fail" if local.residual_shift_mm > _MAX_RESIDUAL_MM[1] else "review",
            "The sweep's structure lies consistently off where the transform puts it.",
        )
    elif regional.displaced_gain > _MAX_DISPLACED_GAIN:
        yield Verdict.from_reason(
            "review", "One side of the sweep fits the MRI better at a different position."
        )
    elif (bound_mm := estimate_error_bound(metrics)) > _MAX_ERROR_BOUND_MM:
        yield Verdict.from_reason(
            "review", f"The mean error in the sweep may be as large as {bound_mm:.1f} mm."
        )
    else:
        yield Verdict.from_reason(
            "pass",
            f"{local.in_place_fraction:.0%} of the structure in {local.blocks} regions lines up. "
            "The mean error in the sweep is estimated at no more than "
            f"{bound_mm:.1f} mm.",
        )
