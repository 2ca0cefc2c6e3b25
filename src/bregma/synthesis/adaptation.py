"""Patient-specific fine-tuning of the compact generator, with cavity and shadow augmentation."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bregma.devices import map_single_threaded
from bregma.geometry import Volume
from bregma.geometry.filters import gaussian_filter_mm
from bregma.geometry.morphology import compute_depth_map, dilate_mask
from bregma.simulation.carving import add_cavity, add_shadow, sample_irregular_ball
from bregma.synthesis.holdout import HoldoutBlock
from bregma.synthesis.inference import Prediction
from bregma.synthesis.pairs import TrainingPair
from bregma.synthesis.presets import TrainingConfig, TrainingPhase, Weights
from bregma.synthesis.registered_pair import RegisteredPair
from bregma.synthesis.training import Trainer
from bregma.types import Contrast
from bregma.ultrasound.normalisation import NormalisedUltrasound

_LEARNING_RATE = 1.5e-3
_AUGMENTATION_COUNT = 8
# Heuristic; the difference is in normalised intensity.
_MAX_SHRUNK_DIFFERENCE, _SHRINKAGE = 0.12, 0.6


def select_contrasts(weights: Weights, *contrasts: Contrast) -> Weights:
    """Return `weights` with only the output channels of `contrasts`."""
    config = weights.config
    if contrasts == config.contrasts:
        return weights
    contrast_indices = [config.contrasts.index(contrast) for contrast in contrasts]
    rows = np.arange(config.outputs).reshape(-1, len(config.contrasts))[:, contrast_indices].ravel()
    output_layer = {name: weights.tensors[name][rows] for name in ("last.weight", "last.bias")}
    config = replace(config, contrasts=contrasts)
    return replace(weights, config=config, tensors=weights.tensors | output_layer)


def fine_tune_on_patient(
    pretrained_weights: Weights,
    pair: RegisteredPair,
    blocks: Sequence[HoldoutBlock],
    step_count: int,
) -> list[Weights]:
    """Fine-tune one copy of the weights per block, with that block and its gap masked out."""
    rng = np.random.default_rng(0)
    variants = [
        (pair.echoes, pair.target),
        *(_add_cavity_and_shadow(pair, rng) for _ in range(_AUGMENTATION_COUNT)),
    ]
    (contrast,) = pretrained_weights.config.contrasts

    def build_trainer(seed: int, block: HoldoutBlock) -> Trainer:
        pairs = [
            TrainingPair("patient", echoes, {contrast: block.mask_target(target)}, index > 0)
            for index, (echoes, target) in enumerate(variants)
        ]
        training_config = TrainingConfig(
            (TrainingPhase(1, _LEARNING_RATE),),
            batch=1,
            adversarial=False,
            steps=step_count,
            seed=seed,
        )
        return Trainer(pretrained_weights, training_config, pairs)

    trainers = [build_trainer(*indexed_block) for indexed_block in enumerate(blocks)]
    map_single_threaded(lambda trainer: list(trainer.run_steps()), trainers)
    return [replace(pretrained_weights, tensors=trainer.get_tensors()) for trainer in trainers]


def shrink_to_pretrained(fine_tuned: Prediction, pretrained: Prediction) -> Prediction:
    """Shrink the fine-tuned prediction toward the pretrained one, to suppress noise.

    The correction is `_SHRINKAGE` times their difference, clipped to ±`_MAX_SHRUNK_DIFFERENCE`.
    """
    correction = _SHRINKAGE * np.clip(
        pretrained.image.data - fine_tuned.image.data,
        -_MAX_SHRUNK_DIFFERENCE,
        _MAX_SHRUNK_DIFFERENCE,
    )
    image = fine_tuned.image.with_data(fine_tuned.image.data + correction)
    return replace(Prediction.from_ensemble([fine_tuned, pretrained]), image=image)


def _add_cavity_and_shadow(
    pair: RegisteredPair, rng: np.random.Generator
) -> tuple[NormalisedUltrasound, Volume]:
    """Add a cavity to the ultrasound and the target, and a shadow to the ultrasound only."""
    echoes, target = pair.echoes, pair.target
    depth = compute_depth_map(echoes.inside)
    deep_points = target.grid.to_world(np.argwhere(depth > 0.5 * depth.max()))
    centre, obstacle = rng.choice(deep_points, 2)
    cavity = sample_irregular_ball(target.grid, centre, rng.uniform(5, 10), rng)
    image = add_cavity(echoes.image, cavity, echoes.apex, rng)
    shadowed = add_shadow(image, obstacle, rng.uniform(2, 5), echoes.apex, rng)
    image = image.with_data(np.where(dilate_mask(cavity, 4.0).data, image.data, shadowed.data))
    csf_intensity = pair.levels.normalise_intensities(np.array(pair.levels.fluid))
    values = target.data + gaussian_filter_mm(cavity, 0.5).data * (csf_intensity - target.data)
    return NormalisedUltrasound(image, echoes.probe), target.with_data(values)
