"""The options of `bregma evaluate`."""

from pathlib import Path
from typing import Annotated

import typer

from bregma.cli.shared import FromFormat, NoReport, OutputDirectoryOption, Scheduler, print_result
from bregma.errors import InputError


def run_command(
    cohort: Annotated[
        Path,
        typer.Argument(
            metavar="TABLE|DIR",
            help="A table of subjects, images and each method's mask; or RESECT, ReMIND2Reg "
            "or ds004199.",
        ),
    ],
    out: OutputDirectoryOption,
    ranks: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Ranks saved from ranking.html; once for each reader."),
    ] = None,
    patients: Annotated[
        list[str] | None,
        typer.Option(
            "--patient", metavar="NAME", help="Only this patient of a dataset; repeatable."
        ),
    ] = None,
    from_format: FromFormat = None,
    norms: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For dysplasia, from `bregma norms`.")
    ] = None,
    weights: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="For dysplasia, from `bregma train --preset fcd`."),
    ] = None,
    workers: Annotated[int, typer.Option(min=1, metavar="N", help="Local processes.")] = 1,
    scheduler: Scheduler = None,
    no_report: NoReport = False,
) -> None:
    """Measure a cohort, compare methods, and list the doubtful cases first."""
    from bregma.datasets.fcd_bids import has_lesion_masks
    from bregma.execution.parallel import Workers

    worker_pool = Workers(workers, scheduler)
    if cohort.is_dir() and (ranks or from_format):
        raise InputError(f"{cohort}: --ranks and --from are for a table, not a directory")
    if (norms or weights) and not has_lesion_masks(cohort):
        option = "--norms" if norms else "--weights"
        raise InputError(f"{cohort}: {option} is for a BIDS directory with lesion masks")
    if has_lesion_masks(cohort):
        from bregma.commands.evaluate_lesions import evaluate_lesions

        summary = evaluate_lesions(
            cohort,
            out,
            patients=patients or (),
            norms=norms,
            weights=weights,
            workers=worker_pool,
            report=not no_report,
        )
    elif cohort.is_dir():
        from bregma.commands.evaluate_sweeps import evaluate_sweeps

        summary = evaluate_sweeps(
            cohort, out, patients=patients or (), workers=worker_pool, report=not no_report
        )
    else:
        from bregma.commands.evaluate_masks import evaluate_masks

        if patients:
            raise InputError(f"{cohort}: --patient is for a directory, not a table")
        summary = evaluate_masks(
            cohort,
            out,
            ranks=ranks or (),
            transform_format=from_format,
            workers=worker_pool,
            report=not no_report,
        )
    print_result(summary, out)
