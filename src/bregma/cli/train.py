"""Options of `bregma train`."""

from pathlib import Path
from typing import Annotated

import typer

from bregma.cli.shared import OutputFileOption
from bregma.errors import InputError
from bregma.types import Contrast, Preset

_DEFAULT_SWEEP_COUNT, _DEFAULT_VALIDATION_FRACTION = 30, 0.2


def run_command(
    out: OutputFileOption,
    sources: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[PAIRS]...",
            help="A download of ReMIND or RESECT, or a table: subject, ultrasound, mri, contrast. "
            "For --preset fcd, a BIDS directory with lesion masks.",
        ),
    ] = None,
    preset: Annotated[Preset, typer.Option(help="The network and its schedule.")] = "compact",
    contrast: Annotated[
        Contrast | None,
        typer.Option(case_sensitive=False, help="Learn only this one of the pairs' contrasts."),
    ] = None,
    simulate: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Also simulate sweeps from these skull-stripped T1s."),
    ] = None,
    sweeps: Annotated[
        int, typer.Option(min=1, help="Simulated sweeps per T1.")
    ] = _DEFAULT_SWEEP_COUNT,
    start: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Fine-tune these weights.")
    ] = None,
    leave_out: Annotated[
        list[str] | None, typer.Option(metavar="SUBJECT", help="Don't use this subject at all.")
    ] = None,
    validation: Annotated[
        float, typer.Option(min=0, max=0.9, help="The fraction of subjects kept for validation.")
    ] = _DEFAULT_VALIDATION_FRACTION,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Training steps, in place of the preset's epochs.")
    ] = None,
    width: Annotated[
        int | None, typer.Option(min=2, max=256, help="The channel count of the first layer.")
    ] = None,
    patch: Annotated[
        int | None, typer.Option(min=16, max=1024, help="A sample's side, in voxels.")
    ] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="Samples for each process.")] = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    cache: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For prepared inputs. By default, beside the weights."),
    ] = None,
    minutes: Annotated[
        float | None, typer.Option(min=0, help="Pause after this long. The same command resumes.")
    ] = None,
    folds: Annotated[
        int | None,
        typer.Option(min=2, help="For --preset fcd, the cross-validation's. By default 5."),
    ] = None,
    norms: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For --preset fcd, from `bregma norms`.")
    ] = None,
) -> None:
    """Train a network that synthesises an MRI from ultrasound, or that detects dysplasia."""
    if preset == "fcd":
        _reject_options(
            preset,
            contrast=contrast,
            simulate=simulate,
            sweeps=None if sweeps == _DEFAULT_SWEEP_COUNT else sweeps,
            validation=None if validation == _DEFAULT_VALIDATION_FRACTION else validation,
            width=width,
            patch=patch,
            batch=batch,
            minutes=minutes,
        )
        if not sources or len(sources) > 1:
            raise InputError(
                f"--preset fcd expects one BIDS directory, received {len(sources or ())}"
            )
        from bregma.commands.train_fcd import FineTuningOptions, train_classifier

        options = FineTuningOptions(tuple(leave_out or ()), folds, steps, seed)
        rows = train_classifier(sources[0], out, options, start=start, norms=norms, cache=cache)
        for row in [{name: name for name in rows[0]}, *rows]:
            typer.echo("{:<30}{:>12}{:>12}".format(*map(_format_value, row.values())))
        typer.echo(f"Weights: {out}")
        return
    _reject_options(preset, folds=folds, norms=norms)
    from bregma.commands.train import TrainingOptions, train

    plan = TrainingOptions(
        preset,
        contrast,
        sweeps,
        tuple(leave_out or ()),
        validation,
        steps,
        width,
        patch,
        batch,
        seed,
    )
    train(sources or (), out, plan, simulate=simulate, start=start, cache=cache, minutes=minutes)


def _reject_options(preset: Preset, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise InputError(f"--{name} doesn't apply to --preset {preset}")


def _format_value(value: object) -> str:
    return f"{value:.2f}" if isinstance(value, float) else "n/a" if value is None else str(value)
