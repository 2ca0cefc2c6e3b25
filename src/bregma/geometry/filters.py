"""Separable linear filters for Gaussian smoothing, downsampling and spline evaluation."""

from collections.abc import Sequence
from itertools import zip_longest
from math import prod

import numpy as np
from numpy.typing import ArrayLike

from bregma.compute import Array, inlined, kernel, parallel_for
from bregma.geometry.convolution import convolve_channels
from bregma.geometry.grid import Grid
from bregma.geometry.volume import Volume

FWHM_PER_SIGMA = 2.3548
_BLOCK_SIZE = 64
_MIN_VECTORISED_LENGTH = 16  # Shorter rows are transposed in blocks first. Heuristic.
_MAX_WHOLE_SIZE, _SLAB_SIZE = 24_000_000, 6_000_000  # in elements; 96 and 24 MB as float32
_TRUNCATION_SIGMAS = 3
_MIN_SIGMA_VOXELS = 0.2  # Below this, a neighbour's weight is under 4e-6.
_MIN_FINITE_WEIGHT = 0.5
_MIN_DOWNSAMPLING_RATIO = 1.15  # Heuristic.
# With a smaller sigma, a sampled Gaussian's centroid deviates from its nominal position.
_MIN_DOWNSAMPLING_SIGMA_VOXELS = 0.5


@inlined
def _combine_rows(out: Array, rows: Array, weights: Array, first_tap: int, end_tap: int) -> None:
    """Write the weighted sum of `rows[first_tap:end_tap]` into `out`.

    Each pass applies four taps, because loading and storing `out` dominates the run time.
    """
    for tap in range(first_tap, end_tap, 4):
        b, c, d = min(tap + 1, end_tap - 1), min(tap + 2, end_tap - 1), min(tap + 3, end_tap - 1)
        wa, wb = weights[tap], weights[b] * np.float32(tap + 1 < end_tap)
        wc, wd = (
            weights[c] * np.float32(tap + 2 < end_tap),
            weights[d] * np.float32(tap + 3 < end_tap),
        )
        if tap == first_tap:
            for n in range(len(out)):
                out[n] = wa * rows[tap, n] + wb * rows[b, n] + wc * rows[c, n] + wd * rows[d, n]
        else:
            for n in range(len(out)):
                out[n] += wa * rows[tap, n] + wb * rows[b, n] + wc * rows[c, n] + wd * rows[d, n]


@kernel
def _filter_outer_axis(
    start: int, stop: int, data: Array, matrix: Array, band: Array, out: Array
) -> None:
    """Filter axis 1 of `data`, vectorised along its last axis."""
    for index in range(start, stop):
        outer, row = divmod(index, len(matrix))
        _combine_rows(out[outer, row], data[outer], matrix[row], band[row, 0], band[row, 1])


@kernel
def _filter_inner_axis(
    start: int, stop: int, data: Array, matrix: Array, band: Array, out: Array
) -> None:
    """Filter axis 1 of `data` in transposed blocks, for a last axis too short to vectorise."""
    rows, filtered = (
        np.zeros((data.shape[1], _BLOCK_SIZE), np.float32),
        np.empty(_BLOCK_SIZE, np.float32),
    )
    for block in range(start, stop):
        first = block * _BLOCK_SIZE
        count = min(_BLOCK_SIZE, len(data) - first)
        for channel in range(data.shape[2]):
            for n in range(count):
                for tap in range(data.shape[1]):
                    rows[tap, n] = data[np.uintp(first + n), tap, channel]
            for row in range(len(matrix)):
                _combine_rows(filtered, rows, matrix[row], band[row, 0], band[row, 1])
                for n in range(count):
                    out[np.uintp(first + n), row, channel] = filtered[n]


