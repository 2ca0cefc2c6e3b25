"""Landmarks as MNI .tag, 3D Slicer's .fcsv and .mrk.json, and spreadsheet tables."""

import csv
import json
import re
from io import StringIO
from pathlib import Path

import numpy as np

from bregma.errors import InputError
from bregma.geometry import Points
from bregma.io.files import (
    AnyPath,
    check_file_size,
    create_suffix_error,
    has_suffix,
    wrap_read_errors,
    write_atomically,
)
from bregma.io.point_tables import Landmarks, format_point_rows, parse_table
from bregma.io.provenance import (
    METADATA_KEY,
    add_summary_verdict,
    format_comment,
    format_record,
    parse_records,
)
from bregma.io.tables import format_cell, write_table
from bregma.io.voxels import LPS_FLIP
from bregma.progress import log
from bregma.types import Axes as Axes

POINT_SUFFIXES = (".tag", ".fcsv", ".json", ".csv", ".tsv")
MAX_POINT_FILE_BYTES = 100_000_000

_TO_RAS = {"ras": np.ones(3), "lps": LPS_FLIP.diagonal()[:3]}
_SLICER_AXES: dict[str, Axes] = {"0": "ras", "ras": "ras", "1": "lps", "lps": "lps"}
_TAG_NUMBER = re.compile(r"[-+.\d]+([eE][-+]?\d+)?")
# Slicer 5 appends the position status and one more field: 2 is defined.
_FCSV_STATUS_COLUMN, _FCSV_UNDEFINED = 14, re.compile(r"[013](\.0*)?,[\d.]+,*")
_FCSV_LABEL_COLUMN = 11
_FCSV_COLUMNS = "id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,associatedNodeID"
# An identifier that 3D Slicer requires. It is never fetched.
_MARKUPS_SCHEMA = (
    "https://raw.githubusercontent.com/slicer/slicer/master/Modules/Loadable/Markups/"
    "Resources/Schema/markups-schema-v1.0.3.json#"
)


def read_point_sets(path: AnyPath, *, axes: Axes | None = None) -> list[Points]:
    """Read the point set in a file, or its two paired sets, in RAS mm.

    `axes` is required, and used, only if the file does not declare its axes.
    """
    with wrap_read_errors(path, "landmarks"):
        if not has_suffix(path, POINT_SUFFIXES):
            raise create_suffix_error(POINT_SUFFIXES)
        check_file_size(path, MAX_POINT_FILE_BYTES)
        parsers = {".tag": _parse_tag, ".fcsv": _parse_fcsv, ".json": _parse_markups}
        text = Path(path).read_text("utf-8-sig", "replace")
        landmarks = parsers.get(Path(path).suffix.lower(), parse_table)(text)
        if landmarks.undefined_names:
            log.warning(
                "Note: %s: %d points were never placed, and were skipped: %.200s",
                path,
                len(landmarks.undefined_names),
                ", ".join(landmarks.undefined_names),
            )
        if not landmarks.rows:
            raise InputError("the file contains no points")
        if name := next((n for n in landmarks.names if "\N{REPLACEMENT CHARACTER}" in n), None):
            raise InputError(
                f"the point name {name!r} is not valid UTF-8. Save the file as UTF-8 "
                "(in Excel, as CSV UTF-8)"
            )
        if (axes := landmarks.axes or axes) is None:
            raise InputError(
                "the file does not state whether its coordinates are RAS or LPS. "
                "Specify `axes='ras'` or `axes='lps'`"
            )
        point_sets = (
            np.array(landmarks.rows, float).reshape(len(landmarks.rows), -1, 3) * _TO_RAS[axes]
        )
        names, provenance = tuple(landmarks.names), add_summary_verdict(parse_records(text), path)
        return [Points(coordinates, names, provenance) for coordinates in point_sets.swapaxes(0, 1)]


def read_points(path: AnyPath, *, axes: Axes | None = None) -> Points:
    """Read one set of landmarks.

    Args:
        path: A .tag, .fcsv, .mrk.json, .csv or .tsv file.
        axes: The file's coordinate system, "ras" or "lps". It is required, and used, only if the
            file does not declare one.

    Returns:
        The named points, in RAS mm.

    Raises:
        InputError: If the file is invalid, contains pairs, or its axes are unknown.
    """
    points, *others = read_point_sets(path, axes=axes)
    if others:
        raise InputError(f"{path}: expected one point per row, received pairs of points")
    return points


def read_landmark_pairs(path: AnyPath, *, axes: Axes | None = None) -> tuple[Points, Points]:
    """Read pairs of corresponding landmarks.

    Args:
        path: A two-volume .tag file, or a table with six coordinate columns.
        axes: As for `read_points`.

    Returns:
        The first and the second point of each row, in RAS mm. If the headings name the modalities,
        the MRI's points are first.

    Raises:
        InputError: If the file is invalid, contains single points, or its axes are unknown.
    """
    first, *others = read_point_sets(path, axes=axes)
    if not others:
        raise InputError(f"{path}: expected a pair of points per row, received single points")
    return first, others[0]


def write_points(points: Points, path: AnyPath, *, paired_with: Points | None = None) -> None:
    """Write landmarks atomically, with their coordinate system and provenance."""
    point_sets = [points] if paired_with is None else [points, paired_with]
    provenance = points.provenance.merge(point_sets[-1].provenance)
    if has_suffix(path, (".csv", ".tsv")):
        # A column, unlike a comment line, leaves the table readable by any program.
        column = {METADATA_KEY: record} if (record := format_record(provenance)) else {}
        return write_table((row | column for row in format_point_rows(point_sets)), path)
    with write_atomically(path) as temporary_path:
        if temporary_path.suffix == ".tag":
            temporary_path.write_text(
                _format_tag(point_sets, format_comment(provenance, "%")), "utf-8"
            )
        elif temporary_path.suffix not in POINT_SUFFIXES:
            raise create_suffix_error(POINT_SUFFIXES)
        elif paired_with is not None:
            raise InputError("pairs of points need a name that ends in .tag, .csv or .tsv")
        else:
            (_write_fcsv if temporary_path.suffix == ".fcsv" else _write_markups)(
                points, temporary_path
            )


