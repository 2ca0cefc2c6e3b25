"""A 3D convolutional network that classifies cortex as dysplastic or healthy.

`tools/train_pattern.py` trains it on healthy scans with synthetic lesions.
"""

import numpy as np

from bregma.compute import Array, kernel, parallel_for
from bregma.fcd.classifier_file import Classifier
from bregma.geometry import Grid, Volume, resample
from bregma.geometry.filters import gaussian_filter_voxels
from bregma.preprocessing.network_layers import TILE_CHANNELS, VARIANCE_EPSILON, convolve

STRIDE = 4

_CHANNEL_COUNT, _HIDDEN_LAYER_COUNT = 8, 6
# Heuristic. The weights were trained with these values, so a change requires retraining.
_LOCAL_SD_SIGMA_MM = 0.9
_WHITE_SIGMA_MM = 1.6
_MAX_FLAT_SD = 1.1
_MAX_WHITE_VALUE = 1.2


def compute_input_channels(scale: Array) -> Array:
    """Return (x, y, z, 8) rotation-invariant local features of a 1 mm tissue `scale`."""
    scale = np.ascontiguousarray(scale, np.float32)
    white = np.clip(scale - 1, 0, np.float32(_MAX_WHITE_VALUE))
    squared_gradient = np.empty_like(white)
    parallel_for(_fill_squared_gradient, len(white), white, squared_gradient)
    variance = gaussian_filter_voxels(scale**2, _LOCAL_SD_SIGMA_MM)
    variance -= gaussian_filter_voxels(scale, _LOCAL_SD_SIGMA_MM) ** 2
    # Dividing by the medians at the grey-white border discounts a scan's blur.
    border = np.flatnonzero(np.abs(scale - 1.5) < 0.25)
    for squares in (squared_gradient, variance):
        squares /= max(np.median(squares.take(border)), 1e-6) if len(border) else 1
    near_white = gaussian_filter_voxels(white, _WHITE_SIGMA_MM)
    channels = np.empty((scale.size, _CHANNEL_COUNT), np.float32)
    images = (image.ravel() for image in (scale, white, squared_gradient, variance, near_white))
    parallel_for(_fill_channels, scale.size, *images, channels)
    return channels.reshape(*scale.shape, _CHANNEL_COUNT)


@kernel
def _fill_squared_gradient(start: int, stop: int, data: Array, out: Array) -> None:
    """Sum the squared central differences, with the edge voxels repeated."""
    last_x, last_y, last_z = data.shape[0] - 1, data.shape[1] - 1, data.shape[2] - 1
    for x in range(start, stop):
        for y in range(last_y + 1):
            for z in range(last_z + 1):
                a = data[min(x + 1, last_x), y, z] - data[max(x - 1, 0), y, z]
                b = data[x, min(y + 1, last_y), z] - data[x, max(y - 1, 0), z]
                c = data[x, y, min(z + 1, last_z)] - data[x, y, max(z - 1, 0)]
                out[x, y, z] = (a * a + b * b + c * c) / 4


@kernel
def _fill_channels(
    start: int,
    stop: int,
    scale: Array,
    white: Array,
    squared_gradient: Array,
    variance: Array,
    near_white: Array,
    out: Array,
) -> None:
    for n in range(start, stop):
        grey = max(1 - 2 * abs(scale[n] - 1), 0)
        junction = max(1 - 2 * abs(scale[n] - 1.5), 0)
        flatness = 3 * max(1 - np.sqrt(max(variance[n], 0)) / _MAX_FLAT_SD, 0) ** 2
        out[n, 0] = min(max(1 - scale[n], 0), 1)
        out[n, 1] = white[n]
        out[n, 2] = junction
        out[n, 3] = np.sqrt(squared_gradient[n])
        out[n, 4] = flatness * grey
        out[n, 5] = flatness * junction
        out[n, 6] = grey * max(1 - 5 * near_white[n], 0)
        out[n, 7] = near_white[n]


def predict_log_odds(scale: Volume, classifier: Classifier) -> Volume:
    """Predict log odds every 2 mm from a 1 mm tissue `scale`, without PyTorch.

    The result is the mean of two passes. The second is mirrored and offset by half the stride.
    """
    channels, grid = compute_input_channels(scale.data), scale.grid.with_spacing(STRIDE / 2)

    def run_pass(offset: int) -> Array:
        shape = (np.array(scale.grid.shape) - offset) // STRIDE
        box = tuple(slice(offset, offset + STRIDE * size) for size in shape)
        log_odds = np.pad(run_network(channels[box], classifier, is_mirrored=offset > 0), 2, "edge")
        coarse_to_fine = np.diag([STRIDE, STRIDE, STRIDE, 1.0])
        coarse_to_fine[:3, 3] = offset + (STRIDE - 1) / 2 - 2 * STRIDE
        coarse = Volume(log_odds, Grid(log_odds.shape, scale.grid.affine @ coarse_to_fine))
        return resample(coarse, onto=grid).data

    return Volume((run_pass(0) + run_pass(STRIDE // 2)) / 2, grid)


def run_network(channels: Array, classifier: Classifier, *, is_mirrored: bool = False) -> Array:
    """Evaluate `network.PatternNetwork` on (x, y, z, 8) `channels`, optionally point-reflected."""
    features, tensors = channels, classifier.tensors
    for index in range(_HIDDEN_LAYER_COUNT):
        scale, shift, mean, variance = (
            tensors[f"{index}.1.{name}"]
            for name in ("weight", "bias", "running_mean", "running_var")
        )
        gain = scale / np.sqrt(variance + VARIANCE_EPSILON)
        weight = tensors[f"{index}.0.weight"] * gain.reshape(-1, 1, 1, 1, 1)
        weight = np.flip(weight, (2, 3, 4)) if is_mirrored else weight
        weight = np.pad(weight, [(0, -len(weight) % TILE_CHANNELS), *[(0, 0)] * 4])
        stride = 2 if weight.shape[2] == 2 else 1
        features = convolve(features, weight, stride)[..., : len(gain)] + (shift - mean * gain)
        np.maximum(features, 0, out=features)
    weight, bias = (tensors[f"{_HIDDEN_LAYER_COUNT}.{name}"] for name in ("weight", "bias"))
    return np.asarray(np.einsum("xyzc,c->xyz", features, weight.ravel()) + bias)
