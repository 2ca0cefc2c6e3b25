"""The multi-resolution pyramid of a scan, with intensity normalisation and a coarse head mask."""

from itertools import count
from math import gcd

import numpy as np

from bregma.compute import Array
from bregma.errors import InputError
from bregma.geometry import Affine, Volume, resample_labels
from bregma.geometry.filters import downsample_volume, gaussian_filter_voxels
from bregma.measure.foreground import rescale_intensities
from bregma.measure.head_mask import segment_coarse_head
from bregma.registration.ct import AIR_HU, apply_soft_tissue_window, estimate_water_level

# These constants are heuristic.
_HEAD_MASK_SPACING = 4  # in units of the finest spacing
_MAX_EXTENT_MM = 2500.0
_TOO_SMALL_MESSAGE = (
    "the image, or the part of it inside its mask, is too small or thin to register"
)
_INTENSITY_SAMPLE_COUNT = 50_000
_LOW_QUANTILE_DIVISOR, _HIGH_QUANTILE_PER_MILLE = 200, 998
# Each pair is a Gaussian sigma in voxels, and a threshold on the smoothed foreground.
_HEAD_SIGMA, _HEAD_THRESHOLD = 1.0, 0.4
_DILATED_HEAD_SIGMA, _DILATED_HEAD_THRESHOLD = 1.2, 0.1
_MAX_INTENSITY_RATIO, _MIN_INTENSITY_RANGE = 2.5, 0.05  # The ratio is to the foreground's median.
_MIN_DOWNSAMPLING_RATIO = 1.9


def normalise_intensities(volume: Volume, mask: Array | None = None) -> Volume:
    """Scale `volume` to 0-1 between robust percentiles; NaN if not finite or outside `mask`."""
    values = volume.data.reshape(-1) if mask is None else volume.data[mask]
    # A stride that shares a factor with the shape could sample only one, empty slice.
    strides = count(len(values) // _INTENSITY_SAMPLE_COUNT + 1)
    values = values[:: next(stride for stride in strides if gcd(stride, volume.grid.size) == 1)]
    values = np.sort(values[np.isfinite(values)].astype(np.float64))
    if not len(values) or values[0] == values[-1]:
        raise InputError("the image is constant or empty" + " inside its mask" * (mask is not None))
    low = values[len(values) // _LOW_QUANTILE_DIVISOR]
    above = values[np.searchsorted(values, low, "right") :]
    low, high = (
        (low, above[len(above) * _HIGH_QUANTILE_PER_MILLE // 1000])
        if len(above)
        else (values[0], low)
    )
    normalised = rescale_intensities(volume, low, high)
    if mask is not None:
        normalised.data[~mask] = np.nan
    return normalised


class Pyramid:
    """The resolution levels of one scan, in RAS layout so that the storage order has no effect.

    `head` is a coarse mask of the head, or of the part that the scan shows, and `dilated_head` adds
    a margin of air. `max_intensity` is the upper limit of the scan's histogram bins.
    """

    def __init__(
        self, volume: Volume, mask: Volume | None = None, *, finest_spacing: float
    ) -> None:
        if (extent := (volume.grid.spacing * volume.grid.shape).max()) > _MAX_EXTENT_MM:
            raise InputError(
                f"a scan spans {extent / 1000:.1f} m, expected at most {_MAX_EXTENT_MM / 1000} m. "
                "Check the units in its header"
            )
        inside = None if mask is None else resample_labels(mask.as_mask(), onto=volume.grid).data
        if inside is not None and not inside.any():
            raise InputError("the mask is empty, or lies outside its image")
        self.finest_spacing = finest_spacing
        self._soft_tissue: Volume | None = None
        if (water_level := estimate_water_level(volume)) is not None:
            soft_tissue = apply_soft_tissue_window(volume, water_level)
            if inside is not None:
                soft_tissue.data[~inside] = np.nan
            self._soft_tissue = downsample_volume(soft_tissue, finest_spacing).to_ras_layout()
            # Padding outside the reconstructed circle would make the air look like a head.
            volume = volume.with_data(np.maximum(volume.data, np.float32(water_level + AIR_HU)))
        self._levels = {
            finest_spacing: downsample_volume(
                normalise_intensities(volume, inside), finest_spacing
            ).to_ras_layout()
        }
        segmentation = segment_coarse_head(self.get_level(finest_spacing * _HEAD_MASK_SPACING))
        if segmentation is None:
            raise InputError(_TOO_SMALL_MESSAGE)
        foreground, self._background_intensity, self._foreground_intensity = segmentation
        self.head = foreground.with_data(
            gaussian_filter_voxels(foreground.data, _HEAD_SIGMA) > _HEAD_THRESHOLD
        )
        if not self.head.data.any():
            raise InputError(_TOO_SMALL_MESSAGE)
        self.dilated_head = foreground.with_data(
            gaussian_filter_voxels(foreground.data, _DILATED_HEAD_SIGMA) > _DILATED_HEAD_THRESHOLD
        )
        self.max_intensity = float(
            np.clip(_MAX_INTENSITY_RATIO * self._foreground_intensity, _MIN_INTENSITY_RANGE, 1)
        )

    def get_level(self, spacing: float) -> Volume:
        """Return the scan smoothed and resampled to `spacing` in mm, and cache it."""
        if spacing not in self._levels:
            finer = [
                cached for cached in self._levels if cached <= spacing / _MIN_DOWNSAMPLING_RATIO
            ]
            self._levels[spacing] = downsample_volume(
                self._levels[max(finer, default=self.finest_spacing)], spacing
            )
        return self._levels[spacing]

    def get_soft_tissue_level(self, spacing: float) -> Volume:
        """Return the level to compute descriptors on, which for a CT is in a soft-tissue window."""
        if self._soft_tissue is None:
            return self.get_level(spacing)
        return downsample_volume(self._soft_tissue, spacing)

    def compute_foreground(self, spacing: float) -> Volume:
        """Return a soft foreground mask, 1 for tissue and 0 for air and bone, at `spacing` in mm.

        It is similar in every contrast. Clipping precedes smoothing, so that bright fat does not
        blur into the dark skull.
        """
        level = self.get_level(2 * self.finest_spacing)
        tissue = np.nan_to_num(
            (level.data - self._background_intensity)
            / (self._foreground_intensity - self._background_intensity)
        )
        return downsample_volume(level.with_data(np.clip(tissue, 0, 1)), spacing)


def sample_mask_points(mask: Volume, point_count: int) -> Array:
    """Return (point_count, 3) world points in `mask` by seeded stratified sampling.

    The points are in memory order, for cache locality.
    """
    voxels = np.flatnonzero(mask.data)
    rng = np.random.default_rng(0)
    selected = voxels[
        ((np.arange(point_count) + rng.random(point_count)) * (len(voxels) / point_count)).astype(
            int
        )
    ]
    # Jitter within each voxel avoids interpolation artefacts at poses that align the grids.
    indices = np.stack(np.unravel_index(selected, mask.grid.shape), axis=1).astype(np.float32)
    indices += rng.random((point_count, 3), np.float32) - np.float32(0.5)
    return Affine(mask.grid.affine)(indices)
