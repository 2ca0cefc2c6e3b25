"""The grouping of scored points into ranked clusters, each of which covers a whole lesion."""

import numpy as np
from scipy.spatial import cKDTree

from bregma.compute import Array
from bregma.geometry.meshes.shape import compute_norms

# The strengths in norms files were ranked with these three.
_CORE_RADIUS_MM = 13.0
_SUPPRESSION_RADIUS_MM = 18.0
_MIN_CORE_FRACTION = 0.6
# These were set on ten irregular lesions of 0.7 to 15 mL, planted in two controls.
_MIN_GROWTH_SCORE = 6.0
_MIN_GROWTH_FRACTION = 0.2
_LINK_DISTANCE_MM = 6.0
_OUTLINE_RADIUS_MM = 8.0
_MIN_OUTLINE_FRACTION = 0.6


def rank_clusters(points: Array, scores: Array, count: int) -> list[Array]:
    """Return `count` clusters in rank order, as indices of `points` with the peak first.

    The highest remaining score is the next peak. Its cluster is a core around it, and the abnormal
    points that are connected to that, however far they extend. No later peak lies near either.
    """
    remaining, tree, clusters = scores.copy(), cKDTree(points), []
    for _ in range(count):
        peak_score = remaining[peak := remaining.argmax()]
        distances = compute_norms(points - points[peak])
        is_core = (distances < _CORE_RADIUS_MM) & (
            remaining >= min(peak_score, _MIN_CORE_FRACTION * peak_score)
        )
        is_abnormal = remaining >= max(_MIN_GROWTH_SCORE, _MIN_GROWTH_FRACTION * peak_score)
        grown, neighbours = _grow_region(tree, is_core & is_abnormal, is_abnormal)
        members = np.union1d(np.flatnonzero(is_core), _trim_outline(points, scores, grown))
        clusters.append(members[np.argsort(-remaining[members], kind="stable")])
        remaining[(distances < _SUPPRESSION_RADIUS_MM) | neighbours] = -np.inf
    return clusters


def _grow_region(tree: cKDTree, is_seed: Array, is_eligible: Array) -> tuple[Array, Array]:
    """Return the indices of eligible points linked to a seed, and a mask of all within one link."""
    is_reached, frontier = is_seed.copy(), np.flatnonzero(is_seed)
    while len(frontier):
        linked = np.unique(
            np.concatenate(tree.query_ball_point(tree.data[frontier], _LINK_DISTANCE_MM))
        )
        frontier = linked[is_eligible[linked] & ~is_reached[linked]]
        is_reached[linked] = True
    return np.flatnonzero(is_reached & is_eligible), is_reached


def _trim_outline(points: Array, scores: Array, members: Array) -> Array:
    """Drop the `members` far below their local maximum, where smoothing has spread the score."""
    neighbourhoods = cKDTree(points[members]).query_ball_point(points[members], _OUTLINE_RADIUS_MM)
    values = scores[members]
    local_maxima = np.array([values[indices].max() for indices in neighbourhoods])
    return np.asarray(members[values >= _MIN_OUTLINE_FRACTION * local_maxima])
