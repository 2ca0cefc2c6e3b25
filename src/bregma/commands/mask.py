"""`bregma mask`: transfer a T1's brain mask to a FLAIR."""

from pathlib import Path

from bregma.execution.export_policy import NO_EXPORT, DicomOptions
from bregma.execution.reports import bind_report
from bregma.execution.run_context import RunContext, open_run
from bregma.geometry import Volume
from bregma.io.summary import Summary
from bregma.workflows.mask import MaskTransfer, transfer_mask


def run_mask(
    t1: Path,
    flair: Path,
    out: Path,
    *,
    t1_mask: Path | None = None,
    dilation: float = 0.0,
    dicom: DicomOptions = NO_EXPORT,
    report: bool = True,
) -> Summary:
    """Resample the T1's brain mask onto the FLAIR's grid, dilated by `dilation` mm."""
    inputs = {"t1": t1, "flair": flair, "t1_mask": t1_mask}
    with open_run(
        "mask", out, inputs=inputs, settings={"dilation_mm": dilation}, dicom=dicom
    ) as run:
        t1_image, flair_image = run.read_images("t1", "flair")
        result = transfer_mask(t1_image, flair_image, run.read_mask("t1_mask"), dilation=dilation)
        return commit_mask_transfer(run, result, t1_image, flair_image, report=report)


def commit_mask_transfer(
    run: RunContext, result: MaskTransfer, t1_image: Volume, flair_image: Volume, *, report: bool
) -> Summary:
    """Add the files of `result` to `run`, and commit it."""
    run.save("mask.nii.gz", result.mask)
    run.save("t1_mask.nii.gz", result.t1_mask)
    run.save("transform.mat", result.transform)

    renderer = bind_report(
        "bregma.report.masks:render_mask_page",
        flair_image,
        result.mask,
        t1_image,
        result.transform,
        enabled=report,
    )
    measures = {"mask": result.description, "evidence": result.evidence, "brain": result.brain}
    return run.commit(result.verdict, measures, renderer)
