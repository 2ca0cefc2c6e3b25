"""Inference layers of 3D convolutional networks, on float32 (x, y, z, channels) features.

They follow PyTorch's definitions and weight layouts. On a CPU they are several times as fast as
PyTorch's, whose import alone takes longer than a small network, and the thread count has no effect
on their results.
"""

from itertools import product

import numpy as np

from bregma.compute import Array, kernel, parallel_for
from bregma.simd import add_scaled_vector, create_zero_vector, load_vector, store_vector

# A tile of 4 voxels and 16 channels has enough independent sums to saturate AVX2 and NEON.
_TILE_VOXELS, TILE_CHANNELS = 4, 16
VARIANCE_EPSILON = 1e-5  # PyTorch's default.


def convolve(features: Array, weight: Array, stride: int = 1, mask: Array | None = None) -> Array:
    """Return `conv3d` without bias, with a padding of (width - 1) // 2 for a cubic kernel.

    Outside a `mask` of the output's voxels, values are finite but may not be computed.
    """
    shape = [-(-size // stride) for size in features.shape[:3]]
    out = np.empty((*shape, len(weight)), np.float32)
    padding = (weight.shape[2] - 1) // 2
    _fill_output(features, weight.transpose(2, 3, 4, 1, 0), stride, padding, out, mask=mask)
    return out


def convolve_transposed(features: Array, weight: Array) -> Array:
    """Return `conv_transpose3d` without bias, which doubles the shape; the width is 2 or 3."""
    input_count, output_count, width = weight.shape[:3]
    taps = weight.transpose(2, 3, 4, 0, 1)
    # By the parity of an output index, the taps that apply to input n and to input n + 1.
    tap_indices = ([0], [1]) if width == 2 else ([1], [2, 0])
    paired = np.zeros((width, width, width - 1, input_count, 2, output_count), np.float32)
    for parity, indices in enumerate(tap_indices):
        paired[:, :, : len(indices), :, parity] = taps[:, :, indices]
    paired = paired.reshape(*paired.shape[:4], -1)
    out = np.empty((*np.multiply(features.shape[:3], 2), output_count), np.float32)
    for x, y in product((0, 1), repeat=2):
        _fill_output(features, paired[tap_indices[x]][:, tap_indices[y]], 1, 0, out, (2, x, y))
    return out


def _fill_output(
    features: Array,
    taps: Array,
    stride: int,
    padding: int,
    out: Array,
    selection: tuple[int, int, int] = (1, 0, 0),
    mask: Array | None = None,
) -> None:
    """Correlate with (x, y, z, inputs, outputs) `taps`.

    `selection` is (step, x, y), and the result is written to `out[x::step, y::step]`.
    """
    *row_shape, length, input_count, output_count = taps.shape
    if features.shape[3] != input_count:
        raise ValueError(f"expected {input_count} channels, received {features.shape[3]}")
    if TILE_CHANNELS % output_count and output_count % TILE_CHANNELS:
        raise ValueError(
            f"expected a divisor or a multiple of {TILE_CHANNELS} output channels, "
            f"received {output_count}"
        )
    # With few channels, consecutive output voxels fill a tile's channels.
    group = max(TILE_CHANNELS // output_count, 1)
    grouped = np.zeros(
        (*row_shape, length + (group - 1) * stride, input_count, group, output_count), np.float32
    )
    for index in range(group):
        grouped[:, :, index * stride : index * stride + length, :, index] = taps
    channel_count, voxel_step = group * output_count, group * stride * input_count
    blocks = grouped.reshape(-1, channel_count // TILE_CHANNELS, TILE_CHANNELS).swapaxes(0, 1)
    tile_count = -(-out[0, 0].size // (channel_count * _TILE_VOXELS))
    run_length = grouped.shape[2] * input_count
    row_length = tile_count * _TILE_VOXELS * voxel_step + run_length
    offsets = np.add.outer(np.arange(np.prod(row_shape)) * row_length, np.arange(run_length))
    tile_ranges = np.tile((0, tile_count), (*out.shape[:2], 1))
    if mask is not None:
        tile_length = group * _TILE_VOXELS
        stops = (mask.shape[2] - mask[..., ::-1].argmax(axis=2)) * mask.any(axis=2)
        tile_ranges = np.stack([mask.argmax(axis=2) // tile_length, -(-stops // tile_length)], 2)
    parallel_for(
        _convolve_planes,
        len(out) // selection[0],
        _merge_last_axes(features),
        np.ascontiguousarray(blocks),
        offsets.ravel().astype(np.uint32),
        (*row_shape, row_length),
        (stride, padding, padding * input_count, voxel_step, tile_count),
        selection,
        tile_ranges,
        _merge_last_axes(out),
    )


def _merge_last_axes(features: Array) -> Array:
    return np.ascontiguousarray(features, np.float32).reshape(*features.shape[:2], -1)


@kernel
def _convolve_planes(
    start: int,
    stop: int,
    features: Array,
    blocks: Array,
    offsets: Array,
    window_shape: tuple[int, int, int],
    geometry: tuple[int, int, int, int, int],
    selection: tuple[int, int, int],
    tile_ranges: Array,
    out: Array,
) -> None:
    """Compute each output row from a zero-padded copy of the input rows that it depends on."""
    stride, padding, row_padding, voxel_step, tile_count = geometry
    width, height, row_length = window_shape
    step, first_x, first_y = selection
    channel_count, tap_count = len(blocks) * TILE_CHANNELS, len(offsets)
    window = np.zeros(width * height * row_length, np.float32)
    sums = np.zeros(tile_count * _TILE_VOXELS * channel_count, np.float32)
    for x in range(start, stop):
        for y in range(out.shape[1] // step):
            for row in range(width * height):
                i, j = x * stride + row // height - padding, y * stride + row % height - padding
                first = row * row_length + row_padding
                if 0 <= i < features.shape[0] and 0 <= j < features.shape[1]:
                    for n in range(features.shape[2]):
                        window[np.uintp(first + n)] = features[i, j, n]
                else:
                    for n in range(features.shape[2]):
                        window[np.uintp(first + n)] = 0
            for block in range(len(blocks)):
                for tile in range(tile_ranges[x, y, 0], tile_ranges[x, y, 1]):
                    voxel = tile * _TILE_VOXELS
                    a = b = c = d = create_zero_vector(TILE_CHANNELS)
                    for tap in range(tap_count):
                        weights = load_vector(
                            blocks, (block * tap_count + tap) * TILE_CHANNELS, TILE_CHANNELS
                        )
                        n = voxel * voxel_step + offsets[tap]
                        a = add_scaled_vector(a, window[np.uintp(n)], weights)
                        b = add_scaled_vector(b, window[np.uintp(n + voxel_step)], weights)
                        c = add_scaled_vector(c, window[np.uintp(n + 2 * voxel_step)], weights)
                        d = add_scaled_vector(d, window[np.uintp(n + 3 * voxel_step)], weights)
                    first = voxel * channel_count + block * TILE_CHANNELS
                    store_vector(sums, first, a)
                    store_vector(sums, first + channel_count, b)
                    store_vector(sums, first + 2 * channel_count, c)
                    store_vector(sums, first + 3 * channel_count, d)
            for n in range(out.shape[2]):
                out[x * step + first_x, y * step + first_y, n] = sums[n]


def normalise_instance(
    features: Array, *, rectify: bool, residual: Array | None = None, reference: Array | None = None
) -> Array:
    """Apply `instance_norm` in place, add `residual`, and with `rectify` apply a ReLU.

    The channels' means and variances are those of `reference`, which defaults to `features`.
    """
    reference = features if reference is None else reference
    sums = np.zeros((2, len(reference), reference[0, 0].size), np.float32)
    parallel_for(_accumulate_moments, len(reference), _merge_last_axes(reference), *sums)
    channel_count = features.shape[3]
    totals = sums.reshape(2, -1, channel_count).sum(axis=1, dtype=np.float64)
    mean, mean_square = totals * channel_count / reference.size
    scale = (np.maximum(mean_square - mean**2, 0) + VARIANCE_EPSILON) ** -0.5
    rows = _merge_last_axes(features)
    parallel_for(
        _scale_rows,
        len(rows),
        rows,
        *(np.tile(term.astype(np.float32), features.shape[2]) for term in (scale, -mean * scale)),
        rows[:0] if residual is None else _merge_last_axes(residual),
        np.float32(0 if rectify else -np.inf),
    )
    return rows.reshape(features.shape)


@kernel
def _accumulate_moments(start: int, stop: int, rows: Array, sums: Array, squares: Array) -> None:
    """Sum `rows` and their squares along axis 1."""
    for x in range(start, stop):
        for y in range(rows.shape[1]):
            for n in range(rows.shape[2]):
                value = rows[x, y, n]
                sums[x, n] += value
                squares[x, n] += value * value


@kernel
def _scale_rows(
    start: int, stop: int, rows: Array, scale: Array, shift: Array, residual: Array, floor: float
) -> None:
    for x in range(start, stop):
        for y in range(rows.shape[1]):
            for n in range(rows.shape[2]):
                value = rows[x, y, n] * scale[n] + shift[n]
                if len(residual):
                    value += residual[x, y, n]
                rows[x, y, n] = value if value > floor else floor


def pool_maxima(features: Array) -> Array:
    """Return `max_pool3d` with a width of 3, a stride of 2 and a padding of 1."""
    out = np.empty((*(-(-size // 2) for size in features.shape[:3]), features.shape[3]), np.float32)
    parallel_for(_pool_planes, len(out), _merge_last_axes(features), out)
    return out


@kernel
def _pool_planes(start: int, stop: int, rows: Array, out: Array) -> None:
    maxima, channel_count = np.zeros(rows.shape[2], np.float32), out.shape[3]
    for x in range(start, stop):
        for y in range(out.shape[1]):
            for n in range(len(maxima)):
                maxima[n] = -np.inf
            for i in range(max(2 * x - 1, 0), min(2 * x + 2, rows.shape[0])):
                for j in range(max(2 * y - 1, 0), min(2 * y + 2, rows.shape[1])):
                    for n in range(len(maxima)):
                        maxima[n] = rows[i, j, n] if rows[i, j, n] > maxima[n] else maxima[n]
            for z in range(out.shape[2]):
                centre = 2 * z * channel_count
                before = max(centre - channel_count, 0)
                after = min(centre + channel_count, len(maxima) - channel_count)
                for n in range(channel_count):
                    a, b = maxima[np.uintp(before + n)], maxima[np.uintp(centre + n)]
                    a, b = a if a > b else b, maxima[np.uintp(after + n)]
                    out[x, y, z, n] = a if a > b else b
