"""Preprocessing of a raw T1: brain extraction, bias correction, denoising and registration."""

from dataclasses import dataclass

import numpy as np

from bregma.errors import InputError
from bregma.geometry import Grid, Transform, Volume, resample, resample_labels
from bregma.measure.background import estimate_background_level
from bregma.measure.brain_volume import MIN_BRAIN_ML, WHOLE_BRAIN_RANGE_ML
from bregma.measure.head_mask import fill_head_mask
from bregma.preprocessing.bias_field import correct_bias
from bregma.preprocessing.brain_extraction import extract_brain
from bregma.preprocessing.denoise import denoise_image
from bregma.preprocessing.template import load_mni_template
from bregma.progress import track_stage
from bregma.registration.demons import LEVELS, register_demons
from bregma.registration.exclusion import build_excluded_region, subtract_lesion
from bregma.registration.linear import register_linear

# These constants are heuristic.
WHITE_PERCENTILE = 85  # of a T1's brain, taken as the intensity of white matter
_MARGIN_MM = 6
_MAX_BOUNDARY_AREA_MM2 = 5000
_REFERENCE_PERCENTILE = 95
_MAX_RELATIVE_INTENSITY = 1.5
_LESION_MARGIN_MM = 1.5


@dataclass(frozen=True)
class Brain:
    """A preprocessed brain on a 1 mm grid, with the scan's axes reordered closest to RAS.

    Attributes:
        image: The denoised, bias-corrected T1: 0 outside `mask`, and about 1 in white matter.
        mask: The brain mask.
        to_template: The transform from its points to the MNI152 template's.
        excluded: The mask of a lesion, within which `image` is filled from the template.
    """

    image: Volume
    mask: Volume
    to_template: Transform
    excluded: Volume | None = None


def prepare_brain(
    t1: Volume, *, brain_mask: Volume | None = None, exclude: Volume | None = None
) -> Brain:
    """Extract, preprocess and register the brain of a whole-head or skull-stripped T1.

    `brain_mask` replaces the extraction. The lesion `exclude` influences no step, and is filled
    with the template's anatomy so that closed surfaces can pass through it.
    """
    t1, mask = find_brain(t1, brain_mask)
    if exclude is not None:
        exclude = build_excluded_region(exclude.as_mask(), mask, _LESION_MARGIN_MM)
        mask = subtract_lesion(mask, exclude)
    with track_stage("Removing noise and shading"):
        image, mask = _preprocess_image(t1, mask)
    with track_stage("Registering to the template"):
        template = load_mni_template()
        excluded = None if exclude is None else resample_labels(exclude, onto=image.grid)
        visible = image
        if excluded is not None:
            visible = image.with_data(np.where(excluded.data, np.float32(np.nan), image.data))
        initial = register_linear(visible, template, model="affine").transform
        warp = register_demons(visible, template, initial, levels=LEVELS[:-1], diffusion_sigma=0.7)
    if excluded is not None:
        image, mask = _fill_lesion(image, mask, excluded, warp)
    return Brain(image, mask, warp, excluded)


def find_brain(t1: Volume, brain_mask: Volume | None = None) -> tuple[Volume, Volume]:
    """Return a whole-head or stripped T1 in RAS layout with air at zero, and its brain mask."""
    with track_stage("Finding the brain"):
        t1 = t1.to_ras_layout()
        t1 = t1.with_data(t1.subtract_level(estimate_background_level(t1)))
        t1.data[np.isinf(t1.data)] = np.nan
        if brain_mask is None:
            mask = detect_stripped_mask(t1) or extract_brain(t1)
        else:
            mask = resample_labels(brain_mask.as_mask(), onto=t1.grid)
        if mask.compute_mask_ml() < MIN_BRAIN_ML:
            source = "the T1" if brain_mask is None else "within the T1, `brain_mask`"
            raise InputError(f"{source} holds no brain of at least {MIN_BRAIN_ML} mL")
    return t1, mask


def is_skull_stripped(t1: Volume) -> bool:
    """Return whether `t1` holds only a brain, on a background of zero."""
    return detect_stripped_mask(t1) is not None


def _fill_lesion(
    image: Volume, mask: Volume, excluded: Volume, to_template: Transform
) -> tuple[Volume, Volume]:
    """Return the image and the mask with the template's brain inside `excluded`."""
    template = resample(load_mni_template(), to_template, onto=image.grid).data
    template /= np.percentile(template[mask.data], WHITE_PERCENTILE)
    filled = np.where(excluded.data, template, image.data)
    return image.with_data(filled), mask.with_data(np.where(excluded.data, filled > 0, mask.data))


def detect_stripped_mask(t1: Volume) -> Volume | None:
    """Return the brain mask if `t1` is already skull-stripped, or None for a head or a slab."""
    inside = t1.data > 0
    if not 0 < t1.compute_mask_ml() <= WHOLE_BRAIN_RANGE_ML[1]:
        return None
    boundary_voxel_count = sum(np.moveaxis(inside, axis, 0)[[0, -1]].sum() for axis in range(3))
    is_slab = boundary_voxel_count * t1.grid.voxel_volume ** (2 / 3) > _MAX_BOUNDARY_AREA_MM2
    return None if is_slab else t1.with_data(fill_head_mask(inside))


def _preprocess_image(t1: Volume, mask: Volume) -> tuple[Volume, Volume]:
    """Return the normalised, bias-corrected and denoised image and its mask, at 1 mm."""
    grid = _build_millimetre_grid(mask)
    t1 = t1.crop_to_box(mask.find_bounding_box(_MARGIN_MM))
    reference_intensity = np.nanpercentile(
        resample(t1, onto=grid).data[resample_labels(mask, onto=grid).data], _REFERENCE_PERCENTILE
    )
    t1 = t1.with_data(
        np.clip(t1.data / np.float32(reference_intensity), 0, _MAX_RELATIVE_INTENSITY)
    )
    image = resample(t1, onto=grid, interpolation="cubic")
    mask = resample_labels(mask, onto=grid)
    image = denoise_image(correct_bias(image.with_data(np.maximum(image.data, 0)), mask), mask.data)
    white = np.percentile(image.data[mask.data], WHITE_PERCENTILE)
    return image.with_data(np.where(mask.data, image.data / np.float32(white), 0)), mask


def _build_millimetre_grid(mask: Volume) -> Grid:
    """Return a 1 mm grid around `mask`, which coincides with its voxels if they are 1 mm cubes."""
    box = mask.grid.crop_to_box(mask.find_bounding_box())
    u, _, vt = np.linalg.svd(box.affine[:3, :3] / box.spacing)
    axes = u @ vt
    corners = (box.corners - box.affine[:3, 3]) @ axes
    low, high = np.round(corners.min(axis=0)), np.round(corners.max(axis=0))
    centre = box.affine[:3, 3] + axes @ (low + high) / 2
    return Grid.from_centre(high - low + 1 + 2 * _MARGIN_MM, axes, centre)
