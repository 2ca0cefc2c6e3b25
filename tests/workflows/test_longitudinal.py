import csv
import json
from dataclasses import replace

import numpy as np
import pytest

import bregma
from bids_support import get_validator_errors
from bregma import Affine, Grid, InputError, Provenance
from bregma.datasets.bids import BidsScan
from bregma.datasets.bids_sessions import select_session_scans, sort_sessions
from bregma.longitudinal.quality_rules import ComparisonMetrics, assess_comparison
from bregma.longitudinal.template import centre_transforms
from bregma.simulation.atrophy import compute_atrophy_field, scale_atrophy_field
from bregma.simulation.head import simulate_head
from support import (
    BRAIN_POINTS,
    compute_mean_distance,
    mirror_volume,
    resample_with_sitk,
    run_bregma,
    save_volumes,
    transform_header,
)

GRID = Grid.from_centre((92, 114, 96), 2.0, (0, -12, 8))
FLAIR_GRID = Grid.from_centre((70, 84, 50), (2.5, 2.5, 3.5), (0, -12, 10))
POSE = Affine.rigid((4, -2, 3), (2, -3, 2))
POSES = {"ses-2": POSE, "ses-10": POSE.inverse()}
FLAIR_POSE = Affine.rigid((2, 5, -3), (4, 1, -2))
LESION_CENTRE = (26, -20, 28)
RESULT = "out/results/sub-01/sub-01_longitudinal"


@pytest.fixture(scope="module")
def study(head, tmp_path_factory):
    """A BIDS run on two sessions, with 2% atrophy and a new FLAIR lesion, and the true change."""
    root = tmp_path_factory.mktemp("study")
    tissue = head.brain.with_data(sum(head.tissues[name] for name in ("white", "grey", "tumour")))
    field = compute_atrophy_field(tissue.with_data(tissue.data > 0.5), head.brain)
    warp, expected_percent = scale_atrophy_field(field, tissue, 2.0)
    for seed, (session, pose) in enumerate(POSES.items()):
        # The identity warp gives the baseline the follow-up's interpolation.
        change = warp if seed else bregma.Warp(0 * warp.vectors, warp.grid)
        t1 = head.simulate_mri("t1", GRID, change @ pose, seed)
        flair = head.simulate_mri("flair", FLAIR_GRID, change @ FLAIR_POSE @ pose, seed + 5)
        distance = np.linalg.norm(
            (FLAIR_POSE @ pose)(FLAIR_GRID.compute_points()) - LESION_CENTRE, axis=-1
        )
        flair = flair.with_data(flair.data * (1 + seed * (0.5 + 0.75 * (distance < 7))))
        for suffix, scan in (("T1w", t1), ("FLAIR", flair)):
            path = root / f"raw/sub-01/{session}/anat/sub-01_{session}_{suffix}.nii.gz"
            bregma.write_image(scan, path)
    arguments = ["--workflow", "longitudinal", "--workers", "1"]
    with pytest.MonkeyPatch.context() as patch:
        # The network takes most of the time. The mean of POSES is the head's own space.
        patch.setattr("bregma.longitudinal.template.extract_brain", lambda _: head.brain)
        outcome, _ = run_bregma("bids", root / "raw", root / "out", "participant", *arguments)
    assert outcome.exit_code == 0, outcome.output
    return root, expected_percent


@pytest.fixture(scope="module")
def brains(head):
    """Two coarse, stripped rescans, which need no brain extraction."""
    grid = head.brain.grid.with_spacing(3)
    mask = bregma.resample_labels(head.brain, onto=grid)
    return [mask.with_data(head.simulate_mri("t1", grid, seed=n).data * mask.data) for n in (1, 2)]


def test_longitudinal_recovers_planted_atrophy(study):
    root, expected_percent = study
    with (root / RESULT / "volumes.tsv").open() as stream:
        rows = list(csv.DictReader(stream, delimiter="\t"))
    assert [(row["visit"], row["verdict"]) for row in rows] == [(name, "pass") for name in POSES]
    assert float(rows[1]["change_percent"]) == pytest.approx(expected_percent, abs=0.3)
    assert "Brain volume" in (root / RESULT / "report.html").read_text("utf-8")


def test_longitudinal_transforms_lead_from_mean_pose(study):
    result = study[0] / RESULT
    first, second = (bregma.read_transform(result / f"visit_{n}/t1_transform.mat") for n in (1, 2))
    assert compute_mean_distance(POSES["ses-2"] @ first, POSES["ses-10"] @ second) < 0.2
    assert compute_mean_distance(first, POSE.inverse()) < 0.3
    flair = study[0] / "raw/sub-01/ses-10/anat/sub-01_ses-10_FLAIR.nii.gz"
    paths = (flair, result / "template.nii.gz", result / "visit_2/flair_transform.mat")
    brain = bregma.read_image(result / "compared_mask.nii.gz").data > 0
    actual = bregma.read_image(result / "visit_2/flair.nii.gz").data
    assert np.corrcoef(resample_with_sitk(*paths)[brain], actual[brain])[0, 1] > 0.95


def test_longitudinal_flair_difference_shows_only_new_lesion(study):
    result = study[0] / RESULT
    difference = bregma.read_image(result / "visit_2/flair_difference.nii.gz")
    to_head = POSES["ses-2"] @ bregma.read_transform(result / "visit_1/t1_transform.mat")
    distance = np.linalg.norm(to_head(difference.grid.compute_points()) - LESION_CENTRE, axis=-1)
    assert difference.data[distance < 4].mean() > 35
    assert np.median(np.abs(difference.data[(distance > 12) & (difference.data != 0)])) < 4


