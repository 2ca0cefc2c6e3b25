"""Generator inference with test-time augmentation over the 8 symmetries of a square."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bregma.devices import enable_mixed_precision, get_device, to_device
from bregma.geometry import Grid, Volume, resample
from bregma.synthesis.network_factory import load_network
from bregma.synthesis.networks.unet import decode_predicted_error
from bregma.synthesis.presets import ModelConfig, Weights
from bregma.synthesis.samples import build_network_inputs, compute_input_spacing, get_input_axes
from bregma.ultrasound.normalisation import NormalisedUltrasound

# The symmetries of a square, as (quarter turns, flip).
_SYMMETRIES = tuple(product(range(4), (False, True)))
# A shift in voxels per pass, which averages out the U-Net's downsampling artefacts.
_VOXEL_SHIFTS = tuple(product((-1, 2), (-2, 1), (-1, 2)))
_MAX_BATCH_FEATURES = {"cpu": 1 << 21, "cuda": 1 << 28}


@dataclass(frozen=True)
class Prediction:
    """The mean and standard deviation over passes, and the network's predicted absolute error."""

    image: Volume
    deviation: Volume
    predicted_error: Volume | None = None

    @classmethod
    def from_ensemble(cls, predictions: Sequence["Prediction"]) -> "Prediction":
        """Pool `predictions` as if all their passes came from one network."""
        reference, images = (
            predictions[0].image,
            np.stack([prediction.image.data for prediction in predictions]),
        )
        within_variance = np.mean(
            [prediction.deviation.data**2 for prediction in predictions], axis=0
        )
        errors = [
            prediction.predicted_error.data
            for prediction in predictions
            if prediction.predicted_error is not None
        ]
        return cls(
            reference.with_data(images.mean(axis=0)),
            reference.with_data(np.sqrt(within_variance + images.var(axis=0))),
            reference.with_data(np.mean(errors, axis=0)) if errors else None,
        )

    @property
    def uncertainty(self) -> Volume:
        """The predicted error plus half the standard deviation over passes."""
        predicted_error = 0 if self.predicted_error is None else self.predicted_error.data
        return self.deviation.with_data(predicted_error + self.deviation.data / 2)


@torch.no_grad()
def predict_mri(
    weights: Weights, echoes: NormalisedUltrasound, *, pass_count: int = len(_SYMMETRIES)
) -> list[Prediction]:
    """Return one prediction per contrast on the sweep's grid, from `pass_count` passes."""
    config, network = weights.config, load_network(weights).eval()
    grid = _build_input_grid(config, echoes)
    sweep = torch.as_tensor(build_network_inputs(config, echoes, grid), device=get_device())
    predict = (
        _predict_whole
        if config.is_compact
        else _predict_by_slices
        if config.dimensions == 2
        else _predict_by_windows
    )

    total, sum_of_squares = torch.zeros(2, config.outputs, *grid.shape, device=get_device())
    for (turns, flip), voxel_shift in zip(_SYMMETRIES[:pass_count], _VOXEL_SHIFTS, strict=False):
        shifts = [config.is_compact * step for step in voxel_shift]
        augmented = sweep.roll(shifts, (1, 2, 3)).rot90(turns, (1, 2)).flip([2] * flip)
        output = predict(network, config, augmented).flip([2] * flip).rot90(-turns, (1, 2))
        output = output.roll([-step for step in shifts], (1, 2, 3))
        total += output
        sum_of_squares += output**2
    mean, count = total / pass_count, len(config.contrasts)
    deviation = (sum_of_squares / pass_count - mean**2).clamp(min=0).sqrt()

    def resample_to_sweep(values: Tensor) -> Volume:
        # Edge padding prevents the outermost slices from being interpolated with zeros.
        padded = Volume(np.pad(values.cpu().numpy(), 1, "edge"), grid.pad_by_margin(1e-3))
        return resample(padded, onto=echoes.image.grid)

    errors = [resample_to_sweep(decode_predicted_error(values)) for values in mean[count:]]
    return [
        Prediction(
            resample_to_sweep(mean[index]),
            resample_to_sweep(deviation[index]),
            *errors[index : index + 1],
        )
        for index in range(count)
    ]


