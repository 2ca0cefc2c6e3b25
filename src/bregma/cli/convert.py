"""Options of `bregma convert`."""

from pathlib import Path
from typing import Annotated

import typer

from bregma.cli.shared import (
    AxesOption,
    CoordinatesOption,
    FixedImage,
    FromFormat,
    MovingImage,
    OutputFileOption,
    ProbeCalibration,
)
from bregma.types import TransformFormat


def run_command(
    source: Annotated[
        Path, typer.Argument(metavar="INPUT", help="An image, points, a surface or a transform.")
    ],
    out: OutputFileOption,
    to: Annotated[
        TransformFormat | None,
        typer.Option(
            case_sensitive=False,
            help="A transform's new format. By default lta for .lta, and otherwise itk.",
        ),
    ] = None,
    format: FromFormat = None,
    fixed: FixedImage = None,
    moving: MovingImage = None,
    axes: AxesOption = None,
    coordinates: CoordinatesOption = None,
    probe_calibration: ProbeCalibration = None,
) -> None:
    """Write a file in another format, which the output's suffix picks."""
    from bregma.commands.convert import run_convert

    run_convert(
        source,
        out,
        to=to,
        format=format,
        fixed=fixed,
        moving=moving,
        axes=axes,
        coordinates=coordinates,
        probe_calibration=probe_calibration,
    )
    typer.echo(f"Result: {out}")
