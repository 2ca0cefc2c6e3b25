import os
import subprocess
import sys

import nibabel
import numpy as np
import pytest

from bregma import (
    read_image,
    read_labels,
    read_transform,
    resample_labels,
    write_image,
    write_transform,
)
from bregma.execution.additional_images import name_additional_inputs
from bregma.execution.registration_outputs import approximate_inverse
from bregma.geometry import Affine, Grid
from bregma.measure.jacobian import compute_jacobian_determinants
from bregma.simulation.noise import sample_random_warp
from support import (
    BRAIN_POINTS,
    FLAIR_POSE,
    compute_mean_distance,
    mirror_volume,
    resample_with_sitk,
    run_bregma,
    save_volumes,
    transform_header,
)


@pytest.fixture(scope="module")
def scan_paths(tmp_path_factory, head, t1, flair):
    labels = head.brain.with_data(head.brain.data * np.int16(3) + head.tumour.data * np.int16(200))
    return save_volumes(tmp_path_factory.mktemp("scans"), flair=flair, t1=t1, labels=labels)


def test_register_matches_simpleitk_and_resamples_labels(scan_paths, tmp_path):
    result, summary = run_bregma(
        "register", *scan_paths[:2], "--also", scan_paths[2], "-o", tmp_path
    )
    assert (result.exit_code, summary["verdict"]) == (0, "pass")
    assert compute_mean_distance(read_transform(tmp_path / "transform.mat"), FLAIR_POSE) < 0.25
    expected = resample_with_sitk(scan_paths[1], scan_paths[0], tmp_path / "transform.mat")
    assert (
        np.percentile(np.abs(read_image(tmp_path / "registered.nii.gz").data - expected), 99.99)
        < 0.1
    )
    resampled_labels = read_labels(tmp_path / "also/labels.nii.gz")
    truth = resample_labels(read_labels(scan_paths[2]), FLAIR_POSE, onto=resampled_labels.grid)
    assert set(np.unique(resampled_labels.data)) == {0, 3, 203}
    assert (resampled_labels.data != truth.data).mean() < 0.002


@pytest.mark.parametrize("is_moving_synthetic", [False, True])
def test_register_propagates_synthetic_mark(scan_paths, t1, tmp_path, is_moving_synthetic):
    """The moving scan's mark reaches every output, and an additional image's only its own."""
    synthetic_path = tmp_path / "synthetic.nii"
    write_image(t1, synthetic_path, description="SYNTHETIC in the whole sweep")
    moving_path = synthetic_path if is_moving_synthetic else scan_paths[1]
    options = ["--also", synthetic_path, "--also", scan_paths[2], "--no-report"]
    run_bregma("register", scan_paths[0], moving_path, *options, "-o", tmp_path / "out")
    names = ("also/synthetic", "registered", "also/labels")
    headers = [nibabel.load(tmp_path / f"out/{name}.nii.gz").header for name in names]
    is_marked = [header["descrip"].item() == b"SYNTHETIC" for header in headers]
    assert is_marked == [True, is_moving_synthetic, is_moving_synthetic]


def test_register_is_independent_of_thread_count(scan_paths, tmp_path):
    for threads in "123":
        command = [sys.executable, "-m", "bregma", "register", *scan_paths[:2], "--no-report"]
        environment = os.environ | {"NUMBA_NUM_THREADS": threads}
        subprocess.run([*command, "-o", tmp_path / threads], env=environment, check=True)
    assert len({path.read_bytes() for path in tmp_path.glob("*/transform.mat")}) == 1


