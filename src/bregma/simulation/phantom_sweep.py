"""Domain-randomised training sweeps of a phantom, with a random sector and scanner."""

from dataclasses import dataclass
from typing import get_args

import numpy as np

from bregma.compute import Array
from bregma.geometry import Affine, Grid, Volume, sample_volume
from bregma.geometry.filters import gaussian_filter_voxels
from bregma.simulation.carving import sample_irregular_ball
from bregma.simulation.image_formation import (
    BeamGeometry,
    ScannerConfig,
    form_image,
    sample_probe_frame,
)
from bregma.simulation.noise import sample_smooth_noise
from bregma.simulation.phantom import HealthyBrain, Phantom
from bregma.types import Contrast

# These values and the sampling ranges below are heuristic.
_APEX_MM = 40.0  # The distance from the beams' apex to the probe's face.
_CAVITY_PROBABILITY, _SHADOW_PROBABILITY = 0.1, 0.3


@dataclass(frozen=True)
class PhantomSweep:
    """A sweep of median 1, a point near its probe's face, and its normalised MRI per contrast.

    The volumes share a grid and are NaN outside the sector.
    """

    ultrasound: Volume
    probe: Array
    mris: dict[Contrast, Volume]


def simulate_phantom_sweep(brain: HealthyBrain, spacing: float, seed: int) -> PhantomSweep:
    """Simulate a sweep at `spacing` mm over a random tumour, sometimes with a cavity or shadow."""
    rng = np.random.default_rng(seed)
    frame, radius = _place_probe(brain, rng), rng.uniform(5, 17)
    beams, sector = _sample_sector(frame, spacing, rng)
    grid = beams.grid
    centre = frame(np.array([*rng.normal(0, 4, 2), radius * rng.uniform(0.6, 1.3) + 2]))
    phantom = Phantom.from_brain(brain, grid, centre, radius, rng)

    reflectivity = _compute_reflectivity(phantom, rng) * _sample_gain(phantom, beams, rng)
    cavity = np.zeros(grid.shape, bool)
    if rng.random() < _CAVITY_PROBABILITY:
        cavity_radius = min(radius, 12) * rng.uniform(0.5, 1)
        cavity = sample_irregular_ball(grid, centre, cavity_radius, rng).data
    scanner, has_shadow = _sample_scanner(rng), rng.random() < _SHADOW_PROBABILITY
    image, _ = form_image(reflectivity, beams, scanner, rng, cavity=cavity, has_shadow=has_shadow)
    image = _augment_image(image, beams, rng)
    image = np.where(sector, image / np.median(image[sector]), np.float32(np.nan))
    # In a real sweep, the probe's position is only an estimate.
    probe = frame(np.array([*rng.normal(0, 3, 2), 1.0]))
    mris = {
        contrast: Volume(np.where(sector, phantom.simulate_mri(contrast, cavity), np.nan), grid)
        for contrast in get_args(Contrast)
    }
    return PhantomSweep(Volume(image, grid), probe, mris)


def _place_probe(brain: HealthyBrain, rng: np.random.Generator) -> Affine:
    """Sample a probe frame on the brain's surface, excluding its inferior side."""
    distance = brain.surface_distance
    points = distance.grid.to_world(3 * np.argwhere(np.abs(distance.data[::3, ::3, ::3]) < 0.7))
    face = rng.choice(points[points[:, 2] > np.percentile(points[:, 2], 18)])
    steps = 6 * np.eye(3)
    inward = sample_volume(distance, face - steps, fill=6) - sample_volume(
        distance, face + steps, fill=6
    )
    inward = Affine.rigid(rng.normal(0, 7, 3))(inward / np.linalg.norm(inward))
    return sample_probe_frame(face + rng.uniform(-2.5, 3) * inward, inward, rng)


def _sample_sector(
    frame: Affine, spacing: float, rng: np.random.Generator
) -> tuple[BeamGeometry, Array]:
    """Sample the beams of a fanned or translated probe, and the mask of the swept sector."""
    max_depth, half_face = rng.uniform(36, 52), rng.uniform((8, 10), (18, 17))
    divergence = rng.uniform((0.25, 0.0), (0.6, 0.35))
    half_widths = half_face + divergence * max_depth
    shape = np.ceil(np.append(2 * half_widths, max_depth + 5) / spacing)
    probe_grid = Grid.from_centre(shape, spacing, (0, 0, max_depth / 2 - 1))
    points = probe_grid.compute_points()
    jitter = sample_smooth_noise(probe_grid, 6.0, rng)[:, :, :1]
    face_offset = points[..., 0] ** 2 * rng.uniform(0, 0.008) + rng.normal(0, 0.06) * points[..., 1]
    depth = (points[..., 2] + face_offset + 0.4 * jitter).astype(np.float32)
    edge_distance = np.abs(points[..., :2]) - half_face - divergence * points[..., 2:]
    sector = (edge_distance.max(axis=-1) < 0.7 * jitter) & (depth > 0) & (depth < max_depth)
    grid = Grid(probe_grid.shape, frame.matrix @ probe_grid.affine)
    rays = points + np.array([0, 0, _APEX_MM], np.float32)
    half_angles = np.arctan2(half_widths, _APEX_MM + max_depth)
    return BeamGeometry(grid, spacing, rays, depth, half_angles), sector


