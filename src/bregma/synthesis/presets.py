"""Model and training configurations, and trained weights. This module does not import PyTorch."""

import hashlib
import re
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from bregma.compute import Array
from bregma.errors import InputError
from bregma.geometry import Volume
from bregma.types import Contrast

# "resvit" is the ResViT of Bregma 0.1.0, which no preset builds any longer.
Family = Literal["unet", "resvit", "published_resvit", "virtual_imri", "syndiff", "synthmorph"]

FINE_TUNING_STEP_COUNT = 200  # For each hold-out block of a patient.
UNRECORDED_SCANS = "unrecorded"  # In `scan_hashes`: some real training scans have no hash.
_HASH_STRIDE = 3  # Every third voxel along each axis identifies a scan at 1/27 of the cost.
_TRAINING_COUNT = re.compile(r"\d+ (?:steps|real pairs|sweeps simulated)\b")


def hash_voxels(scan: Volume) -> str:
    """Return a SHA-256 of `scan` that ignores its file format, axis order, type and position."""
    voxels = scan.to_ras_layout().data[::_HASH_STRIDE, ::_HASH_STRIDE, ::_HASH_STRIDE]
    return hashlib.sha256(np.ascontiguousarray(voxels, "<f4").data).hexdigest()


@dataclass(frozen=True)
class ModelConfig:
    """A network's architecture and input sampling. Weights files store these field names.

    A 2.5D network receives `context` slices. `patch` is the side, in voxels, of training samples
    and of 3D inference windows. With `resized`, each slice is scaled to `patch` voxels instead of
    being sampled at `spacing` (mm).
    """

    family: Family
    width: int
    patch: int
    dimensions: int = 2
    spacing: tuple[float, float, float] = (0.86, 0.86, 2.0)
    resized: bool = False
    blocks: int = 9
    context: int = 5
    contrasts: tuple[Contrast, ...] = ("t2",)

    @property
    def is_compact(self) -> bool:
        """Whether this is the U-Net.

        Unlike the other generators, it uses beam-aligned axes, receives each voxel's position
        relative to the probe, and predicts its own error.
        """
        return self.family == "unet"

    @property
    def inputs(self) -> int:
        """The number of input channels."""
        return self.context if self.dimensions == 2 else 1 + 3 * self.is_compact

    @property
    def outputs(self) -> int:
        """The number of output channels: one per contrast, then any predicted errors."""
        return len(self.contrasts) * (1 + self.is_compact)

    @property
    def size_multiple(self) -> int:
        """The number that must divide each spatial size of the input."""
        return {"syndiff": 32, "unet": 8}.get(self.family, 4)

    @property
    def resolution(self) -> float:
        """The spacing in mm at which sweeps are stored for this network."""
        return 0.5 if self.resized else min(1.0, *self.spacing)


@dataclass(frozen=True)
class TrainingPhase:
    """A training phase with cosine annealing from the learning rate `rate`."""

    epochs: float
    rate: float
    attention: bool = True


@dataclass(frozen=True)
class TrainingConfig:
    """Training hyperparameters. Each step accumulates `accumulation` batches per process.

    Without `adversarial`, the loss is the Huber loss. `steps` overrides the phases' epochs and is
    divided among the phases in proportion to them.
    """

    phases: tuple[TrainingPhase, ...]
    batch: int
    accumulation: int = 1
    adversarial: bool = True
    discriminator_rate_ratio: float = 1.0
    steps: int | None = None
    seed: int = 0


@dataclass(frozen=True)
class Weights:
    """A trained network, with a line in `trained_on` for each training run.

    `scan_hashes` holds the `hash_voxels` of the sweep and the MRI of each real training pair,
    and the sweep's `compute_fingerprint`.
    """

    config: ModelConfig
    tensors: dict[str, Array] = field(repr=False)
    trained_on: tuple[str, ...] = ()
    scan_hashes: frozenset[str] = field(default=frozenset(), repr=False)

    def was_trained_on(self, *scans: Volume) -> bool:
        """Return whether any of `scans`, as read from its file, was used in training.

        Weights from Bregma 0.1.0 record no hashes, so the result is False for them.
        """
        return any(hash_voxels(scan) in self.scan_hashes for scan in scans)

    def describe_training(self) -> tuple[str, ...]:
        """Return only the counts of `trained_on`, in which Bregma 0.1.0 listed subject IDs."""
        return tuple(", ".join(_TRAINING_COUNT.findall(line)) for line in self.trained_on)

    def check_generator(self, contrast: Contrast | None, *, adapt: bool) -> None:
        """Raise `InputError` if the weights lack `contrast`, or `adapt` is set and unsupported."""
        if not self.config.contrasts:
            raise InputError("expected a generator's weights, received a registration network's")
        if contrast not in (None, *self.config.contrasts):
            raise InputError(f"expected weights for {contrast}, received {self.config.contrasts}")
        if adapt and not self.config.is_compact:
            raise InputError(
                "only weights of the preset compact can be fitted to a patient, "
                f"received family {self.config.family}"
            )


VIRTUAL_IMRI = ModelConfig("virtual_imri", width=32, patch=96, dimensions=3)  # It is never trained.
_TWO_PHASES = (TrainingPhase(100, 2e-4, attention=False), TrainingPhase(100, 1e-4))
PRESETS: dict[str, tuple[ModelConfig, TrainingConfig]] = {
    "compact": (
        ModelConfig("unet", width=16, patch=32, dimensions=3, spacing=(1.25,) * 3, blocks=1),
        TrainingConfig(
            (TrainingPhase(20, 2.5e-3), TrainingPhase(1, 2e-4)), batch=2, adversarial=False
        ),
    ),
    "resvit-2.5d": (
        ModelConfig("published_resvit", width=64, patch=256, resized=True, context=3),
        TrainingConfig(_TWO_PHASES, 8),
    ),
    "resvit-3d": (
        ModelConfig("published_resvit", width=48, patch=96, dimensions=3),
        TrainingConfig(_TWO_PHASES, batch=1, accumulation=4),
    ),
    "syndiff-2.5d": (
        ModelConfig("syndiff", width=32, patch=256, resized=True),
        TrainingConfig((TrainingPhase(300, 1.6e-4),), batch=4, discriminator_rate_ratio=1 / 1.6),
    ),
    "synthmorph": (
        ModelConfig(
            "synthmorph", 16, patch=32, dimensions=3, spacing=(1.5, 1.5, 1.5), contrasts=()
        ),
        TrainingConfig((TrainingPhase(100, 2e-3),), batch=2, adversarial=False),
    ),
}
