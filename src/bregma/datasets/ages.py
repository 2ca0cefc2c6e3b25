"""A subject's age at the time of a scan, from DICOM or from the tables of a BIDS dataset."""

import json
import os
import re
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

from bregma.errors import InputError
from bregma.io.dicom.paths import is_dicom, open_dicom_series
from bregma.io.files import AnyPath, check_file_size, wrap_read_errors
from bregma.io.tables import MAX_TABLE_BYTES, read_rows
from bregma.progress import log

if TYPE_CHECKING:
    from pydicom import Dataset

MAX_AGE_YEARS = 130

_DAYS_PER_YEAR = 365.25
_UNITS_PER_YEAR = {"year": 1.0, "month": 12.0, "week": _DAYS_PER_YEAR / 7, "day": _DAYS_PER_YEAR}
_DICOM_UNITS = {"Y": "year", "M": "month", "W": "week", "D": "day"}
_DICOM_AGE = re.compile(r"([0-9]{1,3})([YMWD])")
_BIDS_AGE = re.compile(r"([0-9]+(?:[.,][0-9]+)?)\+?")  # BIDS writes any age above 88 as 89+.
_BIDS_COLUMNS = ("participant_id", "session_id", "age")


def read_age(scan_path: AnyPath) -> float | None:
    """Return the subject's age in years, or None if it is absent, ambiguous or implausible."""
    try:
        if is_dicom(scan_path):
            age = _read_dicom_age(open_dicom_series(scan_path).header)
        else:
            # Links aren't resolved, since DataLad's point outside the subject's directory.
            age = _read_bids_age(Path(os.path.normpath(Path(scan_path).absolute())))
    except InputError as error:
        log.warning("The age can't be read: %s", error)
        return None
    # Anonymisers write an age of zero as a placeholder.
    return round(age, 2) if age and 0 < age < MAX_AGE_YEARS else None


def _read_dicom_age(header: "Dataset") -> float | None:
    match = _DICOM_AGE.fullmatch(str(header.get("PatientAge") or "").strip().upper())
    if match and int(match[1]):
        return int(match[1]) / _UNITS_PER_YEAR[_DICOM_UNITS[match[2]]]
    try:
        birth_date, study_date = (
            date.fromisoformat(str(header.get(keyword)))
            for keyword in ("PatientBirthDate", "StudyDate")
        )
    except ValueError:
        return None
    return (study_date - birth_date).days / _DAYS_PER_YEAR


def _read_bids_age(scan_path: Path) -> float | None:
    """Return the age in the subject's sessions.tsv, or else that in participants.tsv."""
    directory, session = scan_path.parent.parent, None
    if directory.name.startswith("ses-"):
        directory, session = directory.parent, directory.name
    subject, dataset = directory.name, directory.parent
    if not (subject.startswith("sub-") and scan_path.name.startswith(f"{subject}_")):
        return None
    sessions_table = directory / f"{subject}_sessions.tsv"
    tables = {
        sessions_table: [sessions_table.with_suffix(".json"), dataset / "sessions.json"],
        dataset / "participants.tsv": [],
    }
    for table, sidecars in tables.items():
        if table.exists() and (cells := _read_age_cells(table, subject, session)):
            match = _BIDS_AGE.fullmatch(cells.pop())
            if cells or not match:
                return None
            unit = _read_age_unit([*sidecars, dataset / "participants.json"])
            return float(match[1].replace(",", ".")) / _UNITS_PER_YEAR[unit]
    return None


def _read_age_cells(table: Path, subject: str, session: str | None) -> set[str]:
    """Return the distinct ages in the rows of `subject` and `session`."""
    with wrap_read_errors(table, "a UTF-8 table"):
        columns, rows = read_rows(table, _BIDS_COLUMNS)
    keys = {"participant_id": subject} if "participant_id" in columns else {}
    if session and "session_id" in columns:
        keys["session_id"] = session
    # A table without an identifying column may describe anybody.
    return {
        row["age"]
        for row in rows
        if keys
        and "age" in row
        and all(row.get(column) in (label, label[4:]) for column, label in keys.items())
    }


def _read_age_unit(sidecars: Sequence[Path]) -> str:
    """Return the unit of the first of `sidecars` that states one. The BIDS default is years."""
    for sidecar in filter(Path.exists, sidecars):
        with wrap_read_errors(sidecar, "JSON"):
            check_file_size(sidecar, MAX_TABLE_BYTES)
            columns = {key.lower(): item for key, item in json.loads(sidecar.read_bytes()).items()}
            if stated_unit := columns.get("age", {}).get("Units"):
                unit = stated_unit.lower().removesuffix("s")
                if unit not in _UNITS_PER_YEAR:
                    raise InputError(
                        f"expected age Units among {list(_UNITS_PER_YEAR)}, "
                        f"received {stated_unit!r}"
                    )
                return str(unit)
    return "year"
