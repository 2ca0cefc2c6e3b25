"""Convert between SimpleITK's images and transforms, in LPS, and Bregma's."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import SimpleITK as sitk
from nibabel.nifti1 import Nifti1Header

from bregma.compute import Array
from bregma.errors import InputError
from bregma.geometry import Affine, Grid, Transform, Volume, Warp
from bregma.geometry.transform import CompositeTransform
from bregma.io import nifti, voxels
from bregma.io.files import wrap_read_errors
from bregma.io.itk_images import create_itk_image, get_itk_grid, set_itk_grid
from bregma.io.itk_transforms import convert_from_simpleitk
from bregma.io.provenance import (
    FAILED_DESCRIPTION,
    METADATA_KEY,
    mark_description,
    parse_description,
    parse_records,
)
from bregma.io.segmentations import merge_layers, parse_segments
from bregma.progress import log
from bregma.provenance import MODALITY_PATTERN, Provenance

# ITK prints header fields to six digits, which moves a corner of a head scan by about 0.001 mm.
_METADATA_TOLERANCE_VOXELS = 0.01
_NIFTI_FIELDS = (
    *("sform_code", "qform_code", "xyzt_units", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)
_NIFTI_DESCRIPTION_KEY = "ITK_FileNotes"  # ITK writes it as `descrip`.
_DICOM_MODALITY_KEY = "0008|0060"


def convert_grid(image: Any) -> tuple[Grid, tuple[str, ...]]:
    """Return the grid of the first three axes and its notes, checked against the file's header."""
    voxels.validate_volume_shape(image.GetSize()[:3])
    metadata = _get_metadata(image)
    if {"dimension_order", "storage_data_type"} <= metadata.keys():
        raise InputError("SimpleITK reads MINC with x and y reversed. Pass the file's path instead")
    # ITK assumes LPS for a file without an orientation.
    if metadata.get("qform_code") == metadata.get("sform_code") == "0" or (
        metadata.get("ITK_InputFilterName") == "NrrdImageIO"
        and metadata.get("NRRD_space") != "left-posterior-superior"
    ):
        raise InputError(f"its file has no anatomical orientation, {voxels.NO_ORIENTATION_MESSAGE}")
    grid = get_itk_grid(image)
    if not all(key in metadata for key in _NIFTI_FIELDS):
        return grid, ()
    return _apply_nifti_forms(grid, metadata)


def convert_image(image: Any) -> Volume:
    """Return a copy of one 3D image, or of a layered segmentation as a label map."""
    metadata, component_count = _get_metadata(image), image.GetNumberOfComponentsPerPixel()
    segments = parse_segments("\n".join(f"{key}:={value}" for key, value in metadata.items()))
    extra_axes = (component_count,) if component_count > 1 and not segments else ()
    shape = voxels.validate_volume_shape((*image.GetSize(), *extra_axes))
    grid, notes = convert_grid(image)
    stored = sitk.GetArrayViewFromImage(image)
    voxels.check_real_dtype(stored.dtype)
    data = voxels.reverse_axes(np.moveaxis(stored.reshape(*shape[::-1], -1), 3, 0))
    if component_count > 1:
        data, note = merge_layers(data, segments)
        notes += (note,)
    return Volume(data.reshape(shape), grid, notes, _parse_provenance(metadata))


def create_image(volume: Volume) -> Any:
    """Return a SimpleITK image with a copy of the voxels."""
    description = mark_description("", volume.provenance)
    image = create_itk_image(volume, description)
    if description:
        image.SetMetaData(_NIFTI_DESCRIPTION_KEY, description)
    return image


def convert_transform(transform: Any, name: str = "transform") -> Transform:
    """Convert the SimpleITK transform that errors call `name`."""
    with wrap_read_errors(name, "a transform"):
        if not isinstance(transform, sitk.Transform):
            raise InputError(f"expected a SimpleITK transform, received {type(transform).__name__}")
        return convert_from_simpleitk(transform)


def create_transform(transform: Transform, grid: Grid | None) -> Any:
    """Return `transform` as a SimpleITK transform, with any nonlinear part sampled on `grid`."""
    if not isinstance(grid, Grid | None):
        raise InputError(f"expected grid to be a Grid, received {type(grid).__name__}")
    if (status := transform.provenance.status) in ("review", "fail"):
        log.warning("Warning: SimpleITK can't store this transform's verdict, `%s`.", status)
    if grid is not None and not isinstance(transform, Affine):
        transform = transform.to_warp(grid)
    steps = _create_steps(transform)
    return steps[0] if len(steps) == 1 else sitk.CompositeTransform(steps)


