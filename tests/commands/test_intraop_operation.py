"""The default synthesis, and the options that relate a sweep to other scans of its operation."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage

from bregma import (
    Affine,
    InputError,
    read_image,
    read_transform,
    resample,
    resample_labels,
    write_image,
)
from bregma.commands.intraop import run_intraop
from bregma.execution.previous_result import read_previous_result
from bregma.geometry.morphology import dilate_mask
from bregma.measure.agreement import compute_dice
from bregma.registration.pyramid import sample_mask_points
from bregma.simulation.head import simulate_head
from bregma.simulation.sweep import Surgery, simulate_sweep


@pytest.fixture(scope="module")
def operation(tmp_path_factory):
    """Run a sweep before resection, and then one after it that leaves 3 mm of tumour."""
    directory, head = (
        tmp_path_factory.mktemp("operation"),
        simulate_head(3, spacing=1.5, tumour=True),
    )
    mri, tracking = head.simulate_mri("t2"), Affine.rigid(shift=(2, -1, 1))
    before, after = (
        simulate_sweep(mri, head.brain, head.tumour, surgery, bright_fluid=True, seed=seed)
        for seed, surgery in enumerate([Surgery(2), Surgery(5, tracking, resected=True, rim_mm=3)])
    )
    reference = resample(mri, after.truth, onto=mri.grid)
    cavity = resample_labels(after.cavity, onto=mri.grid).data
    volumes = {
        "mri": mri,
        "before": before.ultrasound,
        "after": after.ultrasound,
        "tumour": head.tumour,
        # Another gain than the MRI's, with CSF in the cavity.
        "reference": reference.with_data(3 * np.where(cavity, 2.3 * 400, reference.data)),
    }
    paths = {name: directory / f"{name}.nii" for name in volumes}
    for name, volume in volumes.items():
        write_image(volume, paths[name])
    first, second = directory / "first", directory / "second"
    run_intraop(paths["mri"], paths["before"], first, synthesis=False, report=False)
    options = {name: paths[name] for name in ("tumour", "reference")}
    summary = run_intraop(
        paths["mri"], paths["after"], second, previous=first, report=False, **options
    )
    return SimpleNamespace(paths=paths, first=first, second=second, summary=summary, after=after)


def read_outputs(operation, *names):
    return [read_image(operation.second / f"navigation/{name}.nii.gz") for name in names]


def test_intraop_default_copies_mri_outside_cavity(operation):
    mri, simri, updated, change = read_outputs(operation, "mri", "simri", "updated", "change")
    cavity = resample_labels(operation.after.cavity, onto=mri.grid)
    is_changed, is_distant = change.data > 0, ~dilate_mask(cavity, 4.0).data
    assert compute_dice(is_changed, cavity.data) > 0.85
    assert np.array_equal(simri.data[is_distant], mri.data[is_distant])
    assert np.array_equal(updated.data[~is_changed], mri.data[~is_changed])
    for image in (simri, updated):
        assert np.median(image.data[cavity.data]) == pytest.approx(2.3 * 400, rel=0.15)
    measures = operation.summary["measures"]["synthesis"]
    assert (measures["method"], measures["held_out"]) == ("inpainting", None)


def test_intraop_default_deviation_is_largest_at_edges(operation):
    mri, deviation, confidence = read_outputs(operation, "mri", "deviation", "confidence")
    tissue = ndimage.binary_erosion(resample_labels(operation.after.tissue, onto=mri.grid).data)
    gradient = ndimage.gaussian_gradient_magnitude(mri.data, 0.7)[tissue]
    is_flat, is_edge = (
        gradient < np.percentile(gradient, 20),
        gradient > np.percentile(gradient, 80),
    )
    assert deviation.data[tissue][is_edge].mean() > 1.5 * deviation.data[tissue][is_flat].mean()
    assert confidence.data[tissue][is_edge].mean() < confidence.data[tissue][is_flat].mean()


def test_intraop_tumour_reports_residual_volume(operation):
    volumes = operation.summary["measures"]["tumour"]
    expected_ml = volumes["planned_ml"] - operation.after.cavity.compute_mask_ml()
    assert volumes["residual_ml"] == pytest.approx(expected_ml, rel=0.2)
    assert 0 < volumes["lower_ml"] < expected_ml < volumes["upper_ml"] < volumes["planned_ml"]


def test_intraop_reference_scores_synthesis_above_shifted_mri(operation):
    scores = operation.summary["measures"]["reference"]
    assert scores["simri"]["psnr_db"] > max(scores["shifted_mri"]["psnr_db"] + 1, 18)
    assert scores["confidence"]["spearman"] > 0.2


def test_intraop_previous_composes_transform_to_mri(operation):
    points = sample_mask_points(operation.after.tissue, 1000)
    errors = read_transform(operation.second / "transform.nii.gz")(points) - operation.after.truth(
        points
    )
    assert np.linalg.norm(errors, axis=1).mean() < 1
    assert operation.summary["measures"]["used_previous"]
    # The cavity is enclosed, but the earlier sweep shows that it is no cyst.
    assert operation.summary["verdict"] == "pass"


def test_read_previous_result_keeps_ranks_from_before_resection(operation):
    previous = read_previous_result(operation.second, operation.paths["mri"])
    cavity = resample_labels(operation.after.cavity, onto=previous.peak_ranks.grid).data
    assert np.nanmedian(previous.peak_ranks.data[cavity]) > 0.5


def test_read_previous_result_rejects_other_mri_and_changed_files(operation, tmp_path):
    with pytest.raises(InputError, match="another MRI"):
        read_previous_result(operation.first, operation.paths["reference"])
    with pytest.raises(InputError, match="expected the result directory"):
        read_previous_result(tmp_path, operation.paths["mri"])
    copy = shutil.copytree(operation.first, tmp_path / "copy")
    shutil.copy(copy / "inverse.nii.gz", copy / "transform.nii.gz")
    with pytest.raises(InputError, match=r"transform\.nii\.gz: .* has changed"):
        read_previous_result(copy, operation.paths["mri"])


def test_read_previous_result_ignores_failed_result(operation, tmp_path):
    summary = json.loads((operation.first / "summary.json").read_text())
    (tmp_path / "summary.json").write_text(json.dumps(summary | {"verdict": "fail"}))
    assert read_previous_result(tmp_path, operation.paths["mri"]) is None
