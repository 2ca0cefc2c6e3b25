import pickle
from dataclasses import replace

import nibabel
import numpy as np
import pytest

import bregma
from bregma.geometry.filters import downsample_volume
from bregma.report.layers import Scan
from support import FLAIR_POSE, run_bregma, save_volumes


@pytest.fixture(scope="module")
def files(head, t1, flair, tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    scans = {"t1": downsample_volume(t1, 3), "flair": downsample_volume(flair, 3)}
    volumes = scans | {"brain": head.brain}
    bregma.write_transform(FLAIR_POSE, pose := directory / "pose.mat")
    return dict(zip(volumes, save_volumes(directory, **volumes), strict=True)) | {"pose": pose}


@pytest.fixture(scope="module")
def registration(files):
    return bregma.register_scans(files["flair"], nibabel.load(files["t1"]))


def assert_saves_as_command(result, command, files, directory):
    arguments = [files.get(word, word) for word in command.split()]
    _, expected = run_bregma(*arguments, "--no-report", "-o", directory / "command")
    actual = result.save(directory / "python", report=False)
    for key in expected.keys() - {"timings", "versions"}:
        assert actual[key] == expected[key]


def test_registration_save_matches_command(registration, files, tmp_path):
    assert_saves_as_command(registration, "register flair t1", files, tmp_path)


@pytest.mark.parametrize(
    ("function", "command"),
    [
        ("transfer_mask", "mask t1 flair --t1-mask brain"),
        ("check_transform", "check flair t1 pose"),
    ],
)
def test_save_matches_command_for_same_result(function, command, files, tmp_path, monkeypatch):
    name, *words = command.split()
    result = getattr(bregma, function)(*(files[word] for word in words if word in files))
    monkeypatch.setattr(f"bregma.commands.{name}.{function}", lambda *args, **kwargs: result)
    assert_saves_as_command(result, command, files, tmp_path)


def test_mask_quality_save_matches_command(files, tmp_path):
    result = bregma.inspect_masks(files["t1"], {"brain.nii.gz": files["brain"]})
    assert_saves_as_command(result, "qc t1 brain", files, tmp_path)


def test_save_works_after_pickling_and_without_files(files, tmp_path):
    scan, mask = (bregma.read_image(files[name]) for name in ("t1", "brain"))
    result = bregma.inspect_masks(scan.to_simpleitk(), {"<b>": mask.to_nibabel()})
    summary = pickle.loads(pickle.dumps(result)).save(tmp_path)
    assert list(summary["files"]) == ["report.html"]
    assert summary["inputs"]["image"]["path"] == "<image in memory>"
    assert summary["inputs"]["image"]["sha256"] != summary["inputs"]["mask_1"]["sha256"]


def test_save_keeps_foreign_file(registration, tmp_path):
    (tmp_path / "transform.mat").write_text("mine")
    with pytest.raises(bregma.InputError):
        registration.save(tmp_path)
    assert (tmp_path / "transform.mat").read_text() == "mine"
    with pytest.raises(bregma.InputError, match="no record of its inputs"):
        replace(registration).save(tmp_path)


def test_plot_does_not_depend_on_face(head, t1):
    layer = Scan.of(t1, "T1")
    is_face = ~layer.is_visible(t1.grid.compute_points()) & (t1.data > 0.5 * layer.window[1])
    is_face &= ~bregma.geometry.morphology.dilate_mask(head.brain, 15).data
    assert is_face.sum() > 10_000
    plots = [
        np.asarray(bregma.inspect_masks(scan, {"brain": head.brain}).plot(), float)
        for scan in (t1, t1.with_data(np.where(is_face, 1.5 * t1.data, t1.data)))
    ]
    assert np.mean(np.abs(plots[0] - plots[1]) > 40) < 0.002
    assert np.mean(plots[0].min(axis=2) > 100) > 0.05  # The brain is visible.


def test_repr_html_escapes_reasons(files):
    scan = bregma.read_image(files["t1"])
    html = bregma.inspect_masks(scan, {"<script>": scan.with_data(scan.data * 0)})._repr_html_()
    assert "Verdict: fail" in html and "data:image/jpeg" in html
    assert "&lt;script&gt;" in html and "<script" not in html


def test_transfer_mask_refuses_files_of_two_patients(files, tmp_path):
    volumes = {
        name: bregma.read_image(files[name]).inherit_provenance(
            bregma.Provenance(patient_hashes=frozenset([patient]))
        )
        for name, patient in (("t1", "aaaa"), ("flair", "bbbb"))
    }
    with pytest.raises(bregma.InputError, match="different patient IDs"):
        bregma.transfer_mask(*save_volumes(tmp_path, **volumes))
