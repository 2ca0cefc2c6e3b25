import re

import numpy as np
import pytest

from bregma import (
    Affine,
    InputError,
    Points,
    check_transform,
    correct_brain_shift,
    read_image,
    read_labels,
    read_landmark_pairs,
    read_transform,
    resample,
    resample_labels,
    write_points,
)
from bregma.geometry.morphology import compute_distance_map
from bregma.measure.jacobian import compute_jacobian_determinants
from bregma.measure.landmarks import compute_landmark_error
from bregma.registration.pyramid import sample_mask_points
from bregma.simulation.sweep import Surgery, simulate_sweep
from bregma.ultrasound.sweep import analyse_sweep
from bregma.workflows.extra_mris import align_extra_mris
from support import (
    LAYOUTS,
    apply_layout,
    compute_mean_distance,
    mirror_volume,
    resample_with_sitk,
    run_bregma,
    save_volumes,
    transform_header,
)

TRACKING = Affine.rigid((3, -4, 2), (5, -6, 4), (-30, 10, 40))


@pytest.fixture(scope="module")
def sweep(head, t1):
    return simulate_sweep(
        t1, head.brain, head.tumour, Surgery(10, TRACKING, resected=True, rim_mm=3)
    )


@pytest.fixture(scope="module")
def tissue(sweep):
    return sample_mask_points(sweep.tissue, 2000).astype(float)


@pytest.fixture(scope="module")
def result(t1, sweep):
    return correct_brain_shift(t1, sweep.ultrasound)


def test_correct_brain_shift_halves_rigid_residual(sweep, tissue, result):
    rigid = Affine.from_point_pairs(tissue, sweep.truth(tissue), rigid=True)
    assert (
        compute_mean_distance(result.transform, sweep.truth, tissue)
        < compute_mean_distance(rigid, sweep.truth, tissue) / 2
    )
    assert result.verdict.status == "pass"
    assert "no promise of navigation accuracy" in result.verdict.reasons[-1]


def test_correct_brain_shift_field_is_invertible(tissue, result):
    assert compute_jacobian_determinants(result.transform).min() > 0
    assert (
        np.percentile(np.linalg.norm(result.inverse(result.transform(tissue)) - tissue, axis=1), 99)
        < 0.1
    )


def test_correct_brain_shift_moves_scalp_rigidly(head, result):
    scalp = TRACKING.inverse()(
        head.brain.grid.to_world(np.argwhere(np.abs(compute_distance_map(head.brain) - 10) < 1))
    )
    assert np.linalg.norm(result.transform(scalp) - result.tracking(scalp), axis=1).max() < 0.3
    assert compute_mean_distance(result.transform, TRACKING, scalp) < 0.35 * compute_mean_distance(
        Affine.rigid(), TRACKING, scalp
    )


def test_correct_brain_shift_cropped_mri_keeps_skull_rigid(head, t1, sweep, tissue):
    centre, half_width = t1.grid.to_index(sweep.truth(tissue).mean(axis=0)), 55 / t1.grid.spacing
    cropped = t1.crop_to_box(t1.grid.get_box(centre - half_width, centre + half_width))
    result = correct_brain_shift(cropped, sweep.ultrasound)
    is_skull = np.abs(compute_distance_map(head.brain) - 7.5) < 3.5
    skull = TRACKING.inverse()(head.brain.grid.to_world(np.argwhere(is_skull)))
    skull = skull[np.linalg.norm(skull - result.sweep.probe, axis=1) < 40]
    assert np.linalg.norm(result.transform(skull) - result.tracking(skull), axis=1).max() < 0.5


def test_analyse_sweep_detects_cavity_and_shadow(sweep):
    dark = resample_labels(analyse_sweep(sweep.ultrasound).anechoic, onto=sweep.cavity.grid).data
    assert dark[sweep.cavity.data].mean() > 0.95
    assert dark[sweep.shadow.data].mean() > 0.9
    assert dark[sweep.tissue.data].mean() < 0.3


def test_correct_brain_shift_invariant_to_offset_and_layout(t1, sweep, tissue, result):
    offset = Affine.rigid((-6, 0, 7), (0, 9, -10), tissue.mean(axis=0))
    scaled = sweep.ultrasound.with_data(sweep.ultrasound.data / 127.5 - 1)
    offset_result = correct_brain_shift(
        apply_layout(transform_header(t1, offset), LAYOUTS[21]), apply_layout(scaled, LAYOUTS[38])
    )
    assert compute_mean_distance(offset_result.transform, offset @ result.transform, tissue) < 0.5


def test_correct_brain_shift_ignores_excluded_region(t1, sweep, tissue):
    grid = sweep.ultrasound.grid
    is_corrupted = np.indices(grid.shape)[0] > 0.6 * grid.shape[0]
    moved = resample(sweep.ultrasound, Affine.rigid(shift=(0, 0, 3)), onto=grid).data
    ultrasound = sweep.ultrasound.with_data(np.where(is_corrupted, moved, sweep.ultrasound.data))
    errors = [
        compute_mean_distance(
            correct_brain_shift(t1, ultrasound, exclude=mask).transform, sweep.truth, tissue
        )
        for mask in (None, ultrasound.with_data(is_corrupted))
    ]
    assert errors[1] < 0.8 * errors[0]


