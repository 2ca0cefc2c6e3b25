import os
import socket
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from pydicom import Dataset
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid
from safetensors import safe_open
from safetensors.numpy import save_file

from bregma import resample, write_image
from bregma.commands import train as command
from bregma.commands.train import TrainingOptions, train
from bregma.datasets.training_pairs import find_training_pairs
from bregma.errors import InputError
from bregma.synthesis.adaptation import select_contrasts
from bregma.synthesis.inference import predict_mri
from bregma.synthesis.network_factory import build_network, export_tensors
from bregma.synthesis.presets import PRESETS, UNRECORDED_SCANS, ModelConfig, Weights
from bregma.synthesis.weights import read_bundled_weights, read_weights, write_weights
from bregma.workflows.training import split_by_subject
from sweeps import create_blob_pair

OPTIONS = TrainingOptions("resvit-2.5d", steps=4, width=2, patch=32, batch=1)


@pytest.fixture
def table(tmp_path, monkeypatch):
    """Return a table of three subjects, with registration mocked."""
    for name in "abc":
        (tmp_path / f"{name}.nii").write_text(name)
    rows = [f"{name},{name}.nii,{name}.nii,T1" for name in "abc"]
    (tmp_path / "pairs.csv").write_text("\n".join(["Subject,Ultrasound,MRI,Contrast", *rows]))

    def align_pair(files, _):
        return replace(create_blob_pair(ord(files.subject)), scan_hashes=(f"hash-{files.subject}",))

    monkeypatch.setattr(command, "_register_pair", align_pair)
    return tmp_path / "pairs.csv"


def test_train_resumed_after_every_step_matches_uninterrupted_run(table, tmp_path):
    uninterrupted, output_path = (
        train([table], tmp_path / "a.safetensors", OPTIONS),
        tmp_path / "b.safetensors",
    )
    pause_count = next(
        index for index in range(20) if train([table], output_path, OPTIONS, minutes=0)
    )
    assert pause_count >= 3 and not output_path.with_suffix(".checkpoint").exists()
    resumed = read_weights(output_path)
    assert all(
        np.array_equal(resumed.tensors[name], tensor)
        for name, tensor in uninterrupted.tensors.items()
    )
    with safe_open(output_path, "numpy") as file:
        metadata = file.metadata()
    assert (metadata["format_version"], metadata["contrast"]) == ("1", "t1")
    assert "4 steps, 2 real pairs" in metadata["trained_on"]


def test_train_rejects_checkpoint_of_another_run(table, tmp_path):
    output_path = tmp_path / "a.safetensors"
    while not output_path.with_suffix(".checkpoint").exists():
        train([table], output_path, OPTIONS, minutes=0)
    with pytest.raises(InputError, match="other pairs, options"):
        train([table], output_path, replace(OPTIONS, seed=1))


def test_train_rejects_unwritable_path_before_preparing_pairs(table, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "_register_pair", lambda *_: pytest.fail("work was started"))
    for output_path, cache in ((table, tmp_path), (tmp_path, table)):
        with pytest.raises(InputError, match=r"can't write in .*pairs\.csv"):
            train([table], output_path / "a.safetensors", OPTIONS, cache=cache)


def test_train_simulates_sweeps_and_skips_coarse_t1(head, t1, tmp_path, caplog):
    brain = t1.with_data(t1.data * head.brain.data)
    write_image(brain, tmp_path / "t1s/fine.nii")
    write_image(resample(brain, onto=brain.grid.with_spacing(2.5)), tmp_path / "t1s/coarse.nii")
    training_options = TrainingOptions(steps=1, width=2, sweeps=1)
    weights = train([], tmp_path / "a.safetensors", training_options, simulate=tmp_path / "t1s")
    assert weights.trained_on == ("1 steps, 1 sweeps simulated",)
    assert "coarse is left out: expected a T1 with voxels of about 1 mm" in caplog.text


