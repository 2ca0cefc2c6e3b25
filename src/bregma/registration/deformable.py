"""Deformable registration of two head scans, after a linear fit."""

import numpy as np

from bregma.geometry import (
    IDENTITY,
    Affine,
    Grid,
    Transform,
    Volume,
    resample,
    resample_labels,
    sample_volume,
)
from bregma.geometry.filters import downsample_volume, gaussian_filter_voxels
from bregma.geometry.morphology import dilate_mask, erode_mask
from bregma.measure.background import MAX_PADDING_INTENSITY
from bregma.registration.bspline import RegularisationWeights, register_bspline
from bregma.registration.demons import register_demons
from bregma.registration.linear import LinearFit, compute_finest_spacing
from bregma.registration.mind_ssc import MindDescriptors, compute_mind_descriptors
from bregma.registration.pyramid import Pyramid, sample_mask_points
from bregma.registration.resolution_matching import is_low_resolution, match_resolutions
from bregma.types import DeformableMetric

# These constants are heuristic. Sign agreement is the mean product of the signs of the two
# high-pass filtered scans.
_MIN_SIGN_AGREEMENT = 0.25
_REGULARISATION = RegularisationWeights(bending=10.0, strain=0.02, volume=0.02)
# A PET has no detail to support a finer deformation, and its apparent surface is biased. These
# were set on three simulated PETs, with and without a known deformation.
_LOW_RESOLUTION_REGULARISATION = RegularisationWeights(bending=300.0, strain=0.2, volume=2.0)
_LOW_RESOLUTION_SPACING, _LOW_RESOLUTION_DEPTH = 1.7, 12.0
# Lengths are in units of the pyramids' finest spacing. The margin covers an affine's error, and
# ends within the skull.
_SCALP_DEPTH, _STRIPPING_MARGIN = 6.0, 2.0
_STRIPPED_FRACTION = 0.8  # of one scan's scalp that is zero in the other
_CONTRAST_SPACING, _INTERIOR_DEPTH, _CONTROL_SPACING = 3, 10, 8  # in the same unit
_MIN_TISSUE_QUANTILE = 0.4
_HIGH_PASS_SIGMA = 2.5  # in voxels
_EXTENT_SAMPLE_COUNT, _SCALP_SAMPLE_COUNT = 20_000, 2000
_MAX_DENSE_VOXEL_COUNT = 25_000_000  # A field of 300 MB, which is a head at 0.7 mm.


def limit_grid_size(grid: Grid) -> Grid:
    """Return `grid`, or a coarser grid of the same extent if a field on it would be too large."""
    if grid.size <= _MAX_DENSE_VOXEL_COUNT:
        return grid
    min_spacing = np.cbrt(grid.voxel_volume * grid.size / _MAX_DENSE_VOXEL_COUNT)
    return grid.with_spacing(np.maximum(grid.spacing, min_spacing))


def choose_metric(fit: LinearFit) -> DeformableMetric:
    """Return `lncc` if the scans have the same tissue contrast, and otherwise `mind`.

    Only bright tissue in the head's interior is compared. A T1 and a FLAIR agree on scalp, skull
    and CSF, whose contrast is the strongest, but have inverted grey-white contrast. A scan of low
    resolution always gets `mind`, because Demons would fit its noise.
    """
    if any(map(is_low_resolution, (fit.scans.fixed, fit.scans.moving))):
        return "mind"
    finest_spacing = fit.scans.fixed.finest_spacing
    fixed, moving = (
        scan.get_level(_CONTRAST_SPACING * finest_spacing)
        for scan in (fit.scans.fixed, fit.scans.moving)
    )
    images = [fixed.data, resample(moving, fit.transform, onto=fixed.grid, fill=np.nan).data]
    interior = (
        resample(
            erode_mask(fit.scans.fixed.head, _INTERIOR_DEPTH * finest_spacing), onto=fixed.grid
        ).data
        > 0.5
    )
    interior &= np.isfinite(images[0] + images[1])
    if not interior.any():
        return "mind"
    tissue = np.all(
        [
            interior,
            *(image > np.quantile(image[interior], _MIN_TISSUE_QUANTILE) for image in images),
        ],
        axis=0,
    )
    weight = gaussian_filter_voxels(tissue, _HIGH_PASS_SIGMA)[tissue]
    fixed_detail, moving_detail = (
        image[tissue]
        - gaussian_filter_voxels(np.where(tissue, image, 0), _HIGH_PASS_SIGMA)[tissue] / weight
        for image in images
    )
    return (
        "lncc"
        if np.sign(fixed_detail * moving_detail).sum() > _MIN_SIGN_AGREEMENT * len(fixed_detail)
        else "mind"
    )


