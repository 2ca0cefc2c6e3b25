"""Cavities and shadows added to an acquired sweep, preserving its speckle elsewhere.

Intensities are 0 for no echo, about 1 for tissue and NaN outside the sweep. `apex` is the point
from which the beams diverge.
"""

import numpy as np

from bregma.compute import Array
from bregma.geometry import Grid, Volume, sample_volume
from bregma.geometry.filters import gaussian_filter_mm
from bregma.geometry.morphology import compute_distance_map
from bregma.simulation.noise import sample_smooth_noise


def sample_irregular_ball(
    grid: Grid, centre: Array, radius: float, rng: np.random.Generator
) -> Volume:
    """Sample the mask of a randomly deformed ball of `radius` mm."""
    distance = np.linalg.norm((grid.compute_points() - centre) * rng.uniform(0.85, 1.2, 3), axis=-1)
    return Volume(distance < radius * (1 + 0.1 * sample_smooth_noise(grid, 5.0, rng)), grid)


def add_cavity(
    echo: Volume, cavity: Volume, apex: Array, rng: np.random.Generator, *, blood: bool = False
) -> Volume:
    """Add anechoic fluid with an echogenic wall and posterior acoustic enhancement.

    With `blood`, the deepest 20% of the cavity is as echogenic as tumour.
    """
    cavity_fraction = gaussian_filter_mm(cavity, rng.uniform(0.4, 0.8))
    upstream_fraction = compute_upstream_fraction(cavity_fraction, apex)
    wall = rng.uniform(0, 0.9) * np.exp(-((compute_distance_map(cavity) / 1.2) ** 2))
    tissue = echo.data * (1 + rng.uniform(0.1, 1.0) * upstream_fraction) + wall
    contents = np.full(echo.grid.shape, rng.uniform(0.03, 0.22), np.float32)
    if blood:
        ranges = _compute_beam_geometry(echo, apex)[2]
        contents += 1.2 * np.clip(ranges - np.percentile(ranges[cavity.data], 80), 0, 1)
    contents *= np.exp(0.25 * rng.standard_normal(contents.shape, np.float32))
    return echo.with_data(tissue + cavity_fraction.data * (contents - tissue))


def compute_upstream_fraction(fluid_fraction: Volume, apex: Array) -> Array:
    """Return the mean of `fluid_fraction` over the 10 mm of beam before each voxel."""
    points, beams, _ = _compute_beam_geometry(fluid_fraction, apex)
    samples = [sample_volume(fluid_fraction, points - mm * beams) for mm in (2, 4, 7, 10)]
    return np.asarray(np.mean(samples, axis=0))


def add_shadow(
    echo: Volume, obstacle: Array, radius: float, apex: Array, rng: np.random.Generator
) -> Volume:
    """Add the acoustic shadow of a disc of `radius` mm at the point `obstacle`."""
    _, beams, ranges = _compute_beam_geometry(echo, apex)
    distance = float(np.linalg.norm(obstacle - apex))
    lateral_distance = np.linalg.norm(
        beams * distance - (obstacle - apex).astype(np.float32), axis=-1
    )
    shadow = np.clip((radius - lateral_distance) / 1.5 + 0.5, 0, 1) * np.clip(
        ranges - distance, 0, 1
    )
    return echo.with_data(echo.data * (1 - rng.uniform(0.75, 0.95) * shadow))


def _compute_beam_geometry(echo: Volume, apex: Array) -> tuple[Array, Array, Array]:
    points = echo.grid.compute_points()
    rays = points - apex.astype(np.float32)
    ranges = np.linalg.norm(rays, axis=-1)
    return points, rays / np.maximum(ranges, 1e-3)[..., None], ranges
