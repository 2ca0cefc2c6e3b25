"""Diffeomorphic Demons: dense deformable registration of two scans with similar contrast.

References:
    Thirion, Image matching as a diffusion process, Medical Image Analysis, 1998.
    Vercauteren et al., Diffeomorphic demons, NeuroImage, 2009.
"""

from collections.abc import Sequence

import numpy as np

from bregma.compute import Array
from bregma.errors import InputError
from bregma.geometry import (
    IDENTITY,
    Affine,
    Grid,
    Transform,
    Volume,
    Warp,
    resample,
    resample_labels,
)
from bregma.geometry.aligned_resampling import build_linear_matrix
from bregma.geometry.filters import downsample_volume, filter_axes
from bregma.geometry.morphology import fill_from_nearest
from bregma.registration.demons_iteration import DemonsSolver, Metric
from bregma.registration.unfolding import compute_cell_jacobians, unfold_field

Level = tuple[float, int]

# These constants are heuristic.
LEVELS: tuple[Level, ...] = ((6.0, 30), (4.0, 30), (2.5, 30), (1.5, 20), (1.0, 8))
_MARGIN_MM = 6.0
_MIN_JACOBIAN = 0.05
_SSD_INTENSITY_RANGE = 200.0  # large enough that the damping is negligible at edges
_MIN_MASK_FRACTION = 0.1
_RANGE_PERCENTILES, _RANGE_STRIDE = (0.5, 99.5), 7
_LNCC_CLIP_RANGE, _SSD_CLIP_RANGE = (-0.5, 1.5), (-2, 3)  # in units of the robust range


def register_demons(
    fixed: Volume,
    moving: Volume,
    start: Transform,
    *,
    metric: Metric = "lncc",
    fixed_mask: Volume | None = None,
    excluded: Volume | None = None,
    levels: Sequence[Level] = LEVELS,
    fluid_sigma: float = 1.5,
    diffusion_sigma: float = 0.55,
) -> Transform:
    """Refine the transform `start` by a fold-free deformation.

    The `metric` `lncc` is local normalised cross-correlation, which is invariant to bias fields and
    scale. `ssd` is the sum of squared differences, for images on one intensity scale. Only voxels
    in `fixed_mask` contribute forces. `excluded` is a mask in the moving space that contributes
    none wherever the field moves it. `levels` holds each level's spacing in mm and iteration count,
    coarse to fine. `fluid_sigma` smooths each update and `diffusion_sigma` the total field, both in
    the level's voxels.
    """
    grid = _create_working_grid(fixed, fixed_mask, levels)
    exclusion = None
    if excluded is not None:
        # Smoothing and interpolation would spread the excluded intensities.
        is_included = ~resample_labels(excluded, onto=moving.grid).data
        moving = moving.with_data(fill_from_nearest(moving.data, is_included, moving.grid.spacing))
        exclusion = resample(excluded, start, onto=grid)
    target = resample(fixed, onto=grid, fill=np.nan)
    source = resample(moving, start, onto=grid, fill=np.nan)
    valid_mask = np.isfinite(target.data) & np.isfinite(source.data)
    if fixed_mask is not None:
        valid_mask &= resample(fixed_mask.as_mask(), onto=grid).data > _MIN_MASK_FRACTION
    if not valid_mask.any():
        raise InputError("the fixed and moving scans don't overlap under the initial transform")
    target, source = _fill_missing(target), _fill_missing(source)
    if metric == "lncc":
        target, source = _normalise_range(target, valid_mask), _normalise_range(source, valid_mask)
    else:
        target, source = _normalise_jointly(target, source, valid_mask)
    images = (target, source, target.with_data(valid_mask.astype(np.float32)))

    field, field_grid = np.zeros((3, 1, 1, 1), np.float32), Grid.from_centre(1, 1)
    for spacing, iterations in levels:
        fixed_level, moving_level, weight = (downsample_volume(image, spacing) for image in images)
        field, field_grid = _resample_field(field, field_grid, fixed_level.grid), fixed_level.grid
        exclusion_level = None if exclusion is None else downsample_volume(exclusion, spacing).data
        solver = DemonsSolver(
            fixed_level.data,
            moving_level.data,
            weight.data,
            exclusion_level,
            metric,
            fluid_sigma,
            diffusion_sigma,
        )
        for _ in range(iterations):
            solver.update_field(field)
        del solver  # Its buffers are four times the size of the field.
        vectors = unfold_field(np.moveaxis(field, 0, -1), compute_cell_jacobians, _MIN_JACOBIAN)
        field = np.moveaxis(vectors, -1, 0)
    base = start if isinstance(start, Affine) else IDENTITY
    steps = (base.matrix @ field_grid.affine)[:3, :3].astype(np.float32)
    warp = Warp(np.tensordot(field, steps, (0, 1)), field_grid, base)
    return warp if base is start else start @ warp


def _resample_field(field: Array, source: Grid, target: Grid) -> Array:
    """Interpolate `field` linearly between two isotropic grids with the same axes and centre."""
    ratio = target.spacing[0] / source.spacing[0]
    matrices: list[Array | None] = [None]
    for old_size, new_size in zip(source.shape, target.shape, strict=True):
        positions = (old_size - 1) / 2 + ratio * (np.arange(new_size) - (new_size - 1) / 2)
        matrices.append(build_linear_matrix(positions, old_size))
    return filter_axes(field / np.float32(ratio), matrices)


def _create_working_grid(fixed: Volume, mask: Volume | None, levels: Sequence[Level]) -> Grid:
    """Return a grid that covers `mask`, or the foreground of `fixed` if `mask` is None."""
    if mask is None:
        mask = fixed.with_data(fixed.data > np.nanmin(fixed.data))
    corners = mask.grid.crop_to_box(mask.find_bounding_box()).corners
    # The margin gives every axis at least two voxels at the coarsest level.
    return Grid.from_points(corners, levels[-1][0], max(_MARGIN_MM, levels[0][0]))


def _fill_missing(image: Volume) -> Volume:
    return image.with_data(fill_from_nearest(image.data, np.isfinite(image.data)))


def _normalise_range(image: Volume, inside: Array) -> Volume:
    low, span = _compute_robust_range(image, inside)
    return image.with_data(np.clip(image.subtract_level(low) / span, *_LNCC_CLIP_RANGE))


def _normalise_jointly(fixed: Volume, moving: Volume, inside: Array) -> list[Volume]:
    """Scale both images by the robust range of `fixed`, so the step size is unit-independent."""
    low, span = _compute_robust_range(fixed, inside)
    return [
        image.with_data(
            _SSD_INTENSITY_RANGE * np.clip(image.subtract_level(low) / span, *_SSD_CLIP_RANGE)
        )
        for image in (fixed, moving)
    ]


def _compute_robust_range(image: Volume, inside: Array) -> tuple[float, float]:
    """Return the low percentile of `image` within `inside`, and the span to the high one."""
    low, high = np.percentile(image.data[inside][::_RANGE_STRIDE], _RANGE_PERCENTILES).astype(
        image.data.dtype
    )
    return float(low), float(max(high - low, 1e-20))
