"""Recognise and name DICOM inputs. pydicom is imported only when a series is opened."""

import os
import re
from typing import TYPE_CHECKING

from bregma.io.dicom.sources import (
    DICOM_SUFFIXES,
    SIGNATURE_BYTES,
    has_dicom_signature,
    split_series_selector,
)
from bregma.io.files import AnyPath, has_suffix, wrap_read_errors

if TYPE_CHECKING:
    from bregma.io.dicom.series import Series


def is_dicom(path: AnyPath) -> bool:
    """Return whether `path` is a directory, a zip or a DICOM file, ignoring a series selector."""
    source, _ = split_series_selector(path)
    if source.is_dir() or has_suffix(source, (".zip", *DICOM_SUFFIXES)):
        return True
    if not (source.is_file() and os.access(source, os.R_OK)):
        return False
    with source.open("rb") as stream:
        return has_dicom_signature(stream.read(SIGNATURE_BYTES))


def open_dicom_series(path: AnyPath) -> "Series":
    """Return the series that `path` selects, with errors that name `path`."""
    from bregma.io.dicom.series import find_series

    with wrap_read_errors(path, "DICOM"):
        return find_series(path)


def get_series_name(path: AnyPath) -> str:
    """Return a name such as `SEG_303`. A path or a description could name the patient."""
    series = open_dicom_series(path)
    name = f"{series.header.get('Modality') or 'series'}_{series.header.get('SeriesNumber') or 0}"
    return re.sub(r"\W", "", name)[:32] + (f"e{series.echo_index}" if series.echo_index else "")


def format_display_path(path: AnyPath) -> str:
    """Return `path` for summaries and reports, hiding a DICOM path, which may name a patient."""
    return "DICOM series" if is_dicom(path) else str(path)