@pytest.mark.parametrize(
    ("contrast", "metric"), [("t1", "lncc"), ("t2", "mind"), ("flair", "mind")]
)
def test_register_recovers_known_deformation(head, scan_paths, tmp_path, contrast, metric):
    grid = head.brain.grid.with_spacing(2.0)
    truth = Affine.rigid((5, 0, -4), (2, 3, 0)) @ sample_random_warp(
        grid, 18.0, 2.5, np.random.default_rng(3)
    )
    (fixed,) = save_volumes(tmp_path, fixed=head.simulate_mri(contrast, grid, truth, seed=2))
    output_directory = tmp_path / "out"
    _, summary = run_bregma(
        "register",
        fixed,
        scan_paths[1],
        "--model",
        "deformable",
        "--no-report",
        "-o",
        output_directory,
    )
    assert summary["measures"]["metric"] == metric
    # The T2's peak deviation is 2.0-2.5 mm depending on rounding, and 2.3 mm gets `review`.
    if contrast == "t2" and summary["verdict"] == "review":
        assert len(summary["reasons"]) == 1
        assert 2.3 < summary["measures"]["evidence"]["regional"]["peak_deviation_mm"] < 3
    else:
        assert summary["verdict"] == "pass"
    forward, backward = (
        read_transform(output_directory / f"{name}.nii.gz") for name in ("transform", "inverse")
    )
    best_affine = Affine.from_point_pairs(BRAIN_POINTS, truth(BRAIN_POINTS))
    assert compute_mean_distance(forward, truth) < 0.3 * compute_mean_distance(best_affine, truth)
    assert np.abs(backward(forward(BRAIN_POINTS)) - BRAIN_POINTS).max() < 0.1
    assert compute_jacobian_determinants(forward).min() > 0
    expected = resample_with_sitk(scan_paths[1], fixed, output_directory / "transform.nii.gz")
    assert (
        np.percentile(
            np.abs(read_image(output_directory / "registered.nii.gz").data - expected), 99.9
        )
        < 1
    )


@pytest.mark.parametrize("amplitude_mm", [1.0, 3.0])
def test_approximate_inverse_is_accurate_on_fine_grid(amplitude_mm):
    warp = sample_random_warp(
        Grid.from_centre(40, 2.0), 12.0, amplitude_mm, np.random.default_rng(0)
    )
    forward, fine = Affine.rigid((9, 4, -7), (2, 3, 0)) @ warp, Grid.from_centre(90, 0.4)
    inverse, points = approximate_inverse(forward, fine), fine.compute_points()[2:-2, 2:-2, 2:-2]
    assert np.linalg.norm(forward(inverse(points)) - points, axis=-1).max() < 0.1


def test_register_exits_3_on_fail(scan_paths, t1, tmp_path):
    (flipped,) = save_volumes(tmp_path, flipped=mirror_volume(t1))
    result, summary = run_bregma(
        "register", scan_paths[0], flipped, "--no-report", "-o", tmp_path / "out"
    )
    assert (result.exit_code, summary["verdict"]) == (3, "fail")


def test_register_notes_additional_image_outside_grid(scan_paths, head, tmp_path):
    (distant_path,) = save_volumes(
        tmp_path, astray=transform_header(head.tumour, Affine.rigid(shift=(500, 0, 0)))
    )
    options = ("--also", distant_path, "--no-report", "-o", tmp_path / "out")
    assert (
        "also/astray: it lies outside"
        in run_bregma("register", *scan_paths[:2], *options)[0].output
    )


def test_name_additional_inputs_avoids_collisions():
    names = name_additional_inputs(["a/roi.nii", "a/roi_3.nii", "b/roi.nii.gz", "b/ROI.mgz"])
    assert list(names) == ["also/roi", "also/roi_3", "also/roi_3_3", "also/ROI_4"]


def test_register_invalid_option_names_files_and_writes_nothing(scan_paths, tmp_path):
    result, summary = run_bregma(
        "register", *scan_paths[:2], "--metric", "ssd", "-o", tmp_path / "out"
    )
    assert (result.exit_code, summary) == (2, None)
    assert "only the deformable model" in result.output
    assert scan_paths[1].name in result.output


@pytest.mark.parametrize(("shift", "status", "exit_code"), [(0, "pass", 0), (6, "fail", 3)])
def test_check_reads_fsl_transform(scan_paths, t1, flair, tmp_path, shift, status, exit_code):
    transform = Affine.rigid(shift=(0, shift, 0)) @ FLAIR_POSE
    write_transform(
        transform, tmp_path / "flirt.mat", format="fsl", fixed=flair.grid, moving=t1.grid
    )
    result, summary = run_bregma(
        "check", *scan_paths[:2], tmp_path / "flirt.mat", "--from", "fsl", "-o", tmp_path / "out"
    )
    assert (result.exit_code, summary["verdict"]) == (exit_code, status)
