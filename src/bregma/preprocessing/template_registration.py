"""Registration of a T1's brain to a template's, independently of how either was skull-stripped."""

from dataclasses import dataclass

import numpy as np

from bregma.geometry import Affine, Transform, Volume, resample_labels
from bregma.geometry.filters import downsample_volume
from bregma.preprocessing.brain_preparation import WHITE_PERCENTILE, find_brain
from bregma.preprocessing.template import load_mni_template
from bregma.registration.demons import Level, register_demons
from bregma.registration.exclusion import subtract_lesion
from bregma.registration.linear import register_linear

# Set on subjects 1006 to 1008 of the labelled scans. Less diffusion raises their Dice slightly,
# but lets the missing tissue of a lesion change the field farther around it.
_LEVELS: tuple[Level, ...] = ((6.0, 30), (4.0, 30), (2.5, 30), (1.5, 20), (1.0, 10))
_FLUID_SIGMA, _DIFFUSION_SIGMA = 1.0, 0.75
# The rest are heuristic.
_CSF_LEVEL = 0.15
_AFFINE_SPACING_MM = 1.5
_MARGIN_MM = 15.0
_WHITE_STRIDE = 7
_MAX_RELATIVE_INTENSITY = 1.2


@dataclass(frozen=True)
class StrippedBrain:
    """A brain with white matter at about 1, zero around it, and NaN where the scan cuts it off.

    `mask` is its extent, on the same grid.
    """

    image: Volume
    mask: Volume


def strip_brain(t1: Volume, excluded: Volume | None = None) -> StrippedBrain:
    """Extract the brain of a whole-head or stripped T1, and scale it by what is not `excluded`."""
    t1, mask = find_brain(t1)
    return _scale_brain(t1, mask, mask if excluded is None else subtract_lesion(mask, excluded))


def load_template_brain() -> StrippedBrain:
    """Load the MNI152 template's brain."""
    template = load_mni_template()
    return _scale_brain(template, template.as_mask(), template.as_mask())


def _scale_brain(t1: Volume, mask: Volume, tissue: Volume) -> StrippedBrain:
    white = np.nanpercentile(t1.data[tissue.data][::_WHITE_STRIDE], WHITE_PERCENTILE)
    box = mask.find_bounding_box(_MARGIN_MM)
    t1, mask = t1.crop_to_box(box), mask.crop_to_box(box)
    # Beyond the field of view, the brain is unknown only where it touches the boundary.
    grid = mask.grid.pad_by_margin(_MARGIN_MM)
    widths = [(width, width) for width in np.subtract(grid.shape, mask.grid.shape) // 2]
    padded_mask = np.pad(mask.data, widths)
    image = np.zeros(grid.shape, np.float32)
    image[np.pad(mask.data, widths, "edge")] = np.nan
    image[padded_mask] = np.clip(t1.data[mask.data] / np.float32(white), 0, _MAX_RELATIVE_INTENSITY)
    return StrippedBrain(Volume(image, grid), Volume(padded_mask, grid))


def fit_template_affine(
    template: StrippedBrain, brain: StrippedBrain, excluded: Volume | None = None
) -> Affine:
    """Return the affine transform from the template to the brain, which may be in any pose."""
    fixed, moving = (
        downsample_volume(_suppress_fluid(item), _AFFINE_SPACING_MM) for item in (template, brain)
    )
    included = None
    if excluded is not None:
        included = moving.with_data(~resample_labels(excluded, onto=moving.grid).data)
    return register_linear(fixed, moving, model="affine", moving_mask=included).transform


def fit_template_warp(
    template: StrippedBrain, brain: StrippedBrain, start: Affine, excluded: Volume | None = None
) -> Transform:
    """Refine the transform `start` from the template to the brain by Demons."""
    return register_demons(
        _suppress_fluid(template),
        _suppress_fluid(brain),
        start,
        excluded=excluded,
        levels=_LEVELS,
        fluid_sigma=_FLUID_SIGMA,
        diffusion_sigma=_DIFFUSION_SIGMA,
    )


def _suppress_fluid(brain: StrippedBrain) -> Volume:
    """Return the image with CSF as dark as the background, so the mask's boundary is no edge."""
    data = brain.image.subtract_level(_CSF_LEVEL)
    return brain.image.with_data(np.maximum(data, 0, out=data))