def test_longitudinal_derivatives_pass_the_validator(study):
    out = study[0] / "out"
    name = "sub-01/ses-10/anat/sub-01_ses-10_space-individual_desc-difference_FLAIR.json"
    reference = json.loads((out / name).read_text())["SpatialReference"]
    assert (out / reference.removeprefix("bids::")).exists()
    assert get_validator_errors(out) == []


def test_compare_visits_ignores_order_and_uncovered_brain(brains, tmp_path):
    cropped = brains[1].crop_to_box(np.s_[:, :, :-20])
    scans = [brains[0], transform_header(cropped, Affine.rigid((20, -10, 5), (9, 4, -30)))]
    assert np.count_nonzero(cropped.data) < 0.97 * np.count_nonzero(brains[0].data)
    forward, backward = bregma.compare_visits(scans), bregma.compare_visits(scans[::-1])
    for first, second in zip(forward.visits, backward.visits[::-1], strict=True):
        assert compute_mean_distance(first.t1.transform, second.t1.transform) < 0.1
    assert abs(forward.visits[1].volume.change_percent) < 0.2
    assert any("covered by every visit" in reason for reason in forward.verdict.reasons)
    assert "visit_2/t1_difference.nii.gz" in forward.save(tmp_path, report=False)["files"]


@pytest.mark.parametrize("fault", ["mirrored", "other subject"])
def test_longitudinal_fails_on_wrong_visit(brains, fault, tmp_path):
    if fault == "mirrored":
        second = mirror_volume(brains[1])
    else:
        other = simulate_head(seed=7, spacing=3)
        second = other.brain.with_data(other.simulate_mri("t1").data * other.brain.data)
    paths = save_volumes(tmp_path, first=brains[0], second=second)
    outcome, summary = run_bregma("longitudinal", *paths, "--no-report", "-o", tmp_path / "out")
    assert (outcome.exit_code, summary["verdict"]) == (3, "fail")
    assert summary["reasons"][0].startswith("Visits 1 and 2: ")


def test_longitudinal_refuses_different_patients(brains, tmp_path):
    first, second = (
        replace(scan, provenance=Provenance(patient_hashes=frozenset([digit * 4])))
        for scan, digit in zip(brains, "12", strict=True)
    )
    with pytest.raises(InputError, match="different patient"):
        bregma.compare_visits([first, second])
    paths = save_volumes(tmp_path, first=first, second=second)
    outcome, _ = run_bregma("longitudinal", *paths, "-o", tmp_path / "out")
    assert outcome.exit_code == 2 and "different patient" in outcome.output


def test_compare_visits_refuses_wrong_counts(brains):
    for arguments in ([brains[:1]], [brains, brains[:1]], [brains[0]], [[brains[0], None]]):
        with pytest.raises(InputError):
            bregma.compare_visits(*arguments)


def test_centre_transforms_ignores_initial_space():
    poses = [Affine.rigid((40, 0, 10), (5, 0, 9)), Affine.rigid((0, -30, 0)), Affine.rigid()]
    heads = [pose(BRAIN_POINTS) for pose in poses]
    shifted = [Affine(pose.matrix @ poses[0].inverse().matrix) for pose in poses]
    for pair in zip(
        centre_transforms(poses, heads), centre_transforms(shifted, heads), strict=True
    ):
        assert compute_mean_distance(*pair) < 1e-3


@pytest.mark.parametrize(
    ("field", "value", "expected"),
    [
        ("white_to_grey_ratio", 0.8, "fail"),
        ("compared_fraction", 0.3, "fail"),
        ("contrast_difference", 0.1, "review"),
        ("enhancing_ml", 2, "review"),
        ("skull_change_percent", 1, "review"),
        ("voxel_side_ratio", 1.5, "review"),
        ("max_voxel_side_mm", 3, "review"),
    ],
)
def test_assess_comparison_flags_each_bias(field, value, expected):
    metrics = replace(ComparisonMetrics(1, 0.01, 0, 0.1, 1, 1, 1.2), **{field: value})
    assert [finding.status for finding in assess_comparison(metrics)] == [expected]


def test_sort_sessions_uses_dates_before_labels(tmp_path):
    (subject := tmp_path / "sub-01").mkdir()
    assert sort_sessions(subject, ["ses-m12", "ses-m6"]) == (["ses-m6", "ses-m12"], True)
    for labels in (
        ["ses-pre", "ses-post"],
        ["ses-6mo", "ses-1yr"],
        ["ses-01022020", "ses-02012019"],
    ):
        assert not sort_sessions(subject, labels)[1]
    table = "session_id\tacq_time\nses-post\t2021-01-05T09:00:00\nses-pre\t2020-12-30T09:00:00\n"
    (subject / "sub-01_sessions.tsv").write_text(table)
    assert sort_sessions(subject, ["ses-post", "ses-pre"]) == (["ses-pre", "ses-post"], True)


def test_select_session_scans_prefers_shared_acquisition(tmp_path):
    names = ["ses-1_acq-fast", "ses-1_acq-mprage", "ses-2_acq-mprage_run-1"]
    scans = [
        BidsScan(tmp_path, tmp_path / f"sub-01/{n[:5]}/anat/sub-01_{n}_T1w.nii") for n in names
    ]
    assert select_session_scans(scans) == {"ses-1": scans[1], "ses-2": scans[2]}
