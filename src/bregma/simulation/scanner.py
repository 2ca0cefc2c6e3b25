"""Simulated scanners, which re-image a real skull-stripped T1 in its own world coordinates."""

from dataclasses import dataclass

import numpy as np

from bregma.compute import Array
from bregma.geometry import Affine, Grid, Volume, resample
from bregma.geometry.filters import gaussian_filter_mm
from bregma.geometry.morphology import compute_distance_map
from bregma.measure.head_mask import fill_head_mask
from bregma.preprocessing.brain_preparation import WHITE_PERCENTILE
from bregma.simulation.artefacts import add_noise
from bregma.simulation.noise import sample_smooth_noise
from bregma.simulation.partial_volume import apply_ramp

# All ranges and constants are heuristic. Intensities are fractions of white matter's.
_MARGIN_MM = 7.0
_STORED_WHITE_LEVEL = 1000
_POSE_SD_DEGREES = 5.0
_SHARPENING_SIGMA_MM = 0.7
_BONE_LEVEL = 0.08
# The skull base over the sphenoid sinus and both petrous bones, in fractions of the brain's box.
_SUSCEPTIBILITY_SITES = ((0.5, 0.76, 0.3), (0.14, 0.5, 0.2), (0.86, 0.5, 0.2))
_SUSCEPTIBILITY_SIGMA_MM = 11.0


@dataclass(frozen=True)
class Scanner:
    """An acquisition protocol and a skull stripper. The defaults simulate a plain rescan.

    Attributes:
        gamma: The exponent of the intensities. Above 1, it raises the grey-white contrast.
        sharpening: The weight of an unsharp mask. Below 0, it blurs.
        spacing_mm: The voxel size along each axis.
        noise_sd: The SD of the Rician noise.
        bias_sd: The SD of the logarithm of the bias field.
        susceptibility: The SD of the relative signal change at the skull base.
        dura_level: The mean intensity of the dura.
        margin_mm: The mean distance by which the stripping extends into dura and skull.
    """

    gamma: float = 1.0
    sharpening: float = 0.0
    spacing_mm: tuple[float, ...] = (1.0, 1.0, 1.0)
    noise_sd: float = 0.02
    bias_sd: float = 0.08
    susceptibility: float = 0.0
    dura_level: float = 0.0
    margin_mm: float = 0.0


def sample_scanner(rng: np.random.Generator) -> Scanner:
    """Draw a scanner whose T1s are still fit for surface reconstruction."""
    spacing_mm = np.full(3, rng.uniform(0.9, 1.1))
    spacing_mm[rng.integers(3)] *= rng.choice((1.0, 1.25))
    gamma = float(np.exp(rng.uniform(-0.45, 0.35)))
    return Scanner(
        gamma=gamma,
        sharpening=rng.uniform(-0.5, 0.9),
        spacing_mm=tuple(spacing_mm.tolist()),
        noise_sd=gamma * rng.uniform(0.005, 0.035),
        bias_sd=rng.uniform(0.02, 0.12),
        susceptibility=rng.uniform(0, 0.25),
        dura_level=rng.uniform(0.35, 0.8),
        margin_mm=max(rng.uniform(-1, 4), 0),
    )


def simulate_scan(t1: Volume, scanner: Scanner, rng: np.random.Generator) -> Volume:
    """Return the skull-stripped `t1` as `scanner` would image it, on a randomly tilted grid."""
    grid = _sample_grid(t1, scanner.spacing_mm, rng)
    white_level = np.percentile(t1.data[t1.data > 0], WHITE_PERCENTILE)
    t1 = t1.crop_to_box(t1.as_mask().find_bounding_box(_MARGIN_MM))
    mask = resample(t1.with_data(fill_head_mask(t1.data > 0).astype(np.float32)), onto=grid)
    image = resample(
        t1.with_data(t1.data / np.float32(white_level)), onto=grid, interpolation="cubic"
    )
    signal = np.maximum(image.data, 0) ** np.float32(scanner.gamma)
    inside = mask.data > 0.5
    if scanner.margin_mm:
        signal, inside = _add_meninges(image.with_data(signal), mask.data, scanner, rng)
    blurred = gaussian_filter_mm(image.with_data(signal), _SHARPENING_SIGMA_MM).data
    signal = signal + np.float32(scanner.sharpening) * (signal - blurred)
    signal *= np.exp(scanner.bias_sd * sample_smooth_noise(grid, 50.0, rng))
    signal *= _sample_susceptibility_gain(mask.with_data(inside), scanner.susceptibility, rng)
    noisy = add_noise(image.with_data(signal), scanner.noise_sd, int(rng.integers(2**31)))
    return Volume(np.ceil(_STORED_WHITE_LEVEL * noisy.data * inside).astype(np.int16), grid)


def _sample_grid(t1: Volume, spacing_mm: tuple[float, ...], rng: np.random.Generator) -> Grid:
    """Return a grid around the brain, with its axes turned slightly from RAS."""
    rotation = Affine.rigid(rng.normal(0, _POSE_SD_DEGREES, 3)).matrix[:3, :3]
    sparse = t1.crop_to_box(t1.grid.get_strided_box(500_000))
    points = sparse.grid.to_world(np.argwhere(sparse.data > 0)) @ rotation
    low, high = points.min(axis=0) - _MARGIN_MM, points.max(axis=0) + _MARGIN_MM
    centre = rotation @ (low + high) / 2 + rng.uniform(-0.5, 0.5, 3)
    return Grid.from_centre(np.ceil((high - low) / spacing_mm), rotation * spacing_mm, centre)


def _add_meninges(
    image: Volume, brain_fraction: Array, scanner: Scanner, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the signal with dura, bone and marrow around the brain, and a looser brain mask."""
    height = compute_distance_map(image.with_data(brain_fraction > 0.5))
    gap, thickness, texture = (sample_smooth_noise(image.grid, 8.0, rng) for _ in range(3))
    inner_mm = np.maximum(0.8 + 0.7 * gap, 0)
    outer_mm = inner_mm + np.maximum(1.5 + 0.6 * thickness, 0)
    beyond_csf, beyond_dura = (np.clip(height - edge + 0.5, 0, 1) for edge in (inner_mm, outer_mm))
    marrow = apply_ramp(texture, 0.5, midpoint=1.2)
    exterior = (
        _BONE_LEVEL
        + (beyond_csf - beyond_dura) * (scanner.dura_level * (1 + 0.15 * texture) - _BONE_LEVEL)
        + beyond_dura * marrow
    )
    inside = height <= np.maximum(scanner.margin_mm + thickness, 0)
    return image.data + (1 - brain_fraction) * exterior, inside


def _sample_susceptibility_gain(mask: Volume, sd: float, rng: np.random.Generator) -> Array:
    """Return a gain that differs from 1 near the air cavities, on a grid close to RAS."""
    gain = np.ones(mask.grid.shape, np.float32)
    for site in _SUSCEPTIBILITY_SITES:
        centre = np.multiply(site, mask.grid.shape) + rng.normal(0, 4, 3)
        x, y, z = (
            np.exp(-0.5 * np.square((np.arange(size) - middle) * step / _SUSCEPTIBILITY_SIGMA_MM))
            for size, middle, step in zip(mask.grid.shape, centre, mask.grid.spacing, strict=True)
        )
        gain *= np.exp(rng.normal(0, sd) * x[:, None, None] * y[:, None] * z, dtype=np.float32)
    return gain
