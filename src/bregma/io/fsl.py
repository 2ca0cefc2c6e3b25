"""FSL's scaled-voxel coordinates, and the conversion of FNIRT fields to RAS."""

import numpy as np

from bregma.compute import Array
from bregma.errors import InputError
from bregma.geometry import Affine, Grid

# Admits a uniform scale of 0.72 to 1.55 in either convention, which covers any pair of heads.
_MAX_DISTORTION_RATIO = 0.75
_MAX_FIT_POINTS = 4096  # Heuristic: the sample size for the linear fit.
_MIN_DETERMINANT = 1e-9  # Excludes singular and mirroring linear parts.


def compute_ras_to_fsl(grid: Grid) -> Affine:
    """Return the map to voxel indices times pixdim, with x flipped in a right-handed grid."""
    spacing = grid.forms.pixdim or grid.spacing
    scaled = np.diag([*spacing, 1])
    if np.linalg.det(grid.affine) > 0:
        scaled[0] = (-spacing[0], 0, 0, spacing[0] * (grid.shape[0] - 1))
    return Affine(scaled @ grid.inverse_affine)


def convert_fnirt_vectors(vectors: Array, grid: Grid, moving: Grid) -> Array:
    """Return RAS displacements for a relative or absolute field on the reference `grid`."""
    to_fsl, to_ras = compute_ras_to_fsl(grid), compute_ras_to_fsl(moving).inverse()
    box = grid.get_strided_box(_MAX_FIT_POINTS)
    is_relative = _is_relative(to_fsl(grid.crop_to_box(box).compute_points()), vectors[box])
    return grid.evaluate_vector_field(
        lambda points, box: to_ras(vectors[box] + (to_fsl(points) if is_relative else 0)) - points
    )


def _is_relative(points: Array, vectors: Array) -> bool:
    """Choose the convention whose linear part is nearer a rotation; the header states neither."""
    points, vectors = points.reshape(-1, 3), vectors.reshape(-1, 3)
    slope = np.linalg.lstsq(points - points.mean(axis=0), vectors, rcond=None)[0]
    relative, absolute = (
        np.abs(np.log(np.linalg.svd(matrix, compute_uv=False))).max()
        if np.linalg.det(matrix) > _MIN_DETERMINANT
        else np.inf
        for matrix in (slope + np.eye(3), slope)
    )
    if not min(relative, absolute) < _MAX_DISTORTION_RATIO * max(relative, absolute):
        raise InputError("the field's values fit FSL's relative and absolute conventions equally")
    return bool(relative < absolute)