def _parse_tag(text: str) -> Landmarks:
    # Comments start with % or #, except inside a quoted label.
    text = re.sub(r'("[^"\n]*")|[%#].*', lambda match: match[1] or "", text)
    layout = re.search(r'Volumes\s*=\s*([12])\s*;\s*Points\s*=((?:"[^"\n]*"|[^;"])*);', text)
    if layout is None:
        raise InputError("expected 'Volumes = 1;' or 2, and then 'Points =' up to a closing ';'")
    landmarks, coordinate_count = Landmarks("ras"), 3 * int(layout[1])
    for line in filter(str.strip, layout[2].splitlines()):
        numbers, quote, label = line.partition('"')
        values, label = numbers.split(), label.rpartition('"')[0]
        if not quote:
            end = next((n for n, v in enumerate(values) if not _TAG_NUMBER.fullmatch(v)), None)
            if (
                end is None
                and len(values) in (coordinate_count + 1, coordinate_count + 4)
                and values[-1].isdigit()
            ):
                end = -1
            if end is not None:
                values, label = values[:end], " ".join(values[end:])
        # A weight, a structure and a patient number may follow the coordinates.
        if len(values) not in (coordinate_count, coordinate_count + 3):
            raise InputError(f"expected {coordinate_count} coordinates, received {line.strip()!r}")
        landmarks.add_row([float(value) for value in values[:coordinate_count]], label)
    return landmarks


def _format_tag(point_sets: list[Points], comment: str) -> str:
    rows = np.hstack([points.coordinates for points in point_sets])
    names = (" ".join(name.replace('"', "'").splitlines()) for name in point_sets[0].names)
    lines = (
        f' {" ".join(map(format_cell, row))} "{name}"'
        for row, name in zip(rows, names, strict=True)
    )
    header = f"MNI Tag Point File\nVolumes = {len(point_sets)};\n{comment}\nPoints =\n"
    return header + "\n".join(lines) + ";\n"


def _parse_fcsv(text: str) -> Landmarks:
    declared = re.search(r"(?i)#\s*CoordinateSystem\s*=\s*(\w+)", text)
    landmarks = Landmarks(_parse_slicer_axes(declared[1] if declared else None))
    for cells in csv.reader(StringIO(text), skipinitialspace=True):
        row = [cell.strip() for cell in cells]
        if any(row) and not row[0].startswith("#"):
            if len(row) < 4:
                raise InputError(
                    f"expected an ID and three coordinates, received {','.join(row)!r}"
                )
            if _FCSV_UNDEFINED.fullmatch(",".join(row[_FCSV_STATUS_COLUMN:])):
                landmarks.undefined_names.append(row[_FCSV_LABEL_COLUMN])
            else:
                landmarks.add_row(
                    [float(value) for value in row[1:4]],
                    "".join(row[_FCSV_LABEL_COLUMN : _FCSV_LABEL_COLUMN + 1]),
                )
    return landmarks


def _write_fcsv(points: Points, path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as stream:
        stream.write("# Markups fiducial file version = 4.11\n# CoordinateSystem = LPS\n")
        stream.write(f"# columns = {_FCSV_COLUMNS}\n")
        stream.write(format_comment(points.provenance, "#"))
        writer = csv.writer(stream, lineterminator="\n")
        for index, position in enumerate(points.coordinates * _TO_RAS["lps"]):
            row = [index + 1, *position, 0, 0, 0, 1, 1, 1, 0, points.names[index], "", ""]
            writer.writerow(map(format_cell, row))


def _parse_markups(text: str) -> Landmarks:
    landmarks = Landmarks("ras")
    document = json.loads(text)
    if "markups" not in document:
        raise InputError("this is not a markups file of 3D Slicer")
    for markup in document["markups"]:
        # The format's schema defines LPS and mm as the defaults.
        signs = _TO_RAS[_parse_slicer_axes(markup.get("coordinateSystem")) or "lps"]
        unit = markup.get("coordinateUnits", "mm")
        scale = {"mm": 1.0, "um": 0.001}[unit if isinstance(unit, str) else unit[0]]
        for point in markup.get("controlPoints", []):
            if point.get("positionStatus", "defined") == "defined":
                position = signs * scale * np.array(point["position"], float).reshape(3)
                landmarks.add_row(position.tolist(), str(point.get("label") or ""))
            else:
                landmarks.undefined_names.append(str(point.get("label") or ""))
    return landmarks


def _write_markups(points: Points, path: Path) -> None:
    positions = (points.coordinates * _TO_RAS["lps"]).tolist()
    control_points = [
        {"label": n, "position": p} for n, p in zip(points.names, positions, strict=True)
    ]
    markup = {"type": "Fiducial", "coordinateSystem": "LPS", "controlPoints": control_points}
    document = {"@schema": _MARKUPS_SCHEMA, "markups": [markup]}
    if record := format_record(points.provenance):
        document[METADATA_KEY] = record
    path.write_text(json.dumps(document, indent=2))


def _parse_slicer_axes(declared: str | None) -> Axes | None:
    if declared is not None and declared.lower() not in _SLICER_AXES:
        raise InputError(f"expected the coordinate system RAS or LPS, received {declared!r}")
    return None if declared is None else _SLICER_AXES[declared.lower()]
