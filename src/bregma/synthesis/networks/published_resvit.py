"""The ResViT of Esteban-Sinovas et al. (2026), with the tensor names of its released weights."""

from math import gcd

import torch
from torch import Tensor, nn
from torch.nn import functional

from bregma.synthesis.networks.swin import (
    compute_position_index,
    merge_windows,
    partition_windows,
)
from bregma.synthesis.presets import ModelConfig

_HEAD_COUNT, _LAYER_COUNT = 8, 4
_MASKED_LOGIT = -100.0


def _build_convolution(
    dimensions: int, inputs: int, outputs: int, size: int, stride: int = 1
) -> list[nn.Module]:
    if dimensions == 3:
        return [nn.Conv3d(inputs, outputs, size, stride, size // 2)]
    if stride > 1 or size == 1:
        return [nn.Conv2d(inputs, outputs, size, stride, size // 2)]
    # The padding is a module because the released tensor names count it.
    return [nn.ReflectionPad2d(size // 2), nn.Conv2d(inputs, outputs, size)]


def _build_norm(dimensions: int, channels: int) -> nn.Module:
    # GroupNorm is equivalent, but loses precision on large channels-last tensors.
    return nn.InstanceNorm2d(channels) if dimensions == 2 else nn.InstanceNorm3d(channels)


def _build_norm_and_relu(dimensions: int, channels: int) -> list[nn.Module]:
    return [_build_norm(dimensions, channels), nn.ReLU()]


class _Attention(nn.Module):
    """Multi-head attention with a relative position bias, on (batch, windows, tokens, channels)."""

    rpi: Tensor

    def __init__(self, channels: int, dimensions: int, window: int) -> None:
        super().__init__()
        self.head_count = gcd(channels, _HEAD_COUNT)
        self.rpb = nn.Parameter(torch.zeros((2 * window - 1) ** dimensions, self.head_count))
        self.register_buffer("rpi", compute_position_index(dimensions, window), persistent=False)
        self.qkv, self.proj = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)

    def forward(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        heads = self.qkv(tokens).unflatten(-1, (3, self.head_count, -1)).transpose(2, 4)
        query, key, value = heads.unbind(3)
        bias = self.rpb[self.rpi].movedim(-1, 0)
        if mask is not None:
            bias = bias + mask[:, None]
        attended = functional.scaled_dot_product_attention(query, key, value, bias.to(query.dtype))
        result: Tensor = self.proj(attended.transpose(2, 3).flatten(3))
        return result


class _SwinLayer(nn.Module):
    """A transformer layer on (batch, ..., channels), whose windows are rolled by `shift`."""

    def __init__(self, channels: int, dimensions: int, window: int, shift: int) -> None:
        super().__init__()
        self.window, self.shift = window, shift
        self.n1, self.n2 = nn.LayerNorm(channels), nn.LayerNorm(channels)
        self.attn = _Attention(channels, dimensions, window)
        # The identity has the index of the released network's dropout.
        self.mlp = nn.Sequential(
            nn.Linear(channels, 4 * channels),
            nn.GELU(),
            nn.Identity(),
            nn.Linear(4 * channels, channels),
        )

    def forward(self, features: Tensor) -> Tensor:
        axes = list(range(1, features.ndim - 1))
        rolled = self.n1(features).roll([-self.shift] * len(axes), axes)
        # The released 3D network was trained without a mask.
        mask = self._compute_mask(features) if self.shift and len(axes) == 2 else None
        attended = self.attn(partition_windows(rolled, self.window), mask)
        merged = merge_windows(attended, features.shape, self.window)
        features = features + merged.roll([self.shift] * len(axes), axes)
        result: Tensor = features + self.mlp(self.n2(features))
        return result

    def _compute_mask(self, features: Tensor) -> Tensor:
        """Return (windows, tokens, tokens) logits that separate the edges joined by the roll."""
        rows, columns = (
            torch.arange(size, device=features.device) >= size - self.shift
            for size in features.shape[1:3]
        )
        labels = partition_windows((2 * rows[:, None] + columns)[None, ..., None], self.window)[0]
        return _MASKED_LOGIT * (labels != labels.transpose(1, 2))


class _Swin(nn.Module):
    """Alternating plain and shifted layers, on (batch, channels, ...)."""

    def __init__(self, channels: int, dimensions: int) -> None:
        super().__init__()
        self.window = 8 if dimensions == 2 else 4
        shifts = [index % 2 * self.window // 2 for index in range(_LAYER_COUNT)]
        self.layers = nn.Sequential(
            *(_SwinLayer(channels, dimensions, self.window, shift) for shift in shifts)
        )

    def forward(self, features: Tensor) -> Tensor:
        sizes = features.shape[2:]
        padding = [count for size in reversed(sizes) for count in (0, -size % self.window)]
        result: Tensor = self.layers(functional.pad(features, padding).movedim(1, -1))
        return result.movedim(-1, 1)[:, :, *map(slice, sizes)]


class _Block(nn.Module):
    """A residual block, optionally aggregated with a Swin branch."""

    def __init__(self, channels: int, dimensions: int, has_transformer: bool) -> None:
        super().__init__()
        residual = nn.Sequential(
            *_build_convolution(dimensions, channels, channels, 3),
            *_build_norm_and_relu(dimensions, channels),
            *_build_convolution(dimensions, channels, channels, 3),
            _build_norm(dimensions, channels),
        )
        self.cnn = nn.ModuleDict({"b": residual})
        self.trans = _Swin(channels, dimensions) if has_transformer else None
        if has_transformer:
            (projection,) = _build_convolution(dimensions, 2 * channels, channels, 1)
            # It starts by selecting the convolutional branch, so enabling attention loses nothing.
            nn.init.dirac_(projection.get_parameter("weight"))
            self.agg = nn.Sequential(projection, *_build_norm_and_relu(dimensions, channels))

    def forward(self, features: Tensor, attention: bool) -> Tensor:
        result: Tensor = features + self.cnn["b"](features)
        if self.trans is not None:
            attended = self.trans(features) if attention else torch.zeros_like(result)
            result = self.agg(torch.cat([result, attended], 1))
        return result


class PublishedResViT(nn.Module):
    """Maps (batch, inputs, ...) to (batch, outputs, ...) in -1 to 1. Sides are multiples of 4."""

    def __init__(self, design: ModelConfig) -> None:
        super().__init__()
        self.attention = True
        width, dimensions = design.width, design.dimensions
        transposed = nn.ConvTranspose2d if dimensions == 2 else nn.ConvTranspose3d
        self.enc = nn.Sequential(
            *_build_convolution(dimensions, design.inputs, width, 7),
            *_build_norm_and_relu(dimensions, width),
            *_build_convolution(dimensions, width, 2 * width, 3, 2),
            *_build_norm_and_relu(dimensions, 2 * width),
            *_build_convolution(dimensions, 2 * width, 4 * width, 3, 2),
            *_build_norm_and_relu(dimensions, 4 * width),
        )
        middle = design.blocks // 2
        self.arts = nn.ModuleList(
            _Block(4 * width, dimensions, index in (middle, middle + 1))
            for index in range(design.blocks)
        )
        self.dec = nn.Sequential(
            transposed(4 * width, 2 * width, 4, 2, 1),
            *_build_norm_and_relu(dimensions, 2 * width),
            transposed(2 * width, width, 4, 2, 1),
            *_build_norm_and_relu(dimensions, width),
            *_build_convolution(dimensions, width, design.outputs, 7),
        )

    def forward(self, ultrasound: Tensor) -> Tensor:
        features = self.enc(ultrasound)
        for block in self.arts:
            features = block(features, self.attention)
        return torch.tanh(self.dec(features).float())
