"""Non-local means denoising (Buades et al., CVPR 2005), which preserves thin structures."""

from itertools import product
from typing import Any

import numpy as np

from bregma.compute import Array, inlined, kernel, parallel_for
from bregma.geometry import Volume
from bregma.geometry.filters import gaussian_filter_channels

# The patch width in voxels and the noise parameters are heuristic.
_PATCH_SIGMA = 0.9
_OFFSETS = [offset for offset in product((-1, 0, 1), repeat=3) if offset > (0, 0, 0)]
_NOISE_PERCENTILE = 10
_NOISE_MULTIPLIER = 1.5
_MIN_EXPONENT = -20


def denoise_image(image: Volume, mask: Array) -> Volume:
    """Average each voxel with its 26 neighbours, weighted by the similarity of their patches.

    The noise level is estimated for each offset from the most uniform patches in `mask`. The image
    is taken to be 0 beyond its grid.
    """
    padded = np.pad(image.data.astype(np.float32, copy=False), 1)
    is_sample = np.zeros(padded.shape, bool)
    is_sample[1:-1:3, 1:-1:3, 1:-1:3] = mask[::3, ::3, ::3]
    data, samples = padded.ravel(), np.flatnonzero(is_sample)
    total, weights, squares = data.copy(), np.ones_like(data), np.zeros_like(data)
    distances = np.empty_like(data)
    for shift in np.dot(_OFFSETS, padded.strides) // padded.itemsize:
        parallel_for(_square_differences, len(data) - shift, data, shift, squares)
        gaussian_filter_channels(
            squares.reshape(padded.shape), _PATCH_SIGMA, distances.reshape(padded.shape)
        )
        noise = _NOISE_MULTIPLIER * np.percentile(distances[samples], _NOISE_PERCENTILE) + 1e-12
        sources = (data, distances, shift, np.float32(1 / noise))
        parallel_for(_accumulate_neighbours, len(data) - 2 * shift, *sources, total, weights)
    total /= weights
    return image.with_data(total.reshape(padded.shape)[1:-1, 1:-1, 1:-1])


@kernel
def _square_differences(start: int, stop: int, data: Array, shift: int, squares: Array) -> None:
    for n in range(np.uintp(start), np.uintp(stop)):
        squares[n] = (data[n] - data[n + np.uintp(shift)]) ** 2


@inlined
def _compute_weight(relative_distance: float) -> Any:
    """Return exp(1 - `relative_distance`) up to 1, by a polynomial, since that vectorises."""
    one = np.float32(1)
    x = min(max(one - relative_distance, np.float32(_MIN_EXPONENT)), one - one) * np.float32(1 / 64)
    weight: Any = one + x * (one + x * (np.float32(1 / 2) + x * np.float32(1 / 6)))
    for _ in range(6):
        weight *= weight
    return weight


@kernel
def _accumulate_neighbours(
    start: int,
    stop: int,
    data: Array,
    distances: Array,
    shift: int,
    inverse_noise: float,
    total: Array,
    weights: Array,
) -> None:
    """Add the neighbours at `shift` on both sides, from voxel `start + shift` on."""
    for before in range(np.uintp(start), np.uintp(stop)):
        n, after = before + np.uintp(shift), before + np.uintp(2 * shift)
        first = _compute_weight(distances[before] * inverse_noise)
        second = _compute_weight(distances[n] * inverse_noise)
        total[n] += first * data[before] + second * data[after]
        weights[n] += first + second
