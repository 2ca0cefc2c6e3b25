"""Stored voxel arrays: the size limit, axis order, data types and gzip compression."""

import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from io import BufferedIOBase
from itertools import chain
from math import isfinite, prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
from isal import igzip, isal_zlib

from bregma.compute import Array, parallel_map
from bregma.errors import InputError

MAX_VOXELS = 500_000_000
MAX_FOOTER_BYTES = 1 << 16
LPS_FLIP = np.diag([-1.0, -1.0, 1.0, 1.0])  # Converts RAS to LPS, and is its own inverse.
NO_ORIENTATION_MESSAGE = "so left and right are unknown. Convert the scan again from its source"
TRUNCATED_MESSAGE = "the file is cut off: it ends before its last voxel"
NOT_TRACKED_FRAMES_MESSAGE = (
    "a probe calibration was given, but this is not a PLUS sequence of frames"
)
ZLIB_OR_GZIP = 32 + 15  # The `wbits` that accepts either header.

_GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"  # No name or timestamp, for reproducibility.
_GZIP_LEVEL = 1
_SLAB_BYTES = 1 << 21
_BATCH_SLAB_COUNT = 32  # Bounds the deflated slabs that wait in memory.
_MAX_FLOAT32_OFFSET = 2**16  # In stored units. Heuristic: well within float32's 24-bit mantissa.
_MAX_DEFLATE_RATIO = 1032  # The theoretical maximum of the deflate algorithm.


class TimeAxis(NamedTuple):
    """The fourth axis of a series. `step` and `offset` are in the NIfTI unit `unit_code`."""

    volume_count: int
    step: float
    offset: float
    unit_code: int


def check_size(shape: Sequence[int]) -> None:
    """Raise InputError if `shape` exceeds `MAX_VOXELS`, before any allocation."""
    if prod(map(int, shape)) > MAX_VOXELS:
        raise InputError(f"declares {format_shape(shape)} voxels; the limit is {MAX_VOXELS:,}")


def validate_volume_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the three spatial sizes, or raise InputError unless `shape` is one 3D image."""
    if min(shape, default=0) < 1:
        raise InputError(f"the image is empty (its shape is {format_shape(shape)})")
    if prod(map(int, shape[3:])) > 1:
        raise InputError(f"expected one 3D image, received a 4D series ({format_shape(shape)})")
    if len(shape) < 3 or min(shape[:3]) == 1:
        raise InputError(f"expected a 3D image, received a 2D one ({format_shape(shape)})")
    check_size(shape)
    return tuple(map(int, shape[:3]))


def check_real_dtype(dtype: np.dtype) -> None:
    """Raise InputError unless `dtype` holds one real number."""
    if dtype.kind not in "biuf":
        raise InputError("expected one real number per voxel, received colour or complex values")


def format_shape(shape: Sequence[int]) -> str:
    """Return `shape` as text, such as 256 x 256 x 170."""
    return " x ".join(map(str, shape))


def open_decompressed(path: Path) -> BufferedIOBase:
    """Open a binary stream that decompresses the file if it has a gzip signature."""
    with path.open("rb") as stream:
        is_compressed = stream.read(2) == _GZIP_HEADER[:2]
    return igzip.IGzipFile(path, "rb") if is_compressed else path.open("rb")


def read_voxels(stream: BufferedIOBase, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Read an array stored with its first axis fastest, as a native C-ordered one."""
    return read_voxels_and_footer(stream, shape, dtype)[0]


def read_voxels_and_footer(
    stream: BufferedIOBase,
    shape: tuple[int, ...],
    dtype: np.dtype,
    footer_size: int = MAX_FOOTER_BYTES,
) -> tuple[Array, bytes]:
    """Read as `read_voxels` does, and also return up to `footer_size` following bytes."""
    check_real_dtype(dtype)
    byte_count = prod(shape) * dtype.itemsize
    if byte_count <= _MAX_DEFLATE_RATIO * os.fstat(stream.fileno()).st_size:
        stored = np.empty(byte_count, np.uint8)
        with suppress(EOFError):
            if stream.readinto(stored.data) == byte_count:
                footer = stream.read(footer_size)  # gzip checks its checksum on reaching the end
                values = stored.view(dtype).reshape(shape[::-1])
                return reverse_axes(values, dtype.newbyteorder("=")), footer
    raise InputError(TRUNCATED_MESSAGE)