def test_train_leaves_subject_out_and_keeps_history(table, tmp_path):
    training_options = replace(OPTIONS, steps=1, validation=0)
    train(
        [table],
        first := tmp_path / "a.safetensors",
        replace(training_options, leave_out=("a", "b")),
    )
    tuned = train(
        [table],
        tmp_path / "b.safetensors",
        replace(training_options, leave_out=("a",)),
        start=first,
    )
    assert tuned.trained_on == ("1 steps, 1 real pairs", "1 steps, 2 real pairs")
    assert read_weights(first).scan_hashes == {"hash-c"}
    assert tuned.scan_hashes == {"hash-b", "hash-c"}
    with pytest.raises(InputError, match="no subject z"):
        train([table], first, replace(training_options, leave_out=("z",)))


def test_train_keeps_only_contrasts_with_targets(table, tmp_path, caplog):
    start, training_options = tmp_path / "start.safetensors", TrainingOptions(steps=1, validation=0)
    write_weights(weights := read_bundled_weights(), start)
    tuned = train([table], tmp_path / "a.safetensors", training_options, start=start)
    assert tuned.config.contrasts == ("t1",) and "synthesise only t1" in caplog.text
    echoes = create_blob_pair(0).echoes
    (prediction,), pretrained = (
        predict_mri(item, echoes, pass_count=1) for item in (tuned, weights)
    )
    changes = [np.abs(prediction.image.data - item.image.data).mean() for item in pretrained]
    assert weights.config.contrasts[np.argmin(changes)] == "t1"
    write_weights(select_contrasts(weights, "flair", "t2"), start)
    with pytest.raises(InputError, match="synthesise flair, t2; the pairs hold t1"):
        train([table], tmp_path / "b.safetensors", training_options, start=start)


def test_train_averages_gradients_across_two_processes(table, tmp_path):
    single_process = train([table], tmp_path / "a.safetensors", OPTIONS, cache=tmp_path / "cache")
    launch = (
        "torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1 "
        "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --rdzv-conf is_host=1"
    )
    options = "--preset resvit-2.5d --steps 4 --width 2 --patch 32 --batch 1 --cache cache"
    (tmp_path / "worker.py").write_text(
        "import os\n"
        "from bregma.cli.main import main as run\n"
        "from bregma.synthesis.training import Trainer\n"
        "from safetensors.numpy import save_file\n"
        "tensors = Trainer.get_tensors\n"
        "Trainer.get_tensors = lambda t: save_file(tensors(t), os.environ['RANK']) or tensors(t)\n"
        "run()\n"
    )
    subprocess.run(
        [
            sys.executable,
            "-m",
            *f"{launch} worker.py train pairs.csv -o b.safetensors {options}".split(),
        ],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]},
        check=True,
        timeout=300,
    )
    assert (tmp_path / "0").read_bytes() == (tmp_path / "1").read_bytes()
    two_process = read_weights(tmp_path / "b.safetensors").tensors["dec.7.weight"]
    assert 0 < np.abs(two_process - single_process.tensors["dec.7.weight"]).max() < 1e-2


def test_split_by_subject_keeps_subjects_disjoint():
    pair = create_blob_pair(0)
    pairs = [replace(pair, subject=f"s{index % 10}") for index in range(25)]
    training, validation = ({p.subject for p in subset} for subset in split_by_subject(pairs, 0.2))
    assert (len(training), len(validation), len(training | validation)) == (8, 2, 10)


def test_find_pairs_selects_resect_sweeps_before_resection(tmp_path):
    for name in ("MRI/Case7-T1", "MRI/Case7-FLAIR", "US/Case7-US-before", "US/Case7-US-after"):
        (path := tmp_path / "NIFTI/Case7" / f"{name}.nii.gz").parent.mkdir(
            exist_ok=True, parents=True
        )
        path.touch()
    actual = {(p.subject, p.ultrasound.name, p.contrast) for p in find_training_pairs(tmp_path)}
    assert actual == {("Case7", "Case7-US-before.nii.gz", c) for c in ("t1", "flair")}


