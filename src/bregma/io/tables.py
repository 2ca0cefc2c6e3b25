"""Read and write CSV and TSV tables."""

import csv
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from io import StringIO
from math import isfinite
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bregma.errors import InputError
from bregma.io.files import AnyPath, check_file_size, write_atomically

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
MAX_TABLE_BYTES = 10_000_000

_MISSING_VALUES = ("", "n/a", "na")


class Row(NamedTuple):
    """A row's line number in the file, and its cells without surrounding whitespace."""

    line: int
    cells: list[str]


def read_rows(path: Path, known_headings: Sequence[str]) -> tuple[list[str], list[dict[str, str]]]:
    """Return the headings of a CSV or TSV file, and the non-missing cells of each row.

    `known_headings` are matched case-insensitively, and may follow title rows.
    """
    check_file_size(path, MAX_TABLE_BYTES)
    text = path.read_text("utf-8-sig")

    def count_known_headings(row: Row) -> int:
        return sum(value.lower() in known_headings for value in row.cells)

    rows = split_rows(text, count_known_headings)
    start = next((n for n, row in enumerate(rows) if count_known_headings(row) > 1), 0)
    header, *body = rows[start:] or [Row(1, [])]
    names = [name.lower() if name.lower() in known_headings else name for name in header.cells]
    check_unique("column", columns := [name for name in names if name])
    for line, cells in body:
        if any(cells[len(names) :]):
            raise InputError(f"line {line} has more cells than there are headings")
    return columns, [
        {
            name: value
            for name, value in zip(names, cells, strict=False)
            if name and value.lower() not in _MISSING_VALUES
        }
        for _, cells in body
        if cells != header.cells
    ]


def split_rows(text: str, score_row: Callable[[Row], int]) -> list[Row]:
    """Return the non-empty rows for the delimiter (tab, ; or ,) that maximises `score_row`."""

    def parse_rows(delimiter: str) -> list[Row]:
        reader = csv.reader(StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = (Row(reader.line_num, [value.strip() for value in row]) for row in reader)
        return [row for row in rows if any(row.cells)]

    delimiters = [delimiter for delimiter in "\t;," if delimiter in text] or [","]
    return max(map(parse_rows, delimiters), key=lambda rows: sum(map(score_row, rows)))


def check_unique(kind: str, names: Iterable[str]) -> None:
    """Raise InputError if `names` has a duplicate. `kind` is the noun for the message."""
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"the {kind} {name} appears {count} times")


def write_table(
    rows: Iterable[Mapping[str, object]], path: AnyPath, *, columns: Sequence[str] | None = None
) -> None:
    """Write `rows` atomically, as CSV for .csv and otherwise TSV, with n/a for missing values.

    `columns` defaults to the union of the rows' keys, so pass it if `rows` may be empty.
    """
    rows = list(rows)
    columns = columns or list(dict.fromkeys(key for row in rows for key in row))
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as stream,
    ):
        delimiter = "," if temporary_path.suffix == ".csv" else "\t"
        writer = csv.writer(stream, delimiter=delimiter, lineterminator="\n")
        writer.writerow(map(format_cell, columns))
        writer.writerows([format_cell(row.get(column)) for column in columns] for row in rows)


def format_cell(value: object) -> str:
    """Return `value` as text, with an apostrophe before what a spreadsheet would evaluate."""
    if isinstance(value, float | np.floating):
        return f"{value:.8g}" if isfinite(value) else "n/a"
    if value is None or isinstance(value, int | np.integer):
        return "n/a" if value is None else str(value)
    text = " ".join(str(value).splitlines())
    return f"'{text}" if text.lstrip(" ").startswith(FORMULA_PREFIXES) else text
