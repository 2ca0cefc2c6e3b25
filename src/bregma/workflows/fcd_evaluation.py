"""The comparison of dysplasia detections with lesion masks, for one case and for a cohort."""

from collections.abc import Sequence
from dataclasses import asdict
from math import inf
from statistics import fmean
from typing import Any

from bregma.errors import InputError
from bregma.fcd.clusters import Cluster
from bregma.geometry import IDENTITY, Volume, resample_labels
from bregma.measure.detection import compute_cohort_metrics, compute_detection_metrics
from bregma.workflows.fcd import DysplasiaDetection


def resample_lesion_mask(
    lesion: Volume, result: DysplasiaDetection, *, is_drawn_on_t1: bool
) -> Volume:
    """Return the mask `lesion`, drawn on the T1 or else on the FLAIR, on the grid of `result`."""
    to_lesion = IDENTITY if is_drawn_on_t1 else result.to_flair
    if to_lesion is None:
        raise InputError("the lesion is drawn on a FLAIR that couldn't be aligned with the T1")
    return resample_labels(lesion, to_lesion, onto=result.ranks.grid)


def compute_case_row(
    clusters: Sequence[Cluster], ranks: Volume, lesion: Volume | None, min_strength: float = -inf
) -> dict[str, Any]:
    """Return one case's metrics. A marked cluster counts only if it exceeds `min_strength`."""
    marked_count = sum(cluster.marked and cluster.strength > min_strength for cluster in clusters)
    metrics = compute_detection_metrics(ranks, marked_count, lesion)
    return asdict(metrics) | {
        "features": clusters[metrics.touch_rank - 1].features if metrics.touch_rank else None,
        "candidates": len(clusters),
        "detected": int((metrics.touch_rank or inf) <= marked_count) if lesion else None,
    }


def compute_cohort_statistics(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return the cohort's metrics, the rates by rank, the mean Dice and the false clusters."""

    def compute_mean(values: list[float]) -> float | None:
        return fmean(values) if values else None

    patients, controls = (
        [row for row in rows if row["patient"] == is_patient] for is_patient in (1, 0)
    )
    statistics: dict[str, Any] = {"patients": len(patients), "controls": len(controls)}
    statistics |= asdict(
        compute_cohort_metrics(
            [bool(row.get("detected")) for row in patients],
            [row.get("false_clusters", 0) for row in patients],
            [row["false_clusters"] if row.get("candidates") else None for row in controls],
        )
    )
    for criterion in ("hit", "touch"):
        for max_rank in (1, 5, 10):
            statistics[f"{criterion}_in_top_{max_rank}_percent"] = compute_mean(
                [100 * ((row.get(f"{criterion}_rank") or inf) <= max_rank) for row in patients]
            )
    statistics["mean_dice"] = compute_mean([row.get("dice", 0) for row in patients])
    for name, group in (("patient", patients), ("control", controls)):
        statistics[f"false_clusters_per_{name}"] = compute_mean(
            [row["false_clusters"] for row in group if "false_clusters" in row]
        )
    return statistics
