"""The record of one altered case, and the cache that lets a run resume."""

import json
import os
import re
from dataclasses import asdict, dataclass, field

from harness import WORK_DIRECTORY

CACHE_DIRECTORY = WORK_DIRECTORY / "alterations"
GROSS_ERROR_MM = 10.0


@dataclass(frozen=True)
class Case:
    """One run of a workflow on an altered scan, with its truth and its verdict."""

    workflow: str
    kind: str
    """The kind of alteration."""
    is_held_out: bool
    """Whether this kind was left out when the limits were tuned."""
    is_right: bool | None
    """True if the case should pass, False if it must not, and None if either is acceptable."""
    status: str
    """The verdict: "pass", "review" or "fail"."""
    error_mm: float | None = None
    """The true error, where it is a distance."""
    stated_error_mm: float | None = None
    """The error that the workflow itself stated, if any."""
    subject: str = ""
    details: dict = field(default_factory=dict)
    """Any JSON values that explain the case, such as the verdict's reasons."""

    @property
    def is_gross(self):
        return self.is_right is False and (self.error_mm or 0.0) > GROSS_ERROR_MM


def load_or_compute(key, compute_cases):
    """Return the list of cases cached under `key`, calling `compute_cases()` if there is none.

    `key` is "section/name" and must identify the inputs, so seed each computation by itself.
    `compute_cases` returns one Case or an iterable of them. RECOMPUTE in the environment is a
    regular expression: keys that it matches are computed again ("." matches all).
    """
    path = CACHE_DIRECTORY / (re.sub(r"[^\w./+-]", "_", key) + ".json")
    pattern = os.environ.get("RECOMPUTE")
    if path.exists() and not (pattern and re.search(pattern, key)):
        return load_cases(path)
    result = compute_cases()
    cases = [result] if isinstance(result, Case) else list(result)
    path.parent.mkdir(parents=True, exist_ok=True)
    staging_path = path.with_suffix(f".{os.getpid()}.tmp")
    staging_path.write_text(json.dumps([asdict(case) for case in cases], default=_convert_numpy))
    staging_path.replace(path)
    return load_cases(path)


def load_cases(path):
    return [Case(**fields) for fields in json.loads(path.read_text())]


def _convert_numpy(value):
    return value.tolist()
