import numpy as np
import pytest

from bregma.ultrasound.coverage import estimate_unobserved_sag

POINTS = np.random.default_rng(0).uniform((-25, -25, -60), (25, 25, 0), (4000, 3))
PROBE = np.zeros(3)
SAG = np.exp(-(POINTS**2).sum(axis=1, keepdims=True) / (2 * 35**2)) * (0, 0, 8)


@pytest.mark.parametrize(
    "is_covered",
    [POINTS[:, 2] > -20, POINTS[:, 2] < -40, POINTS[:, 0] > 0],
    ids=["shallow", "deep", "lateral"],
)
def test_estimate_unobserved_sag_equals_error_of_constant_extrapolation(is_covered):
    expected_mm = np.linalg.norm(SAG[is_covered].mean(axis=0) - SAG.mean(axis=0))
    estimate_mm = estimate_unobserved_sag(POINTS, SAG, is_covered, PROBE)
    assert estimate_mm == pytest.approx(expected_mm, abs=0.01)


def test_estimate_unobserved_sag_without_displacement():
    """A shallow part without a shift rules sag out, and a deep one does not."""
    shallow_mm, deep_mm = (
        estimate_unobserved_sag(POINTS, 0 * SAG, is_covered, PROBE)
        for is_covered in (POINTS[:, 2] > -20, POINTS[:, 2] < -40)
    )
    assert shallow_mm == 0
    assert deep_mm > 1
