import numpy as np
import pytest
from scipy import ndimage

from bregma.geometry.convolution import convolve_channels


@pytest.mark.parametrize("shape", [(2, 13, 50, 47), (1, 1, 1), (2, 3, 4, 1, 3)])
@pytest.mark.parametrize("radius", [1, 2, 4, 7])
def test_convolve_channels_matches_normalised_scipy(shape, radius):
    data, taps = np.random.default_rng(0).normal(size=shape), np.hamming(2 * radius + 1)
    total, weight = data, np.ones(shape)
    for axis in (-3, -2, -1):
        total, weight = (
            ndimage.convolve1d(a, taps, axis, mode="constant") for a in (total, weight)
        )
    np.testing.assert_allclose(convolve_channels(data, taps), total / weight, atol=1e-5)
