"""Options of `bregma bids`."""

import re
from pathlib import Path
from typing import Annotated, Literal

import typer

from bregma.cli.bids_arguments import BidsAppCommand
from bregma.cli.shared import (
    EXIT_BAD_INPUT,
    EXIT_FAIL,
    NoReport,
    Scheduler,
    WorkerCount,
    show_version,
)

COMMAND_CLASS = BidsAppCommand

_MEMORY_SIZE = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([MGT]?)B?", re.IGNORECASE)
_BYTES_PER_UNIT = {"": 10**6, "M": 10**6, "G": 10**9, "T": 10**12}


def _parse_memory_size(text: str) -> int:
    """Return the bytes in a size such as 8G. A bare number is in megabytes."""
    if not (match := _MEMORY_SIZE.fullmatch(text)):
        raise typer.BadParameter(f"expected a size such as 8000 or 8G, received {text!r}")
    return int(float(match[1]) * _BYTES_PER_UNIT[match[2].upper()])


def run_command(
    dataset: Annotated[Path, typer.Argument(metavar="IN", help="A BIDS dataset.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The derivatives directory.")],
    level: Annotated[
        Literal["participant", "group"],
        typer.Argument(help="Run the subjects, or aggregate their results."),
    ],
    participants: Annotated[
        list[str] | None,
        typer.Option(
            "--participant-label",
            metavar="LABEL...",
            help="Only these subjects, as in 01 02.",
        ),
    ] = None,
    sessions: Annotated[
        list[str] | None,
        typer.Option(
            "--session-label", "--session-id", metavar="LABEL...", help="Only these sessions."
        ),
    ] = None,
    bids_filter_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="JSON that restricts the t1w and flair scans by entity."),
    ] = None,
    workflows: Annotated[
        list[str] | None,
        typer.Option(
            "--workflow",
            metavar="NAME",
            help="mask (the default), normalise, cortex, fcd or longitudinal. May repeat.",
        ),
    ] = None,
    t1_masks: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Derivatives that hold each T1's desc-brain_mask."),
    ] = None,
    dilate: Annotated[
        float, typer.Option(metavar="MM", help="Dilate each mask by this distance.")
    ] = 0.0,
    norms: Annotated[Path | None, typer.Option(metavar="FILE", help="The norms for fcd.")] = None,
    workers: WorkerCount = None,
    scheduler: Scheduler = None,
    cpu_count: Annotated[
        int | None,
        typer.Option(
            "--n-cpus",
            "--nprocs",
            "--n-procs",
            "--nthreads",
            min=1,
            metavar="N",
            help="Use at most this many cores.",
        ),
    ] = None,
    omp_nthreads: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Start one worker for this many cores.")
    ] = None,
    memory_bytes: Annotated[
        int | None,
        typer.Option(
            "--mem-mb",
            "--mem",
            parser=_parse_memory_size,
            metavar="SIZE",
            help="Start only as many workers as fit, as in 8000 or 8G.",
        ),
    ] = None,
    mem_gb: Annotated[
        float | None, typer.Option(min=0.1, max=1e6, metavar="GB", help="As --mem-mb.")
    ] = None,
    no_report: NoReport = False,
    skip_validation: Annotated[
        bool,
        typer.Option(
            "--skip-bids-validator",
            "--skip-bids-validation",
            help="No effect: Bregma doesn't validate the dataset.",
        ),
    ] = False,
    work_dir: Annotated[
        Path | None,
        typer.Option("--work-dir", "-w", metavar="DIR", help="No effect: files are staged in OUT."),
    ] = None,
    notrack: Annotated[
        bool, typer.Option("--notrack", help="No effect: Bregma sends no telemetry.")
    ] = False,
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            "-v",
            callback=show_version,
            is_eager=True,
            help="Show the version and exit.",
        ),
    ] = False,
) -> None:
    """Run the workflows over a BIDS dataset. A rerun skips finished work.

    Options may be spelled with underscores, as in --participant_label.
    """
    from bregma.commands.bids import run_group, run_participants
    from bregma.datasets.bids_filters import read_bids_filters
    from bregma.execution.bids_jobs import BidsSettings
    from bregma.execution.parallel import Workers, limit_cpu_count

    if cpu_count:
        limit_cpu_count(cpu_count)
    memory_bytes = memory_bytes or (int(mem_gb * 1e9) if mem_gb else None)
    labels = participants or []
    settings = BidsSettings(
        dataset.absolute(),
        out.absolute(),
        tuple(dict.fromkeys(workflows or ["mask"])),
        tuple(sessions or ()),
        t1_masks.absolute() if t1_masks else None,
        dilate,
        not no_report,
        norms.absolute() if norms else None,
        read_bids_filters(bids_filter_file) if bids_filter_file else {},
    )
    if level == "group":
        counts = run_group(settings, labels)
    else:
        counts = run_participants(
            settings, labels, Workers(workers, scheduler, omp_nthreads, memory_bytes)
        )
    cached_text = (
        f" ({cached_count} from an earlier run)" if (cached_count := counts.pop("kept", 0)) else ""
    )
    totals = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
    typer.echo(f"Runs: {totals}{cached_text}")
    group_path = out / ("group.tsv" if no_report else "group.html")
    typer.echo(f"Result: {group_path if level == 'group' else out}")
    if level == "participant" and (counts["error"] or counts["fail"]):
        raise typer.Exit(EXIT_BAD_INPUT if counts["error"] else EXIT_FAIL)
