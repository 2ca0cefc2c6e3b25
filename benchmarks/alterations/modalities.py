"""FDG PET and CT simulated from a real whole-head T1 and its brain mask."""

import numpy as np
from scipy import ndimage
from scipy.cluster.vq import kmeans

from bregma import Grid, Volume, resample
from bregma.geometry.filters import gaussian_filter_mm, gaussian_filter_voxels
from bregma.geometry.morphology import (
    compute_distance_map,
    extract_largest_component,
    fill_holes_along_axes,
)
from bregma.preprocessing.bias_field import correct_bias

FWHM_PER_SIGMA = 2.355


def segment_head(t1, brain):
    """Return the T1 on a scale of CSF 1, grey 2 and white 3, and the mask of the head."""
    corrected = correct_bias(t1, brain, spacing=7.0).data
    values = corrected[brain.data][::50].astype(float)
    means = np.sort(kmeans(values, np.percentile(values, (5, 45, 85)))[0])
    scale = np.interp(corrected, (0, *means, 2 * means[2]), (0, 1, 2, 3, 6)).astype(np.float32)
    head = fill_holes_along_axes(
        extract_largest_component(gaussian_filter_voxels(t1.data, 1.0) > 0.3 * means[1])
        | brain.data,
        min_axis_count=2,
    )
    return scale, ndimage.binary_fill_holes(head)


def simulate_pet(t1, brain, pose, fwhm_mm, random):
    """Return FDG uptake (grey 4, white 1.2, scalp 0.5); `pose` maps its points to the T1's."""
    scale, head = segment_head(t1, brain)
    uptake = np.where(
        brain.data,
        np.interp(scale, (1.1, 1.8, 2.3, 2.9), (0.1, 4.0, 4.0, 1.2)),
        head * np.interp(scale, (0.5, 1.5), (0.15, 0.5)),
    )
    grid = Grid.from_centre(
        (128, 128, 80), (2.0, 2.0, 2.4), pose.inverse()(compute_centroid(brain))
    )
    sigma_mm = fwhm_mm / FWHM_PER_SIGMA
    signal = resample(
        gaussian_filter_mm(t1.with_data(uptake), sigma_mm), pose, onto=grid, antialias=False
    ).data
    regional, noise = (
        gaussian_filter_voxels(random.normal(size=grid.shape), sigma) for sigma in (8.0, 0.8)
    )
    signal *= 1 + 0.1 * regional / regional.std()
    # The noise's standard deviation is about 9% of the uptake in grey matter.
    signal += 0.15 * np.sqrt(signal + 0.05) * noise / noise.std()
    return Volume(np.maximum(signal, 0) * 2500, grid)


def simulate_ct(t1, brain, pose, slice_mm, offset_hu, random):
    """Return Hounsfield units plus `offset_hu`; `pose` maps the CT's points to the T1's."""
    scale, head = segment_head(t1, brain)
    height = compute_distance_map(brain)
    soft = np.interp(scale, (0.5, 1.2, 2.6, 3.6), (900, 50, 40, -90))
    # Marrow is bright in a T1, and is bone in a CT.
    vault = np.interp(scale, (0.8, 2.5), (1400, 600))
    units = np.where(height < 6, vault, np.where((scale < 0.35) & (height > 12), -1000, soft))
    # The skin is as dark as bone in a T1, by partial volume with air.
    units[(compute_distance_map(t1.with_data(~head)) < 4) & (height > 4)] = 20
    units = np.where(brain.data, np.interp(scale, (1, 2, 3), (8, 37, 30)), units)
    units = t1.with_data(np.where(head | (height < 6), units, -1000) + 1000.0)
    shape = (256, 256, round(170 / slice_mm))
    grid = Grid.from_centre(shape, (0.9, 0.9, slice_mm), pose.inverse()(compute_centroid(brain)))
    signal = resample(gaussian_filter_mm(units, 0.5), pose, onto=grid).data - 1000
    signal += random.normal(0, 8 / np.sqrt(slice_mm), shape)
    outside_circle = np.hypot(*(np.indices(shape[:2]) - 127.5)) > 128
    signal[outside_circle] = -1024 if offset_hu else -3024
    return Volume(np.rint(signal + offset_hu).astype(np.int16), grid)


def compute_centroid(mask):
    return mask.grid.to_world(np.argwhere(mask.data)[::50].mean(axis=0))
