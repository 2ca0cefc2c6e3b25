"""A three-axis convolution that filters each plane while it is in the CPU cache."""

import numpy as np

from bregma.compute import Array, inlined, kernel, parallel_for

_BLOCK_SIZE = 2048  # Voxels that accumulate at once, to stay in the first-level cache.
_TAPS_PER_PASS = 5


def convolve_channels(channels: Array, taps: Array, out: Array | None = None) -> Array:
    """Convolve the last three axes of `channels` with an odd number of symmetric `taps`.

    The taps within the array are normalised to sum to 1. `out` is a contiguous float32 array that
    shares no memory with `channels`.
    """
    channels, taps = (np.ascontiguousarray(array, np.float32) for array in (channels, taps))
    out = np.empty_like(channels) if out is None else out
    shape, radius = channels.shape[-3:], len(taps) // 2
    x_scales, y_scales, z_scales = (
        1 / np.convolve(np.ones(size, np.float32), taps)[radius : radius + size] for size in shape
    )
    parallel_for(
        _convolve_planes,
        channels.size // (shape[1] * shape[2]),
        channels.reshape(-1),
        taps,
        x_scales,
        np.outer(y_scales, z_scales),
        out.reshape(-1, *shape[1:]),
    )
    return out


@kernel
def _combine_taps(out: Array, source: Array, stride: int, weights: Array) -> None:
    """Set each `out[n]` to the sum of `weights[tap] * source[n + tap * stride]`."""
    last = len(weights) - 1
    for start in range(0, len(out), _BLOCK_SIZE):
        first, stop = np.uintp(start), np.uintp(min(start + _BLOCK_SIZE, len(out)))
        for tap in range(0, last + 1, _TAPS_PER_PASS):
            a, wa = _get_tap(weights, tap, stride)
            b, wb = _get_tap(weights, tap + 1, stride)
            c, wc = _get_tap(weights, tap + 2, stride)
            d, wd = _get_tap(weights, tap + 3, stride)
            e, we = _get_tap(weights, tap + 4, stride)
            for n in range(first, stop):
                total = wa * source[n + a] + wb * source[n + b] + wc * source[n + c]
                total += wd * source[n + d] + we * source[n + e]
                out[n] = out[n] + total if tap else total


@inlined
def _get_tap(weights: Array, tap: int, stride: int) -> tuple[np.uintp, np.float32]:
    """Return the offset and weight of `tap`, or the last offset and 0 if it is past the end."""
    index = min(tap, len(weights) - 1)
    return np.uintp(index * stride), weights[index] * np.float32(index == tap)


@kernel
def _convolve_planes(
    start: int, stop: int, data: Array, taps: Array, x_scales: Array, scales: Array, out: Array
) -> None:
    """Fill planes `start` to `stop` of `out` from the flat `data`.

    Zero padding lets each axis run as one long loop over the plane, which vectorises fully.
    """
    nx, (ny, nz), radius = len(x_scales), scales.shape, len(taps) // 2
    size, width = ny * nz, nz + radius
    along_x = np.zeros((ny + 2 * radius) * nz, np.float32)
    padded = np.zeros(ny * width + 2 * radius, np.float32)
    filtered = np.empty(ny * width, np.float32)
    for plane in range(start, stop):
        i = plane % nx
        before, after = min(radius, i), min(radius, nx - 1 - i)
        _combine_taps(
            along_x[radius * nz : radius * nz + size],
            data[(plane - before) * size :],
            size,
            taps[radius - before : radius + after + 1],
        )
        _combine_taps(filtered[:size], along_x, nz, taps)
        for j in range(ny):
            source, target = np.uintp(j * nz), np.uintp(j * width + radius)
            for k in range(np.uintp(nz)):
                padded[target + k] = filtered[source + k]
        _combine_taps(filtered, padded, int(np.intp(1)), taps)  # A literal would recompile.
        scale = x_scales[i]
        for j in range(ny):
            source = np.uintp(j * width)
            for k in range(np.uintp(nz)):
                out[plane, j, k] = filtered[source + k] * scales[j, k] * scale
