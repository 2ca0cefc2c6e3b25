"""Replace file paths with input roles in text that is stored or shared.

A path can name a patient. The terminal gets an error's full text, and files get the redacted one.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from bregma.errors import InputError
from bregma.io.dicom.sources import split_series_selector
from bregma.io.files import AnyPath

# A name of one to three digits is indistinguishable from a count in a message.
_SHORT_NUMBER = re.compile(r"\d{1,3}")
_OTHER_PATH = r"(?:/|[A-Za-z]:\\)[^\s'\"]*[^\s'\".,:)]"


def replace_names(value: Any, replacements: Mapping[str, str]) -> Any:
    """Return the JSON `value` with each key of `replacements` replaced in all of its strings."""
    if isinstance(value, Mapping):
        return {key: replace_names(item, replacements) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replace_names(item, replacements) for item in value]
    if not isinstance(value, str):
        return value
    names = sorted((name for name in replacements if name and name in value), key=len, reverse=True)
    if not names:
        return value
    pattern = rf"(?<!\w)(?:{'|'.join(map(re.escape, names))})(?!\w)"
    return re.sub(pattern, lambda match: replacements[match[0]], value)


def format_redacted_error(error: Exception, paths: Mapping[str, AnyPath | None]) -> str:
    """Return the first line of `error`, with each path of `paths` replaced by its key.

    An unexpected exception can quote anything, so only its type and any OS cause are kept.
    """
    if not isinstance(error, InputError):
        return ": ".join(filter(None, (type(error).__name__, getattr(error, "strerror", None))))
    given_paths = {role: Path(path) for role, path in paths.items() if path}
    roles = {
        name: role
        for role, path in given_paths.items()
        for name in _list_names(path)
        if not _SHORT_NUMBER.fullmatch(name)
    }
    text = replace_names(str(error).partition("\n")[0], roles)
    # A directory's name can hold spaces, so other files in those directories are matched by prefix.
    directories = {str(d) for path in given_paths.values() for d in path.absolute().parents[:-1]}
    prefixes = "|".join(map(re.escape, sorted(directories, key=len, reverse=True)))
    return re.sub(rf"(?<![\w/])(?:(?:{prefixes})(?:{_OTHER_PATH})|{_OTHER_PATH})", "(path)", text)


def _list_names(path: Path) -> Iterator[str]:
    """Yield each spelling of `path` that a message may use, and the names of files inside it."""
    source, _ = split_series_selector(path)
    for spelling in (path, source):
        yield from (str(spelling), str(spelling.absolute()), spelling.name)
    with suppress(OSError, RuntimeError, BadZipFile):
        yield str(source.resolve())
        if source.is_dir():
            yield from (str(file.relative_to(source)) for file in source.rglob("*"))
        else:
            with ZipFile(source) as archive:
                yield from archive.namelist()
