import numpy as np
import pytest
from skimage.metrics import structural_similarity

from bregma.measure.cortical import (
    compute_mean_closest_distance,
    compute_ssim_map,
    compute_tissue_agreement,
    extract_fold_curves,
)
from cortex_support import GRID, build_sulcus_mesh
from support import make_texture


def test_compute_ssim_map_matches_scikit_image():
    first = make_texture(GRID).data / 100
    second = 0.7 * first + 0.3 * make_texture(GRID, seed=1).data / 100
    options = {"gaussian_weights": True, "use_sample_covariance": False, "full": True}
    expected = structural_similarity(first, second, data_range=2, **options)[1]
    inner = (slice(6, -6),) * 3
    assert np.abs(compute_ssim_map(first, second) - expected)[inner].mean() < 0.005


def test_compute_tissue_agreement_shifted_layers():
    fixed = np.repeat([0.0, 1.0, 2.0], (8, 4, 8))[:, None, None] * np.ones((20, 8, 8))
    shifted = np.concatenate([fixed[:1], fixed[:-1]])
    actual = compute_tissue_agreement(fixed, shifted, np.ones(fixed.shape, bool))
    assert (actual.grey_dice, actual.white_dice) == pytest.approx((3 / 4, 14 / 15))


def test_extract_fold_curves_follows_sulcal_fundus():
    mesh = build_sulcus_mesh()
    in_sulcus = np.linalg.norm(mesh.vertices, axis=1) < 18
    curve = extract_fold_curves(mesh, in_sulcus, sulcal=True)
    fundus = np.linspace((0, -16, -3), (0, 16, -3), 100)
    assert compute_mean_closest_distance(curve, fundus) < 1.6
    assert compute_mean_closest_distance(np.add(curve, (0, 0, 9)), fundus) > 7
