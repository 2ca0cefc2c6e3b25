"""Measures of a T1's acquisition, which use its intensities and no tissue segmentation."""

from dataclasses import dataclass

import numpy as np

from bregma.compute import Array, run_concurrently
from bregma.geometry import Volume, resample, sample_volume
from bregma.geometry.filters import downsample_volume, gaussian_filter_voxels
from bregma.geometry.morphology import compute_depth_map
from bregma.measure.background import estimate_background_level
from bregma.preprocessing.atlas import Region
from bregma.preprocessing.brain_preparation import WHITE_PERCENTILE, Brain
from bregma.preprocessing.location import describe_location, describe_mask_location
from bregma.preprocessing.resolution import compute_distinct_spacing, estimate_resolution
from bregma.preprocessing.template import load_mni_template
from bregma.preprocessing.wrap_around import find_wrapped_points

_AXIS_NAMES = ("left-right", "anterior-posterior", "inferior-superior")
_BAND_SIGMAS_MM = (0.9, 4.0)
_HYPERINTENSE_LEVEL = 1.3
_MAX_DEPTH_MM = 8  # No measure distinguishes greater depths.
# These and the limits above are heuristic.
_MIN_DEEP_WHITE_PRIOR = 0.93
_MAX_GYRAL_PRIOR = 0.7
_MIN_GYRAL_DEPTH_MM = 4
_DEVIATION_PERCENTILE = 75
_OUTLIER_PERCENTILE = 95


@dataclass(frozen=True)
class ImageQuality:
    """The resolution and the artefacts of a T1.

    `resolution_mm` is the effective FWHM along the coarsest direction, and `resolution_axis` the
    anatomical axis closest to it. `artefact_ratio` is the band-passed variation in deep white
    matter, which should be uniform, over that among the gyri: motion, ghosts and noise raise it
    towards 1. `hyperintense_ml` is the brain that is over 1.3 times as bright as white matter,
    and `wrapped_ml` the brain that wrap-around covers with scalp.
    """

    resolution_mm: float
    resolution_axis: str
    artefact_ratio: float
    artefact_location: str
    hyperintense_ml: float
    hyperintense_location: str
    wrapped_ml: float
    wrapped_location: str


def measure_image_quality(t1: Volume, brain: Brain, regions: Volume) -> ImageQuality:
    """Measure the raw `t1` within the brain, given each voxel's atlas `Region`."""
    grid, mask = brain.image.grid, brain.mask.data
    image, depth_mm = run_concurrently(
        lambda: _resample_raw_image(t1, brain.mask),
        lambda: compute_depth_map(brain.mask, _MAX_DEPTH_MM),
    )
    to_template = brain.to_template.linear
    (resolution_mm, direction), (artefact_ratio, artefact_voxels) = run_concurrently(
        lambda: estimate_resolution(image, mask, depth_mm),
        lambda: _measure_artefacts(image.data, *_select_regions(brain, regions, depth_mm), mask),
    )
    if (spacing := compute_distinct_spacing(t1)).max() > resolution_mm:
        resolution_mm, direction = float(spacing.max()), t1.grid.affine[:3, spacing.argmax()]

    # The rim is left out, as a mask may include some marrow or fat.
    hyperintense = Volume((depth_mm > 3) & (brain.image.data > _HYPERINTENSE_LEVEL), grid)
    wrapped = find_wrapped_points(t1, grid.to_world(2 * np.argwhere(mask[::2, ::2, ::2])))
    return ImageQuality(
        resolution_mm,
        _AXIS_NAMES[np.abs(to_template.matrix[:3, :3] @ direction).argmax()],
        artefact_ratio,
        describe_location(to_template(grid.to_world(artefact_voxels))),
        hyperintense.compute_mask_ml(),
        describe_mask_location(hyperintense, to_template),
        len(wrapped) * 2**3 / 1000,
        describe_location(to_template(wrapped)),
    )


def _resample_raw_image(t1: Volume, mask: Volume) -> Volume:
    """Return `t1` on the grid of the brain `mask`, with air at 0 and white matter at about 1."""
    background = estimate_background_level(t1)
    cropped = t1.crop_to_box(t1.grid.find_enclosing_box(mask.grid.corners))
    cropped = cropped.with_data(cropped.subtract_level(background))
    raw = resample(cropped, onto=mask.grid, interpolation="cubic").data
    raw /= max(np.percentile(raw[mask.data], WHITE_PERCENTILE), np.float32(1e-30))
    return Volume(raw, mask.grid)


def _select_regions(brain: Brain, regions: Volume, depth_mm: Array) -> tuple[Array, Array]:
    """Return the masks of deep white matter and of the gyri."""
    cerebrum = brain.mask.data & (regions.data >= Region.WHITE)
    if brain.excluded is not None:
        cerebrum &= ~brain.excluded.data
    prior = np.zeros(cerebrum.shape, np.float32)
    prior[cerebrum] = sample_volume(
        downsample_volume(load_mni_template("wm"), 3.0),
        brain.to_template(
            regions.grid.compute_points().reshape(-1, 3).compress(cerebrum.ravel(), 0)
        ),
    )
    is_gyral = cerebrum & (prior < _MAX_GYRAL_PRIOR) & (depth_mm > _MIN_GYRAL_DEPTH_MM)
    return prior > _MIN_DEEP_WHITE_PRIOR, is_gyral


def _measure_artefacts(image: Array, white: Array, gyri: Array, mask: Array) -> tuple[float, Array]:
    """Return the artefact ratio, and the indices of the white matter voxels that deviate most."""
    if not white.any() or not gyri.any():
        return 1.0, np.argwhere(white)
    fine_sigma, coarse_sigma = _BAND_SIGMAS_MM
    smoothed = gaussian_filter_voxels(image * mask, fine_sigma) / (
        gaussian_filter_voxels(mask, fine_sigma) + 1e-9
    )

    def compute_deviations(region: Array, support: Array) -> Array:
        total, weight = (
            gaussian_filter_voxels(part, coarse_sigma)[region]
            for part in (smoothed * support, support)
        )
        return np.asarray(np.abs(smoothed[region] * weight / (total + 1e-9) - 1))

    in_white, in_gyri = compute_deviations(white, white), compute_deviations(gyri, mask)
    # A percentile ignores white matter lesions, and still sees a ghost that crosses part of it.
    artefact, structure = (
        np.percentile(in_white, _DEVIATION_PERCENTILE),
        np.percentile(in_gyri, _DEVIATION_PERCENTILE),
    )
    outlier_voxels = np.argwhere(white)[in_white > np.percentile(in_white, _OUTLIER_PERCENTILE)]
    return float(artefact / max(structure, 1e-6)), outlier_voxels
