"""The strength of each candidate cluster under small perturbations of the scan."""

from dataclasses import dataclass

import numpy as np

from bregma.compute import Array
from bregma.fcd.extraction import PERTURBED_RADIUS_MM, FeatureExtractor
from bregma.fcd.norms import Norms
from bregma.fcd.scoring import AnomalyScores, compute_scores
from bregma.geometry import Mesh
from bregma.geometry.meshes.shape import compute_norms

PERTURBATION_COUNT = 5


@dataclass(frozen=True, eq=False)
class Candidate:
    """A cluster's point indices with the peak first, and its strength.

    `stability` is the fraction of perturbations in which it exceeds the threshold, if tested.
    """

    members: Array
    strength: float
    stability: float | None = None


def list_candidates(scores: AnomalyScores) -> list[Candidate]:
    """Return the clusters of `scores` in rank order, with their peak scores as strengths."""
    return [Candidate(members, float(scores.total[members[0]])) for members in scores.clusters]


def measure_stability(
    extractor: FeatureExtractor,
    warps: list[Mesh],
    norms: Norms,
    scores: AnomalyScores,
    threshold: float,
) -> list[Candidate]:
    """Return the clusters of `scores` in rank order, after perturbing those above `threshold`."""
    candidates, rng = list_candidates(scores), np.random.default_rng(0)
    centres = scores.points[[item.members[0] for item in candidates if item.strength > threshold]]
    if not len(centres):
        return candidates
    # The outermost vertices are partly interpolated from unperturbed ones.
    cores = [
        compute_norms(scores.points - centre) < 0.7 * PERTURBED_RADIUS_MM for centre in centres
    ]
    strengths = np.empty((len(centres), PERTURBATION_COUNT))
    for index in range(PERTURBATION_COUNT):
        features = extractor.compute_perturbed_features(centres, rng).apply_warps(warps)
        total = compute_scores(features, norms, "inflation").total
        strengths[:, index] = [total[core].max() for core in cores]
    return demote_unstable(candidates, strengths, threshold)


def demote_unstable(
    candidates: list[Candidate], perturbed_strengths: Array, threshold: float
) -> list[Candidate]:
    """Return `candidates` sorted again, with the stability of the first few.

    `perturbed_strengths` has a row for each of those. If its median doesn't exceed `threshold`, it
    becomes the cluster's strength, so that the cluster is not marked.
    """
    tested = [
        Candidate(
            item.members,
            item.strength if np.median(row) > threshold else float(np.median(row)),
            float(np.mean(row > threshold)),
        )
        for item, row in zip(candidates, perturbed_strengths, strict=False)
    ]
    return sorted([*tested, *candidates[len(tested) :]], key=lambda item: -item.strength)
