"""Options of `bregma norms`."""

from pathlib import Path
from typing import Annotated

import typer

from bregma.cli.shared import OutputFileOption, Scheduler


def run_command(
    t1s: Annotated[list[Path], typer.Argument(metavar="T1 ...", help="Healthy controls.")],
    out: OutputFileOption,
    flairs: Annotated[
        list[Path] | None,
        typer.Option("--flair", metavar="IMAGE", help="Once for each T1, in the same order."),
    ] = None,
    ages: Annotated[
        tuple[float, float] | None,
        typer.Option(
            metavar="YOUNGEST OLDEST", help="The controls' ages. By default, from DICOM or BIDS."
        ),
    ] = None,
    workers: Annotated[int, typer.Option(min=1, metavar="N", help="Local processes.")] = 1,
    scheduler: Scheduler = None,
) -> None:
    """Build norms of healthy cortex for `bregma fcd`. An interrupted run resumes."""
    from bregma.commands.norms import run_norms
    from bregma.execution.parallel import Workers

    norms = run_norms(t1s, out, flairs=flairs or (), ages=ages, workers=Workers(workers, scheduler))
    exclusion_reasons = [
        (t1, source["set_aside"]) for t1, source in zip(t1s, norms.sources, strict=True)
    ]
    exclusions = [f"Set aside {t1}: {reason}" for t1, reason in exclusion_reasons if reason]
    for line in exclusions:
        typer.echo(line)
    typer.echo(f"Norms of {len(norms.sources) - len(exclusions)} controls: {out}")
