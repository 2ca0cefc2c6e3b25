from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
from scipy.ndimage import map_coordinates

import bregma.commands.evaluate_sweeps as command
from bregma.geometry import Affine, Grid, resample
from bregma.io.images import write_image
from bregma.simulation.sweep import Surgery, simulate_sweep
from bregma.verdict import Verdict
from browsing import extract_pictures
from support import run_bregma


def invoke_evaluate(directory, output_directory, *options):
    return run_bregma("evaluate", directory, *options, "-o", output_directory)


def test_evaluate_sweeps_scores_remind2reg_despite_invalid_cases(head, t1, tmp_path):
    surgery = Surgery(sag_mm=3, tracking=Affine.rigid(shift=(4, -3, 2)))
    sweep = simulate_sweep(t1, head.brain, head.tumour, surgery)
    axes = 0.8 * np.array([[0, -1, 0], [0, 0, 1], [-1, 0, 0]])
    grid = Grid.from_centre(128, axes, sweep.ultrasound.grid.centre)
    images, tables = tmp_path / "data/imagesTr", tmp_path / "data/landmarksTr"
    for patient in ("0098", "0099"):
        write_image(
            resample(sweep.ultrasound, onto=grid), images / f"ReMIND2Reg_{patient}_0000.nii"
        )
    cropped = resample(t1, onto=grid)
    write_image(cropped, images / "ReMIND2Reg_0098_0001.nii")
    write_image(cropped.with_data(0 * cropped.data), images / "ReMIND2Reg_0098_0002.nii")
    (images / "ReMIND2Reg_0099_0002.nii").symlink_to("not downloaded")
    points = sweep.tissue.grid.to_world(np.argwhere(sweep.tissue.data)[::20011])
    fixed, moving = grid.to_index(points), grid.to_index(sweep.truth(points))
    tables.mkdir()
    for code, indices in (("0000", fixed), ("0001", moving), ("0002", moving)):
        np.savetxt(tables / f"ReMIND2Reg_0098_{code}.csv", indices, delimiter=",")

    result, summary = invoke_evaluate(tmp_path / "data", tmp_path / "out")
    assert (result.exit_code, summary["verdict"]) == (0, "review")
    blank, missing, valid = summary["measures"]["cases"]
    assert (blank["verdict"], missing["verdict"], valid["case"]) == ("fail", "fail", "0098_0001")
    assert missing["reasons"] == "mri: no such file."
    assert blank["tre_mm"] == pytest.approx(blank["as_tracked_mm"])
    assert valid["tre_mm"] < 2 < 4 < valid["as_tracked_mm"]

    for case in (valid, blank):
        path = tmp_path / f"out/submission/disp_0098_0000_{case['case']}.nii.gz"
        field = nibabel.load(path).get_fdata()
        displacements = np.stack(
            [map_coordinates(field[..., n], fixed.T, order=1) for n in range(3)], 1
        )
        expected_error_mm = 0.8 * np.linalg.norm(fixed + displacements - moving, axis=1).mean()
        assert expected_error_mm == pytest.approx(case["tre_mm"], abs=0.02)
    assert len(extract_pictures((tmp_path / "out/report.html").read_text("utf-8"))) == 3

    result, _ = invoke_evaluate(tmp_path / "data", tmp_path / "other", "--patient", "98")
    assert result.exit_code == 2
    assert "named like 0098" in result.output


def test_evaluate_sweeps_real_resect_case(real_data, tmp_path):
    _, summary = invoke_evaluate(
        real_data / "ultrasound", tmp_path, "--patient", "Case24", "--no-report"
    )
    (case,) = summary["measures"]["cases"]
    assert case["mri"] == "Case24-FLAIR.nii.gz"
    assert case["as_tracked_mm"] == pytest.approx(1.10, abs=0.01)
    (test,) = summary["measures"]["paired_tests"]
    assert test["median_difference"] == pytest.approx(case["tre_mm"] - case["as_tracked_mm"])


def test_evaluate_sweeps_builds_on_latest_passed_sweep_of_patient(tmp_path, monkeypatch):
    stages = {"Case1-before": "pass", "Case1-during": "fail", "Case1-after": "pass"}
    statuses, previous_names = stages | {"Case2-after": "pass"}, {}
    for name in statuses:
        patient = name.split("-")[0]
        for file_name in (f"{name.replace('-', '-US-')}.nii", f"{patient}-T1.nii"):
            (tmp_path / file_name).touch()

    def run_case(workspace, report, case, previous):
        previous_names[case.name], verdict = previous, Verdict(statuses[case.name], ())
        shift = SimpleNamespace(verdict=verdict, registered_sweep=case.name)
        return command._CaseResult(case, verdict, {}), shift

    monkeypatch.setattr(command, "_run_case", run_case)
    command.evaluate_sweeps(tmp_path, tmp_path / "out", report=False)
    assert list(previous_names) == list(statuses)
    assert list(previous_names.values()) == [None, "Case1-before", "Case1-before", None]