def test_correct_brain_shift_reports_mirrored_mri(t1, sweep):
    verdict = correct_brain_shift(mirror_volume(t1), sweep.ultrasound).verdict
    assert verdict.status == "fail"
    assert "left and right are probably swapped" in verdict.reasons[0]


def test_check_transform_correct_and_incorrect_sweep_transforms(t1, sweep):
    wrong = Affine.rigid(shift=(6, 0, 0)) @ sweep.truth
    assert check_transform(sweep.ultrasound, t1, sweep.truth).verdict.status == "pass"
    assert check_transform(t1, sweep.ultrasound, sweep.truth.inverse()).verdict.status == "pass"
    assert check_transform(sweep.ultrasound, t1, wrong).verdict.status == "fail"
    distant = Affine.rigid(shift=(500, 0, 0))
    assert check_transform(sweep.ultrasound, t1, distant).verdict.status == "fail"


def test_correct_brain_shift_rejects_swapped_or_distant_inputs(t1, sweep):
    with pytest.raises(InputError, match="Give the MRI first"):
        correct_brain_shift(sweep.ultrasound, t1)
    with pytest.raises(InputError, match="outside the MRI"):
        correct_brain_shift(transform_header(t1, Affine.rigid(shift=(500, 0, 0))), sweep.ultrasound)


def test_intraop_rejects_tumour_outside_mri(head, t1, sweep, tmp_path):
    misplaced = transform_header(head.tumour, Affine.rigid(shift=(500, 0, 0)))
    mri, ultrasound, tumour = save_volumes(
        tmp_path, mri=t1, us=sweep.ultrasound, misplaced=misplaced
    )
    result, summary = run_bregma(
        "intraop", mri, ultrasound, "--tumour", tumour, "-o", tmp_path / "out"
    )
    assert (result.exit_code, summary) == (2, None)
    assert "misplaced.nii.gz: the outline" in result.output


def test_intraop_writes_navigation_and_preop_spaces(head, t1, sweep, tmp_path):
    mri, ultrasound, tumour = save_volumes(
        tmp_path, mri=t1, us=sweep.ultrasound, tumour=head.tumour
    )
    output_directory = tmp_path / "out"
    points, landmarks = Points(sample_mask_points(sweep.tissue, 10)), tmp_path / "pairs.tag"
    write_points(points.apply_transform(sweep.truth), landmarks, paired_with=points)
    options = ("--tumour", tumour, "--landmarks", landmarks, "--cube", "--no-synthesis")
    invocation, _ = run_bregma(
        "intraop", mri, ultrasound, *options, "--no-report", "-o", output_directory
    )
    assert invocation.exit_code == 0
    assert float(invocation.stdout.partition("as tracked, ")[2].split()[0]) < 1.5
    navigation = read_image(output_directory / "navigation/mri.nii.gz")
    expected = resample_with_sitk(
        mri, output_directory / "navigation/mri.nii.gz", output_directory / "transform.nii.gz"
    )
    assert np.abs(navigation.data - expected).max() < 1

    inserted = read_image(output_directory / "preop/us_insert.nii.gz")
    inside = sweep.ultrasound.with_data(sweep.ultrasound.data > 0)
    sweep_mask = resample_labels(
        inside, read_transform(output_directory / "inverse.nii.gz"), onto=t1.grid
    )
    is_outside = compute_distance_map(sweep_mask) > 2
    np.testing.assert_array_equal(inserted.data[is_outside], t1.data[is_outside])
    np.testing.assert_array_equal(read_image(output_directory / "preop/mri.nii.gz").data, t1.data)
    assert (inserted.data != t1.data)[sweep_mask.data].mean() > 0.95

    transformed = read_labels(output_directory / "navigation/tumour.nii.gz").as_mask()
    truth = resample_labels(head.tumour, sweep.truth, onto=transformed.grid).data
    assert 2 * (transformed.data & truth).sum() / (transformed.data.sum() + truth.sum()) > 0.9
    assert read_image(output_directory / "cube/us_insert.nii.gz").grid.shape == (256, 256, 256)


def test_correct_brain_shift_states_one_error(sweep, tissue, result):
    reported_mm = result.shift.estimated_error_mm
    assert re.findall(r"([\d.]+) mm", " ".join(result.verdict.reasons)) == [f"{reported_mm:.1f}"]
    assert reported_mm > compute_mean_distance(result.transform, sweep.truth, tissue)


def read_real_case(real_data, case, contrast):
    stem = real_data / "ultrasound" / case / case
    images = (read_image(f"{stem}-{name}.nii.gz") for name in (contrast, "US-before"))
    return *images, *read_landmark_pairs(f"{stem}-MRI-beforeUS.tag")[::-1]


