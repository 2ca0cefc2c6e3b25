"""The provenance of a DICOM series."""

import re

from bregma.io.dicom.marks import STATUS_MARKS, SYNTHETIC_MARK
from bregma.io.dicom.series import Series
from bregma.provenance import MODALITY_PATTERN, Provenance, hash_patient_id


def compute_series_provenance(series: Series) -> Provenance:
    """Return the modality and hashes of `series`, and the marks that a Bregma export bears."""
    modality = str(series.header.get("Modality") or "")
    is_export = series.header.get("Manufacturer") == "Bregma"
    description = str(series.header.get("SeriesDescription") or "") if is_export else ""
    after_mark = description.removeprefix(SYNTHETIC_MARK).lstrip()
    return Provenance(
        status=next((s for s, mark in STATUS_MARKS.items() if after_mark.startswith(mark)), None),
        synthetic=description.startswith(SYNTHETIC_MARK),
        modality=modality if re.fullmatch(MODALITY_PATTERN, modality) else None,
        source_hashes=frozenset([series.compute_sha256()]),
        patient_hashes=compute_patient_hashes(series),
    )


def compute_patient_hashes(series: Series) -> frozenset[str]:
    """Return the hash of the patient's identity, or no hash if nothing identifies the patient."""
    key = series.identity.get_key()
    return frozenset([hash_patient_id(key)] if key else [])
