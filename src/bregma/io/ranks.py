"""The ranks that a rater assigned to masks, as saved by ranking.html."""

import json
from pathlib import Path

from bregma.errors import InputError
from bregma.io.files import AnyPath, check_file_size, wrap_read_errors
from bregma.io.tables import MAX_TABLE_BYTES

RANKS_FORMAT, RANKS_VERSION = "bregma-ranks", 1


def read_ranks(path: AnyPath) -> list[dict[str, int]]:
    """Return the rank of each panel code for each completed case, where 1 is best."""
    with wrap_read_errors(path, "a reader's ranks"):
        check_file_size(path, MAX_TABLE_BYTES)
        document = json.loads(Path(path).read_bytes())
        if not isinstance(document, dict) or document.get("format") != RANKS_FORMAT:
            raise InputError("expected a file saved from ranking.html")
        if document["format_version"] != RANKS_VERSION:
            raise InputError("the file was written by a newer version of Bregma")
        cases = [
            {str(code): int(rank) for code, rank in case.items()} for case in document["cases"]
        ]
        if not cases or not all(cases):
            raise InputError("the file contains no ranks")
        if any(not 1 <= rank <= len(case) for case in cases for rank in case.values()):
            raise InputError("a rank is not between 1 and the number of masks")
        return cases
