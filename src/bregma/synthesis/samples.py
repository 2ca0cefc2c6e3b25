"""Random, augmented training patches, resampled directly from the training pairs."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from bregma.compute import Array
from bregma.geometry import Affine, Grid, Volume, resample
from bregma.simulation.shapes import sample_shape_pair
from bregma.synthesis.pairs import TrainingPair
from bregma.synthesis.presets import ModelConfig
from bregma.synthesis.resvit_pipeline import Z_SCORE_RANGE, prepare_sweep
from bregma.types import Contrast
from bregma.ultrasound.normalisation import NormalisedUltrasound

Batch = tuple[Array, Array]

_MISALIGNMENT_SD_MM = 0.4
_CACHED_PAIR_COUNT = 1024
_prepare_sweep_once = lru_cache(_CACHED_PAIR_COUNT)(prepare_sweep)


def compute_input_spacing(config: ModelConfig, echoes: NormalisedUltrasound) -> Array:
    """Return the voxel spacing in mm of the network's input."""
    spacing, grid = np.array(config.spacing), echoes.image.grid
    if config.resized:
        extent = (grid.spacing * grid.shape)[:2]
        keeps_aspect_ratio = config.family != "published_resvit"
        spacing[:2] = (extent.max() if keeps_aspect_ratio else extent) / config.patch
    return spacing


def get_input_axes(config: ModelConfig, echoes: NormalisedUltrasound) -> Array:
    """Return the (3, 3) direction matrix of the network's input grid."""
    return echoes.beam_axes if config.is_compact else np.eye(3)


def build_network_inputs(config: ModelConfig, echoes: NormalisedUltrasound, grid: Grid) -> Array:
    """Return (channels, x, y, z) inputs: the intensity, then any auxiliary channels."""
    if config.family == "published_resvit":
        return _resample_patch(_prepare_sweep_once(echoes, config.spacing), grid, -1)[None]
    auxiliary_channels = (
        [_resample_patch(channel, grid, 0) for channel in echoes.auxiliary_channels]
        if config.is_compact
        else []
    )
    return np.stack([_resample_patch(echoes.brightness, grid, -1), *auxiliary_channels])


def sample_batch(
    config: ModelConfig,
    pairs: Sequence[TrainingPair],
    count: int,
    rng: np.random.Generator,
    *,
    augment: bool = True,
) -> Batch:
    """Sample (count, inputs, ...) ultrasound and (count, contrasts, ...) MRI, NaN where invalid.

    Real and simulated pairs each get half of the sampling probability, whatever their counts.
    """
    simulated = np.array([pair.simulated for pair in pairs])
    sampling_weights = 1 / np.where(simulated, simulated.sum(), (~simulated).sum())
    indices = rng.choice(len(pairs), count, p=sampling_weights / sampling_weights.sum())
    inputs, targets = zip(
        *(_sample_patch(config, pairs[index], rng, augment) for index in indices), strict=True
    )
    return np.stack(inputs), np.stack(targets)


def _sample_patch(
    config: ModelConfig, pair: TrainingPair, rng: np.random.Generator, augment: bool
) -> Batch:
    echoes = pair.echoes
    centre = echoes.image.grid.to_world(rng.choice(pair.target_indices))
    if config.resized:
        centre[:2] = echoes.image.grid.centre[:2]
    if config.is_compact:  # Patches cover most of the sweep, as in inference.
        centre = echoes.centroid + 0.4 * (centre - echoes.centroid)
    axes = get_input_axes(config, echoes) @ (
        _sample_orientation(config, rng) if augment else np.eye(3)
    )
    axes *= compute_input_spacing(config, echoes)
    grid = Grid.from_centre(config.patch, axes, centre)
    if config.dimensions == 2:
        grid = Grid.from_centre((config.patch, config.patch, config.context), axes, centre)

    inputs = build_network_inputs(config, echoes, grid)
    if augment and rng.random() < 0.4:
        noise = rng.uniform(0, 0.03) * rng.standard_normal(grid.shape, np.float32)
        intensity = np.maximum((inputs[0] + 1) / 2, 0)
        inputs[0] = 2 * (intensity ** rng.uniform(0.8, 1.2) + noise * (intensity > 0)) - 1
    if augment and pair.simulated:  # Simulate the registration error of real pairs.
        grid = Grid.from_centre(grid.shape, axes, centre + rng.normal(0, _MISALIGNMENT_SD_MM, 3))
    targets = np.full((len(config.contrasts), *grid.shape), np.nan, np.float32)
    for target, contrast in zip(targets, config.contrasts, strict=True):
        if contrast in pair.targets:
            target[:] = _resample_patch(pair.targets[contrast], grid, np.nan)
            if config.family == "published_resvit":
                mean, deviation = _compute_moments(pair, contrast)
                target[:] = (target - mean) / (Z_SCORE_RANGE * deviation)
    targets = targets.clip(-1, 1)
    if config.dimensions == 2:
        return np.moveaxis(inputs[0], 2, 0), targets[..., config.context // 2]
    return inputs, targets


@lru_cache(_CACHED_PAIR_COUNT)
def _compute_moments(pair: TrainingPair, contrast: Contrast) -> tuple[float, float]:
    values = pair.targets[contrast].data
    return float(np.nanmean(values)), max(float(np.nanstd(values)), 1e-6)


def _resample_patch(volume: Volume, grid: Grid, fill: float) -> Array:
    return resample(volume, onto=grid, fill=fill, antialias=False).data


def _sample_orientation(config: ModelConfig, rng: np.random.Generator) -> Array:
    """Sample flips and a rotation: small and axial, or about the beam with a scaling."""
    if config.is_compact:
        degrees, zoom = [*rng.normal(0, 5, 2), rng.uniform(0, 360)], rng.uniform(0.9, 1.1)
    else:
        degrees, zoom = [0, 0, rng.uniform(-15, 15) * (rng.random() < 0.3)], 1
    return np.asarray(zoom * Affine.rigid(degrees).matrix[:3, :3] * [*rng.choice([-1, 1], 2), 1])


def sample_shape_batch(config: ModelConfig, count: int, rng: np.random.Generator) -> Batch:
    """Sample SynthMorph's (count, 2, x, y, z) image pairs and their label maps."""
    images, labels = zip(*(sample_shape_pair(config.patch, rng) for _ in range(count)), strict=True)
    return np.stack(images), np.stack(labels)
