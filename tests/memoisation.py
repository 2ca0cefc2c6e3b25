"""Reuse of slow, deterministic results between tests: see the `memoise` marker."""

import hashlib
from functools import wraps

from bregma.geometry import Volume

_RESULTS = {}


def memoise_function(function):
    """Return `function` with a cache that lasts for the session. Don't modify its results."""

    @wraps(function)
    def call_memoised(*arguments, **options):
        key = (function, *options, *map(_compute_key, (*arguments, *options.values())))
        if key not in _RESULTS:
            # Holding the arguments prevents the reuse of their IDs.
            _RESULTS[key] = function(*arguments, **options), arguments, options
        return _RESULTS[key][0]

    return call_memoised


def _compute_key(value):
    """Identify a volume by its content, a scalar by its value, and anything else by its ID."""
    if isinstance(value, Volume):
        digest = hashlib.sha1(value.data).digest()
        header = (value.data.dtype, value.grid.shape, value.grid.affine.tobytes())
        return digest, header, value.notes, value.provenance
    return repr(value) if isinstance(value, str | float | int | None) else id(value)
