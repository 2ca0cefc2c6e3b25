import numpy as np
import pytest
from scipy.special import expit

from bregma import read_image, resample_labels
from bregma.measure.agreement import compute_dice
from bregma.simulation.open_cavity import carve_open_cavity
from bregma.synthesis.confidence import compute_input_quality
from bregma.ultrasound.cavity_segmentation import segment_resection_cavity
from bregma.ultrasound.normalisation import NormalisedUltrasound
from bregma.ultrasound.sweep import analyse_sweep
from sweeps import APEX, PROBE, compute_distances, create_sector_sweep

TISSUE = create_sector_sweep()
X, Y, Z = np.moveaxis(TISSUE.grid.compute_points(), -1, 0)
RADIUS = compute_distances(TISSUE.grid, (0, 0, 3))
BEAM = np.hypot(X - 5 * (APEX[2] - Z) / 45, Y) < 5 * (APEX[2] - Z) / 45


def segment_phantom(brightness, csf_fraction=0.0, noise=0.0):
    ultrasound = NormalisedUltrasound(
        TISSUE.with_data((TISSUE.data * brightness + noise).astype("f4")), PROBE
    )
    return segment_resection_cavity(ultrasound, TISSUE.with_data(np.zeros_like(X) + csf_fraction))


@pytest.mark.parametrize("level", [0.0, 0.3])
@pytest.mark.parametrize("height", [3, 17])
def test_segment_resection_cavity_enclosed_or_open_to_probe(level, height):
    cavity = (compute_distances(TISSUE.grid, (0, 0, height)) < 8) & np.isfinite(TISSUE.data)
    assert compute_dice(segment_phantom(np.where(cavity, level, 1)).cavity.data, cavity) > 0.9


@pytest.mark.parametrize("rim_echo", [0.6, 1.8])
def test_segment_resection_cavity_excludes_residual_tumour_and_blood(rim_echo):
    cavity, rim = RADIUS < 9, (RADIUS >= 9) & (RADIUS < 12)
    blood, artefact = cavity & (Z < -2), (np.hypot(X, Y) < 9) & (Z < 0) & (RADIUS < 16)
    brightness = np.select([blood, cavity, artefact, rim], [1.3, 0.1, 2.5, rim_echo], 1)
    actual = segment_phantom(brightness, 0.4 * (RADIUS < 12)).cavity.data
    assert actual[rim].mean() < 0.02
    assert actual[blood].mean() < 0.1
    assert compute_dice(actual, cavity) > 0.85


@pytest.mark.parametrize("noise_at_depth", [0, 1])
def test_segment_resection_cavity_marks_shadow_uncertain(noise_at_depth):
    shadow = BEAM & (Z < 14)
    segmentation = segment_phantom(
        np.where(shadow, 0.1, 1), noise=noise_at_depth * ((22 - Z) / 44) ** 3
    )
    assert segmentation.volume_ml == 0
    assert segmentation.uncertain.data[shadow & (Z > 0)].mean() > 0.6


def test_segment_resection_cavity_excludes_adjacent_shadow():
    cavity, shadow = compute_distances(TISSUE.grid, (-6, 0, 3)) < 8, BEAM & (Z < 14)
    actual = segment_phantom(np.where(cavity | shadow, 0.1, 1)).cavity.data
    assert actual[cavity].mean() > 0.8
    assert actual[shadow & (Z < -8)].mean() < 0.02


def test_segment_resection_cavity_excludes_wall_in_bubble_shadow():
    cavity, rim = RADIUS < 9, (RADIUS >= 9) & (RADIUS < 12)
    shadow = (np.hypot(X - 7 * (APEX[2] - Z) / 48, Y) < 2.2) & (Z < 7)
    actual = segment_phantom(np.where(cavity | shadow, 0.1, np.where(rim, 1.5, 1))).extent.data
    assert actual[cavity & ~shadow].mean() > 0.98
    assert actual[rim & shadow].mean() < 0.5  # 0.83 of it is within reach of the region growing.


@pytest.mark.parametrize("misregistered_mm", [0, 2.5])
def test_segment_resection_cavity_ignores_preoperative_csf(misregistered_mm):
    in_mri = compute_distances(TISSUE.grid, (misregistered_mm, 0, 3)) < 8
    assert segment_phantom(np.where(RADIUS < 8, 0.1, 1), 0.9 * in_mri).volume_ml == 0


