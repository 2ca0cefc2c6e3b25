"""The options of `bregma qc`."""

from pathlib import Path
from typing import Annotated

import typer

from bregma.cli.shared import FromFormat, NoReport, OutputDirectoryOption, print_result


def run_command(
    image: Annotated[Path, typer.Argument(metavar="IMAGE", help="The scan that was masked.")],
    masks: Annotated[
        list[Path], typer.Argument(metavar="MASK...", help="Brain masks from any tool.")
    ],
    out: OutputDirectoryOption,
    moving: Annotated[
        Path | None,
        typer.Option(metavar="IMAGE", help="The scan that the transforms bring onto IMAGE."),
    ] = None,
    transforms: Annotated[
        list[Path] | None,
        typer.Option(
            "--transform", metavar="FILE", help="Give one for each method, to compare their NMI."
        ),
    ] = None,
    from_format: FromFormat = None,
    no_report: NoReport = False,
) -> None:
    """Describe brain masks, and measure their pairwise disagreement."""
    from bregma.commands.qc import run_qc

    summary = run_qc(
        image,
        masks,
        out,
        moving=moving,
        transforms=transforms or (),
        transform_format=from_format,
        report=not no_report,
    )
    print_result(summary, out)
