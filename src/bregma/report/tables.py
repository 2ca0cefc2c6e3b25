"""Tables of a summary's records, with units derived from the suffixes of field names."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bregma.report.blocks import Cell, Missing, Table

_UNITS = {
    "mm": "mm",
    "ml": "mL",
    "db": "dB",
    "mm2": "mm²",
    "mm3": "mm³",
    "degrees": "°",
    "percent": "%",
    "seconds": "s",
    "voxels": "voxels",
}
_CASED_TERMS = (
    *("ASSD", "AUSE", "HD95", "MAE", "NCC", "NMI", "PSNR", "RAS", "SD", "SSIM", "TRE", "TRE30"),
    *("Dice", "FLAIR", "Jacobian", "McNemar", "MRI", "T1", "T2", "US"),
)
_SPELLING = {name.lower(): name for name in _CASED_TERMS} | {"2mm": "at 2 mm"}
_MAX_LIST_LENGTH = 6
_MAX_ROW_COUNT = 500


def format_label(name: str) -> str:
    """Format a field name for display: centroid_shift_mm becomes "Centroid shift (mm)"."""
    words = name.split("_")
    unit = _UNITS[words.pop()] if len(words) > 1 and words[-1] in _UNITS else ""
    text = " ".join(_SPELLING.get(word, word) for word in words)
    return text[:1].upper() + text[1:] + (f" ({unit})" if unit else "")


def format_number(value: float) -> str:
    """Round `value` for display; summary.json keeps full precision."""
    magnitude = abs(value)
    if isinstance(value, int) or magnitude == 0 or magnitude >= 1000:
        return f"{value:.0f}"
    if magnitude < 0.001:
        return f"{value:.2e}"
    decimals = 1 if magnitude >= 100 else 2 if magnitude >= 2 else 3 if magnitude >= 0.01 else 4
    return f"{value:.{decimals}f}"


def build_record_tables(record: Mapping[str, Any], caption: str = "") -> Iterator[Table]:
    """Yield a table of the scalar fields of `record`, then tables of its nested records."""
    flat_names = [name for name, value in record.items() if not _is_nested(value)]
    if rows := [
        (format_label(name), _build_cell(record, name))
        for name in flat_names
        if name != "unavailable"
    ]:
        yield Table((), rows, caption)
    for name, value in record.items():
        if name in flat_names or name == "unavailable":
            continue
        title = f"{caption}: {format_label(name)}" if caption else format_label(name)
        if isinstance(value, Mapping):
            yield from build_record_tables(value, title)
        else:
            yield build_list_table(value, title)


def build_list_table(records: Sequence[Mapping[str, Any]], caption: str = "") -> Table:
    """Return a table with one row per record and one column per field."""
    names = _get_column_names(records)
    rows = [[_build_cell(record, name) for name in names] for record in records[:_MAX_ROW_COUNT]]
    truncation_note = f" (the first {_MAX_ROW_COUNT})" if len(records) > _MAX_ROW_COUNT else ""
    return Table([format_label(name) for name in names], rows, caption + truncation_note)


def build_comparison_table(
    records: Sequence[tuple[str, Mapping[str, Any]]], caption: str = "", skip: Sequence[str] = ()
) -> Table:
    """Return a table with one column per (title, record) pair and one row per field."""
    names = [
        name for name in _get_column_names([record for _, record in records]) if name not in skip
    ]
    rows = [
        [format_label(name), *(_build_cell(record, name) for _, record in records)]
        for name in names
    ]
    return Table(["", *(title for title, _ in records)], rows, caption)


def _get_column_names(records: Sequence[Mapping[str, Any]]) -> list[str]:
    names = (name for record in records for name, value in record.items() if not _is_nested(value))
    return [name for name in dict.fromkeys(names) if name != "unavailable"]


def _is_nested(value: object) -> bool:
    if isinstance(value, list):
        return bool(value) and all(isinstance(item, Mapping) for item in value)
    return isinstance(value, Mapping)


def _build_cell(record: Mapping[str, Any], name: str) -> Cell:
    value = record.get(name)
    if value is None:
        return Missing(record.get("unavailable", {}).get(name, ""))
    if name == "measure":
        return format_label(value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        if not value:
            return None
        if len(value) > _MAX_LIST_LENGTH or any(isinstance(item, list) for item in value):
            return "in summary.json"
        return ", ".join(
            format_number(item) if isinstance(item, float) else str(item) for item in value
        )
    return value if isinstance(value, int | float) else str(value)
