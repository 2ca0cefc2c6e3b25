"""ITK's transform files, as ANTs, SimpleITK and 3D Slicer read and write them."""

import tempfile
from functools import reduce
from io import BytesIO
from operator import matmul
from pathlib import Path
from typing import Any

import numpy as np

from bregma.errors import InputError
from bregma.geometry import Affine, Grid, Transform, Warp
from bregma.io import voxels
from bregma.io.itk_centre import decode_centre, encode_centre
from bregma.io.itk_listings import TransformParameters, parse_matlab, parse_text
from bregma.io.provenance import METADATA_KEY, format_record, parse_records

_SPLINE_SAMPLING_MM, _MAX_SAMPLES_PER_KNOT = 1.0, 64  # Heuristic.


def detect_suffix(prefix: bytes) -> str | None:
    """Return the ITK suffix for a file that starts with `prefix`, or None for other formats."""
    if prefix.startswith(b"\x89HDF"):
        return ".h5"
    if b"Transform" in prefix[20:80] and b"\0" in prefix[:20]:
        return ".mat"
    return ".tfm" if b"Insight Transform File" in prefix or b"Transform:" in prefix else None


def read_transform(path: Path, suffix: str) -> Transform:
    """Read a linear transform, a displacement field, a B-spline, or a composite of those."""
    contents = path.read_bytes()
    if suffix == ".h5":
        return _load_transform(contents, suffix).inherit_provenance(parse_records(contents))
    if suffix == ".mat":
        steps = parse_matlab(contents)
    else:
        steps = parse_text(path.read_text("utf-8-sig", "replace"))
    transform: Transform = reduce(
        matmul, (_load_transform(step.to_text().encode(), ".tfm") for step in steps)
    )
    centres = (decode_centre(step.fixed) for step in steps)
    return transform.inherit_provenance(parse_records(contents), *centres)


def write_affine(transform: Affine, path: Path) -> None:
    """Write MATLAB binary for .mat, HDF5 for .h5, and text for any other suffix."""
    matrix = voxels.LPS_FLIP @ transform.matrix @ voxels.LPS_FLIP
    parameters = np.append(matrix[:3, :3], matrix[:3, 3])
    affine_parameters = TransformParameters("AffineTransform_double_3_3", parameters, np.zeros(3))
    record = format_record(transform.provenance)
    if path.suffix == ".mat":
        path.write_bytes(
            affine_parameters._replace(fixed=encode_centre(transform.provenance)).to_matlab()
        )
    elif path.suffix == ".h5":
        path.write_bytes(_encode_hdf5(affine_parameters, record))
    else:
        path.write_text(affine_parameters.to_text(record))


def _encode_hdf5(affine_parameters: TransformParameters, record: str) -> bytes:
    """Build ITK's layout in memory, since HDF5 crashes the process if a write to disk fails."""
    import h5py

    with h5py.File(buffer := BytesIO(), "w") as file:
        group = file.create_group("TransformGroup/0")
        group.create_dataset(
            "TransformType", data=[affine_parameters.kind], dtype=h5py.string_dtype("ascii")
        )
        group["TransformParameters"] = affine_parameters.parameters
        group["TransformFixedParameters"] = affine_parameters.fixed
        if record:
            file.attrs[METADATA_KEY] = np.bytes_(record)
    return buffer.getvalue()


def _load_transform(contents: bytes, suffix: str) -> Transform:
    import SimpleITK as sitk

    with tempfile.TemporaryDirectory() as directory:  # ITK needs a file with the right suffix.
        (copy := Path(directory, f"transform{suffix}")).write_bytes(contents)
        return convert_from_simpleitk(sitk.ReadTransform(str(copy)))


def convert_from_simpleitk(stored: Any) -> Transform:
    """Convert a SimpleITK transform, sampling a B-spline as a displacement field."""
    import SimpleITK as sitk

    from bregma.io.itk_images import get_itk_grid

    if stored.GetDimension() != 3:
        raise InputError(f"expected a 3D transform, received a {stored.GetDimension()}D one")
    if stored.IsLinear():
        origin, *axis_points = np.array(
            [stored.TransformPoint(p) for p in np.eye(4, 3, -1).tolist()]
        )
        in_lps = Affine.from_linear((0, 0, 0), (axis_points - origin).T, origin)
        return Affine(voxels.LPS_FLIP @ in_lps.matrix @ voxels.LPS_FLIP)
    stored = stored.Downcast()
    if isinstance(stored, sitk.CompositeTransform):
        steps = map(stored.GetNthTransform, range(stored.GetNumberOfTransforms()))
        return reduce(matmul, map(convert_from_simpleitk, steps))
    if isinstance(stored, sitk.BSplineTransform):
        field = _sample_bspline(stored, get_itk_grid(stored.GetCoefficientImages()[0]))
    else:
        field = stored.GetDisplacementField()
    vectors = (
        sitk.GetArrayViewFromImage(field).transpose(2, 1, 0, 3) * voxels.LPS_FLIP.diagonal()[:3]
    )
    return Warp.from_displacements(vectors, get_itk_grid(field))


def _sample_bspline(spline: Any, knots: Grid) -> Any:
    """Return a B-spline as a displacement field over its transform domain."""
    import SimpleITK as sitk

    extent = np.array(spline.GetTransformDomainPhysicalDimensions())
    # Knots that are metres apart need no more samples than those of a head.
    shape = np.ceil(extent / np.maximum(_SPLINE_SAMPLING_MM, knots.spacing / _MAX_SAMPLES_PER_KNOT))
    voxels.check_size((*shape.astype(int), 3))
    steps = knots.affine[:3, :3] / knots.spacing * extent / shape
    grid = Grid.from_centre(shape, steps, knots.centre)
    origin = (voxels.LPS_FLIP @ grid.affine)[:3, 3].tolist()
    direction = spline.GetTransformDomainDirection()
    return sitk.TransformToDisplacementField(
        spline, sitk.sitkVectorFloat32, grid.shape, origin, grid.spacing.tolist(), direction
    )
