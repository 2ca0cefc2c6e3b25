from dataclasses import replace

import pytest

from bregma.measure.statistics import (
    add_fdr_q_values,
    compute_robust_z_scores,
    run_mcnemar_test,
    run_paired_test,
)

NAMES = ("a", "b")


def test_run_mcnemar_test_matches_published_p_value():
    actual = run_mcnemar_test(NAMES, [True] * 21 + [False] * 57, [False] * 78)
    assert (actual.pairs, actual.only_first_failed, actual.only_second_failed) == (78, 21, 0)
    assert f"{actual.mcnemar_p:.2e}" == "9.54e-07"


def test_run_mcnemar_test_ignores_concordant_pairs():
    actual = run_mcnemar_test(NAMES, [1, 1, 1, 1, 1, 0], [1, 1, 0, 0, 0, 1])
    assert (actual.both_failed, actual.mcnemar_p) == (2, pytest.approx(2 * 5 / 16))


def test_run_paired_test_excludes_ties_and_missing_values():
    first, second = [-1, 2, 3, 4, 5, 6, 0, None, 9], [0, 0, 0, 0, 0, 0, 0, 1, float("nan")]
    actual = run_paired_test("m", NAMES, first, second)
    assert (actual.pairs, actual.median_difference) == (7, 3)
    # Of 64 sign patterns, 2 have a rank sum of at most 1, and 7 have at most one minus.
    assert actual.wilcoxon_p == pytest.approx(2 * 2 / 64)
    assert actual.sign_p == pytest.approx(2 * 7 / 64)


def test_run_paired_test_equal_or_missing_values():
    assert run_paired_test("m", NAMES, [1, 2], [1, 2]).wilcoxon_p == 1
    missing = run_paired_test("m", NAMES, [1, None], [None, 2])
    assert missing.wilcoxon_p is None
    assert "no subject" in missing.unavailable["wilcoxon_p"]


def test_add_fdr_q_values_known_values():
    test = run_paired_test("m", NAMES, [1], [2])
    tests = [replace(test, wilcoxon_p=p) for p in (0.04, None, 0.01, 0.03, 0.5)]
    expected = [0.04 * 4 / 3, None, 0.04, 0.04 * 4 / 3, 0.5]
    assert [test.wilcoxon_q for test in add_fdr_q_values(tests)] == pytest.approx(expected)


def test_compute_robust_z_scores_outlier_and_small_cohort():
    assert compute_robust_z_scores([1, 2, 3, 4, 103, None], 0.1)[-2:] == pytest.approx(
        [100 / 1.4826, 0], rel=1e-4
    )
    assert compute_robust_z_scores([1, 1, 1, 1, 1.01], 0.1).max() == pytest.approx(0.1)
    assert not compute_robust_z_scores([1, 2, 100], 0.1).any()
