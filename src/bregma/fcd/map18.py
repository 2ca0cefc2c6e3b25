"""A voxel-based morphometry baseline in the style of MAP18 (Huppertz et al., Epilepsy Res 2005)."""

from functools import cache

import numpy as np
from scipy import ndimage

from bregma.compute import Array
from bregma.cortex.reconstruction import Cortex
from bregma.geometry import Volume, sample_volume
from bregma.geometry.filters import FWHM_PER_SIGMA, gaussian_filter_voxels
from bregma.preprocessing.atlas import Region, load_region_atlas
from bregma.preprocessing.template import load_mni_template

FEATURE_NAMES = ("extension", "junction")
_STRIDE_2 = (slice(None, None, 2),) * 3
# The smoothing was tuned on simulated lesions.
_EXTENSION_FWHM_MM = 8
_JUNCTION_HALF_WIDTH = 0.3
_JUNCTION_BOX_MM = 5
_JUNCTION_SIGMA_MM = 2.5


@cache
def load_search_mask() -> Volume:
    """Return the cerebrum without deep grey matter and ventricles, in template space at 2 mm."""
    atlas = load_region_atlas().crop_to_box(_STRIDE_2)
    tissue = (load_mni_template("gm").data + load_mni_template("wm").data)[_STRIDE_2] > 0.5
    return atlas.with_data(tissue & ~ndimage.binary_dilation(atlas.data < Region.WHITE))


def get_search_points() -> Array:
    """Return the (voxels, 3) voxel centres of the search mask."""
    return load_search_mask().grid.to_world(np.argwhere(load_search_mask().data))


def extract_features(cortex: Cortex) -> Array:
    """Return the (voxels, FEATURE_NAMES) smoothed grey matter and grey-white junction maps.

    A Gaussian follows MAP18's 5 mm box filter, since that detects more simulated lesions.
    """
    scale, subject_points = (
        cortex.tissue.clipped,
        cortex.brain.to_template.inverse()(get_search_points()),
    )
    extension = gaussian_filter_voxels(
        1 - np.abs(scale.data - 1), _EXTENSION_FWHM_MM / FWHM_PER_SIGMA
    )
    band = (np.abs(scale.data - 1.5) < _JUNCTION_HALF_WIDTH).astype(np.float32)
    junction = gaussian_filter_voxels(
        ndimage.uniform_filter(band, _JUNCTION_BOX_MM), _JUNCTION_SIGMA_MM
    )
    return np.column_stack(
        [
            sample_volume(scale.with_data(channel), subject_points)
            for channel in (extension, junction)
        ]
    )


def to_volume(values: Array) -> Volume:
    """Return a volume that holds `values` at the voxels of the search mask."""
    data = np.zeros(load_search_mask().grid.shape, np.float32)
    data[load_search_mask().data] = values
    return load_search_mask().with_data(data)


def smooth_within_mask(values: Array, sigma: float) -> Array:
    """Smooth (voxels, FEATURE_NAMES) `values` within the search mask, with `sigma` in mm."""
    channels = [
        gaussian_filter_voxels(to_volume(channel).data, sigma / 2)[load_search_mask().data]
        for channel in (np.ones(len(values)), *values.T)
    ]
    return np.asarray(np.column_stack(channels[1:]) / channels[0][:, None])
