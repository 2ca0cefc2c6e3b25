import json
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial

import nibabel
import numpy as np
import pytest
import torch

import bregma.workflows.generator as generator
import bregma.workflows.synthesis as workflow
from bregma import InputError, read_image, resample, resample_labels, write_image
from bregma.commands.intraop import run_intraop
from bregma.commands.train import TrainingOptions, train
from bregma.execution.synthesis_stage import SynthesisOptions
from bregma.geometry import IDENTITY
from bregma.geometry.morphology import dilate_mask, erode_mask
from bregma.io.files import compute_sha256
from bregma.measure.agreement import compute_dice
from bregma.simulation.head import simulate_head
from bregma.simulation.sweep import Surgery, simulate_sweep
from bregma.synthesis.adaptation import select_contrasts
from bregma.synthesis.levels import measure_levels
from bregma.synthesis.network_factory import build_network
from bregma.synthesis.prepared_pairs import read_pair
from bregma.synthesis.presets import VIRTUAL_IMRI
from bregma.synthesis.weights import read_bundled_weights, write_weights

pytestmark = pytest.mark.memoise(
    "bregma.commands.intraop.correct_brain_shift",
    "bregma.synthesis.registered_pair.RegisteredPair.from_registration",
)

NAMES = ("simri", "updated", "change", "confidence", "deviation", "input_quality", "overlay")


@pytest.fixture(scope="module")
def head():
    return simulate_head(3, spacing=1.5, tumour=True)


@pytest.fixture(scope="module")
def case(head, tmp_path_factory):
    """A T2, and a sweep after a resection that left a rim of tumour and some blood."""
    directory, mri = tmp_path_factory.mktemp("case"), head.simulate_mri("t2")
    surgery = Surgery(4, resected=True, rim_mm=3, blood=True)
    simulated = simulate_sweep(mri, head.brain, head.tumour, surgery, bright_fluid=True)
    write_image(mri, directory / "mri.nii")
    write_image(simulated.ultrasound, directory / "us.nii")
    return directory / "mri.nii", directory / "us.nii", simulated


def read_verified_summary(output_directory):
    """Read the summary, and assert that it lists exactly the files in `output_directory`."""
    summary = json.loads((output_directory / "summary.json").read_text())
    files = (
        path
        for path in output_directory.rglob("*")
        if path.is_file() and "/." not in path.as_posix()
    )
    actual = {path.relative_to(output_directory).as_posix(): compute_sha256(path) for path in files}
    assert actual.pop("summary.json") and actual == summary["files"]
    return summary


@pytest.fixture(scope="module")
def result(case, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("result")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workflow, "synthesise_mri", partial(workflow.synthesise_mri, steps=8))
        patch.setattr(generator, "predict_mri", partial(generator.predict_mri, pass_count=2))
        run_intraop(*case[:2], output_directory, generator=SynthesisOptions(adapt=True))
    return output_directory, read_verified_summary(output_directory)


def test_intraop_fills_cavity_with_csf_and_keeps_other_voxels(case, result):
    simulated, (output_directory, summary) = case[2], result
    mri, simri, updated, change = (
        read_image(output_directory / f"navigation/{name}.nii.gz") for name in ("mri", *NAMES[:3])
    )
    cavity, rim = (
        resample_labels(mask, onto=mri.grid).data for mask in (simulated.cavity, simulated.tumour)
    )
    changed = change.data > 0
    assert compute_dice(changed, cavity) > 0.8 and changed[rim].mean() < 0.05
    assert summary["measures"]["synthesis"]["change_ml"] == pytest.approx(
        changed.sum() * mri.grid.voxel_volume / 1000, rel=0.1
    )
    for image in (simri, updated):
        assert np.median(image.data[cavity]) == pytest.approx(2.3 * 400, rel=0.15)
    assert np.median(simri.data[rim]) < 2.0 * 400
    assert np.array_equal(updated.data[~changed], mri.data[~changed])
    swept = resample_labels(simulated.ultrasound.as_mask(), onto=mri.grid)
    synthetic = simri.data != mri.data
    assert synthetic[swept.data].mean() > 0.9 and not synthetic[~dilate_mask(swept, 4.0).data].any()


def test_intraop_labels_synthetic_files_and_report(result):
    output_directory, summary = result
    for space in ("navigation", "preop"):
        images = {name: nibabel.load(output_directory / space / f"{name}.nii.gz") for name in NAMES}
        assert {image.shape for image in images.values()} == {images["simri"].shape}
        assert all(b"SYNTHETIC" in images[name].header["descrip"].item() for name in NAMES[:4])
        colours, confidence = (
            np.asarray(images["overlay"].dataobj),
            images["confidence"].get_fdata(),
        )
        red = colours["R"].astype(int) - colours["G"]
        assert (
            red[(confidence > 0.02) & (confidence < 0.2)].mean() > 20 + red[confidence > 0.8].mean()
        )
    assert "SYNTHETIC throughout the sweep" in (output_directory / "report.html").read_text()
    measures = summary["measures"]["synthesis"]
    assert measures["contrast"] == "t2" and measures["fitted_to_patient"]
    assert measures["held_out"]["gain_db"] > 0
    assert measures["training_overlap"] == "none" and measures["not_held_out"] is None
    assert not any("hasn't finished" in note for note in summary["notes"])


def test_ultrasound_insert_matches_true_anatomy_in_preop_space(case, result):
    simulated, insert = case[2], read_image(result[0] / "preop/us_insert.nii.gz")
    to_ultrasound = simulated.truth.inverse()
    core = erode_mask(simulated.ultrasound.as_mask(), 5.0)
    mask = resample_labels(core, to_ultrasound, onto=insert.grid).data
    expected, as_tracked = (
        resample(simulated.ultrasound, transform, onto=insert.grid).data[mask]
        for transform in (to_ultrasound, IDENTITY)
    )
    tracked_ncc = np.corrcoef(as_tracked, expected)[0, 1]
    assert np.corrcoef(insert.data[mask], expected)[0, 1] > 0.85 > tracked_ncc


