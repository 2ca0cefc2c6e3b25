"""One slice of a DICOM series, and its geometry."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pydicom import Dataset

from bregma.compute import Array
from bregma.errors import InputError

_ORTHONORMALITY_TOLERANCE = 0.01  # Heuristic: admits direction cosines rounded to few decimals.


@dataclass(frozen=True)
class Frame:
    """One slice: a classic file, or one frame of a multi-frame file."""

    name: str
    index: int
    header: Dataset

    def get_attribute(self, group: str, keyword: str) -> Any:
        """Return `keyword` from the per-frame `group`, else the shared `group`, else the file."""
        per_frame = self.header.get("PerFrameFunctionalGroupsSequence") or []
        shared = self.header.get("SharedFunctionalGroupsSequence") or []
        groups = [*per_frame[self.index : self.index + 1], *shared]
        datasets = [*(item for items in groups for item in items.get(group) or []), self.header]
        return next((h[keyword].value for h in datasets if h.get(keyword) is not None), None)

    def get_plane(self) -> Array:
        """Return the (3, 3) row step, column step and first pixel position, in LPS mm."""
        position = self.get_attribute("PlanePositionSequence", "ImagePositionPatient")
        cosines = self.get_attribute("PlaneOrientationSequence", "ImageOrientationPatient")
        if not position or not cosines or not any(cosines):
            raise InputError(
                f"{self.name} has no position or orientation, so left and right are unknown"
            )
        if not (spacing := self.get_attribute("PixelMeasuresSequence", "PixelSpacing")):
            raise InputError(f"{self.name} has no pixel spacing")
        position, cosines, spacing = (np.array(v, float) for v in (position, cosines, spacing))
        is_complete = (position.size, cosines.size, spacing.size) == (3, 6, 2)
        if not (
            is_complete and np.isfinite([*position, *cosines, *spacing]).all() and min(spacing) > 0
        ):
            raise InputError(f"{self.name} has a damaged position, orientation or pixel spacing")
        directions = cosines.reshape(2, 3)
        if np.abs(directions @ directions.T - np.eye(2)).max() > _ORTHONORMALITY_TOLERANCE:
            raise InputError(f"{self.name} has an orientation that is not orthonormal")
        steps = directions * spacing[::-1, None]
        return np.vstack([steps, position])

    def get_rescale(self) -> tuple[float, float]:
        """Return the rescale slope and intercept."""
        slope = self.get_attribute("PixelValueTransformationSequence", "RescaleSlope")
        intercept = self.get_attribute("PixelValueTransformationSequence", "RescaleIntercept")
        return float(slope or 1), float(intercept or 0)


def get_frame_count(header: Dataset) -> int:
    """Return the number of frames that a file declares."""
    return int(header.get("NumberOfFrames") or 1)


def compute_normal(plane: Array) -> Array:
    """Return the unit normal of a `Frame.get_plane`."""
    normal = np.cross(plane[0], plane[1])
    return np.asarray(normal / np.linalg.norm(normal))
