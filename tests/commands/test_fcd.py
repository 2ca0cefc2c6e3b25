"""Norms and detection.

Detection is tested against the bundled norms, whose real controls share no anatomy with the
simulated patient. The simulated controls are noisy copies of the patient's healthy features, and
test only how norms are built, stored and passed on.
"""

import csv
import json
import shutil
from dataclasses import fields, is_dataclass, replace
from functools import cache
from itertools import cycle
from pkgutil import resolve_name

import numpy as np
import pytest
import SimpleITK as sitk
from nibabel import gifti
from typer.testing import CliRunner

import bregma
from bids_support import get_validator_errors
from bregma.cli.main import app
from bregma.commands import evaluate_lesions, fcd
from bregma.commands import norms as norms_command
from bregma.execution.provenance import read_grid
from bregma.fcd import classifier
from bregma.fcd.classifier_file import Classifier, load_bundled_classifier, write_classifier
from bregma.fcd.extraction import extract_features, remove_exterior
from bregma.fcd.features import FEATURE_NAMES, PROFILE_NAMES, smooth_vertex_values
from bregma.fcd.norms import FeatureMoments
from bregma.fcd.norms_file import DEFAULT_NORMS, read_norms, write_features, write_norms
from bregma.fcd.scoring import compute_scores
from bregma.geometry import Affine, Grid, resample, resample_labels
from bregma.measure.detection import compute_detection_metrics
from bregma.verdict import Verdict
from bregma.workflows import fcd as workflow
from cortex_support import (
    TRUE_WARP,
    build_simulated_cortex,
    build_simulated_head,
    build_simulated_patient,
)
from dicom_support import create_classic_slices, save_datasets
from memoisation import memoise_function

pytestmark = pytest.mark.memoise(
    "bregma.fcd.map18.extract_features",
    "bregma.fcd.residuals.remove_thickening",
    "bregma.workflows.fcd.FeatureExtractor",
)

FLAIR_GRID = Grid.from_centre((120, 140, 70), (1.5, 1.5, 2.5), (0, -12, 5))


@cache
def simulate_controls():
    healthy, rng = extract_features(build_simulated_cortex()[1]), np.random.default_rng(0)

    def add_noise():
        features = healthy.signs + 2 * smooth_vertex_values(
            rng.normal(size=healthy.signs.shape), 3.0
        )
        other_arrays = {n: getattr(healthy, n) for n in ("folds", "profiles", "map18")}
        noisy = {n: v + 0.02 * rng.normal(size=v.shape) for n, v in other_arrays.items()}
        pattern = healthy.pattern + 3 * smooth_vertex_values(rng.normal(size=len(features)), 3.0)
        return replace(healthy, signs=features, pattern=pattern, **noisy)

    return [add_noise() for _ in range(5)]


@pytest.fixture(scope="module")
def norms_file(tmp_path_factory):
    """Build norms from cached features, with one unreadable scan and one duplicate."""
    directory = tmp_path_factory.mktemp("norms")
    output_directory, scans = directory / "norms.npz", [directory / f"{n}.nii" for n in range(6)]
    for number, scan in enumerate(scans):
        scan.write_text(str(number))
    for scan, record in zip(scans, simulate_controls(), strict=False):
        write_features(
            record,
            norms_command.Control.from_paths(
                scan, None, norms_command.get_cache_directory(output_directory)
            ).record,
        )
    norms_command.run_norms([*scans, scans[0]], output_directory, ages=(20, 50))
    return output_directory


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(workflow, "reconstruct_cortex", lambda _: build_simulated_patient().cortex)
    return build_simulated_patient()


@pytest.fixture
def invoke_without_report(monkeypatch):
    """Run a command line, without the report and the maps that only it needs."""
    monkeypatch.setattr(workflow, "compute_residual_maps", lambda *_: {})
    return lambda *arguments: CliRunner().invoke(
        app, [*map(str, arguments), "--no-report"], catch_exceptions=False
    )


