import numpy as np
import pytest

from bregma.fcd.ranking import rank_clusters
from bregma.geometry import Grid

POINTS = Grid.from_centre((60, 40, 1), 3.0).compute_points().reshape(-1, 3)


def compute_peak(x, height, sigma_mm=4):
    return height * np.exp(-np.square(POINTS - (x, 1.5, 0)).sum(axis=1) / (2 * sigma_mm**2))


def test_rank_clusters_keeps_a_long_lesion_whole():
    x, y, _ = POINTS.T
    is_lesion = (x > -80) & (x < 0) & (np.abs(y - 10 * np.sin(x / 12)) < 9)
    scores = is_lesion * (22 + 5 * np.sin(x / 5)) + compute_peak(55.5, 14)
    first, second, third = rank_clusters(POINTS, scores, 3)
    assert set(first) == set(np.flatnonzero(is_lesion))
    assert scores[[first[0], second[0], third[0]]] == pytest.approx([scores.max(), 14, 0], abs=0.01)


def test_rank_clusters_preserves_the_peak_strengths_of_a_control():
    peaks = {-40.5: 11, -19.5: 9, 1.5: 8, 13.5: 7}  # The last is within 18 mm of a stronger one.
    scores = np.max([compute_peak(x, height) for x, height in peaks.items()], axis=0)
    strengths = [scores[members[0]] for members in rank_clusters(POINTS, scores, 4)]
    assert strengths[:3] == pytest.approx([11, 9, 8])
    assert strengths[3] < 3
