"""deepbet's two LinkNets, evaluated from the installed package's weights without PyTorch.

The first network locates the brain at a low resolution, and the second segments that box.
"""

import pickle
from functools import cache
from importlib.metadata import distribution
from math import prod
from typing import Any
from zipfile import ZipFile

import numpy as np

from bregma.compute import Array
from bregma.geometry.grid import Box
from bregma.geometry.morphology import extract_largest_component
from bregma.preprocessing.network_layers import (
    convolve,
    convolve_transposed,
    normalise_instance,
    pool_maxima,
)

# These are deepbet's settings, with which its networks were trained.
_LOCATOR_SHAPE, _SEGMENTER_SHAPE = (128,) * 3, (256,) * 3
_INTENSITY_QUANTILES = (0.005, 0.995)
_INPUT_MEAN, _INPUT_DEVIATION = 0.449, 0.226
_MIN_SLICE_FRACTION = 0.02
_BOX_MARGIN_FRACTION = 0.1
_LEVEL_COUNT = 4


def predict_brain_probability(head: Array) -> Array:
    """Return each voxel's probability of brain in an upright, finite T1 in RAS layout."""
    probability, coarse = np.zeros(head.shape, np.float32), _resize_nearest(head, _LOCATOR_SHAPE)
    low, high = np.quantile(coarse, _INTENSITY_QUANTILES).astype(np.float32)
    if low == high:
        return probability
    head, coarse = ((np.clip(image, low, high) - low) / (high - low) for image in (head, coarse))
    if box := _find_brain_box(_compute_logits("bbox_model", coarse) > 0, head.shape):
        logits = _compute_logits("model", _resize_nearest(head[box], _SEGMENTER_SHAPE))
        probability[box] = (1 + np.tanh(_resize_nearest(logits, head[box].shape) / 2)) / 2
    return probability


def _resize_nearest(image: Array, shape: tuple[int, ...]) -> Array:
    """Resize as PyTorch's "nearest-exact" mode does."""
    # The last axis is the slowest, so it is resized when the array is smallest.
    for axis in (2, 1, 0) if prod(shape) > image.size else (0, 1, 2):
        ratio = np.float32(image.shape[axis] / shape[axis])
        centres = np.arange(shape[axis], dtype=np.float32) + 0.5
        image = image.take((centres * ratio).astype(int), axis)
    return image


def _find_brain_box(coarse_mask: Array, shape: tuple[int, ...]) -> Box | None:
    """Return the box with a margin around `coarse_mask` in an image of `shape`, if it has one."""
    brain, box = extract_largest_component(coarse_mask, np.ones((3, 3, 3), bool)), []
    for axis, size in enumerate(shape):
        fractions = np.moveaxis(brain, axis, 0).mean(axis=(1, 2))
        if not len(slices := np.flatnonzero(fractions > _MIN_SLICE_FRACTION)):
            return None
        start, stop = np.array([slices[0], slices[-1] + 1]) * size / len(fractions)
        centre = round((start + stop) / 2)
        extent = round((1 + 2 * _BOX_MARGIN_FRACTION) * (stop - start))
        box.append(slice(max(int(centre - extent / 2), 0), int(centre + extent / 2)))
    return tuple(box)


def _compute_logits(name: str, image: Array) -> Array:
    """Return the log odds of brain from the network `name`. This overwrites `image`."""
    weights = _load_weights(name)

    def apply_layer(layer: str, features: Array, stride: int = 1) -> Array:
        # Instance normalisation cancels any bias.
        return normalise_instance(
            convolve(features, weights[f"{layer}.weight"], stride), rectify=True
        )

    def apply_residual_block(block: str, features: Array, stride: int) -> Array:
        hidden = apply_layer(f"{block}.double_conv.0", features, stride)
        if stride > 1:
            features = convolve(features, weights[f"{block}.downsample.0.weight"], stride)
            features = normalise_instance(features, rectify=False)
        hidden = convolve(hidden, weights[f"{block}.double_conv.3.weight"])
        return normalise_instance(hidden, rectify=True, residual=features)

    def apply_transposed_layer(layer: str, features: Array, stride: int) -> Array:
        weight = weights[f"{layer}.weight"]
        if stride > 1:
            return normalise_instance(convolve_transposed(features, weight), rectify=True)
        flipped = np.flip(weight, (2, 3, 4)).swapaxes(0, 1)
        return normalise_instance(convolve(features, flipped), rectify=True)

    features = normalise_instance(image[..., None], rectify=False)
    features *= _INPUT_DEVIATION
    features += _INPUT_MEAN
    features = convolve(features, weights["init.0.weight"], 2)
    # Normalisation is monotonic, so pooling first gives the same result from an eighth of the work.
    features = normalise_instance(pool_maxima(features), rectify=True, reference=features)
    skips = []
    for level in range(_LEVEL_COUNT):
        skips.append((features, stride := 2 if level else 1))
        features = apply_residual_block(f"down{level}.block1", features, stride)
        features = apply_residual_block(f"down{level}.block2", features, 1)
    for level, (skip, stride) in enumerate(reversed(skips)):
        features = apply_layer(f"up{level}.conv1.0", features)
        features = apply_transposed_layer(f"up{level}.tp_conv.0", features, stride)
        features = apply_layer(f"up{level}.conv2.0", features)
        features += skip
    features = apply_layer("conv.0", apply_transposed_layer("tp_conv1.0", features, 2))
    logits = convolve_transposed(features, np.diff(weights["tp_conv2.weight"], axis=1))[..., 0]
    logits += np.diff(weights["tp_conv2.bias"])
    return logits


class _Module:
    """The attributes of an unpickled TorchScript module."""

    def collect_arrays(self, prefix: str = "") -> dict[str, Array]:
        """Return the module's state dictionary."""
        arrays: dict[str, Array] = {}
        for name, value in vars(self).items():
            if isinstance(value, _Module):
                arrays |= value.collect_arrays(f"{prefix}{name}.")
            elif isinstance(value, np.ndarray):
                arrays[prefix + name] = value
        return arrays


def _rebuild_tensor(storage: Array, offset: int, shape: Any, strides: Any, *_: object) -> Array:
    size = storage.itemsize
    return np.ndarray(shape, storage.dtype, storage, offset * size, np.multiply(strides, size))


class _WeightUnpickler(pickle.Unpickler):
    """Reads a TorchScript archive's float32 tensors as arrays, and imports nothing."""

    def __init__(self, archive: ZipFile) -> None:
        self._archive, self._root = archive, archive.namelist()[0].partition("/")[0]
        super().__init__(archive.open(f"{self._root}/data.pkl"))

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("__torch__"):
            return _Module
        substitutes = {"_rebuild_tensor_v2": _rebuild_tensor, "FloatStorage": "<f4"}
        return (substitutes | {"OrderedDict": dict})[name]

    def persistent_load(self, identifier: Any) -> Array:
        _, dtype, key, *_ = identifier
        return np.frombuffer(self._archive.read(f"{self._root}/data/{key}"), dtype)


@cache
def _load_weights(name: str) -> dict[str, Array]:
    """Load the state dictionary of one of deepbet's networks, without importing the package."""
    path = distribution("deepbet").locate_file(f"data/models/{name}.pt")
    with ZipFile(str(path)) as archive:
        module: _Module = _WeightUnpickler(archive).load()
    return module.collect_arrays()
