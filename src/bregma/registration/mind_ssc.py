"""MIND-SSC: the modality-independent neighbourhood descriptor with self-similarity context.

Descriptors are zero-mean and compared by their dot product. A homogeneous or missing region then
has the zero vector, and contributes no gradient.

References:
    Heinrich et al., Towards realtime multimodal fusion for image-guided interventions using self-
    similarities, MICCAI, 2013.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from bregma.compute import Array, inlined, kernel, parallel_for, parallel_map
from bregma.geometry import Grid, Volume
from bregma.geometry.filters import (
    build_gaussian_matrix,
    filter_axes,
    gaussian_filter_channels,
    gaussian_filter_voxels,
)
from bregma.geometry.interpolate import (
    find_bracketing_indices,
    interpolate_cell,
    sample_trilinear_channel,
    transform_point,
)
from bregma.geometry.morphology import fill_from_nearest

CHANNEL_COUNT = 16  # 12 of MIND-SSC, 1 of echogenicity, and padding to the SIMD width.
_NEIGHBOURS = np.vstack([np.eye(3, dtype=int), -np.eye(3, dtype=int)])
_NEIGHBOUR_PAIRS = [(a, b) for a, b in combinations(_NEIGHBOURS, 2) if a @ b == 0]
# These constants are heuristic. Sigmas are in voxels.
_PATCH_SIGMA = 1.0
_BOUNDARY_SIGMA = 0.9
_TREND_SIGMA = 6.0
_CONTRAST_SIGMA = 2.5
_ECHO_WEIGHT = 0.4
_MIN_INTERIOR_WEIGHT = 0.93  # of the smoothed mask of finite voxels
_DOWNSAMPLING_SIGMA, _MIN_DOWNSAMPLED_WEIGHT = 0.9, 0.3
_VARIANCE_SIGMA_RATIO, _CONTRAST_NOISE_FACTOR = 1.5, 0.5
_MEDIAN_STRIDE, _TREND_STRIDE = 7, 4


@dataclass(frozen=True)
class MindDescriptors:
    """(x, y, z, CHANNEL_COUNT) vectors on an isotropic grid, of unit mean square where `inside`."""

    values: Array
    inside: Volume

    @property
    def grid(self) -> Grid:
        """The grid of the descriptor vectors."""
        return self.inside.grid

    def apply_mask(self, mask: Array) -> "MindDescriptors":
        """Return descriptors that are zero outside `mask`, an array on the same grid."""
        return MindDescriptors(
            self.values * mask[..., None], self.inside.with_data(self.inside.data & mask)
        )

    @cached_property
    def downsampled(self) -> "MindDescriptors":
        """The descriptors at twice the spacing. Unlike a coarser image, they keep thin sheets."""
        grid = self.grid.crop_to_box((slice(None, None, 2),) * 3)
        matrices = [
            build_gaussian_matrix(n, _DOWNSAMPLING_SIGMA, np.arange(0, n, 2))
            for n in self.grid.shape
        ]
        inside = filter_axes(self.inside.data, matrices) > _MIN_DOWNSAMPLED_WEIGHT
        values = filter_axes(self.values, matrices)
        energy = np.einsum("xyzc,xyzc->x", values, values).sum(dtype=np.float64)
        values *= _compute_normalising_scale(energy, inside)
        return MindDescriptors(values, Volume(inside, grid))

    def sample_vectors(self, points: Array) -> Array:
        """Return the (n, CHANNEL_COUNT) vectors interpolated at (n, 3) world `points`."""
        out = np.zeros((len(points), CHANNEL_COUNT), np.float32)
        parallel_for(
            _interpolate_descriptors,
            len(points),
            self.values,
            self.grid.inverse_affine,
            points,
            out,
        )
        return out

    def compute_similarity(self, reference_vectors: Array, points: Array) -> tuple[Array, Array]:
        """Return dot products with n `reference_vectors` at (..., n, 3) `points`, and gradients.

        The gradients are with respect to the points, per mm.
        """
        flat_points = points.reshape(-1, 3)
        scores, gradients = np.empty(len(flat_points), np.float32), np.empty_like(flat_points)
        to_index = self.grid.inverse_affine
        parallel_for(
            _compute_dot_products,
            len(flat_points),
            self.values,
            to_index,
            flat_points,
            reference_vectors,
            scores,
            gradients,
        )
        return scores.reshape(points.shape[:-1]), gradients.reshape(points.shape)


def compute_mind_descriptors(
    image: Volume, *, noise_factor: float, compute_echo_map: Callable[[Array], Array] | None = None
) -> MindDescriptors:
    """Compute the MIND-SSC descriptors of `image`, on an isotropic grid with NaN as missing.

    Structure with a variance below `noise_factor` times the image's median is attenuated.
    `compute_echo_map` adds a channel: it maps the image to one that should correlate locally with
    the other scan's.
    """
    inside = gaussian_filter_voxels(np.isfinite(image.data), _BOUNDARY_SIGMA) > _MIN_INTERIOR_WEIGHT
    values = np.zeros((*inside.shape, CHANNEL_COUNT), np.float32)
    if not inside.any():
        return MindDescriptors(values, image.with_data(inside))
    # Nearest-neighbour extrapolation keeps the boundary of the data from becoming a feature.
    filled = fill_from_nearest(image.data, inside & np.isfinite(image.data))
    channels = np.empty((len(_NEIGHBOUR_PAIRS) + 1, *inside.shape), np.float32)
    _compute_self_similarity(filled, inside, noise_factor, out=channels[:-1])
    channels[-1] = (
        0
        if compute_echo_map is None
        else _normalise_local_contrast(compute_echo_map(filled), inside) * inside
    )
    # An ultrasound beam or thick slices bias all nearby descriptors in one direction.
    energies = _subtract_trend(channels, inside)
    scales = np.ones(len(channels))
    scales[-1] = _ECHO_WEIGHT * np.sqrt(energies[:-1].sum() / (energies[-1] + 1e-20))
    scales *= _compute_normalising_scale(float(energies @ scales**2), inside)
    parallel_for(
        _interleave_channels,
        inside.size,
        channels.reshape(len(channels), -1),
        scales.astype(np.float32),
        inside.reshape(-1),
        values.reshape(-1, CHANNEL_COUNT),
    )
    return MindDescriptors(values, image.with_data(inside))


def _estimate_median_variance(values: Array, inside: Array) -> float:
    return float(np.median(values[inside][::_MEDIAN_STRIDE]) + 1e-3 * values.mean() + 1e-20)


def _compute_self_similarity(data: Array, inside: Array, noise_factor: float, out: Array) -> None:
    """Fill `out` with the zero-mean patch similarities of the 12 pairs of adjacent neighbours.

    They are 0 where `inside` is False.
    """
    padded = np.pad(data, 1, "edge")

    def shift_image(offset: Array) -> Array:
        return padded[
            tuple(slice(1 + o, 1 + o + n) for o, n in zip(offset, data.shape, strict=True))
        ]

    def fill_patch_distances(channel: int) -> None:
        differences = np.subtract(*map(shift_image, _NEIGHBOUR_PAIRS[channel]), dtype=np.float32)
        gaussian_filter_channels(
            np.square(differences, out=differences), _PATCH_SIGMA, out[channel]
        )

    parallel_map(fill_patch_distances, range(len(out)))
    planes = out.reshape(len(out), len(data), -1)
    minima, variance = np.empty((2, *planes.shape[1:]), np.float32)
    parallel_for(_summarise_distances, len(data), planes, minima, variance)
    mask = inside.reshape(variance.shape)
    variance += np.float32(noise_factor * _estimate_median_variance(variance, mask))
    parallel_for(_convert_distances, len(data), planes, minima, variance, mask)


def _normalise_local_contrast(data: Array, inside: Array) -> Array:
    detail = data - gaussian_filter_channels(data, _CONTRAST_SIGMA)
    variance = gaussian_filter_channels(detail**2, _VARIANCE_SIGMA_RATIO * _CONTRAST_SIGMA)
    return np.asarray(
        detail
        / np.sqrt(variance + _CONTRAST_NOISE_FACTOR * _estimate_median_variance(variance, inside))
    )


def _subtract_trend(channels: Array, inside: Array) -> Array:
    """Subtract the low-frequency mean within `inside`, and return each channel's sum of squares."""
    stride = _TREND_STRIDE
    downsampling = [
        build_gaussian_matrix(n, _TREND_SIGMA, np.arange(0, n + stride - 1, stride))
        for n in inside.shape
    ]
    upsampling = [
        np.maximum(1 - np.abs(np.arange(n)[:, None] / stride - np.arange(len(matrix))), 0)
        for n, matrix in zip(inside.shape, downsampling, strict=True)
    ]
    coarse = filter_axes(channels, [None, *downsampling]) / (
        filter_axes(inside, downsampling) + 1e-3
    )
    trend = filter_axes(coarse, [None, None, *upsampling[1:]])
    energies = np.empty(channels.shape[:2])
    parallel_for(
        _subtract_interpolated_planes,
        len(inside),
        channels.reshape(*channels.shape[:2], -1),
        trend.reshape(*trend.shape[:2], -1),
        inside.reshape(len(inside), -1),
        energies,
    )
    return np.asarray(energies.sum(axis=1))


