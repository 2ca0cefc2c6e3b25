"""Read and write 3D images. The suffix selects the format's module, which is imported lazily."""

import hashlib
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np

from bregma.errors import InputError
from bregma.geometry import Volume
from bregma.io.dicom.paths import is_dicom, open_dicom_series
from bregma.io.files import (
    AnyPath,
    compute_sha256,
    create_suffix_error,
    has_suffix,
    wrap_read_errors,
    write_atomically,
)
from bregma.io.provenance import add_summary_verdict, mark_description, parse_description
from bregma.io.voxels import NOT_TRACKED_FRAMES_MESSAGE, select_smallest_dtype

_WRITERS = {
    ".nii": "nifti",
    ".nii.gz": "nifti",
    ".mgz": "mgh",
    ".mgh": "mgh",
    ".nrrd": "itk_images",
    ".mha": "itk_images",
    ".mnc": "minc",
}
_DETACHED_READERS = {".nhdr": "itk_images", ".mhd": "itk_images"} | dict.fromkeys(
    (".hdr", ".img", ".hdr.gz", ".img.gz"), "nifti"
)
_READERS = _WRITERS | _DETACHED_READERS | {".mnc.gz": "minc"}
IMAGE_SUFFIXES = tuple(_READERS)


def read_image(
    path: AnyPath, *, allow_constant: bool = False, probe_calibration: AnyPath | None = None
) -> Volume:
    """Read a 3D image, with its geometry in RAS mm."""
    arguments = []
    if probe_calibration is not None:
        from bregma.io.plus_sequences import read_probe_calibration

        arguments.append(read_probe_calibration(probe_calibration))
    with wrap_read_errors(path, "an image"):
        module = _select_reader_module(path)
        if arguments and module != "bregma.io.itk_images":
            raise InputError(NOT_TRACKED_FRAMES_MESSAGE)
        volume: Volume = import_module(module).read_volume(Path(path), *arguments)
        if not is_dicom(path):
            volume = replace(volume, provenance=add_summary_verdict(volume.provenance, path))
        return validate_values(volume, allow_constant=allow_constant)


def validate_values(volume: Volume, *, allow_constant: bool) -> Volume:
    """Refuse an empty or constant image, and note missing voxels and a simulated scan."""
    low, high = volume.data.min(), volume.data.max()
    if not np.isfinite([low, high]).all():
        volume = mark_missing_voxels(volume)
        low, high = np.nanmin(volume.data), np.nanmax(volume.data)
    if low == high and not allow_constant:
        raise InputError(f"the image is {'constant' if low else 'empty'}: every voxel is {low:g}")
    if volume.provenance.simulated:
        volume = replace(volume, notes=(*volume.notes, "this scan is simulated"))
    return volume


def read_labels(path: AnyPath, *, allow_constant: bool = False) -> Volume:
    """Read a mask or label map."""
    image = read_image(path, allow_constant=allow_constant)
    return validate_labels(image, str(path), allow_constant=allow_constant)


def validate_labels(image: Volume, name: str, *, allow_constant: bool) -> Volume:
    """Round the image called `name` to labels, and refuse it if none remains."""
    labels = round_labels(image)
    if not allow_constant and not labels.data.any():
        raise InputError(f"{name}: expected whole-number labels, but every value rounds to 0")
    return labels


def round_labels(volume: Volume) -> Volume:
    """Round `volume` to the smallest integer type that fits, with 0 for missing voxels."""
    if volume.data.dtype.kind != "f":
        return volume
    labels = np.nan_to_num(np.rint(volume.data), copy=False, posinf=0, neginf=0)
    return replace(volume, data=labels.astype(select_smallest_dtype(labels)))


def is_image(path: AnyPath) -> bool:
    """Return whether `path` has a format that `read_image` supports."""
    return has_suffix(path, _READERS) or is_dicom(path)


def compute_input_sha256(path: AnyPath) -> str | None:
    """Return the SHA-256 digest of a file, a DICOM series, or a detached header and its voxels.

    The result is None for an unreadable input, whose reader reports the cause.
    """
    try:
        if is_dicom(path):
            return open_dicom_series(path).compute_sha256()
        if not has_suffix(path, _DETACHED_READERS):
            return compute_sha256(path)
        from bregma.io.nifti import find_pair_file

        if (header := find_pair_file(Path(path), ".hdr")) != (
            data := find_pair_file(Path(path), ".img")
        ):
            return hashlib.sha256(
                (compute_sha256(header) + compute_sha256(data)).encode()
            ).hexdigest()
        digest = hashlib.sha256(header.read_bytes())
        digest.update(read_image(path, allow_constant=True).data.data)
        return digest.hexdigest()
    except (InputError, OSError):
        return None


def write_image(volume: Volume, path: AnyPath, *, description: str = "") -> None:
    """Write a 3D image atomically, without intensity scaling and with its provenance."""
    volume = volume.inherit_provenance(parse_description(description))
    description = mark_description(description, volume.provenance)
    with write_atomically(path) as temporary_path:
        import_module(_select_module(path, _WRITERS)).write_volume(
            volume, temporary_path, description
        )


def _select_reader_module(path: AnyPath) -> str:
    if is_dicom(path):
        return "bregma.io.dicom.reader"
    Path(path).stat()  # Report a missing file before an unsupported suffix.
    if not has_suffix(path, _READERS):
        raise InputError(f"expected DICOM, or a name that ends in one of {', '.join(_READERS)}")
    return _select_module(path, _READERS)


def _select_module(path: AnyPath, modules: dict[str, str]) -> str:
    for suffix, module in modules.items():
        if has_suffix(path, [suffix]):
            return f"bregma.io.{module}"
    raise create_suffix_error(modules)


def mark_missing_voxels(volume: Volume) -> Volume:
    """Return `volume` with NaN for each value that isn't finite, and a note of their count."""
    missing = ~np.isfinite(volume.data)
    if missing.all():
        raise InputError("the image is empty: every voxel is NaN or infinite")
    note = f"{np.count_nonzero(missing)} voxels are NaN or infinite, and were treated as missing."
    return replace(volume, data=np.where(missing, np.nan, volume.data), notes=(*volume.notes, note))
