"""Compare the patients of DICOM series. No value here may be shown or stored."""

import re
import unicodedata
from dataclasses import dataclass
from datetime import datetime
from typing import Any

# What anonymisers write for every patient alike, after `_normalise_text`.
_PLACEHOLDER = re.compile(
    r"(anon(ym(ous|ised|ized)?)?|unknown|none|null|na|removed|deidentified|patient|test|id|name"
    r"|no|0|x)*"
)


@dataclass(frozen=True, repr=False)
class PatientIdentity:
    """The identifying attributes of a series. An absent or placeholder value is empty."""

    patient_id: str
    issuer: str
    name: frozenset[str]
    birth_date: str
    sex: str

    @classmethod
    def from_header(cls, header: Any) -> "PatientIdentity":
        """Read the identity from a pydicom data set."""
        patient_id, issuer, name, sex = (
            str(header.get(keyword) or "").strip()
            for keyword in ("PatientID", "IssuerOfPatientID", "PatientName", "PatientSex")
        )
        words = map(_normalise_text, re.split(r"[\^ ,]", name.partition("=")[0]))
        return cls(
            "" if _PLACEHOLDER.fullmatch(_normalise_text(patient_id)) else patient_id,
            issuer,
            frozenset(word for word in words if not _PLACEHOLDER.fullmatch(word)),
            normalise_date(header.get("PatientBirthDate")),
            sex if sex in ("M", "F") else "",
        )

    def get_key(self) -> str:
        """Return the patient ID or, without one, the other attributes. It is empty if all are."""
        return self.patient_id or " ".join([*sorted(self.name), self.birth_date, self.sex]).strip()

    def find_conflict(self, other: "PatientIdentity") -> str | None:
        """Return the first kind of attribute that both identities have and that differs."""
        for label, first, second in (
            ("patient IDs", self.patient_id, other.patient_id),
            ("issuers of their patient IDs", self.issuer, other.issuer),
            ("patient birth dates", self.birth_date, other.birth_date),
            ("patient sexes", self.sex, other.sex),
        ):
            if first and second and first != second:
                return label
        # One device may omit a middle name, or swap the family name and the given name.
        return None if self.name <= other.name or other.name <= self.name else "patient names"

    def shares_id_with(self, other: "PatientIdentity") -> bool:
        """Return whether both have the same patient ID, and it is not a placeholder."""
        return bool(self.patient_id) and self.patient_id == other.patient_id


def normalise_date(value: object) -> str:
    """Return a DA value as YYYYMMDD, or an empty string if it is not a calendar date."""
    text = re.sub(r"[.\- ]", "", str(value or ""))
    try:
        datetime.strptime(text, "%Y%m%d")
    except ValueError:
        return ""
    return text if re.fullmatch(r"[12][0-9]{7}", text) else ""


def _normalise_text(text: str) -> str:
    """Return the letters and digits of `text`, without case or accents."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text.casefold())))
