"""Check that inputs are of one patient, by DICOM attributes and by provenance."""

from collections.abc import Iterable, Mapping
from itertools import combinations
from pathlib import Path

from bregma.errors import InputError
from bregma.geometry import Volume
from bregma.io.dicom.paths import is_dicom, open_dicom_series

OVERRIDE_ADVICE = "If they are of the same patient, set `ignore_patient_ids`"


def check_same_patient(paths: Iterable[Path]) -> None:
    """Refuse DICOM inputs whose patient attributes conflict. The message quotes no value."""
    identities = {path: open_dicom_series(path).identity for path in paths if is_dicom(path)}
    for first, second in combinations(identities, 2):
        if conflict := identities[first].find_conflict(identities[second]):
            raise InputError(f"{first} and {second} have different {conflict}. {OVERRIDE_ADVICE}")


def check_patient_hashes(paths: Mapping[str, Path], volumes: Mapping[str, Volume]) -> None:
    """Refuse inputs, keyed by role, that derive from the DICOM series of different patients."""
    for roles in combinations(volumes, 2):
        first, second = (paths[role] for role in roles)
        if is_dicom(first) and is_dicom(second):  # See `check_same_patient`.
            continue
        hashes = [volumes[role].provenance.patient_hashes for role in roles]
        if all(hashes) and hashes[0] != hashes[1]:
            raise InputError(
                f"{first} and {second} derive from DICOM series with different patient IDs. "
                f"{OVERRIDE_ADVICE}"
            )


def have_same_patient_id(first: Path, second: Path) -> bool:
    """Return whether both paths are DICOM with one patient ID that is not a placeholder."""
    if not (is_dicom(first) and is_dicom(second)):
        return False
    return open_dicom_series(first).identity.shares_id_with(open_dicom_series(second).identity)