def _create_steps(transform: Transform) -> list[Any]:
    """Return SimpleITK transforms whose composition, the last one first, is `transform`."""
    if isinstance(transform, CompositeTransform):
        return [converted for step in transform.steps for converted in _create_steps(step)]
    if isinstance(transform, Affine):
        matrix = voxels.LPS_FLIP @ transform.matrix @ voxels.LPS_FLIP
        return [sitk.AffineTransform(matrix[:3, :3].ravel().tolist(), matrix[:3, 3].tolist())]
    if not isinstance(transform, Warp):
        raise InputError("this transform is not a displacement field: specify a `grid` to sample")
    # ITK's field is zero beyond its grid, so the affine part is a separate step.
    to_lps = voxels.LPS_FLIP[:3, :3] @ np.linalg.inv(transform.base.matrix[:3, :3])
    vectors = np.ascontiguousarray((transform.vectors @ to_lps.T).transpose(2, 1, 0, 3))
    field = set_itk_grid(sitk.GetImageFromArray(vectors, isVector=True), transform.grid)
    return [*_create_steps(transform.base), sitk.DisplacementFieldTransform(field)]


def _get_metadata(image: Any) -> dict[str, str]:
    return {key: image.GetMetaData(key) for key in image.GetMetaDataKeys()}


def _apply_nifti_forms(grid: Grid, metadata: Mapping[str, str]) -> tuple[Grid, tuple[str, ...]]:
    """Apply the NIfTI reader's choice of form to `grid`, unless the image has been moved."""
    header: Any = Nifti1Header()
    for key in _NIFTI_FIELDS:
        header[key] = np.array(metadata[key].split(), float).squeeze()
    pixdim = np.array([float(metadata.get(f"pixdim[{axis}]", 1)) for axis in (1, 2, 3)])
    header["pixdim"][1:4] = pixdim
    candidates = []
    for handedness in (1, -1):  # ITK doesn't report the qform's.
        header["pixdim"][0] = handedness
        candidates.append(nifti.parse_grid(header, grid.shape))
    for declared, notes in sorted(candidates, key=lambda item: item[0].forms.conflict_mm):
        if _has_affine(grid, declared.affine):
            return replace(grid, forms=declared.forms), notes
        # ITK scales a form's axes by pixdim, with its sign, and may prefer the qform.
        steps = grid.spacing * np.where(pixdim < 0, -1, 1)
        is_rescaled = np.allclose(grid.spacing, declared.forms.pixdim or grid.spacing, rtol=1e-3)
        for form in (declared.affine, declared.forms.conflicting_qform):
            if is_rescaled and form is not None and _has_affine(grid, _set_steps(form, steps)):
                return declared, notes
    if (pixdim < 0).any():
        raise InputError(
            f"its file has pixdim {pixdim.tolist()}, expected positive values, so SimpleITK may "
            "have exchanged left and right. Pass the file's path instead"
        )
    return grid, ()


def _set_steps(affine: Array, steps: Array) -> Array:
    """Return `affine` with its axes scaled to the signed lengths `steps`."""
    return np.asarray(affine * np.append(steps / np.linalg.norm(affine[:3, :3], axis=0), 1))


def _has_affine(grid: Grid, affine: Array) -> bool:
    tolerance_mm = _METADATA_TOLERANCE_VOXELS * grid.spacing.max()
    return grid.matches(Grid(grid.shape, affine), tolerance_mm)


def _parse_provenance(metadata: Mapping[str, str]) -> Provenance:
    keys = ("description", "descrip", _NIFTI_DESCRIPTION_KEY)
    description = " ".join(metadata.get(key, "") for key in keys)
    provenance = parse_records(metadata.get(METADATA_KEY, "")).merge(parse_description(description))
    if FAILED_DESCRIPTION in description:  # ITK drops the NIfTI extension that holds the verdict.
        provenance = provenance.merge(Provenance("fail"))
    if re.fullmatch(MODALITY_PATTERN, modality := metadata.get(_DICOM_MODALITY_KEY, "").strip()):
        provenance = replace(provenance, modality=modality)
    return provenance
