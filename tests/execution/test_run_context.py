import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from bregma import InputError, Verdict, read_image, write_image
from bregma.execution.run_context import open_run
from bregma.progress import track_stage
from support import make_oblique_grid, make_texture

SCAN = make_texture(make_oblique_grid((6, 7, 8)))


@pytest.fixture
def scan(tmp_path):
    data = SCAN.data.copy()
    data[0, 0, :2] = np.nan
    write_image(SCAN.with_data(data), tmp_path / "scan.nii")
    return tmp_path / "scan.nii"


def execute_run(scan, out, *names, value=1, report=None, error=None):
    with open_run("test", out, inputs={"t1": scan, "mask": None}, settings={"n": value}) as run:
        (volume,) = run.read_images("t1")
        assert run.read_mask("mask") is None
        with track_stage("Working"):
            for name in names:
                run.save(name, volume.with_data(SCAN.data * value))
        if error:
            raise error
        measures = {"mean": np.float32(0.5), "list": np.array([1, np.nan]), "ok": np.True_}
        return run.commit(Verdict.from_reason("review", "Unchecked."), measures, report)


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def test_commit_writes_summary(scan, tmp_path):
    out = tmp_path / "a" / "b"
    returned = execute_run(scan, out, "sub/a.nii.gz", report=lambda summary: summary["verdict"])
    files = read_files(out)
    summary = json.loads(files.pop("summary.json"), parse_constant=pytest.fail)
    assert summary == returned
    assert (summary["verdict"], summary["reasons"]) == ("review", ["Unchecked."])
    assert summary["measures"] == {"mean": 0.5, "list": [1, None], "ok": True}
    digest = hashlib.sha256(scan.read_bytes()).hexdigest()
    affine = summary["inputs"]["t1"].pop("affine")
    np.testing.assert_allclose(affine, SCAN.grid.affine, atol=1e-5)
    assert summary["inputs"] == {"t1": {"path": str(scan), "sha256": digest, "shape": [6, 7, 8]}}
    assert summary["notes"][0].startswith("t1: 2 voxels")
    assert {"Reading", "Working", "total"} <= set(summary["timings"])
    assert summary["versions"]["numpy"] == np.__version__
    assert summary["files"] == {n: hashlib.sha256(b).hexdigest() for n, b in files.items()}
    assert files["report.html"] == b"review"


def test_commit_replaces_only_listed_files(scan, tmp_path):
    out = tmp_path / "out"
    execute_run(scan, out, "a.nii", "old/b.nii", "shared/c.nii", report=str)
    (out / "shared/notes.txt").write_text("mine")
    execute_run(scan, out, "a.nii", value=2)
    assert set(read_files(out)) == {"a.nii", "shared/notes.txt", "summary.json"}
    assert not (out / "old").exists()
    np.testing.assert_array_equal(read_image(out / "a.nii").data, SCAN.data * 2)


@pytest.mark.parametrize("name", ["a.nii", "old.nii", "new.nii", "summary.json", "sub"])
def test_open_run_refuses_unlisted_or_modified_file(scan, tmp_path, name):
    execute_run(scan, tmp_path / "out", "a.nii", "old.nii")
    (tmp_path / "out" / name).write_text("mine")
    before = read_files(tmp_path)
    with pytest.raises(InputError, match=f"{name}: .*Move it away"):
        execute_run(scan, tmp_path / "out", "a.nii", "new.nii", "sub/b.nii", value=2)
    assert read_files(tmp_path) == before


def test_open_run_refuses_input_from_previous_result(scan, tmp_path):
    execute_run(scan, tmp_path, "a.nii")
    before = read_files(tmp_path)
    with pytest.raises(InputError, match=r"a\.nii: this input"):
        execute_run(tmp_path / "a.nii", tmp_path, "b.nii")
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("error", [InputError("no"), KeyboardInterrupt()])
def test_open_run_changes_nothing_without_commit(scan, tmp_path, error):
    execute_run(scan, tmp_path / "old", "a.nii")
    before = read_files(tmp_path)
    for out in ("old", "new/deep"):
        with pytest.raises(type(error)):
            execute_run(scan, tmp_path / out, "a.nii", value=2, error=error)
    assert read_files(tmp_path) == before
    assert not (tmp_path / "new").exists()


def test_commit_recovers_from_interruption(scan, tmp_path, monkeypatch):
    out, replace = tmp_path / "out", Path.replace
    execute_run(scan, out, "a.nii", "b.nii")

    def replace_or_fail(path, target):
        if target == out / "b.nii":
            raise OSError("the disk went away")
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_or_fail)
        with pytest.raises(OSError, match="went away"):
            execute_run(scan, out, "a.nii", "b.nii", value=2)
    assert [path.name for path in out.glob("[!.]*")] == ["a.nii"]
    execute_run(scan, out, "c.nii")
    assert set(read_files(out)) == {"c.nii", "summary.json"}


def test_open_run_refuses_damaged_summary(scan, tmp_path):
    summary = execute_run(scan, tmp_path / "out", "a.nii")
    (tmp_path / "out/summary.json").write_text(json.dumps(summary | {"files": 3}))
    with pytest.raises(InputError, match=r"summary\.json: it is damaged"):
        execute_run(scan, tmp_path / "out", "a.nii")


def test_commit_deletes_nothing_outside_output_directory(scan, tmp_path):
    summary = execute_run(scan, tmp_path / "out", "a.nii")
    summary["files"]["../scan.nii"] = summary["inputs"]["t1"]["sha256"]
    (tmp_path / "out/summary.json").write_text(json.dumps(summary))
    write_image(SCAN, tmp_path / "other.nii")
    execute_run(tmp_path / "other.nii", tmp_path / "out", "a.nii")
    assert scan.exists()
