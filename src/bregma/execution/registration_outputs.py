"""The files that `register` and `normalise` share: the transform, its inverse and the lesion."""

import numpy as np

from bregma.execution.run_context import RunContext
from bregma.geometry import Affine, Grid, Transform, Volume, resample_labels
from bregma.io.transforms import write_transform
from bregma.progress import track_stage

# Heuristic limits on the grid of the inverse field and on its interpolation error.
_MIN_INVERSION_SPACING_MM, _MAX_FIELD_SPACING_MM = 0.65, 1.25
_INVERSE_TOLERANCE_MM = 0.08
_THICK_SLICE_SPACING_MM = 1.0
_RESIDUAL_SAMPLE_COUNT = 1_000_000


def save_transform_files(run: RunContext, transform: Transform, fixed: Grid, moving: Grid) -> None:
    """Save transform.mat, or else transform.nii.gz on `fixed` and inverse.nii.gz on `moving`."""
    if isinstance(transform, Affine):
        run.save("transform.mat", transform)
        return
    _save_field(run, "transform.nii.gz", transform, fixed)
    spacing = moving.spacing
    inverse_grid = moving.with_spacing(
        np.where(spacing > _MAX_FIELD_SPACING_MM, _THICK_SLICE_SPACING_MM, spacing)
    )
    with track_stage("Inverting"):
        _save_field(
            run, "inverse.nii.gz", approximate_inverse(transform, inverse_grid), inverse_grid
        )


def _save_field(run: RunContext, name: str, transform: Transform, grid: Grid) -> None:
    """Save `transform` on `grid`, which the writer evaluates slab by slab to bound its memory."""
    run.save_with_provenance(
        name,
        lambda path, provenance: write_transform(
            transform.inherit_provenance(provenance), path, fixed=grid
        ),
    )


def save_lesion(run: RunContext, lesion: Volume | None, transform: Transform, fixed: Grid) -> None:
    """Save the excluded mask `lesion`, if there is one, on the grid `fixed`."""
    if lesion is not None:
        run.save("lesion.nii.gz", resample_labels(lesion, transform, onto=fixed))


def approximate_inverse(transform: Transform, grid: Grid) -> Transform:
    """Return the inverse of `transform`, or a faster substitute that is accurate on `grid`."""
    inverse = transform.inverse()
    if grid.voxel_volume >= _MIN_INVERSION_SPACING_MM**3 / 2:
        return inverse
    # Inversion is slow, so a fine grid is interpolated if the sampled residual is small.
    coarse = inverse.to_warp(grid.with_spacing(_MIN_INVERSION_SPACING_MM))
    points = grid.crop_to_box(grid.get_strided_box(_RESIDUAL_SAMPLE_COUNT)).compute_points()
    residual_mm = np.linalg.norm(transform(coarse(points)) - points, axis=-1).max()
    return coarse if residual_mm < _INVERSE_TOLERANCE_MM else inverse
