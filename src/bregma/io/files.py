"""Shared file handling: errors that name the file, suffixes, hashes and atomic writes."""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from bregma.errors import InputError, is_out_of_memory

AnyPath = str | os.PathLike[str]

_MAX_CAUSE_LENGTH = 600


@contextmanager
def wrap_read_errors(path: AnyPath, kind: str) -> Iterator[None]:
    """Convert any exception of a reader into an InputError that starts with `path`."""
    try:
        yield
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # Exception types for a corrupt file vary by library.
        if is_out_of_memory(error):
            raise MemoryError from error
        # A cause may quote the file, whose lines can be of any length.
        cause = re.sub(rf"(?m)^(.{{{_MAX_CAUSE_LENGTH}}}).+", r"\1...", _format_cause(error, kind))
        raise InputError(f"{path}: {cause}") from error


def _format_cause(error: Exception, kind: str) -> str:
    match error:
        case InputError():
            return str(error)
        case FileNotFoundError():
            return "no such file"
        case KeyError():
            return f"can't be read as {kind} (missing or unknown: {error})"
    detail = getattr(error, "strerror", None) or str(error).strip().rpartition("\n")[2]
    return f"can't be read as {kind} ({detail})"


@contextmanager
def write_atomically(path: AnyPath) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block raises no exception.

    The temporary name is in lower case, because libraries match suffixes case-sensitively.
    """
    check_writable(path := Path(path))
    with tempfile.TemporaryDirectory(
        prefix=".bregma-", dir=_find_existing_ancestor(path)
    ) as directory:
        temporary_path = Path(directory, path.name.lower())
        try:
            yield temporary_path
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        except OSError as error:  # It names the temporary file, or no file.
            raise OSError(error.errno, error.strerror or str(error), str(path)) from error
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.replace(path)


def check_writable(path: Path) -> None:
    """Raise InputError if `path` cannot be written, so that a long run can fail early."""
    if path.is_dir():
        raise InputError(f"{path}: expected a file name, received a directory")
    ancestor = _find_existing_ancestor(path)
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise InputError(f"{path}: can't write in {ancestor}")


def _find_existing_ancestor(path: Path) -> Path:
    return next(directory for directory in path.absolute().parents if directory.exists())


def check_not_an_input(output_path: Path, inputs: Iterable[Path | None]) -> None:
    """Raise InputError if `output_path` is the same file as one of `inputs`."""
    if output_path.exists() and any(
        path and path.exists() and output_path.samefile(path) for path in inputs
    ):
        raise InputError(f"{output_path}: the output would replace an input. Choose another name")


def check_file_size(path: AnyPath, max_bytes: int) -> None:
    """Raise InputError if the file is larger than `max_bytes`."""
    if (size := Path(path).stat().st_size) > max_bytes:
        raise InputError(f"the file of {size:,} bytes is larger than the limit of {max_bytes:,}")


def has_suffix(path: AnyPath, suffixes: Iterable[str]) -> bool:
    """Return whether the file name ends in one of `suffixes`, ignoring case."""
    return Path(path).name.lower().endswith(tuple(suffixes))


def create_suffix_error(suffixes: Iterable[str]) -> InputError:
    """Return the error for a file name that ends in none of `suffixes`."""
    return InputError(f"expected a name that ends in one of {', '.join(suffixes)}")


def compute_sha256(path: AnyPath) -> str:
    """Return the hexadecimal SHA-256 digest of a file."""
    with Path(path).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
