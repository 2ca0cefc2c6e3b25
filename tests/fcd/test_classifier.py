from dataclasses import replace

import numpy as np
import pytest
import torch

from bregma import InputError, read_classifier
from bregma.data import DATA_DIRECTORY
from bregma.fcd.classifier import predict_log_odds, run_network
from bregma.fcd.classifier_file import write_classifier
from bregma.fcd.network import PatternNetwork
from bregma.geometry import Grid, Volume, sample_volume
from bregma.workflows.fcd_fine_tuning import TrainingSubject, assign_folds, fine_tune_tensors


def make_folded_scale():
    """Return a tissue scale of folded sheets with a cortex of about 2.5 mm."""
    grid = Grid.from_centre(56, 1.0)
    x, y, z = np.moveaxis(grid.compute_points(), -1, 0)
    height = np.abs((x + 3 * np.sin(y / 5) + 3 * np.sin(z / 6)) % 14 - 7)
    return Volume(np.clip(4 - height, 0, 1) + np.clip(6.7 - height, 0, 1), grid)


@pytest.mark.parametrize("flipped_axes", [(), (2, 3, 4)])
def test_run_network_matches_pytorch(flipped_axes):
    classifier = read_classifier()
    channels = np.random.default_rng(0).random((16, 24, 20, 8), np.float32)
    inputs = torch.from_numpy(channels[None]).permute(0, 4, 1, 2, 3).flip(flipped_axes)
    expected = PatternNetwork.from_tensors(classifier.tensors)(inputs).flip(flipped_axes)
    actual = run_network(channels, classifier, is_mirrored=bool(flipped_axes))
    np.testing.assert_allclose(actual, expected.detach()[0, 0], rtol=1e-3, atol=1e-3)


def test_fine_tune_tensors_learns_a_new_kind_of_lesion(monkeypatch):
    monkeypatch.setattr("bregma.workflows.classifier_training._WARMUP_STEP_COUNT", 1)
    healthy, initial = make_folded_scale(), read_classifier()
    points = healthy.grid.compute_points()

    def plant_bright_lesion(centre):
        is_lesion = np.linalg.norm(points - centre, axis=-1) < 8
        return healthy.with_data(healthy.data * np.float32(1 + 0.3 * is_lesion)), is_lesion

    scale, is_lesion = plant_bright_lesion((0, 0, 0))
    labels = scale.with_data((1 + is_lesion).astype(np.uint8))
    subject = TrainingSubject(scale, labels, points[~is_lesion], points[is_lesion], 8.0)
    tuned = replace(initial, tensors=fine_tune_tensors(initial, [subject], 4))
    other_scale, _ = plant_bright_lesion((0, -9, 8))
    before, after = (
        np.subtract(*sample_volume(predict_log_odds(other_scale, item), [(0, -9, 8), (0, 12, -12)]))
        for item in (initial, tuned)
    )
    assert after > before + 1


def test_assign_folds_spreads_the_patients():
    is_patient = np.arange(20) % 4 == 0
    folds = assign_folds(is_patient.tolist(), 5, seed=3)
    assert sorted(folds[is_patient]) == [0, 1, 2, 3, 4]
    assert np.bincount(folds).tolist() == [4] * 5


@pytest.mark.parametrize(
    ("bias", "message"), [(np.float32([np.nan]), "finite"), (np.float32([0, 0]), "shapes")]
)
def test_read_classifier_rejects_invalid_tensors(tmp_path, bias, message):
    bundled = read_classifier()
    path = tmp_path / "w.safetensors"
    write_classifier(replace(bundled, tensors=bundled.tensors | {"6.bias": bias}), path)
    with pytest.raises(InputError, match=rf"w\.safetensors.*{message}"):
        read_classifier(path)


def test_read_classifier_rejects_a_generator():
    with pytest.raises(InputError, match="dysplasia classifier"):
        read_classifier(DATA_DIRECTORY / "compact.safetensors")
