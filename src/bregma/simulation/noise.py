"""Smooth random fields."""

import numpy as np

from bregma.compute import Array
from bregma.geometry import Grid, Volume, Warp, resample
from bregma.geometry.filters import gaussian_filter_voxels


def _sample_coarse_noise(
    grid: Grid, scale: float, rng: np.random.Generator, channel_count: int
) -> tuple[Array, Grid]:
    coarse = Grid.from_points(grid.corners, scale / 1.5, margin=2 * scale)
    noise = gaussian_filter_voxels(
        rng.standard_normal((*coarse.shape, channel_count), np.float32), 1.5
    )
    return noise / noise[3:-3, 3:-3, 3:-3].std(), coarse


def sample_smooth_noise(grid: Grid, scale: float, rng: np.random.Generator) -> Array:
    """Sample noise of about unit variance, smoothed with a sigma of `scale` mm."""
    noise, coarse = _sample_coarse_noise(grid, scale, rng, 1)
    return resample(Volume(noise[..., 0], coarse), onto=grid, antialias=False).data


def sample_speckle(grid: Grid, rng: np.random.Generator, log_sd: float = 0.2) -> Array:
    """Sample multiplicative log-normal speckle with a median of 1 and a grain of about 1 mm."""
    noise = gaussian_filter_voxels(rng.standard_normal(grid.shape, np.float32), 0.35 / grid.spacing)
    return np.asarray(np.exp(log_sd * noise / noise.std()))


def sample_random_warp(
    grid: Grid, scale: float, amplitude: float, rng: np.random.Generator
) -> Warp:
    """Sample a warp smoothed over `scale` mm, with an SD of about `amplitude` mm per axis."""
    noise, coarse = _sample_coarse_noise(grid, scale, rng, 3)
    return Warp(amplitude * noise, coarse)
