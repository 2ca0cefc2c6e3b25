"""Find dysplasia cases in OpenNeuro ds004199, or any BIDS dataset with _roi lesion masks."""

from dataclasses import dataclass
from pathlib import Path

from bregma.datasets.bids import find_scans, find_subjects
from bregma.io.files import wrap_read_errors
from bregma.io.tables import read_rows

_T1_MASK_MARKER = "_T1w_roi."


@dataclass(frozen=True)
class LesionCase:
    """A subject's input files.

    A subject without a `lesion` is a control, unless its group in participants.tsv is fcd.
    """

    name: str
    t1: Path
    flair: Path | None
    lesion: Path | None
    is_patient: bool

    def get_paths(self) -> dict[str, Path]:
        """Return every input file by its role."""
        paths = {"t1": self.t1, "flair": self.flair, "lesion": self.lesion}
        return {role: path for role, path in paths.items() if path}

    @property
    def is_drawn_on_t1(self) -> bool:
        """Whether the lesion mask is in the T1's space rather than the FLAIR's."""
        return self.lesion is not None and _T1_MASK_MARKER in self.lesion.name


def has_lesion_masks(directory: Path) -> bool:
    """Return whether any subject in `directory` has a lesion mask."""
    return any(find_scans(directory, subject.name, "roi") for subject in directory.glob("sub-*"))


def find_lesion_cases(directory: Path) -> list[LesionCase]:
    """Return a case for each subject with a T1, using the scans named most like its mask."""
    groups, table = {}, directory / "participants.tsv"
    if table.exists():
        with wrap_read_errors(table, "a UTF-8 table"):
            _, rows = read_rows(table, ("participant_id", "group"))
            groups = {row["participant_id"]: row.get("group", "").lower() for row in rows}
    cases = []
    for subject in find_subjects(directory):
        t1s, flairs, masks = (
            find_scans(directory.absolute(), subject, suffix) for suffix in ("T1w", "FLAIR", "roi")
        )
        if t1s:
            reference_scan, lesion = (masks or t1s)[0], masks[0].path if masks else None
            # The scan that a mask is drawn on is identified by its name, and not by its quality.
            if lesion and _T1_MASK_MARKER in lesion.name:
                t1, flair = (
                    reference_scan.find_closest(t1s) or t1s[0],
                    reference_scan.select_partner(flairs),
                )
            else:
                t1 = reference_scan.select_partner(t1s) or t1s[0]
                flair = reference_scan.find_closest(flairs) if lesion else t1.select_partner(flairs)
            is_patient = bool(masks) or groups.get(subject) == "fcd"
            cases.append(
                LesionCase(subject, t1.path, flair.path if flair else None, lesion, is_patient)
            )
    return cases
