"""Normalisation of the template itself under a known transform, at coarse resolution."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from bids_support import get_validator_errors
from bregma import (
    Affine,
    Grid,
    InputError,
    Volume,
    normalise_scan,
    read_image,
    read_labels,
    read_transform,
    register_scans,
    resample,
    write_image,
)
from bregma.geometry.filters import downsample_volume
from bregma.measure.lesion_volume import measure_lesion_volume
from bregma.preprocessing import template_registration
from bregma.preprocessing.lesion_location import locate_lesion
from bregma.preprocessing.template import load_mni_template
from bregma.registration.demons import register_demons
from support import compute_mean_distance, make_smooth_warp, run_bregma, save_volumes

POSE = Affine.rigid((20, -35, 60), (12, -30, 8)) @ Affine(np.diag([0.9, 0.92, 0.88, 1]))
TRUTH = make_smooth_warp(Grid.from_centre(30, 8), amplitude=9, base=POSE)
GRID = Grid.from_centre(68, np.diag([-3.0, 3, 3]), POSE((0, -18, 8)))
COARSE_LEVELS = ((6.0, 20), (3.0, 20))
LESION_CENTRE = (-32, -15, 30)


def make_ball(centre, radius_mm, grid=GRID):
    return Volume(np.linalg.norm(grid.compute_points() - centre, axis=-1) < radius_mm, grid)


@pytest.fixture(autouse=True)
def use_coarse_levels(monkeypatch):
    monkeypatch.setattr(template_registration, "_LEVELS", COARSE_LEVELS)
    monkeypatch.setattr(template_registration, "_AFFINE_SPACING_MM", 3.0)


@pytest.fixture(scope="module")
def template():
    return downsample_volume(load_mni_template(), 3.0)


@pytest.fixture(scope="module")
def scan(template):
    return resample(template, TRUTH.inverse(), onto=GRID)


@pytest.fixture(scope="module")
def lesion():
    return make_ball(TRUTH(LESION_CENTRE), 19.3)


@pytest.fixture(scope="module")
def lesioned_scan(scan, lesion):
    return scan.with_data(np.where(lesion.data, 0.25, scan.data))


def test_run_normalise_in_bids_gives_valid_derivatives(tmp_path, scan):
    write_image(scan, tmp_path / "raw/sub-01/anat/sub-01_T1w.nii.gz")
    options = ["--workflow", "normalise", "--workers", 1, "--no-report"]
    run_bregma("bids", tmp_path / "raw", tmp_path / "out", "participant", *options)
    prefix = f"{tmp_path}/out/sub-01/anat/sub-01"
    transform = read_transform(f"{prefix}_from-T1w_to-MNI152NLin2009aSym_mode-image_xfm.nii.gz")
    inverse = read_transform(f"{prefix}_from-MNI152NLin2009aSym_to-T1w_mode-image_xfm.nii.gz")
    assert compute_mean_distance(POSE, TRUTH) > 2
    assert compute_mean_distance(transform, TRUTH) < 1
    assert compute_mean_distance(inverse @ transform, Affine.rigid()) < 0.1
    assert transform.grid.matches(load_mni_template().grid)
    sidecar = json.loads(Path(f"{prefix}_space-MNI152NLin2009aSym_T1w.json").read_text())
    assert (sidecar["Verdict"], sidecar["SkullStripped"]) == ("pass", True)
    assert "SpatialReference" not in sidecar
    assert get_validator_errors(tmp_path / "out") == []


def test_run_normalise_with_lesion_and_shifted_template(tmp_path, template, lesioned_scan, lesion):
    shift = Affine.rigid(shift=(40, 0, 0))
    shifted = Volume(template.data, Grid(template.grid.shape, shift.matrix @ template.grid.affine))
    t1_path, template_path, lesion_path = save_volumes(
        tmp_path, t1=lesioned_scan, template=shifted, tumour=lesion
    )
    options = ["--template", template_path, "--exclude", lesion_path, "--also", lesion_path]
    _, summary = run_bregma("normalise", t1_path, *options, "--no-report", "-o", tmp_path / "out")
    measures = summary["measures"]
    assert (summary["verdict"], measures["space"]) == ("pass", "custom")
    expected = measure_lesion_volume(lesion, TRUTH).registered_volume_ml
    assert measures["lesion"]["registered_volume_ml"] == pytest.approx(expected, rel=0.15)
    assert measures["lesion_location"]["centroid_mm"] == pytest.approx(LESION_CENTRE, abs=2)
    for name in ("lesion.nii.gz", "also/tumour.nii.gz"):
        mask = read_labels(tmp_path / "out" / name)
        centroid = mask.grid.to_world(np.argwhere(mask.data)).mean(axis=0)
        assert centroid == pytest.approx(shift(LESION_CENTRE), abs=2)
    assert read_image(tmp_path / "out/registered.nii.gz").grid.matches(shifted.grid)


def test_normalise_scan_flags_unexcluded_lesion(template, lesioned_scan):
    verdict = normalise_scan(lesioned_scan, template=template).verdict
    assert verdict.status == "review"
    assert any("much darker" in reason for reason in verdict.reasons)


def test_normalise_scan_fails_inverted_contrast(template, scan):
    t2 = scan.with_data((1.1 - scan.data) * (scan.data > 0.1))
    assert normalise_scan(t2, template=template, model="affine").verdict.status == "fail"


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (make_ball((900, 0, 0), 1), "is empty"),
        (make_ball((900, 0, 0), 9, Grid.from_centre(8, 3, (900, 0, 0))), "lies within its scan"),
        (make_ball(GRID.corners[0], 12), "covers 0%"),
        (make_ball(GRID.centre, 200), "covers 100%"),
    ],
)
def test_normalise_scan_refuses_implausible_lesion(scan, mask, message):
    with pytest.raises(InputError, match=message):
        normalise_scan(scan, exclude=mask)


def test_run_register_reports_excluded_lesion(
    tmp_path, monkeypatch, template, lesioned_scan, lesion
):
    coarse_demons = partial(register_demons, levels=COARSE_LEVELS)
    monkeypatch.setattr("bregma.registration.deformable.register_demons", coarse_demons)
    *scans, mask = save_volumes(tmp_path, fixed=template, moving=lesioned_scan, tumour=lesion)
    options = ["--model", "deformable", "--metric", "lncc", "--exclude", mask, "--no-report"]
    _, summary = run_bregma("register", *scans, *options, "-o", tmp_path / "out")
    expected = measure_lesion_volume(lesion, TRUTH).registered_volume_ml
    actual = summary["measures"]["lesion"]["registered_volume_ml"]
    assert actual == pytest.approx(expected, rel=0.1)
    assert "lesion.nii.gz" in summary["files"]


def test_register_scans_refuses_lesion_of_fixed_scan(template, scan, lesion):
    with pytest.raises(InputError, match="fixed scan's grid"):
        register_scans(scan, template, exclude=lesion)


def test_measure_lesion_volume_separates_affine_scaling(lesion):
    actual = measure_lesion_volume(lesion, POSE)
    assert actual.registered_volume_ml == pytest.approx(30.1 / (0.9 * 0.92 * 0.88), rel=0.02)
    assert actual.local_change_percent == pytest.approx(0, abs=0.1)


@pytest.mark.parametrize(
    ("centre", "expected"),
    [((-28, -60, -40), ("left", "cerebellum")), ((12, -18, 7), ("right", "deep nuclei"))],
)
def test_locate_lesion_names_side_and_region(centre, expected):
    location = locate_lesion(make_ball(POSE(centre), 6), POSE)
    assert location.centroid_mm == pytest.approx(centre, abs=1)
    assert (location.regions[0].side, location.regions[0].region) == expected
    assert sum(region.lesion_percent for region in location.regions) == pytest.approx(100)


def test_register_scans_large_grid_gets_coarser_field(monkeypatch, template, scan):
    coarse_demons = partial(register_demons, levels=COARSE_LEVELS)
    monkeypatch.setattr("bregma.registration.deformable.register_demons", coarse_demons)
    monkeypatch.setattr("bregma.registration.deformable._MAX_DENSE_VOXEL_COUNT", 150_000)
    result = register_scans(template, scan, model="deformable", metric="lncc")
    assert result.transform.grid.size == pytest.approx(150_000, rel=0.05)
    assert result.registered.grid.matches(template.grid)
    assert compute_mean_distance(result.transform, TRUTH) < 1
