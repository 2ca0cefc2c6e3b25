"""A tracked ultrasound sweep simulated from an MRI, with a known shift and resection."""

from dataclasses import dataclass

import numpy as np

from bregma.compute import Array
from bregma.geometry import (
    IDENTITY,
    Affine,
    Grid,
    Transform,
    Volume,
    Warp,
    resample,
    resample_labels,
)
from bregma.geometry.filters import gaussian_filter_mm, gaussian_filter_voxels
from bregma.geometry.morphology import (
    compute_depth_map,
    dilate_mask,
    erode_mask,
)
from bregma.simulation.image_formation import (
    BeamGeometry,
    ScannerConfig,
    form_image,
    sample_probe_frame,
)
from bregma.simulation.noise import sample_smooth_noise

_SPACING_MM = 0.5
_DEPTH_MM = 55.0
_APEX_MM = 38.0  # The distance from the beams' apex to the probe's face.
_HALF_ANGLES = np.radians([23.0, 20.0])
_SAG_SIGMA_MM = 24.0


@dataclass(frozen=True)
class Surgery:
    """The changes between the MRI and the sweep.

    Attributes:
        sag_mm: The brain shift along gravity at the probe's face.
        tracking: The tracking error, from the navigator's world coordinates to the MRI's.
        resected: Whether the tumour is replaced by a saline-filled cavity.
        rim_mm: The thickness of residual tumour around the cavity.
        blood: Whether blood covers the cavity's floor.
        shadow: Whether the sweep has an acoustic shadow.
    """

    sag_mm: float = 6.0
    tracking: Affine = IDENTITY
    resected: bool = False
    rim_mm: float = 0.0
    blood: bool = False
    shadow: bool = True


@dataclass(frozen=True)
class SimulatedSweep:
    """The sweep, the true transform from its points to the MRI's, and masks on its grid."""

    ultrasound: Volume
    truth: Transform
    tissue: Volume
    cavity: Volume
    tumour: Volume
    shadow: Volume


def simulate_sweep(
    mri: Volume,
    brain: Volume,
    tumour: Volume,
    surgery: Surgery,
    *,
    bright_fluid: bool = False,
    seed: int = 0,
) -> SimulatedSweep:
    """Simulate a sector probe's sweep on the brain's surface above a tumour.

    Args:
        mri: The MRI from which tissue reflectivity is derived.
        brain: The brain mask.
        tumour: The tumour mask, which aims the probe and shapes the cavity. It may be any region of
            healthy tissue.
        surgery: The brain shift, tracking error and resection to simulate.
        bright_fluid: Whether CSF is brighter than tissue in `mri`, as in T2.
        seed: The random seed.

    Returns:
        The uint8 sweep at 0.5 mm, with its ground truth.
    """
    rng = np.random.default_rng(seed)
    frame, sag = _place_probe(brain, tumour, surgery.sag_mm, rng)
    width = 2 * (_APEX_MM + _DEPTH_MM) * np.sin(_HALF_ANGLES)
    shape = np.ceil((np.append(width, _DEPTH_MM) + 8) / _SPACING_MM)
    probe_grid = Grid.from_centre(shape, _SPACING_MM, (0, 0, _DEPTH_MM / 2 - 1))
    grid = Grid(probe_grid.shape, frame.matrix @ probe_grid.affine)
    rays = probe_grid.compute_points() + np.array([0, 0, _APEX_MM], np.float32)
    depth = np.linalg.norm(rays, axis=-1) - _APEX_MM
    beams = BeamGeometry(grid, _SPACING_MM, rays, depth, _HALF_ANGLES)
    # Freehand motion makes the sector's sides irregular.
    jitter = 1 + 0.03 * sample_smooth_noise(grid, 3.0, rng)[:, :, :1, None]
    sector = (
        (np.abs(beams.angles) < _HALF_ANGLES * jitter).all(axis=-1)
        & (depth > 0)
        & (depth < _DEPTH_MM)
    )

    inside, lesion = (resample_labels(mask.as_mask(), sag, onto=grid) for mask in (brain, tumour))
    cavity = lesion.data & surgery.resected & (compute_depth_map(lesion) > surgery.rim_mm)
    csf = _compute_csf_fraction(mri, brain, bright_fluid, sag, grid)
    echo = _compute_reflectivity(csf, lesion, rays, rng)
    echo *= 0.15 + 0.85 * gaussian_filter_voxels(inside.data, 1.0)
    scanner = ScannerConfig(noise_depth_mm=_DEPTH_MM)
    echo, shadow = form_image(
        echo, beams, scanner, rng, cavity=cavity, has_blood=surgery.blood, has_shadow=surgery.shadow
    )

    tracked_grid = Grid(grid.shape, surgery.tracking.inverse().matrix @ grid.affine)
    masks = (inside.data & ~cavity & (shadow < 0.5), cavity, lesion.data & ~cavity, shadow > 0.5)
    return SimulatedSweep(
        Volume((np.clip(45 * echo, 1, 255) * sector).astype(np.uint8), tracked_grid),
        sag @ surgery.tracking,
        *(Volume(mask & sector, tracked_grid) for mask in masks),
    )


