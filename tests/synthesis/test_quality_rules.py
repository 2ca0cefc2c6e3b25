from dataclasses import replace

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from bregma import read_image, resample
from bregma.geometry import Affine, Grid, Volume
from bregma.synthesis.fingerprint import find_training_overlap
from bregma.synthesis.holdout import measure_fidelity, select_holdout_blocks
from bregma.synthesis.quality_rules import assess_synthesis
from bregma.synthesis.weights import read_bundled_weights, read_weights, write_weights
from bregma.ultrasound.normalisation import NormalisedUltrasound
from bregma.ultrasound.sweep import analyse_sweep
from sweeps import compute_distances, create_blob_pair

PAIR = create_blob_pair(0)
MASK = PAIR.echoes.inside
NO_CAVITY = MASK.with_data(np.zeros_like(MASK.data))


def make_fidelity(gain_db, ncc):
    target = PAIR.targets["t1"]
    image = np.nan_to_num(target.data) + np.random.default_rng(0).normal(0, 0.1, MASK.data.shape)
    fidelity = measure_fidelity(select_holdout_blocks(target), PAIR.echoes, target, image, image)
    return replace(fidelity, gain_db=gain_db, synthesis=replace(fidelity.synthesis, ncc=ncc))


@pytest.mark.parametrize(
    ("gain_db", "ncc", "expected"),
    [(0.3, 0.7, "review"), (3.0, 0.2, "review"), (np.nan, 0.7, "review"), (3.0, 0.7, "pass")],
)
def test_assess_synthesis_requires_gain_and_correlation(gain_db, ncc, expected):
    assert assess_synthesis(make_fidelity(gain_db, ncc), "none", NO_CAVITY, MASK).status == expected


@pytest.mark.parametrize("overlap", ["seen", "unknown"])
def test_assess_synthesis_quotes_no_gain_with_training_overlap(overlap):
    verdict = assess_synthesis(make_fidelity(6.0, 0.8), overlap, NO_CAVITY, MASK)
    assert verdict.status == "review" and "dB" not in verdict.reasons[0]


@pytest.mark.parametrize(("height_mm", "expected"), [(17, "pass"), (-3, "review")])
def test_assess_synthesis_reviews_enclosed_fluid(height_mm, expected):
    cavity = MASK.with_data(MASK.data & (compute_distances(MASK.grid, (0, 0, height_mm)) < 7))
    assert assess_synthesis(make_fidelity(3.0, 0.7), "none", cavity, MASK).status == expected


@pytest.mark.parametrize(
    ("case", "expected"), [("2", "seen"), ("23", "seen"), ("24", "seen"), ("12", "none")]
)
def test_find_training_overlap_after_resampling_moving_and_gamma(real_data, case, expected):
    sweep = read_image(next(real_data.glob(f"ultrasound/*/Case{case}-US-before.nii.gz")))
    sweep = resample(sweep, onto=sweep.grid.with_spacing(0.7))
    grid = Grid(sweep.grid.shape, Affine.rigid((9, 20, 5), (4, 0, 7)).matrix @ sweep.grid.affine)
    sweep = Volume(np.round(255 * (sweep.data / 255) ** 1.2).astype(np.uint8), grid)
    echoes = NormalisedUltrasound.from_sweep(sweep, analyse_sweep(sweep), 0.5)
    assert find_training_overlap(read_bundled_weights(), echoes, sweep) == expected


@pytest.mark.parametrize(
    ("history", "expected"), [("2 real pairs of a, b", "unknown"), ("9 sweeps simulated", "none")]
)
def test_find_training_overlap_for_weights_without_hashes(tmp_path, history, expected):
    weights, path = (
        replace(read_bundled_weights(), trained_on=(history,)),
        tmp_path / "w.safetensors",
    )
    write_weights(weights, path)
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    del metadata["scan_hashes"]
    save_file(weights.tensors, path, metadata)
    assert find_training_overlap(read_weights(path), PAIR.echoes) == expected
