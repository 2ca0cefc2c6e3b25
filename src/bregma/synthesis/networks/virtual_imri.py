"""Virtual iMRI (Cepeda et al.), with the tensor names of its released weights."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from bregma.synthesis.presets import ModelConfig

_STRIDES = ((2, 2, 1), (2, 2, 2), (2, 2, 2))
_MAX_DISPLACEMENT_MM = 20.0
_NEGATIVE_SLOPE = 0.2


def upsample_to(features: Tensor, reference: Tensor) -> Tensor:
    """Interpolate `features` trilinearly to the spatial size of `reference`."""
    result: Tensor = functional.interpolate(features, reference.shape[2:], mode="trilinear")
    return result


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: tuple[int, int, int] = (1, 1, 1)) -> None:
        super().__init__()
        self.c1 = nn.Conv3d(inputs, outputs, 3, stride, 1)
        self.c2 = nn.Conv3d(outputs, outputs, 3, 1, 1)
        self.n1, self.n2 = (nn.InstanceNorm3d(outputs, affine=True) for _ in range(2))
        self.sk = nn.Identity() if inputs == outputs else nn.Conv3d(inputs, outputs, 1, stride)

    def forward(self, features: Tensor) -> Tensor:
        hidden = functional.leaky_relu(self.n1(self.c1(features)), _NEGATIVE_SLOPE)
        return functional.leaky_relu(self.n2(self.c2(hidden)) + self.sk(features), _NEGATIVE_SLOPE)


class _UNet(nn.Module):
    """Returns the decoder's features by level, from 2 down to `last_level`."""

    def __init__(self, width: int, last_level: int) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(4)]
        self.inc = _ResidualBlock(2, width)
        self.down = nn.ModuleList(
            nn.Sequential(
                _ResidualBlock(fine_width, coarse_width, stride),
                _ResidualBlock(coarse_width, coarse_width),
            )
            for (fine_width, coarse_width), stride in zip(pairwise(widths), _STRIDES, strict=True)
        )
        self.up = nn.ModuleDict(
            {
                str(level): _ResidualBlock(widths[level + 1] + widths[level], widths[level])
                for level in range(2, last_level - 1, -1)
            }
        )

    def forward(self, images: Tensor) -> dict[int, Tensor]:
        encoded = [self.inc(images)]
        for stage in self.down:
            encoded.append(stage(encoded[-1]))
        decoded, features = {}, encoded[-1]
        for level, block in self.up.items():
            skip = encoded[int(level)]
            features = block(torch.cat([upsample_to(features, skip), skip], 1))
            decoded[int(level)] = features
        return decoded


class _DisplacementNetwork(nn.Module):
    """Maps [ultrasound, MRI] to a coarse displacement field, in mm along the array axes."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.u, self.head = _UNet(width, 2), nn.Conv3d(4 * width, 3, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        return _MAX_DISPLACEMENT_MM * torch.tanh(self.head(self.u(images)[2]) / 10)


class Composite(NamedTuple):
    """`image` is `base`, the intensity-corrected MRI, mixed with `content` by `rewrite`."""

    image: Tensor
    rewrite: Tensor
    content: Tensor
    cavity: Tensor
    base: Tensor


class _CompositingNetwork(nn.Module):
    """Maps [ultrasound, warped MRI] to a `Composite`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.u = _UNet(width, 0)
        self.head = nn.Conv3d(width, 3, 3, padding=1)
        self.low = nn.Conv3d(4 * width, 2, 3, padding=1)

    def forward(self, images: Tensor) -> Composite:
        decoded = self.u(images)
        logits, content, cavity = self.head(decoded[0]).split(1, 1)
        log_gain, offset = upsample_to(self.low(decoded[2]), images).tanh().split(1, 1)
        base = 2**log_gain * (images[:, 1:] + 1) + offset - 1
        rewrite, content = logits.sigmoid(), content.tanh()
        image = torch.lerp(base, content, rewrite).clamp(-1, 1)
        return Composite(image, rewrite, content, cavity.sigmoid(), base)


class VirtualImri(nn.Module):
    """Holds the displacement network `g1` and the compositing network `g2`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.g1 = _DisplacementNetwork(config.width // 2)
        self.g2 = _CompositingNetwork(config.width)
