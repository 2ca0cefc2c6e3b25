"""The training loop, with phases, weight averaging, validation, resuming and data parallelism."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from itertools import accumulate
from math import ceil, cos, inf, pi
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils.data import DataLoader, Dataset

from bregma.compute import Array
from bregma.devices import get_device, to_device
from bregma.synthesis.muon import Muon
from bregma.synthesis.network_factory import build_network, export_tensors, load_network
from bregma.synthesis.networks.published_resvit import PublishedResViT
from bregma.synthesis.networks.resvit import ResViT
from bregma.synthesis.networks.unet import UNet
from bregma.synthesis.objectives import build_objective
from bregma.synthesis.pairs import TrainingPair
from bregma.synthesis.presets import ModelConfig, TrainingConfig, Weights
from bregma.synthesis.samples import Batch, sample_batch, sample_shape_batch

_FINAL_LEARNING_RATE = 1e-6
_WARMUP_START, _WARMUP_FRACTION = 0.1, 0.03
_MAX_GRADIENT_NORM = 1.0
_EMA_DECAY = 0.999
_VALIDATIONS_PER_PHASE, _VALIDATION_BATCH_COUNT = 10, 8
_SHAPES_PER_EPOCH = 100


def get_rank_and_world_size() -> tuple[int, int]:
    """Return this process's rank and the number of processes."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


class _StepDataset(Dataset[list[Batch]]):
    """The batches of each step, seeded by its index so that a resumed run repeats them."""

    def __init__(
        self,
        config: ModelConfig,
        training_config: TrainingConfig,
        pairs: Sequence[TrainingPair],
        stream: int,
    ) -> None:
        self.config, self.training_config, self.pairs, self.stream = (
            config,
            training_config,
            pairs,
            stream,
        )

    def __getitem__(self, index: int) -> list[Batch]:
        rng = np.random.default_rng([self.training_config.seed, self.stream, index])
        return [
            self.sample_batch(rng, augment=True) for _ in range(self.training_config.accumulation)
        ]

    def sample_batch(self, rng: np.random.Generator, *, augment: bool) -> Batch:
        if self.config.family == "synthmorph":
            return sample_shape_batch(self.config, self.training_config.batch, rng)
        return sample_batch(
            self.config, self.pairs, self.training_config.batch, rng, augment=augment
        )


