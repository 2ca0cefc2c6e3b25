"""Find the ultrasound and MRI pairs that train the synthesis models."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from bregma.datasets.resect import index_files, parse_resect_sweep
from bregma.errors import InputError
from bregma.io.dicom.sources import split_series_selector
from bregma.io.files import wrap_read_errors
from bregma.io.tables import read_rows
from bregma.types import Contrast

_COLUMNS = ("subject", "ultrasound", "mri", "contrast")
# For each surgical stage of a ReMIND sweep, the MRI study with matching anatomy.
_REMIND_STUDIES = {"predura": "preop", "postdura": "preop", "preimri": "intraop"}
_CONTRASTS: tuple[Contrast, ...] = ("flair", "t2", "t1")  # A FLAIR's name may contain T2.


@dataclass(frozen=True)
class PairFiles:
    """The paths of one subject's sweep and MRI, which share a world coordinate system."""

    subject: str
    ultrasound: Path
    mri: Path
    contrast: Contrast


def find_training_pairs(source: Path) -> list[PairFiles]:
    """Return the pairs listed in a table, or found in a RESECT or ReMIND download."""
    with wrap_read_errors(source, "a training set"):
        pairs = (
            list(_find_resect_pairs(source)) or _find_remind_pairs(source)
            if source.is_dir()
            else _read_pair_table(source)
        )
        if not pairs:
            raise InputError(
                "no pair was found. Expected a download of RESECT or ReMIND, or a table "
                f"with the columns {', '.join(_COLUMNS)}"
            )
        return pairs


def _read_pair_table(path: Path) -> list[PairFiles]:
    pairs = []
    for row_number, row in enumerate(read_rows(path, _COLUMNS)[1], 1):
        if missing_columns := [name for name in _COLUMNS if name not in row]:
            raise InputError(
                f"row {row_number} has no {missing_columns[0]}. Expected {', '.join(_COLUMNS)}"
            )
        contrast = next((name for name in _CONTRASTS if name == row["contrast"].lower()), None)
        if contrast is None:
            raise InputError(f"expected one of {get_args(Contrast)}, received {row['contrast']!r}")
        ultrasound, mri = (path.parent / row[name] for name in ("ultrasound", "mri"))
        for file in (ultrasound, mri):
            if not split_series_selector(file)[0].exists():
                raise InputError(f"row {row_number}: no such file {file}")
        pairs.append(PairFiles(row["subject"], ultrasound, mri, contrast))
    return pairs


def _find_resect_pairs(directory: Path) -> Iterator[PairFiles]:
    """Pair only the sweeps from before resection, since RESECT has no later MRI."""
    files = index_files(sorted(directory.rglob("Case*")))
    sweeps = filter(None, map(parse_resect_sweep, files.values()))
    # One sweep per patient, since a download contains each scan as MINC and as NIfTI.
    for sweep in {sweep.patient: sweep for sweep in sweeps if sweep.stage == "before"}.values():
        for contrast in _CONTRASTS:
            if mri := sweep.find_mri(files, contrast):
                yield PairFiles(sweep.patient, sweep.path, mri, contrast)


def _find_remind_pairs(directory: Path) -> list[PairFiles]:
    """Pair ReMIND's DICOM series, using the MRI with the most slices for each contrast."""
    from pydicom import dcmread

    sweeps, scans = [], dict[tuple[str, str, Contrast], tuple[int, Path]]()
    for series in sorted({file.parent for file in directory.rglob("*.dcm")}):
        slices = sorted(series.glob("*.dcm"))
        header = dcmread(slices[0], stop_before_pixels=True)
        subject = str(header.get("PatientID"))
        study, name = (
            re.sub(r"[^a-z0-9]", "", str(header.get(keyword)).lower())
            for keyword in ("StudyDescription", "SeriesDescription")
        )
        if not subject.startswith("ReMIND"):
            continue
        if header.get("Modality") == "US":
            sweeps += [
                (subject, mri_study, series)
                for key, mri_study in _REMIND_STUDIES.items()
                if key in name
            ]
        elif header.get("Modality") == "MR" and (
            contrasts := [candidate for candidate in _CONTRASTS if candidate in name]
        ):
            key = (subject, study, contrasts[0])
            scans[key] = max(scans.get(key, (0, series)), (len(slices), series))
    return [
        PairFiles(subject, series, scans[subject, study, contrast][1], contrast)
        for subject, study, series in sweeps
        for contrast in _CONTRASTS
        if (subject, study, contrast) in scans
    ]
