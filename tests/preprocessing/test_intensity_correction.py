from itertools import product

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from bregma import Grid, Volume
from bregma.preprocessing.bias_field import estimate_log_bias
from bregma.preprocessing.denoise import denoise_image

SHAPE = (24, 27, 20)


def create_biased_image():
    rng, (x, y, z) = np.random.default_rng(0), np.indices(SHAPE) / 12 - 1
    tissue = np.where(ndimage.gaussian_filter(rng.normal(size=SHAPE), 1) > 0, 100, 60)
    image = (tissue + rng.normal(0, 3, SHAPE)) * np.exp(0.2 * x - 0.1 * y * z)
    return image.astype(np.float32), x**2 + y**2 + z**2 < 0.9


def test_estimate_log_bias_matches_itk():
    image, inside = create_biased_image()
    inputs = [sitk.GetImageFromArray(array.T) for array in (image, inside.astype(np.uint8))]
    n4 = sitk.N4BiasFieldCorrectionImageFilter()
    n4.SetMaximumNumberOfIterations([20] * 3)
    n4.Execute(*inputs)
    expected = sitk.GetArrayFromImage(n4.GetLogBiasFieldAsImage(inputs[0])).T
    assert expected[inside].std() > 0.05
    assert estimate_log_bias(image, inside, 3)[inside] == pytest.approx(expected[inside], abs=1e-3)


def test_estimate_log_bias_ignores_storage_order():
    image, inside = create_biased_image()
    image.flat[np.flatnonzero(inside)[0]] = 10  # ITK's histogram misses a first, darkest voxel.
    flipped = estimate_log_bias(np.flip(image), np.flip(inside), 3)
    assert np.flip(flipped) == pytest.approx(estimate_log_bias(image, inside, 3), abs=1e-4)


def test_estimate_log_bias_is_zero_for_constant_image():
    assert not estimate_log_bias(np.full(SHAPE, 5.0), np.ones(SHAPE, bool), 3).any()


def test_denoise_image_matches_definition():
    image, mask = create_biased_image()[0], np.zeros(SHAPE, bool)
    mask[4:-4, 4:-4, 4:-4] = True
    total, weights = image.astype(float), np.ones(SHAPE)
    for offset in [offset for offset in product((-1, 0, 1), repeat=3) if offset > (0, 0, 0)]:
        neighbour = np.roll(image, np.negative(offset), (0, 1, 2))
        distance = ndimage.gaussian_filter((image - neighbour) ** 2, 0.9, radius=2)
        noise = 1.5 * np.percentile(distance[::3, ::3, ::3][mask[::3, ::3, ::3]], 10)
        weight = np.exp(np.minimum(1 - distance / noise, 0))
        total += weight * neighbour + np.roll(weight * image, offset, (0, 1, 2))
        weights += weight + np.roll(weight, offset, (0, 1, 2))
    denoised = denoise_image(Volume(image, Grid(SHAPE, np.eye(4))), mask).data
    assert denoised[mask] == pytest.approx((total / weights)[mask], abs=0.01)