def test_feature_moments_leave_one_out_matches_numpy():
    norms = (
        FeatureMoments.from_subjects(simulate_controls())
        .add_subject(simulate_controls()[0], -1)
        .compute_norms()
    )
    values = np.array([record.map18 for record in simulate_controls()[1:]])
    np.testing.assert_allclose(norms.mean.map18, values.mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(norms.sd.map18, values.std(axis=0, ddof=1), atol=1e-5)


def test_run_norms_records_excluded_controls(norms_file):
    norms = read_norms(norms_file)
    exclusion_reasons = [source["set_aside"] for source in norms.sources]
    assert exclusion_reasons[:5] == [None] * 5
    assert exclusion_reasons[5].startswith("t1: ") and ".nii" not in str(norms.sources)
    assert "twice" in exclusion_reasons[6]
    assert norms.ages == (20, 50)
    assert norms.control_strengths["inflation"].shape == (5, 10)


def test_read_norms_rejects_other_versions_and_too_few_controls(norms_file, tmp_path, monkeypatch):
    norms = read_norms(norms_file)
    with monkeypatch.context() as patch:
        patch.setattr("bregma.fcd.norms_file.NORMS_VERSION", 99)
        write_norms(norms, tmp_path / "later.npz")
    with pytest.raises(bregma.InputError, match=r"later\.npz.*version"):
        read_norms(tmp_path / "later.npz")
    with pytest.raises(bregma.InputError, match="at least 5"):
        norms_command.run_norms([norms_file], tmp_path / "few.npz")


def test_norms_does_not_overwrite_control_given_as_output(tmp_path):
    scans = [tmp_path / f"{n}.nii.gz" for n in range(7)]
    for scan in scans:
        scan.write_text(scan.name)
    result = CliRunner().invoke(app, ["norms", "-o", *map(str, scans)])
    assert (result.exit_code, scans[0].read_text()) == (2, "0.nii.gz")
    assert "0.nii.gz: expected a name that ends in one of .npz" in result.output


def test_control_cache_key_depends_on_voxel_data(tmp_path):
    paths = [tmp_path / name / "t1.mhd" for name in "ab"]
    for seed, path in enumerate(paths):
        path.parent.mkdir()
        sitk.WriteImage(sitk.GetImageFromArray(np.random.default_rng(seed).random((8, 8, 8))), path)
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert (
        len({norms_command.Control.from_paths(path, None, tmp_path).record for path in paths}) == 2
    )


def test_default_norms_are_small_and_adult():
    assert DEFAULT_NORMS.stat().st_size < 20e6
    assert read_norms().ages[0] >= 18
    assert not read_norms().is_migrated


def test_default_norms_calibrate_on_held_out_scans():
    norms = read_norms()
    calibrating = {source["sha256"][0] for source in norms.sources if source["calibrates"]}
    assert len(calibrating) == len(norms.control_strengths["inflation"]) >= 10
    assert not calibrating & load_bundled_classifier().scan_hashes


def test_run_norms_excludes_training_scans_from_calibration(monkeypatch, tmp_path):
    output_directory = tmp_path / "norms.npz"
    scans = [tmp_path / f"sub-{n}/anat/sub-{n}_T1w.nii" for n in range(6)]
    (tmp_path / "participants.tsv").write_text("participant_id\tage\nsub-1\t17\nsub-4\t8\n")
    for scan, record in zip(scans, cycle(simulate_controls())):
        scan.parent.mkdir(parents=True)
        scan.write_text(scan.name)
        control = norms_command.Control.from_paths(
            scan, None, norms_command.get_cache_directory(output_directory)
        )
        write_features(record, control.record)
    monkeypatch.setattr(
        norms_command, "load_bundled_classifier", lambda: Classifier({}, {control.hashes[0]})
    )
    monkeypatch.setattr("bregma.workflows.norms._REFINEMENT_COUNT", 0)  # `norms_file` covers it.
    norms = norms_command.run_norms(scans, output_directory)
    assert [source["calibrates"] for source in norms.sources] == [True] * 5 + [False]
    assert len(norms.control_strengths["inflation"]) == 5
    assert norms.ages == (8, 17)


def test_predict_log_odds_peaks_at_lesion(patient):
    log_odds = classifier.predict_log_odds(
        remove_exterior(patient.cortex.tissue), load_bundled_classifier()
    )
    search_mask = resample_labels(patient.cortex.compute_ribbon_mask(), onto=log_odds.grid).data
    peak = log_odds.grid.compute_points()[search_mask][log_odds.data[search_mask].argmax()]
    centre = patient.lesion.grid.to_world(np.argwhere(patient.lesion.data).mean(axis=0))
    assert np.linalg.norm(peak - centre) < 8


def test_compute_scores_bounds_globally_abnormal_brain():
    healthy, norms = (
        simulate_controls()[0],
        FeatureMoments.from_subjects(simulate_controls()).compute_norms(),
    )
    outlier = replace(healthy, pattern=np.random.default_rng(2).normal(0, 6, len(healthy.pattern)))
    assert compute_scores(outlier, norms, "inflation").z_scores["pattern"].max() < 8


def test_compute_scores_is_not_lowered_by_a_second_network():
    healthy, norms = (
        simulate_controls()[0],
        FeatureMoments.from_subjects(simulate_controls()).compute_norms(),
    )
    noise = np.random.default_rng(2).normal(0, 6, len(healthy.pattern))
    first, both = (
        compute_scores(replace(healthy, pattern=pattern), norms, "inflation").z_scores["pattern"]
        for pattern in (healthy.pattern, np.column_stack([healthy.pattern, noise]))
    )
    assert (both >= first - 1e-4).all() and both.mean() > 1.2 * first.mean()


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """Return the patient's result directory, its summary and the rows of clusters.tsv."""
    directory, patient = tmp_path_factory.mktemp("fcd"), build_simulated_patient()
    bregma.write_image(patient.scan, directory / "t1.nii")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workflow, "reconstruct_cortex", lambda _: patient.cortex)
        for name in pytestmark.args:  # The marker applies only within a test.
            patch.setattr(name, memoise_function(resolve_name(name)))
        summary = fcd.run_fcd(directory / "t1.nii", directory / "out", age=9)
    with (directory / "out/clusters.tsv").open() as stream:
        return directory / "out", summary, list(csv.DictReader(stream, delimiter="\t"))


