"""Evaluate dysplasia detection on a BIDS cohort with lesion masks (`bregma evaluate`)."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from bregma.cortex.reconstruction import Cortex
from bregma.datasets.ages import read_age
from bregma.datasets.fcd_bids import LesionCase, find_lesion_cases
from bregma.errors import InputError
from bregma.execution.parallel import IN_PROCESS, Workers, map_ordered, record_error
from bregma.execution.reports import bind_report
from bregma.execution.run_context import open_run
from bregma.fcd.classifier_file import Classifier, read_classifier
from bregma.fcd.norms import Norms
from bregma.fcd.norms_file import DEFAULT_NORMS, read_norms
from bregma.geometry import Volume
from bregma.io.images import compute_input_sha256, read_image, read_labels
from bregma.io.summary import Summary
from bregma.io.tables import write_table
from bregma.report.cohort import CohortCase, render_cohort_page
from bregma.report.tables import build_record_tables
from bregma.verdict import Verdict
from bregma.workflows.fcd import DysplasiaDetection, detect_dysplasia
from bregma.workflows.fcd_evaluation import (
    compute_case_row,
    compute_cohort_statistics,
    resample_lesion_mask,
)


def evaluate_lesions(
    directory: Path,
    output_directory: Path,
    *,
    patients: Sequence[str] = (),
    norms: Path | None = None,
    weights: Path | None = None,
    workers: Workers = IN_PROCESS,
    report: bool = True,
) -> Summary:
    """Run `fcd` on `patients`, or on every subject. A failed run counts as a missed lesion."""
    cases, norms = find_lesion_cases(directory), (norms or DEFAULT_NORMS).absolute()
    if unknown_subjects := sorted(set(patients) - {case.name for case in cases}):
        raise InputError(f"{directory}: the dataset has no subject {unknown_subjects[0]} with a T1")
    cases = [case for case in cases if not patients or case.name in patients]
    control_hashes = {
        source["sha256"][0] for source in read_norms(norms).sources if not source["set_aside"]
    }
    classifier = read_classifier(weights) if weights else None
    inputs = {
        f"{case.name}: {role}": path for case in cases for role, path in case.get_paths().items()
    }
    with open_run(
        "evaluate",
        output_directory,
        inputs=inputs | {"norms": norms, "weights": weights},
        settings={"patients": patients or "all"},
    ) as run:
        if control_cases := [
            case for case in cases if compute_input_sha256(case.t1) in control_hashes
        ]:
            run.add_note(
                "Skipped, as they are in the norms: "
                f"{', '.join(case.name for case in control_cases)}"
            )
        if training_cases := [
            case
            for case in cases
            if classifier and compute_input_sha256(case.t1) in classifier.scan_hashes
        ]:
            run.add_note(
                "Skipped, as the weights were trained on them: "
                f"{', '.join(case.name for case in training_cases)}"
            )
        if unmasked_cases := [case for case in cases if case.is_patient and not case.lesion]:
            run.add_note(
                "Skipped, as they have no lesion mask: "
                f"{', '.join(case.name for case in unmasked_cases)}"
            )
        cases = [
            case for case in cases if case not in control_cases + training_cases + unmasked_cases
        ]
        outcomes = map_ordered(partial(_run_case, norms, classifier), cases, workers)
        report_cases = [
            _create_report_case(case, outcome, norms)
            for case, outcome in zip(cases, outcomes, strict=True)
        ]
        rows = [
            {"subject": case.name, "verdict": case.verdict.status, **case.values}
            for case in report_cases
        ]
        run.save_with_writer("cases.tsv", partial(write_table, rows))
        statistics = compute_cohort_statistics(rows)
        flagged_count = sum(case.verdict.status != "pass" for case in report_cases)
        verdict = Verdict.from_reason(
            "review" if flagged_count or not report_cases else "pass",
            f"{flagged_count} of {len(report_cases)} subjects call for review or failed.",
        )

        renderer = bind_report(
            render_cohort_page,
            "Dysplasia in a cohort",
            report_cases,
            list(build_record_tables(statistics)),
            enabled=report,
        )
        return run.commit(verdict, {**statistics, "cases": rows}, renderer)


def _run_case(
    norms: Path, classifier: Classifier | None, case: LesionCase
) -> tuple[Verdict, dict[str, Any]]:
    result, lesion = detect_case(case, read_norms(norms), classifier)
    return result.verdict, compute_case_row(result.clusters, result.ranks, lesion)


def detect_case(
    case: LesionCase, norms: Norms, classifier: Classifier | None, cortex: Cortex | None = None
) -> tuple[DysplasiaDetection, Volume | None]:
    """Return the detection in `case`, or in its reconstruction `cortex`, and its lesion mask."""
    flair = read_image(case.flair) if case.flair else None
    lesion = read_labels(case.lesion).as_mask() if case.lesion else None
    result = detect_dysplasia(
        cortex or read_image(case.t1),
        norms,
        flair=flair,
        age=read_age(case.t1),
        with_maps=False,
        weights=classifier,
    )
    return result, lesion and resample_lesion_mask(
        lesion, result, is_drawn_on_t1=case.is_drawn_on_t1
    )


def _create_report_case(
    case: LesionCase, outcome: tuple[Verdict, dict[str, Any]] | Exception, norms: Path
) -> CohortCase:
    if isinstance(outcome, Exception):
        cause = record_error(case.name, outcome, case.get_paths() | {"norms": norms})
        outcome = Verdict.from_reason("fail", cause), {}
    verdict, values = outcome
    return CohortCase(case.name, verdict, {"patient": int(case.is_patient), **values})
