"""NIfTI-1 and NIfTI-2. nibabel parses the header, and `voxels` does the faster voxel I/O."""

import struct
from collections.abc import Iterable, Iterator
from math import prod
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from nibabel.nifti1 import Nifti1Header, data_type_codes
from nibabel.nifti2 import Nifti2Header

from bregma.compute import Array
from bregma.errors import InputError
from bregma.geometry import Grid, Transform, Volume, Warp
from bregma.geometry.grid import NiftiForms
from bregma.io import voxels
from bregma.io.files import has_suffix
from bregma.io.provenance import format_record, parse_description, parse_records
from bregma.provenance import NO_PROVENANCE, Provenance

SUFFIXES = (".nii", ".nii.gz")
PAIR_SUFFIXES = (".hdr", ".img", ".hdr.gz", ".img.gz")
_UNITS = {1: ("metres", 1000.0), 3: ("microns", 0.001)}
_FORM_TOLERANCE_MM = 0.1  # a qform's float32 quaternion is no more precise near a half turn
_SPACE_CODES = range(1, 6)  # Scanner, aligned, Talairach, MNI and other template.
COMMENT_EXTENSION = 6
_SPACE_UNIT_MASK, _TIME_UNIT_MASK = 0x07, 0x38
MAX_DESCRIPTION_BYTES = 79
_MAX_EXTENSION_BYTES = 1 << 20

_MAX_QUATERNION_EXCESS = 1e-3  # Rounding to four decimals adds at most 1e-4 to the norm.

VECTOR_INTENT = 1007
_FIELD_STEPS_PER_MM = 1024  # finer digits are noise, which can triple the size of the file
_FIELD_SLAB_VOXEL_COUNT = 1 << 22
RAS_TO_LPS = voxels.LPS_FLIP.diagonal()[:3].astype(np.float32)


def read_volume(path: Path) -> Volume:
    """Read one 3D image."""
    voxels.validate_volume_shape(read_header(path).get_data_shape())
    (volume,) = read_volumes(path)
    return volume


def read_volumes(path: Path) -> Iterator[Volume]:
    """Yield each volume of a 3D or 4D image."""
    header = read_header(path)
    sizes = header.get_data_shape()
    grid, notes = parse_grid(header, voxels.validate_volume_shape(sizes[:3]))
    provenance = _read_provenance(path, header)
    for values in _read_values(path, header, grid.shape, prod(sizes[3:4])):
        yield Volume(values, grid, notes, provenance)


def read_time_axis(path: Path) -> voxels.TimeAxis | None:
    """Return the fourth axis, or None unless the image is a 4D series."""
    header = read_header(path)
    sizes = header.get_data_shape()
    if len(sizes) < 4 or sizes[3] < 2 or set(sizes[4:]) - {1}:
        return None
    step, offset = float(header["pixdim"][4]), float(header["toffset"])
    return voxels.TimeAxis(int(sizes[3]), step, offset, int(header["xyzt_units"]) & _TIME_UNIT_MASK)


def write_series(
    first: Volume,
    blocks: Iterable[Array],
    dtype: np.dtype,
    time_axis: voxels.TimeAxis,
    path: Path,
    description: str,
) -> None:
    """Write `blocks` as a 4D series with the grid and provenance of `first`."""
    header = create_header(first.grid, (*first.grid.shape, time_axis.volume_count), dtype)
    header["descrip"] = description.encode("ascii", "replace")[:MAX_DESCRIPTION_BYTES]
    header["pixdim"][4], header["toffset"] = time_axis.step, time_axis.offset
    header["xyzt_units"] |= time_axis.unit_code
    _write_file(path, header, blocks, first.provenance)


def write_volume(volume: Volume, path: Path, description: str) -> None:
    """Write unscaled voxels, with the source's sform and qform, or else two equal forms."""
    header = create_header(
        volume.grid, volume.grid.shape, voxels.select_portable_dtype(volume.data)
    )
    header["descrip"] = description.encode("ascii", "replace")[:MAX_DESCRIPTION_BYTES]
    _write_file(path, header, [volume.data], volume.provenance)


def write_colours(
    colours: Array,
    grid: Grid,
    path: Path,
    provenance: Provenance = NO_PROVENANCE,
    *,
    description: str,
) -> None:
    """Write an (x, y, z, 3) uint8 array of red, green and blue as RGB24."""
    header = create_header(grid, grid.shape, np.dtype([(name, "u1") for name in "RGB"]))
    header["descrip"] = description.encode("ascii", "replace")[:MAX_DESCRIPTION_BYTES]
    rows = np.moveaxis(colours, 3, 1).reshape(-1, *grid.shape[1:])
    _write_file(path, header, [rows], provenance.merge(parse_description(description)))


