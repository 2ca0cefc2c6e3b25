"""The warnings that start the SeriesDescription of an export."""

from bregma.verdict import Status

SYNTHETIC_MARK = "SYNTHETIC"
STATUS_MARKS: dict[Status, str] = {"fail": "FAILED CHECK", "review": "REVIEW"}
