"""The verdict rules that head scans and ultrasound sweeps share."""

from collections.abc import Iterator

from bregma.geometry import Transform
from bregma.measure.jacobian import MAX_VOLUME_RATIO, JacobianStatistics
from bregma.verdict import Verdict

# These limits are heuristic. An overlap under half of the minimum fails.
_MIN_OVERLAP_FRACTION = 0.5
_MAX_STRAINED_PERCENT = 1.0
_MAX_FOLDING_PERCENT = 1  # Less folding than this gives `review`, and more gives `fail`.


def assess_reflection(transform: Transform) -> Iterator[Verdict]:
    """Fail a transform whose linear part has a negative determinant."""
    if transform.linear.is_reflection:
        yield Verdict.from_reason("fail", "The transform is a mirror: it swaps left and right.")


def assess_handedness(mirrored_ratio: float, limits: tuple[float, float]) -> Iterator[Verdict]:
    """Compare a mirrored scan's relative score with the (pass, fail) `limits`."""
    if mirrored_ratio >= limits[1]:
        yield Verdict.from_reason(
            "fail",
            "A mirrored scan fits clearly better, so left and right are probably swapped in one "
            "of the two files. Check how they were converted.",
        )
    elif mirrored_ratio > limits[0]:
        yield Verdict.from_reason(
            "review", "A mirrored scan fits about as well, so left and right can't be confirmed."
        )
    else:
        yield Verdict.from_reason(
            "pass", "A mirrored scan fits clearly worse, so left and right agree."
        )


def assess_overlap(fraction: float, description: str) -> Iterator[Verdict]:
    """Yield a finding if the overlap `fraction` is too low; `description` completes its text."""
    if fraction < _MIN_OVERLAP_FRACTION:
        is_failure = fraction < _MIN_OVERLAP_FRACTION / 2
        yield Verdict.from_reason(
            "fail" if is_failure else "review", f"Only {fraction:.0%} of {description}."
        )


def assess_distortion(
    statistics: JacobianStatistics | None,
    jacobian_range: tuple[float, float],
    strained_percent_limits: tuple[float, float] = (_MAX_STRAINED_PERCENT, 100.0),
) -> Iterator[Verdict]:
    """Yield findings for folding, strain, and Jacobian determinants outside `jacobian_range`."""
    if statistics is None:
        return
    if statistics.folding_percent > 0:
        yield Verdict.from_reason(
            "fail" if statistics.folding_percent > _MAX_FOLDING_PERCENT else "review",
            f"The deformation folds {statistics.folding_percent:.2g}% of the tissue over itself.",
        )
    if (
        not jacobian_range[0]
        <= statistics.least_jacobian
        <= statistics.greatest_jacobian
        <= jacobian_range[1]
    ):
        yield Verdict.from_reason(
            "review",
            f"Tissue is scaled to between {statistics.least_jacobian:.0%} and "
            f"{statistics.greatest_jacobian:.0%} of its volume, which a brain can hardly do.",
        )
    if statistics.strained_percent > strained_percent_limits[0]:
        yield Verdict.from_reason(
            "fail" if statistics.strained_percent > strained_percent_limits[1] else "review",
            f"{statistics.strained_percent:.1f}% of the tissue grows or shrinks over "
            f"{MAX_VOLUME_RATIO}-fold, so the deformation may have matched unlike structures.",
        )