def test_run_fcd_locates_the_lesion_in_every_output(result, patient, tmp_path):
    output_directory, _, (row, *_) = result
    centre, mni = ([float(row[prefix + axis]) for axis in "xyz"] for prefix in ("", "mni_"))
    assert row["region"] in ("precentral", "caudalmiddlefrontal")
    assert np.linalg.norm(np.subtract(mni, patient.site)) < 10  # The head is in MNI152 space.
    from_mni, to_mni = (
        bregma.read_transform(output_directory / f"mni_{name}.nii.gz")
        for name in ("transform", "inverse")
    )
    assert to_mni(centre) == pytest.approx(mni, abs=0.1)
    assert from_mni(mni) == pytest.approx(centre, abs=0.5)
    scores = gifti.GiftiImage.from_filename(output_directory / "lh.score.shape.gii").darrays[0].data
    peak = bregma.read_mesh(output_directory / "lh.white.surf.gii").vertices[scores.argmax()]
    assert np.linalg.norm(peak - centre) < 12
    assert scores.max() == pytest.approx(float(row["strength"]), rel=0.1)
    CliRunner().invoke(
        app, ["convert", str(output_directory / "clusters.tsv"), "-o", str(tmp_path / "c.mrk.json")]
    )
    (markup,) = json.loads((tmp_path / "c.mrk.json").read_text())["markups"]
    signs = {"LPS": (-1, -1, 1), "RAS": (1, 1, 1)}[markup["coordinateSystem"]]
    assert np.multiply(markup["controlPoints"][0]["position"], signs) == pytest.approx(centre)
    assert markup["controlPoints"][0]["label"] == f"1 left {row['region']}"


