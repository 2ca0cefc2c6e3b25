"""The effective resolution of a brain scan, from the power spectrum of its anatomy.

Cortical folds have nearly the same spectrum in every direction, so a loss of power along one
direction comes from the acquisition, whatever grid the scan was later resampled onto.
"""

import numpy as np

from bregma.compute import Array
from bregma.geometry import Volume
from bregma.geometry.filters import FWHM_PER_SIGMA, gaussian_filter_voxels

# Band centres and half-width, in cycles per mm. Noise dominates at higher frequencies.
_REFERENCE_FREQUENCY, _DETAIL_FREQUENCIES, _HALF_WIDTH = 0.06, np.array([0.14, 0.18, 0.22]), 0.04
_MAX_FREQUENCY = 0.3
_BINS_PER_CYCLE = 64
# Sharp scans from five sources have -11 to -13 dB of detail, and vary by 1 dB with direction.
_MIN_SHARP_DETAIL_DB = -13.3
_ANATOMICAL_ANISOTROPY_DB = 1.0
_DIRECTION_COUNT = 100
# Heuristic: a slice is a repeat if at most this fraction of its voxels differs from the last.
_MAX_REPEAT_CHANGE_FRACTION = 0.02


def estimate_resolution(image: Volume, mask: Array, depth_mm: Array) -> tuple[float, Array]:
    """Return the coarsest resolution (FWHM in mm) and its direction as a RAS unit vector.

    `image` has 1 mm voxels and air at zero, and `depth_mm` is the depth within `mask`. The
    estimate is at least 1 mm, and saturates near 3 mm because thick slices alias.
    """
    frequencies, power = _compute_power_spectrum(image.data, mask, depth_mm)
    directions = _sample_hemisphere(_DIRECTION_COUNT)
    projected = np.abs(frequencies @ directions.T)
    reference, *details = (
        10 * np.log10(power @ np.maximum(1 - np.abs(projected - centre) / _HALF_WIDTH, 0) + 1e-12)
        for centre in (_REFERENCE_FREQUENCY, *_DETAIL_FREQUENCIES.tolist())
    )
    detail_db = np.mean(details, axis=0) - reference
    sharp_db = max(detail_db.max() - _ANATOMICAL_ANISOTROPY_DB, _MIN_SHARP_DETAIL_DB)
    # A Gaussian blur multiplies the power by exp(-(2 pi sigma f)^2).
    squared_frequency = np.mean(_DETAIL_FREQUENCIES**2) - _REFERENCE_FREQUENCY**2
    loss = max(sharp_db - detail_db.min(), 0) * np.log(10) / 10
    sigma = np.sqrt(loss / squared_frequency) / (2 * np.pi)
    direction = image.grid.affine[:3, :3] @ directions[detail_db.argmin()]
    return float(np.hypot(1, FWHM_PER_SIGMA * sigma)), direction


def compute_distinct_spacing(scan: Volume) -> Array:
    """Return the mean distance in mm between slices that differ, along each voxel axis.

    Nearest-neighbour upsampling repeats slices, and its steps hide the loss in the spectrum.
    """
    spacing = scan.grid.spacing
    for axis in range(3):
        planes = np.nan_to_num(np.moveaxis(scan.data, axis, 0)[:, ::4, ::4])
        has_signal = planes > planes.min()
        # Only shared voxels count, since a brain mask may have been applied after the upsampling.
        shared = has_signal[1:] & has_signal[:-1]
        shared_counts = shared.sum(axis=(1, 2))
        changed_counts = (shared & (planes[1:] != planes[:-1])).sum(axis=(1, 2))
        distinct_count = shared_counts[
            changed_counts > _MAX_REPEAT_CHANGE_FRACTION * shared_counts
        ].sum()
        spacing[axis] *= shared_counts.sum() / distinct_count if distinct_count else 1
    return spacing


def _compute_power_spectrum(image: Array, mask: Array, depth_mm: Array) -> tuple[Array, Array]:
    """Return (n, 3) frequencies in cycles per mm, and the power of the brain's interior at each."""
    from scipy import fft

    # The window hides the mask's edge, which is sharp even in a blurred scan.
    ramp = np.clip((depth_mm - 2) / 6, 0, 1)
    relative = (
        image * gaussian_filter_voxels(mask, 6) / (gaussian_filter_voxels(image * mask, 6) + 1e-9)
    )
    windowed = (np.clip(relative, 0, 1.4) - 1) * ramp**2 * (3 - 2 * ramp)
    shape = [fft.next_fast_len(size, True) for size in image.shape]
    spectrum = fft.rfftn(windowed.astype(np.float32), shape)
    x, y, z = fft.fftfreq(shape[0]), fft.fftfreq(shape[1]), fft.rfftfreq(shape[2])
    i, j, k = np.nonzero(x[:, None, None] ** 2 + y[:, None] ** 2 + z**2 < _MAX_FREQUENCY**2)
    bin_shape, origin = (_BINS_PER_CYCLE,) * 3, _BINS_PER_CYCLE // 2
    bins = np.rint(np.array([x[i], y[j], z[k]]) * _BINS_PER_CYCLE).astype(int) + origin
    power = np.bincount(np.ravel_multi_index(bins, bin_shape), np.abs(spectrum[i, j, k]) ** 2)
    used = np.flatnonzero(power)
    frequencies = (np.stack(np.unravel_index(used, bin_shape), axis=1) - origin) / _BINS_PER_CYCLE
    return frequencies.astype(np.float32), power[used].astype(np.float32)


def _sample_hemisphere(count: int) -> Array:
    """Return the three axes, and `count` unit vectors on a Fibonacci lattice."""
    z = (np.arange(count) + 0.5) / count
    angle, radius = np.arange(count) * np.pi * (3 - np.sqrt(5)), np.sqrt(1 - z**2)
    lattice = np.stack([radius * np.cos(angle), radius * np.sin(angle), z], axis=1)
    return np.concatenate([np.eye(3), lattice]).astype(np.float32)