def filter_axes(data: Array, matrices: Sequence[Array | None]) -> Array:
    """Multiply each leading axis of `data` by a banded (new size, old size) matrix, in float32."""
    first = matrices[0]
    if first is None or data.size <= _MAX_WHOLE_SIZE:
        return _filter_block(data, matrices)
    # Slabs spare a large array its float32 copy and its intermediate results.
    sizes = [n if m is None else len(m) for n, m in zip_longest(data.shape, matrices)]
    out, band = np.empty(sizes, np.float32), _find_band(first)
    thickness = max(len(first) * _SLAB_SIZE // data.size, 1)
    for start in range(0, len(first), thickness):
        rows = slice(start, start + thickness)
        source = slice(band[rows].min(), band[rows].max())
        out[rows] = _filter_block(data[source], [first[rows, source], *matrices[1:]])
    return out


def _find_band(matrix: Array) -> Array:
    """Return the start and the stop of each row's non-zero columns."""
    is_nonzero = matrix != 0
    stops = matrix.shape[1] - is_nonzero[:, ::-1].argmax(axis=1)
    return np.stack([is_nonzero.argmax(axis=1), stops], 1)


def _filter_block(data: Array, matrices: Sequence[Array | None]) -> Array:
    data = np.ascontiguousarray(data, dtype=np.float32)
    steps = [(axis, matrix) for axis, matrix in enumerate(matrices) if matrix is not None]
    # The last axis is the slowest, so it is filtered when the array is smallest.
    if prod(len(matrix) / matrix.shape[1] for _, matrix in steps) > 1:
        steps.reverse()
    for axis, matrix in steps:
        weights, band = np.ascontiguousarray(matrix, dtype=np.float32), _find_band(matrix)
        leading_shape, trailing_shape = data.shape[:axis], data.shape[axis + 1 :]
        source = data.reshape(prod(leading_shape), data.shape[axis], prod(trailing_shape))
        out = np.empty((len(source), len(matrix), source.shape[2]), np.float32)
        if source.shape[2] >= _MIN_VECTORISED_LENGTH:
            parallel_for(_filter_outer_axis, len(source) * len(matrix), source, weights, band, out)
        else:
            parallel_for(
                _filter_inner_axis, -(-len(source) // _BLOCK_SIZE), source, weights, band, out
            )
        data = out.reshape(*leading_shape, len(matrix), *trailing_shape)
    return data


def build_gaussian_matrix(size: int, sigma: float, positions: Array | None = None) -> Array:
    """Return normalised Gaussian weights about each of `positions`, with `sigma` in voxels."""
    if positions is None:  # Each row is a window on one row of twice the length.
        taps = build_gaussian_matrix(2 * size - 1, sigma, np.array([size - 1]))[0]
        weights = np.lib.stride_tricks.sliding_window_view(taps, size)[::-1]
    else:
        distances = np.abs(positions[:, None] - np.arange(size))
        excess = distances**2 - distances.min(axis=1, keepdims=True) ** 2
        is_tap = distances <= max(_TRUNCATION_SIGMAS * sigma, 1)
        weights = np.exp(-excess / (2 * sigma**2), np.zeros(excess.shape), where=is_tap)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def gaussian_filter_voxels(data: Array, sigma: ArrayLike) -> Array:
    """Smooth an (x, y, z, ...) array with a scalar or per-axis `sigma` in voxels."""
    widths = np.broadcast_to(sigma, 3)
    is_slice = data.shape[2:] == (1,) and min(data.shape[:2]) >= _MIN_VECTORISED_LENGTH
    if is_slice and widths[0] == widths[1] > _MIN_SIGMA_VOXELS:
        return gaussian_filter_channels(data[None, :, :, 0], float(widths[0])).reshape(data.shape)
    is_volume = data.ndim == 3 and min(data.shape) >= _MIN_VECTORISED_LENGTH
    if is_volume and widths.max() == widths.min() > _MIN_SIGMA_VOXELS:  # About twice as fast.
        return gaussian_filter_channels(data, float(widths[0]))
    sigmas = zip(data.shape, widths, strict=False)
    return filter_axes(
        data, [build_gaussian_matrix(n, s) if s > _MIN_SIGMA_VOXELS else None for n, s in sigmas]
    )


def gaussian_filter_channels(channels: Array, sigma: float, out: Array | None = None) -> Array:
    """Smooth a (..., x, y, z) array with a scalar `sigma` in voxels, into `out` if it is given."""
    radius = max(int(_TRUNCATION_SIGMAS * sigma), 1)
    taps = build_gaussian_matrix(2 * radius + 1, sigma, np.array([radius]))[0]
    return convolve_channels(channels, taps, out)


def _filter_finite_voxels(volume: Volume, matrices: Sequence[Array | None]) -> Array:
    """Apply normalised convolution, with NaN where finite voxels have under half the weight."""
    data = volume.remove_intensity_offset() if volume.intensity_offset else volume.data
    averaged = filter_axes(data, matrices)
    if not np.isfinite(averaged).all():
        data = np.asarray(data, np.float32)
        is_finite = np.isfinite(data)
        total, weight = (
            filter_axes(x, matrices) for x in (np.where(is_finite, data, 0), is_finite)
        )
        averaged = np.divide(
            total, weight, np.full_like(total, np.nan), where=weight >= _MIN_FINITE_WEIGHT
        )
    return volume.restore_intensity_offset(averaged)


def gaussian_filter_mm(volume: Volume, sigma: ArrayLike) -> Volume:
    """Smooth `volume` with a scalar or per-axis `sigma` in mm, ignoring missing voxels."""
    sigmas = zip(volume.grid.shape, sigma / volume.grid.spacing, strict=True)
    matrices = [build_gaussian_matrix(n, s) if s > _MIN_SIGMA_VOXELS else None for n, s in sigmas]
    return volume.with_data(_filter_finite_voxels(volume, matrices))


def downsample_volume(volume: Volume, spacing: ArrayLike) -> Volume:
    """Return a pyramid level: `volume` smoothed and sampled at `spacing` mm along its own axes.

    An axis whose spacing is already close to `spacing`, or coarser, is unchanged.
    """
    ratios = spacing / volume.grid.spacing
    ratios[ratios < _MIN_DOWNSAMPLING_RATIO] = 1
    grid: Grid = volume.grid.with_spacing(ratios * volume.grid.spacing)
    matrices: list[Array | None] = []
    for old_size, new_size, ratio in zip(volume.grid.shape, grid.shape, ratios, strict=True):
        positions = (old_size - 1) / 2 + ratio * (np.arange(new_size) - (new_size - 1) / 2)
        sigma = max(np.sqrt(ratio**2 - 1) / 2, _MIN_DOWNSAMPLING_SIGMA_VOXELS)
        matrices.append(build_gaussian_matrix(old_size, sigma, positions) if ratio > 1 else None)
    return Volume(_filter_finite_voxels(volume, matrices), grid)
