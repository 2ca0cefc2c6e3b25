"""SynDiff (Özbey et al., 2023) for paired data: adversarial diffusion in four steps."""

from itertools import pairwise
from math import gcd, pi, sqrt

import torch
from torch import Tensor, nn
from torch.nn import functional

from bregma.synthesis.presets import ModelConfig

DIFFUSION_STEP_COUNT, LATENT_SIZE = 4, 100
_BETA_MIN, _BETA_MAX = 0.1, 20.0
_CHANNEL_MULTIPLIERS = (1, 1, 2, 2, 4, 4)
_ATTENTION_LEVEL = 4  # A 256-pixel input has 16 pixels at this level.


def _compute_alpha_bar(step: Tensor) -> Tensor:
    """Return the signal fraction of the variance after `step` steps, as (batch, 1, 1, 1)."""
    time = step.float().view(-1, 1, 1, 1) / DIFFUSION_STEP_COUNT
    return torch.exp(-_BETA_MIN * time - 0.5 * (_BETA_MAX - _BETA_MIN) * time**2)


def sample_forward_pair(clean: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    """Sample the forward diffusion of `clean` at `step` and at `step + 1`."""
    alpha_bar, next_alpha_bar = _compute_alpha_bar(step), _compute_alpha_bar(step + 1)
    first = alpha_bar.sqrt() * clean + (1 - alpha_bar).sqrt() * torch.randn_like(clean)
    alpha = next_alpha_bar / alpha_bar
    return first, alpha.sqrt() * first + (1 - alpha).sqrt() * torch.randn_like(clean)


def sample_posterior(clean: Tensor, noisier: Tensor, step: Tensor, noise: Tensor) -> Tensor:
    """Sample the image at `step`, given `clean` and the image `noisier` at `step + 1`."""
    alpha_bar, next_alpha_bar = _compute_alpha_bar(step), _compute_alpha_bar(step + 1)
    alpha = next_alpha_bar / alpha_bar
    mean = (alpha_bar.sqrt() * (1 - alpha) * clean + alpha.sqrt() * (1 - alpha_bar) * noisier) / (
        1 - next_alpha_bar
    )
    return mean + ((1 - alpha) * (1 - alpha_bar) / (1 - next_alpha_bar)).sqrt() * noise


class _TimeEmbedding(nn.Module):
    """Random Fourier features of the timestep, followed by an MLP."""

    frequencies: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", 16 * torch.randn(size // 2))
        self.layers = nn.Sequential(nn.Linear(size, size), nn.SiLU(), nn.Linear(size, size))

    def forward(self, step: Tensor) -> Tensor:
        angles = 2 * pi * self.frequencies * (step[:, None] + 1) / DIFFUSION_STEP_COUNT
        return functional.silu(self.layers(torch.cat([angles.sin(), angles.cos()], 1)))


class _AdaptiveNorm(nn.Module):
    """Group normalisation whose scale and offset come from the latent."""

    def __init__(self, channels: int, embedding: int) -> None:
        super().__init__()
        self.groups = gcd(max(channels // 4, 1), channels, 32)
        self.style = nn.Linear(embedding, 2 * channels)

    def forward(self, features: Tensor, latent: Tensor) -> Tensor:
        scale, offset = self.style(latent)[..., None, None].chunk(2, 1)
        return functional.silu(functional.group_norm(features, self.groups) * (1 + scale) + offset)


class _ResidualBlock(nn.Module):
    """BigGAN's block, which may halve or double the resolution, and may end in attention."""

    def __init__(
        self, inputs: int, outputs: int, embedding: int, zoom: float = 1, attention: bool = False
    ) -> None:
        super().__init__()
        self.zoom = zoom
        self.norms = nn.ModuleList(_AdaptiveNorm(n, embedding) for n in (inputs, outputs))
        self.first, self.second = (nn.Conv2d(n, outputs, 3, 1, 1) for n in (inputs, outputs))
        self.time, self.skip = nn.Linear(embedding, outputs), nn.Conv2d(inputs, outputs, 1)
        self.attention = nn.MultiheadAttention(outputs, 1, batch_first=True) if attention else None

    def forward(self, features: Tensor, time: Tensor, latent: Tensor) -> Tensor:
        residual = self.first(self._resize_features(self.norms[0](features, latent)))
        residual = self.second(self.norms[1](residual + self.time(time)[..., None, None], latent))
        result: Tensor = (self.skip(self._resize_features(features)) + residual) / sqrt(2)
        if self.attention is not None:
            tokens = functional.group_norm(result, 1).flatten(2).mT
            attended = self.attention(tokens, tokens, tokens, need_weights=False)[0]
            result = (result + attended.mT.reshape(result.shape)) / sqrt(2)
        return result

    def _resize_features(self, features: Tensor) -> Tensor:
        if self.zoom < 1:
            return functional.avg_pool2d(features, 2)
        return functional.interpolate(features, scale_factor=2.0) if self.zoom > 1 else features


class SynDiff(nn.Module):
    """An NCSN++ U-Net that predicts the clean MRI. Sides are multiples of 32."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        size, self.outputs = 4 * config.width, config.outputs
        self.time = _TimeEmbedding(size)
        self.latent = nn.Sequential(
            nn.Linear(LATENT_SIZE, size), nn.SiLU(), nn.Linear(size, size), nn.SiLU()
        )
        self.first = nn.Conv2d(config.inputs + config.outputs, config.width, 3, 1, 1)
        self.down, self.up = nn.ModuleList(), nn.ModuleList()
        levels, skips = [config.width * n for n in _CHANNEL_MULTIPLIERS], [config.width]
        for level, width in enumerate(levels):
            zooms = (1, 1, 0.5) if level < len(levels) - 1 else (1, 1)
            for zoom in zooms:
                attention = level == _ATTENTION_LEVEL and zoom == 1
                self.down.append(_ResidualBlock(skips[-1], width, size, zoom, attention))
                skips.append(width)
        channels = skips[-1]
        self.middle = nn.ModuleList(
            _ResidualBlock(channels, channels, size, 1, a) for a in (True, False)
        )
        for level, width in reversed(list(enumerate(levels))):
            for n in range(3):
                attention = level == _ATTENTION_LEVEL and n == 2
                self.up.append(_ResidualBlock(channels + skips.pop(), width, size, 1, attention))
                channels = width
            if level:
                self.up.append(_ResidualBlock(width, width, size, 2))
        self.last = nn.Sequential(
            nn.GroupNorm(1, channels), nn.SiLU(), nn.Conv2d(channels, config.outputs, 3, 1, 1)
        )

    def denoise(self, noisy: Tensor, ultrasound: Tensor, step: Tensor, latent: Tensor) -> Tensor:
        """Predict the clean MRI from `noisy`, the image at `step + 1`."""
        conditioning = (
            self.time(step),
            self.latent(functional.normalize(latent) * sqrt(LATENT_SIZE)),
        )
        skips = [self.first(torch.cat([noisy, ultrasound], 1))]
        for block in self.down:
            skips.append(block(skips[-1], *conditioning))
        features = skips[-1]
        for block in self.middle:
            features = block(features, *conditioning)
        for block in self.up:
            block_input = features if block.zoom == 2 else torch.cat([features, skips.pop()], 1)
            features = block(block_input, *conditioning)
        return torch.tanh(self.last(features).float())

    def forward(self, ultrasound: Tensor) -> Tensor:
        """Sample an MRI, with the same seeded noise for every slice so that slices agree."""
        rng, count = torch.Generator().manual_seed(0), len(ultrasound)

        def sample_noise(*shape: int) -> Tensor:
            return torch.randn(shape, generator=rng).to(ultrasound.device).expand(count, *shape)

        shape = (self.outputs, *ultrasound.shape[2:])
        image = sample_noise(*shape)
        for step_index in reversed(range(DIFFUSION_STEP_COUNT)):
            step = torch.full((count,), step_index, device=ultrasound.device)
            clean = self.denoise(image, ultrasound, step, sample_noise(LATENT_SIZE))
            image = sample_posterior(clean, image, step, sample_noise(*shape))
        return image


class DiffusionDiscriminator(nn.Module):
    """Scores whether `image` is a plausible reverse diffusion step from `noisier`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        widths = [config.inputs + 2 * config.outputs, *(config.width * n for n in (1, 2, 4, 8))]
        self.time = _TimeEmbedding(4 * config.width)
        self.stages = nn.ModuleList(nn.Conv2d(a, b, 4, 2, 1) for a, b in pairwise(widths))
        self.told = nn.ModuleList(nn.Linear(4 * config.width, width) for width in widths[1:])
        self.score = nn.Linear(widths[-1], 1)

    def forward(self, image: Tensor, noisier: Tensor, ultrasound: Tensor, step: Tensor) -> Tensor:
        features, time = torch.cat([image, noisier, ultrasound], 1), self.time(step)
        for stage, projection in zip(self.stages, self.told, strict=True):
            features = functional.leaky_relu(
                stage(features) + projection(time)[..., None, None], 0.2
            )
        score: Tensor = self.score(features.mean((2, 3))).float()
        return score
