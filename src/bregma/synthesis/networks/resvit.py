"""ResViT (Dalmaz et al., 2022) with Swin branches, and its PatchGAN, in 2D or 3D."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from bregma.synthesis.networks.swin import Swin
from bregma.synthesis.presets import ModelConfig


def _build_convolution(
    config: ModelConfig, inputs: int, outputs: int, size: int, stride: int = 1
) -> nn.Module:
    layer_class = nn.Conv2d if config.dimensions == 2 else nn.Conv3d
    if stride > 1 or size == 1:
        return layer_class(inputs, outputs, size, stride, (size - 1) // 2)
    return layer_class(inputs, outputs, size, stride, (size - 1) // 2, padding_mode="reflect")


def _build_norm(channels: int) -> nn.Module:
    # A group for each channel is instance normalisation, in any number of dimensions.
    return nn.GroupNorm(channels, channels)


def _append_norm_and_relu(layer: nn.Module, channels: int) -> nn.Module:
    return nn.Sequential(layer, _build_norm(channels), nn.ReLU(inplace=True))


class _Block(nn.Module):
    """A residual block, or with a transformer branch an aggregated residual transformer block."""

    def __init__(self, config: ModelConfig, channels: int, has_transformer: bool) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            _append_norm_and_relu(_build_convolution(config, channels, channels, 3), channels),
            _build_convolution(config, channels, channels, 3),
            _build_norm(channels),
        )
        self.transformer = None
        if has_transformer:
            window = 4 if config.dimensions == 3 else 8
            self.transformer = Swin(channels, config.dimensions, window)
            self.aggregate = _build_convolution(config, 2 * channels, channels, 1)
            # Initialised to select the convolutional branch, so enabling it changes nothing.
            nn.init.dirac_(self.aggregate.get_parameter("weight"))
            nn.init.zeros_(self.aggregate.get_parameter("bias"))

    def forward(self, features: Tensor, attention: bool) -> Tensor:
        result: Tensor = features + self.residual(features)
        if attention and self.transformer is not None:
            result = self.aggregate(torch.cat([result, self.transformer(features)], 1))
        return result


class ResViT(nn.Module):
    """Maps (batch, inputs, ...) to (batch, outputs, ...) in -1 to 1. Sides are multiples of 4."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.attention = True
        widths = [config.width * n for n in (1, 2, 4)]
        first = _build_convolution(config, config.inputs, config.width, 7)
        self.first = _append_norm_and_relu(first, config.width)
        self.down = nn.ModuleList(
            _append_norm_and_relu(
                _build_convolution(config, fine_width, coarse_width, 3, 2), coarse_width
            )
            for fine_width, coarse_width in pairwise(widths)
        )
        middle = (config.blocks - 1) // 2
        self.blocks = nn.ModuleList(
            _Block(config, widths[-1], n in (middle - 1, middle)) for n in range(config.blocks)
        )
        transposed = nn.ConvTranspose2d if config.dimensions == 2 else nn.ConvTranspose3d
        self.up = nn.ModuleList(
            _append_norm_and_relu(transposed(coarse_width, fine_width, 4, 2, 1), fine_width)
            for coarse_width, fine_width in pairwise(reversed(widths))
        )
        self.last = _build_convolution(config, config.width, config.outputs, 7)

    def forward(self, ultrasound: Tensor) -> Tensor:
        features = self.first(ultrasound)
        for layer in self.down:
            features = layer(features)
        for block in self.blocks:
            features = block(features, self.attention)
        for layer in self.up:
            features = layer(features)
        return torch.tanh(self.last(features).float())


class PatchDiscriminator(nn.Module):
    """A PatchGAN on ultrasound and MRI, which returns each layer's features, then the score."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        widths = [config.inputs + len(config.contrasts), *(config.width * n for n in (1, 2, 4))]
        self.stages = nn.ModuleList(
            nn.Sequential(
                _build_convolution(config, fine_width, coarse_width, 4, 2),
                _build_norm(coarse_width) if n else nn.Identity(),
            )
            for n, (fine_width, coarse_width) in enumerate(pairwise(widths))
        )
        self.score = _build_convolution(config, widths[-1], 1, 3)

    def forward(self, ultrasound: Tensor, mri: Tensor) -> list[Tensor]:
        features = [torch.cat([ultrasound, mri], 1)]
        for stage in self.stages:
            features.append(functional.leaky_relu(stage(features[-1]), 0.2))
        return [layer.float() for layer in (*features[1:], self.score(features[-1]))]
