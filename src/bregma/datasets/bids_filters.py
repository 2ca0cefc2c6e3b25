"""The filter file of a BIDS App, which restricts each kind of scan by its entities."""

import json
from collections.abc import Mapping
from pathlib import Path

from bregma.errors import InputError
from bregma.io.files import check_file_size, wrap_read_errors

# For each entity, the accepted labels. None stands for an absent entity, and "*" for any label.
EntityFilter = Mapping[str, tuple[str | None, ...]]

_MAX_BYTES = 1_000_000
_QUERIES = {"t1w": "T1w", "flair": "FLAIR"}
# fMRIPrep's and QSIPrep's other queries, so that one file can serve several apps.
_IGNORED_QUERIES = ("t2w", "roi", "bold", "sbref", "fmap", "dwi", "pet", "asl")
_ENTITY_KEYS = {
    "subject": "sub",
    "session": "ses",
    "acquisition": "acq",
    "ceagent": "ce",
    "reconstruction": "rec",
}
_OTHER_KEYS = ("task", "run", "echo", "part", "chunk", "space", "desc")
_FILE_KEYS = ("datatype", "suffix", "extension")


def read_bids_filters(path: Path) -> dict[str, EntityFilter]:
    """Return the filter for each suffix from JSON such as {"t1w": {"acquisition": "mprage"}}."""
    with wrap_read_errors(path, "a BIDS filter file"):
        check_file_size(path, _MAX_BYTES)
        queries = json.loads(path.read_bytes())
        if not isinstance(queries, dict) or not all(isinstance(q, dict) for q in queries.values()):
            raise InputError('expected JSON such as {"t1w": {"acquisition": "mprage"}}')
        for name in queries:
            if name.lower() not in (*_QUERIES, *_IGNORED_QUERIES):
                raise InputError(f"expected the query t1w or flair, received {name!r}")
        return {
            _QUERIES[name.lower()]: dict(map(_parse_condition, query.items()))
            for name, query in queries.items()
            if name.lower() in _QUERIES
        }


def matches_filter(scan_path: Path, entity_filter: EntityFilter) -> bool:
    """Return whether the entities in `scan_path` meet every condition of `entity_filter`."""
    stem, _, extension = scan_path.name.partition(".")
    *pairs, suffix = stem.split("_")
    labels = {key: label for key, _, label in (pair.partition("-") for pair in pairs)}
    labels |= {"datatype": scan_path.parent.name, "suffix": suffix, "extension": extension}
    return all(
        _normalise_label(key, labels.get(key)) in accepted or (key in labels and "*" in accepted)
        for key, accepted in entity_filter.items()
    )


def _parse_condition(condition: tuple[str, object]) -> tuple[str, tuple[str | None, ...]]:
    name, value = condition
    key = _ENTITY_KEYS.get(name, name)
    if key not in (*_ENTITY_KEYS.values(), *_OTHER_KEYS, *_FILE_KEYS):
        expected = ", ".join((*_ENTITY_KEYS, *_OTHER_KEYS, *_FILE_KEYS))
        raise InputError(f"expected an entity among {expected}, received {name!r}")
    labels = value if isinstance(value, list) else [value]
    if not all(label is None or type(label) in (str, int) for label in labels):
        raise InputError(f"expected labels, numbers or null for {name}, received {value!r}")
    return key, tuple(_normalise_label(key, label) for label in labels)


def _normalise_label(key: str, label: object) -> str | None:
    """Return `label` as text, in which the index run-01 equals run-1."""
    if label is None:
        return None
    text = str(label).removeprefix(f"{key}-").removeprefix(".")
    return text.lstrip("0") if key in ("run", "echo", "chunk") else text