def test_find_pairs_matches_remind_sweeps_to_mri_by_study(tmp_path):
    for study, modality, name in (
        ("Preop", "MR", "3D_AX_T2_SPACE"),
        ("Preop", "MR", "2D_AX_T2_FLAIR"),
        ("Intraop", "MR", "2D_AX_T2_BLADE"),
        ("Intraop", "US", "US_pre_dura"),
        ("Intraop", "US", "US_pre_imri"),
    ):
        header = Dataset()
        header.update({"PatientID": "ReMIND-001", "Modality": modality})
        header.update({"StudyDescription": study, "SeriesDescription": name})
        header.update({"SOPClassUID": MRImageStorage, "SOPInstanceUID": generate_uid()})
        header.ensure_file_meta()
        header.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        (tmp_path / study / name).mkdir(parents=True)
        header.save_as(tmp_path / study / name / "1.dcm", enforce_file_format=True)
    assert {(p.ultrasound.name, p.mri.name, p.contrast) for p in find_training_pairs(tmp_path)} == {
        ("US_pre_dura", "3D_AX_T2_SPACE", "t2"),
        ("US_pre_dura", "2D_AX_T2_FLAIR", "flair"),
        ("US_pre_imri", "2D_AX_T2_BLADE", "t2"),
    }


@pytest.mark.parametrize(
    ("row", "cause"),
    [("a,a.nii,a.nii,pd", "'pd'"), ("a,a.nii,z.nii,t1", "z.nii"), ("a,a.nii,,t1", "has no mri")],
)
def test_find_pairs_rejects_invalid_table(table, row, cause):
    table.write_text(f"subject,ultrasound,mri,contrast\n{row}")
    with pytest.raises(InputError, match=f"pairs.csv.*{cause}"):
        find_training_pairs(table)


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        (None, "can't be read"),
        ({}, "bregma train"),
        ({"format": "bregma-weights", "format_version": "2"}, "newer version"),
    ],
)
def test_read_weights_rejects_other_files(tmp_path, metadata, cause):
    (path := tmp_path / "w.safetensors").write_bytes(b"not weights")
    if metadata is not None:
        save_file({"a": np.zeros(1)}, path, metadata)
    with pytest.raises(InputError, match=f"w.safetensors.*{cause}"):
        read_weights(path)


@pytest.mark.parametrize("preset", ["resvit-2.5d", "resvit-3d"])
def test_train_fine_tunes_published_checkpoint(table, tmp_path, monkeypatch, preset):
    pair = create_blob_pair(0)
    pair = replace(pair, targets={"t2": pair.targets["t1"]})
    monkeypatch.setattr(command, "_register_pair", lambda *_: pair)
    config, training_config = PRESETS[preset]
    monkeypatch.setitem(PRESETS, preset, (replace(config, patch=32), training_config))
    state = build_network(replace(config, width=2)).state_dict()
    torch.save({"G": state}, start := tmp_path / "p2_best.pth")
    train(
        [table], tmp_path / "w.safetensors", TrainingOptions(preset, steps=1, batch=1), start=start
    )
    weights = read_weights(tmp_path / "w.safetensors")
    changes = [np.abs(weights.tensors[name] - state[name].numpy()).max() for name in state]
    assert 0 < max(changes) < 1e-3
    assert UNRECORDED_SCANS in weights.scan_hashes


def test_train_fine_tunes_resvit_of_first_release(table, tmp_path):
    config = ModelConfig("resvit", width=2, patch=32, resized=True, contrasts=("t1",))
    write_weights(
        Weights(config, export_tensors(build_network(config))), tmp_path / "old.safetensors"
    )
    training_options, start = replace(OPTIONS, steps=1), tmp_path / "old.safetensors"
    assert (
        train([table], tmp_path / "w.safetensors", training_options, start=start).config == config
    )
