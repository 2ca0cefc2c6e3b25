"""Comparison of brain masking methods over a cohort: paired tests, outliers and reader ranks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from statistics import fmean

import numpy as np

from bregma.measure.statistics import (
    OUTLIER_Z_THRESHOLD,
    FailureTest,
    PairedTest,
    add_fdr_q_values,
    compute_robust_z_scores,
    run_mcnemar_test,
    run_paired_test,
)
from bregma.report.tables import format_label
from bregma.verdict import SEVERITY, Verdict
from bregma.workflows.qc import ANGLE_REVIEW_DEGREES, NO_FINDINGS_VERDICT, MaskQuality, assess_mask

# A rotated mask keeps its volume and is worse in each descriptor; sign 1 means higher is better.
# Set on 7 real scans, where the boundary gradient alone flagged the upright mask in 16 of 84 pairs.
_MAX_VOLUME_DIFFERENCE = 0.1
_FIT_SIGNS = {"boundary_gradient_ratio": 1, "intensity_ratio": 1, "peripheral_fraction": -1}

# Heuristic lower bounds on the scale of each descriptor's robust z-score.
DESCRIPTOR_MIN_SCALES = {
    "volume_ml": 50.0,
    "centroid_offset_fraction": 0.02,
    "intensity_ratio": 1.0,
    "boundary_gradient_ratio": 0.2,
    "peripheral_fraction": 0.003,
    "inferior_tail_fraction": 0.003,
}
# The same for pairwise measures. These are one-sided: a negative scale flags low values.
AGREEMENT_MIN_SCALES = {
    "dice": -0.005,
    "surface_dice_2mm": -0.03,
    "hd95_mm": 0.5,
    "assd_mm": 0.2,
    "centroid_shift_mm": 0.5,
    "axis_angle_degrees": 1.0,
}
_MAX_REPORTED_OUTLIERS = 2


@dataclass(frozen=True)
class SubjectQuality:
    """One subject's mask quality control (E-QC), keyed by the methods that produced a mask.

    `quality` is None if the image is unusable. `problems` holds error messages, and `notes` holds
    warnings about the input files.
    """

    name: str
    quality: MaskQuality | None
    problems: tuple[str, ...] = ()
    judged_failed: Mapping[str, bool] = field(default_factory=dict)
    nmi: Mapping[str, float] = field(default_factory=dict)
    ranks: Mapping[str, Sequence[int]] = field(default_factory=dict)
    notes: Sequence[str] = ()

    def get_measure(self, method: str, measure: str) -> float | None:
        """Return a descriptor, "controlled_nmi" or "mean_rank" for the mask of `method`."""
        if measure == "controlled_nmi":
            return self.nmi.get(method)
        if measure == "mean_rank":
            return fmean(self.ranks[method]) if self.ranks.get(method) else None
        return getattr(self.quality.masks.get(method), measure, None) if self.quality else None

    def get_agreement(self, methods: tuple[str, str], measure: str) -> float | None:
        """Return a pairwise measure between the masks of `methods`, or None if it is missing."""
        return getattr(self.quality.pairs.get(methods), measure, None) if self.quality else None

    def has_failed(self, method: str) -> bool:
        """Return the reader's rating if there is one, or else whether the mask fails E-QC."""
        if method in self.judged_failed:
            return self.judged_failed[method]
        if self.quality is None or method not in self.quality.masks:
            return True
        findings = assess_mask(method, self.quality.masks[method])
        is_rotated = any(
            self._is_rotated(method, pair) for pair in self.quality.pairs if method in pair
        )
        return is_rotated or any(finding.status == "fail" for finding in findings)

    def _is_rotated(self, method: str, pair: tuple[str, str]) -> bool:
        """Return whether the masks of `pair` differ by a rotation, and `method` fits worse."""
        angle = self.get_agreement(pair, "axis_angle_degrees") or 0
        volume_difference = abs(self.get_agreement(pair, "volume_difference_fraction") or 0)
        if angle <= ANGLE_REVIEW_DEGREES or volume_difference > _MAX_VOLUME_DIFFERENCE:
            return False
        other = pair[1] if method == pair[0] else pair[0]
        return all(
            sign * (self.get_measure(method, measure) or 0)
            < sign * (self.get_measure(other, measure) or 0)
            for measure, sign in _FIT_SIGNS.items()
        )


@dataclass(frozen=True)
class SubjectReview:
    """A subject's verdict and review priority; `doubtful` is whether it has any finding."""

    subject: str
    verdict: Verdict
    doubtful: bool
    largest_z: float


@dataclass(frozen=True)
class AgreementQuartiles:
    """The quartiles of a measure of agreement between two methods."""

    measure: str
    first: str
    second: str
    pairs: int
    lower_quartile: float
    median: float
    upper_quartile: float


@dataclass(frozen=True)
class ReaderPreference:
    """The reader ranks of a method. A tie for rank 1 counts for neither method."""

    method: str
    subjects: int
    ranked_first: int
    mean_rank: float


