"""The boundary shift integral: a change of brain volume from differences in intensity.

References:
    Freeborough and Fox, The boundary shift integral, IEEE Transactions on Medical Imaging, 1997.
"""

from dataclasses import dataclass

import numpy as np

from bregma.compute import Array
from bregma.geometry import Volume
from bregma.geometry.morphology import dilate_mask
from bregma.longitudinal.matching import MatchedVisits

# The part of the step from CSF to grey matter that is integrated. Set on simulated visits of the
# FreeSurfer sample head, where (0.1, 0.9) does about as well and (0.4, 0.9) reads 15% high.
_WINDOW = (0.25, 0.75)
# A voxel is enhancing if it is this bright in one visit, and in another is this much darker and
# below white matter's 1. Set on the one real pair, of which one visit has contrast agent.
_MIN_ENHANCING_INTENSITY, _MIN_ENHANCEMENT = 1.1, 0.25
_ENHANCEMENT_MARGIN_MM = 2.0


@dataclass(frozen=True)
class TissueVolumes:
    """Each visit's volume of brain tissue, and the volume that is enhancing and so not compared."""

    volumes_ml: Array
    enhancing_ml: float


def measure_tissue_volumes(matched: MatchedVisits, mask: Volume) -> TissueVolumes:
    """Return the mean tissue volume in the brain `mask`, plus each visit's boundary shift."""
    region = matched.region.data
    values = np.stack([image.data[region] for image in matched.images])
    csf, grey, _ = matched.levels
    low, high = (csf + fraction * (grey - csf) for fraction in _WINDOW)
    fractions = np.clip((values - low) / (high - low), 0, 1)
    mean_fractions = fractions.mean(axis=0)
    enhancing = np.zeros(region.shape, bool)
    darkest, brightest = values.min(axis=0), values.max(axis=0)
    enhancing[region] = (darkest < 1) & (
        brightest > np.maximum(darkest + _MIN_ENHANCEMENT, _MIN_ENHANCING_INTENSITY)
    )
    is_compared = ~dilate_mask(mask.with_data(enhancing), _ENHANCEMENT_MARGIN_MM).data[region]
    voxel_counts = mean_fractions[mask.data[region]].sum() + (
        (fractions - mean_fractions) @ is_compared
    )
    return TissueVolumes(
        voxel_counts * mask.grid.voxel_volume / 1000,
        float(mask.with_data(enhancing & mask.data).compute_mask_ml()),
    )
