"""Find cases in the public ultrasound data sets RESECT and ReMIND2Reg, as downloaded."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from isal import igzip
from nibabel.nifti1 import Nifti1Image

from bregma.datasets.resect import ResectSweep, index_files, parse_resect_sweep
from bregma.errors import InputError
from bregma.geometry import Affine, Grid, Points, Transform
from bregma.io.files import AnyPath, wrap_read_errors, write_atomically
from bregma.io.points import read_landmark_pairs

_RESECT_STAGES = ("before", "during", "after")
_REMIND_SWEEP = re.compile(r"ReMIND2Reg_(\d{4})_0000\.nii(\.gz)?", re.IGNORECASE)
_REMIND_MRI_GROUPS = {"0001": "contrast T1", "0002": "T2"}
_QUANTISATION_LEVELS_PER_VOXEL = 128
_SLICES_PER_CHUNK = 16  # Limits the memory used for coordinates.


@dataclass(frozen=True)
class SweepCase:
    """A sweep paired with one MRI.

    A patient occurs once per `group`, so that a group's cases are independent. `landmarks` is one
    file of point pairs, or the sweep's and the MRI's files of voxel indices. `submission` is the
    filename that ReMIND2Reg expects for the result. `stage` orders the sweeps of one operation.
    """

    name: str
    patient: str
    group: str
    ultrasound: Path
    mri: Path
    landmarks: tuple[Path, ...] = ()
    submission: str | None = None
    stage: int = 0

    def get_paths(self) -> dict[str, Path]:
        """Return every input file by its role."""
        landmarks = {f"landmarks_{number}": path for number, path in enumerate(self.landmarks, 1)}
        return {"ultrasound": self.ultrasound, "mri": self.mri, **landmarks}

    def read_landmarks(self, sweep: Grid, mri: Grid) -> tuple[Points, Points]:
        """Return the sweep's landmarks and the MRI's landmarks, in RAS mm."""
        if len(self.landmarks) == 1:
            mri_points, sweep_points = read_landmark_pairs(self.landmarks[0])
            return sweep_points, mri_points
        sweep_path, mri_path = self.landmarks
        return _read_voxel_landmarks(sweep_path, sweep), _read_voxel_landmarks(mri_path, mri)


def find_sweep_cases(directory: AnyPath) -> tuple[list[SweepCase], list[Path]]:
    """Return the cases at any depth below `directory`, and the sweeps that have no MRI."""
    cases, unpaired_sweeps = [], []
    tree = os.walk(Path(directory).absolute(), followlinks=True)
    paths = (Path(parent, name) for parent, _, names in tree for name in names)
    for path in sorted(paths, key=_get_natural_sort_key):
        if (sweep := parse_resect_sweep(path)) and sweep.is_nifti:
            sweep_cases = list(_generate_resect_cases(sweep))
        elif (match := _REMIND_SWEEP.fullmatch(path.name)) and "labels" not in path.parent.name:
            sweep_cases = list(_generate_remind_cases(path, match[1]))
        else:
            continue
        cases += sweep_cases
        unpaired_sweeps += [] if sweep_cases else [path]
    if not cases:
        raise InputError(
            f"{directory}: expected a sweep with its MRI, named as in RESECT "
            "(Case1-US-before.nii.gz) or ReMIND2Reg (ReMIND2Reg_0098_0000.nii.gz), "
            "or else lesion masks as in ds004199"
        )
    name, count = Counter(case.name for case in cases).most_common(1)[0]
    if count > 1:
        raise InputError(
            f"{directory}: found {count} copies of {name}. Give the directory of one copy"
        )
    return cases, unpaired_sweeps


def write_submission(transform: Transform, sweep: Grid, mri: Grid, path: AnyPath) -> None:
    """Write ReMIND2Reg's displacement field, of shape (x, y, z, 3) on the sweep's grid.

    Displacements are in voxels: MRI index = sweep index + field.
    """
    field = np.empty((*sweep.shape, 3), np.float32, order="F")
    to_index, index_grid = Affine(mri.inverse_affine), Grid(sweep.shape, np.eye(4))
    for start in range(0, sweep.shape[2], _SLICES_PER_CHUNK):
        box = (slice(None), slice(None), slice(start, start + _SLICES_PER_CHUNK))
        displacements = (
            to_index(transform(sweep.crop_to_box(box).compute_points()))
            - index_grid.crop_to_box(box).compute_points()
        )
        # Quantising far below the registration error makes the gzip several times smaller.
        field[box] = (
            np.round(displacements * _QUANTISATION_LEVELS_PER_VOXEL)
            / _QUANTISATION_LEVELS_PER_VOXEL
        )
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(
            igzip.compress(Nifti1Image(field, sweep.affine).to_bytes(), 2, mtime=0)
        )


def _generate_resect_cases(sweep: ResectSweep) -> Iterator[SweepCase]:
    parent = sweep.path.parent
    case_directory = parent.parent if parent.name.upper() == "US" else parent
    files = index_files([*case_directory.glob("*/*"), *case_directory.glob("*")])
    # The landmarks were placed on the FLAIR.
    if mri := sweep.find_mri(files, "flair") or sweep.find_mri(files, "t1"):
        landmark_path = sweep.find_landmarks(files)
        landmarks = (landmark_path,) if landmark_path else ()
        name, group = f"{sweep.patient}-{sweep.stage}", f"{sweep.stage} resection"
        stage = _RESECT_STAGES.index(sweep.stage)
        yield SweepCase(name, sweep.patient, group, sweep.path, mri, landmarks, stage=stage)


def _generate_remind_cases(sweep: Path, patient: str) -> Iterator[SweepCase]:
    landmark_directory = sweep.parent.with_name(sweep.parent.name.replace("images", "landmarks"))
    for code, group in _REMIND_MRI_GROUPS.items():
        mri = sweep.with_name(sweep.name.replace("_0000.", f"_{code}."))
        if os.path.lexists(mri):
            landmark_paths = tuple(
                landmark_directory / f"ReMIND2Reg_{patient}_{suffix}.csv"
                for suffix in ("0000", code)
            )
            landmarks = landmark_paths if all(path.exists() for path in landmark_paths) else ()
            submission = f"disp_{patient}_0000_{patient}_{code}.nii.gz"
            yield SweepCase(f"{patient}_{code}", patient, group, sweep, mri, landmarks, submission)


def _read_voxel_landmarks(path: Path, grid: Grid) -> Points:
    with wrap_read_errors(path, "voxel indices"):
        return Points(grid.to_world(np.loadtxt(path, delimiter=",", ndmin=2, encoding="utf-8-sig")))


def _get_natural_sort_key(path: Path) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), str(path))
