"""Provenance metadata that is propagated with an image, transform, point set or surface."""

import copy
import hashlib
from dataclasses import dataclass, replace
from typing import Self

from bregma.verdict import SEVERITY, Status

# A full digest of a short ID can be inverted by enumeration. At 16 bits, about 150 seven-digit
# IDs share each digest, and two different patients share one with probability 1/65,536.
PATIENT_HASH_LENGTH = 4
MODALITY_PATTERN = r"[A-Z0-9_]{1,16}"


@dataclass(frozen=True)
class Provenance:
    """How data was produced. It holds no path, name or patient ID.

    Attributes:
        status: The worst verdict of any step that contributed, or None if no step had one.
        synthetic: Whether a network generated the data or any of its inputs.
        simulated: Whether the data or any of its inputs is a simulated scan.
        modality: The DICOM Modality of the voxel values, such as "CT", or None if unknown.
        source_hashes: The SHA-256 of each DICOM series that contributed. A hash that
            passed through a .mat file has only its first 12 digits; see `has_source`.
        patient_hashes: The `hash_patient_id` of each such series that has a patient ID.
        cross_subject: Whether a registration between two different heads contributed.
    """

    status: Status | None = None
    synthetic: bool = False
    simulated: bool = False
    modality: str | None = None
    source_hashes: frozenset[str] = frozenset()
    patient_hashes: frozenset[str] = frozenset()
    cross_subject: bool = False

    def merge(self, *others: "Provenance") -> "Provenance":
        """Combine this provenance with that of other inputs.

        Args:
            others: The provenance of each other input.

        Returns:
            The worst status, the union of all flags and hashes, and this object's `modality`.
        """
        if all(other is NO_PROVENANCE for other in others):  # Optimisers compose transforms often.
            return self
        records = (self, *others)
        statuses = [record.status for record in records if record.status is not None]
        return replace(
            self,
            status=max(statuses, key=SEVERITY.__getitem__, default=None),
            synthetic=any(record.synthetic for record in records),
            simulated=any(record.simulated for record in records),
            cross_subject=any(record.cross_subject for record in records),
            source_hashes=frozenset().union(*(record.source_hashes for record in records)),
            patient_hashes=frozenset().union(*(record.patient_hashes for record in records)),
        )

    def has_source(self, series_hash: str) -> bool:
        """Return whether the DICOM series with this SHA-256 contributed."""
        return any(map(series_hash.startswith, self.source_hashes))


NO_PROVENANCE = Provenance()


class HasProvenance:
    """The base of the immutable types that carry a `provenance`."""

    provenance: Provenance = NO_PROVENANCE

    def inherit_provenance(self, *inputs: Provenance) -> Self:
        """Return a shallow copy whose provenance is merged with `inputs`."""
        merged = self.provenance.merge(*inputs)
        if merged is self.provenance:
            return self
        derived = copy.copy(self)
        object.__setattr__(derived, "provenance", merged)
        return derived


def hash_patient_id(patient_id: str) -> str:
    """Return a truncated digest that distinguishes two patients but does not determine the ID."""
    digest = hashlib.sha256(b"bregma-patient:" + patient_id.strip().encode("utf-8", "replace"))
    return digest.hexdigest()[:PATIENT_HASH_LENGTH]
