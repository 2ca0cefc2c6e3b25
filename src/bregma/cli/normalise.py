"""Options of `bregma normalise`."""

from pathlib import Path
from typing import Annotated

import typer

from bregma.cli.shared import AlsoImages, NoReport, OutputDirectoryOption, print_result
from bregma.types import NormalisationModel


def run_command(
    t1: Annotated[Path, typer.Argument(metavar="T1", help="A whole-head or skull-stripped T1.")],
    out: OutputDirectoryOption,
    model: Annotated[
        NormalisationModel, typer.Option(help="The kind of transform.")
    ] = "deformable",
    template: Annotated[
        Path | None,
        typer.Option(
            metavar="IMAGE",
            help="Another T1 template, with or without a skull. By default, MNI152NLin2009aSym.",
        ),
    ] = None,
    exclude: Annotated[
        Path | None,
        typer.Option(
            metavar="MASK", help="A lesion in the T1, which is to move with the tissue around it."
        ),
    ] = None,
    also: AlsoImages = None,
    no_report: NoReport = False,
) -> None:
    """Register a T1 to MNI152 space, or to another template."""
    from bregma.commands.normalise import run_normalise

    summary = run_normalise(
        t1,
        out,
        template=template,
        model=model,
        exclude=exclude,
        also=also or (),
        report=not no_report,
    )
    print_result(summary, out)
