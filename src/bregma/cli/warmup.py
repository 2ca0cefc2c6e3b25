"""Options of `bregma warmup`."""

import typer


def run_command() -> None:
    """Compile every command's code now, so that no first run waits for it."""
    from bregma.commands.warmup import run_warmup

    counts = run_warmup()
    typer.echo(f"Compiled {counts.compiled} kernels, and found {counts.cached} in the cache.")
