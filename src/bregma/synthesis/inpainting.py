"""The default synthesis: the shifted MRI, with the resection inpainted by fixed rules."""

from dataclasses import dataclass

import numpy as np

from bregma.compute import Array
from bregma.geometry import Transform, Volume, resample
from bregma.geometry.filters import gaussian_filter_mm
from bregma.geometry.morphology import compute_depth_map
from bregma.synthesis.registered_pair import RegisteredPair
from bregma.ultrasound.head_field import crop_to_field_of_view

# These constants are heuristic. Intensities are CSF fractions: 0 for tissue and 1 for CSF.
_EDGE_SIGMA_MM = 0.35
# Ultrasound can't tell clot, haemostat and air apart, so all get one intensity, with a large SD.
_DEBRIS_INTENSITY, _DEBRIS_SD, _FLUID_SD, _NOISE_SD = 0.5, 0.4, 0.1, 0.03
_DEBRIS_ECHO_RANGE = (0.5, 1.0)  # relative to the sweep's median
_NEAR_FIELD_MM = 3.0
# The probability that tissue is gone where it is copied: in anechoic tissue, and at the wall.
_UNCERTAIN_PROBABILITY, _WALL_SIGMA_MM = 0.3, 1.5
_ERROR_SD_PER_BOUND = 0.3  # The per-axis SD of the registration error, over its stated bound.
_HALF_CONFIDENCE_SD = 0.25


@dataclass(frozen=True)
class SyntheticImage:
    """A synthetic MRI over the sweep, in the real MRI's intensities.

    The output is `weight` times `content`, plus the rest of the real MRI. `image` is that output on
    the grid of `content`. `deviation` is its estimated standard deviation.
    """

    image: Volume
    content: Volume
    weight: Volume
    confidence: Volume
    deviation: Volume


def inpaint_resection(
    pair: RegisteredPair, mri: Volume, transform: Transform, error_bound_mm: float
) -> SyntheticImage:
    """Replace the probable cavity by its contents, and copy `mri` under `transform` elsewhere.

    The variance is that of the contents where they are drawn. Where the MRI is copied, it comes
    from a registration error of up to `error_bound_mm`, and from tissue that may be gone.
    """
    levels, removed = pair.levels, pair.change.extent
    contrast = levels.fluid - levels.tissue
    weight = np.maximum(gaussian_filter_mm(removed, _EDGE_SIGMA_MM).data, removed.data)
    debris = _compute_debris_fraction(pair) if removed.data.any() else np.zeros_like(weight)
    content = removed.with_data(levels.fluid - debris * (1 - _DEBRIS_INTENSITY) * contrast)
    cropped = crop_to_field_of_view(mri, transform, removed.grid)
    copied = resample(cropped, transform, onto=removed.grid, antialias=False).data
    image = removed.with_data(copied + weight * (content.data - copied))

    grid, inside = pair.mri.grid, pair.echoes.inside.data
    tissue = pair.mri.with_data(
        levels.compute_csf_fraction(levels.denormalise_intensities(pair.mri.data))
    )
    coarse_weight, coarse_debris, uncertain = (
        resample(removed.with_data(values), onto=grid).data
        for values in (weight, debris, pair.change.uncertain.data)
    )
    near_wall = gaussian_filter_mm(tissue.with_data(coarse_weight), _WALL_SIGMA_MM).data
    probability = np.maximum(_UNCERTAIN_PROBABILITY * uncertain, near_wall)
    copy_variance = _compute_shift_variance(tissue, _ERROR_SD_PER_BOUND * error_bound_mm)
    copy_variance += _NOISE_SD**2 + probability * (1 - tissue.data) ** 2
    content_variance = _FLUID_SD**2 + coarse_debris * _DEBRIS_SD**2
    content_variance += (1 - near_wall) * (1 - tissue.data) ** 2 / 2
    variance = copy_variance + coarse_weight * (content_variance - copy_variance)
    # Beyond the MRI there is nothing to copy, so the error can be the whole contrast.
    sd = np.sqrt(np.nan_to_num(variance, nan=1.0).clip(0))
    confidence = inside / (1 + (sd / _HALF_CONFIDENCE_SD) ** 2)
    return SyntheticImage(
        image,
        content,
        removed.with_data(weight),
        tissue.with_data(confidence.astype(np.float32)),
        tissue.with_data((sd * abs(contrast) * inside).astype(np.float32)),
    )


def _compute_debris_fraction(pair: RegisteredPair) -> Array:
    """Return 1 for echogenic voxels well inside the cavity, and 0 for anechoic fluid."""
    removed, (low, high) = pair.change.extent, _DEBRIS_ECHO_RANGE
    box = removed.find_bounding_box(_NEAR_FIELD_MM + 1)
    echo = np.nan_to_num(gaussian_filter_mm(pair.fine.image.crop_to_box(box), _EDGE_SIGMA_MM).data)
    # The wall's own echo and the probe's reverberation are not debris.
    is_interior = (compute_depth_map(removed.crop_to_box(box)) > 1) & (
        compute_depth_map(pair.fine.inside.crop_to_box(box)) > _NEAR_FIELD_MM
    )
    fraction = np.zeros(removed.grid.shape, np.float32)
    fraction[box] = np.clip((echo - low) / (high - low), 0, 1) * is_interior
    return fraction


def _compute_shift_variance(image: Volume, sigma_mm: float) -> Array:
    """Return the mean squared change of `image` under a Gaussian displacement of `sigma_mm`."""
    mean, mean_square = (
        gaussian_filter_mm(image.with_data(image.data**power), sigma_mm).data for power in (1, 2)
    )
    return np.asarray(mean_square - 2 * mean * image.data + image.data**2)
