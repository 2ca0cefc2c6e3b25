from dataclasses import astuple

import pytest

from bregma.measure.detection import compute_cohort_metrics


def test_compute_cohort_metrics_matches_a_manual_count():
    metrics = compute_cohort_metrics([True, True, True, False], [0, 1, 0, 2], [0, 0, 2, None, 0])
    precision, recall = 3 / 8, 3 / 4
    expected = 75, 60, 100 * precision, 2 * precision * recall / (precision + recall)
    assert astuple(metrics) == pytest.approx(expected)


def test_compute_cohort_metrics_without_patients_or_controls():
    assert astuple(compute_cohort_metrics([], [], [1, 0])) == (None, 50, None, None)
    assert astuple(compute_cohort_metrics([False], [0], [])) == (0, None, None, 0)
