"""Z-scores of a subject's features against the norms, and the ranking of clusters."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import get_args

import numpy as np
from scipy.spatial import cKDTree

from bregma.compute import Array
from bregma.cortex.spherical_mapping import load_folding_template
from bregma.cortex.surfaces import SIDES
from bregma.fcd import map18
from bregma.fcd.features import (
    FEATURE_LEVEL,
    FEATURE_NAMES,
    MIN_CORTEX_FRACTION,
    SubjectFeatures,
    smooth_vertex_values,
    standardise_robustly,
)
from bregma.fcd.flair import calibrate_flair_scores
from bregma.fcd.norms import Norms
from bregma.fcd.ranking import rank_clusters
from bregma.geometry.meshes.sphere import get_icosphere
from bregma.types import Method

METHODS: tuple[Method, ...] = get_args(Method)
CANDIDATE_COUNT = 10

# The weights and the pattern's width were chosen on simulated lesions and scanners. The other
# values are heuristic.
_FEATURE_WEIGHTS = (0.3, 0.7, 1.0, 0.7, 1.7)  # In the order of FEATURE_NAMES.
_PATTERN_WEIGHT, _PATTERN_SIGMA_MM = 1.6, 4.0
_CONTROL_LOG_ODDS_SD = 1.3
_CONTRALATERAL_WEIGHT = 0.3
_MAP18_VARIANCE_SIGMA_MM = 3.0
_VARIANCE_SIGMA_MM = 5.0
_CONTRALATERAL_FEATURE_SIGMA_MM = 8.0
_CONTRALATERAL_SCORE_SIGMA_MM = 4.0
_SCANS_PER_FALSE_POSITIVE = 5
# A planted lesion of 8 mL covers at least 160 vertices, and a false cluster about 20.
_MIN_LARGE_CLUSTER_VERTEX_COUNT = 80
_LESION_MARGIN_SIGMA_MM, _MAX_REFERENCE_MEMBERSHIP = 4.0, 0.1


@dataclass(frozen=True, eq=False)
class AnomalyScores:
    """The combined score (`total`) and each feature's z-score, at (n, 3) `points` in mm."""

    points: Array
    total: Array
    z_scores: dict[str, Array]

    @cached_property
    def clusters(self) -> list[Array]:
        """The candidate clusters in rank order, as point indices with the peak first."""
        return rank_clusters(self.points, self.total, CANDIDATE_COUNT)

    def get_named_scores(self) -> dict[str, Array]:
        """Return `total` and the z-scores by the names of their files."""
        return {"score": self.total} | {f"{name}_score": z for name, z in self.z_scores.items()}

    def get_peak_strengths(self) -> Array:
        """Return the peak score of each cluster, in rank order."""
        return self.total[[members[0] for members in self.clusters]]


def compute_scores(features: SubjectFeatures, norms: Norms, method: Method) -> AnomalyScores:
    """Score `features`, which are aligned with `norms`. For "map18", points are in MNI152 space.

    For "inflation", the total is the weighted Euclidean norm of the positive z-scores, minus a
    fraction of the contralateral total.
    """
    if method == "map18":
        variance = map18.smooth_within_mask(norms.sd.map18**2, _MAP18_VARIANCE_SIGMA_MM)
        z = (features.map18 - norms.mean.map18) / np.sqrt(variance + variance.mean(axis=0))
        z = standardise_robustly(z, np.ones(len(z), bool))
        return AnomalyScores(
            map18.get_search_points(),
            z.max(axis=1),
            dict(zip(map18.FEATURE_NAMES, z.T, strict=True)),
        )
    inside = (features.cortex > MIN_CORTEX_FRACTION) & (norms.mean.cortex > MIN_CORTEX_FRACTION)
    scores = _score_vertices(features, norms, inside, inside)
    membership = np.zeros(len(inside), np.float32)
    for members in scores.clusters:
        membership[members] = len(members) >= _MIN_LARGE_CLUSTER_VERTEX_COUNT
    if not membership.any():
        return scores
    # A large lesion widens the spread by which it is scaled, so a second pass omits it.
    is_normal = (
        smooth_vertex_values(membership, _LESION_MARGIN_SIGMA_MM) < _MAX_REFERENCE_MEMBERSHIP
    )
    return _score_vertices(features, norms, inside, inside & is_normal)


