"""Compositing of images in the sweep's space into whole-brain MRI volumes."""

from dataclasses import dataclass, replace

import numpy as np

from bregma.compute import Array
from bregma.geometry import IDENTITY, Grid, Transform, Volume, resample, sample_volume
from bregma.geometry.grid import Box
from bregma.geometry.morphology import compute_depth_map
from bregma.ultrasound.head_field import crop_to_field_of_view, find_mapped_box

# These constants are heuristic.
_FEATHER_MM = 3.0
_CONTENT_MARGIN_MM = 2.0
_EMPTY_BOX: Box = (slice(0),) * 3
_RANGE_PERCENTILES = (1, 99)


@dataclass(frozen=True)
class OutputSpace:
    """The MRI on an output grid, with the transforms between that grid and the ultrasound."""

    mri: Volume
    to_ultrasound: Transform = IDENTITY
    from_ultrasound: Transform = IDENTITY

    def resample_content(self, content: Volume, *, labels: bool = False) -> Volume:
        """Resample `content` from the ultrasound's space onto the MRI's grid, with 0 outside it."""
        box, values = self._resample_into_box(content, labels=labels)
        out = np.zeros(self.mri.grid.shape, values.dtype)
        out[box] = values
        return self.mri.with_data(out)

    def blend_content(self, content: Volume, weight: Volume) -> Volume:
        """Alpha-blend `content` into the MRI by `weight` (0-1), changing nothing at weight 0."""
        offset = self.mri.intensity_offset
        weighted = content.with_data(np.nan_to_num(content.subtract_level(offset)) * weight.data)
        box, weights = self._resample_into_box(weight)
        out = self.mri.data.astype(np.promote_types(self.mri.data.dtype, np.float32))
        if (is_blended := weights > 0).any():
            points = self.mri.grid.crop_to_box(box).compute_points()[is_blended]
            out[box][is_blended] = self.mri.restore_intensity_offset(
                sample_volume(weighted, self.to_ultrasound(points))
                + (1 - weights[is_blended]) * np.nan_to_num(out[box][is_blended] - offset)
            )
        return self.mri.with_data(out)

    def crop_to_grid(self, grid: Grid) -> "OutputSpace":
        """Return the part of this space that covers `grid`, a grid in the ultrasound's space."""
        return replace(self, mri=crop_to_field_of_view(self.mri, self.from_ultrasound, grid))

    def _resample_into_box(self, content: Volume, *, labels: bool = False) -> tuple[Box, Array]:
        """Return a box of MRI voxels that covers the non-zero part of `content`, and its values."""
        box = _EMPTY_BOX
        if (support := content.with_data(content.data != 0)).data.any():
            grid = content.grid.crop_to_box(support.find_bounding_box(_CONTENT_MARGIN_MM))
            box = find_mapped_box(self.mri.grid, self.from_ultrasound, grid)
        if not (selected := self.mri.data[box]).size:
            return box, selected.astype(content.data.dtype if labels else np.float32)
        resampled = resample(
            content,
            self.to_ultrasound,
            onto=self.mri.grid.crop_to_box(box),
            interpolation="label" if labels else "linear",
            antialias=False,  # It would spread the sweep beyond where it has data.
        )
        return box, resampled.data if labels else resampled.data.astype(np.float32, copy=False)


def feather_mask(mask: Volume) -> Volume:
    """Return a weight that is 0 outside `mask`, and rises to 1 at `_FEATHER_MM` inside it."""
    return mask.with_data(np.clip(compute_depth_map(mask) / _FEATHER_MM, 0, 1))


def match_intensity_range(content: Volume, mri: Volume) -> Volume:
    """Rescale `content` so that its 1st and 99th percentiles match those of `mri` in its region."""
    is_finite = np.isfinite(content.data[::3, ::3, ::3])
    points = content.grid.crop_to_box((slice(None, None, 3),) * 3).compute_points()[is_finite]
    mri_values = sample_volume(
        crop_to_field_of_view(mri, IDENTITY, content.grid), points, fill=np.nan
    )
    mri_values = mri_values[np.isfinite(mri_values)] - mri.intensity_offset
    low, high = np.percentile(mri_values, _RANGE_PERCENTILES) if len(mri_values) else (0.0, 1.0)
    content_low, content_high = np.percentile(
        content.data[::3, ::3, ::3][is_finite], _RANGE_PERCENTILES
    )
    scaled = (
        np.clip((content.data - content_low) / (content_high - content_low), 0, 1) * (high - low)
        + low
    )
    return content.with_data(mri.restore_intensity_offset(scaled.astype(np.float32)))
