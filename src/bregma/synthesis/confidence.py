"""Voxel-wise confidence of a synthetic MRI, and quality of its ultrasound input."""

import numpy as np
from scipy import ndimage, special

from bregma.compute import Array
from bregma.geometry import Volume
from bregma.geometry.filters import gaussian_filter_mm
from bregma.ultrasound.normalisation import NormalisedUltrasound

_SMOOTHING_MM = 2.0
_QUALITY_WINDOW = 5
_MAX_GREY = 153  # 60% of 255
_NOISE_FLOOR = 0.15  # Heuristic, as a fraction of the median echo.


def compute_confidence_map(uncertainty: Volume, inside: Array) -> Volume:
    """Map uncertainty to 1 below its 10th percentile and 0 above its 90th or outside `inside`.

    The map ranks the voxels within one case and is not comparable between cases.
    """
    low, high = np.percentile(uncertainty.data[inside], (10, 90))
    confidence = 1 - np.clip((uncertainty.data - low) / max(high - low, 1e-6), 0, 1)
    weight, total = (
        gaussian_filter_mm(uncertainty.with_data(values), _SMOOTHING_MM).data
        for values in (inside, confidence * inside)
    )
    return uncertainty.with_data(np.clip(total / np.maximum(weight, 1e-6), 0, 1) * inside)


def compute_input_quality(echoes: NormalisedUltrasound) -> Volume:
    """Return a quality map near 1 on clean speckle and near 0 in shadow and at the sweep's edge.

    It is a sigmoid of the local signal-to-noise ratio, centred on that ratio's lower quartile.
    """
    echo, inside = np.nan_to_num(echoes.image.data), echoes.inside.data
    mean, mean_square = (
        ndimage.uniform_filter(values, _QUALITY_WINDOW) for values in (echo, echo**2)
    )
    # Without a floor, a smooth shadow would have the best ratio of all.
    snr = mean / np.sqrt(np.maximum(mean_square - mean**2, 0) + _NOISE_FLOOR**2)
    low, high = np.percentile(snr[inside], (25, 75))
    quality = special.expit(4 * (snr - low) / max(high - low, 1e-6))
    return echoes.image.with_data((quality * inside).astype(np.float32))


def render_red_overlay(image: Volume, uncertainty: Volume, window: tuple[float, float]) -> Array:
    """Return (x, y, z, 3) uint8 RGB: `image` at 60% brightness, tinted red by `uncertainty`.

    `uncertainty` is 1 minus the confidence, on the grid of `image`.
    """
    low, high = window
    colours = np.empty((*image.grid.shape, 3), np.uint8)
    for box in image.grid.split_into_slabs():
        grey = (np.nan_to_num(image.data[box], nan=low) - low) * (_MAX_GREY / (high - low))
        slab, levels = colours[box], np.clip(grey, 0, _MAX_GREY).astype(np.uint8)
        for channel in range(3):  # Faster than broadcasting along an axis of three.
            slab[..., channel] = levels
        tinted = uncertainty.data[box] > 0
        opacity = 0.8 * uncertainty.data[box][tinted, None] ** 1.5
        slab[tinted] = slab[tinted] * (1 - opacity) + opacity * (255, 0, 0)
    return colours
