"""Inference of the 3D U-Net that finds the cortical ribbon. `tools/train_ribbon.py` trains it.

Its finest level is 2 mm, because a 1 mm level would triple the cost. It predicts each voxel's
coefficients of the local intensity, so the scan itself sets a surface's sub-voxel position.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bregma.compute import Array, parallel_map
from bregma.geometry.filters import filter_axes
from bregma.preprocessing.atlas import Region
from bregma.preprocessing.network_layers import convolve, convolve_transposed

SHAPE_MULTIPLE = 8
REGION_STRIDE = 2
# The weights were trained with these values, so a change requires retraining.
MAX_TISSUE_INTENSITY = 1.1
_BOUNDARY_INTENSITIES = (0.82, 0.5)  # Typical of the white and the pial surface.
_OFFSET_SCALE = 3.0
_GAIN_SCALE = 10.0
# The spacing of each of the last two blocks, and how far outside the brain its first layer can
# affect the result, in mm. Each later convolution adds its spacing.
_DECODER_MARGINS = ((4, 4 + 2 + 2), (2, 2))


def predict_fractions(weights: Mapping[str, Array], image: Array, regions: Array) -> Array:
    """Return the sum of each voxel's fractions inside the white and inside the pial surface.

    `image` is float32 at 1 mm, with a shape that is a multiple of `SHAPE_MULTIPLE`. `regions`
    holds the atlas's `Region` at every `REGION_STRIDE`-th voxel. The sum is 0 where `image` is.
    """

    def apply_layer(
        name: str, features: Array, stride: int = 1, mask: Array | None = None
    ) -> Array:
        out = convolve(features, weights[f"{name}.weight"], stride, mask)
        return np.asarray(np.add(out, weights[f"{name}.bias"], out=out))

    def apply_transposed_layer(name: str, features: Array) -> Array:
        out = convolve_transposed(features, weights[f"{name}.weight"])
        return np.asarray(np.add(out, weights[f"{name}.bias"], out=out))

    def apply_block(name: str, features: Array, mask: Array | None = None) -> Array:
        hidden = apply_layer(f"{name}.first", features, mask=mask)
        features += apply_layer(f"{name}.second", np.maximum(hidden, 0, out=hidden), mask=mask)
        return features

    features = apply_layer("stem", 4 * image[..., None] - 2, 2)
    features += weights["region_embedding.weight"][np.minimum(regions, Region.WHITE)]
    features, skips = apply_layer("encoder.0.1", np.maximum(features, 0, out=features)), []
    for level in range(2):
        skips.append(features)
        features = apply_layer(f"downsample.{level}", features, 2)
        features = apply_block(f"encoder.{level + 1}", features)
    features = apply_block("decoder.0", features)
    is_brain = image > 0
    for level, (spacing, margin) in enumerate(_DECODER_MARGINS):
        features = apply_transposed_layer(f"upsample.{level}", features)
        features += skips.pop()
        mask = _pool_mask(is_brain, spacing, margin)
        features = apply_block(f"decoder.{level + 1}", features, mask)
    coefficients = apply_transposed_layer("head", features)

    clipped = np.minimum(image, np.float32(MAX_TISSUE_INTENSITY))
    box_filters = [(np.tri(size, k=1) - np.tri(size, k=-2)) / 3 for size in image.shape]
    local_mean = filter_axes(clipped, [matrix.astype(np.float32) for matrix in box_filters])

    def compute_plane(x: int) -> Array:
        plane = np.moveaxis(coefficients[x], -1, 0)
        white, pial = combine_terms(plane, image[x], clipped[x], local_mean[x])
        return np.asarray((1 + (np.tanh(white / 2) + np.tanh(pial / 2)) / 2) * is_brain[x])

    return np.stack(parallel_map(compute_plane, range(len(image))))


def _pool_mask(mask: Array, width: int, margin: int) -> Array:
    """Return whether each cube of `width` voxels is within `margin` voxels of `mask`."""
    distances = (
        np.abs(np.arange((width - 1) / 2, size, width)[:, None] - np.arange(size))
        for size in mask.shape
    )
    return filter_axes(mask, [distance < width / 2 + margin for distance in distances]) > 0


def combine_terms(coefficients: Any, image: Any, clipped: Any, local_mean: Any) -> list[Any]:
    """Return the logits of lying inside the white and the pial surface, as arrays or tensors."""
    # The last two terms respond to thin structures, and to vessels and enhancement.
    detail, excess = clipped - local_mean, image - clipped
    rows, logits = list(coefficients), []
    for index, boundary in enumerate(_BOUNDARY_INTENSITIES):
        offset, gain, detail_gain, excess_gain = rows[4 * index : 4 * index + 4]
        terms = (1 + gain) * (clipped - boundary) + detail_gain * detail + excess_gain * excess
        logits.append(_OFFSET_SCALE * offset + _GAIN_SCALE * terms)
    return logits
