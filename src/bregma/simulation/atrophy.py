"""Simulated atrophy inside a fixed skull, and simulated rescans."""

import numpy as np

from bregma.compute import Array
from bregma.geometry import IDENTITY, Affine, Grid, Transform, Volume, Warp, resample
from bregma.geometry.filters import gaussian_filter_mm
from bregma.geometry.morphology import compute_distance_map
from bregma.simulation.noise import sample_smooth_noise
from bregma.types import Interpolation

# These constants are heuristic.
_TAPER_MM = 3.0
_MARGIN_MM = 12.0
_BALANCE_SIGMA_MM = 15.0
_ROTATION_SD_DEGREES, _SHIFT_SD_MM = 4.0, 4.0
_BIAS_SD, _BIAS_SCALE_MM = 0.06, 40.0
_GAIN_RANGE = (0.7, 1.4)


def compute_atrophy_field(tissue: Volume, cranium: Volume) -> Warp:
    """Return a warp, from follow-up to baseline points, for a loss of the order of 100%.

    The field is the gradient of a potential. Its divergence is constant in the Boolean `tissue`,
    and is balanced by the nearby CSF in `cranium`, so that sulci and ventricles widen. It vanishes
    3 mm outside `cranium`. Scale it with `scale_atrophy_field`.
    """
    from scipy import fft

    box = cranium.find_bounding_box(_MARGIN_MM)
    tissue, cranium = tissue.crop_to_box(box), cranium.crop_to_box(box)
    grid, csf = tissue.grid, cranium.data & ~tissue.data
    csf_density = gaussian_filter_mm(tissue.with_data(csf), _BALANCE_SIGMA_MM).data
    demand = tissue.with_data(tissue.data / np.maximum(csf_density, 1e-3))
    source = tissue.data - csf * gaussian_filter_mm(demand, _BALANCE_SIGMA_MM).data
    frequencies = np.ix_(*(np.pi * np.arange(n) / n for n in grid.shape))
    laplacian = sum(
        (2 * np.cos(f) - 2) / step**2 for f, step in zip(frequencies, grid.spacing, strict=True)
    )
    potential = fft.idctn(fft.dctn(source) / np.where(laplacian, laplacian, np.inf))
    vectors = np.stack(np.gradient(potential, *grid.spacing), axis=-1)
    taper = np.clip(1 - compute_distance_map(cranium) / _TAPER_MM, 0, 1)
    axes = grid.affine[:3, :3] / grid.spacing
    return Warp(((vectors * taper[..., None]) @ axes.T).astype(np.float32), grid)


def scale_atrophy_field(field: Warp, tissue: Volume, loss_percent: float) -> tuple[Warp, float]:
    """Scale `field` to a loss near `loss_percent`, and return it with the exact change in %."""
    baseline = resample(tissue, onto=field.grid, antialias=False).data.sum(dtype=float)

    def compute_change(scale: float) -> tuple[Warp, float]:
        warp = Warp(field.vectors * np.float32(scale), field.grid)
        volume = resample(tissue, warp, onto=field.grid, antialias=False).data.sum(dtype=float)
        return warp, float(100 * (volume / baseline - 1))

    scale = loss_percent / 100
    return compute_change(scale * loss_percent / -compute_change(scale)[1])


def simulate_rescan(
    scan: Volume,
    rng: np.random.Generator,
    change: Transform = IDENTITY,
    *,
    noise_sd: float,
    interpolation: Interpolation = "cubic",
) -> tuple[Volume, Affine]:
    """Return `scan` with a new pose, gain, bias field and Rician noise, and that pose.

    The pose maps the rescan's points to those of `scan`, before the anatomical `change`.
    """
    grid: Grid = scan.grid
    pose = Affine.rigid(
        rng.normal(0, _ROTATION_SD_DEGREES, 3), rng.normal(0, _SHIFT_SD_MM, 3), grid.centre
    )
    signal: Array = resample(
        scan, change @ pose, onto=grid, interpolation=interpolation, antialias=False
    ).data
    is_acquired = resample(scan.with_data(np.ones(grid.shape, bool)), pose, onto=grid).data > 0.5
    signal *= np.exp(_BIAS_SD * sample_smooth_noise(grid, _BIAS_SCALE_MM, rng))
    real, imaginary = noise_sd * rng.standard_normal((2, *grid.shape), np.float32)
    magnitude = np.hypot(signal + real, imaginary) * is_acquired
    return Volume((rng.uniform(*_GAIN_RANGE) * magnitude).astype(np.float32), grid), pose
