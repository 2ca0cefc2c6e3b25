"""MRI synthesis from the ultrasound alone, by a trained generator. This imports PyTorch."""

from dataclasses import dataclass

import numpy as np

from bregma.errors import InputError
from bregma.geometry import Volume, resample
from bregma.geometry.filters import gaussian_filter_voxels
from bregma.geometry.morphology import erode_mask
from bregma.measure.similarity import compute_slice_ncc
from bregma.progress import track_stage
from bregma.synthesis import adaptation
from bregma.synthesis.confidence import compute_confidence_map
from bregma.synthesis.holdout import (
    FidelityMetrics,
    HoldoutBlock,
    compute_holdout_mask,
    measure_fidelity,
    select_holdout_blocks,
    stitch_blocks,
)
from bregma.synthesis.inference import Prediction, predict_mri
from bregma.synthesis.inpainting import SyntheticImage
from bregma.synthesis.presets import Weights
from bregma.synthesis.published import predict_with_resvit, predict_with_virtual_imri
from bregma.synthesis.registered_pair import RegisteredPair
from bregma.types import Contrast
from bregma.ultrasound.compositing import OutputSpace, feather_mask
from bregma.workflows.intraop import BrainShift


@dataclass(frozen=True)
class GeneratorOutput:
    """A generator's image, its contrast, and its fidelity in hold-out blocks if measurable."""

    synthetic: SyntheticImage
    contrast: Contrast
    is_fine_tuned: bool
    fidelity: FidelityMetrics | None


def run_generator(
    shift: BrainShift,
    ultrasound: Volume,
    pair: RegisteredPair,
    weights: Weights,
    contrast: Contrast | None,
    step_count: int | None,
) -> GeneratorOutput:
    """Predict the whole sweep, after `step_count` steps of fine-tuning unless that is None."""
    blocks = select_holdout_blocks(pair.target)
    with track_stage("Fitting the generator"):
        weights = _select_best_contrast(weights, pair, blocks, contrast)
        fine_tuned_weights = (
            adaptation.fine_tune_on_patient(weights, pair, blocks, step_count)
            if step_count is not None
            else []
        )
    with track_stage("Synthesising"):
        pretrained = _predict_pretrained(weights, pair, blocks, shift, ultrasound)
        fine_tuned = [
            predict_mri(block_weights, pair.echoes)[0] for block_weights in fine_tuned_weights
        ]
        predictions = [
            adaptation.shrink_to_pretrained(block_prediction, pretrained)
            for block_prediction in fine_tuned
        ] or [pretrained]
        prediction = Prediction.from_ensemble(predictions)
        image, inside = _fill_cavity_with_csf(prediction.image, pair), pair.echoes.inside.data
        deviation = (
            abs(pair.levels.denormalise_intensities(prediction.deviation.data) - pair.levels.tissue)
            * inside
        )
    with track_stage("Measuring the synthesis"):
        # Virtual iMRI is given the MRI, so its agreement with that MRI would measure copying.
        is_scored = blocks and weights.config.family != "virtual_imri"
        fidelity = _measure_holdout_fidelity(pair, blocks, predictions) if is_scored else None
    # Full weight in the cavity stops edge blending from restoring resected tissue.
    weight = np.maximum(feather_mask(pair.fine.inside).data, pair.change.cavity.data)
    synthetic = SyntheticImage(
        image,
        image,
        image.with_data(weight),
        compute_confidence_map(prediction.uncertainty, inside),
        prediction.deviation.with_data(deviation),
    )
    return GeneratorOutput(
        synthetic, weights.config.contrasts[0], bool(fine_tuned_weights), fidelity
    )


def measure_coherence(
    shift: BrainShift, pair: RegisteredPair, image: Volume
) -> tuple[float, float]:
    """Return the slice-wise NCC of the ultrasound with `image`, and with the ultrasound insert."""
    insert = shift.blend_ultrasound(OutputSpace(resample(shift.navigation.mri, onto=image.grid)))
    echo, core = np.nan_to_num(pair.fine.image.data), erode_mask(pair.fine.inside, 3.0).data
    return compute_slice_ncc(echo, image.data, core), compute_slice_ncc(echo, insert.data, core)


def _select_best_contrast(
    weights: Weights, pair: RegisteredPair, blocks: list[HoldoutBlock], contrast: Contrast | None
) -> Weights:
    """Select the contrast with matching CSF polarity whose prediction correlates best."""
    available, has_bright_csf = weights.config.contrasts, pair.levels.has_bright_csf
    candidates = [
        index
        for index, name in enumerate(available)
        if (name == "t2") == has_bright_csf and contrast in (None, name)
    ]
    if not candidates:
        raise InputError(
            f"the weights synthesise {' and '.join(available).upper()}, but this MRI's fluid is "
            f"{'bright' if has_bright_csf else 'dark'}. If that is mistaken, specify `contrast`"
        )
    if len(candidates) > 1:
        predictions = predict_mri(weights, pair.echoes, pass_count=1)
        training_mask = np.isfinite(pair.target.data) & ~compute_holdout_mask(blocks, pair.target)
        real = pair.target.data[training_mask]
        candidates.sort(
            key=lambda index: -np.corrcoef(predictions[index].image.data[training_mask], real)[0, 1]
        )
    return adaptation.select_contrasts(weights, available[candidates[0]])


def _predict_pretrained(
    weights: Weights,
    pair: RegisteredPair,
    blocks: list[HoldoutBlock],
    shift: BrainShift,
    ultrasound: Volume,
) -> Prediction:
    if weights.config.family == "virtual_imri":
        mri, transform = shift.preop.mri, shift.transform
        return predict_with_virtual_imri(weights, pair, ultrasound, mri, transform)
    if weights.config.family == "published_resvit":
        outside_blocks = np.isfinite(pair.target.data) & ~compute_holdout_mask(blocks, pair.target)
        return predict_with_resvit(weights, pair.echoes, pair.target.data[outside_blocks])
    return predict_mri(weights, pair.echoes)[0]


def _fill_cavity_with_csf(predicted: Volume, pair: RegisteredPair) -> Volume:
    """Resample `predicted` to 0.5 mm and the MRI's intensities, and set the cavity to CSF."""
    cavity, levels = pair.change.cavity, pair.levels
    image = levels.denormalise_intensities(resample(predicted, onto=cavity.grid).data)
    cavity_fraction = np.maximum(gaussian_filter_voxels(cavity.data, 0.7), cavity.data)
    return cavity.with_data(image + cavity_fraction * (levels.fluid - image))


def _measure_holdout_fidelity(
    pair: RegisteredPair, blocks: list[HoldoutBlock], predictions: list[Prediction]
) -> FidelityMetrics:
    """Score each block on the prediction of the model that was fine-tuned without it."""
    image = stitch_blocks(blocks, [prediction.image for prediction in predictions])
    uncertainty = stitch_blocks(blocks, [prediction.uncertainty for prediction in predictions])
    confidence = compute_confidence_map(uncertainty, compute_holdout_mask(blocks, pair.target))
    return measure_fidelity(blocks, pair.echoes, pair.target, image.data, confidence.data)