def _score_vertices(
    features: SubjectFeatures, norms: Norms, inside: Array, is_reference: Array
) -> AnomalyScores:
    """Score the vertices `inside`, relative to the spread over those where `is_reference`."""
    # Without FLAIR norms, the contralateral hemisphere is the reference.
    contralateral = smooth_vertex_values(features.signs, _CONTRALATERAL_FEATURE_SIGMA_MM)[
        find_contralateral_vertices()
    ]
    mean = np.where(np.isnan(norms.mean.signs), contralateral, norms.mean.signs)
    variance = smooth_vertex_values(np.nan_to_num(norms.sd.signs, nan=1.0) ** 2, _VARIANCE_SIGMA_MM)
    z = (features.signs - mean) / np.sqrt(variance + variance[inside].mean(axis=0))
    z = standardise_robustly(np.nan_to_num(z), is_reference) * inside[:, None, None]
    z = np.maximum(z, 0).mean(axis=1)
    is_available = np.isfinite(features.signs[0, 0])
    if is_available[flair_index := FEATURE_NAMES.index("flair")]:
        z[:, flair_index] = calibrate_flair_scores(
            z[:, flair_index], is_reference, find_contralateral_vertices()
        )
    pattern = np.maximum.reduce(
        [
            _compute_pattern_score(log_odds, norms, inside, is_reference)
            for log_odds in np.atleast_2d(features.pattern.T)
        ]
    )
    total = np.hypot(np.linalg.norm(z * _FEATURE_WEIGHTS, axis=1), _PATTERN_WEIGHT * pattern)
    # A bilateral finding is more likely normal variation or a scanner effect than a lesion.
    contralateral = smooth_vertex_values(total, _CONTRALATERAL_SCORE_SIGMA_MM)[
        find_contralateral_vertices()
    ] - np.median(total[is_reference])
    z_scores = {
        name: z[:, index] for index, name in enumerate(FEATURE_NAMES) if is_available[index]
    }
    combined = total - _CONTRALATERAL_WEIGHT * np.maximum(contralateral, 0)
    return AnomalyScores(
        features.points,
        combined * inside,
        z_scores | {"pattern": pattern, "asymmetry": (total - contralateral) * inside},
    )


def _compute_pattern_score(
    log_odds: Array, norms: Norms, inside: Array, is_reference: Array
) -> Array:
    """Return the network's log odds in excess of the norms', on about the scale of a z-score.

    The network was trained to ignore noise and blur, so the unsmoothed values are rescaled only if
    their SD exceeds a control's, which indicates a scan outside the training distribution.
    """
    variance = smooth_vertex_values(norms.sd.pattern**2, _VARIANCE_SIGMA_MM)
    excess = (log_odds - norms.mean.pattern) / np.sqrt(
        (1 + variance / (variance[inside].mean() + 1e-9)) / 2
    )
    # A faint lesion is wider than a false positive, so half of the score is smoothed.
    smoothed = smooth_vertex_values(
        (excess - np.median(excess[is_reference])) * inside, _PATTERN_SIGMA_MM
    )
    z_scores = (
        standardise_robustly(excess, is_reference, _CONTROL_LOG_ODDS_SD),
        standardise_robustly(smoothed, is_reference),
    )
    return np.asarray(_CONTROL_LOG_ODDS_SD * np.maximum(z_scores, 0).mean(axis=0) * inside)


@cache
def find_contralateral_vertices() -> Array:
    """Return each vertex's closest contralateral vertex, by mirrored position and sulcal depth."""
    count = len(get_icosphere(FEATURE_LEVEL).vertices)
    left, right = (load_folding_template(side)[0][:count] * (3, 0, 1, 1, 1) for side in SIDES)
    left[:, 2] *= -1
    return np.concatenate([cKDTree(right).query(left)[1] + count, cKDTree(left).query(right)[1]])


def compute_empirical_p_value(strength: float, control_strengths: Array) -> float:
    """Return the fraction of controls whose strongest cluster reaches `strength`."""
    return float(np.mean(control_strengths[:, 0] >= strength))


def compute_detection_threshold(control_strengths: Array) -> float:
    """Return the strength at which the controls have one false positive cluster per five scans."""
    return float(
        np.sort(control_strengths, axis=None)[::-1][
            len(control_strengths) // _SCANS_PER_FALSE_POSITIVE
        ]
    )
