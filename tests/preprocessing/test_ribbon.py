"""The ribbon network against its PyTorch definition."""

import numpy as np
import torch

from bregma.preprocessing.atlas import Region
from bregma.preprocessing.ribbon import load_ribbon_weights
from bregma.preprocessing.ribbon_network import predict_fractions
from ribbon_model import RibbonNetwork


def predict_with_pytorch(image, regions):
    weights, network = load_ribbon_weights(), RibbonNetwork()
    network.load_state_dict({name: torch.from_numpy(value) for name, value in weights.items()})
    with torch.no_grad():
        logits = network(torch.from_numpy(image)[None, None], torch.from_numpy(regions)[None])
    return logits[0].sigmoid().sum(0).numpy()


def test_predict_fractions_matches_pytorch():
    rng = np.random.default_rng(0)
    image = rng.uniform(0.3, 1.3, (16, 24, 32)).astype(np.float32)
    regions = rng.integers(1, max(Region) + 1, (8, 12, 16))
    expected = predict_with_pytorch(image, regions)
    assert expected.std() > 0.2
    np.testing.assert_allclose(
        predict_fractions(load_ribbon_weights(), image, regions), expected, atol=1e-3
    )


def test_predict_fractions_matches_pytorch_in_sparse_brain():
    rng = np.random.default_rng(1)
    image = np.zeros((16, 16, 96), np.float32)
    for box in (np.s_[:3, :5, 41:43], np.s_[15:, 14:, 55:56]):
        image[box] = rng.uniform(0.4, 0.9, image[box].shape)
    regions = rng.integers(1, max(Region) + 1, (8, 8, 48))
    expected = predict_with_pytorch(image, regions) * (image > 0)
    result = predict_fractions(load_ribbon_weights(), image, regions)
    np.testing.assert_allclose(result, expected, atol=1e-4)
