"""Ultrasound image formation from tissue reflectivity, for every simulated sweep.

Intensities are relative to brain tissue. All coefficients are heuristic.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bregma.compute import Array
from bregma.geometry import Affine, Grid, Volume
from bregma.geometry.filters import gaussian_filter_voxels
from bregma.geometry.morphology import compute_distance_map
from bregma.simulation.noise import sample_smooth_noise

_SHADOW_OPACITY = 0.85
_SPECKLE_LOG_SD, _SPECKLE_SIGMA_MM = 0.13, 0.275
_FLUID_ECHO, _BLOOD_ECHO, _WALL_ECHO = 0.12, 1.1, 0.8
_BLOOD_DEPTH_PERCENTILE = 80


@dataclass(frozen=True)
class BeamGeometry:
    """The beams through an isotropic `grid`, whose third axis points away from the probe.

    `rays` are the vectors from the beams' apex to each voxel, along the grid's axes. `depth` is
    each voxel's distance in mm from the probe's face. `half_angles` bound the sector, in radians.
    """

    grid: Grid
    spacing_mm: float
    rays: Array
    depth: Array
    half_angles: Array

    @cached_property
    def angles(self) -> Array:
        """The (x, y, z, 2) lateral and elevational angles of each voxel's beam, in radians."""
        return np.asarray(np.arctan2(self.rays[..., :2], self.rays[..., 2:]))


@dataclass(frozen=True)
class ScannerConfig:
    """Acquisition parameters. Each image samples a value uniformly from each `_range`.

    The noise floor grows quadratically with depth and reaches its sampled value at
    `noise_depth_mm`. `psf_sigma_mm` is the point spread function's sigma along each grid axis.
    """

    noise_depth_mm: float
    noise_range: tuple[float, float] = (0.05, 0.5)
    attenuation_length_range_mm: tuple[float, float] = (70, 250)
    near_field_echo: float = 2.2
    near_field_mm: float = 1.6
    psf_sigma_mm: tuple[float, float, float] = (0.45, 0.6, 0.3)


def sample_probe_frame(origin: Array, inward: Array, rng: np.random.Generator) -> Affine:
    """Sample a probe-to-world transform at `origin`, with z along the unit vector `inward`."""
    lateral = np.cross(inward, rng.normal(size=3))
    lateral /= np.linalg.norm(lateral)
    axes = np.stack([lateral, np.cross(inward, lateral), inward], 1)
    return Affine.from_linear((0, 0, 0), axes, origin)


def form_image(
    reflectivity: Array,
    beams: BeamGeometry,
    scanner: ScannerConfig,
    rng: np.random.Generator,
    *,
    cavity: Array,
    has_blood: bool = False,
    has_shadow: bool = False,
) -> tuple[Array, Array]:
    """Return the B-mode image of `reflectivity`, and the 0-1 map of any acoustic shadow.

    The stages are the resection `cavity`, shadowing, attenuation, the noise floor, near-field
    reverberation, the point spread function and speckle.
    """
    depth, spacing = beams.depth, beams.spacing_mm
    echo = reflectivity.copy()
    if cavity.any():
        echo = _add_resection(echo, cavity, beams, has_blood, rng)
    shadow = has_shadow * _sample_shadow(beams, rng)
    attenuation = np.exp(-depth / rng.uniform(*scanner.attenuation_length_range_mm))
    echo *= (1 - _SHADOW_OPACITY * shadow) * attenuation
    # Time-gain compensation amplifies noise with depth.
    echo += rng.uniform(*scanner.noise_range) * (depth / scanner.noise_depth_mm) ** 2
    echo += scanner.near_field_echo * np.exp(-((depth / scanner.near_field_mm) ** 2))
    noise = rng.standard_normal(beams.grid.shape, np.float32)
    speckle = gaussian_filter_voxels(noise, _SPECKLE_SIGMA_MM / spacing)
    echo = gaussian_filter_voxels(echo, np.divide(scanner.psf_sigma_mm, spacing))
    return echo * np.exp(_SPECKLE_LOG_SD * speckle / speckle.std()), shadow


def _add_resection(
    echo: Array, cavity: Array, beams: BeamGeometry, has_blood: bool, rng: np.random.Generator
) -> Array:
    """Add anechoic saline with an echogenic wall and posterior acoustic enhancement."""
    spacing = beams.spacing_mm
    cavity_fraction = gaussian_filter_voxels(cavity, 0.5 / spacing)
    wall = np.exp(-((compute_distance_map(Volume(cavity, beams.grid)) / 1.2) ** 2))
    path_mm = gaussian_filter_voxels(np.cumsum(cavity, axis=2) * spacing, 1.0 / spacing)
    below_floor_mm = np.cumsum((path_mm > 1) & ~cavity, axis=2) * spacing
    enhancement = rng.uniform(0.3, 1.0) * np.minimum(path_mm / 20, 1) * np.exp(-below_floor_mm / 8)
    contents = np.full(echo.shape, _FLUID_ECHO, np.float32)
    if has_blood:
        blood_depth = np.percentile(beams.depth[cavity], _BLOOD_DEPTH_PERCENTILE)
        blood_echo = _BLOOD_ECHO + 0.3 * sample_smooth_noise(beams.grid, 1.5, rng)
        contents += np.clip(beams.depth - blood_depth, 0, 1) * blood_echo
    tissue = echo * (1 + enhancement) + _WALL_ECHO * wall
    return np.asarray((1 - cavity_fraction) * tissue + cavity_fraction * contents)


def _sample_shadow(beams: BeamGeometry, rng: np.random.Generator) -> Array:
    """Sample the 0-1 shadow of an air bubble or a clip near the side of the sector."""
    azimuth = rng.uniform(0, 2 * np.pi)
    centre = 0.7 * beams.half_angles * [np.cos(azimuth), np.sin(azimuth)]
    off_axis = np.linalg.norm(beams.angles - centre.astype(np.float32), axis=-1)
    behind = np.clip((beams.depth - rng.uniform(3, 20)) / 3, 0, 1)
    return np.asarray(np.clip((rng.uniform(0.07, 0.12) - off_axis) / 0.03 + 0.5, 0, 1) * behind)
