from dataclasses import replace

import numpy as np
import pytest

from bregma.geometry import Affine, Grid, resample
from bregma.synthesis.adaptation import fine_tune_on_patient, shrink_to_pretrained
from bregma.synthesis.anchoring import estimate_residual_warp
from bregma.synthesis.holdout import measure_fidelity, select_holdout_blocks
from bregma.synthesis.inference import Prediction, predict_mri
from bregma.synthesis.levels import IntensityLevels
from bregma.synthesis.network_factory import build_network, export_tensors
from bregma.synthesis.presets import PRESETS, Weights
from bregma.synthesis.registered_pair import RegisteredPair
from bregma.synthesis.training import Trainer
from bregma.ultrasound.cavity_segmentation import CavitySegmentation
from support import compute_mean_distance, make_smooth_warp, make_texture
from sweeps import create_blob_pair

PAIR = create_blob_pair(0)
TARGET = PAIR.targets["t1"]


def fine_tune_first_layer(mri, block, cavity=None):
    empty_mask = mri.with_data(np.zeros(mri.grid.shape, bool))
    pair = RegisteredPair(
        PAIR.echoes,
        mri,
        IntensityLevels(100, 20),
        PAIR.echoes,
        CavitySegmentation(cavity or empty_mask, *[empty_mask] * 3),
    )
    return fine_tune_on_patient(INITIAL_WEIGHTS, pair, [block], 3)[0].tensors["first.weight"]


CONFIG = replace(PRESETS["compact"][0], width=2, contrasts=("t1",))
INITIAL_WEIGHTS = Weights(CONFIG, export_tensors(build_network(CONFIG)))


def test_fine_tune_on_patient_excludes_block_gap_and_changed_tissue():
    block = select_holdout_blocks(TARGET)[0]
    assert [extent.stop - extent.start for extent in block.box] == [20] * 3
    excluded = np.zeros(TARGET.grid.shape, bool)
    excluded[tuple(slice(max(extent.start - 5, 0), extent.stop + 5) for extent in block.box)] = True
    cavity = TARGET.with_data((TARGET.data > 0.45) & ~excluded)
    perturbed, control = (
        TARGET.with_data(TARGET.data + mask) for mask in (excluded | cavity.data, ~excluded)
    )
    clean = fine_tune_first_layer(TARGET, block, cavity)
    assert np.array_equal(clean, fine_tune_first_layer(perturbed, block, cavity))
    assert not np.array_equal(clean, fine_tune_first_layer(control, block, cavity))


def test_shrink_to_pretrained_keeps_large_changes_and_suppresses_noise():
    rng, flat = np.random.default_rng(0), TARGET.with_data(np.zeros(TARGET.grid.shape))
    learned = 0.8 * (TARGET.data > 0)
    noisy = flat.with_data(learned + rng.normal(0, 0.05, learned.shape))
    prediction = shrink_to_pretrained(Prediction(noisy, flat), Prediction(flat, flat))
    changed = learned > 0
    assert (
        prediction.image.data[changed].mean() > 0.7 and prediction.image.data[~changed].std() < 0.03
    )
    assert prediction.uncertainty.data[changed].min() > prediction.uncertainty.data[~changed].max()


def test_predict_mri_predicts_larger_error_for_noisy_targets():
    def make_noisy_pair(seed):
        pair = create_blob_pair(seed)
        clean = pair.targets["t1"]
        noise = np.random.default_rng(seed).normal(0, 0.4, clean.grid.shape) * (clean.data > 0)
        return replace(pair, targets={"t1": clean.with_data(clean.data + noise)})

    config, training_config = replace(CONFIG, width=4, patch=24), PRESETS["compact"][1]
    trainer = Trainer(
        config, replace(training_config, steps=200), [make_noisy_pair(0), make_noisy_pair(1)]
    )
    list(trainer.run_steps())
    unseen = create_blob_pair(2)
    (prediction,) = predict_mri(Weights(config, trainer.get_tensors()), unseen.echoes, pass_count=1)
    predicted_error, clean = prediction.predicted_error.data, unseen.targets["t1"].data
    assert predicted_error[clean > 0.3].mean() > 1.5 * predicted_error[clean < -0.3].mean()


def test_measure_fidelity_lookup_baseline_beats_noisy_synthesis():
    truth, blocks = np.nan_to_num(TARGET.data), select_holdout_blocks(TARGET)
    error = np.random.default_rng(0).normal(0, 0.3, truth.shape)
    fidelity = measure_fidelity(blocks, PAIR.echoes, TARGET, truth + error, -abs(error))
    assert fidelity.lookup_psnr_db > fidelity.synthesis.psnr_db > fidelity.constant_psnr_db
    assert fidelity.gain_db < 0


def make_deformed_pair():
    image = make_texture(Grid.from_centre(48, 1.0), sigma=2.5)
    image = image.with_data((image.data - 100) / 100)
    truth = Affine.rigid(shift=(1.0, -0.8, 0.5)) @ make_smooth_warp(image.grid, 1.0)
    fixed = resample(image, truth, onto=image.grid, fill=np.nan)
    return (
        fixed,
        image,
        truth,
        image.grid.compute_points()[12:36:3, 12:36:3, 12:36:3].reshape(-1, 3),
    )


@pytest.mark.parametrize("by_network", [False, True])
def test_estimate_residual_warp_recovers_deformation_and_tapers(by_network):
    fixed, moving, truth, points = make_deformed_pair()
    weights = None
    if by_network:
        config, training_config = PRESETS["synthmorph"]
        config = replace(config, width=8, patch=16)
        trainer = Trainer(config, replace(training_config, steps=60), [])
        list(trainer.run_steps())
        weights = Weights(config, trainer.get_tensors())
    residual = estimate_residual_warp(fixed, moving, weights)
    before = compute_mean_distance(truth, lambda p: p, points)
    assert compute_mean_distance(residual, truth, points) < 0.7 * before
    assert np.allclose(residual(np.array([[60.0, 0, 0]])), [60, 0, 0], atol=1e-3)
