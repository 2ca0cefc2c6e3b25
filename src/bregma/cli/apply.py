"""Options of `bregma apply`."""

from pathlib import Path
from typing import Annotated

import typer

from bregma.cli.shared import (
    EXIT_FAIL,
    AxesOption,
    CoordinatesOption,
    FixedImage,
    FromFormat,
    MovingImage,
    OutputFileOption,
)
from bregma.types import Interpolation


def run_command(
    transform: Annotated[
        Path, typer.Argument(help="An ITK, FSL, NiftyReg, FreeSurfer, SPM or MINC file.")
    ],
    source: Annotated[
        Path,
        typer.Argument(
            metavar="INPUT", help="An image, 4D series, label map, points or a surface."
        ),
    ],
    out: OutputFileOption,
    like: Annotated[
        Path | None,
        typer.Option(
            metavar="IMAGE",
            help="The output's grid. Without it, a field gives its own grid, and a rigid "
            "transform moves the image without resampling it.",
        ),
    ] = None,
    inverse: Annotated[
        bool, typer.Option("--inverse", help="Go from the fixed scan to the moving scan.")
    ] = False,
    interpolation: Annotated[
        Interpolation | None,
        typer.Option(help="By default label for label maps, and linear for images."),
    ] = None,
    antialias: Annotated[
        bool, typer.Option(help="Smooth an image before resampling it onto a coarser grid.")
    ] = True,
    format: FromFormat = None,
    fixed: FixedImage = None,
    moving: MovingImage = None,
    axes: AxesOption = None,
    coordinates: CoordinatesOption = None,
) -> None:
    """Transform a file of the moving scan into the fixed scan's space."""
    from bregma.commands.apply import run_apply

    provenance = run_apply(
        transform,
        source,
        out,
        like=like,
        inverse=inverse,
        interpolation=interpolation,
        antialias=antialias,
        format=format,
        fixed=fixed,
        moving=moving,
        axes=axes,
        coordinates=coordinates,
    )
    typer.echo(f"Result: {out}")
    if provenance.status == "fail":
        raise typer.Exit(EXIT_FAIL)
