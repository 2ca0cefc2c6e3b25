import json

from bregma import read_labels
from support import run_bregma


def test_demo_recovers_simulated_truth_in_each_workflow(tmp_path, monkeypatch):
    # A second reconstruction refines only the residual maps, which test_fcd.py checks.
    monkeypatch.setattr("bregma.fcd.residuals.remove_thickening", lambda cortex: cortex)
    result, _ = run_bregma("demo", "-o", tmp_path)
    assert result.exit_code == 0
    measures = {}
    for name in ("mask", "intraop", "fcd"):
        measures[name] = json.loads((tmp_path / name / "summary.json").read_text())["measures"]
        assert "this scan is simulated" in (tmp_path / name / "report.html").read_text("utf-8")
    mask = read_labels(tmp_path / "mask/mask.nii.gz")
    assert 1500 < mask.data.sum() * mask.grid.voxel_volume / 1000 < 2300
    landmarks = measures["intraop"]["landmarks"]
    assert landmarks["tre_mm"] < 1 < 3 < landmarks["before_mm"]
    assert float(result.stdout.partition("Dice is ")[2][:4]) > 0.8
    top_cluster = measures["fcd"]["clusters"][0]
    assert (top_cluster["side"], top_cluster["lobe"]) == ("right", "frontal")
    assert "It has rank 1" in result.stdout
