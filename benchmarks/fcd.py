"""The figures of dysplasia in docs/validation.md: python benchmarks/fcd.py DATA [SECTION ...]"""

from typing import NamedTuple

import numpy as np

import bregma
from bregma.fcd.classifier_file import Classifier, load_bundled_classifier
from bregma.fcd.scoring import METHODS, compute_detection_threshold
from bregma.measure.agreement import compute_dice
from bregma.measure.detection import compute_detection_metrics
from bregma.simulation.lesions import Lesion
from bregma.workflows.fcd import detect_dysplasia
from cortex_cases import cache_result
from fcd_cases import (
    HEALTHY_CASES,
    NEW_KIND_CASES,
    OTHER_SCANNER_CASES,
    OWN_SCANNER_CASES,
    RESCAN_CASES,
    SIMULATOR_CASES,
    STRENGTHS,
    get_cache_key,
    load_patient,
)
from harness import print_markdown_table, run_sections

AGE_YEARS = 30
VOLUME_RANGES_ML = ((0.3, 0.8), (0.8, 2), (2, 5), (5, 16))
FINE_TUNING_SCAN_COUNT, FINE_TUNING_STEP_COUNT = 2, 200
MAX_SAME_CLUSTER_DISTANCE_MM = 10


class Outcome(NamedTuple):
    """A lesion's result, without the clusters of the scan's other lesions.

    `top_centre` is the centre of the top cluster, if that is marked.
    """

    lesion: Lesion
    rank: float
    is_marked: bool
    dice: float
    top_centre: tuple[float, ...] | None


def detect(cortex, method="inflation", classifier=None):
    norms = bregma.read_norms()
    return detect_dysplasia(
        cortex, norms, age=AGE_YEARS, method=method, with_maps=False, weights=classifier
    )


def score_lesions(result, masks):
    """Yield each lesion's outcome. A cluster must hit it, as `bregma evaluate` defines that."""
    ranks = result.ranks
    insides = {
        lesion: bregma.resample_labels(mask, onto=ranks.grid).data for lesion, mask in masks.items()
    }
    for lesion, mask in masks.items():
        hit_rank = compute_detection_metrics(ranks, 0, mask).hit_rank
        other_ranks = set().union(
            *(ranks.data[insides[other]] for other in masks if other != lesion)
        )
        clusters = [
            item
            for item in result.clusters
            if item.rank == hit_rank or item.rank not in other_ranks
        ]
        top_centre = clusters[0].centre if clusters[0].marked else None
        if hit_rank is None:
            yield Outcome(lesion, np.inf, False, 0.0, top_centre)
        else:
            cluster, dice = (
                result.clusters[hit_rank - 1],
                compute_dice(ranks.data == hit_rank, insides[lesion]),
            )
            yield Outcome(lesion, clusters.index(cluster) + 1, cluster.marked, dice, top_centre)


def load_outcomes(data_directory, cases, method="inflation"):
    def evaluate_case(case):
        cortex, masks = load_patient(data_directory, case)
        methods = METHODS[:1] if case.is_rescan else METHODS
        return {
            name: list(map(tuple, score_lesions(detect(cortex, name), masks))) for name in methods
        }

    return [
        Outcome(*row)
        for case in cases
        for row in cache_result(
            f"outcomes-{get_cache_key(case)}", lambda case=case: evaluate_case(case)
        )[method]
    ]


def count_outcomes(outcomes):
    """Return the numbers of lesions ranked first, in the top five and marked."""
    rank_counts = (sum(item.rank <= max_rank for item in outcomes) for max_rank in (1, 5))
    return *rank_counts, sum(item.is_marked for item in outcomes)


def print_detection_table(data_directory, groups):
    """Print a row for each title of `groups`, which maps to cases and a predicate of a lesion."""
    rows = []
    for title, (cases, predicate) in groups.items():
        outcomes, baseline = (
            [
                item
                for item in load_outcomes(data_directory, cases, method)
                if predicate(item.lesion)
            ]
            for method in METHODS
        )
        if outcomes:
            dice = np.median([item.dice for item in outcomes])
            rows.append(
                (title, len(outcomes), *count_outcomes(outcomes), dice, *count_outcomes(baseline))
            )
    counts = ("First", "Top five", "Marked")
    baseline_counts = (f"MAP18: {name.lower()}" for name in counts)
    print_markdown_table(("Lesions", "Number", *counts, "Median Dice", *baseline_counts), rows)


def create_subgroups(cases):
    predicates = {"All": lambda _: True}
    for strength in STRENGTHS:
        predicates[f"Strength {strength}"] = lambda lesion, value=strength: lesion.strength == value
    for limits in VOLUME_RANGES_ML:
        predicates["{}-{} mL".format(*limits)] = lambda lesion, limits=limits: (
            limits[0] <= lesion.volume_ml < limits[1]
        )
    for kind in cases[0].kinds:
        predicates[f"`{kind}`"] = lambda lesion, kind=kind: lesion.kind == kind
    return {title: (cases, predicate) for title, predicate in predicates.items()}


