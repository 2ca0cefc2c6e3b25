"""The exception for invalid input, and helpers that classify and format errors."""

import errno
import re

# ITK, PyTorch, LLVM and the threading module report a failed allocation as a RuntimeError.
_ALLOCATION_FAILURE_PATTERN = (
    r"(?i)bad_alloc|out of memory|(to|can't|cannot) (allocate|start new thread)"
)


class InputError(ValueError):
    """An input that can't be used. The message names it and gives the cause."""


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation, in any library's way."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, RuntimeError):
        return bool(re.search(_ALLOCATION_FAILURE_PATTERN, str(error)))
    return isinstance(error, MemoryError)


def format_error(error: Exception) -> str:
    """Return the message of `error`, prefixed with its type unless it is an InputError."""
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
