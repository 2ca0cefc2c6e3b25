"""Detection of T1 weighting from the intensity ratio of white to grey matter."""

import numpy as np

from bregma.geometry import Transform, Volume, resample
from bregma.geometry.filters import downsample_volume, gaussian_filter_voxels
from bregma.preprocessing.template import load_mni_template

_SPACING_MM = 3.0
# These are heuristic.
_MIN_VOXEL_COUNT = 1000
_MIN_TISSUE_PRIOR = 0.7
_WHITE_PERCENTILE = 60
_GREY_PERCENTILE = 70


def compute_white_to_grey_ratio(scan: Volume, from_template: Transform) -> float:
    """Return the intensity of white matter over that of nearby cortex, which exceeds 1 in a T1.

    `scan` has its background at zero, and an affine `from_template` is accurate enough.
    """
    grey, white = (downsample_volume(load_mni_template(kind), _SPACING_MM) for kind in ("gm", "wm"))
    values = resample(scan, from_template, onto=grey.grid, fill=np.nan, antialias=False).data
    brain = np.isfinite(values) & (grey.data + white.data > 0.5)
    if np.count_nonzero(brain) < _MIN_VOXEL_COUNT:
        return np.nan
    # Dividing by the local mean removes the bias field, and the upper percentiles exclude CSF.
    relative = values / (
        gaussian_filter_voxels(np.where(brain, values, 0), 4)
        / (gaussian_filter_voxels(brain, 4) + 1e-6)
        + 1e-6
    )
    in_white, in_grey = (
        relative[brain & (tissue.data > _MIN_TISSUE_PRIOR)] for tissue in (white, grey)
    )
    return float(
        np.percentile(in_white, _WHITE_PERCENTILE) / np.percentile(in_grey, _GREY_PERCENTILE)
    )
