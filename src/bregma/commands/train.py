"""`bregma train`: train a network on image pairs, with a checkpoint until the run completes."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from math import inf, isfinite
from pathlib import Path
from zlib import crc32

import torch
from torch import distributed

from bregma.datasets.training_pairs import PairFiles, find_training_pairs
from bregma.devices import get_device, get_distributed_backend
from bregma.errors import InputError
from bregma.io.files import (
    check_not_an_input,
    check_writable,
    compute_sha256,
    wrap_read_errors,
    write_atomically,
)
from bregma.io.images import compute_input_sha256, is_image, read_image
from bregma.progress import log
from bregma.simulation.phantom import HealthyBrain
from bregma.synthesis.adaptation import select_contrasts
from bregma.synthesis.pairs import TrainingPair
from bregma.synthesis.prepared_pairs import PAIR_VERSION, read_pair, write_pair
from bregma.synthesis.presets import PRESETS, ModelConfig, TrainingConfig, Weights
from bregma.synthesis.training import Trainer, get_rank_and_world_size
from bregma.synthesis.weights import read_weights, write_weights
from bregma.types import Contrast
from bregma.workflows.training import (
    format_training_counts,
    register_training_pair,
    simulate_training_pair,
    split_by_subject,
)

_CHECKPOINT_VERSION = 1
_CHECKPOINT_SECONDS = 120.0


@dataclass(frozen=True)
class TrainingOptions:
    """The options of a training run. None keeps the preset's value."""

    preset: str = "compact"
    contrast: Contrast | None = None
    sweeps: int = 30
    leave_out: tuple[str, ...] = ()
    validation: float = 0.2
    steps: int | None = None
    width: int | None = None
    patch: int | None = None
    batch: int | None = None
    seed: int = 0


@dataclass(frozen=True)
class _PairSource:
    """The factory of one training pair, and its cache key."""

    subject: str
    key: str
    build_pair: Callable[[], TrainingPair]
    simulated: bool


def train(
    sources: Sequence[Path],
    output_path: Path,
    options: TrainingOptions,
    *,
    simulate: Path | None = None,
    start: Path | None = None,
    cache: Path | None = None,
    minutes: float | None = None,
) -> Weights | None:
    """Train and write weights, or pause after `minutes` and return None."""
    deadline = time.monotonic() + (inf if minutes is None else 60 * minutes)
    check_not_an_input(output_path, [start, *sources])
    if output_path.suffix != ".safetensors":
        raise InputError(f"{output_path}: expected a name that ends in .safetensors")
    check_writable(output_path)
    initial = read_weights(start) if start else None
    config, training_config = _resolve_configs(options, initial)
    pair_sources = _list_pair_sources(sources, simulate, options, config)
    with _join_process_group():
        pairs = _prepare_pairs(pair_sources, cache or output_path.with_suffix(".pairs"), deadline)
        if pairs is None:
            return None
        if pair_sources and not pairs:
            raise InputError("none of the pairs can be used")
        config = replace(config, contrasts=_resolve_contrasts(pairs, options, initial))
        initial = initial and select_contrasts(initial, *config.contrasts)
        pairs = [pair for pair in pairs if set(pair.targets) & set(config.contrasts)]
        training_pairs, validation_pairs = split_by_subject(pairs, options.validation)
        trainer = Trainer(initial or config, training_config, training_pairs, validation_pairs)
        inputs = (
            start and compute_sha256(start),
            [source.key for source in pair_sources],
            get_rank_and_world_size()[1],
        )
        config_hash = _compute_digest(
            _CHECKPOINT_VERSION, config, training_config, options.validation, inputs
        )
        checkpoint = output_path.with_suffix(".checkpoint")
        if not _run_with_checkpoints(trainer, checkpoint, config_hash, deadline):
            return None
        history = (
            *(initial.describe_training() if initial else ()),
            format_training_counts(training_pairs, trainer.step),
        )
        # Validation pairs count too, since they select the weights.
        scan_hashes = frozenset(initial.scan_hashes if initial else ()).union(
            *(pair.scan_hashes for pair in pairs)
        )
        weights = Weights(config, trainer.get_tensors(), history, scan_hashes)
        if get_rank_and_world_size()[0] == 0:
            write_weights(weights, output_path)
            checkpoint.unlink(missing_ok=True)
            log.info(f"Wrote {output_path}")
        return weights


