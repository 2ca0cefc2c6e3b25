"""Self-attention within shifted windows (Liu et al., 2021), in two or three dimensions."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_HEAD_WIDTH = 32


def compute_position_index(dimensions: int, window: int) -> Tensor:
    """Return the (tokens, tokens) index of each pair's offset within a window."""
    positions = torch.cartesian_prod(*[torch.arange(window, device="cpu")] * dimensions)
    strides = (2 * window - 1) ** torch.arange(dimensions - 1, -1, -1, device="cpu")
    return ((positions[:, None] - positions + window - 1) * strides).sum(-1)


def partition_windows(features: Tensor, window: int) -> Tensor:
    """Reshape (batch, ..., channels) to (batch, windows, tokens, channels)."""
    batch, *sizes, channels = features.shape
    split = features.reshape(batch, *(n for size in sizes for n in (size // window, window)), -1)
    last = split.ndim - 1
    windows = split.permute(0, *range(1, last, 2), *range(2, last, 2), last)
    return windows.reshape(batch, -1, window ** len(sizes), channels)


def merge_windows(tokens: Tensor, shape: torch.Size, window: int) -> Tensor:
    """Invert `partition_windows` for features of `shape`."""
    counts = [size // window for size in shape[1:-1]]
    split = tokens.reshape(shape[0], *counts, *[window] * len(counts), -1)
    order = [axis + offset for axis in range(1, len(counts) + 1) for offset in (0, len(counts))]
    return split.permute(0, *order, -1).reshape(shape)


class WindowAttention(nn.Module):
    """One transformer layer on (batch, ..., channels), with windows moved by `shift` voxels."""

    offsets: Tensor

    def __init__(self, channels: int, dimensions: int, window: int, shift: int) -> None:
        super().__init__()
        self.window, self.shift = window, shift
        self.heads = channels // _HEAD_WIDTH if channels % _HEAD_WIDTH == 0 else 1
        self.norm = nn.LayerNorm(channels)
        self.project, self.merge = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)
        self.mix = nn.Sequential(
            nn.LayerNorm(channels),
            nn.Linear(channels, 2 * channels),
            nn.GELU(),
            nn.Linear(2 * channels, channels),
        )
        span = 2 * window - 1
        self.position_bias = nn.Parameter(torch.zeros(self.heads, span**dimensions))
        # `position_bias` is in Fortran order, and the index is in C order.
        order = torch.arange(span**dimensions).reshape([span] * dimensions)
        offsets = order.permute(*reversed(range(dimensions))).flatten()
        offsets = offsets[compute_position_index(dimensions, window)]
        self.register_buffer("offsets", offsets, persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        sizes = features.shape[1:-1]
        # Padding shifts the windows without joining opposite edges, as rolling would.
        padding = [0, 0]
        for size in reversed(sizes):
            padding += [self.shift, -(size + self.shift) % self.window]
        padded = functional.pad(self.norm(features), padding)
        tokens = partition_windows(padded, self.window).flatten(0, 1)

        parts = self.project(tokens).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        bias = self.position_bias[:, self.offsets].to(parts.dtype)
        attended = functional.scaled_dot_product_attention(parts[0], parts[1], parts[2], bias)
        tokens = self.merge(attended.transpose(1, 2).flatten(2))

        padded = merge_windows(tokens, padded.shape, self.window)
        features = features + padded[:, *(slice(self.shift, self.shift + n) for n in sizes)]
        result: Tensor = features + self.mix(features)
        return result


class Swin(nn.Sequential):
    """A plain layer and a shifted one, on (batch, channels, ...)."""

    def __init__(self, channels: int, dimensions: int, window: int) -> None:
        super().__init__(
            *(WindowAttention(channels, dimensions, window, shift) for shift in (0, window // 2))
        )

    def forward(self, input: Tensor) -> Tensor:
        features = input.movedim(1, -1)
        for layer in self:
            features = layer(features)
        return features.movedim(-1, 1)
