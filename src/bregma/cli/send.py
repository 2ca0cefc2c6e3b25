"""Options of `bregma send`."""

from pathlib import Path
from typing import Annotated

import typer

from bregma.cli.shared import Force, Port, Synthetic


def run_command(
    source: Annotated[
        Path, typer.Argument(metavar="RESULT", help="A result directory or an image.")
    ],
    host: Annotated[str, typer.Option(help="The server's address.")] = "127.0.0.1",
    port: Port = 18944,
    synthetic: Synthetic = False,
    force: Force = False,
) -> None:
    """Send a result to an OpenIGTLink server, such as 3D Slicer."""
    from bregma.commands.send import run_send

    names = run_send(source, host=host, port=port, synthetic=synthetic, force=force)
    typer.echo(f"Sent: {', '.join(names)}")