def register_deformable(
    fixed: Volume,
    moving: Volume,
    fit: LinearFit,
    metric: DeformableMetric,
    fixed_mask: Volume | None = None,
    moving_mask: Volume | None = None,
    excluded: Volume | None = None,
) -> Transform:
    """Refine a linear fit by B-splines with MIND-SSC, or by Demons with either other metric.

    `excluded` is a region of `moving` that the pyramid in `fit` already omits.
    """
    scans = fit.scans
    if metric != "mind":
        fixed, moving = _limit_scan_size(fixed), _limit_scan_size(moving)
        region = scans.fixed.dilated_head if fixed_mask is None else fixed_mask
        source = moving if moving_mask is None else _apply_mask(moving, moving_mask)
        target = _match_stripping(fixed, scans.fixed, scans.moving, fit.transform)
        source = _match_stripping(source, scans.moving, scans.fixed, fit.transform.inverse())
        return register_demons(
            target, source, fit.transform, metric=metric, fixed_mask=region, excluded=excluded
        )

    points = sample_mask_points(scans.fixed.dilated_head, _EXTENT_SAMPLE_COUNT)
    spacing = scans.fixed.finest_spacing
    # With a small moving scan, the spacing is too fine to hold the whole fixed head in memory.
    is_crop = spacing < compute_finest_spacing(np.ptp(points, axis=0).max())
    if is_crop:
        points = fit.transform.inverse()(
            sample_mask_points(scans.moving.dilated_head, _EXTENT_SAMPLE_COUNT)
        )
    levels, region, regularisation = (
        match_resolutions(scans),
        scans.fixed.dilated_head,
        _REGULARISATION,
    )
    if levels.is_low_resolution:
        interior = erode_mask(scans.fixed.head, _LOW_RESOLUTION_DEPTH * spacing)
        region = interior if interior.data.any() else region
        spacing, regularisation = _LOW_RESOLUTION_SPACING * spacing, _LOW_RESOLUTION_REGULARISATION
    grid = Grid.from_points(points, spacing)

    def compute_descriptors(level: Volume, transform: Transform) -> MindDescriptors:
        image = resample(level, transform, onto=grid, fill=np.nan)
        return compute_mind_descriptors(image, noise_factor=1.0)

    head = resample(region, onto=grid).data > 0.5
    if is_crop:
        head &= compute_descriptors(levels.moving, fit.transform).inside.data
    return register_bspline(
        compute_descriptors(levels.fixed, IDENTITY).apply_mask(head),
        lambda transform: compute_descriptors(levels.moving, transform),
        fit.transform,
        regularisation,
        spacing=_CONTROL_SPACING * spacing,
    )


def _limit_scan_size(scan: Volume) -> Volume:
    grid = limit_grid_size(scan.grid)
    return scan if grid is scan.grid else downsample_volume(scan, grid.spacing)


def _match_stripping(image: Volume, scan: Pyramid, other: Pyramid, to_other: Affine) -> Volume:
    """Remove the scalp from `image` if `other` is skull-stripped, so it can't match that edge."""
    scalp = scan.head.with_data(
        scan.head.data & ~erode_mask(scan.head, _SCALP_DEPTH * scan.finest_spacing).data
    )
    if not scalp.data.any():
        return image
    level = other.get_level(other.finest_spacing)
    values = sample_volume(
        level, to_other(sample_mask_points(scalp, _SCALP_SAMPLE_COUNT)), fill=np.nan
    )
    if (values < MAX_PADDING_INTENSITY).sum() <= _STRIPPED_FRACTION * np.isfinite(values).sum():
        return image
    brain = dilate_mask(
        level.with_data(level.data >= MAX_PADDING_INTENSITY),
        _STRIPPING_MARGIN * scan.finest_spacing,
    )
    is_kept = resample(brain, to_other, onto=image.grid, antialias=False).data > 0.5
    return image.with_data(np.where(is_kept, image.data, np.nanmin(image.data)))


def _apply_mask(image: Volume, mask: Volume) -> Volume:
    """Return `image` with NaN outside `mask`."""
    inside = resample_labels(mask.as_mask(), onto=image.grid).data
    return image.with_data(np.where(inside, image.data, np.nan))