def _resolve_configs(
    options: TrainingOptions, initial: Weights | None
) -> tuple[ModelConfig, TrainingConfig]:
    config, training_config = PRESETS[options.preset]
    training_config = replace(
        training_config,
        steps=options.steps,
        batch=options.batch or training_config.batch,
        seed=options.seed,
    )
    multiple = config.size_multiple
    if options.patch and options.patch % multiple:
        raise InputError(
            f"expected a --patch that is a multiple of {multiple}, received {options.patch}"
        )
    base_config = initial.config if initial else config
    if base_config.family == "virtual_imri":
        raise InputError("Virtual iMRI's weights can't be fine-tuned")
    if (base_config.family, config.family) == ("resvit", "published_resvit"):
        config = replace(config, family=base_config.family, context=base_config.context)
    config = replace(
        config, width=options.width or base_config.width, patch=options.patch or base_config.patch
    )
    if initial is None:
        return config, training_config
    if replace(config, contrasts=base_config.contrasts) != base_config:
        raise InputError("the weights to start from have another --preset, --width or --patch")
    return base_config, replace(training_config, phases=training_config.phases[-1:])


def _list_pair_sources(
    datasets: Sequence[Path], simulate: Path | None, options: TrainingOptions, config: ModelConfig
) -> list[_PairSource]:
    if config.family == "synthmorph":
        if datasets or simulate:
            raise InputError("synthmorph learns from random shapes, and takes no scans")
        return []
    pair_sources, spacing = [], config.resolution
    for files in (files for source in datasets for files in find_training_pairs(source)):
        if options.contrast in (None, files.contrast):
            hashes = map(compute_input_sha256, (files.ultrasound, files.mri))
            key = _compute_digest(*hashes, files.contrast, spacing)
            pair_sources.append(
                _PairSource(files.subject, key, partial(_register_pair, files, spacing), False)
            )
    for t1 in sorted(filter(is_image, simulate.iterdir())) if simulate else ():
        subject, content_hash = t1.name.partition(".")[0], compute_input_sha256(t1)
        for sweep_index in range(options.sweeps):
            key = _compute_digest(content_hash, sweep_index, spacing)
            build_pair = partial(_simulate_pair, subject, t1, spacing, crc32(key.encode()))
            pair_sources.append(_PairSource(subject, key, build_pair, True))
    if unknown := set(options.leave_out) - {source.subject for source in pair_sources}:
        raise InputError(f"there is no subject {min(unknown)} to leave out")
    if not (
        pair_sources := [
            source for source in pair_sources if source.subject not in options.leave_out
        ]
    ):
        raise InputError("there is nothing to train on. Give pairs of that contrast, or --simulate")
    return pair_sources


def _register_pair(files: PairFiles, spacing: float) -> TrainingPair:
    mri, ultrasound = read_image(files.mri), read_image(files.ultrasound)
    return register_training_pair(files.subject, mri, ultrasound, files.contrast, spacing)


def _simulate_pair(subject: str, t1: Path, spacing: float, seed: int) -> TrainingPair:
    return simulate_training_pair(subject, _read_healthy_brain(t1), spacing, seed)


@lru_cache(maxsize=1)
def _read_healthy_brain(t1: Path) -> HealthyBrain:
    return HealthyBrain.from_t1(read_image(t1))


