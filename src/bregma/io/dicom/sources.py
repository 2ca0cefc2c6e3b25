"""Recognise DICOM by path and leading bytes, without importing a DICOM library."""

import re
from pathlib import Path

from bregma.io.files import AnyPath

DICOM_SUFFIXES = (".dcm", ".ima")
SIGNATURE_BYTES = 132

# Without the preamble, a file starts with a low tag of group 0002 or 0008, in little endian.
_SIGNATURE = re.compile(rb"(?s).{128}DICM|\x02\0[\0-\x02]\0|\x08\0[\0\x01\x05\x08\x12\x16]\0")


def split_series_selector(path: AnyPath) -> tuple[Path, str | None]:
    """Split `scans.zip@3` into the source and the selector. An existing path is not split."""
    text = str(path)
    if not Path(text).exists():
        for separator_index in (
            index for index, character in enumerate(text) if character == "@" and index
        ):
            if Path(text[:separator_index]).exists():
                return Path(text[:separator_index]), text[separator_index + 1 :]
    return Path(text), None


def has_dicom_signature(content: bytes) -> bool:
    """Return whether `content` starts as a DICOM file does, with or without the preamble."""
    return _SIGNATURE.match(content) is not None
