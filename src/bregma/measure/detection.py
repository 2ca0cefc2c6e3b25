"""Lesion detection metrics for ranked clusters."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bregma.geometry import Volume, resample_labels
from bregma.measure.agreement import compute_dice

# The definition of a hit in docs/fcd.md.
MAX_HIT_DISTANCE_MM, MAX_HIT_VOLUME_ML = 10.0, 15.0


@dataclass(frozen=True)
class DetectionMetrics:
    """The best rank of a cluster that hits the lesion, and of one that overlaps it, or None.

    A hit is a cluster of limited volume whose centroid is near the lesion's. `dice` is that of the
    marked clusters, and `false_clusters` counts those of them that do not overlap the lesion.
    """

    hit_rank: int | None
    touch_rank: int | None
    dice: float | None
    false_clusters: int


def compute_detection_metrics(
    ranks: Volume, marked_count: int, lesion: Volume | None
) -> DetectionMetrics:
    """Score the first `marked_count` clusters of `ranks`. `lesion` is None for a control."""
    if lesion is None:
        return DetectionMetrics(None, None, None, marked_count)
    lesion_mask = resample_labels(lesion.as_mask(), onto=ranks.grid).data
    centroid = lesion.compute_mask_centroid()
    voxels, values = np.argwhere(ranks.data), ranks.data[ranks.data > 0]
    hits = [
        int(rank)
        for rank in np.unique(values)
        if (values == rank).sum() * ranks.grid.voxel_volume <= 1000 * MAX_HIT_VOLUME_ML
        and np.linalg.norm(ranks.grid.to_world(voxels[values == rank].mean(axis=0)) - centroid)
        <= MAX_HIT_DISTANCE_MM
    ]
    overlapping_ranks = set(ranks.data[lesion_mask].tolist()) - {0}
    return DetectionMetrics(
        min(hits, default=None),
        min(overlapping_ranks, default=None),
        compute_dice((ranks.data > 0) & (ranks.data <= marked_count), lesion_mask),
        len(set(range(1, marked_count + 1)) - overlapping_ranks),
    )


@dataclass(frozen=True)
class CohortMetrics:
    """The performance of the marked clusters over a cohort. An undefined value is None."""

    detection_rate_percent: float | None
    specificity_percent: float | None
    cluster_precision_percent: float | None
    cluster_f1: float | None


def compute_cohort_metrics(
    is_detected: Sequence[bool],
    patient_false_clusters: Sequence[int],
    control_false_clusters: Sequence[int | None],
) -> CohortMetrics:
    """Pool the outcomes of a cohort. None is a control without a result, which isn't specific.

    A lesion is one true positive however many clusters overlap it, so splitting gains nothing.
    """

    def divide(numerator: int, denominator: int) -> float | None:
        return numerator / denominator if denominator else None

    true_count = sum(is_detected)
    false_count = sum(patient_false_clusters) + sum(filter(None, control_false_clusters))
    return CohortMetrics(
        divide(100 * true_count, len(is_detected)),
        divide(100 * control_false_clusters.count(0), len(control_false_clusters)),
        divide(100 * true_count, true_count + false_count) if is_detected else None,
        divide(2 * true_count, true_count + false_count + len(is_detected))
        if is_detected
        else None,
    )
