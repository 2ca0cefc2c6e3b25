"""A sweep after resection, simulated from a real sweep that was acquired before it."""

from dataclasses import dataclass

import numpy as np

from bregma.geometry import Affine, Grid, Transform, Volume, resample, resample_labels
from bregma.geometry.filters import gaussian_filter_mm
from bregma.geometry.transform import Warp
from bregma.simulation.noise import sample_random_warp, sample_smooth_noise, sample_speckle
from bregma.simulation.open_cavity import CavityContents, CavityShape, carve_open_cavity
from bregma.ultrasound.normalisation import NormalisedUltrasound

# In RESECT, landmarks move by 3 to 6 mm on average during a resection. The rest is heuristic.
_SAG_MM, _SAG_SIGMA_MM, _COLLAPSE_MM, _COLLAPSE_SIGMA_MM = 6.0, 25.0, 3.0, 14.0
_RANDOM_WARP_MM, _RANDOM_WARP_SCALE_MM = 0.7, 10.0
_TRACKING_SD_MM, _TRACKING_SD_DEGREES = 1.5, 1.5
_PROBE_SD_MM, _PROBE_SD_DEGREES = 3.0, 8.0
_DESPECKLE_SIGMA_MM, _SPECKLE_LOG_SD, _GAIN_LOG_SD = 0.8, 0.25, 0.2


@dataclass(frozen=True)
class LaterSweep:
    """The sweep, its cavity, and the true transform from its points to the earlier sweep's."""

    ultrasound: Volume
    cavity: Volume
    to_earlier: Transform


def simulate_later_sweep(
    earlier: NormalisedUltrasound,
    shape: CavityShape,
    contents: CavityContents,
    rng: np.random.Generator,
) -> LaterSweep:
    """Deform `earlier`, image it from another probe pose with new speckle, and carve a cavity.

    The new field of view is the old one under that pose, where the earlier sweep has data. Echoes
    get a smooth random gain, since a reflector's brightness depends on the beam's angle.
    """
    grid = earlier.image.grid.pad_by_margin(6)
    tracking, probe_pose = (
        Affine.rigid(rng.normal(0, sd_degrees, 3), rng.normal(0, sd_mm, 3), earlier.probe)
        for sd_degrees, sd_mm in (
            (_TRACKING_SD_DEGREES, _TRACKING_SD_MM),
            (_PROBE_SD_DEGREES, _PROBE_SD_MM),
        )
    )
    to_earlier = _sample_deformation(earlier, rng) @ tracking
    tissue = gaussian_filter_mm(earlier.image, _DESPECKLE_SIGMA_MM)
    echo = resample(tissue, to_earlier, onto=grid, fill=np.nan).data
    echo *= np.exp(_GAIN_LOG_SD * sample_smooth_noise(grid, 4.0, rng))
    echo *= sample_speckle(grid, rng, _SPECKLE_LOG_SD)
    echo[~resample_labels(earlier.inside, probe_pose @ to_earlier, onto=grid).data] = np.nan
    echoes = NormalisedUltrasound(Volume(echo, grid), to_earlier.inverse()(earlier.probe))
    carved = carve_open_cavity(echoes, shape, contents, rng)
    return LaterSweep(Volume(np.nan_to_num(carved.image.data), grid), carved.cavity, to_earlier)


def _sample_deformation(earlier: NormalisedUltrasound, rng: np.random.Generator) -> Transform:
    """Sample a sag, a collapse toward the cavity and a random warp, as a later-to-earlier map."""
    grid = Grid.from_points(earlier.image.grid.corners, 3.0, 20.0)
    axis = earlier.beam_axes[:, 2]
    offsets = grid.compute_points() - (earlier.probe + 10 * axis)
    squared_distances = (offsets**2).sum(axis=-1, keepdims=True)
    gravity = Affine.rigid(rng.normal(0, 20, 3))(axis)
    sag = -_SAG_MM * gravity * np.exp(-squared_distances / (2 * _SAG_SIGMA_MM**2))
    collapse = (_COLLAPSE_MM * offsets / _COLLAPSE_SIGMA_MM) * np.exp(
        0.5 - squared_distances / (2 * _COLLAPSE_SIGMA_MM**2)
    )
    random_warp = sample_random_warp(grid, _RANDOM_WARP_SCALE_MM, _RANDOM_WARP_MM, rng)
    return random_warp @ Warp((sag + collapse).astype(np.float32), grid)