def test_intraop_keeps_registration_when_synthesis_crashes(case, result, tmp_path, monkeypatch):
    output_directory, summaries = shutil.copytree(result[0], tmp_path / "out"), []

    def raise_memory_error(*_, **__):
        summaries.append(read_verified_summary(output_directory))
        raise MemoryError

    monkeypatch.setattr(workflow, "synthesise_mri", raise_memory_error)
    with pytest.raises(MemoryError):
        run_intraop(*case[:2], output_directory, report=False)
    assert summaries == [read_verified_summary(output_directory)]
    assert "navigation/mri.nii.gz" in summaries[0]["files"] and not list(
        output_directory.rglob("simri*")
    )
    assert summaries[0]["verdict"] == result[1]["measures"]["registration_verdict"]


def test_intraop_reviews_zero_weights_and_anchoring(case, tmp_path, monkeypatch):
    weights = read_bundled_weights()
    zero_weights = replace(
        weights, tensors={name: 0 * tensor for name, tensor in weights.tensors.items()}
    )
    write_weights(zero_weights, tmp_path / "w.safetensors")
    monkeypatch.setattr(generator, "predict_mri", partial(generator.predict_mri, pass_count=1))
    options = SynthesisOptions(tmp_path / "w.safetensors", anchor=True)
    summary = run_intraop(*case[:2], tmp_path / "out", generator=options, report=False)
    assert summary["verdict"] == "review" and "A pass needs" in " ".join(summary["reasons"])
    assert not summary["measures"]["synthesis"]["fitted_to_patient"]
    assert "Anchoring" in " ".join(read_verified_summary(tmp_path / "out")["reasons"])


def test_intraop_runs_virtual_imri_checkpoint(case, tmp_path):
    network = build_network(replace(VIRTUAL_IMRI, width=2)).requires_grad_(False)
    for parameter in network.parameters():
        parameter.zero_()
    network.g2.head.bias[0] = -20  # It rewrites nothing, so it returns the registered MRI.
    torch.save({"g1": network.g1.state_dict(), "g2": network.g2.state_dict()}, tmp_path / "v.pth")
    options = SynthesisOptions(tmp_path / "v.pth")
    summary = run_intraop(*case[:2], tmp_path / "out", generator=options, report=False)
    mri, simri = (
        read_image(tmp_path / f"out/navigation/{name}.nii.gz") for name in ("mri", "simri")
    )
    tissue = resample_labels(erode_mask(case[2].tissue, 3.0), onto=mri.grid).data
    assert np.corrcoef(simri.data[tissue], mri.data[tissue])[0, 1] > 0.9
    assert np.median(simri.data[tissue] / mri.data[tissue]) == pytest.approx(1, abs=0.02)
    measures = summary["measures"]["synthesis"]
    assert measures["held_out"] is None and measures["not_held_out"] is None
    assert summary["verdict"] == "review"


def test_intraop_rejects_weights_of_another_contrast(case, tmp_path):
    t1 = select_contrasts(read_bundled_weights(), "t1")
    write_weights(t1, path := tmp_path / "w.safetensors")
    with pytest.raises(InputError, match=r"w\.safetensors: expected weights for t2"):
        run_intraop(*case[:2], tmp_path / "out", generator=SynthesisOptions(path, contrast="t2"))
    assert not (tmp_path / "out").exists()
    run_intraop(*case[:2], tmp_path / "out", generator=SynthesisOptions(path), report=False)
    summary = read_verified_summary(tmp_path / "out")
    assert summary["verdict"] == "review" and "fluid is bright" in " ".join(summary["reasons"])


def test_train_registers_pair_and_excludes_cavity(case, tmp_path):
    mri, ultrasound, simulated = case
    (table := tmp_path / "t.csv").write_text(
        f"subject,ultrasound,mri,contrast\na,{ultrasound},{mri},t2"
    )
    train([table], tmp_path / "w.safetensors", TrainingOptions(steps=1, width=2))
    target = read_pair(next(tmp_path.glob("w.pairs/*")), "a", simulated=False).targets["t2"]
    cavity, tissue = (
        resample_labels(mask, onto=target.grid).data
        for mask in (simulated.cavity, simulated.tissue)
    )
    assert np.isnan(target.data[cavity]).mean() > 0.98
    assert np.isfinite(target.data[tissue]).mean() > 0.7


@pytest.mark.parametrize(("contrast", "fluid"), [("t1", 0.18), ("t2", 2.3), ("flair", 0.12)])
def test_measure_levels_finds_csf_in_each_contrast(head, contrast, fluid):
    levels = measure_levels(head.simulate_mri(contrast), np.array([-50, 20, 55]), np.zeros(3))
    assert levels.compute_csf_fraction(np.array(400 * fluid)) == pytest.approx(1, abs=0.15)


def test_registration_commands_do_not_import_torch(case, tmp_path):
    script = (
        "import sys; from pathlib import Path\n"
        "from bregma.commands.intraop import run_intraop as intraop\n"
        "from bregma.commands.register import run_register as register\n"
        "mri, ultrasound, output_directory = map(Path, sys.argv[1:])\n"
        "intraop(mri, ultrasound, output_directory / 'intraop')\n"
        "register(mri, mri, output_directory / 'register')\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, *case[:2], tmp_path]).returncode == 0
    assert (tmp_path / "intraop" / "navigation" / "simri.nii.gz").exists()
    assert (tmp_path / "register" / "transform.mat").exists()
