"""Evaluate brain-shift correction on RESECT or ReMIND2Reg (`bregma evaluate`)."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from bregma.datasets.resect_remind import SweepCase, find_sweep_cases, write_submission
from bregma.errors import InputError
from bregma.execution.parallel import IN_PROCESS, Workers, map_ordered, record_error
from bregma.execution.run_context import open_run
from bregma.geometry import IDENTITY, Transform, Volume
from bregma.io.files import AnyPath
from bregma.io.images import read_image
from bregma.io.summary import Summary
from bregma.io.tables import write_table
from bregma.io.transforms import write_transform
from bregma.measure.landmarks import compute_landmark_error
from bregma.measure.statistics import add_fdr_q_values, run_paired_test
from bregma.progress import log
from bregma.report.blocks import Block, Figure, Highlight
from bregma.report.cohort import CohortCase, render_cohort_page
from bregma.report.intraop import draw_alignment_figure
from bregma.report.tables import build_list_table
from bregma.ultrasound.quality_rules import ACCURACY_DISCLAIMER
from bregma.ultrasound.sweep_history import RegisteredSweep
from bregma.verdict import SEVERITY, Verdict
from bregma.workflows.intraop import BrainShift, correct_brain_shift

_REPORTED_MEASURES = ("as_tracked_mm", "tre_mm", "estimated_error_mm", "mean_shift_mm")


@dataclass(frozen=True)
class _Operation:
    """The sweeps that share one MRI, in the order of their acquisition."""

    cases: Sequence[SweepCase]

    @property
    def name(self) -> str:
        return ", ".join(case.name for case in self.cases)


@dataclass(frozen=True)
class _CaseResult:
    case: SweepCase
    verdict: Verdict
    values: dict[str, Any]
    figure: Figure | None = None
    files: dict[str, Path] = field(default_factory=dict)
    notes: Sequence[str] = ()

    def to_record(self) -> dict[str, Any]:
        names = {"case": self.case.name, "group": self.case.group, "mri": self.case.mri.name}
        reasons = " ".join(self.verdict.reasons)
        return names | {"verdict": self.verdict.status} | self.values | {"reasons": reasons}


def evaluate_sweeps(
    directory: AnyPath,
    output_directory: AnyPath,
    *,
    patients: Sequence[str] = (),
    workers: Workers = IN_PROCESS,
    report: bool = True,
) -> Summary:
    """Register every sweep that has an MRI, or those of `patients`, such as Case2 or 0098."""
    cases, unpaired_sweeps = find_sweep_cases(Path(directory).absolute())
    if unknown_patients := sorted(set(patients) - {case.patient for case in cases}):
        raise InputError(
            f"{directory}: there is no patient {unknown_patients[0]}. "
            f"Patients are named like {cases[0].patient}"
        )
    cases = [case for case in cases if not patients or case.patient in patients]
    inputs = {
        f"{case.name}: {role}": path for case in cases for role, path in case.get_paths().items()
    }
    with open_run(
        "evaluate", output_directory, inputs=inputs, settings={"patients": patients or "all"}
    ) as run:
        if unpaired_sweeps and not patients:
            log.warning("No MRI for: %s", ", ".join(path.name for path in unpaired_sweeps))
            run.add_note(f"Sweeps skipped because they have no MRI: {len(unpaired_sweeps)}.")
        operations = _group_by_operation(cases)
        job = partial(_run_operation, run.create_workspace(), report)
        outcomes = []
        for operation, result in zip(
            operations, map_ordered(job, operations, workers), strict=True
        ):
            if isinstance(result, Exception):
                result = [_record_failure(case, result) for case in operation.cases]
            outcomes += result
        for outcome in outcomes:
            for name, file in outcome.files.items():
                run.save_with_writer(name, file.replace)
            for note in outcome.notes:
                run.add_note(note)
        outcomes.sort(key=_get_review_priority, reverse=True)
        records = [outcome.to_record() for outcome in outcomes]
        run.save_with_writer("cases.tsv", partial(write_table, records))
        measures = {"cases": records, **_compute_statistics(outcomes)}
        page = partial(_render_page, outcomes)
        return run.commit(_combine_verdicts(outcomes), measures, page if report else None)


def _group_by_operation(cases: Sequence[SweepCase]) -> list[_Operation]:
    by_mri: dict[Path, list[SweepCase]] = {}
    for case in cases:
        by_mri.setdefault(case.mri, []).append(case)
    return [_Operation(sorted(group, key=lambda case: case.stage)) for group in by_mri.values()]


def _record_failure(case: SweepCase, error: Exception) -> _CaseResult:
    cause = record_error(case.name, error, case.get_paths())
    return _CaseResult(case, Verdict.from_reason("fail", cause), {})


def _run_operation(workspace: Path, report: bool, operation: _Operation) -> list[_CaseResult]:
    """Run each case in order, with the latest sweep that passed as the previous one."""
    outcomes, previous = [], None
    for case in operation.cases:
        try:
            outcome, shift = _run_case(workspace, report, case, previous)
        except Exception as error:  # The later sweeps may be readable.
            outcome, shift = _record_failure(case, error), None
        if shift and shift.verdict.status == "pass":
            previous = shift.registered_sweep
        outcomes.append(outcome)
    return outcomes


def _run_case(
    workspace: Path, report: bool, case: SweepCase, previous: RegisteredSweep | None
) -> tuple[_CaseResult, BrainShift | None]:
    """Register and score one case. If registration fails, use the tracked pose instead."""
    ultrasound, mri = read_image(case.ultrasound), read_image(case.mri, allow_constant=True)
    transform: Transform = IDENTITY
    values: dict[str, Any] = {}
    files, result = {}, None
    try:
        result = correct_brain_shift(mri, ultrasound, previous=previous)
    except Exception as error:
        cause = record_error(case.name, error, case.get_paths())
        verdict, figure = Verdict.from_reason("fail", f"It is left as tracked: {cause}"), None
    else:
        transform, verdict = result.transform, result.verdict
        figure = (
            draw_alignment_figure(ultrasound, result.sweep.mask, mri, transform) if report else None
        )
        values = {
            "estimated_error_mm": result.shift.estimated_error_mm,
            "mean_shift_mm": result.shift.mean_shift_mm,
            "folding_percent": result.deformation.folding_percent,
            "sd_log_jacobian": result.deformation.sd_log_jacobian,
            "used_previous": result.earlier_ranks is not None,
        }
        displacement_field = transform.to_warp(ultrasound.grid.with_spacing(1).pad_by_margin(1))
        files[f"transforms/{case.name}.nii.gz"] = path = workspace / f"{case.name}.nii.gz"
        write_transform(displacement_field, path)
    if case.submission:
        files[f"submission/{case.submission}"] = path = workspace / case.submission
        write_submission(transform, ultrasound.grid, mri.grid, path)
    try:
        values = _compute_landmark_measures(case, transform, ultrasound, mri) | values
    except InputError as error:
        cause = record_error(case.name, error, case.get_paths())
        verdict = Verdict.from_findings(
            [verdict, Verdict.from_reason("review", f"It isn't scored: {cause}")]
        )
    scans = {"ultrasound": ultrasound, "mri": mri}
    notes = [f"{case.name}: {role}: {note}" for role, scan in scans.items() for note in scan.notes]
    return _CaseResult(case, verdict, values, figure, files, notes), result


def _compute_landmark_measures(
    case: SweepCase, transform: Transform, sweep: Volume, mri: Volume
) -> dict[str, Any]:
    if not case.landmarks:
        return {}
    error = compute_landmark_error(transform, *case.read_landmarks(sweep.grid, mri.grid))
    return {
        "landmarks": error.landmarks,
        "as_tracked_mm": error.before_mm,
        "tre_mm": error.tre_mm,
        "tre30_mm": error.tre30_mm,
        "without_mean_offset_mm": error.without_mean_offset_mm,
    }


def _get_review_priority(outcome: _CaseResult) -> tuple[int, float]:
    """Return a sort key of the verdict's severity, then the measured or estimated error."""
    error = outcome.values.get("tre_mm", outcome.values.get("estimated_error_mm", 0.0))
    return SEVERITY[outcome.verdict.status], error


