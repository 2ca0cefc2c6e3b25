import numpy as np
import pytest

from bregma import Affine, Grid, Warp, check_transform, read_image, register_scans, resample
from bregma.geometry.filters import downsample_volume, gaussian_filter_mm
from bregma.preprocessing.template import load_mni_template
from bregma.simulation.head import simulate_head
from bregma.simulation.noise import sample_random_warp
from bregma.workflows.check import HeadChecker
from support import (
    FLAIR_POSE,
    compute_mean_distance,
    make_oblique_grid,
    make_texture,
    mirror_volume,
)

CENTRE = (0, -12, 10)
FIELD_GRID = Grid.from_centre((60, 70, 60), 4.0, CENTRE)


@pytest.fixture(scope="module")
def checker(t1, flair):
    return HeadChecker(flair, t1)


def create_field(peak_mm, sigma_mm):
    squared = ((FIELD_GRID.compute_points() - (25, 10, 30)) ** 2).sum(axis=-1, keepdims=True)
    return Warp(np.exp(-squared / (2 * sigma_mm**2)) * (0, peak_mm, 0), FIELD_GRID)


def simulate_scan(head, values, fwhm_mm, noise):
    """Return a scan at FLAIR_POSE with a value for each tissue, and 0 for air."""
    ideal = head.brain.with_data(sum(value * head.tissues[name] for name, value in values.items()))
    grid = Grid.from_centre((110, 124, 80), 2.0, CENTRE)
    scan = resample(gaussian_filter_mm(ideal, fwhm_mm / 2.355), FLAIR_POSE, onto=grid)
    return scan.with_data(scan.data + np.random.default_rng(0).normal(0, noise, grid.shape))


def simulate_pet(head):
    return simulate_scan(head, {"grey": 4, "white": 1.2, "muscle": 0.5, "fat": 0.3}, 6.0, 0.2)


def simulate_ct(head):
    """Return a CT with a scanner's padding outside the reconstructed circle."""
    values = {"grey": 37, "white": 30, "fluid": 8, "tumour": 25, "bone": 1200, "fat": -90}
    values = {name: units + 1000 for name, units in (values | {"muscle": 50}).items()}
    scan = simulate_scan(head, values, 1.0, 4.0)
    is_outside = np.linalg.norm((scan.grid.compute_points() - CENTRE)[..., :2], axis=-1) > 120
    return scan.with_data(np.where(is_outside, -3024, scan.data - 1000))


def test_register_scans_correct_result_passes(t1, flair):
    assert register_scans(flair, t1).verdict.status == "pass"
    assert check_transform(flair, t1, FLAIR_POSE).verdict.status == "pass"


@pytest.mark.parametrize("model", ["rigid", "affine"])
def test_register_scans_reports_mirrored_scan_without_reflecting(t1, flair, model):
    result = register_scans(flair, mirror_volume(t1), model=model)
    assert result.verdict.status == "fail"
    assert any("left and right are probably swapped" in reason for reason in result.verdict.reasons)
    assert not result.transform.is_reflection


def test_register_scans_different_subject(flair):
    assert (
        register_scans(flair, simulate_head(1, spacing=2).simulate_mri("t1")).verdict.status
        == "fail"
    )


def test_register_scans_random_texture(flair):
    assert (
        register_scans(flair, make_texture(make_oblique_grid((60, 60, 40), 3.0))).verdict.status
        != "pass"
    )


@pytest.mark.parametrize(
    "error",
    [
        Affine.rigid(shift=(0, 3, 0)),
        Affine.rigid((0, 0, 4), centre=(0, -12, 10)),
        Affine.rigid(shift=(20, 0, 10)),
        Affine.rigid(shift=(900, 0, 0)),
        Affine(np.diag([-1, 1, 1, 1])),
    ],
)
def test_check_transform_linear_error(checker, error):
    assert checker.check_transform(error @ FLAIR_POSE).verdict.status == "fail"


def test_check_transform_measures_small_translation(checker):
    evidence = checker.check_transform(Affine.rigid(shift=(3, 0, 0)) @ FLAIR_POSE).evidence
    assert evidence.local.residual_shift_mm == pytest.approx(3, abs=0.4)
    assert evidence.distance_from_search_mm == pytest.approx(3, abs=0.2)


def test_check_transform_detects_folding(checker, flair):
    vectors = np.zeros((*flair.grid.shape, 3))
    vectors[60:63, 70:75, 20:24, 0] = 8
    verdict = checker.check_transform(Warp(vectors, flair.grid, FLAIR_POSE)).verdict
    assert verdict.status == "review"
    assert "folds" in verdict.reasons[0]


