"""Read the table that lists a cohort's images and each method's brain masks."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path

from bregma.errors import InputError
from bregma.io.dicom.sources import DICOM_SUFFIXES, split_series_selector
from bregma.io.files import AnyPath, has_suffix, wrap_read_errors
from bregma.io.images import IMAGE_SUFFIXES
from bregma.io.tables import check_unique, read_rows

_FIXED_COLUMNS = ("subject", "image", "moving")
_MASK_SUFFIXES = (*IMAGE_SUFFIXES, *DICOM_SUFFIXES)
_BOOLEAN_LITERALS = dict.fromkeys(("1", "yes", "true"), True) | dict.fromkeys(
    ("0", "no", "false"), False
)


@dataclass(frozen=True)
class SubjectFiles:
    """A row of the table. Mappings are keyed by method, and omit methods with a blank cell."""

    name: str
    image: Path
    masks: dict[str, Path]
    judged_failed: dict[str, bool]
    moving: Path | None
    transforms: dict[str, Path]

    def get_paths(self) -> dict[str, Path]:
        """Return every input file by its column name."""
        moving = {"moving": self.moving} if self.moving else {}
        transforms = {f"{method}_transform": path for method, path in self.transforms.items()}
        return {"image": self.image, **self.masks, **moving, **transforms}


@dataclass(frozen=True)
class CohortTable:
    """A parsed table. `ignored_columns` are those without masks, such as an age."""

    subjects: list[SubjectFiles]
    methods: list[str]
    ignored_columns: list[str]


def read_cohort_table(path: AnyPath) -> CohortTable:
    """Read a CSV or TSV with the columns subject and image, and one mask column per method.

    Paths are relative to the table's directory. The columns METHOD_failed, METHOD_transform and
    moving are optional.
    """
    with wrap_read_errors(path, "a UTF-8 table"):
        columns, rows = read_rows(Path(path), _FIXED_COLUMNS)
        if not {"subject", "image"} <= set(columns):
            raise InputError(f"expected the columns subject and image, received {columns}")
        canonical_names = _normalise_column_names(columns)
        check_unique("column", canonical_names.values())
        rows = [{canonical_names[name]: cell for name, cell in row.items()} for row in rows]
        other_columns = [name for name in canonical_names.values() if name not in _FIXED_COLUMNS]
        methods = [
            name
            for name in other_columns
            if not name.endswith("_transform")
            and any(has_suffix(row.get(name, ""), _MASK_SUFFIXES) for row in rows)
        ]
        if not methods:
            raise InputError("expected at least one subject, and a column of mask files")
        subjects = [_parse_subject_row(row, methods, Path(path).parent) for row in rows]
        check_unique("subject", [subject.name for subject in subjects])
        used_columns = {
            f"{name}{suffix}" for name in methods for suffix in ("", "_failed", "_transform")
        }
        return CohortTable(
            subjects, methods, [name for name in other_columns if name not in used_columns]
        )


def _normalise_column_names(columns: list[str]) -> dict[str, str]:
    """Map each heading to its canonical name: given a column bet, `BET Failed` is bet_failed."""
    canonical_names = {
        f"{name}{separator}{suffix}".lower(): f"{name}_{suffix}"
        for name, separator, suffix in product(columns, "_ -", ("failed", "transform"))
    }
    return {name: canonical_names.get(name.lower(), name) for name in columns}


def _parse_subject_row(row: dict[str, str], methods: list[str], directory: Path) -> SubjectFiles:
    if not {"subject", "image"} <= set(row):
        raise InputError(f"a row lacks its subject or its image: {', '.join(row.values())}")

    def get_cells_by_method(suffix: str) -> dict[str, str]:
        return {method: row[method + suffix] for method in methods if method + suffix in row}

    failure_cells = get_cells_by_method("_failed")
    if invalid_values := [
        value for value in failure_cells.values() if value.lower() not in _BOOLEAN_LITERALS
    ]:
        raise InputError(
            f"{row['subject']}: expected yes or no for a failure, received {invalid_values[0]}"
        )
    subject = SubjectFiles(
        row["subject"],
        directory / row["image"],
        {method: directory / cell for method, cell in get_cells_by_method("").items()},
        {method: _BOOLEAN_LITERALS[value.lower()] for method, value in failure_cells.items()},
        directory / row["moving"] if "moving" in row else None,
        {method: directory / cell for method, cell in get_cells_by_method("_transform").items()},
    )
    if subject.transforms and not subject.moving:
        raise InputError(f"{subject.name}: a transform needs its scan in the column moving")
    for column, file in subject.get_paths().items():
        if not split_series_selector(file)[0].exists():
            hint = ". Leave the cell blank if the method gave no mask" if column in methods else ""
            raise InputError(f"{subject.name}: column {column}: no such file {file}{hint}")
    return subject