def read_volumes(
    stream: BufferedIOBase, shape: tuple[int, ...], dtype: np.dtype, volume_count: int
) -> Iterator[Array]:
    """Yield consecutive volumes, each as `read_voxels` returns it."""
    for _ in range(volume_count - 1):
        yield read_voxels_and_footer(stream, shape, dtype, footer_size=0)[0]
    yield read_voxels(stream, shape, dtype)


def reverse_axes(data: Array, dtype: np.dtype | None = None) -> Array:
    """Return a C-ordered copy of `data.T`, transposed plane by plane for cache locality."""
    result = np.empty(data.shape[::-1], dtype or data.dtype)
    for component in np.ndindex(data.shape[:-3]):
        source, target = data[component], result[(..., *component[::-1])]
        for row in range(source.shape[1]):
            target[:, row] = source[:, row].copy().T
    return result


def write_voxels(
    path: Path,
    header: bytes,
    blocks: Iterable[Array],
    dtype: np.dtype,
    *,
    compress: bool,
    footer: bytes = b"",
) -> None:
    """Write a header, and then (x, y, z) blocks with x fastest, and then `footer`.

    Slabs are deflated on all cores and joined into one gzip stream, as pigz does.
    """

    def split_block(block: Array) -> list[Array]:
        plane_count = max(_SLAB_BYTES // (block[..., 0].size * dtype.itemsize), 1)
        return [block[..., z : z + plane_count] for z in range(0, block.shape[2], plane_count)]

    def deflate_part(part: bytes | Array) -> tuple[bytes, int, int]:
        raw = part if isinstance(part, bytes) else reverse_axes(part, dtype).data.cast("B")
        compressor = isal_zlib.compressobj(_GZIP_LEVEL, wbits=-15)
        compressed = compressor.compress(raw) + compressor.flush(isal_zlib.Z_FULL_FLUSH)
        return compressed, isal_zlib.crc32(raw), len(raw)

    with path.open("wb") as stream:
        if not compress:
            stream.write(header)
            for slabs in map(split_block, blocks):
                stream.writelines(reverse_axes(slab, dtype).data for slab in slabs)
            stream.write(footer)
            return
        stream.write(_GZIP_HEADER)
        checksum = total_bytes = 0
        batches = (
            slabs[first : first + _BATCH_SLAB_COUNT]
            for slabs in map(split_block, blocks)
            for first in range(0, len(slabs), _BATCH_SLAB_COUNT)
        )
        groups: Iterable[Sequence[bytes | Array]] = chain(
            [[header]], batches, [[footer]] if footer else []
        )
        for parts in groups:
            for compressed, crc, size in parallel_map(deflate_part, parts):
                stream.write(compressed)
                checksum, total_bytes = (
                    isal_zlib.crc32_combine(checksum, crc, size),
                    total_bytes + size,
                )
        stream.write(
            b"\x03\0" + struct.pack("<II", checksum, total_bytes % 2**32)
        )  # an empty last block


def apply_rescale(stored: Array, slope: float, intercept: float) -> Array:
    """Return `stored * slope + intercept`, as float32 unless that would merge stored values.

    As in NIfTI, a slope of 0 or NaN means no scaling.
    """
    intercept = intercept if isfinite(intercept) else 0
    if slope == 0 or not isfinite(slope) or (slope, intercept) == (1, 0):
        return stored
    needs_float64 = stored.dtype.itemsize == 8 or abs(intercept) > _MAX_FLOAT32_OFFSET * abs(slope)
    values: Array = stored.astype(np.float64 if needs_float64 else np.float32)
    values *= slope
    values += intercept
    return values


def select_smallest_dtype(
    data: Array, choices: Sequence[type] = (np.uint8, np.int16, np.int32)
) -> np.dtype:
    """Return the first integer type in `choices` that holds the range of `data`, or float64."""
    low, high = data.min(), data.max()
    candidates = (
        dtype for dtype in choices if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max
    )
    return np.dtype(next(candidates, np.float64))


def select_portable_dtype(data: Array) -> np.dtype:
    """Return the type of `data`, or a substitute if most imaging programs cannot read it."""
    if data.dtype == bool:
        return np.dtype(np.uint8)
    if data.dtype.kind == "f":
        return np.promote_types(data.dtype, np.float32)
    return select_smallest_dtype(data) if data.dtype.itemsize == 8 else data.dtype
