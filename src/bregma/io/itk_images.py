"""NRRD and MetaImage, through SimpleITK."""

import errno
import re
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from isal import isal_zlib

from bregma.compute import Array
from bregma.errors import InputError, is_out_of_memory
from bregma.geometry import Grid, Volume
from bregma.io import voxels
from bregma.io.files import has_suffix
from bregma.io.provenance import METADATA_KEY, format_record, parse_description, parse_records
from bregma.io.segmentations import merge_layers, parse_segments
from bregma.provenance import Provenance

_MAX_HEADER_BYTES = 1 << 24
_MM_PER_UNIT = {"": 1.0, "mm": 1.0, "cm": 10.0, "m": 1000.0, "um": 0.001, "microns": 0.001}
# ITK reads a file without these fields as if it were LPS, and ignores units.
_NRRD_AXES = (
    r"(?im)^space: *((right|left)-(anterior|posterior)-superior|RAS|LAS|LPS)\b"
    r"[\s\S]*^space ?directions:"
)
_NRRD_UNITS = r'(?im)^space ?units: *"(.*?)"'
_META_AXES = r"(?m)^(TransformMatrix|Orientation|Rotation) *="
# ITK's readers crash on these. Only comments and a user's own keys may be long.
_NRRD_OVERRUN = r"(?m)^(?!#|content:|.*:=).{500}"
_META_OVERRUN = r"(?m)^[^=\n]{250}|^[ \t]*NDims(?![ \t]*=[ \t]*\d[ \t\r]*$)"
_COMPRESSED = r"(?im)^(encoding: *gz|CompressedData *= *[T1])"
_COMPRESSED_SIZE = r"(?m)^CompressedDataSize *= *(\d+)"
_SEQUENCE_FIELD = r"(?m)^[ \t]*Seq_Frame\d+_"
_NRRD_LPS = r"(?im)^space: *(left-posterior-superior|LPS)\b"
_DESCRIPTION = r"(?m)^description *:?=(.*)"
_DATA_FILE = r"(?im)^(?:data ?file:|ElementDataFile *=) *(.*\S)"


def read_volume(path: Path, probe_calibration: Array | None = None) -> Volume:
    """Read a 3D image, a layered segmentation as a label map, or reconstructed tracked frames."""
    header, header_bytes = _read_header(path, is_nrrd=_is_nrrd(path))
    if re.search(_SEQUENCE_FIELD, header):
        from bregma.io.plus_sequences import read_sequence

        return read_sequence(path, header, header_bytes, probe_calibration)
    if probe_calibration is not None:
        raise InputError(voxels.NOT_TRACKED_FRAMES_MESSAGE)
    reader = _open_reader(path, header)
    component_count, segments = reader.GetNumberOfComponents(), parse_segments(header)
    if component_count > 1 and not segments:
        voxels.validate_volume_shape((*reader.GetSize(), component_count))
    data, grid, notes = _read_components(path, reader, header, header_bytes)
    if component_count > 1:
        data, note = merge_layers(data, segments)
        notes += (note,)
    marks = parse_description(" ".join(re.findall(_DESCRIPTION, header)))
    return Volume(data.reshape(grid.shape), grid, notes, parse_records(header).merge(marks))


def has_vectors(path: Path) -> bool:
    """Return whether each voxel holds a vector of three floating-point numbers."""
    header, _ = _read_header(path, is_nrrd=_is_nrrd(path))
    if re.search(_SEQUENCE_FIELD, header) or re.search(r"(?m)^kinds:.*(list|color)", header):
        return False
    reader = _open_reader(path, header)
    is_float = reader.GetPixelID() in (sitk.sitkVectorFloat32, sitk.sitkVectorFloat64)
    return bool(is_float and reader.GetNumberOfComponents() == 3)


def read_vectors(path: Path) -> tuple[Array, Grid, Provenance]:
    """Return the (x, y, z, 3) float32 LPS vectors of a displacement field."""
    if not has_vectors(path):
        raise InputError("expected a displacement field, with three floating-point components")
    header, header_bytes = _read_header(path, is_nrrd=_is_nrrd(path))
    vectors, grid, unit_notes = _read_components(
        path, _open_reader(path, header), header, header_bytes
    )
    # Programs disagree about the vectors' axes in any other NRRD.
    match = re.search(r"(?im)^measurement ?frame:(.*)", header)
    frame = np.array(re.findall(r"[^\s(),]+", match[1]), float) if match else np.eye(3).ravel()
    is_lps = not _is_nrrd(path) or re.search(_NRRD_LPS, header)
    if unit_notes or not is_lps or not np.array_equal(frame, np.eye(3).ravel()):
        raise InputError("expected a field in LPS mm, with an identity measurement frame")
    return vectors.astype(np.float32, copy=False), grid, parse_records(header)


def _is_nrrd(path: Path) -> bool:
    return has_suffix(path, (".nrrd", ".nhdr"))


def _open_reader(path: Path, header: str) -> Any:
    is_nrrd = _is_nrrd(path)
    if re.search(_NRRD_OVERRUN if is_nrrd else _META_OVERRUN, header):
        raise InputError("the header is damaged: a line is too long, or a dimension too high")
    if is_nrrd and (sizes := re.search(r"(?im)^sizes:(.*)", header)):
        voxels.check_size([int(size) for size in sizes[1].split()])  # ITK allocates by them.
    reader = sitk.ImageFileReader()
    reader.SetImageIO("NrrdImageIO" if is_nrrd else "MetaImageIO")
    reader.SetFileName(format_itk_path(path))
    reader.ReadImageInformation()
    return reader