def _is_worse(values: dict[str, Any]) -> bool:
    return bool(values["tre_mm"] > values["as_tracked_mm"])


def _compute_statistics(outcomes: Sequence[_CaseResult]) -> dict[str, Any]:
    """Return each group's mean errors and paired test, including cases of every verdict."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for outcome in sorted(outcomes, key=lambda outcome: outcome.case.group):
        if "tre_mm" in outcome.values:
            groups.setdefault(outcome.case.group, []).append(outcome.values)
    measure_names = ("as_tracked_mm", "tre_mm", "tre30_mm", "without_mean_offset_mm")
    return {
        "groups": [
            {"group": group, "cases": len(rows), "made_worse": sum(map(_is_worse, rows))}
            | {f"mean_{name}": fmean(row[name] for row in rows) for name in measure_names}
            for group, rows in groups.items()
        ],
        "paired_tests": add_fdr_q_values(
            [
                run_paired_test(
                    "tre_mm",
                    (f"Bregma, {group}", "as tracked"),
                    *([row[name] for row in rows] for name in ("tre_mm", "as_tracked_mm")),
                )
                for group, rows in groups.items()
            ]
        ),
    }


def _combine_verdicts(outcomes: Sequence[_CaseResult]) -> Verdict:
    statuses = [outcome.verdict.status for outcome in outcomes]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in SEVERITY)
    status = statuses[0] if len(set(statuses)) == 1 else "review"
    reasons = (
        f"The cases' verdicts, which don't use the landmark errors: {counts}.",
        ACCURACY_DISCLAIMER,
    )
    return Verdict(status, reasons)


def _render_page(outcomes: Sequence[_CaseResult], summary: Summary) -> str:
    cases = [
        CohortCase(
            outcome.case.name,
            outcome.verdict,
            {key: outcome.values.get(key) for key in _REPORTED_MEASURES},
            outcome.figure,
        )
        for outcome in outcomes
    ]
    titles = {"groups": "Landmark error", "paired_tests": "Paired tests of first minus second"}
    measures = summary["measures"]
    tables: list[Block] = [
        build_list_table(measures[table_name], title)
        for table_name, title in titles.items()
        if measures[table_name]
    ]
    scored_values = [outcome.values for outcome in outcomes if "tre_mm" in outcome.values]
    labels = {"as_tracked_mm": "Mean landmark error as tracked", "tre_mm": "After correction"}
    highlights = [
        Highlight(text, fmean(row[key] for row in scored_values), "mm")
        for key, text in labels.items()
        if scored_values
    ]
    return render_cohort_page(summary, "Brain shift in a cohort", cases, tables, highlights)
