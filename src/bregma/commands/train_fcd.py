"""`bregma train --preset fcd`: fine-tune the dysplasia classifier on a BIDS cohort with masks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

import bregma
from bregma.commands.evaluate_lesions import detect_case
from bregma.compute import Array
from bregma.cortex.reconstruction import Cortex
from bregma.cortex.reconstruction_file import (
    StoredReconstruction,
    read_reconstruction,
    write_reconstruction,
)
from bregma.datasets.fcd_bids import LesionCase, find_lesion_cases, has_lesion_masks
from bregma.errors import InputError, format_error
from bregma.fcd.classifier_file import PATTERN_FILE, Classifier, read_classifier, write_classifier
from bregma.fcd.norms import Norms
from bregma.fcd.norms_file import DEFAULT_NORMS, read_norms
from bregma.fcd.scoring import compute_detection_threshold
from bregma.io.files import check_not_an_input, check_writable, create_suffix_error, has_suffix
from bregma.io.images import compute_input_sha256, read_image
from bregma.io.tables import write_table
from bregma.progress import log
from bregma.provenance import NO_PROVENANCE
from bregma.workflows.cortex import reconstruct_cortex
from bregma.workflows.fcd_evaluation import compute_case_row, compute_cohort_statistics
from bregma.workflows.fcd_fine_tuning import (
    TrainingSubject,
    assign_folds,
    fine_tune_tensors,
    list_false_strengths,
)

# These are heuristic.
_MIN_PATIENT_COUNT = 2
_DEFAULT_FOLD_COUNT = 5
_STEPS_PER_PATIENT, _STEP_COUNT_RANGE = 20, (200, 1500)

Row = dict[str, Any]


@dataclass(frozen=True)
class FineTuningOptions:
    """The options of a fine-tuning run. None selects the default."""

    leave_out: tuple[str, ...] = ()
    fold_count: int | None = None
    step_count: int | None = None
    seed: int = 0


@dataclass(frozen=True)
class _PreparedCase:
    """A usable case, with its metrics under the initial weights."""

    case: LesionCase
    scan_hash: str
    reconstruction_path: Path
    subject: TrainingSubject
    initial_row: Row


def train_classifier(
    directory: Path,
    output_path: Path,
    options: FineTuningOptions,
    *,
    start: Path | None = None,
    norms: Path | None = None,
    cache: Path | None = None,
) -> list[Row]:
    """Write weights that are fine-tuned on all subjects, and their cross-validation's table.

    The returned rows of that table give each of `evaluate`'s measures before and after.
    """
    if not has_suffix(output_path, [".safetensors"]):
        raise InputError(f"{output_path}: {create_suffix_error(['.safetensors'])}")
    table_path, cache = (
        output_path.with_suffix(".validation.tsv"),
        cache or output_path.with_suffix(".cortices"),
    )
    check_not_an_input(output_path, [start, PATTERN_FILE])
    for path in (output_path, table_path):
        check_writable(path)
    initial, control_norms = (
        read_classifier(start or PATTERN_FILE),
        read_norms(norms or DEFAULT_NORMS),
    )
    prepared = _prepare_cases(
        _select_cases(directory, options.leave_out), initial, control_norms, cache
    )
    patient_count = _count_patients([item.case for item in prepared], directory)
    fold_count = min(options.fold_count or _DEFAULT_FOLD_COUNT, patient_count)
    step_count = options.step_count or int(
        np.clip(_STEPS_PER_PATIENT * patient_count, *_STEP_COUNT_RANGE)
    )

    def fine_tune(cases: Sequence[_PreparedCase]) -> Classifier:
        tensors = fine_tune_tensors(
            initial, [item.subject for item in cases], step_count, options.seed
        )
        return Classifier(tensors, initial.scan_hashes.union(item.scan_hash for item in cases))

    folds = assign_folds([item.case.is_patient for item in prepared], fold_count, options.seed)
    tuned_rows, threshold = _cross_validate(prepared, folds, fine_tune, control_norms)
    before, after = map(
        compute_cohort_statistics, ([item.initial_row for item in prepared], tuned_rows)
    )
    log.info("Training on all %d subjects", len(prepared))
    write_classifier(replace(fine_tune(prepared), min_threshold=threshold), output_path)
    rows = [
        {"measure": name, "initial": before[name], "fine_tuned": after[name]} for name in before
    ]
    write_table(rows, table_path)
    if after["cluster_f1"] < before["cluster_f1"]:
        log.warning("Fine-tuning lowered the cross-validated F1, so prefer the initial weights.")
    return rows


def _select_cases(directory: Path, leave_out: Sequence[str]) -> list[LesionCase]:
    if not has_lesion_masks(directory):
        raise InputError(f"{directory}: expected a BIDS directory with *_roi lesion masks")
    cases = find_lesion_cases(directory)
    if unknown := set(leave_out) - {case.name for case in cases}:
        raise InputError(f"{directory}: there is no subject {min(unknown)} to leave out")
    cases = [case for case in cases if case.name not in leave_out]
    _count_patients(cases, directory)
    return cases


def _count_patients(cases: Sequence[LesionCase], directory: Path) -> int:
    """Return the number of cases with a lesion mask, and raise `InputError` if it is too low."""
    if (count := sum(case.lesion is not None for case in cases)) < _MIN_PATIENT_COUNT:
        raise InputError(
            f"{directory}: expected at least {_MIN_PATIENT_COUNT} usable subjects with a lesion "
            f"mask, received {count}"
        )
    return count


def _prepare_cases(
    cases: Sequence[LesionCase], initial: Classifier, norms: Norms, cache_directory: Path
) -> list[_PreparedCase]:
    """Reconstruct and score each case. One that can't be used is left out with a warning."""
    prepared: list[_PreparedCase] = []
    for index, case in enumerate(cases, 1):
        log.info("[%d/%d] %s", index, len(cases), case.name)
        scan_hash = compute_input_sha256(case.t1) or ""
        path = cache_directory / f"{scan_hash[:20]}-{bregma.__version__}.npz.gz"
        check_writable(path)
        try:
            if case.is_patient and not case.lesion:
                raise InputError("it is a patient without a lesion mask")
            # A scan on both sides of a split would inflate the cross-validation.
            if any(item.scan_hash == scan_hash for item in prepared):
                raise InputError("its T1 is a copy of another subject's")
            cortex = _load_cortex(case.t1, path)
            if cortex.verdict.status == "fail":
                raise InputError(f"its reconstruction failed. {' '.join(cortex.verdict.reasons)}")
            result, lesion = detect_case(case, norms, initial, cortex)
            subject = TrainingSubject.from_cortex(cortex, lesion)
        except InputError as error:
            log.warning("%s is left out: %s", case.name, format_error(error))
            continue
        if scan_hash in initial.scan_hashes:
            log.warning(
                "The initial weights were trained on %s, which biases the figures.", case.name
            )
        row = compute_case_row(result.clusters, result.ranks, lesion) | {"patient": case.is_patient}
        prepared.append(_PreparedCase(case, scan_hash, path, subject, row))
    return prepared


