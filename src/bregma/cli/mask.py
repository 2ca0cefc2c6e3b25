"""Options of `bregma mask`."""

from pathlib import Path
from typing import Annotated

import typer

from bregma.cli.shared import (
    Dicom,
    Force,
    IgnorePatientIds,
    NoReport,
    OutputDirectoryOption,
    print_result,
)


def run_command(
    t1: Annotated[Path, typer.Argument(help="A whole-head T1.")],
    flair: Annotated[Path, typer.Argument(help="A FLAIR of the same head.")],
    out: OutputDirectoryOption,
    t1_mask: Annotated[
        Path | None, typer.Option(metavar="MASK", help="The T1's brain mask, if you have one.")
    ] = None,
    dilate: Annotated[
        float, typer.Option(metavar="MM", help="Dilate the mask by this distance.")
    ] = 0.0,
    dicom: Dicom = False,
    force: Force = False,
    ignore_patient_ids: IgnorePatientIds = False,
    no_report: NoReport = False,
) -> None:
    """Transfer a T1's brain mask to a FLAIR, with quality control."""
    from bregma.commands.mask import run_mask
    from bregma.execution.export_policy import DicomOptions

    options = DicomOptions(dicom, force, ignore_patient_ids)
    summary = run_mask(
        t1, flair, out, t1_mask=t1_mask, dilation=dilate, dicom=options, report=not no_report
    )
    print_result(summary, out)
