"""MINC: nibabel reads versions 1 and 2 (SimpleITK flips x and y), and h5py writes version 2."""

import os
import tempfile
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

import h5py
import nibabel
import numpy as np

from bregma.errors import InputError
from bregma.geometry import Grid, Volume
from bregma.io import voxels
from bregma.io.provenance import format_record, parse_description, parse_records
from bregma.provenance import NO_PROVENANCE, Provenance

_MAX_DECOMPRESSED_BYTES = 4 * voxels.MAX_VOXELS
_BLOCK_BYTES = 1 << 22


class _TruncatedFile(BytesIO):
    """The start of a file that reports an unlimited size, since HDF5 refuses a truncated one."""

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        return super().seek(1 << 60) if whence == os.SEEK_END else super().seek(offset, whence)

    def readinto(self, buffer: Any, /) -> int:
        if not (byte_count := super().readinto(buffer)):
            raise EOFError  # h5py ignores the count.
        return byte_count


def read_volume(path: Path) -> Volume:
    """Read one 3D image, with its voxels scaled to real values."""
    with voxels.open_decompressed(path) as stream:
        if h5py.is_hdf5(path) or stream.read(4) != b"\x89HDF":
            return _read_file(path)
        stream.seek(0)
        _check_declared_shape(stream.read(_BLOCK_BYTES))
        # HDF5 needs random access, which a gzip stream lacks.
        stream.seek(0)
        with tempfile.TemporaryDirectory(prefix="bregma-") as directory:
            with (copy := Path(directory, "image.mnc")).open("wb") as target:
                while block := stream.read(_BLOCK_BYTES):
                    if target.tell() > _MAX_DECOMPRESSED_BYTES:
                        raise InputError(
                            f"the file expands beyond {_MAX_DECOMPRESSED_BYTES:,} bytes"
                        )
                    target.write(block)
            return _read_file(copy)


def _check_declared_shape(prefix: bytes) -> None:
    """Refuse an oversized or 4D image, if its header lies within the file's `prefix`."""
    shape = None
    with suppress(OSError, EOFError, KeyError), h5py.File(_TruncatedFile(prefix)) as file:
        shape = file["minc-2.0/image/0/image"].shape
    if shape:
        voxels.validate_volume_shape(shape[-3:] + shape[:-3])


def _read_file(path: Path) -> Volume:
    image_class: Any = nibabel.Minc2Image if h5py.is_hdf5(path) else nibabel.Minc1Image
    image = image_class.from_file_map({"image": nibabel.FileHolder(str(path))})
    # Time comes first in MINC.
    shape = voxels.validate_volume_shape(image.shape[-3:] + image.shape[:-3])
    data = np.asarray(image.dataobj).reshape(shape)
    if data.dtype == np.float64 and image.get_data_dtype().itemsize < 8:
        float32_data = data.astype(np.float32)
        # Above 2**24, float32 would merge 32-bit labels.
        if np.array_equal(float32_data, data) or not np.array_equal(data, np.rint(data)):
            data = float32_data
    return Volume(data, Grid(shape, image.affine), provenance=_read_provenance(path))


def _read_provenance(path: Path) -> Provenance:
    if not h5py.is_hdf5(path):
        return NO_PROVENANCE
    with h5py.File(path) as file:
        stored = file["minc-2.0"].attrs.get("history", "")
    history = stored.decode("ascii", "replace") if isinstance(stored, bytes) else str(stored)
    # Later lines are other programs' command lines, whose file names mark nothing.
    return parse_records(history).merge(parse_description(history.partition("\n")[0]))


def write_volume(volume: Volume, path: Path, description: str) -> None:
    """Write unscaled MINC 2, naming each dimension after the nearest world axis."""
    grid, data = (
        volume.grid,
        volume.data.astype(voxels.select_portable_dtype(volume.data), copy=False),
    )
    order, flips = grid.find_ras_layout()
    names = [f"{'xyz'[order.index(axis)]}space" for axis in range(3)]
    steps = grid.spacing * [flips[order.index(axis)].step for axis in range(3)]
    cosines = grid.affine[:3, :3] / steps
    starts = np.linalg.solve(cosines, grid.affine[:3, 3])
    valid_range = np.array([np.nanmin(data), np.nanmax(data)], float)
    history = f"{description}\n{format_record(volume.provenance)}".rstrip() + "\n"
    # HDF5 crashes the process if a write to disk fails.
    with h5py.File(buffer := BytesIO(), "w") as file:
        root = file.create_group("minc-2.0")
        root.create_group("info")
        root.attrs["history"] = np.bytes_(history.encode("ascii", "replace"))
        for axis, name in enumerate(names):
            root.create_dataset(f"dimensions/{name}", (), "i4").attrs.update(
                length=np.int32(grid.shape[axis]),
                start=starts[axis],
                step=steps[axis],
                direction_cosines=cosines[:, axis],
                spacing=np.bytes_("regular__"),
                alignment=np.bytes_("centre"),
                units=np.bytes_("mm"),
            )
        root.create_dataset("image/0/image", data=data, compression=1).attrs.update(
            dimorder=np.bytes_(",".join(names)),
            valid_range=valid_range,
            complete=np.bytes_("true_"),
        )
        root["image/0/image-min"], root["image/0/image-max"] = valid_range
    path.write_bytes(buffer.getbuffer())
