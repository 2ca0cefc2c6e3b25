"""Quality control (E-QC) of brain masks that any tool produced."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from itertools import combinations
from typing import Any

from bregma.geometry import Volume
from bregma.measure.agreement import MaskComparison, compare_masks
from bregma.measure.brain_volume import ADULT_BRAIN_RANGE_ML
from bregma.measure.masks import MaskDescription, describe_masks, resample_mask
from bregma.progress import track_stage
from bregma.result import Result
from bregma.verdict import Verdict

# Heuristic limits for the verdicts, which docs/quality.md lists.
OUTSIDE_HEAD_REVIEW_FRACTION, OUTSIDE_HEAD_FAIL_FRACTION = 0.01, 0.15
DICE_REVIEW, DICE_FAIL = 0.92, 0.8
HD95_REVIEW_MM = 8.0
ANGLE_REVIEW_DEGREES = 10.0

NO_FINDINGS_VERDICT = Verdict.from_reason(
    "review",
    "No gross fault shows, but neither descriptors nor agreement can prove a mask right. "
    "Look at the outlines.",
)


@dataclass(frozen=True)
class MaskQuality(Result):
    """The result of `inspect_masks`.

    Attributes:
        masks: The descriptors of each mask, by name.
        pairs: The overlap and surface distances of each pair of masks, by their names.
        findings: One verdict for each limit that a mask or a pair exceeds.
    """

    masks: dict[str, MaskDescription]
    pairs: dict[tuple[str, str], MaskComparison]
    findings: tuple[Verdict, ...]

    @property
    def verdict(self) -> Verdict:
        """The most severe finding, and never `pass`, since two wrong masks can agree."""
        return Verdict.from_findings(self.findings or [NO_FINDINGS_VERDICT])

    def to_records(self) -> dict[str, list[dict[str, Any]]]:
        """Return the measures in the structure of summary.json."""
        return {
            "masks": [
                {"name": name, **asdict(description)} for name, description in self.masks.items()
            ],
            "pairs": [
                {"first": first, "second": second, **asdict(comparison)}
                for (first, second), comparison in self.pairs.items()
            ],
        }


def inspect_masks(image: Volume, masks: Mapping[str, Volume]) -> MaskQuality:
    """Compute the descriptors of each brain mask and the agreement of each pair (E-QC)."""
    with track_stage("Describing the masks"):
        image = image.to_ras_layout()
        resampled = {name: resample_mask(mask, image.grid) for name, mask in masks.items()}
        descriptions = dict(zip(resampled, describe_masks(resampled.values(), image), strict=True))
    with track_stage("Comparing the masks"):
        pairs = {
            (first, second): compare_masks(resampled[first], resampled[second])
            for first, second in combinations(resampled, 2)
            if descriptions[first].volume_ml or descriptions[second].volume_ml
        }
    findings = [
        *(
            finding
            for name, measures in descriptions.items()
            for finding in assess_mask(name, measures)
        ),
        *(
            finding
            for names, measures in pairs.items()
            for finding in _assess_mask_pair(names, measures)
        ),
    ]
    return MaskQuality(descriptions, pairs, tuple(findings))


def assess_mask(name: str, description: MaskDescription) -> Iterator[Verdict]:
    """Yield a finding if the mask is empty, extends outside the head or has an atypical volume."""
    if not description.volume_ml:
        yield Verdict.from_reason("fail", f"{name} has no voxel within the image.")
        return
    outside_fraction = description.outside_head_fraction
    if outside_fraction is None:
        cause = description.unavailable["outside_head_fraction"]
        yield Verdict.from_reason("review", f"The place of {name} can't be checked: {cause}.")
    elif outside_fraction > OUTSIDE_HEAD_REVIEW_FRACTION:
        yield Verdict.from_reason(
            "fail" if outside_fraction > OUTSIDE_HEAD_FAIL_FRACTION else "review",
            f"{outside_fraction:.0%} of {name} lies where the image shows no head.",
        )
    yield from assess_brain_volume(name, description.volume_ml)


def assess_brain_volume(name: str, volume_ml: float) -> Iterator[Verdict]:
    """Yield `review` if `volume_ml` is outside the range of adult brains."""
    min_ml, max_ml = ADULT_BRAIN_RANGE_ML
    if not min_ml <= volume_ml <= max_ml:
        yield Verdict.from_reason(
            "review",
            f"{name} holds {volume_ml:.0f} mL, "
            f"while a whole adult brain has {min_ml} to {max_ml} mL.",
        )


def _assess_mask_pair(names: tuple[str, str], comparison: MaskComparison) -> Iterator[Verdict]:
    pair_name = " and ".join(names)
    if comparison.dice < DICE_FAIL:
        yield Verdict.from_reason(
            "fail",
            f"{pair_name} overlap so little (Dice {comparison.dice:.2f}) "
            "that one or both are wrong.",
        )
        return
    if comparison.dice < DICE_REVIEW:
        yield Verdict.from_reason(
            "review", f"{pair_name} overlap poorly (Dice {comparison.dice:.2f})."
        )
    if (comparison.hd95_mm or 0) > HD95_REVIEW_MM:
        yield Verdict.from_reason(
            "review",
            f"In places, {pair_name} lie {comparison.hd95_mm:.0f} mm or more apart (HD95).",
        )
    if (comparison.axis_angle_degrees or 0) > ANGLE_REVIEW_DEGREES:
        yield Verdict.from_reason(
            "review",
            f"The principal axes of {pair_name} differ by {comparison.axis_angle_degrees:.0f}°.",
        )