def _read_components(
    path: Path, reader: Any, header: str, header_bytes: int
) -> tuple[Array, Grid, tuple[str, ...]]:
    """Return the (x, y, z, component) values, their grid and the notes."""
    is_nrrd, shape = _is_nrrd(path), voxels.validate_volume_shape(reader.GetSize())
    voxels.check_size((*shape, reader.GetNumberOfComponents()))
    if not re.search(_NRRD_AXES if is_nrrd else _META_AXES, header):
        raise InputError(
            f"the header has no anatomical orientation, {voxels.NO_ORIENTATION_MESSAGE}"
        )
    unit = match[1] if (match := re.search(_NRRD_UNITS, header)) else "mm"
    if unit not in _MM_PER_UNIT:
        raise InputError(f"expected units of mm, cm, m or um, received {unit!r}")
    # Checked before ITK inverts it, which never ends for some matrices.
    grid = Grid(shape, np.diag([_MM_PER_UNIT[unit]] * 3 + [1]) @ get_itk_grid(reader).affine)
    decompressed_bytes = _count_decompressed_bytes(path, header, header_bytes)
    image = reader.Execute()
    stored = sitk.GetArrayViewFromImage(image)
    if not is_nrrd and decompressed_bytes is not None and decompressed_bytes < stored.nbytes:
        raise InputError(voxels.TRUNCATED_MESSAGE)
    data = voxels.reverse_axes(np.moveaxis(stored.reshape(*shape[::-1], -1), 3, 0))
    notes = () if _MM_PER_UNIT[unit] == 1 else (f"Its units were converted from {unit} to mm.",)
    return data, grid, notes


def create_itk_image(volume: Volume, description: str) -> Any:
    """Return a SimpleITK copy of `volume`, with its provenance as metadata."""
    data = volume.data.astype(voxels.select_portable_dtype(volume.data), copy=False)
    image = set_itk_grid(sitk.GetImageFromArray(voxels.reverse_axes(data)), volume.grid)
    if description:
        image.SetMetaData("description", " ".join(description.split()))
    if record := format_record(volume.provenance):
        image.SetMetaData(METADATA_KEY, record)
    return image


def write_volume(volume: Volume, path: Path, description: str) -> None:
    """Write a compressed NRRD or MetaImage file in LPS."""
    image = create_itk_image(volume, description)
    name = format_itk_path(path)
    try:
        sitk.WriteImage(image, name, useCompression=True, compressionLevel=1)
        # ITK ignores a failure to write the last block.
        if (
            _count_decompressed_bytes(path, *_read_header(path, is_nrrd=path.suffix == ".nrrd"))
            != sitk.GetArrayViewFromImage(image).nbytes
        ):
            raise InputError(voxels.TRUNCATED_MESSAGE)
    except (RuntimeError, InputError) as error:
        if is_out_of_memory(error):
            raise
        # ITK does not report errno, so one more write reveals the cause, such as a full disk.
        with path.open("ab") as stream:
            stream.write(bytes(1 << 16))
        raise OSError(errno.EIO, "ITK could not write the file") from error


def format_itk_path(path: Path) -> str:
    """Return `path` as a string for SimpleITK, which aborts the process on invalid Unicode."""
    if re.search(r"[\ud800-\udfff]", str(path)):
        raise InputError("this format needs a path in UTF-8. Rename the file or its directory")
    return str(path)


def get_itk_grid(image: Any) -> Grid:
    """Return the RAS grid of the first three axes of a SimpleITK image or file reader."""
    dimension = image.GetDimension()
    affine = np.eye(4)
    affine[:3, :3] = (
        np.reshape(image.GetDirection(), (dimension, dimension)) * image.GetSpacing()
    )[:3, :3]
    affine[:3, 3] = image.GetOrigin()[:3]
    return Grid(image.GetSize()[:3], voxels.LPS_FLIP @ affine)


def set_itk_grid(image: Any, grid: Grid) -> Any:
    """Set the spacing, direction and origin of a SimpleITK image from `grid`, and return it."""
    affine = voxels.LPS_FLIP @ grid.affine
    image.SetSpacing(grid.spacing.tolist())
    image.SetDirection((affine[:3, :3] / grid.spacing).ravel().tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    return image


def _read_header(path: Path, *, is_nrrd: bool) -> tuple[str, int]:
    """Return the header's text and its length in bytes."""
    last_line = (b"\n", b"\r\n") if is_nrrd else b"ElementDataFile"
    lines = []
    with path.open("rb") as stream:
        while line := stream.readline(max(_MAX_HEADER_BYTES - stream.tell(), 0)):
            lines.append(line)
            if line.startswith(last_line):
                break
        return b"".join(lines).decode("utf-8", "replace"), stream.tell()


def _count_decompressed_bytes(path: Path, header: str, start: int) -> int | None:
    """Return the size of the voxel data, or None unless it is one compressed stream.

    Decompressing verifies the checksum and the end of the stream, which ITK ignores.
    """
    if (data_file := re.search(_DATA_FILE, header)) and data_file[1].upper() != "LOCAL":
        path, start = path.parent / data_file[1], 0
    if not re.search(_COMPRESSED, header) or not path.is_file():  # The header may list slices.
        return None
    declared_size = re.search(_COMPRESSED_SIZE, header)
    remaining_bytes = (int(declared_size[1]) if declared_size else 0) or path.stat().st_size
    decompressor, byte_count = isal_zlib.decompressobj(voxels.ZLIB_OR_GZIP), 0
    with path.open("rb") as stream:
        stream.seek(start)
        while not decompressor.eof and (block := stream.read(min(remaining_bytes, 1 << 16))):
            byte_count, remaining_bytes = (
                byte_count + len(decompressor.decompress(block)),
                remaining_bytes - len(block),
            )
    if not decompressor.eof:
        raise InputError(voxels.TRUNCATED_MESSAGE)
    return byte_count
