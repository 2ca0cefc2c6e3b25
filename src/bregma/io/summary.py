"""The summary.json of a result directory."""

import json
from pathlib import Path
from typing import Any

from bregma.errors import InputError

Summary = dict[str, Any]

SUMMARY_FILE_NAME = "summary.json"
SUMMARY_FORMAT = {"format": "bregma-summary", "format_version": 1}


def read_summary(directory: Path, name: str = SUMMARY_FILE_NAME) -> Summary | None:
    """Return the summary in `directory`, or None if it contains no completed result."""
    try:
        summary = json.loads((directory / name).read_bytes())
    except (OSError, ValueError):
        return None
    if not isinstance(summary, dict) or summary.get("format") != SUMMARY_FORMAT["format"]:
        return None
    if summary.get("format_version") != SUMMARY_FORMAT["format_version"]:
        raise InputError(f"{directory / name}: the file was written by a newer version of Bregma")
    if not isinstance(summary.get("files"), dict):
        raise InputError(f"{directory / name}: it is damaged, and lists no files")
    return summary
