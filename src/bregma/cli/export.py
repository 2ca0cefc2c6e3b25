"""Options of `bregma export`."""

from pathlib import Path
from typing import Annotated

import typer

from bregma.cli.shared import Force, IgnorePatientIds, OutputDirectoryOption, print_notes
from bregma.types import Modality


def run_command(
    image: Annotated[Path, typer.Argument(metavar="IMAGE", help="An image, mask or label map.")],
    like: Annotated[
        Path, typer.Option(metavar="DICOM", help="The series that gives the patient and study.")
    ],
    out: OutputDirectoryOption,
    labels: Annotated[
        bool | None,
        typer.Option(
            "--labels/--no-labels",
            help="Write a SEG and a burned-in series. By default, label maps are recognised.",
        ),
    ] = None,
    description: Annotated[str | None, typer.Option(help="The series' description.")] = None,
    synthetic: Annotated[
        bool, typer.Option("--synthetic", help="Mark an image from another tool as synthetic.")
    ] = False,
    modality: Annotated[
        Modality | None,
        typer.Option(case_sensitive=False, help="The image's modality, in place of inferring it."),
    ] = None,
    force: Force = False,
    ignore_patient_ids: IgnorePatientIds = False,
) -> None:
    """Write an image as DICOM, filed with the series that it lies on."""
    from bregma.commands.export import run_export

    summary = run_export(
        image,
        like,
        out,
        labels=labels,
        description=description,
        synthetic=synthetic,
        modality=modality,
        force=force,
        ignore_patient_ids=ignore_patient_ids,
    )
    print_notes(summary)
    typer.echo(f"Result: {len(summary['files'])} files in {out}")