@dataclass(frozen=True)
class MethodComparison:
    """The cohort's statistics, with `reviews` sorted by decreasing review priority."""

    reviews: list[SubjectReview]
    failures: list[FailureTest]
    paired_tests: list[PairedTest]
    agreement: list[AgreementQuartiles]
    preferences: list[ReaderPreference]

    @property
    def verdict(self) -> Verdict:
        """Always `review`, since the statistics remain valid when some masks fail."""
        flagged_count = sum(review.doubtful for review in self.reviews)
        if not flagged_count:
            return NO_FINDINGS_VERDICT
        failed_count = sum(review.verdict.status == "fail" for review in self.reviews)
        return Verdict.from_reason(
            "review",
            f"Doubtful subjects: {flagged_count} of {len(self.reviews)}, "
            f"of which {failed_count} failed. They are listed first.",
        )


def compare_methods(subjects: Sequence[SubjectQuality], methods: Sequence[str]) -> MethodComparison:
    """Run paired tests on each pair of `methods`, and rank `subjects` for manual review."""
    pairs = list(combinations(methods, 2))
    usable_subjects = [item for item in subjects if item.quality]
    tests = [
        run_paired_test(
            measure,
            pair,
            *([subject.get_measure(name, measure) for subject in usable_subjects] for name in pair),
        )
        for pair in pairs
        for measure in (*DESCRIPTOR_MIN_SCALES, "controlled_nmi", "mean_rank")
    ]
    return MethodComparison(
        _rank_subjects(subjects, methods),
        [
            run_mcnemar_test(
                pair, *([subject.has_failed(name) for subject in usable_subjects] for name in pair)
            )
            for pair in pairs
        ],
        add_fdr_q_values(
            [test for test in tests if test.pairs or test.measure in DESCRIPTOR_MIN_SCALES]
        ),
        list(_compute_agreement_quartiles(usable_subjects, pairs)),
        list(_compute_reader_preferences(usable_subjects, methods)),
    )


def _rank_subjects(
    subjects: Sequence[SubjectQuality], methods: Sequence[str]
) -> list[SubjectReview]:
    """Sort the subjects by verdict, then by their largest robust z-score."""
    scores = {}
    for method in methods:
        for measure, min_scale in DESCRIPTOR_MIN_SCALES.items():
            z_scores = compute_robust_z_scores(
                [subject.get_measure(method, measure) for subject in subjects], min_scale
            )
            scores[f"{format_label(measure)} of {method}"] = np.abs(z_scores)
    for pair in combinations(methods, 2):
        for measure, min_scale in AGREEMENT_MIN_SCALES.items():
            z_scores = compute_robust_z_scores(
                [subject.get_agreement(pair, measure) for subject in subjects], abs(min_scale)
            )
            scores[f"{format_label(measure)} of {' and '.join(pair)}"] = z_scores * np.sign(
                min_scale
            )
    reviews = [
        _review_subject(
            subject, {name: float(z_scores[index]) for name, z_scores in scores.items()}
        )
        for index, subject in enumerate(subjects)
    ]
    return sorted(
        reviews,
        key=lambda review: (-SEVERITY[review.verdict.status], -review.doubtful, -review.largest_z),
    )


def _review_subject(subject: SubjectQuality, scores: dict[str, float]) -> SubjectReview:
    findings = [Verdict.from_reason("fail", problem) for problem in subject.problems]
    findings += [
        Verdict.from_reason("fail", f"The table marks {method} as failed.")
        for method, failed in subject.judged_failed.items()
        if failed
    ]
    findings += subject.quality.findings if subject.quality else ()
    findings += [
        Verdict.from_reason(
            "review", f"{name} stands out in this cohort (robust z {scores[name]:.1f})."
        )
        for name in sorted(scores, key=lambda name: -scores[name])[:_MAX_REPORTED_OUTLIERS]
        if scores[name] > OUTLIER_Z_THRESHOLD
    ]
    verdict = Verdict.from_findings(findings or [NO_FINDINGS_VERDICT])
    return SubjectReview(subject.name, verdict, bool(findings), max(scores.values()))


def _compute_agreement_quartiles(
    subjects: Sequence[SubjectQuality], pairs: list[tuple[str, str]]
) -> Iterator[AgreementQuartiles]:
    for pair in pairs:
        for measure in AGREEMENT_MIN_SCALES:
            measurements = (subject.get_agreement(pair, measure) for subject in subjects)
            if values := [value for value in measurements if value is not None]:
                quartiles = np.percentile(values, (25, 50, 75)).tolist()
                yield AgreementQuartiles(measure, *pair, len(values), *quartiles)


def _compute_reader_preferences(
    subjects: Sequence[SubjectQuality], methods: Sequence[str]
) -> Iterator[ReaderPreference]:
    mean_ranks = [
        {name: fmean(ranks) for name, ranks in subject.ranks.items()} for subject in subjects
    ]
    for method in methods:
        if ranked_cases := [case for case in mean_ranks if method in case]:
            first_rank_count = sum(
                all(case[method] < rank for other, rank in case.items() if other != method)
                for case in ranked_cases
            )
            yield ReaderPreference(
                method,
                len(ranked_cases),
                first_rank_count,
                fmean(case[method] for case in ranked_cases),
            )
