"""The chronological order of a BIDS subject's sessions, and one comparable scan of each."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from bregma.datasets.bids import BidsScan
from bregma.errors import InputError
from bregma.io.files import wrap_read_errors
from bregma.io.tables import read_rows
from bregma.progress import log

_ISO_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
# One number of at most four digits, or a date as YYYYMMDD, between fixed letters.
_NUMBERED_LABEL = re.compile(
    r"([^0-9]*)([0-9]{1,4}|(?:19|20)[0-9]{2}(?:0[1-9]|1[0-2])[0-9]{2})([^0-9]*)"
)


def select_session_scans(scans: Sequence[BidsScan]) -> dict[str, BidsScan]:
    """Return one of `scans` for each session, preferring an acquisition that most sessions have."""
    by_session: dict[str, list[BidsScan]] = {}
    for scan in scans:
        if (session := scan.path.parent.parent.name).startswith("ses-"):
            by_session.setdefault(session, []).append(scan)
    counts = Counter(
        key for group in by_session.values() for key in {_get_acquisition(s) for s in group}
    )
    selected = {}
    for session, group in by_session.items():
        best_count = max(counts[_get_acquisition(scan)] for scan in group)
        candidates = [scan for scan in group if counts[_get_acquisition(scan)] == best_count]
        selected[session] = candidates[0].select_partner(candidates) or candidates[0]
    return selected


def sort_sessions(subject_directory: Path, sessions: Sequence[str]) -> tuple[list[str], bool]:
    """Return `sessions` by acq_time, else by the number in their labels, and whether either held.

    Otherwise the order is alphabetical, in which ses-post precedes ses-pre.
    """
    times = _read_acquisition_times(subject_directory)
    if len({times[session] for session in sessions if session in times}) == len(sessions):
        return sorted(sessions, key=times.__getitem__), True
    matches = [match for session in sessions if (match := _NUMBERED_LABEL.fullmatch(session))]
    numbers = {match[0]: int(match[2]) for match in matches}
    if len(set(numbers.values())) == len(sessions) and len({m.group(1, 3) for m in matches}) == 1:
        return sorted(sessions, key=numbers.__getitem__), True
    return sorted(sessions), False


def _get_acquisition(scan: BidsScan) -> tuple[str, ...]:
    """Return the entities that describe how `scan` was acquired, such as acq and ce."""
    return tuple(e for e in scan.prefix.split("_") if not e.startswith(("sub-", "ses-", "run-")))


def _read_acquisition_times(subject_directory: Path) -> dict[str, str]:
    """Return each session's acq_time in ISO 8601, which sorts chronologically as text."""
    path = subject_directory / f"{subject_directory.name}_sessions.tsv"
    if not path.exists():
        return {}
    try:
        with wrap_read_errors(path, "a table"):
            _, rows = read_rows(path, ("session_id", "acq_time"))
    except InputError as error:
        log.warning("The order of the sessions can't be read: %s", error)
        return {}
    return {
        row.get("session_id", ""): row["acq_time"]
        for row in rows
        if _ISO_DATE.match(row.get("acq_time", ""))
    }