def assert_fields_equal(actual, expected):
    if is_dataclass(expected):
        for name in {field.name for field in fields(expected)} - {"provenance"}:
            assert_fields_equal(getattr(actual, name), getattr(expected, name))
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_fields_equal(*pair)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(("command", "expected"), [("fcd", "pass"), ("cortex", "review")])
def test_run_fcd_resumes_from_the_exact_reconstruction(
    result, patient, monkeypatch, tmp_path, command, expected
):
    """The stored summary says `review`, which in a result of `fcd` is for the age alone."""

    def check_cortex(cortex, norms, **options):
        assert_fields_equal(replace(cortex, verdict=patient.cortex.verdict), patient.cortex)
        return workflow.detect_dysplasia(replace(cortex, hemispheres=[]), norms, **options)

    shutil.copy(result[0] / "reconstruction.npz.gz", tmp_path)
    (tmp_path / "summary.json").write_text(json.dumps(result[1] | {"command": command}))
    monkeypatch.setattr(fcd, "detect_dysplasia", check_cortex)
    monkeypatch.setattr(fcd, "save_reconstruction", lambda *_: None)
    assert fcd.run_fcd(tmp_path, tmp_path / "out", age=30, report=False)["verdict"] == expected
    assert read_grid(tmp_path / "out/clusters.nii.gz").matches(patient.scan.grid)


@pytest.mark.parametrize("name", ["reconstruction.npz.gz", "lh.white.surf.gii", "summary.json"])
def test_run_fcd_refuses_a_modified_result(result, tmp_path, name):
    for copied_name in ("reconstruction.npz.gz", "summary.json"):
        shutil.copy(result[0] / copied_name, tmp_path)
    (tmp_path / name).write_text("modified")
    with pytest.raises(bregma.InputError, match=name):
        fcd.run_fcd(tmp_path, tmp_path / "out")


@pytest.mark.parametrize(("ratios", "finding_count"), [((0.5, 1, 1), 0), ((1, 1, 0.5), 1)])
def test_assess_norms_compatibility_ignores_the_contrast(ratios, finding_count):
    norms = read_norms()
    features = replace(norms.mean, scanner=norms.mean.scanner * ratios)
    assert len(list(workflow._assess_norms_compatibility(features, norms, []))) == finding_count


def test_compute_scores_is_not_lowered_by_a_large_lesion():
    healthy, norms = (
        simulate_controls()[0],
        FeatureMoments.from_subjects(simulate_controls()).compute_norms(),
    )
    distances = np.linalg.norm(healthy.points - (-45, 0, 40), axis=1)
    lesions = (12 * (distances < radius_mm)[:, None, None] for radius_mm in (8, 40))
    small, large = (
        compute_scores(replace(healthy, signs=healthy.signs + lesion), norms, "inflation").total
        for lesion in lesions
    )
    assert large[distances < 8].mean() == pytest.approx(small[distances < 8].mean(), rel=0.03)


def test_run_fcd_ranks_simulated_lesion_first(patient, result):
    output_directory, summary, rows = result
    clusters = bregma.read_labels(output_directory / "clusters.nii.gz")
    assert len(rows) == 10
    assert (rows[0]["side"], rows[0]["lobe"]) == ("left", "frontal")
    assert clusters.grid.matches(patient.scan.grid)
    assert clusters.data.max() == summary["measures"]["marked"]
    scores = compute_detection_metrics(clusters, summary["measures"]["marked"], patient.lesion)
    assert (scores.hit_rank, scores.dice > 0.3, scores.false_clusters <= 2) == (1, True, True)
    assert (rows[0]["stability_percent"], rows[-1]["stability_percent"]) == ("100", "n/a")
    assert float(rows[0]["strength"]) > 1.4 * float(rows[1]["strength"])
    assert (
        bregma.read_image(output_directory / "extension.nii.gz").data[patient.lesion.data].mean()
        > 0.15
    )
    assert summary["verdict"] == "review"
    assert any("age of 9" in reason for reason in summary["reasons"])
    assert "exclude dysplasia" in (output_directory / "report.html").read_text()