def measure_simulated_lesions(data_directory, _):
    print_detection_table(data_directory, create_subgroups(SIMULATOR_CASES))


def measure_unseen_lesions(data_directory, _):
    """Measure detection of lesions designed blind to the detector, and not used in training."""
    scanners = {"The controls' scanner": OWN_SCANNER_CASES, "Other scanners": OTHER_SCANNER_CASES}
    groups = create_subgroups(OWN_SCANNER_CASES + OTHER_SCANNER_CASES)
    print_detection_table(
        data_directory,
        groups | {title: (cases, lambda _: True) for title, cases in scanners.items()},
    )


def measure_false_positives(data_directory, _):
    """Print the marks in real scans of other scanners, and in the calibration controls."""

    def compute_row(case):
        result = detect(load_patient(data_directory, case)[0])
        top, marked_count = result.clusters[0], sum(item.marked for item in result.clusters)
        location = f"{top.side} {top.region}"
        return (
            case.name,
            result.verdict.status,
            marked_count,
            top.strength,
            location,
            top.stability_percent,
        )

    header = ("Scan", "Verdict", "Marked", "Top strength", "Top cluster", "Stability, %")
    print_markdown_table(header, map(compute_row, HEALTHY_CASES))
    strengths = bregma.read_norms().control_strengths["inflation"]
    counts = np.array(
        [
            (row > compute_detection_threshold(np.delete(strengths, index, 0))).sum()
            for index, row in enumerate(strengths)
        ]
    )
    row = len(counts), compute_detection_threshold(strengths), counts.sum(), (counts == 0).sum()
    print_markdown_table(
        ("Calibration controls", "Threshold", "Clusters above it", "Without any"), [row]
    )


def measure_rescans(data_directory, _):
    """Count the lesions whose top marked cluster is the same in a simulated rescan."""
    rescans = [case._replace(is_rescan=True) for case in RESCAN_CASES]
    first, second = (
        [item.top_centre for item in load_outcomes(data_directory, cases)]
        for cases in (RESCAN_CASES, rescans)
    )
    counts = dict.fromkeys(
        ("Same cluster", "Another cluster", "Marked in one", "Marked in none"), 0
    )
    for before, after in zip(first, second, strict=True):
        if before and after:
            is_same = np.linalg.norm(np.subtract(before, after)) < MAX_SAME_CLUSTER_DISTANCE_MM
            counts["Same cluster" if is_same else "Another cluster"] += 1
        else:
            counts["Marked in one" if before or after else "Marked in none"] += 1
    print_markdown_table(tuple(counts), [tuple(counts.values())])


def measure_fine_tuning(data_directory, _):
    """Fine-tune on a new kind of lesion, and score that kind and the usual ones in other people."""
    from bregma.workflows.fcd_fine_tuning import TrainingSubject, fine_tune_tensors

    subjects, initial = [], load_bundled_classifier()
    for case in NEW_KIND_CASES[:FINE_TUNING_SCAN_COUNT]:
        cortex, masks = load_patient(data_directory, case)
        brain = cortex.brain.mask
        lesion = np.any(
            [bregma.resample_labels(mask, onto=brain.grid).data for mask in masks.values()], 0
        )
        subjects.append(TrainingSubject.from_cortex(cortex, brain.with_data(lesion)))
    tuned = Classifier(fine_tune_tensors(initial, subjects, FINE_TUNING_STEP_COUNT), frozenset())
    groups = {
        "New kind": NEW_KIND_CASES[FINE_TUNING_SCAN_COUNT:],
        "Other kinds": OTHER_SCANNER_CASES[:2],
    }
    rows = []
    for title, cases in groups.items():
        patients = [load_patient(data_directory, case) for case in cases]
        for name, classifier in (("bundled", initial), ("fine-tuned", tuned)):
            results = [(detect(cortex, classifier=classifier), masks) for cortex, masks in patients]
            outcomes = [item for pair in results for item in score_lesions(*pair)]
            marked_count = sum(item.marked for result, _ in results for item in result.clusters)
            rows.append((title, name, len(outcomes), *count_outcomes(outcomes), marked_count))
    print_markdown_table(
        ("Lesions", "Weights", "Number", "First", "Top five", "Marked", "All marks"), rows
    )


if __name__ == "__main__":
    run_sections(
        lesions=measure_simulated_lesions,
        unseen_lesions=measure_unseen_lesions,
        false_alarms=measure_false_positives,
        rescans=measure_rescans,
        fine_tuning=measure_fine_tuning,
    )