def read_vectors(path: Path) -> tuple[Array, Grid, Provenance]:
    """Return the (x, y, z, 3) float32 values of a field, as they are stored."""
    header = read_header(path)
    voxels.check_size(shape := header.get_data_shape())
    grid, _ = parse_grid(header, shape[:3])
    (vectors,) = _read_values(path, header, (*grid.shape, 3), 1)
    return vectors.astype(np.float32, copy=False), grid, _read_provenance(path, header)


def write_field(transform: Transform, grid: Grid, path: Path) -> None:
    """Write `transform` on `grid` as an ITK displacement field, rounded to about a micron."""
    header = create_header(grid, (*grid.shape, 1, 3), np.dtype(np.float32))
    header["intent_code"] = VECTOR_INTENT
    blocks = _compute_field_blocks(transform, grid, path.parent)
    _write_file(path, header, blocks, transform.provenance)


def _compute_field_blocks(transform: Transform, grid: Grid, directory: Path) -> Iterator[Array]:
    """Yield slabs of the field's x, then y, then z component, without holding the whole field.

    Each slab is evaluated once. Its y and z components wait in temporary files in `directory`.
    """
    thickness = max(_FIELD_SLAB_VOXEL_COUNT // prod(grid.shape[:2]), 1)
    boxes = [np.s_[:, :, z : z + thickness] for z in range(0, grid.shape[2], thickness)]
    with TemporaryFile(dir=directory) as y_file, TemporaryFile(dir=directory) as z_file:
        for box in boxes:
            slab = grid.crop_to_box(box)
            if isinstance(transform, Warp) and transform.grid is grid:
                vectors = Warp(transform.vectors[box], slab, transform.base).compute_displacements()
            else:
                vectors = slab.evaluate_vector_field(lambda points, _: transform(points) - points)
            x, y, z = (
                np.rint(vectors[..., axis] * (sign * _FIELD_STEPS_PER_MM)) / _FIELD_STEPS_PER_MM
                for axis, sign in enumerate(RAS_TO_LPS)
            )
            np.save(y_file, y)
            np.save(z_file, z)
            yield x
        for file in (y_file, z_file):
            file.seek(0)
            yield from (np.load(file) for _ in boxes)


def find_pair_file(path: Path, suffix: str) -> Path:
    """Return the ".hdr" or ".img" file of the pair that `path` is part of, or else `path`."""
    if not has_suffix(path, PAIR_SUFFIXES) or has_suffix(path, (suffix, f"{suffix}.gz")):
        return path
    stem = (path.with_suffix("") if has_suffix(path, [".gz"]) else path).stem
    endings = (suffix, suffix.upper(), f"{suffix}.gz", f"{suffix}.gz".upper())
    for candidate in (path.with_name(stem + ending) for ending in endings):
        if candidate.is_file():
            return candidate
    raise InputError(f"the other file of the pair, {stem}{suffix}, is missing")


def read_header(path: Path) -> Any:
    """Return nibabel's unchecked header of a single file or a pair."""
    with voxels.open_decompressed(find_pair_file(path, ".hdr")) as stream:
        block = stream.read(Nifti2Header.sizeof_hdr)
    is_pair = has_suffix(path, PAIR_SUFFIXES)
    header_classes: tuple[Any, ...] = (Nifti1Header, Nifti2Header)
    for header_class in header_classes:
        if len(block) >= header_class.sizeof_hdr:
            header = header_class(block[: header_class.sizeof_hdr], check=False)
            if header["magic"] == (
                header_class.pair_magic if is_pair else header_class.single_magic
            ):
                return header
    if is_pair:
        raise InputError(
            f"the header is Analyze or damaged, not NIfTI, {voxels.NO_ORIENTATION_MESSAGE}"
        )
    raise InputError("this is not a NIfTI file, or it is cut off within its header")


def _get_data_offset(path: Path, header: Any) -> int:
    minimum = 0 if has_suffix(path, PAIR_SUFFIXES) else header.single_vox_offset
    return int(max(header.get_data_offset(), minimum))


def _read_provenance(path: Path, header: Any) -> Provenance:
    """Read the record in the header extensions, and the marks in the description."""
    end = _MAX_EXTENSION_BYTES
    if not has_suffix(path, PAIR_SUFFIXES):
        end = min(_get_data_offset(path, header), end)
    marks = parse_description(header["descrip"].item().decode("ascii", "replace"))
    with voxels.open_decompressed(find_pair_file(path, ".hdr")) as stream:
        return parse_records(stream.read(end)).merge(marks)


def _read_values(
    path: Path, header: Any, shape: tuple[int, ...], volume_count: int
) -> Iterator[Array]:
    if int(header["datatype"]) not in data_type_codes.value_set():
        raise InputError(f"the header declares the unknown data type {header['datatype']}")
    with voxels.open_decompressed(find_pair_file(path, ".img")) as stream:
        stream.seek(_get_data_offset(path, header))
        for stored in voxels.read_volumes(stream, shape, header.get_data_dtype(), volume_count):
            yield voxels.apply_rescale(
                stored, float(header["scl_slope"]), float(header["scl_inter"])
            )


def _normalise_quaternion(header: Any) -> None:
    """Rescale (b, c, d) if rounding took its norm above 1, as the reference library does."""
    keys = ("quatern_b", "quatern_c", "quatern_d")
    norm = np.linalg.norm([float(header[key]) for key in keys])
    if 1 < norm < 1 + _MAX_QUATERNION_EXCESS:
        header.quaternion_threshold = Nifti1Header.quaternion_threshold
        for key in keys:
            header[key] = header[key] / norm


def parse_grid(header: Any, shape: tuple[int, ...]) -> tuple[Grid, tuple[str, ...]]:
    """Return the grid that a header declares, and notes on its anomalies."""
    unit, to_mm = _UNITS.get(int(header["xyzt_units"]) & _SPACE_UNIT_MASK, ("mm", 1.0))
    notes = [] if unit == "mm" else [f"Its units were converted from {unit} to mm."]
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
    _normalise_quaternion(header)
    forms = {}
    for name, get_matrix in (("sform", header.get_sform), ("qform", header.get_qform)):
        if header[f"{name}_code"] > 0:
            try:
                forms[name] = Grid(shape, np.diag([to_mm] * 3 + [1]) @ get_matrix())
            except Exception:
                notes.append(f"Its {name} is set but is not a valid matrix, and was ignored.")
    if not forms:
        raise InputError(f"the header has no valid qform or sform, {voxels.NO_ORIENTATION_MESSAGE}")
    codes = [int(header[f"{name}_code"]) for name in forms]
    codes = [code if code in _SPACE_CODES else 1 for code in codes]
    sizes = np.abs(header["pixdim"][1:4].astype(float)) * to_mm
    pixdim = tuple(sizes.tolist()) if np.isfinite(sizes).all() and sizes.all() else None
    declared_forms = NiftiForms(codes[0], codes[-1], pixdim=pixdim)
    if (
        len(forms) == 2
        and (distance_mm := _compute_corner_distance(*forms.values())) > _FORM_TOLERANCE_MM
    ):
        mirrored = np.prod([np.linalg.det(grid.affine) for grid in forms.values()]) < 0
        notes.append(
            f"Its qform and sform disagree by up to {distance_mm:.1f} mm"
            f"{', and about left and right' if mirrored else ''}. The sform was used."
        )
        declared_forms = NiftiForms(codes[0], codes[-1], forms["qform"].affine, distance_mm, pixdim)
    return Grid(shape, next(iter(forms.values())).affine, declared_forms), tuple(notes)


def _compute_corner_distance(first: Grid, second: Grid) -> float:
    return float(np.linalg.norm(first.corners - second.corners, axis=1).max())


def create_header(grid: Grid, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """Return the header of an unscaled image on `grid`."""
    header: Any = Nifti1Header() if max(shape) < 2**15 else Nifti2Header()
    header.set_data_shape(shape)
    header.set_data_dtype(dtype)
    header.set_slope_inter(1, 0)
    header.set_xyzt_units("mm")
    header.set_sform(grid.affine, grid.forms.sform_code)
    # Programs differ in which form they prefer, and each must overlay the output on its source.
    qform = grid.forms.conflicting_qform
    header.set_qform(grid.affine if qform is None else qform, grid.forms.qform_code)
    if (
        qform is None
        and _compute_corner_distance(grid, Grid(grid.shape, header.get_qform()))
        > _FORM_TOLERANCE_MM
    ):
        header["qform_code"] = 0
    return header


def _encode_extensions(provenance: Provenance) -> bytes:
    """Return the extension flag, followed by the record as a comment if there is one."""
    if not (record := format_record(provenance).encode()):
        return bytes(4)
    size = (len(record) + 8) // 16 * 16 + 16
    return b"\1\0\0\0" + struct.pack(f"=2i{size - 8}s", size, COMMENT_EXTENSION, record)


def _write_file(path: Path, header: Any, blocks: Iterable[Array], provenance: Provenance) -> None:
    extensions = _encode_extensions(provenance)
    header.set_data_offset(header.sizeof_hdr + len(extensions))
    header_bytes = header.binaryblock + extensions
    dtype = header.get_data_dtype()
    dtype = (
        dtype[0] if dtype.names else dtype
    )  # RGB values arrive interleaved along the first axis.
    voxels.write_voxels(path, header_bytes, blocks, dtype, compress=path.suffix == ".gz")
