import numpy as np
import pytest
import torch
from torch.nn import functional

from bregma.preprocessing import network_layers


def create_values(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def apply_torch(function, features, *arguments, **options):
    tensor = torch.tensor(features).permute(3, 0, 1, 2)[None]
    return function(tensor, *arguments, **options)[0].permute(1, 2, 3, 0).numpy()


@pytest.mark.parametrize(
    ("output_count", "width", "stride"), [(16, 7, 2), (4, 3, 1), (8, 3, 2), (32, 1, 2), (1, 1, 1)]
)
def test_convolve_matches_torch(output_count, width, stride):
    features, weight = create_values(5, 6, 11, 3), create_values(output_count, 3, *[width] * 3)
    expected = apply_torch(
        functional.conv3d, features, torch.tensor(weight), stride=stride, padding=width // 2
    )
    np.testing.assert_allclose(
        network_layers.convolve(features, weight, stride), expected, atol=1e-4
    )


@pytest.mark.parametrize(("output_count", "width"), [(1, 2), (8, 3), (32, 3)])
def test_convolve_transposed_matches_torch(output_count, width):
    features, weight = create_values(3, 4, 7, 5), create_values(5, output_count, *[width] * 3)
    padding = {"padding": width - 2, "output_padding": width - 2}
    expected = apply_torch(
        functional.conv_transpose3d, features, torch.tensor(weight), stride=2, **padding
    )
    result = network_layers.convolve_transposed(features, weight)
    np.testing.assert_allclose(result, expected, atol=1e-4)


@pytest.mark.parametrize("weight_shape", [(16, 2, 1, 1, 1), (24, 3, 1, 1, 1)])
def test_convolve_rejects_unsupported_channel_count(weight_shape):
    with pytest.raises(ValueError, match="channels"):
        network_layers.convolve(create_values(4, 4, 4, 3), create_values(*weight_shape))


def test_pool_maxima_matches_torch():
    features = create_values(5, 6, 7, 3)
    expected = apply_torch(functional.max_pool3d, features, 3, 2, 1)
    np.testing.assert_array_equal(network_layers.pool_maxima(features), expected)


def test_normalise_instance_matches_torch():
    features, residual = 3 * create_values(5, 6, 7, 3) + 2, create_values(5, 6, 7, 3)[::-1]
    expected = np.maximum(apply_torch(functional.instance_norm, features) + residual, 0)
    result = network_layers.normalise_instance(features, rectify=True, residual=residual)
    np.testing.assert_allclose(result, expected, atol=1e-5)