class Trainer:
    """One training run: iterate over `run_steps()`, then call `get_tensors()`.

    With validation pairs, each phase ends on its best exponential moving average (EMA) of the
    weights; otherwise on its last.
    """

    def __init__(
        self,
        start: ModelConfig | Weights,
        training_config: TrainingConfig,
        pairs: Sequence[TrainingPair],
        validation: Sequence[TrainingPair] = (),
    ) -> None:
        torch.manual_seed(training_config.seed)  # Every process gets the same initial weights.
        self.config = start.config if isinstance(start, Weights) else start
        self._network = load_network(start) if isinstance(start, Weights) else build_network(start)
        self._ema_network = deepcopy(self._network).requires_grad_(False)
        self._training_config, self._objective = (
            training_config,
            build_objective(self.config, training_config),
        )
        self._batches = _StepDataset(
            self.config, training_config, pairs, get_rank_and_world_size()[0]
        )
        self._validation = _StepDataset(self.config, training_config, validation, 0)
        self._models = [
            model for model in (self._network, self._objective.discriminator) if model is not None
        ]
        betas = (0.5, 0.999) if training_config.adversarial else (0.9, 0.99)
        self._optimisers = _build_optimisers(self._network, betas)
        if self._objective.discriminator is not None:
            (discriminator_optimiser,) = _build_optimisers(self._objective.discriminator, betas)
            discriminator_optimiser.param_groups[0]["ratio"] = (
                training_config.discriminator_rate_ratio
            )
            self._optimisers.append(discriminator_optimiser)
        self.step, self._phase_ends = 0, _compute_phase_ends(self.config, training_config, pairs)
        self.best_error, self._best_state = inf, dict[str, Tensor]()

    @property
    def total_steps(self) -> int:
        """The number of steps over all phases."""
        return self._phase_ends[-1]

    def run_steps(self) -> Iterator[float]:
        """Train and yield each step's loss. The state may be saved at any yield."""
        loader = DataLoader(
            self._batches,
            batch_size=None,
            sampler=range(self.step, self.total_steps),
            num_workers=4 if get_device().type == "cuda" else 0,
            pin_memory=get_device().type == "cuda",
        )
        for batches in loader:
            phase_index = next(
                index for index, end in enumerate(self._phase_ends) if self.step < end
            )
            first_step, end = [0, *self._phase_ends][phase_index : phase_index + 2]
            self._set_learning_rate(phase_index, (self.step - first_step) / (end - first_step))
            loss = self._run_step(batches)
            self.step += 1
            if (end - self.step) % ceil((end - first_step) / _VALIDATIONS_PER_PHASE) == 0:
                self._run_validation()
            if self.step == end:
                self._ema_network.load_state_dict(
                    self._best_state or self._ema_network.state_dict()
                )
                self._network.load_state_dict(self._ema_network.state_dict())
            yield loss

    def get_tensors(self) -> dict[str, Array]:
        """Return the EMA of the weights, which inference uses."""
        return export_tensors(self._ema_network)

    def get_state(self) -> dict[str, Any]:
        """Return the checkpoint state for `load_state`."""
        parts = [part.state_dict() for part in self._get_stateful_parts()]
        return {
            "step": self.step,
            "error": self.best_error,
            "best": self._best_state,
            "parts": parts,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        """Restore a state returned by `get_state`."""
        self.step, self.best_error, self._best_state = state["step"], state["error"], state["best"]
        for part, saved in zip(self._get_stateful_parts(), state["parts"], strict=True):
            part.load_state_dict(saved)

    def _get_stateful_parts(self) -> list[nn.Module | torch.optim.Optimizer]:
        return [self._ema_network, *self._models, *self._optimisers]

    def _set_learning_rate(self, phase_index: int, progress: float) -> None:
        phase = self._training_config.phases[phase_index]
        learning_rate = (
            _FINAL_LEARNING_RATE
            + (phase.rate - _FINAL_LEARNING_RATE) * (1 + cos(pi * progress)) / 2
        )
        # Without warm-up, Adam's first steps would degrade pretrained weights.
        learning_rate *= min(1, _WARMUP_START + progress / _WARMUP_FRACTION)
        for (group,) in (optimiser.param_groups for optimiser in self._optimisers):
            group["lr"] = learning_rate * group.get("ratio", 1)
        for network in (self._network, self._ema_network):
            if isinstance(network, ResViT | PublishedResViT):
                network.attention = phase.attention

    def _run_step(self, batches: Sequence[Batch]) -> float:
        seed = np.random.SeedSequence(
            [self._training_config.seed, get_rank_and_world_size()[0], self.step]
        )
        torch.manual_seed(int(seed.generate_state(1)[0]))
        for inputs, target in batches:
            losses = self._objective.compute_losses(
                self._network, to_device(inputs), to_device(target), self.step
            )
            # Both losses share one forward pass; each updates only its own network.
            for model, loss in zip(self._models, losses, strict=False):
                assert loss is not None
                (loss / len(batches)).backward(
                    inputs=list(model.parameters()),
                    retain_graph=model is not self._models[-1],
                )
        for model in self._models:
            _all_reduce_gradients(model)
            nn.utils.clip_grad_norm_(model.parameters(), _MAX_GRADIENT_NORM, foreach=True)
        for optimiser in self._optimisers:
            optimiser.step()
            optimiser.zero_grad()
        decay = min(_EMA_DECAY, (1 + self.step) / (10 + self.step))
        # AveragedModel would replace the first update by a copy, and has no decay schedule.
        get_ema_multi_avg_fn(decay)(
            list(self._ema_network.parameters()), list(self._network.parameters()), self.step
        )
        return float(losses[0].detach())

    @torch.no_grad()
    def _run_validation(self) -> None:
        if not self._validation.pairs:
            return
        rng = np.random.default_rng(0)
        batches = (
            self._validation.sample_batch(rng, augment=False)
            for _ in range(_VALIDATION_BATCH_COUNT)
        )
        errors = [
            self._objective.compute_validation_error(self._ema_network, *map(to_device, batch))
            for batch in batches
        ]
        error = torch.stack(errors).mean()
        if get_rank_and_world_size()[1] > 1:
            distributed.broadcast(error, 0)  # All processes must select the same weights.
        if float(error) < self.best_error:
            self.best_error, self._best_state = (
                float(error),
                deepcopy(self._ema_network.state_dict()),
            )


def _build_optimisers(
    network: nn.Module, betas: tuple[float, float]
) -> list[torch.optim.Optimizer]:
    """Build Muon for the U-Net's inner kernels, and Adam for all other parameters."""
    inner_kernels = network.get_inner_kernels() if isinstance(network, UNet) else []
    other_parameters = [
        parameter
        for parameter in network.parameters()
        if not any(parameter is kernel for kernel in inner_kernels)
    ]
    adam = torch.optim.Adam(other_parameters, betas=betas, fused=True)
    return [adam, Muon(inner_kernels)] if inner_kernels else [adam]


def _all_reduce_gradients(network: nn.Module) -> None:
    """Average the gradients of `network` over all processes, in one all-reduce.

    DistributedDataParallel does not support `torch.autograd.grad`, which the R1 penalty needs. It
    also expects one backward pass per forward pass, and the adversarial losses have two.
    """
    if (count := get_rank_and_world_size()[1]) == 1:
        return
    gradients = [parameter.grad for parameter in network.parameters() if parameter.grad is not None]
    flat = torch.cat([gradient.reshape(-1) for gradient in gradients]) / count
    distributed.all_reduce(flat)
    for gradient, part in zip(
        gradients, flat.split([gradient.numel() for gradient in gradients]), strict=True
    ):
        gradient.copy_(part.view(gradient.shape))


def _compute_phase_ends(
    config: ModelConfig, training_config: TrainingConfig, pairs: Sequence[TrainingPair]
) -> list[int]:
    """Return each phase's end step. An epoch has one sample per slice, or per window in 3D."""
    grids = [pair.echoes.image.grid for pair in pairs]
    slices = [grid.shape[2] * grid.spacing[2] / config.spacing[2] for grid in grids]
    windows = [
        ceil(item.size * item.voxel_volume / np.prod(config.spacing) / config.patch**3)
        for item in grids
    ]
    samples = sum(slices if config.dimensions == 2 else windows) or _SHAPES_PER_EPOCH
    epochs = list(accumulate(phase.epochs for phase in training_config.phases))
    samples_per_step = (
        training_config.batch * training_config.accumulation * get_rank_and_world_size()[1]
    )
    steps = training_config.steps or ceil(epochs[-1] * samples / samples_per_step)
    return [round(steps * cumulative_epochs / epochs[-1]) for cumulative_epochs in epochs]
