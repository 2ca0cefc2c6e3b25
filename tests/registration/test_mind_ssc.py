from itertools import combinations

import numpy as np
import pytest
from scipy import ndimage

from bregma import Grid, Volume
from bregma.registration.mind_ssc import compute_mind_descriptors


def smooth(data, sigma):
    """Return a Gaussian filter that is normalised at the array's boundary."""
    total, weight = (
        ndimage.gaussian_filter(values, sigma, mode="constant", truncate=3)
        for values in (data, np.ones_like(data))
    )
    return total / weight


def compute_reference_descriptors(data, noise_factor):
    """Return MIND-SSC by its definition, with the trend computed at full resolution."""
    offsets = np.vstack([np.eye(3, dtype=int), -np.eye(3, dtype=int)])
    shifted = [ndimage.shift(data, -offset, order=0, mode="nearest") for offset in offsets]
    pairs = [(a, b) for a, b in combinations(range(6), 2) if offsets[a] @ offsets[b] == 0]
    distances = np.stack([smooth((shifted[a] - shifted[b]) ** 2, 1.0) for a, b in pairs])
    distances -= distances.min(axis=0)
    variance = distances.mean(axis=0)
    similarities = np.exp(-distances / (variance + noise_factor * np.median(variance)))
    similarities -= similarities.mean(axis=0)
    detail = np.stack([channel - smooth(channel, 6.0) for channel in similarities], axis=-1)
    return detail / np.sqrt((detail**2).sum(axis=-1).mean())


@pytest.fixture
def image():
    noise = np.random.default_rng(0).normal(size=(30, 25, 21))
    data = ndimage.gaussian_filter(noise, (1.0, 1.5, 3.0))  # Anisotropy gives a trend.
    return Volume(data.astype(np.float32), Grid(data.shape, np.eye(4)))


@pytest.mark.parametrize("noise_factor", [0.01, 3.0])
def test_compute_mind_descriptors_matches_definition(image, noise_factor):
    actual = compute_mind_descriptors(image, noise_factor=noise_factor).values
    expected = compute_reference_descriptors(image.data.astype(float), noise_factor)
    np.testing.assert_allclose(actual[..., :12], expected, atol=0.03)
    assert not actual[..., 12:].any()


def test_compute_mind_descriptors_with_missing_voxels_and_echo_channel(image):
    image.data[:9] = np.nan
    descriptors = compute_mind_descriptors(image, noise_factor=1.0, compute_echo_map=np.abs)
    inside = descriptors.inside.data
    energies = (descriptors.values[inside] ** 2).mean(axis=0)
    assert not inside[:9].any()
    assert not descriptors.values[~inside].any()
    assert energies.sum() == pytest.approx(1, rel=1e-4)
    assert energies[12] / energies[:12].sum() == pytest.approx(0.4**2, rel=1e-4)