def _compute_reflectivity(phantom: Phantom, rng: np.random.Generator) -> Array:
    """Return the phantom's reflectivity relative to white matter."""

    def sample_modulation(scale: float, max_log_sd: float) -> Array:
        return np.exp(
            rng.uniform(0.3, 1) * max_log_sd * sample_smooth_noise(phantom.grid, scale, rng)
        )

    spacing = phantom.grid.spacing
    grey = rng.uniform(0.45, 1.0)
    # White matter is most echogenic just under the cortex.
    white = 1 - rng.uniform(0, 0.5) * gaussian_filter_voxels(phantom.white, 3.0 / spacing) ** 2
    echo = grey + phantom.white * (white - grey)
    lesion = rng.uniform(0.2, 1.9) * np.exp(rng.uniform(0, 0.4) * phantom.heterogeneity)
    echo += phantom.tumour * lesion * (1 - rng.uniform(0, 0.7) * (1 - phantom.white))
    echo *= sample_modulation(1.5, 0.15) * sample_modulation(5.0, 0.15)
    echo *= 1 - rng.uniform(0.4, 0.95) * gaussian_filter_voxels(phantom.fluid, 0.8 / spacing) ** 2
    diffuse_fraction = rng.uniform(0.2, 0.8)
    specular_gain = diffuse_fraction + (1 - diffuse_fraction) * 1.5 * phantom.incidence
    walls = np.abs(
        np.gradient(gaussian_filter_voxels(phantom.fluid, 0.6 / spacing), spacing[2], axis=2)
    )
    echo += rng.uniform(1.0, 3.5) * phantom.pia * specular_gain * sample_modulation(3.0, 0.5)
    echo += rng.uniform(0, 2) * walls + rng.uniform(0.3, 2.5) * phantom.vessels
    echo += phantom.tumour**2 * np.clip(sample_modulation(2.0, 1.0) - 3, 0, 5)  # Calcifications.
    return np.asarray(
        echo + rng.uniform(0.5, 4) * phantom.dura * specular_gain * sample_modulation(5.0, 0.4)
    )


def _sample_gain(phantom: Phantom, beams: BeamGeometry, rng: np.random.Generator) -> Array:
    """Sample the gain from uneven acoustic coupling, overlying bone and a smooth bias field."""
    coupling = sample_smooth_noise(beams.grid, rng.uniform(3, 9), rng)[:, :, :1]
    bone_mm = np.cumsum(phantom.bone * (beams.depth > 5), axis=2) * beams.spacing_mm
    log_gain = rng.uniform(0.05, 0.45) * np.minimum(coupling, 0.5) - bone_mm / rng.uniform(1.5, 6)
    bias = 1 + np.tanh(sample_smooth_noise(beams.grid, 12.0, rng)) * rng.uniform(0, 0.4)
    return np.asarray(np.exp(log_gain) * bias)


def _sample_scanner(rng: np.random.Generator) -> ScannerConfig:
    return ScannerConfig(
        noise_depth_mm=rng.uniform(40, 55),
        attenuation_length_range_mm=(30, 250),
        near_field_echo=rng.uniform(0.5, 5),
        near_field_mm=rng.uniform(0.8, 2),
        psf_sigma_mm=(rng.uniform(0.25, 0.6), rng.uniform(0.3, 0.8), 0.3),
    )


def _augment_image(image: Array, beams: BeamGeometry, rng: np.random.Generator) -> Array:
    """Apply a random far-field blur, and a grey map with a pedestal, a gamma and saturation."""
    far_sigma_mm = rng.uniform((0.5, 0.6, 0.3), (1.2, 1.6, 0.4))
    blurred = gaussian_filter_voxels(image, far_sigma_mm / beams.spacing_mm)
    image = image + np.clip(beams.depth / rng.uniform(35, 80), 0, 1) * (blurred - image)
    pedestal, power = rng.uniform(0.05, 0.3), rng.uniform(1.3, 3)
    mapped = (image**power + pedestal**power) ** (rng.uniform(0.7, 1.2) / power)
    return np.asarray(np.minimum(mapped, np.median(mapped) * rng.uniform(4, 8)), np.float32)
