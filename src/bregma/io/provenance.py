"""Provenance as one line of ASCII, which each file format stores in its comments or metadata."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from bregma.errors import InputError
from bregma.io.files import AnyPath, compute_sha256
from bregma.io.summary import read_summary
from bregma.provenance import MODALITY_PATTERN, NO_PROVENANCE, Provenance
from bregma.verdict import SEVERITY

METADATA_KEY = "provenance"
SYNTHETIC_DESCRIPTION = "SYNTHETIC"
FAILED_DESCRIPTION = "FAILED CHECK"
SIMULATED_DESCRIPTION = "Simulated by Bregma"

_PREFIX = "bregma-provenance-v"
# No quote, comma, semicolon, # or %, so that no format needs to escape it.
_RECORD = re.compile(
    rf"{_PREFIX}1 verdict=(none|pass|review|fail) synthetic=(yes|no) simulated=(yes|no) "
    rf"modality=(none|{MODALITY_PATTERN}) sources=([0-9a-f+]*) patients=([0-9a-f+]*) "
    r"cross_subject=(yes|no) end"
)


def format_record(provenance: Provenance) -> str:
    """Return the record of `provenance`, or an empty string if there is nothing to record."""
    if provenance == NO_PROVENANCE:
        return ""
    record = (
        f"{_PREFIX}1 verdict={provenance.status or 'none'} "
        f"synthetic={'yes' if provenance.synthetic else 'no'} "
        f"simulated={'yes' if provenance.simulated else 'no'} "
        f"modality={provenance.modality or 'none'} "
        f"sources={'+'.join(sorted(provenance.source_hashes))} "
        f"patients={'+'.join(sorted(provenance.patient_hashes))} "
        f"cross_subject={'yes' if provenance.cross_subject else 'no'} end"
    )
    if not _RECORD.fullmatch(record):
        raise InputError(f"expected a DICOM modality and hexadecimal hashes, received {provenance}")
    return record


def format_comment(provenance: Provenance, marker: str) -> str:
    """Return the record as a line that starts with `marker`, or an empty string."""
    return f"{marker} {record}\n" if (record := format_record(provenance)) else ""


def parse_records(contents: str | bytes) -> Provenance:
    """Return the merged provenance of all records in `contents`, and refuse a damaged record."""
    text = contents if isinstance(contents, str) else contents.decode("latin-1")
    matches = _RECORD.findall(text)
    if len(matches) != text.count(_PREFIX):
        raise InputError("the provenance record is damaged, or from a newer version of Bregma")
    records = [_parse_fields(*fields) for fields in dict.fromkeys(matches)]
    return Provenance.merge(*records) if records else NO_PROVENANCE


def _parse_fields(
    status: Any,
    synthetic: str,
    simulated: str,
    modality: str,
    sources: str,
    patients: str,
    cross_subject: str,
) -> Provenance:
    return Provenance(
        None if status == "none" else status,
        synthetic == "yes",
        simulated == "yes",
        None if modality == "none" else modality,
        frozenset(filter(None, sources.split("+"))),
        frozenset(filter(None, patients.split("+"))),
        cross_subject == "yes",
    )


def parse_description(description: str) -> Provenance:
    """Return the marks in a header's free text, where version 0.1.0 stored them."""
    text = _RECORD.sub("", description)
    return Provenance(
        synthetic="synthetic" in text.lower(), simulated=SIMULATED_DESCRIPTION in text
    )


def mark_description(description: str, provenance: Provenance) -> str:
    """Prefix `description` with the marks that it lacks, since viewers display this text."""
    existing = parse_description(description)
    marks = {
        SYNTHETIC_DESCRIPTION: provenance.synthetic and not existing.synthetic,
        FAILED_DESCRIPTION: provenance.status == "fail",
        SIMULATED_DESCRIPTION: provenance.simulated and not existing.simulated,
    }
    return " ".join([*(mark for mark, applies in marks.items() if applies), description]).strip()


def add_summary_verdict(stored: Provenance, path: AnyPath) -> Provenance:
    """Complete `stored` from the summary.json that lists `path`: 0.1.0 kept the verdict there."""
    if stored.status is not None:
        return stored
    file = Path(path).resolve()
    for directory in file.parents[:3]:
        with suppress(InputError):  # An unusable summary does not make the file unreadable.
            summary = read_summary(directory)
            digest = summary and summary["files"].get(file.relative_to(directory).as_posix())
            if not (summary and digest and digest == compute_sha256(file)):
                continue
            # The demo's scans are inputs, and the verdict beside them judges nothing.
            if summary.get("command") != "demo" and summary.get("verdict") in SEVERITY:
                inputs = summary.get("inputs", {}).values()
                sources = frozenset(r["sha256"] for r in inputs if r.get("dicom") and r["sha256"])
                return stored.merge(Provenance(summary["verdict"], source_hashes=sources))
    return stored
