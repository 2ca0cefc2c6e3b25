"""The `bregma` command."""

import logging
import warnings
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Annotated, Any

import typer

from bregma.cli.compilation import compile_in_background, get_kernel_order_key
from bregma.cli.flags import FlagAwareCommand, format_flags
from bregma.cli.shared import EXIT_BAD_INPUT, show_version
from bregma.cli.startup import configure_process, load_engine
from bregma.errors import InputError, is_out_of_memory
from bregma.progress import log

# In the order of the help. Each is `run_command` in the module cli/<name>.py.
COMMANDS = [
    "demo",
    "register",
    "normalise",
    "mask",
    "intraop",
    "cortex",
    "fcd",
    "longitudinal",
    "norms",
    "check",
    "apply",
    "convert",
    "export",
    "send",
    "bids",
    "qc",
    "evaluate",
    "train",
    "warmup",
]

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=show_version, help="Show the version and exit.")
    ] = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Don't show progress.")] = False,
) -> None:
    """Align brain scans for neurosurgical research. Not a medical device.

    Exit status: 0 done, 2 bad input, 3 done but the verdict is `fail`.
    """
    log.setLevel(logging.WARNING if quiet else logging.INFO)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        typer.echo(format_flags(record.getMessage()), err=True)


@cache
def _enable_progress_logging() -> None:
    log.addHandler(_StderrHandler())


def _add_error_handling(name: str, command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` to log progress, and to print an input error as one line with status 2."""

    @wraps(command)
    def wrapper(**options: Any) -> None:
        try:
            load_engine()
            _enable_progress_logging()
            with compile_in_background(get_kernel_order_key(name, options)):
                command(**options)
        except Exception as error:
            if is_out_of_memory(error):
                cause = "out of memory. Close other programs, or crop or downsample the inputs"
            elif isinstance(error, OSError) and error.filename:
                cause = f"{error.filename}: {error.strerror}"
            elif isinstance(error, InputError | OSError):
                cause = str(error)
            else:
                raise
            typer.echo(f"Error: {format_flags(cause)}", err=True)
            raise typer.Exit(EXIT_BAD_INPUT) from error

    return wrapper


for _name in COMMANDS:
    _module = import_module(f"bregma.cli.{_name}")
    _command, _command_class = (
        _module.run_command,
        getattr(_module, "COMMAND_CLASS", FlagAwareCommand),
    )
    # An explicit `short_help` is wrapped in the list of commands instead of being truncated.
    _sentence = (_command.__doc__ or "").partition("\n")[0].partition(". ")[0].removesuffix(".")
    app.command(_name, cls=_command_class, short_help=f"{_sentence}.")(
        _add_error_handling(_name, _command)
    )


def main() -> None:
    """Run the command line, as the entry point of `bregma` and of `python -m bregma`."""
    # These libraries' warnings quote the invalid value, which may be a patient's name.
    warnings.filterwarnings("ignore", module="pydicom|highdicom")
    with configure_process():
        app(prog_name="bregma")