@pytest.mark.parametrize(
    ("case", "contrast", "limit_mm"), [("Case23", "T1", 2.9), ("Case24", "FLAIR", 1.08)]
)
def test_correct_brain_shift_real_sweep(real_data, case, contrast, limit_mm):
    mri, ultrasound, on_sweep, on_mri = read_real_case(real_data, case, contrast)
    # Case 24 is tracked to 1.1 mm, so without this offset the identity would nearly pass.
    offset = Affine.rigid((3, 0, -3), (5, -4, 3), ultrasound.grid.centre)
    result = correct_brain_shift(transform_header(mri, offset), ultrasound)
    error = compute_landmark_error(result.transform, on_sweep, on_mri.apply_transform(offset))
    assert result.verdict.status == "pass"
    assert error.before_mm > 5
    assert error.tre_mm < limit_mm
    assert error.tre_mm < result.shift.estimated_error_mm < error.tre_mm + 2


def test_correct_brain_shift_recovers_probe_scale(real_data):
    mri, ultrasound, on_sweep, on_mri = read_real_case(real_data, "Case2", "T1")
    normal = ultrasound.grid.affine[:3, 0] / ultrasound.grid.spacing[0]
    scaling = np.eye(3) + 0.24 * (np.eye(3) - np.outer(normal, normal))
    calibration_error = Affine.from_linear(ultrasound.grid.centre, scaling)
    result = correct_brain_shift(mri, transform_header(ultrasound, calibration_error))
    flair_to_t1 = Affine.rigid(shift=(-0.6, -0.6, -2.0))  # The landmarks were placed on a FLAIR.
    landmarks = on_sweep.apply_transform(calibration_error), on_mri.apply_transform(flair_to_t1)
    assert compute_landmark_error(result.transform, *landmarks).tre_mm < 2.8


def test_correct_brain_shift_extra_mri_in_another_frame(real_data):
    mri, ultrasound, *landmarks = read_real_case(real_data, "Case24", "FLAIR")
    t1 = read_real_case(real_data, "Case24", "T1")[0]
    moved = transform_header(t1, Affine.rigid((4, 0, -3), (6, -5, 3), t1.grid.centre))
    result = correct_brain_shift(mri, ultrasound, extra_mris=[moved])
    assert (result.used_extra_mris, result.verdict.status) == ((True,), "pass")
    assert compute_landmark_error(result.transform, *landmarks).tre_mm < 1.08


def test_align_extra_mris_omits_mirrored_scan(real_data):
    mri, t1 = (read_real_case(real_data, "Case24", name)[0] for name in ("FLAIR", "T1"))
    assert not align_extra_mris(mri, [mirror_volume(t1)])


def test_correct_brain_shift_another_patient(real_data):
    ultrasound = read_real_case(real_data, "Case24", "FLAIR")[1]
    other = read_real_case(real_data, "Case23", "T1")[0]
    centred = transform_header(
        other, Affine.rigid(shift=ultrasound.grid.centre - other.grid.centre)
    )
    assert correct_brain_shift(centred, ultrasound).verdict.status == "fail"


def test_correct_brain_shift_partial_mri(real_data):
    mri, ultrasound, *landmarks = read_real_case(real_data, "Case24", "FLAIR")
    result = correct_brain_shift(mri.crop_to_box(np.s_[:62, :, :]), ultrasound)
    assert 0.5 < result.evidence.overlap_fraction < 0.75
    assert result.verdict.status == "pass"
    assert compute_landmark_error(result.transform, *landmarks).tre_mm < 1.6


def test_correct_brain_shift_thin_slab(real_data):
    directory = real_data / "ultrasound"
    result = correct_brain_shift(
        read_image(directory / "slabs/Case3-FLAIR-slab.nii.gz"),
        read_image(directory / "sweeps_only/Case3-US-before.nii.gz"),
    )
    landmarks = read_landmark_pairs(directory / "slabs/Case3-MRI-beforeUS.tag")[::-1]
    assert result.verdict.status == "review"
    assert compute_landmark_error(result.transform, *landmarks).tre_mm < 3.3


def test_correct_brain_shift_tracker_jump(real_data):
    mri, ultrasound, *_ = read_real_case(real_data, "Case24", "FLAIR")
    grid = ultrasound.grid
    is_late = np.indices(grid.shape)[1] > 0.6 * grid.shape[1]
    moved = resample(ultrasound, Affine.rigid(shift=(6, 0, 6)), onto=grid).data
    jumped = ultrasound.with_data(np.where(is_late, moved, ultrasound.data))
    verdict = correct_brain_shift(mri, jumped).verdict
    assert verdict.status != "pass"
    assert any("tracker probably jumped" in reason for reason in verdict.reasons)
    remaining = correct_brain_shift(mri, jumped, exclude=jumped.with_data(is_late))
    assert remaining.verdict.status == "pass"
