"""Options of `bregma register`."""

from pathlib import Path
from typing import Annotated

import typer

from bregma.cli.shared import (
    AlsoImages,
    Dicom,
    Force,
    IgnorePatientIds,
    NoReport,
    OutputDirectoryOption,
    print_result,
)
from bregma.types import DeformableMetric, Model


def run_command(
    fixed: Annotated[Path, typer.Argument(help="The reference scan.")],
    moving: Annotated[Path, typer.Argument(help="The scan to align with it.")],
    out: OutputDirectoryOption,
    model: Annotated[
        Model,
        typer.Option(help="The kind of transform. The cortical one is for two T1s."),
    ] = "rigid",
    metric: Annotated[
        DeformableMetric | None,
        typer.Option(
            help="For the deformable model: B-splines with MIND-SSC for unlike contrasts, Demons "
            "with local correlation for like ones, or classic Demons. By default, chosen from "
            "the scans."
        ),
    ] = None,
    fixed_mask: Annotated[
        Path | None, typer.Option(metavar="MASK", help="Use only this part of the fixed scan.")
    ] = None,
    moving_mask: Annotated[
        Path | None, typer.Option(metavar="MASK", help="Use only this part of the moving scan.")
    ] = None,
    exclude: Annotated[
        Path | None,
        typer.Option(
            metavar="MASK",
            help="A lesion in the moving scan, which is to move with the tissue around it.",
        ),
    ] = None,
    also: AlsoImages = None,
    dicom: Dicom = False,
    force: Force = False,
    ignore_patient_ids: IgnorePatientIds = False,
    no_report: NoReport = False,
) -> None:
    """Align two head scans of any contrasts, from any pose."""
    from bregma.commands.register import run_register
    from bregma.execution.export_policy import DicomOptions

    options = DicomOptions(dicom, force, ignore_patient_ids)
    summary = run_register(
        fixed,
        moving,
        out,
        model=model,
        metric=metric,
        fixed_mask=fixed_mask,
        moving_mask=moving_mask,
        exclude=exclude,
        also=also or (),
        dicom=options,
        report=not no_report,
    )
    print_result(summary, out)
