"""Provenance in the centre of rotation of an ITK .mat file.

The format has no comments: ITK rejects a third variable, and readers built on SciPy reject a
renamed or longer one. A centre within 1e-70 mm of the origin leaves the transform unchanged for
every reader, and has 7 free bytes per coordinate.
"""

import struct

import numpy as np

from bregma.compute import Array
from bregma.provenance import NO_PROVENANCE, Provenance
from bregma.verdict import Status

_EXPONENT_BYTE = 0x30  # The most significant byte of a float64 between 1e-77 and 1e-72.
_STATUSES: tuple[Status | None, ...] = (None, "pass", "review", "fail")
_MAX_PATIENTS, _PATIENT_BYTES = 3, 2
_MAX_SOURCES, _SOURCE_BYTES = 2, 6
# Flags, the number of patient hashes, the number of source hashes, and the hashes.
_LAYOUT = struct.Struct(f"3B{_MAX_PATIENTS * _PATIENT_BYTES}s{_MAX_SOURCES * _SOURCE_BYTES}s")


def encode_centre(provenance: Provenance) -> Array:
    """Return a centre that holds the verdict, the marks and the first digits of the hashes."""
    if provenance == NO_PROVENANCE:
        return np.zeros(3)
    flags = _STATUSES.index(provenance.status) | provenance.synthetic << 2
    patients = _truncate_hashes(provenance.patient_hashes, _PATIENT_BYTES)[:_MAX_PATIENTS]
    sources = _truncate_hashes(provenance.source_hashes, _SOURCE_BYTES)[:_MAX_SOURCES]
    payload = _LAYOUT.pack(
        flags | provenance.simulated << 3 | provenance.cross_subject << 4,
        len(patients),
        len(sources),
        b"".join(patients),
        b"".join(sources),
    )
    coordinates = np.full((3, 8), _EXPONENT_BYTE, np.uint8)
    coordinates[:, :7] = np.frombuffer(payload, np.uint8).reshape(3, 7)
    return coordinates.view("<f8").ravel()


def decode_centre(centre: Array) -> Provenance:
    """Return the provenance that `encode_centre` stored, which is empty for any other centre."""
    coordinates = centre.astype("<f8").view(np.uint8).reshape(-1, 8)
    if len(coordinates) != 3 or (coordinates[:, 7] != _EXPONENT_BYTE).any():
        return NO_PROVENANCE
    flags, patient_count, source_count, patients, sources = _LAYOUT.unpack(
        coordinates[:, :7].tobytes()
    )
    return Provenance(
        _STATUSES[flags & 3],
        synthetic=bool(flags & 4),
        simulated=bool(flags & 8),
        cross_subject=bool(flags & 16),
        source_hashes=frozenset(sources.hex(" ", _SOURCE_BYTES).split()[:source_count]),
        patient_hashes=frozenset(patients.hex(" ", _PATIENT_BYTES).split()[:patient_count]),
    )


def _truncate_hashes(hashes: frozenset[str], byte_count: int) -> list[bytes]:
    return sorted({bytes.fromhex(digest[: 2 * byte_count]) for digest in hashes})
