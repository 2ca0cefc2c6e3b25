"""FreeSurfer's MGH and MGZ."""

import struct
from collections.abc import Iterator
from io import BufferedIOBase
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.freesurfer import mghformat

from bregma.compute import Array
from bregma.errors import InputError
from bregma.geometry import Grid, Volume
from bregma.io import voxels
from bregma.io.provenance import format_record, parse_records
from bregma.progress import log

_WARP_INTENTS = (3, 4)
_NIFTI_MILLISECONDS = 16
_COMMAND_LINE_TAG = 3  # FreeSurfer copies these tags into the volumes that it derives.


def read_volume(path: Path) -> Volume:
    """Read one 3D image, in scanner RAS."""
    with voxels.open_decompressed(path) as stream:
        header = _read_header(stream)
        grid = Grid(voxels.validate_volume_shape(header.get_data_shape()), header.get_affine())
        data, footer = voxels.read_voxels_and_footer(stream, grid.shape, header.get_data_dtype())
        return Volume(data, grid, provenance=parse_records(footer))


def read_volumes(path: Path) -> Iterator[Volume]:
    """Yield each volume of a 4D series."""
    with voxels.open_decompressed(path) as stream:
        header = _read_header(stream)
        *shape, volume_count = map(int, header.get_data_shape())
        grid = Grid(voxels.validate_volume_shape(shape), header.get_affine())
        provenance = parse_records(_read_footer(stream, header))
        stream.seek(mghformat.DATA_OFFSET)
        for data in voxels.read_volumes(stream, grid.shape, header.get_data_dtype(), volume_count):
            yield Volume(data, grid, provenance=provenance)


def read_time_axis(path: Path) -> voxels.TimeAxis | None:
    """Return the fourth axis, or None unless the image is a 4D series."""
    with voxels.open_decompressed(path) as stream:
        header = _read_header(stream)
        if (volume_count := int(header["dims"][3])) < 2:
            return None
        voxels.validate_volume_shape(header.get_data_shape()[:3])
        (repetition_time,) = struct.unpack_from(">f", _read_footer(stream, header) + bytes(4))
    return voxels.TimeAxis(volume_count, repetition_time, 0.0, _NIFTI_MILLISECONDS)


def _read_header(stream: BufferedIOBase) -> Any:
    block = stream.read(mghformat.DATA_OFFSET)
    if len(block) < mghformat.DATA_OFFSET:
        raise InputError("this is not an MGH file, or its header is truncated")
    # nibabel would substitute a default for a missing orientation.
    fields = np.frombuffer(block, mghformat.header_dtype, 1).copy()[0]
    intent, version = divmod(int(fields["version"]), 256)
    if version != 1 or not -1 <= intent <= 0xFFFF:
        raise InputError("this is not an MGH file")
    if intent in _WARP_INTENTS:
        raise InputError("the file is a FreeSurfer warp. Convert it to ITK with mri_warp_convert")
    if fields["goodRASFlag"] <= 0:
        raise InputError(f"the header has no orientation, {voxels.NO_ORIENTATION_MESSAGE}")
    fields["version"] = version
    return mghformat.MGHHeader(fields.tobytes())


def _read_footer(stream: BufferedIOBase, header: Any) -> bytes:
    byte_count = prod(map(int, header["dims"])) * header.get_data_dtype().itemsize
    stream.seek(mghformat.DATA_OFFSET + byte_count)
    return stream.read(voxels.MAX_FOOTER_BYTES)


def write_volume(volume: Volume, path: Path, description: str) -> None:
    """Write `volume` as uint8, int16, int32 or float32, the data types that MGH supports."""
    if volume.intensity_offset and volume.data.dtype.kind == "f":
        raise InputError("MGH's float32 would lose contrast at this intensity offset. Use NIfTI")
    placeholder = np.broadcast_to(np.zeros((), _choose_dtype(volume.data)), volume.grid.shape)
    header = mghformat.MGHImage(placeholder, volume.grid.affine).header
    header_bytes = header.binaryblock[: mghformat.header_dtype.itemsize].ljust(
        mghformat.DATA_OFFSET, b"\0"
    )
    is_compressed = path.suffix == ".mgz"
    footer = b""
    if record := format_record(volume.provenance).encode():
        tag = struct.pack(">iq", _COMMAND_LINE_TAG, len(record) + 1)
        footer = bytes(mghformat.footer_dtype.itemsize) + tag + record + b"\0"
    dtype = header.get_data_dtype()
    voxels.write_voxels(
        path, header_bytes, [volume.data], dtype, compress=is_compressed, footer=footer
    )


def _choose_dtype(data: Array) -> np.dtype:
    """Return a type of the format that holds every value exactly, or else float32."""
    integer_type = voxels.select_smallest_dtype(data)
    if data.dtype.kind != "f" and integer_type.kind != "f":
        return integer_type
    if np.array_equal(data, data.astype(np.float32, copy=False), equal_nan=True):
        return np.dtype(np.float32)
    if integer_type.kind != "f" and np.array_equal(data, np.rint(data)):
        return integer_type
    log.warning("Note: MGH has no 64-bit type, so the values were rounded to float32.")
    return np.dtype(np.float32)
