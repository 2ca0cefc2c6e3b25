from itertools import product

import numpy as np
import pytest

from bregma.geometry import Grid, Warp
from bregma.measure.jacobian import compute_jacobian_determinants
from bregma.registration.unfolding import compute_cell_jacobians, unfold_field

GRID = Grid.from_centre((48, 24, 24), 1.0)
X = GRID.compute_points()[..., 0]


def compute_jacobians(vectors):
    return compute_jacobian_determinants(Warp(vectors, GRID))


@pytest.mark.parametrize("peak", [6, 30])
def test_unfold_field_removes_fold_and_keeps_frozen_and_distant_voxels(peak):
    squared = ((GRID.compute_points() - (12, 0, 0)) ** 2).sum(axis=-1, keepdims=True)
    vectors = (np.exp(-squared / 8) * (peak, 0, 0) + (0, 0.5, 0)).astype(np.float32)
    vectors[X > 19] = 0
    assert compute_jacobians(vectors).min() < 0
    actual = unfold_field(vectors, compute_jacobians, 0.2, X > 19)
    assert compute_jacobians(actual)[X <= 19].min() >= 0.2
    assert not actual[X > 19].any()
    np.testing.assert_array_equal(actual[X < -15], vectors[X < -15])


def test_compute_cell_jacobians_matches_numpy_at_the_corners():
    vectors = np.random.default_rng(0).normal(0, 0.3, (4, 5, 21, 3))
    positions = vectors + np.stack(np.indices(vectors.shape[:3]), axis=-1)
    corners = []
    for a, b, c in product((slice(-1), slice(1, None)), repeat=3):
        x, y, z = (np.diff(positions, axis=axis) for axis in range(3))
        corners.append(np.linalg.det(np.stack([x[:, b, c], y[a, :, c], z[a, b]], axis=-1)))
    actual = compute_cell_jacobians(vectors)[:-1, :-1, :-1]
    np.testing.assert_allclose(actual, np.min(corners, axis=0), atol=1e-5)
