import numpy as np
import pytest

from bregma.geometry import Affine, Grid, Volume, aligned_resampling, sample_volume
from bregma.geometry.aligned_resampling import resample_aligned

GRID = Grid.from_centre((9, 12, 7), Affine.rigid((10, 20, 30)).matrix[:3, :3] * (1, 1.2, 2))
VALUES = np.random.default_rng(0).integers(1, 9, GRID.shape).astype(np.int16)
COPY = [[0, -1, 0, 10], [0, 0, 2, -3], [1, 0, 0, 1], [0, 0, 0, 1]]
SCALING = [[0, -0.7, 0, 9.1], [0, 0, 1.4, -0.3], [0.6, 0, 0, -1], [0, 0, 0, 1]]
SHAPE = (14, 15, 10)


@pytest.fixture(autouse=True)
def allow_small_grids(monkeypatch):
    monkeypatch.setattr(aligned_resampling, "_MIN_VOXEL_COUNT", 0)


@pytest.mark.parametrize(
    ("matrix", "interpolation", "offset"),
    [(COPY, name, 0) for name in ("nearest", "label", "linear", "cubic")]
    + [(SCALING, name, offset) for name in ("linear", "cubic") for offset in (0, 1e7)],
)
def test_resample_aligned_matches_pointwise_interpolation(matrix, interpolation, offset):
    volume, points = (
        Volume(VALUES + offset, GRID),
        Grid(SHAPE, GRID.affine @ matrix).compute_points(),
    )
    expected = sample_volume(volume, points, interpolation, fill=-1)
    result = resample_aligned(volume, np.array(matrix, float), SHAPE, interpolation, -1)
    assert result.dtype == expected.dtype
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("values", "matrix", "interpolation"),
    [
        (VALUES, Affine.rigid((0.05, 0, 0)).matrix, "linear"),
        (VALUES, SCALING, "label"),
        (np.where(VALUES == 1, np.nan, VALUES), COPY, "linear"),
    ],
)
def test_resample_aligned_declines_other_cases(values, matrix, interpolation):
    volume = Volume(values, GRID)
    assert resample_aligned(volume, np.array(matrix, float), SHAPE, interpolation, 0) is None
