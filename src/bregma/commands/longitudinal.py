"""`bregma longitudinal`: compare one subject's visits in a within-subject template."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from bregma.execution.export_policy import DicomOptions
from bregma.execution.reports import bind_report
from bregma.execution.run_context import RunContext, open_run
from bregma.io.summary import Summary
from bregma.io.tables import write_table
from bregma.provenance import Provenance
from bregma.verdict import Verdict
from bregma.workflows.inputs import add_findings
from bregma.workflows.longitudinal import (
    VisitComparison,
    check_visit_count,
    compare_visits,
    name_visit_inputs,
    split_visit_inputs,
)

_UNKNOWN_ORDER = Verdict.from_reason(
    "review",
    "The sessions' labels don't give their order, so the sign of the change may be reversed. Give "
    "each an acq_time in the subject's sessions.tsv.",
)


def run_longitudinal(
    scans: Sequence[Path],
    out: Path,
    *,
    flairs: Sequence[Path | None] = (),
    labels: Sequence[str] = (),
    is_order_known: bool = True,
    ignore_patient_ids: bool = False,
    report: bool = True,
) -> Summary:
    """Compare the T1s `scans` with the first. `labels` replace the visits' numbers in tables."""
    check_visit_count(len(scans), len(flairs))
    inputs = name_visit_inputs(scans, flairs)
    dicom = DicomOptions(ignore_patient_ids=ignore_patient_ids)
    with open_run("longitudinal", out, inputs=inputs, settings={}, dicom=dicom) as run:
        volumes = dict(zip(inputs, run.read_images(*inputs), strict=True))
        result = compare_visits(*split_visit_inputs(volumes))
        findings = [] if is_order_known else [_UNKNOWN_ORDER]
        return commit_visit_comparison(run, result, labels, findings, report=report)


def commit_visit_comparison(
    run: RunContext,
    result: VisitComparison,
    labels: Sequence[str] = (),
    findings: Sequence[Verdict] = (),
    *,
    report: bool,
) -> Summary:
    """Add the files of `result` to `run`, and commit it with any further `findings`."""
    run.save("template.nii.gz", result.template)
    run.save("mask.nii.gz", result.mask)
    run.save("compared_mask.nii.gz", result.compared_mask)
    rows, registered, differences = [], {}, {}
    baselines: dict[str, int] = {}
    for number, visit in enumerate(result.visits, 1):
        rows.append({"visit": labels[number - 1] if labels else number, **asdict(visit.volume)})
        for contrast, scan in (("t1", visit.t1), ("flair", visit.flair)):
            if scan is None:
                continue
            stem, caption = f"visit_{number}/{contrast}", f"{contrast.upper()} of visit {number}"
            baseline = baselines.setdefault(contrast, number)
            run.save(f"{stem}.nii.gz", scan.registered)
            run.save(f"{stem}_transform.mat", scan.transform)
            registered[caption] = scan.registered
            if scan.difference is not None:
                run.save(f"{stem}_difference.nii.gz", scan.difference)
                differences[f"{caption}, minus that of visit {baseline}"] = scan.difference
    run.save_with_provenance("volumes.tsv", partial(_write_volume_table, rows))
    renderer = bind_report(
        "bregma.report.longitudinal:render_longitudinal_page",
        result.template,
        result.mask,
        result.compared_mask,
        registered,
        differences,
        enabled=report,
    )
    measures = {
        "visits": rows,
        "evidence": result.evidence,
        "skull_stripped": result.evidence.skull_change_percent is None,
    }
    return run.commit(add_findings(result.verdict, findings), measures, renderer)


def _write_volume_table(rows: Sequence[Summary], path: Path, provenance: Provenance) -> None:
    write_table((row | {"verdict": provenance.status} for row in rows), path)