def test_fcd_map18_reads_and_writes_dicom(patient, norms_file, invoke_without_report, tmp_path):
    scan = patient.scan.with_data(np.rint(patient.scan.data).astype(np.int16))
    series, output_directory = (
        save_datasets(create_classic_slices(scan, PatientAge="030M"), tmp_path / "t1"),
        tmp_path / "out",
    )
    invoke_without_report(
        "fcd", series, "--norms", norms_file, "--method", "map18", "--dicom", "-o", output_directory
    )
    clusters = bregma.read_labels(output_directory / "clusters.nii.gz")
    assert compute_detection_metrics(clusters, 1, patient.lesion).touch_rank
    assert "age of 2.5 is outside" in (output_directory / "summary.json").read_text()
    exported = bregma.read_labels(output_directory / "dicom@2001")
    np.testing.assert_array_equal(resample_labels(exported, onto=clusters.grid).data, clusters.data)


def test_bids_fcd_derivatives_contain_lesion(patient, invoke_without_report, tmp_path):
    bregma.write_image(patient.scan, tmp_path / "raw/sub-01/anat/sub-01_T1w.nii")
    (tmp_path / "raw/participants.tsv").write_text("participant_id\tage\nsub-01\t89+\n")
    options = ("--workflow", "fcd", "--workers", 1)
    invoke_without_report("bids", tmp_path / "raw", tmp_path / "out", "participant", *options)
    (path,) = (tmp_path / "out/sub-01/anat").glob("*desc-fcd_dseg.nii.gz")
    assert compute_detection_metrics(bregma.read_labels(path), 1, patient.lesion).hit_rank == 1
    stem = path.with_suffix("")
    assert "age of 89 is outside" in stem.with_suffix(".json").read_text()
    labels = stem.with_suffix(".tsv").read_text().splitlines()
    assert labels[:3] == ["index\tname", "0\tBackground", "1\tCluster 1 (left frontal)"]
    assert len(labels) == 2 + bregma.read_labels(path).data.max()
    assert get_validator_errors(tmp_path / "out") == []


@pytest.mark.parametrize(
    ("age", "expected"), [(None, "review"), (9, "review"), (18, "pass"), (60, "pass")]
)
def test_detect_dysplasia_requires_age_within_norms(age, expected):
    cortex = replace(
        build_simulated_cortex()[1], hemispheres=[], verdict=Verdict.from_reason("pass", "Sound.")
    )
    assert workflow.detect_dysplasia(cortex, read_norms(), age=age).verdict.status == expected


def test_fcd_applies_the_threshold_of_weights(
    patient, invoke_without_report, tmp_path, monkeypatch
):
    cortex = replace(patient.cortex, hemispheres=[])
    monkeypatch.setattr(workflow, "reconstruct_cortex", lambda _: cortex)
    monkeypatch.setattr(fcd, "save_reconstruction", lambda *_: None)
    bregma.write_image(patient.scan.crop_to_box(np.s_[::8, ::8, ::8]), tmp_path / "t1.nii")
    path = tmp_path / "w.safetensors"
    write_classifier(replace(load_bundled_classifier(), min_threshold=99), path)
    invoke_without_report("fcd", tmp_path / "t1.nii", "--weights", path, "-o", tmp_path / "out")
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert (summary["measures"]["threshold"], "weights" in summary["inputs"]) == (99, True)


def test_detect_dysplasia_rejects_weights_with_map18(patient):
    with pytest.raises(bregma.InputError, match=r"weights.*map18"):
        workflow.detect_dysplasia(
            patient.cortex, read_norms(), method="map18", weights=load_bundled_classifier()
        )


def test_detect_dysplasia_reports_migrated_norms(patient):
    cortex = replace(patient.cortex, hemispheres=[], verdict=Verdict.from_reason("pass", "Sound."))
    verdict = workflow.detect_dysplasia(
        cortex, replace(read_norms(), is_migrated=True), age=30
    ).verdict
    assert verdict.status == "review" and "earlier network" in verdict.reasons[0]


