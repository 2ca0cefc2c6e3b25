"""RESECT's file naming convention, shared by evaluation and training."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from bregma.types import Contrast

_SWEEP_PATTERN = re.compile(
    r"(Case\d+)-US-(before|during|after)(\.nii|\.nii\.gz|\.mnc)", re.IGNORECASE
)
_NIFTI_SUFFIXES = (".nii.gz", ".nii")


@dataclass(frozen=True)
class ResectSweep:
    """A RESECT sweep. `stage` is before, during or after resection."""

    path: Path
    patient: str
    stage: str
    suffix: str

    @property
    def is_nifti(self) -> bool:
        """Whether the file is NIfTI. A download contains each scan as MINC too."""
        return self.suffix in _NIFTI_SUFFIXES

    def find_mri(self, files: Mapping[str, Path], contrast: Contrast) -> Path | None:
        """Return the patient's MRI in the sweep's format, from the result of `index_files`."""
        suffixes = (self.suffix, *_NIFTI_SUFFIXES) if self.is_nifti else (self.suffix,)
        names = (f"{self.patient}-{contrast}{suffix}".lower() for suffix in suffixes)
        return next((files[name] for name in names if name in files), None)

    def find_landmarks(self, files: Mapping[str, Path]) -> Path | None:
        """Return the file of MRI and sweep landmark pairs, from the result of `index_files`."""
        return files.get(f"{self.patient}-MRI-{self.stage}US.tag".lower())


def parse_resect_sweep(path: Path) -> ResectSweep | None:
    """Return the sweep that `path` names, or None if it is not named like a RESECT sweep."""
    match = _SWEEP_PATTERN.fullmatch(path.name)
    return ResectSweep(path, match[1], match[2].lower(), match[3].lower()) if match else None


def index_files(paths: Iterable[Path]) -> dict[str, Path]:
    """Map each lowercase filename to the last of `paths` that has it."""
    return {path.name.lower(): path for path in paths}