def _compute_normalising_scale(energy: float, inside: Array) -> np.float32:
    """Return the factor that takes a sum of squares `energy` to a mean square of 1 in `inside`."""
    return np.float32(np.sqrt(np.count_nonzero(inside) / max(energy, 1e-20)))


@kernel
def _summarise_distances(
    start: int, stop: int, distances: Array, minima: Array, variance: Array
) -> None:
    """Write each voxel's least distance, and the mean excess over it, for (c, x, n) `distances`."""
    for i in range(start, stop):
        minimum, excess = minima[i], variance[i]
        minimum[:], excess[:] = np.inf, 0
        for c in range(len(distances)):
            plane = distances[c, i]
            for n in range(len(plane)):
                minimum[n] = plane[n] if plane[n] < minimum[n] else minimum[n]
        for c in range(len(distances)):
            plane, weight = distances[c, i], np.float32(1 / len(distances))
            for n in range(len(plane)):
                excess[n] += weight * (plane[n] - minimum[n])


@inlined
def _approximate_exp(value: float) -> np.float32:
    """Return exp(`value`) within 2e-6 for `value` from -12 to 0. Unlike `np.exp`, it vectorises."""
    x, power = np.float32(value) * np.float32(1 / 16), np.float32(1)
    for order in (7, 6, 5, 4, 3, 2, 1):
        power = np.float32(1) + power * x * np.float32(1 / order)
    for _ in range(4):
        power *= power
    return power


