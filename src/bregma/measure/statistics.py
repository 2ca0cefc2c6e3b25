"""Paired tests, false discovery rates and outlier scores for a cohort, using SciPy."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import stats

from bregma.compute import Array

OptionalValues = Sequence[float | None]

OUTLIER_Z_THRESHOLD = 3.5  # The modified z-score cutoff of Iglewicz and Hoaglin (1993).
MIN_OUTLIER_COHORT_SIZE = 5  # Heuristic.


@dataclass(frozen=True)
class PairedTest:
    """Two-sided tests of first minus second, in the measure's own unit, over complete pairs."""

    measure: str
    first: str
    second: str
    pairs: int
    first_median: float | None = None
    second_median: float | None = None
    median_difference: float | None = None
    wilcoxon_p: float | None = None
    wilcoxon_q: float | None = None
    sign_p: float | None = None
    unavailable: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class FailureTest:
    """How often each of two methods failed on the same subjects, and McNemar's exact test."""

    first: str
    second: str
    pairs: int
    only_first_failed: int
    only_second_failed: int
    both_failed: int
    mcnemar_p: float


def run_paired_test(
    measure: str, names: tuple[str, str], first: OptionalValues, second: OptionalValues
) -> PairedTest:
    """Run Wilcoxon's signed-rank test and the sign test, both excluding zero differences."""
    values = np.array([first, second], dtype=float)
    a, b = values[:, np.isfinite(values).all(axis=0)]
    if not len(a):
        reason = "no subject has both values"
        return PairedTest(measure, *names, 0, unavailable={"wilcoxon_p": reason, "sign_p": reason})
    differences = (a - b)[a != b]
    return PairedTest(
        measure,
        *names,
        len(a),
        first_median=float(np.median(a)),
        second_median=float(np.median(b)),
        median_difference=float(np.median(a - b)),
        wilcoxon_p=float(stats.wilcoxon(differences).pvalue) if len(differences) > 1 else 1.0,
        sign_p=_compute_binomial_p_value(
            int((differences > 0).sum()), int((differences < 0).sum())
        ),
    )


def add_fdr_q_values(tests: Sequence[PairedTest]) -> list[PairedTest]:
    """Add Benjamini-Hochberg q-values, treating the Wilcoxon `tests` as one family."""
    p_values = [test.wilcoxon_p for test in tests if test.wilcoxon_p is not None]
    q_values = iter(stats.false_discovery_control(p_values).tolist() if p_values else ())
    return [
        test if test.wilcoxon_p is None else replace(test, wilcoxon_q=next(q_values))
        for test in tests
    ]


def run_mcnemar_test(
    names: tuple[str, str], first: Sequence[bool], second: Sequence[bool]
) -> FailureTest:
    """Run McNemar's exact test on the per-subject failure flags of two methods."""
    a, b = np.array([first, second], dtype=bool)
    only_a, only_b, both = (int(failed.sum()) for failed in (a & ~b, b & ~a, a & b))
    return FailureTest(
        *names, len(a), only_a, only_b, both, _compute_binomial_p_value(only_a, only_b)
    )


def compute_robust_z_scores(values: OptionalValues, min_sd: float) -> Array:
    """Return each value's deviation from the median, in SDs estimated from the MAD.

    `min_sd` prevents large scores for negligible differences in a nearly constant cohort. The score
    is 0 for a missing value, and for all values in a cohort below `MIN_OUTLIER_COHORT_SIZE`.
    """
    array = np.array(values, dtype=float)
    finite_values = array[np.isfinite(array)]
    if len(finite_values) < MIN_OUTLIER_COHORT_SIZE:
        return np.zeros(len(array))
    sd = max(stats.median_abs_deviation(finite_values, scale="normal"), min_sd)
    return np.asarray(np.nan_to_num((array - np.median(finite_values)) / sd))


def _compute_binomial_p_value(success_count: int, failure_count: int) -> float:
    """Return the two-sided exact binomial p-value for a success probability of 0.5."""
    return (
        float(stats.binomtest(success_count, success_count + failure_count).pvalue)
        if success_count + failure_count
        else 1.0
    )
