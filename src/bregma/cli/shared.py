"""Options and output that the commands share. Nothing here imports the engine."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

import bregma
from bregma.cli.flags import format_flags
from bregma.types import Axes, SurfaceCoordinates, TransformFormat

EXIT_BAD_INPUT, EXIT_FAIL = 2, 3


OutputDirectoryOption = Annotated[
    Path, typer.Option("--out", "-o", metavar="DIR", help="The output directory.")
]
OutputFileOption = Annotated[
    Path, typer.Option("--out", "-o", metavar="FILE", help="The file to write.")
]
NoReport = Annotated[bool, typer.Option("--no-report", help="Skip report.html.")]
AlsoImages = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="IMAGE",
        help="Also resample this image or label map. May be given repeatedly. "
        "labels:IMAGE or image:IMAGE states its kind.",
    ),
]
AxesOption = Annotated[
    Axes | None,
    typer.Option(
        "--axes", case_sensitive=False, help="The axes of landmarks whose file doesn't state them."
    ),
]
CoordinatesOption = Annotated[
    SurfaceCoordinates | None,
    typer.Option(help="The RAS of a GIFTI from mris_convert, whose header doesn't state it."),
]
ProbeCalibration = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="For tracked 2D frames: the 4 x 4 ImageToProbe matrix, or a PLUS configuration.",
    ),
]
FromFormat = Annotated[
    TransformFormat | None,
    typer.Option(
        "--from",
        case_sensitive=False,
        help="The transform's format. Needed for FSL and NiftyReg, whose matrices look alike.",
    ),
]
FixedImage = Annotated[
    Path | None, typer.Option(metavar="IMAGE", help="The fixed scan, for formats that need it.")
]
MovingImage = Annotated[
    Path | None, typer.Option(metavar="IMAGE", help="The moving scan, for formats that need it.")
]
Dicom = Annotated[
    bool, typer.Option("--dicom", help="Also write the main image as DICOM, filed with its source.")
]
Synthetic = Annotated[bool, typer.Option("--synthetic", help="Export the synthetic images too.")]
Force = Annotated[bool, typer.Option("--force", help="Export images even after a `fail`.")]
IgnorePatientIds = Annotated[
    bool,
    typer.Option("--ignore-patient-ids", help="Accept inputs that seem to be of two patients."),
]
WorkerCount = Annotated[
    int | None,
    typer.Option("--workers", min=1, metavar="N", help="Local processes. By default, one a core."),
]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Use the Dask cluster at this address.")
]
Port = Annotated[int, typer.Option(min=0, max=65535, help="The OpenIGTLink port.")]

_VERDICT_COLOURS = {"pass": "green", "review": "yellow", "fail": "red"}


def show_version(is_requested: bool) -> None:
    """Print the version and exit, as the callback of --version."""
    if is_requested:
        typer.echo(f"bregma {bregma.__version__}")
        raise typer.Exit


def print_notes(summary: Mapping[str, Any]) -> None:
    """Print the notes of `summary` to standard error."""
    for note in summary["notes"]:
        typer.echo(f"Note: {format_flags(note)}", err=True)


def print_result(summary: Mapping[str, Any], out: Path) -> None:
    """Print the verdict, its reasons and where the result is. A `fail` exits with status 3."""
    print_notes(summary)
    typer.secho(
        f"Verdict: {summary['verdict']}", fg=_VERDICT_COLOURS[summary["verdict"]], bold=True
    )
    for reason in summary["reasons"]:
        typer.echo(f"  {format_flags(reason)}")
    typer.echo(f"Result: {out / 'report.html' if 'report.html' in summary['files'] else out}")
    if summary["verdict"] == "fail":
        raise typer.Exit(EXIT_FAIL)