@kernel
def _convert_distances(
    start: int, stop: int, distances: Array, minima: Array, variance: Array, inside: Array
) -> None:
    """Replace (c, x, n) `distances` by zero-mean similarities, which are 0 outside `inside`."""
    mean, weight = np.empty(inside.shape[1], np.float32), np.float32(1 / len(distances))
    for i in range(start, stop):
        minimum, scale, mask = minima[i], variance[i], inside[i]
        mean[:] = 0
        for c in range(len(distances)):
            plane = distances[c, i]
            for n in range(len(plane)):
                plane[n] = _approximate_exp((minimum[n] - plane[n]) / scale[n])
                mean[n] += weight * plane[n]
        for c in range(len(distances)):
            plane = distances[c, i]
            for n in range(len(plane)):
                plane[n] = (plane[n] - mean[n]) * np.float32(mask[n])


@kernel
def _subtract_interpolated_planes(
    start: int, stop: int, channels: Array, trend: Array, inside: Array, energies: Array
) -> None:
    """Subtract `trend`, upsampled along x, within `inside`. Write each plane's sum of squares."""
    for i in range(start, stop):
        lower, upper, weight = find_bracketing_indices(i / _TREND_STRIDE, trend.shape[1])
        for c in range(len(channels)):
            plane, low, high, mask = channels[c, i], trend[c, lower], trend[c, upper], inside[i]
            energy = np.float32(0)
            for n in range(len(plane)):
                value = (plane[n] - low[n] - weight * (high[n] - low[n])) * np.float32(mask[n])
                plane[n] = value
                energy += value * value
            energies[c, i] = energy


@kernel
def _interleave_channels(
    start: int, stop: int, channels: Array, scales: Array, inside: Array, out: Array
) -> None:
    for n in range(np.uintp(start), np.uintp(stop)):
        if inside[n]:
            for c in range(len(channels)):
                out[n, c] = scales[c] * channels[c, n]


@kernel
def _interpolate_descriptors(
    start: int, stop: int, values: Array, to_index: Array, points: Array, out: Array
) -> None:
    for n in range(start, stop):
        x, y, z = transform_point(to_index, points[n, 0], points[n, 1], points[n, 2])
        for c in range(CHANNEL_COUNT):
            out[n, c] = sample_trilinear_channel(values, x, y, z, c)[0]


@kernel
def _compute_dot_products(
    start: int,
    stop: int,
    values: Array,
    to_index: Array,
    points: Array,
    reference_vectors: Array,
    scores: Array,
    gradients: Array,
) -> None:
    """Fill `scores` and `gradients`, taking dot products at the corners before interpolating."""
    for n in range(np.uintp(start), np.uintp(stop)):
        x, y, z = transform_point(to_index, points[n, 0], points[n, 1], points[n, 2])
        i, ii, u = find_bracketing_indices(x, values.shape[0])
        j, jj, v = find_bracketing_indices(y, values.shape[1])
        k, kk, w = find_bracketing_indices(z, values.shape[2])
        c000 = c001 = c010 = c011 = c100 = c101 = c110 = c111 = np.float32(0)
        row = n % np.uintp(len(reference_vectors))
        for c in range(CHANNEL_COUNT):
            component = reference_vectors[row, c]
            c000, c001 = (
                c000 + component * values[i, j, k, c],
                c001 + component * values[i, j, kk, c],
            )
            c010, c011 = (
                c010 + component * values[i, jj, k, c],
                c011 + component * values[i, jj, kk, c],
            )
            c100, c101 = (
                c100 + component * values[ii, j, k, c],
                c101 + component * values[ii, j, kk, c],
            )
            c110, c111 = (
                c110 + component * values[ii, jj, k, c],
                c111 + component * values[ii, jj, kk, c],
            )
        corners: Any = (c000, c001, c010, c011, c100, c101, c110, c111)
        scores[n], dx, dy, dz = interpolate_cell(corners, u, v, w)
        for axis in range(3):
            gradients[n, axis] = (
                dx * to_index[0, axis] + dy * to_index[1, axis] + dz * to_index[2, axis]
            )
