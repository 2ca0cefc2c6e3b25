"""The rules that say whether a change of brain volume between visits can be trusted."""

from collections.abc import Iterator
from dataclasses import dataclass

from bregma.verdict import Verdict

# Heuristic (review, fail) limits. Simulated rescans of whole heads share over 95% of the brain.
_MIN_COMPARED_FRACTION = (0.9, 0.4)
# (review, fail), relative to white matter. Simulated rescans and the one real pair reach 0.011.
_MAX_CONTRAST_DIFFERENCE = (0.04, 0.25)
# The real pair with contrast agent in one visit has 2 mL. Simulated rescans have none, or up to
# 1 mL if their source has contrast agent.
_MAX_ENHANCING_ML = 0.5
# Simulated rescans reach 0.2% at 1 mm, and 0.4% with 3 mm slices.
_MAX_SKULL_CHANGE_PERCENT = 0.5
# Heuristic.
_MAX_VOXEL_SIDE_RATIO = 1.15
_MAX_VOXEL_SIDE_MM = 2.05
_MIN_WHITE_TO_GREY_RATIO = 1.0


@dataclass(frozen=True)
class ComparisonMetrics:
    """How comparable the visits are.

    Attributes:
        compared_fraction: The fraction of the brain mask that every visit covers.
        contrast_difference: The largest difference between visits in the intensity of CSF or grey
            matter, relative to white matter, before matching.
        enhancing_ml: The volume that is much brighter in one visit, and so is not compared.
        skull_change_percent: The range of the skull's volume, or None without a skull.
        voxel_side_ratio: The largest ratio between two visits' sorted voxel sides.
        max_voxel_side_mm: The largest voxel side of any visit.
        white_to_grey_ratio: The template's contrast, which exceeds 1 in a T1.
    """

    compared_fraction: float
    contrast_difference: float
    enhancing_ml: float
    skull_change_percent: float | None
    voxel_side_ratio: float
    max_voxel_side_mm: float
    white_to_grey_ratio: float


def assess_comparison(metrics: ComparisonMetrics) -> Iterator[Verdict]:
    """Yield a finding for each condition that biases the change of volume."""
    if not metrics.white_to_grey_ratio >= _MIN_WHITE_TO_GREY_RATIO:
        yield Verdict.from_reason(
            "fail",
            "The scans don't look like T1s: white matter is no brighter than cortex. The change "
            "of volume is valid only for T1s.",
        )
    if metrics.compared_fraction < _MIN_COMPARED_FRACTION[0]:
        yield Verdict.from_reason(
            "fail" if metrics.compared_fraction < _MIN_COMPARED_FRACTION[1] else "review",
            f"Only {metrics.compared_fraction:.0%} of the brain mask is covered by every visit, "
            "and the volumes are those of that part.",
        )
    if metrics.contrast_difference > _MAX_CONTRAST_DIFFERENCE[0]:
        yield Verdict.from_reason(
            "fail" if metrics.contrast_difference > _MAX_CONTRAST_DIFFERENCE[1] else "review",
            f"Tissue contrast differs between visits by {metrics.contrast_difference:.0%} of white "
            "matter's intensity. A change of sequence or scanner biases the change of volume.",
        )
    if metrics.enhancing_ml > _MAX_ENHANCING_ML:
        yield Verdict.from_reason(
            "review",
            f"{metrics.enhancing_ml:.1f} mL is much brighter in one visit, as after contrast "
            "agent. It is left out, but fainter enhancement counts as brain tissue.",
        )
    if metrics.skull_change_percent is None:
        yield Verdict.from_reason(
            "review",
            "A visit is skull-stripped, so the change of volume depends on its stripping, and the "
            "scanner's calibration can't be checked. Use whole-head scans if they exist.",
        )
    elif metrics.skull_change_percent > _MAX_SKULL_CHANGE_PERCENT:
        yield Verdict.from_reason(
            "review",
            f"The skull's volume differs between visits by {metrics.skull_change_percent:.1f}%. "
            "Unless the head has grown, the scanner's calibration has changed: see the change "
            "relative to the skull.",
        )
    if metrics.voxel_side_ratio > _MAX_VOXEL_SIDE_RATIO:
        yield Verdict.from_reason(
            "review",
            f"The visits' voxel sizes differ by a factor of {metrics.voxel_side_ratio:.2f}, which "
            "can bias the change of volume.",
        )
    if metrics.max_voxel_side_mm > _MAX_VOXEL_SIDE_MM:
        yield Verdict.from_reason(
            "review",
            f"Slices of {metrics.max_voxel_side_mm:.1f} mm don't resolve the sulci, so the change "
            "of volume is less accurate.",
        )
