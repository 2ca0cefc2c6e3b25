"""Displacement and deformation fields in the conventions of ITK, NiftyReg, SPM and FNIRT."""

from pathlib import Path
from typing import Any, Literal

import numpy as np

from bregma.compute import Array
from bregma.errors import InputError
from bregma.geometry import Affine, Grid, Warp
from bregma.io import nifti, voxels
from bregma.io.files import has_suffix, wrap_read_errors
from bregma.io.fsl import convert_fnirt_vectors

FieldFormat = Literal["itk", "niftyreg", "spm", "fsl"]

_ITK_SUFFIXES = (".nrrd", ".nhdr", ".mha", ".mhd")
FIELD_SUFFIXES = (*nifti.SUFFIXES, *nifti.PAIR_SUFFIXES, *_ITK_SUFFIXES)
_DISPLACEMENT_INTENT, _FNIRT_INTENT = 1006, 2006
_FNIRT_COEFFICIENT_INTENTS = (2007, 2008, 2009)
_MAX_FIT_POINTS = 4096  # Heuristic: the sample size for the affine part of an SPM deformation.


def is_field(path: Path) -> bool:
    """Return whether the header declares a dense transform."""
    if not has_suffix(path, FIELD_SUFFIXES):
        return False
    with wrap_read_errors(path, "an image"):
        if has_suffix(path, _ITK_SUFFIXES):
            from bregma.io.itk_images import has_vectors

            return has_vectors(path)
        header = nifti.read_header(path)
        return header.get_data_shape()[3:] == (1, 3) or _identify_format(header, None) == "fsl"


def read_field(
    path: Path, expected_format: str | None, moving: Grid | None
) -> tuple[Warp, FieldFormat]:
    """Return the transform and its format. Only FNIRT's fields need the `moving` grid."""
    if has_suffix(path, _ITK_SUFFIXES):
        from bregma.io.itk_images import read_vectors

        vectors, grid, provenance = read_vectors(path)
        format: FieldFormat = "itk"
        vectors *= nifti.RAS_TO_LPS
    else:
        header = nifti.read_header(path)
        format = _identify_format(header, expected_format)
        _check_header(header, format)
        vectors, grid, provenance = nifti.read_vectors(path)
        if format == "spm":
            vectors = _fill_undefined_positions(vectors, grid) - grid.compute_points()
        elif format == "niftyreg" and header["intent_p1"] == 0:  # Positions, not displacements.
            vectors -= grid.compute_points()
        elif format == "itk" and header["intent_code"] == nifti.VECTOR_INTENT:
            vectors *= nifti.RAS_TO_LPS
    if not np.isfinite(vectors).all():
        raise InputError("the field contains values that are not finite")
    if format == "fsl":
        if moving is None:
            raise InputError("an FNIRT field needs the grid of the moving image: specify `moving`")
        vectors = convert_fnirt_vectors(vectors, grid, moving)
    return Warp.from_displacements(vectors, grid).inherit_provenance(provenance), format


def _identify_format(header: Any, expected_format: str | None) -> FieldFormat:
    name, intent = header["intent_name"].item(), int(header["intent_code"])
    if name == b"NREG_TRANS":
        return "niftyreg"
    # SPM's segmentation sets no intent, only a description.
    if name == b"Mapping" or (intent == 0 and b"Deformation" in header["descrip"].item()):
        return "spm"
    if intent in (_FNIRT_INTENT, *_FNIRT_COEFFICIENT_INTENTS) or (intent, expected_format) == (
        0,
        "fsl",
    ):
        return "fsl"
    return "itk"


def _check_header(header: Any, format: FieldFormat) -> None:
    shape, intent = header.get_data_shape(), int(header["intent_code"])
    if intent in _FNIRT_COEFFICIENT_INTENTS:
        raise InputError(
            "expected a field, received FNIRT spline coefficients. "
            "Convert them with FSL's fnirtfileutils, including the affine part"
        )
    has_intent = format in ("spm", "fsl") or intent in (_DISPLACEMENT_INTENT, nifti.VECTOR_INTENT)
    if shape[3:] != ((3,) if format == "fsl" else (1, 3)) or not has_intent:
        raise InputError(
            "expected a displacement field of shape (x, y, z, 1, 3) and intent 1006 or 1007, or "
            f"FNIRT's (x, y, z, 3), received {voxels.format_shape(shape)} and intent {intent}"
        )
    if format == "niftyreg" and header["intent_p1"] not in (0, 1):
        raise InputError(
            "expected a field, received a NiftyReg spline or velocity grid. "
            "Convert it to a displacement field with NiftyReg's reg_transform"
        )


def _fill_undefined_positions(positions: Array, grid: Grid) -> Array:
    """Replace the NaN that SPM writes beyond its domain with the nearest defined deformation."""
    is_undefined = np.isnan(positions).any(axis=-1)
    if not is_undefined.any() or is_undefined.all():
        return positions
    from scipy.ndimage import distance_transform_edt

    points = grid.compute_points()
    indices = np.flatnonzero(~is_undefined)
    indices = np.random.default_rng(0).choice(
        indices, min(len(indices), _MAX_FIT_POINTS), replace=False
    )
    base = Affine.from_point_pairs(
        *(a.reshape(-1, 3)[indices].astype(float) for a in (points, positions))
    )
    nearest = distance_transform_edt(is_undefined, grid.spacing, False, return_indices=True)
    linear_part = base(points)
    return np.asarray(linear_part + (positions - linear_part)[tuple(nearest)], np.float32)
