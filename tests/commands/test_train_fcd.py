"""The orchestration of fine-tuning, with a fake detector that finds a lesion only when tuned."""

from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

import bregma
from bregma.cli.main import app
from bregma.commands import train_fcd
from bregma.geometry import Grid, Volume
from bregma.io.images import compute_input_sha256
from bregma.verdict import Verdict

RANKS = Volume(np.repeat([1, 2], 32).reshape(4, 4, 4).astype(np.uint8), Grid.from_centre(4, 12.0))


@pytest.fixture
def dataset(tmp_path):
    """Subjects 0 to 2 have masks, 3 is a control and 4 is a copy of 0."""
    for number in range(5):
        anat = tmp_path / f"data/sub-{number}/anat"
        anat.mkdir(parents=True)
        (anat / f"sub-{number}_T1w.nii").write_text(str(number % 4))
        if number != 3:
            bregma.write_image(RANKS, anat / f"sub-{number}_T1w_roi.nii")
    return tmp_path / "data"


def invoke_train(*arguments):
    return CliRunner().invoke(app, ["train", *map(str, arguments)])


def test_train_fcd_cross_validates_by_subject(dataset, tmp_path, monkeypatch):
    training_sizes = []

    def fine_tune_tensors(initial, subjects, *_):
        training_sizes.append(len(subjects))
        return initial.tensors | {"6.bias": np.float32([99])}

    def detect_case(case, norms, classifier, cortex):
        assert compute_input_sha256(case.t1) not in classifier.scan_hashes
        is_found = bool(case.lesion) and classifier.tensors["6.bias"] == 99
        clusters = [
            SimpleNamespace(
                rank=1, strength=20 if is_found else 7, marked=bool(is_found), features=""
            ),
            SimpleNamespace(rank=2, strength=5, marked=False, features=""),
        ]
        lesion = case.lesion and RANKS.with_data(RANKS.data == 1)
        return SimpleNamespace(clusters=clusters, ranks=RANKS), lesion

    cortex = SimpleNamespace(verdict=Verdict.from_reason("pass", "Sound."))
    monkeypatch.setattr(train_fcd, "_load_cortex", lambda *_: cortex)
    monkeypatch.setattr(train_fcd.TrainingSubject, "from_cortex", lambda *_: None)
    monkeypatch.setattr(train_fcd, "fine_tune_tensors", fine_tune_tensors)
    monkeypatch.setattr(train_fcd, "detect_case", detect_case)
    result = invoke_train("--preset", "fcd", dataset, "-o", tmp_path / "w.safetensors")
    assert result.exit_code == 0
    assert training_sizes == [2, 3, 3, 4]
    table = (tmp_path / "w.validation.tsv").read_text()
    assert "detection_rate_percent\t0\t100\n" in table and "patients\t3\t3\n" in table
    classifier = bregma.read_classifier(tmp_path / "w.safetensors")
    assert classifier.min_threshold == 7
    assert len(classifier.scan_hashes - bregma.read_classifier().scan_hashes) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--preset", "fcd", "--width", 8), "--width doesn't apply"),
        (("--preset", "fcd", "--validation", 0.5), "--validation doesn't apply"),
        (("--folds", 3), "--folds doesn't apply"),
        (("--preset", "fcd", "--leave-out", "sub-9"), "no subject sub-9"),
        (("--preset", "fcd"), "at least 2 usable subjects"),
    ],
)
def test_train_fcd_rejects_bad_input(dataset, tmp_path, options, message):
    result = invoke_train(dataset, *options, "-o", tmp_path / "w.safetensors")
    assert (result.exit_code, message in " ".join(result.output.split())) == (2, True)
    assert not (tmp_path / "w.safetensors").exists()
