"""Read and write transforms. Inside Bregma, each maps fixed points to moving points in RAS mm."""

from pathlib import Path

import numpy as np

from bregma.errors import InputError
from bregma.geometry import Affine, Grid, Transform, Warp
from bregma.io import fields, itk_transforms, lta, nifti, xfm
from bregma.io.files import (
    AnyPath,
    check_file_size,
    create_suffix_error,
    has_suffix,
    wrap_read_errors,
    write_atomically,
)
from bregma.io.fsl import compute_ras_to_fsl
from bregma.io.provenance import add_summary_verdict, format_comment, parse_records
from bregma.provenance import Provenance
from bregma.types import TransformFormat

_ITK_SUFFIXES = (".mat", ".tfm", ".txt", ".h5")
TRANSFORM_SUFFIXES = (*_ITK_SUFFIXES, ".lta", ".xfm")
_MAX_MATRIX_BYTES = 1 << 16


def read_transform(
    path: AnyPath,
    *,
    fixed: Grid | None = None,
    moving: Grid | None = None,
    format: TransformFormat | None = None,
) -> Transform:
    """Read a linear transform or a displacement field, detecting its format from the file."""
    with wrap_read_errors(path, "a transform"):
        transform = _parse_transform(Path(path), fixed, moving, format)
        return transform.inherit_provenance(add_summary_verdict(transform.provenance, path))


def _parse_transform(
    path: Path, fixed: Grid | None, moving: Grid | None, format: TransformFormat | None
) -> Transform:
    if has_suffix(path, fields.FIELD_SUFFIXES):
        field, detected_format = fields.read_field(path, format, moving)
        _check_format(format, detected_format)
        return field
    with path.open("rb") as stream:
        prefix = stream.read(_MAX_MATRIX_BYTES)
    text = prefix.decode("utf-8-sig", "replace")
    if text.lstrip().startswith(xfm.SIGNATURE):
        _check_format(format, "MNI .xfm")
        check_file_size(path, _MAX_MATRIX_BYTES)
        return xfm.parse_xfm(text).inherit_provenance(parse_records(text))
    if suffix := itk_transforms.detect_suffix(prefix):
        _check_format(format, "itk")
        return itk_transforms.read_transform(path, suffix)
    if "nxforms" in text:
        _check_format(format, "lta")
        return lta.parse_lta(text).inherit_provenance(parse_records(text))
    matrix = _parse_plain_matrix(text).inherit_provenance(parse_records(text))
    if format == "niftyreg":
        return matrix
    if format == "fsl":
        fixed, moving = _require_grids(fixed, moving, "FSL")
        return compute_ras_to_fsl(moving).inverse() @ matrix.inverse() @ compute_ras_to_fsl(fixed)
    raise InputError(
        "a plain matrix may be FSL's or NiftyReg's, whose conventions differ. "
        "Specify `format='fsl'` or `format='niftyreg'`"
    )


def write_transform(
    transform: Transform,
    path: AnyPath,
    *,
    format: TransformFormat | None = None,
    fixed: Grid | None = None,
    moving: Grid | None = None,
) -> None:
    """Write a transform atomically."""
    with write_atomically(path) as temporary_path:
        format = format or ("lta" if temporary_path.suffix == ".lta" else "itk")
        if has_suffix(path, nifti.SUFFIXES):
            if format != "itk":
                raise InputError(f"a field is written in ITK's format only, not as {format}")
            nifti.write_field(transform, fixed or _get_field_grid(transform), temporary_path)
        elif not isinstance(transform, Affine):
            raise InputError("the transform is not linear, so it needs a name that ends in .nii.gz")
        elif format == "itk":
            if temporary_path.suffix not in _ITK_SUFFIXES:
                raise create_suffix_error(_ITK_SUFFIXES + nifti.SUFFIXES)
            itk_transforms.write_affine(transform, temporary_path)
        elif format == "lta":
            comment = format_comment(transform.provenance, "#")
            temporary_path.write_text(
                comment + lta.format_lta(transform, *_require_grids(fixed, moving, "LTA"))
            )
        elif format == "fsl":
            fixed, moving = _require_grids(fixed, moving, "FSL")
            flirt = (
                compute_ras_to_fsl(fixed)
                @ transform.inverse()
                @ compute_ras_to_fsl(moving).inverse()
            )
            _write_matrix(flirt, temporary_path, transform.provenance)
        elif format == "niftyreg":
            _write_matrix(transform, temporary_path, transform.provenance)
        else:
            raise InputError(f"expected itk, fsl, niftyreg or lta, received {format!r}")


def _write_matrix(transform: Affine, path: Path, provenance: Provenance) -> None:
    """Write 16 numbers. Some scripts accept no comment, so only a `fail` or a mark adds one."""
    is_flagged = provenance.status == "fail" or provenance.synthetic or provenance.simulated
    with path.open("w") as stream:
        np.savetxt(stream, transform.matrix, "%.12g")
        stream.write(format_comment(provenance, "#") if is_flagged else "")


def _get_field_grid(transform: Transform) -> Grid:
    if not isinstance(transform, Warp):
        raise InputError("a field needs a grid: specify the fixed image in `fixed`")
    return transform.grid


def _parse_plain_matrix(text: str) -> Affine:
    rows = [row for line in text.splitlines() if (row := line.partition("#")[0].split())]
    if [len(row) for row in rows] != [4] * 4:
        raise InputError("this is not an ITK, FSL, NiftyReg or LTA transform")
    return Affine(np.array(rows, float))


def _check_format(expected_format: TransformFormat | None, detected_format: str) -> None:
    if expected_format not in (None, detected_format):
        raise InputError(f"expected the {expected_format} format, received {detected_format}")


def _require_grids(fixed: Grid | None, moving: Grid | None, name: str) -> tuple[Grid, Grid]:
    if fixed is None or moving is None:
        raise InputError(f"an {name} transform needs both images: specify `fixed` and `moving`")
    return fixed, moving
