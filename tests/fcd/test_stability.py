import numpy as np

from bregma.fcd.stability import Candidate, demote_unstable


def test_demote_unstable_unmarks_a_cluster_that_most_perturbations_remove():
    candidates = [Candidate(np.array([index]), value) for index, value in enumerate((15, 13, 9))]
    strengths = np.array([[16, 8, 7, 8, 12], [11, 9, 14, 12, 13]])
    rows = [
        (item.members[0], item.strength, item.stability)
        for item in demote_unstable(candidates, strengths, threshold=10)
    ]
    assert rows == [(1, 13, 0.8), (2, 9, None), (0, 8, 0.4)]
