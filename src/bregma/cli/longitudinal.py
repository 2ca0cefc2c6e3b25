"""Options of `bregma longitudinal`."""

from pathlib import Path
from typing import Annotated

import typer

from bregma.cli.shared import IgnorePatientIds, NoReport, OutputDirectoryOption, print_result

_NO_FLAIR = Path("none")


def run_command(
    scans: Annotated[
        list[Path],
        typer.Argument(metavar="SCAN...", help="Each visit's T1, starting with the baseline."),
    ],
    out: OutputDirectoryOption,
    flairs: Annotated[
        list[Path] | None,
        typer.Option(
            "--flair",
            metavar="SCAN",
            help="Give once for each visit, in the same order: its FLAIR, or `none`.",
        ),
    ] = None,
    ignore_patient_ids: IgnorePatientIds = False,
    no_report: NoReport = False,
) -> None:
    """Compare one subject's visits, and measure the change of brain volume."""
    from bregma.commands.longitudinal import run_longitudinal

    summary = run_longitudinal(
        scans,
        out,
        flairs=[None if path == _NO_FLAIR else path for path in flairs or ()],
        ignore_patient_ids=ignore_patient_ids,
        report=not no_report,
    )
    if summary["verdict"] != "fail":
        for row in summary["measures"]["visits"][1:]:
            typer.echo(f"Visit {row['visit']}: brain volume {row['change_percent']:+.2f}%")
    print_result(summary, out)