def _place_probe(
    brain: Volume, tumour: Volume, sag_mm: float, rng: np.random.Generator
) -> tuple[Affine, Warp]:
    """Return the probe's frame, with z inward, and the warp from sagged points to the MRI's."""
    target = tumour.compute_mask_centroid()
    smoothed_brain = gaussian_filter_mm(
        resample(brain.as_mask(), onto=Grid.from_points(target[None], 2.0, 70.0)), 4.0
    )
    outside = smoothed_brain.grid.to_world(np.argwhere(smoothed_brain.data < 0.5))
    distances = np.linalg.norm(outside - target, axis=1)
    surface = outside[distances < distances.min() + 2].mean(axis=0)
    inward = (target - surface) / np.linalg.norm(target - surface)
    gravity = Affine.rigid(rng.normal(0, 15, 3))(inward)
    face = surface + sag_mm * gravity + 2 * inward
    frame = sample_probe_frame(face, inward, rng)
    grid = Grid.from_points(face[None], 3.0, 4 * _SAG_SIGMA_MM)
    profile = np.exp(-((grid.compute_points() - face) ** 2).sum(axis=-1) / (2 * _SAG_SIGMA_MM**2))
    return frame, Warp(-sag_mm * profile[..., None] * gravity, grid)


def _compute_csf_fraction(
    mri: Volume, brain: Volume, bright_fluid: bool, sag: Transform, grid: Grid
) -> Volume:
    """Map the MRI onto `grid`, as 0 for white matter and 1 for CSF."""
    values = mri.data[resample_labels(brain.as_mask(), onto=mri.grid).data]
    tissue, csf = np.percentile(values, (25, 97) if bright_fluid else (75, 2))
    moved = resample(mri, sag, onto=grid, interpolation="linear", fill=tissue)
    return moved.with_data(
        np.clip((moved.data - tissue) / (csf - tissue), -0.3, 1).astype(np.float32)
    )


def _compute_reflectivity(
    csf: Volume, tumour: Volume, rays: Array, rng: np.random.Generator
) -> Array:
    """Return the reflectivity relative to tissue. Sulci reflect most at normal incidence."""
    grid = csf.grid
    fine, coarse = gaussian_filter_voxels(csf.data, 1.2), gaussian_filter_voxels(csf.data, 4.0)
    gradients = np.moveaxis(np.array(np.gradient(fine)), 0, -1)
    axial_energy = (gradients * rays).sum(axis=-1) ** 2 / (rays**2).sum(axis=-1)
    incidence = 0.4 + 0.6 * gaussian_filter_voxels(axial_energy, 2.5) / (
        gaussian_filter_voxels((gradients**2).sum(axis=-1), 2.5) + 1e-6
    )
    modulation = np.exp(0.45 * sample_smooth_noise(grid, 2.5, rng))
    sulci = np.clip(9 * (fine - coarse) - 0.3, 0, 1.8) * incidence * modulation
    vessels = np.clip(
        sample_smooth_noise(grid, 1.0, rng) + 0.5 * sample_smooth_noise(grid, 6.0, rng) - 1.9,
        0,
        1,
    )
    lesion = gaussian_filter_voxels(tumour.data, 2.0)
    background = np.exp(
        0.12 * sample_smooth_noise(grid, 8.0, rng) + 0.08 * sample_smooth_noise(grid, 1.5, rng)
    )
    background *= 1 + rng.uniform(-0.2, 0.3) * fine + rng.uniform(0.4, 0.9) * lesion
    ventricles = dilate_mask(erode_mask(csf.with_data((fine > 0.7) & ~tumour.data), 2.0), 1.5)
    return np.asarray(
        (background + sulci * (1 - 0.7 * lesion) + 1.5 * vessels)
        * (1 - 0.75 * gaussian_filter_voxels(ventricles.data, 1.0))
    )
