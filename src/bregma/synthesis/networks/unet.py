"""The compact generator: a 3D U-Net small enough to fine-tune per patient on a CPU."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from bregma.synthesis.presets import ModelConfig


def decode_predicted_error(output: Tensor) -> Tensor:
    """Convert an error channel of the U-Net, which is on a log scale, to an absolute error."""
    return 0.12 * torch.exp(2.5 * output)


class _ResidualBlock(nn.Module):
    """A residual block initialised near the identity, which trains without normalisation."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv3d(channels, channels, 3, 1, 1) for _ in range(2))
        nn.init.zeros_(self.second.weight)

    def forward(self, features: Tensor) -> Tensor:
        residual: Tensor = self.second(functional.relu(self.first(features), inplace=True))
        return features + residual


class UNet(nn.Module):
    """Maps (batch, inputs, x, y, z) to (batch, outputs, x, y, z). Sides are multiples of 8."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        widths = [config.width * n for n in (1, 2, 3, 4)]
        self.first = nn.Conv3d(config.inputs, config.width, 3, 1, 1)
        # The finest level would cost as much as all the others, so it has no block.
        self.down = nn.ModuleList(
            nn.Sequential(
                nn.Conv3d(fine_width, coarse_width, 2, 2),
                nn.ReLU(inplace=True),
                _ResidualBlock(coarse_width),
            )
            for fine_width, coarse_width in pairwise(widths)
        )
        self.bottom = nn.Sequential(*(_ResidualBlock(widths[-1]) for _ in range(config.blocks)))
        self.up = nn.ModuleList(
            nn.ConvTranspose3d(coarse_width, fine_width, 2, 2)
            for coarse_width, fine_width in pairwise(reversed(widths))
        )
        self.merged = nn.ModuleList(
            [_ResidualBlock(widths[2]), _ResidualBlock(widths[1]), nn.ReLU(True)]
        )
        self.last = nn.Conv3d(config.width, config.outputs, 1)

    def get_inner_kernels(self) -> list[Tensor]:
        """Return the kernels of every convolution except the first and the last."""
        stages = (self.down, self.bottom, self.up, self.merged)
        return [
            parameter for stage in stages for parameter in stage.parameters() if parameter.ndim > 1
        ]

    def forward(self, ultrasound: Tensor) -> Tensor:
        features, skips = functional.relu(self.first(ultrasound), inplace=True), []
        for layer in self.down:
            skips.append(features)
            features = layer(features)
        features = self.bottom(features)
        for layer, merge in zip(self.up, self.merged, strict=True):
            features = merge(layer(features) + skips.pop())
        return torch.tanh(self.last(features).float())
