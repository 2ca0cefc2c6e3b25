import numpy as np
import pytest

from bregma.geometry import IDENTITY, Affine, Grid, Points, Warp
from bregma.measure.jacobian import compute_jacobian_determinants, compute_jacobian_statistics
from bregma.measure.landmarks import compute_landmark_error
from shapes import make_ellipsoid
from support import make_oblique_grid


def test_compute_jacobian_determinants_oblique_grid():
    grid = make_oblique_grid()
    x = grid.compute_points()[..., 0]
    vectors = np.stack([0.01 * x**2, 0 * x, 0.3 * x], axis=-1)
    actual = compute_jacobian_determinants(Warp(vectors, grid, Affine(np.diag([1, 2, 1, 1]))))
    inner = np.s_[1:-1, 1:-1, 1:-1]
    np.testing.assert_allclose(actual[inner], 2 * (1 + 0.02 * x[inner]), atol=1e-4)


def test_compute_jacobian_statistics_piecewise_linear_field():
    grid = Grid.from_centre((201, 4, 4), 1.0)
    x = grid.compute_points()[..., 0]
    slopes = np.select([x < -50, x < 25], [-1.0, 1.0], np.e)
    vectors = np.stack([np.cumsum(slopes - 1, axis=0), 0 * x, 0 * x], axis=-1)
    measured = compute_jacobian_statistics(Warp(vectors, grid))
    assert measured.folding_percent == pytest.approx(25, abs=0.6)
    assert measured.sd_log_jacobian == pytest.approx(0.5, abs=0.01)


def test_compute_landmark_error_near_and_far_from_lesion():
    moving = np.array([[20.0, 0, 0], [0, 22, 0], [0, 0, 40], [50, 0, 0]])
    fixed = moving + np.outer([1, 2, 3, 6], [0, 1, 0])
    lesion = make_ellipsoid(Grid.from_centre(30, 1.0), 10)
    error = compute_landmark_error(IDENTITY, Points(fixed), Points(moving), lesion)
    assert (error.tre_mm, error.near_mm, error.far_mm) == (3, 1.5, 4.5)
    assert (error.tre30_mm, error.without_mean_offset_mm) == pytest.approx((3.3, 1.5))
