"""Partial-volume tissue segmentation on one scale: 0 is CSF, 1 grey and 2 white matter."""

from dataclasses import dataclass

import numpy as np

from bregma.compute import Array, parallel_map, run_concurrently
from bregma.geometry import Volume, resample, sample_volume
from bregma.geometry.filters import downsample_volume, gaussian_filter_mm, gaussian_filter_voxels
from bregma.preprocessing.atlas import Region, load_region_atlas
from bregma.preprocessing.brain_preparation import Brain
from bregma.preprocessing.ribbon import segment_ribbon

GREY_WHITE_LEVEL = 1.5
# The smoothing widths, percentiles and iteration counts are heuristic.
_LOCAL_SIGMA_MM = 9.0
_GRADIENT_SIGMA_MM = 0.6
_GRADIENT_PERCENTILE = 30
_WHITE_HALF_WIDTH = 0.4
_GREY_HALF_WIDTH = 0.5
_REFINEMENT_ITERATIONS = 3
_HISTOGRAM_BIN_COUNT = 200
_KMEANS_ITERATIONS = 30
_CSF_PERCENTILE = 4
_MAX_CSF_TO_GREY_RATIO = 0.65


@dataclass(frozen=True)
class Tissue:
    """The tissue segmentation of a `Brain`, on its grid.

    Attributes:
        scale: 0 in CSF, 1 in grey and 2 in white matter, and over 2 in brighter voxels.
        ribbon: What the surfaces follow: 0 outside the pial surface, as in dura and cerebellum, 1
            in cortex and 2 inside the white surface, with partial volumes between.
        mask: The brain mask.
        regions: Each voxel's atlas `Region`.
        midline_distance: Each voxel's signed distance in mm to the right of the template's midline.
        contrast: (white - grey) / white in the scan.
    """

    scale: Volume
    ribbon: Volume
    mask: Volume
    regions: Volume
    midline_distance: Volume
    contrast: float

    @property
    def clipped(self) -> Volume:
        """The scale, clipped at white matter's level of 2."""
        return self.scale.with_data(np.minimum(self.scale.data, 2))

    def compute_fractions(self) -> dict[str, Volume]:
        """Return the `csf`, `grey` and `white` fractions, which sum to 1 within the brain."""
        scale = self.clipped.data
        fractions = {
            "csf": np.maximum(1 - scale, 0),
            "grey": 1 - np.abs(scale - 1),
            "white": np.maximum(scale - 1, 0),
        }
        return {
            name: self.mask.with_data(fraction * self.mask.data)
            for name, fraction in fractions.items()
        }


def classify_tissue(brain: Brain) -> Tissue:
    """Map intensities to the scale, and find the cortical ribbon with the network."""
    regions, midline_distance = _resample_atlas(brain)
    ribbon, (scale, contrast) = run_concurrently(
        lambda: segment_ribbon(brain, regions), lambda: _estimate_tissue_scale(brain, regions)
    )
    return Tissue(scale, ribbon, brain.mask, regions, midline_distance, contrast)


def classify_intensities(brain: Brain) -> Tissue:
    """Return a `Tissue` whose `ribbon` is the scale, which labels the network's training data."""
    regions, midline_distance = _resample_atlas(brain)
    scale, contrast = _estimate_tissue_scale(brain, regions)
    return Tissue(scale, scale, brain.mask, regions, midline_distance, contrast)


def _resample_atlas(brain: Brain) -> tuple[Volume, Volume]:
    """Return each voxel's `Region` and its signed distance from the template's midline."""
    template_points = brain.to_template(brain.image.grid.compute_points())
    regions = sample_volume(load_region_atlas(), template_points, "nearest")
    return brain.image.with_data(regions), brain.image.with_data(template_points[..., 0])


def _estimate_tissue_scale(brain: Brain, regions: Volume) -> tuple[Volume, float]:
    """Return the scale, between local levels of pure grey and white matter, and the contrast."""
    image, mask = brain.image.data, brain.mask.data
    cerebrum = mask & (regions.data >= Region.WHITE)

    # Partial-volume voxels have high gradients, so a low gradient indicates pure tissue.
    smoothed = gaussian_filter_voxels(image, _GRADIENT_SIGMA_MM)
    x, y, z = parallel_map(lambda axis: np.square(np.gradient(smoothed, axis=axis)), range(3))
    squared_gradient = x + y + z
    purity = cerebrum / (
        1
        + np.square(
            squared_gradient / np.percentile(squared_gradient[cerebrum], _GRADIENT_PERCENTILE)
        )
    )
    csf, grey, white = estimate_class_means(image[cerebrum], purity[cerebrum])
    csf = _estimate_csf_level(image, mask & (regions.data == Region.VENTRICLE), grey)
    contrast = (white - grey) / white
    scale = _map_to_tissue_scale(image, csf, grey, white)
    for _ in range(_REFINEMENT_ITERATIONS):
        local_white = _compute_local_mean(
            brain.image, purity * _compute_class_weights(scale, 2, _WHITE_HALF_WIDTH), white
        )
        normalised = image / local_white
        ratio = _compute_local_mean(
            brain.image.with_data(normalised),
            purity * _compute_class_weights(scale, 1, _GREY_HALF_WIDTH),
            1 - contrast,
        )
        scale = _map_to_tissue_scale(normalised, csf / white, ratio, 1)
    return brain.image.with_data(scale * mask), contrast


def estimate_class_means(values: Array, weights: Array) -> tuple[float, float, float]:
    """Return the mean intensities of CSF, grey and white matter, by weighted k-means."""
    counts, edges = np.histogram(values, _HISTOGRAM_BIN_COUNT, (0, 1.3), weights=weights)
    centres, levels = (edges[1:] + edges[:-1]) / 2, np.array([0.2, np.percentile(values, 35), 1])
    for _ in range(_KMEANS_ITERATIONS):
        classes = np.abs(centres[:, None] - levels).argmin(axis=1)
        totals, sizes = (np.bincount(classes, part, 3) for part in (counts * centres, counts))
        levels = (totals + levels) / (sizes + 1)
    return float(levels[0]), float(levels[1]), float(levels[2])


def _estimate_csf_level(image: Array, ventricles: Array, grey: float) -> float:
    """Estimate CSF intensity in the ventricles, where it is pure even after tight stripping."""
    csf_level = np.percentile(image[ventricles], _CSF_PERCENTILE) if ventricles.any() else 0
    return float(min(csf_level, _MAX_CSF_TO_GREY_RATIO * grey))


def _map_to_tissue_scale(image: Array, csf: float, grey: Array | float, white: float) -> Array:
    """Map `image` piecewise linearly, so that `csf`, `grey` and `white` become 0, 1 and 2."""
    lower, upper = (image - csf) / (grey - csf), 1 + (image - grey) / (white - grey)
    return np.clip(np.where(image < grey, lower, upper), 0, 4)


def _compute_class_weights(scale: Array, level: float, half_width: float) -> Array:
    """Return the Epanechnikov kernel of `scale` about `level`."""
    return np.asarray(np.maximum(1 - np.square((scale - level) / half_width), 0))


def _compute_local_mean(image: Volume, weights: Array, prior_mean: float) -> Array:
    """Return a Gaussian-weighted local mean, which tends to `prior_mean` where weights are low."""
    total, weight = (
        gaussian_filter_mm(downsample_volume(image.with_data(part), 3.0), _LOCAL_SIGMA_MM)
        for part in (image.data * weights, weights)
    )
    mean = total.with_data((total.data + 1e-4 * prior_mean) / (weight.data + 1e-4))
    return resample(mean, onto=image.grid, fill=prior_mean).data
