"""Options of `bregma demo`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from bregma.cli.shared import NoReport, OutputDirectoryOption, print_result

Workflow = StrEnum("Workflow", ["mask", "intraop", "fcd"])


def run_command(
    workflows: Annotated[
        list[Workflow] | None,
        typer.Argument(help="Run only these."),
    ] = None,
    out: OutputDirectoryOption = Path("bregma-demo"),
    no_report: NoReport = False,
) -> None:
    """Run each workflow on simulated scans. Needs no data and no network."""
    from bregma.commands.demo import run_demo

    typer.echo("All scans in this demo are simulated, and easier than real ones.")
    for directory, summary, comparison in run_demo(out, workflows or (), report=not no_report):
        typer.secho(f"\n{directory.name}: {comparison}", bold=True)
        print_result(summary, directory)
        typer.echo()
