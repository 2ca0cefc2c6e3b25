"""`bregma check`: assess a transform between two scans."""

from pathlib import Path

from bregma.execution.reports import bind_report
from bregma.execution.run_context import RunContext, open_run
from bregma.geometry import Transform, Volume
from bregma.io.summary import Summary
from bregma.io.transforms import read_transform
from bregma.types import TransformFormat
from bregma.workflows.check import TransformCheck, check_transform


def run_check(
    fixed: Path,
    moving: Path,
    transform: Path,
    out: Path,
    *,
    format: TransformFormat | None = None,
    report: bool = True,
) -> Summary:
    """Assess a transform from fixed to moving points, which any tool may have made."""
    inputs = {"fixed": fixed, "moving": moving, "transform": transform}
    with open_run("check", out, inputs=inputs, settings={"format": format}) as run:
        fixed_image, moving_image = run.read_images("fixed", "moving")
        mapping = read_transform(
            transform, fixed=fixed_image.grid, moving=moving_image.grid, format=format
        )
        result = check_transform(fixed_image, moving_image, mapping)
        return commit_check(run, result, fixed_image, moving_image, mapping, report=report)


def commit_check(
    run: RunContext,
    result: TransformCheck,
    fixed_image: Volume,
    moving_image: Volume,
    mapping: Transform,
    *,
    report: bool,
) -> Summary:
    """Add the files of `result` to `run`, and commit it."""
    if mapping.provenance.status in ("review", "fail"):
        run.add_note(f"transform: it was written with the verdict `{mapping.provenance.status}`.")
    renderer = bind_report(
        "bregma.report.registration:render_registration_page",
        fixed_image,
        moving_image,
        mapping,
        enabled=report,
    )
    measures = {"evidence": result.evidence, "deformation": result.deformation}
    return run.commit(result.verdict, measures, renderer)