def test_segment_resection_cavity_excludes_thin_tissue_at_side_of_sweep():
    cavity = compute_distances(TISSUE.grid, (8.5, 0, 2)) < 8.5
    actual = segment_phantom(np.where(cavity, 0.1, 1)).cavity.data
    assert compute_dice(actual, cavity) > 0.9
    assert not actual[compute_distances(TISSUE.grid, (8.5, 0, 2)) > 9.3].any()


def test_segment_resection_cavity_missing_mri():
    assert segment_phantom(np.where(RADIUS < 8, 0.1, 1), np.nan).volume_ml == 0


def test_compute_input_quality_acoustic_shadow():
    shadow, inside = BEAM & (Z < 14), np.isfinite(TISSUE.data)
    quality = compute_input_quality(
        NormalisedUltrasound(TISSUE.with_data(TISSUE.data * (1 - 0.9 * shadow)), PROBE)
    ).data
    assert (quality[shadow & inside] < 0.5).mean() > 0.95
    assert quality[RADIUS < 10][~shadow[RADIUS < 10]].mean() > 0.6
    assert not quality[~inside].any()


def apply_grey_map(image, gamma, gain, black_fraction):
    values = np.clip(255 * gain * (image.data * 40 / 255) ** gamma, 0, 255)
    values = np.maximum(values - black_fraction * np.nanmedian(values), 0)
    return image.with_data((values / np.nanmedian(values)).astype("f4"))


@pytest.mark.parametrize("grey_map", [(0.5, 2, 0), (2.2, 0.5, 0), (1, 1, 0.5), (1.5, 3, 0.25)])
def test_segment_resection_cavity_excludes_hypoechoic_tissue_under_grey_map(grey_map):
    cavity = compute_distances(TISSUE.grid, (-8, 0, -6)) < 7
    hypoechoic = 1 - 0.5 * expit(7 - compute_distances(TISSUE.grid, (8, 0, 0)))
    image = TISSUE.with_data(TISSUE.data * np.where(cavity, 0.1, hypoechoic))
    ultrasound = NormalisedUltrasound(apply_grey_map(image, *grey_map), PROBE)
    actual = segment_resection_cavity(ultrasound, TISSUE.with_data(np.zeros_like(X))).cavity.data
    assert compute_dice(actual, cavity) > 0.9
    assert not actual[X > 1].any()


@pytest.mark.parametrize("grey_map", [(2.2, 1, 0), (1.5, 3, 0.5)])
def test_segment_resection_cavity_unoperated_sweep(real_data, grey_map):
    volume = read_image(real_data / "ultrasound/sweeps_only/Case5-US-before.nii.gz")
    ultrasound = NormalisedUltrasound.from_sweep(volume, analyse_sweep(volume), 0.5)
    image = apply_grey_map(ultrasound.image, *grey_map)
    tissue = image.with_data(np.zeros_like(image.data))
    segmentation = segment_resection_cavity(NormalisedUltrasound(image, ultrasound.probe), tissue)
    assert segmentation.volume_ml == 0


def test_segment_resection_cavity_open_with_zero_fluid():
    carved = carve_open_cavity(
        NormalisedUltrasound(TISSUE, PROBE), "bowl", "zero", np.random.default_rng(0)
    )
    volume = TISSUE.with_data(np.nan_to_num(carved.image.data) * (1 + 3 * (Z > 20.5)))
    ultrasound = NormalisedUltrasound.from_sweep(volume, analyse_sweep(volume), 0.5)
    cavity = segment_resection_cavity(ultrasound, TISSUE.with_data(np.zeros_like(X))).cavity
    actual = resample_labels(cavity, onto=TISSUE.grid).data
    assert compute_dice(actual, carved.cavity.data) > 0.85
    assert actual[carved.rim.data].mean() < 0.05


def test_segment_resection_cavity_excludes_region_that_was_always_dark():
    cyst, cavity = (compute_distances(TISSUE.grid, (x, 0, -5)) < 6 for x in (-9, 9))
    image = TISSUE.with_data(TISSUE.data * np.where(cyst | cavity, np.float32(0.1), 1))
    segmentation = segment_resection_cavity(
        NormalisedUltrasound(image, PROBE),
        TISSUE.with_data(np.zeros_like(X)),
        earlier_ranks=TISSUE.with_data(np.where(cyst, 0.02, 0.5)),
    )
    assert compute_dice(segmentation.cavity.data, cavity) > 0.9
    assert not segmentation.unverified.data.any()