def _build_input_grid(config: ModelConfig, echoes: NormalisedUltrasound) -> Grid:
    """Return the grid on which the network receives the whole sweep."""
    spacing, sweep_grid = compute_input_spacing(config, echoes), echoes.image.grid
    if config.is_compact:
        points = sweep_grid.to_world(np.argwhere(echoes.inside.data))
        bounding_grid = Grid.from_points(
            points, spacing[0], 3 * spacing[0], get_input_axes(config, echoes)
        )
        shape = np.add(bounding_grid.shape, np.negative(bounding_grid.shape) % config.size_multiple)
        return Grid.from_centre(shape, bounding_grid.affine[:3, :3], bounding_grid.centre)
    grid = sweep_grid.with_spacing(spacing)
    shape = (config.patch, config.patch, grid.shape[2]) if config.resized else grid.shape
    return Grid.from_centre(shape, grid.affine[:3, :3], grid.centre)


def _predict_whole(network: nn.Module, config: ModelConfig, sweep: Tensor) -> Tensor:
    """Map (inputs, x, y, z) to (outputs, x, y, z) in one forward pass."""
    with enable_mixed_precision():
        output: Tensor = network(to_device(sweep[None]))[0]
    return output


def _predict_by_slices(network: nn.Module, config: ModelConfig, sweep: Tensor) -> Tensor:
    """Predict each non-empty axial slice from its `config.context` neighbouring slices."""
    *shape, count = sweep.shape[1:]
    sizes = [window_size + -window_size % config.size_multiple for window_size in shape]
    slices = _pad_background(sweep, [*sizes, count])[0].movedim(2, 0)
    offsets = torch.arange(config.context, device=get_device()) - config.context // 2
    output = sweep.new_zeros(count, config.outputs, *shape)
    batch_size = max(
        _MAX_BATCH_FEATURES[get_device().type] // (config.width * slices[0].numel()), 1
    )
    for indices in (slices > -1).flatten(1).any(1).nonzero()[:, 0].split(batch_size):
        stacks = slices[(indices[:, None] + offsets).clamp(0, count - 1)]
        with enable_mixed_precision():
            output[indices] = network(to_device(stacks))[..., : shape[0], : shape[1]]
    return output.movedim(0, 3)


def _predict_by_windows(network: nn.Module, config: ModelConfig, sweep: Tensor) -> Tensor:
    """Predict overlapping cubic windows and blend them with a Hann window."""
    window_size, sizes = config.patch, sweep.shape[1:]
    padded = _pad_background(sweep, [max(size, window_size) for size in sizes])
    hann = torch.hann_window(window_size + 2, periodic=False, device=get_device())[1:-1]
    blend = hann[:, None, None] * hann[:, None] * hann
    total = padded.new_zeros(config.outputs, *padded.shape[1:])
    weight = torch.zeros_like(padded)
    for window in product(*(_iterate_windows(size, window_size) for size in padded.shape[1:])):
        total[:, *window] += blend * _predict_whole(network, config, padded[:, *window])
        weight[:, *window] += blend
    return (total / weight)[:, *map(slice, sizes)]


def _iterate_windows(size: int, window_size: int) -> Iterator[slice]:
    """Return slices of length `window_size` that cover `size` and overlap by 25% or more."""
    count = 1 + -(-(size - window_size) // (window_size * 3 // 4))
    return (
        slice(round(start), round(start) + window_size)
        for start in np.linspace(0, size - window_size, count)
    )


def _pad_background(sweep: Tensor, sizes: list[int]) -> Tensor:
    """Pad the upper end of each spatial axis to `sizes` with the background value, -1."""
    pairs = zip(sizes[::-1], sweep.shape[:0:-1], strict=True)
    padding = [index for size, current_size in pairs for index in (0, size - current_size)]
    return functional.pad(sweep, padding, value=-1)
