"""Options of `bregma fcd`."""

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
from bregma.types import Method


def run_command(
    t1: Annotated[
        Path,
        typer.Argument(
            help="A whole-head or skull-stripped T1 of about 1 mm, "
            "or the result directory of `bregma cortex`."
        ),
    ],
    out: OutputDirectoryOption,
    flair: Annotated[
        Path | None, typer.Option(metavar="IMAGE", help="The same patient's FLAIR.")
    ] = None,
    norms: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="From `bregma norms`. By default, Bregma's own, of adults."
        ),
    ] = None,
    weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="From `bregma train --preset fcd`.")
    ] = None,
    age: Annotated[
        float | None,
        typer.Option(
            metavar="YEARS", help="The norms are adjusted to it. By default, from DICOM or BIDS."
        ),
    ] = None,
    method: Annotated[
        Method,
        typer.Option(help="map18 is the baseline on a smooth registration."),
    ] = "inflation",
    dicom: Dicom = False,
    force: Force = False,
    ignore_patient_ids: IgnorePatientIds = False,
    no_report: NoReport = False,
) -> None:
    """Detect and rank candidates for focal cortical dysplasia."""
    from bregma.commands.fcd import run_fcd
    from bregma.execution.export_policy import DicomOptions

    options = DicomOptions(dicom, force, ignore_patient_ids)
    print_result(
        run_fcd(
            t1,
            out,
            flair=flair,
            norms=norms,
            weights=weights,
            age=age,
            method=method,
            dicom=options,
            report=not no_report,
        ),
        out,
    )