def _load_cortex(t1_path: Path, cache_path: Path) -> Cortex:
    """Return the reconstruction of a T1, which is cached so that an interrupted run resumes."""
    if cache_path.exists():
        return read_reconstruction(cache_path).cortex
    cortex = reconstruct_cortex(t1 := read_image(t1_path))
    write_reconstruction(StoredReconstruction(cortex, t1.grid, None), cache_path, NO_PROVENANCE)
    return cortex


def _cross_validate(
    prepared: Sequence[_PreparedCase],
    folds: Array,
    fine_tune: Callable[[Sequence[_PreparedCase]], Classifier],
    norms: Norms,
) -> tuple[list[Row], float]:
    """Return each case's metrics under weights without it, and the threshold that all imply."""
    outcomes, fold_count = [], folds.max() + 1
    for fold in range(fold_count):
        log.info("Cross-validating fold %d of %d", fold + 1, fold_count)
        classifier = fine_tune(list(compress(prepared, folds != fold)))
        for item in compress(prepared, folds == fold):
            cortex = _load_cortex(item.case.t1, item.reconstruction_path)
            result, lesion = detect_case(item.case, norms, classifier, cortex)
            outcomes.append((result.clusters, result.ranks, lesion))
    strengths = np.array([list_false_strengths(*outcome) for outcome in outcomes])
    # A case's own false clusters don't set the threshold at which it is scored.
    rows = [
        compute_case_row(*outcome, compute_detection_threshold(np.delete(strengths, index, 0)))
        | {"patient": outcome[2] is not None}
        for index, outcome in enumerate(outcomes)
    ]
    return rows, compute_detection_threshold(strengths)
