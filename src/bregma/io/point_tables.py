"""Landmarks in CSV and TSV tables, including spreadsheet exports."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from bregma.errors import InputError
from bregma.geometry import Points
from bregma.io.tables import FORMULA_PREFIXES, Row, split_rows
from bregma.progress import log
from bregma.types import Axes

_NAME_HEADINGS = ("label", "name", "landmark", "point", "id")
_SUMMARY_ROWS = ("total", "sum", "mean", "average", "sd")
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_FALSE = re.compile(r"0([.,]0*)?|false|no", re.IGNORECASE)
_UNSUPPORTED_UNITS = {"cm", "m", "um", "vox", "voxel", "voxels", "px", "pixel", "pixels", "index"}
_MODALITY_ORDER = {"mri": -1, "mr": -1, "us": 1, "ius": 1, "ultrasound": 1, "sweep": 1}
_AXIS_CODE = re.compile("(?<![A-Za-z])[RL][AP][SI](?![A-Za-z])")
_HEADING_ADVICE = "Name the coordinate columns r, a, s or l, p, s or x, y, z"


@dataclass
class Landmarks:
    """The rows of three or six coordinates in a file, and its axes if it declares them."""

    axes: Axes | None
    rows: list[list[float]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    undefined_names: list[str] = field(default_factory=list)  # Of points without a position.

    def add_row(self, coordinates: list[float], name: str) -> None:
        """Append a row, removing the apostrophe that escapes a formula from `name`."""
        is_escaped = name.startswith("'") and name[1:].startswith(FORMULA_PREFIXES)
        self.rows.append(coordinates)
        self.names.append(name[1:] if is_escaped else name)


def format_point_rows(point_sets: list[Points]) -> Iterator[dict[str, object]]:
    """Yield table rows whose headings declare RAS axes, as in the tables of 3D Slicer."""
    prefixes = [""] if len(point_sets) == 1 else ["first_", "second_"]
    for index, name in enumerate(point_sets[0].names):
        yield {"label": name} | {
            prefix + letter: value
            for prefix, points in zip(prefixes, point_sets, strict=True)
            for letter, value in zip("ras", points.coordinates[index], strict=True)
        }


def parse_table(text: str) -> Landmarks:
    """Parse one or two column triples headed x y z, r a s or l p s, or without headings."""
    rows = split_rows(text.replace("\N{MINUS SIGN}", "-"), _count_numbers)
    first_index = next((n for n, row in enumerate(rows) if _count_numbers(row) >= 3), None)
    if first_index is None:
        raise InputError(
            "expected UTF-8 text with rows of three coordinates, separated by , or ; or tabs"
        )
    table = _find_headed_layout(rows, first_index) or _infer_headerless_layout(rows, first_index)
    landmarks = Landmarks(table.axes)
    for line, cells in table.body:
        if any(map(_NUMBER.fullmatch, cells[table.width :])):
            raise InputError(f"line {line} has too many values. Is a decimal comma left unquoted?")
        values = ["".join(cells[column : column + 1]) for column in table.columns]
        label = "" if table.name is None else "".join(cells[table.name : table.name + 1])
        is_comment = cells[0].startswith("#") and not any(values)
        is_units = all(value.strip("([])") == "mm" for value in values)
        if label.lower() in _SUMMARY_ROWS:
            log.warning("Note: Line %d, %s, was skipped as a summary of the points.", line, label)
        elif any(map(_FALSE.fullmatch, cells[table.defined_column])):
            landmarks.undefined_names.append(label)
        elif not (is_comment or is_units):
            landmarks.add_row([_parse_coordinate(value, line) for value in values], label)
    return landmarks


class _TableLayout(NamedTuple):
    """The data rows, and which of their `width` columns contain coordinates and the name."""

    body: list[Row]
    width: int
    columns: list[int]
    name: int | None
    axes: Axes | None
    defined_column: slice = slice(0)


def _find_headed_layout(rows: list[Row], first_index: int) -> _TableLayout | None:
    """Return the layout from the headings above `first_index`, or None if none name axes."""
    for index, (_, headings) in enumerate(rows[:first_index]):
        if columns := _find_coordinate_columns(headings):
            defined = [n for n, heading in enumerate(headings) if heading.lower() == "defined"]
            return _TableLayout(
                [row for row in rows[index + 1 :] if row.cells != headings],
                len(headings),
                columns,
                _find_name_column(headings, columns + defined, rows[first_index].cells),
                _parse_declared_axes(
                    rows[: index + 1], "".join(_parse_axis_letter(headings[c]) for c in columns)
                ),
                slice(defined[0], defined[0] + 1) if defined else slice(0),
            )
        if {"i", "j", "k"} <= {heading.lower() for heading in headings}:
            raise InputError("expected coordinates in mm, received voxel indices (i, j, k)")
    return None


def _infer_headerless_layout(rows: list[Row], first_index: int) -> _TableLayout:
    line, cells = rows[first_index]
    columns = [n for n, value in enumerate(cells) if _NUMBER.fullmatch(value)]
    if len(columns) not in (3, 6):
        raise InputError(f"line {line} has {len(columns)} numbers. {_HEADING_ADVICE}")
    # A row above with some numbers in those columns is a damaged point, not a title.
    invalid_rows = [row for row in rows[:first_index] if _count_numbers(row) == 2]
    for row in rows[:first_index]:
        # Headings such as id, x, y or AP, ML, DV say that the columns aren't x, y and z.
        above = ["".join(row.cells[column : column + 1]) for column in columns]
        if all(above) and row not in invalid_rows[:1]:
            raise InputError(
                f"line {row.line}: {', '.join(above)} are not known axes. {_HEADING_ADVICE}"
            )
    name, axes = (
        _find_name_column([], columns, cells),
        _parse_declared_axes(rows[:first_index], "xyz"),
    )
    return _TableLayout(invalid_rows + rows[first_index:], len(cells), columns, name, axes)


def _count_numbers(row: Row) -> int:
    return sum(bool(_NUMBER.fullmatch(value)) for value in row.cells)


def _parse_coordinate(value: str, line: int) -> float:
    if not _NUMBER.fullmatch(value):
        raise InputError(f"line {line}: expected a coordinate, received {value!r}")
    # No head is a metre from the origin, so a comma can only be a decimal one.
    return float(value.replace(",", "."))


def _split_words(heading: str) -> list[str]:
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", heading).lower())


def _parse_axis_letter(heading: str) -> str:
    """Return the axis letter of a heading such as x, R (mm) or mri_x, or an empty string."""
    words = _split_words(heading)
    letters = set(words) & set("xyz") or set(words) & set("raslp")
    return letters.pop() if len(letters) == 1 else ""


def _find_coordinate_columns(headings: list[str]) -> list[int]:
    """Return the column indices of the first point's coordinates, then of the second's."""
    for letters in ("ras", "lps", "xyz"):
        axis_columns = [
            [n for n, h in enumerate(headings) if _parse_axis_letter(h) == letter]
            for letter in letters
        ]
        if len({len(columns) for columns in axis_columns}) == 1 and axis_columns[0]:
            points = sorted(
                zip(*axis_columns, strict=True),
                key=lambda point: _get_modality_order(headings[point[0]]),
            )
            columns = [column for point in points for column in point]
            if len(columns) > 6:
                raise InputError(
                    f"expected one or two points per row, received {len(columns) // 3}"
                )
            for column in columns:
                if _UNSUPPORTED_UNITS.intersection(_split_words(headings[column])):
                    raise InputError(f"expected coordinates in mm, received {headings[column]!r}")
            return columns
    return []


def _get_modality_order(heading: str) -> int:
    """Return a sort key that puts MRI columns before ultrasound columns."""
    return sum(_MODALITY_ORDER.get(word, 0) for word in _split_words(heading))


def _find_name_column(headings: list[str], columns: list[int], first_row: list[str]) -> int | None:
    heading_columns = [
        n for word in _NAME_HEADINGS for n, h in enumerate(headings) if h.lower() == word
    ]
    other_candidates = [n for n, value in enumerate(first_row) if value and n not in columns]
    return next(iter(heading_columns + other_candidates), None)


def _parse_declared_axes(above: list[Row], letters: str) -> Axes | None:
    """Return the axes from the column letters, or from RAS or LPS in a title or heading."""
    words = {word for row in above for value in row.cells for word in _split_words(value)}
    other_candidates = _AXIS_CODE.findall(" ".join(value for row in above for value in row.cells))
    declared = ({*words, letters[:3]} & {"ras", "lps"}) | set(map(str.lower, other_candidates))
    if len(declared) > 1 or not declared <= {"ras", "lps"}:
        named = " and ".join(sorted(name.upper() for name in declared))
        raise InputError(f"expected either RAS or LPS for all the points, received {named}")
    return cast(Axes, declared.pop()) if declared else None
