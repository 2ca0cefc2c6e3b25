"""The published ResViTs' normalisation and tiling, in float32 and with the authors' rounding."""

from itertools import product

import numpy as np
import torch
from scipy import ndimage
from torch import nn

from bregma.compute import Array
from bregma.devices import to_device
from bregma.geometry import Volume, resample
from bregma.synthesis.presets import ModelConfig
from bregma.ultrasound.normalisation import NormalisedUltrasound

Z_SCORE_RANGE = 3.0  # An output of 1 is this many standard deviations above the MRI's mean.
_MIN_HANN_WEIGHT, _MIN_WEIGHT_SUM = 1e-3, 1e-6


def normalise_ultrasound(values: Array) -> tuple[Array, Array, Array]:
    """Return `values` in -1 to 1, their foreground mask, and its 2nd and 98th percentiles."""
    values = values.astype(np.float32)
    mask = values > 0.01 * values.max()
    low, high = window = np.percentile(values[mask], (2, 98))
    scaled = 2 * np.clip((values - low) / max(high - low, 1e-6), 0, 1) - 1
    return np.where(mask, scaled, -1).astype(np.float32), mask, window


def prepare_sweep(echoes: NormalisedUltrasound, spacing: tuple[float, float, float]) -> Volume:
    """Return the sweep as in training: at `spacing`, cropped to its foreground, and normalised."""
    image = echoes.image.with_data(np.nan_to_num(echoes.image.data))
    image = resample(image, onto=image.grid.with_spacing(spacing))
    normalised, mask, _ = normalise_ultrasound(image.data)
    return image.with_data(normalised).crop_to_box(image.with_data(mask).find_bounding_box())


@torch.no_grad()
def predict_volume(network: nn.Module, config: ModelConfig, normalised: Array) -> Array:
    """Return the MRI's z-scores over `Z_SCORE_RANGE`, on the voxels of `normalised`."""
    predict = _predict_slices if config.dimensions == 2 else _predict_cubes
    return predict(network, config, normalised)


def _predict_sample(network: nn.Module, channels: Array) -> Array:
    return np.asarray(network(to_device(np.ascontiguousarray(channels[None])))[0, 0].cpu())


def _resize_slice(image: Array, shape: tuple[int, ...]) -> Array:
    return np.asarray(ndimage.zoom(image, np.divide(shape, image.shape), order=1))


def _predict_slices(network: nn.Module, config: ModelConfig, normalised: Array) -> Array:
    slices = np.moveaxis(normalised, 2, 0)
    resized = np.stack([_resize_slice(image, (config.patch,) * 2) for image in slices])
    offsets = np.arange(config.context) - config.context // 2
    outputs = (
        _predict_sample(network, resized.take(index + offsets, 0, mode="clip"))
        for index in range(len(slices))
    )
    return np.stack([_resize_slice(output, slices.shape[1:]) for output in outputs], 2)


def _predict_cubes(network: nn.Module, config: ModelConfig, normalised: Array) -> Array:
    patch_size = config.patch
    extra = np.maximum(patch_size - np.array(normalised.shape), 0)
    padded = np.pad(normalised, np.stack([extra // 2, extra - extra // 2], 1), constant_values=-1)
    hann = np.maximum(np.hanning(patch_size), _MIN_HANN_WEIGHT)
    kernel = hann[:, None, None] * hann[:, None] * hann
    kernel /= kernel.max()
    total, weight_sum = np.zeros((2, *padded.shape))
    starts = (
        [*range(0, size - patch_size, patch_size * 3 // 4), size - patch_size]
        for size in padded.shape
    )
    for corner in product(*starts):
        cube = tuple(slice(start, start + patch_size) for start in corner)
        total[cube] += kernel * _predict_sample(network, padded[cube][None])
        weight_sum[cube] += kernel
    crop = tuple(map(slice, extra // 2, extra // 2 + normalised.shape))
    return np.asarray((total / np.maximum(weight_sum, _MIN_WEIGHT_SUM))[crop], np.float32)
