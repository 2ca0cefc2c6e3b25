"""Convert between volumes and nibabel's images, by the rules of the file readers and writers."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel.freesurfer.mghformat import MGHImage
from nibabel.nifti1 import Nifti1Extension, Nifti1Image, Nifti1Pair
from nibabel.nifti2 import Nifti2Header, Nifti2Image

from bregma.compute import Array
from bregma.errors import InputError
from bregma.geometry import Grid, Volume
from bregma.io import mgh, nifti, voxels
from bregma.io.provenance import (
    add_summary_verdict,
    format_record,
    mark_description,
    parse_description,
    parse_records,
)


def find_source_file(image: Any) -> Path | None:
    """Return the file that `image` was loaded from, unless the image has changed since.

    Loading repairs some header fields and drops others, so the file is the better source.
    """
    if (path := _get_voxel_file(image)) is None:
        return None
    stored = type(image).from_filename(path)
    is_unchanged = (
        nibabel.is_proxy(stored.dataobj)
        and stored.shape == image.shape
        and stored.header == image.header
        and np.array_equal(stored.affine, image.affine)
        and _get_extensions(stored.header) == _get_extensions(image.header)
    )
    return path if is_unchanged else None


def convert_grid(image: Any) -> tuple[Grid, tuple[str, ...]]:
    """Return the grid of the first three axes that saving `image` would store, and its notes."""
    shape = voxels.validate_volume_shape(image.shape[:3])
    if not issubclass(image_class := type(image), Nifti1Pair | MGHImage):
        raise InputError(
            f"expected a NIfTI or MGH image, or MINC as loaded, received {image_class.__name__}"
        )
    # As on saving, an affine that differs from the header replaces it.
    header = image.header.copy()
    if image.affine is not None and not np.allclose(image.affine, header.get_best_affine()):
        header = image_class(image.dataobj, image.affine, header).header
    if isinstance(image, MGHImage):
        return Grid(shape, header.get_affine()), ()
    return nifti.parse_grid(header, shape)


def convert_image(image: Any) -> Volume:
    """Return a copy of one 3D image, without the loss that saving it as integers would cause."""
    shape = voxels.validate_volume_shape(image.shape)
    grid, notes = convert_grid(image)
    volume = Volume(_read_values(image).reshape(shape), grid, notes)
    path = _get_voxel_file(image)
    if isinstance(image, MGHImage):  # nibabel drops the footer, and invents a missing orientation.
        return replace(volume, provenance=mgh.read_volume(path).provenance) if path else volume
    marks = parse_description(image.header["descrip"].item().decode("ascii", "replace"))
    provenance = parse_records(b"\0".join(_get_extensions(image.header))).merge(marks)
    return replace(volume, provenance=add_summary_verdict(provenance, path) if path else provenance)


def create_image(volume: Volume) -> Nifti1Image:
    """Return a NIfTI image with a copy of the voxels."""
    dtype = voxels.select_portable_dtype(volume.data)
    header = nifti.create_header(volume.grid, volume.grid.shape, dtype)
    header["descrip"] = mark_description("", volume.provenance).encode()
    if record := format_record(volume.provenance):
        header.extensions.append(Nifti1Extension(nifti.COMMENT_EXTENSION, record.encode()))
    image_class: Any = Nifti2Image if isinstance(header, Nifti2Header) else Nifti1Image
    image: Nifti1Image = image_class(volume.data.astype(dtype), header.get_best_affine(), header)
    return image


def _get_voxel_file(image: Any) -> Path | None:
    """Return the file from which `image` reads its voxels on demand, if it does."""
    if not nibabel.is_proxy(image.dataobj):
        return None
    source = getattr(image.dataobj, "file_like", image.get_filename())
    return Path(source) if isinstance(source, str | Path) and Path(source).is_file() else None


def _get_extensions(header: Any) -> list[bytes]:
    contents = (extension.content for extension in getattr(header, "extensions", ()))
    return [content.rstrip(b"\0") for content in contents]


def _read_values(image: Any) -> Array:
    source = image.dataobj
    is_unscaled = hasattr(source, "get_unscaled")
    values = np.asarray(source.get_unscaled() if is_unscaled else source)
    voxels.check_real_dtype(values.dtype)
    values = values.astype(values.dtype.newbyteorder("="), order="C")
    if is_unscaled:
        values = voxels.apply_rescale(values, float(source.slope), float(source.inter))
    if isinstance(image, MGHImage):
        return values
    # These are NaN unless the caller has set them, in which case nibabel stores them as they are.
    slope, intercept = (float(image.header[key]) for key in ("scl_slope", "scl_inter"))
    return voxels.apply_rescale(values, slope, intercept)
