import sys

import numpy as np
import pytest

from bregma.errors import InputError
from bregma.measure.similarity import (
    compute_lpips,
    compute_similarity_metrics,
    compute_spacing_sensitivity,
    compute_uncertainty_metrics,
)

REFERENCE = np.random.default_rng(0).choice([100.0, 300.0], (40, 40, 12))
MASK = np.zeros(REFERENCE.shape, bool)
MASK[10:30, 10:30, 2:10] = True


def test_compute_similarity_metrics_known_error():
    actual = compute_similarity_metrics(200 + 0.8 * (REFERENCE - 200), REFERENCE, MASK)
    assert (actual.psnr_db, actual.mae, actual.ncc) == pytest.approx((20, 0.1, 1))


def test_compute_similarity_metrics_background_inflates_slice_ssim():
    actual = compute_similarity_metrics(
        np.random.default_rng(1).permutation(REFERENCE), REFERENCE, MASK
    )
    assert actual.ssim > 0.6 and actual.ssim_inside < 0.3 and abs(actual.ncc) < 0.1


def test_compute_uncertainty_metrics_oracle_and_constant_confidence():
    error = np.random.default_rng(2).random(20_000)
    oracle, constant = (
        compute_uncertainty_metrics(-error, error),
        compute_uncertainty_metrics(np.ones_like(error), error),
    )
    assert (oracle.spearman, oracle.ause) == pytest.approx((1, 0))
    assert (constant.spearman, constant.ause) == pytest.approx((0, 0.25), abs=0.01)


def test_compute_spacing_sensitivity_ignores_outlier():
    spacings = [(0.5, 0.5, 0.5 * np.exp(d)) for d in range(5)]
    assert compute_spacing_sensitivity(spacings, [15, 14.7, 5, 14.1, 13.8]) == pytest.approx(
        0.3, abs=0.01
    )


def test_compute_lpips_missing_dependency(monkeypatch):
    monkeypatch.setitem(sys.modules, "lpips", None)
    with pytest.raises(InputError, match=r"bregma\[lpips\]"):
        compute_lpips(REFERENCE, REFERENCE, MASK)
