"""Options of `bregma cortex`."""

from pathlib import Path
from typing import Annotated

import typer

from bregma.cli.shared import NoReport, OutputDirectoryOption, print_result


def run_command(
    t1: Annotated[Path, typer.Argument(help="A whole-head or skull-stripped T1, of about 1 mm.")],
    out: OutputDirectoryOption,
    surfaces: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Use the white and pial surfaces of a FreeSurfer subject, or a GIFTI directory.",
        ),
    ] = None,
    brain_mask: Annotated[
        Path | None,
        typer.Option(metavar="MASK", help="Use this brain mask, such as an edited mask.nii.gz."),
    ] = None,
    exclude: Annotated[
        Path | None,
        typer.Option(metavar="MASK", help="A tumour or cavity to keep out of labels and tables."),
    ] = None,
    atlas: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="Tabulate the regions of an fsaverage .annot or .label.gii. The other "
            "hemisphere's file is found by its name, or given by repeating the option.",
        ),
    ] = None,
    freesurfer: Annotated[
        bool, typer.Option("--freesurfer", help="Also write a FreeSurfer subject directory.")
    ] = False,
    no_report: NoReport = False,
) -> None:
    """Make tissue maps, cortical surfaces, named regions and their tables."""
    from bregma.commands.cortex import run_cortex

    summary = run_cortex(
        t1,
        out,
        surfaces=surfaces,
        brain_mask=brain_mask,
        exclude=exclude,
        atlas=atlas or (),
        freesurfer=freesurfer,
        report=not no_report,
    )
    print_result(summary, out)