def test_compute_scores_discounts_flair_signal_common_to_controls():
    healthy, rng = simulate_controls()[0], np.random.default_rng(1)
    common, individual = (
        np.linalg.norm(healthy.points - site, axis=1) < 10 for site in ((-45, 0, 40), (45, -50, 35))
    )

    def add_flair(record, bright):
        features = record.signs.copy()
        features[..., FEATURE_NAMES.index("flair")] = 8 * bright[:, None] + rng.normal(
            size=features.shape[:2]
        )
        return replace(record, signs=features)

    t1_norms = FeatureMoments.from_subjects(simulate_controls()).compute_norms()
    flair_norms = FeatureMoments.from_subjects(
        add_flair(record, common) for record in simulate_controls()
    ).compute_norms()
    uncorrected_z, corrected_z = (
        compute_scores(add_flair(healthy, common | individual), norms, "inflation").z_scores[
            "flair"
        ]
        for norms in (t1_norms, flair_norms)
    )
    assert np.median(uncorrected_z[common]) > 3 > 1 > np.median(corrected_z[common])
    assert np.median(corrected_z[individual]) > 3


def test_norms_accepts_flair_per_control(patient, monkeypatch, tmp_path):
    """Four controls resume from records, so only the fifth is measured."""
    output_directory, flair = tmp_path / "norms.npz", tmp_path / "flair.nii"
    scans = [tmp_path / f"{n}.nii" for n in range(5)]
    bregma.write_image(build_simulated_head().simulate_mri("flair", FLAIR_GRID, TRUE_WARP), flair)
    bregma.write_image(patient.scan, scans[-1])
    for scan, record in zip(scans[:-1], simulate_controls(), strict=False):
        scan.write_text(scan.name)
        cache_path = norms_command.Control.from_paths(
            scan, flair, norms_command.get_cache_directory(output_directory)
        ).record
        write_features(replace(record, profiles=np.nan_to_num(record.profiles)), cache_path)
    monkeypatch.setattr(norms_command, "reconstruct_cortex", lambda _: patient.cortex)
    monkeypatch.setattr("bregma.workflows.norms._REFINEMENT_COUNT", 0)  # `norms_file` covers it.
    arguments = ["norms", *scans, *("--flair", flair) * 5, "-o", output_directory]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert "Norms of 5 controls" in result.stdout
    assert read_norms(output_directory).sd.profiles[..., PROFILE_NAMES.index("flair")].mean() > 0


def test_evaluate_lesions_with_mask_in_flair_space(patient, tmp_path):
    anat = tmp_path / "data/sub-00001/anat"
    pose, grid = Affine.rigid((4, 0, -6), (9, -5, 3)), FLAIR_GRID
    flair = build_simulated_head().simulate_mri("flair", grid, TRUE_WARP @ pose)
    lesion = resample_labels(patient.lesion, pose, onto=grid)
    bright = flair.data * (1 + 0.3 * resample(patient.lesion, pose, onto=grid).data)
    for name, image in {
        "T1w": patient.scan,
        "FLAIR": flair.with_data(bright),
        "FLAIR_roi": lesion,
    }.items():
        bregma.write_image(image, anat / f"sub-00001_acq-x_{name}.nii.gz")
    (tmp_path / "data/participants.tsv").write_text("participant_id\tage\nsub-00001\t9\n")
    (tmp_path / "data/sub-2/anat").mkdir(parents=True)
    (tmp_path / "data/sub-2/anat/sub-2_T1w.nii").write_text("truncated")
    evaluate_lesions.evaluate_lesions(tmp_path / "data", tmp_path / "out")
    html = (tmp_path / "out/report.html").read_text("utf-8")
    assert "age of 9 is outside" in html and ">t1: " in html and "_T1w" not in html
    measures = json.loads((tmp_path / "out/summary.json").read_text())["measures"]
    assert measures["hit_in_top_1_percent"] == 100
    assert measures["cases"][0]["features"].count("flair") == 1
    assert measures["mean_dice"] > 0.1
    assert (measures["detection_rate_percent"], measures["specificity_percent"]) == (100, 0)
    assert measures["cluster_f1"] == 2 / (2 + measures["cases"][0]["false_clusters"])
