"""Options of `bregma check`."""

from pathlib import Path
from typing import Annotated

import typer

from bregma.cli.shared import FromFormat, NoReport, OutputDirectoryOption, print_result


def run_command(
    fixed: Annotated[Path, typer.Argument(help="The reference scan.")],
    moving: Annotated[Path, typer.Argument(help="The scan that was aligned with it.")],
    transform: Annotated[Path, typer.Argument(help="In ITK's, FSL's, NiftyReg's or LTA format.")],
    out: OutputDirectoryOption,
    format: FromFormat = None,
    no_report: NoReport = False,
) -> None:
    """Give the verdict on a transform from any tool."""
    from bregma.commands.check import run_check

    print_result(run_check(fixed, moving, transform, out, format=format, report=not no_report), out)
