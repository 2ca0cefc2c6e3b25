"""Bias field correction with N4 (Tustison et al., IEEE TMI 2010).

On a regular grid, N4's B-spline approximation is separable, which makes it about ten times as fast
as ITK's for scattered points. The results agree.
"""

import numpy as np

from bregma.compute import Array
from bregma.geometry import Volume, resample, resample_labels
from bregma.geometry.aligned_resampling import evaluate_cubic_spline
from bregma.geometry.filters import downsample_volume, filter_axes
from bregma.measure.background import estimate_background_level

# Heuristic.
_ITERATIONS_PER_LEVEL = 20
# These are ITK's defaults.
_BIN_COUNT, _PADDED_BIN_COUNT = 200, 512
_BIAS_FWHM = 0.15
_WIENER_NOISE = 0.01
_CONVERGENCE_THRESHOLD = 0.001


def correct_bias(image: Volume, mask: Volume, *, levels: int = 3, spacing: float = 5.0) -> Volume:
    """Estimate the bias field within `mask`, and divide all of `image` by it.

    Each of the `levels` halves the B-spline's knot spacing, and the fit uses voxels of `spacing`
    mm. The background intensity is subtracted first.
    """
    signal = image.subtract_level(estimate_background_level(image))
    downsampled = downsample_volume(image.with_data(signal), spacing).to_ras_layout()
    inside = resample_labels(mask.as_mask(), onto=downsampled.grid).data & (downsampled.data > 0)
    if min(downsampled.grid.shape) < 2 or not inside.any():  # too little to fit a field to
        return Volume(signal, image.grid, image.notes)
    log_field = estimate_log_bias(downsampled.data, inside, levels)
    log_field -= np.median(log_field[inside])
    # Pad by one voxel, since downsampling may have trimmed the edge.
    padded = Volume(np.pad(np.exp(log_field), 1, "edge"), downsampled.grid.pad_by_margin(1e-3))
    signal /= resample(padded, onto=image.grid, fill=1).data
    return Volume(signal, image.grid, image.notes)


def estimate_log_bias(image: Array, inside: Array, levels: int) -> Array:
    """Return the logarithm of the bias field of `image`, which is positive where `inside`."""
    voxels = np.flatnonzero(inside)
    corrected = np.log(image.ravel()[voxels], dtype=np.float64)
    log_field, residuals = np.zeros((2, *image.shape), np.float32)
    for level in range(levels):
        bases = [_build_spline_basis(size, 2**level) for size in image.shape]
        # The multilevel B-spline approximation of Lee, Wolberg and Shin (1997).
        fitters = [(basis**3 / (basis**2).sum(axis=1, keepdims=True)).T for basis in bases]
        weights = filter_axes(inside, [(basis**2).T for basis in bases])
        for _ in range(_ITERATIONS_PER_LEVEL):
            residuals.ravel()[voxels] = corrected - _sharpen_histogram(corrected)
            lattice = filter_axes(residuals, fitters) / np.where(weights > 0, weights, 1)
            update = filter_axes(lattice, bases)
            log_field += update
            corrected -= (change := update.ravel()[voxels])
            if (ratios := np.exp(-change)).std() <= _CONVERGENCE_THRESHOLD * ratios.mean():
                break
    return np.asarray(log_field)


def _build_spline_basis(size: int, span_count: int) -> Array:
    """Return the (size, span_count + 3) cubic B-spline weights of evenly spaced samples."""
    knots = np.arange(-1, span_count + 2)
    return evaluate_cubic_spline(np.linspace(0, span_count, size)[:, None] - knots)


def _sharpen_histogram(values: Array) -> Array:
    """Return the expected unbiased value of each of `values`, by deconvolving their histogram."""
    low, bin_width = values.min(), np.ptp(values) / (_BIN_COUNT - 1)
    if not bin_width:
        return values
    first_bin, bins = (_PADDED_BIN_COUNT - _BIN_COUNT) // 2, np.arange(_PADDED_BIN_COUNT)
    positions = (values - low) / bin_width + first_bin
    indices = positions.astype(np.intp)
    fractions = positions - indices
    histogram = np.bincount(indices, 1 - fractions, _PADDED_BIN_COUNT)
    histogram += np.bincount(indices + 1, fractions, _PADDED_BIN_COUNT)
    width = _BIAS_FWHM / bin_width
    offsets = np.minimum(bins, _PADDED_BIN_COUNT - bins) / width
    blur = np.fft.rfft(2 * np.sqrt(np.log(2) / np.pi) / width * 2 ** (-4 * offsets**2)).real
    sharpened = np.fft.irfft(np.fft.rfft(histogram) * blur / (blur**2 + _WIENER_NOISE)).clip(0)
    total, weight = np.fft.irfft(np.fft.rfft([sharpened * bins, sharpened]) * blur)
    expected = low + (total / np.where(weight, weight, 1) - first_bin) * bin_width
    return np.asarray(expected[indices] + fractions * np.diff(expected)[indices])