@pytest.mark.parametrize(("compression", "reason"), [(0.8, "over 3-fold"), (0.99, "is scaled to")])
def test_check_transform_detects_sinusoidal_compression(checker, flair, compression, reason):
    """The displacement is at most 1.5 mm, so block matching alone can't detect it."""
    vectors = np.zeros((*flair.grid.shape, 3))
    vectors[..., 0] = 1.5 * compression * np.sin(np.arange(len(vectors)) * np.pi / 2)[:, None, None]
    warp = FLAIR_POSE @ Warp(vectors, flair.grid)
    verdict = checker.check_transform(warp).verdict
    assert verdict.status == "fail"
    assert any(reason in message for message in verdict.reasons)


@pytest.mark.parametrize(
    ("peak_mm", "sigma_mm", "expected"),
    [
        (0.5, 1e4, "pass"),
        (5, 1e4, "fail"),
        (20, 1e4, "fail"),
        (40, 1e4, "fail"),
        (1, 16, "pass"),
        (5, 16, "review"),
        (20, 16, "fail"),
    ],
)
def test_check_transform_field_error(checker, peak_mm, sigma_mm, expected):
    field = (FLAIR_POSE @ create_field(peak_mm, sigma_mm)).to_warp(FIELD_GRID)
    assert checker.check_transform(field).verdict.status == expected


@pytest.mark.parametrize(("scale", "expected"), [(1.011, "pass"), (1.04, "fail"), (1.3, "fail")])
def test_check_transform_scale_error(checker, scale, expected):
    result = checker.check_transform(FLAIR_POSE @ Affine.from_linear(CENTRE, scale * np.eye(3)))
    assert (result.evidence.anatomy, result.verdict.status) == ("same", expected)


def test_check_transform_real_deformation(t1, flair):
    field = create_field(10, 20)
    checker = HeadChecker(resample(flair, field, onto=flair.grid), t1)
    assert (
        checker.check_transform((FLAIR_POSE @ field).to_warp(FIELD_GRID)).verdict.status == "pass"
    )


@pytest.mark.parametrize("simulate", [simulate_pet, simulate_ct])
def test_check_transform_other_modality(head, t1, simulate):
    checker = HeadChecker(simulate(head), t1)
    assert checker.check_transform(FLAIR_POSE).verdict.status == "pass"
    shifted = Affine.rigid(shift=(0, 0, 3)) @ FLAIR_POSE
    assert checker.check_transform(shifted).verdict.status == "fail"


def test_register_scans_deformable_pet(head, t1):
    result = register_scans(simulate_pet(head), t1, model="deformable")
    assert (result.metric, result.verdict.status) == ("mind", "pass")
    assert compute_mean_distance(result.transform, FLAIR_POSE) < 1


def test_register_scans_reviews_partly_recovered_deformation_of_pet(head, t1):
    pet = simulate_pet(head)
    change = sample_random_warp(pet.grid, 18.0, 2.5, np.random.default_rng(0))
    result = register_scans(resample(pet, change, onto=pet.grid), t1, model="deformable")
    assert compute_mean_distance(result.transform, FLAIR_POSE @ change) > 1
    assert result.verdict.status == "review"
    assert any("too blurred to check" in reason for reason in result.verdict.reasons)


def test_register_scans_mirrored_pet(head, t1):
    result = register_scans(simulate_pet(head), mirror_volume(t1), model="affine")
    assert (result.evidence.anatomy, result.verdict.status) == ("mirrored", "fail")


def test_register_scans_whole_head_to_template(real_data):
    """Mutual information alone puts this head's skull inside the template's brain."""
    template = downsample_volume(load_mni_template(), 1.5)
    t1 = read_image(real_data / "t1_flair/patient04/study1_T1W.nii.gz")
    result = register_scans(template, t1, model="affine")
    assert (result.evidence.anatomy, result.verdict.status) == ("different", "pass")
    assert result.transform.provenance.cross_subject
    assert result.registered.provenance.cross_subject
    # The template's brain is larger than this one, as it is than most.
    assert 0.7 < np.linalg.det(result.transform.matrix) < 0.9
    rescaled = result.transform @ Affine.from_linear(CENTRE, 1.2 * np.eye(3))
    assert check_transform(template, t1, rescaled).verdict.status == "fail"