def _prepare_pairs(
    sources: Sequence[_PairSource], cache: Path, deadline: float
) -> list[TrainingPair] | None:
    """Prepare the pairs across processes and read them all, or return None at `deadline`.

    A pair that raises `InputError` is skipped with a warning.
    """
    rank, world_size = get_rank_and_world_size()
    paths = [cache / f"{source.key}.v{PAIR_VERSION}.npz" for source in sources]
    assigned = list(zip(sources, paths, strict=True))[rank::world_size]
    timed_out = progressed = False
    for source, path in assigned:
        if path.exists() or (timed_out := progressed and time.monotonic() > deadline):
            continue
        check_writable(path)
        log.info(f"Preparing a pair of {source.subject}")
        try:
            write_pair(source.build_pair(), path)
            progressed = True
        except InputError as error:
            log.warning(f"A pair of {source.subject} is left out: {error}")
    if _is_true_in_any_process(timed_out):
        log.warning("Paused while preparing pairs. Run the same command to resume.")
        return None
    return [
        read_pair(path, source.subject, simulated=source.simulated)
        for source, path in zip(sources, paths, strict=True)
        if path.exists()
    ]


def _resolve_contrasts(
    pairs: Sequence[TrainingPair], options: TrainingOptions, initial: Weights | None
) -> tuple[Contrast, ...]:
    """Return the contrasts with training targets; others would drift with the shared layers."""
    present = sorted(
        {name for pair in pairs for name in pair.targets if options.contrast in (None, name)}
    )
    if initial is None:
        if len(present) > 1 and not PRESETS[options.preset][0].is_compact:
            raise InputError(
                f"{options.preset} learns one contrast. Give --contrast: {', '.join(present)}"
            )
        return tuple(present)
    known = initial.config.contrasts
    shared = tuple(contrast for contrast in known if contrast in present)
    if set(known) != set(present):
        mismatch = (
            f"initial weights synthesise {', '.join(known)}; the pairs hold {', '.join(present)}"
        )
        if not shared:
            raise InputError(f"the {mismatch}")
        log.warning(f"The {mismatch}. The new weights synthesise only {', '.join(shared)}.")
    return shared


def _run_with_checkpoints(
    trainer: Trainer, checkpoint: Path, config_hash: str, deadline: float
) -> bool:
    """Train until the last step or `deadline`, and return whether the run completed."""
    if checkpoint.exists():
        with wrap_read_errors(checkpoint, "a checkpoint"):
            saved = torch.load(checkpoint, "cpu", weights_only=True)
            if saved["identity"] != config_hash:
                raise InputError(
                    f"configuration hash {saved['identity']}, expected {config_hash}: "
                    "the checkpoint is for other pairs, options or process count. "
                    "Delete it or change the output path"
                )
            trainer.load_state(saved["state"])
    saved_at, losses = time.monotonic(), []
    for loss in trainer.run_steps():
        losses.append(loss)
        if _is_true_in_any_process(not isfinite(loss)):
            raise InputError(f"expected a finite loss, received {loss} at step {trainer.step}")
        timed_out = trainer.step < trainer.total_steps and _is_true_in_any_process(
            time.monotonic() > deadline
        )
        if get_rank_and_world_size()[0] == 0 and (
            timed_out or time.monotonic() > saved_at + _CHECKPOINT_SECONDS
        ):
            with write_atomically(checkpoint) as temporary_path:
                torch.save({"identity": config_hash, "state": trainer.get_state()}, temporary_path)
            _log_progress(trainer, losses)
            saved_at, losses = time.monotonic(), []
        if timed_out:
            log.warning("Paused. Run the same command to resume.")
            return False
    if losses and get_rank_and_world_size()[0] == 0:
        _log_progress(trainer, losses)
    return True


def _log_progress(trainer: Trainer, losses: Sequence[float]) -> None:
    best = f", best validation error {trainer.best_error:.4f}" * isfinite(trainer.best_error)
    mean = sum(losses) / len(losses)
    log.info(f"Step {trainer.step} of {trainer.total_steps}: loss {mean:.4f}{best}")


@contextmanager
def _join_process_group() -> Iterator[None]:
    """Join the distributed process group, if torchrun started this process."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    if get_device().type == "cuda":
        torch.cuda.set_device(get_device())
    distributed.init_process_group(get_distributed_backend())
    try:
        yield
    finally:
        distributed.destroy_process_group()


def _is_true_in_any_process(condition: bool) -> bool:
    if get_rank_and_world_size()[1] == 1:
        return condition
    true_count = torch.tensor(int(condition), device=get_device())
    distributed.all_reduce(true_count)
    return bool(true_count)


def _compute_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
