import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from bregma import Grid, Volume
from bregma.ultrasound.discontinuity import measure_discontinuity

GRID = Grid.from_centre((80, 70, 90), (0.5, 0.6, 0.45))
HEIGHTS = GRID.compute_points() @ np.array([2, -1, 2]) / 3


def create_speckle(seed):
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=GRID.shape), 1.3)
    return (noise / noise.std()).astype(np.float32)


def test_measure_discontinuity_oblique_jump():
    data = np.where(HEIGHTS > 5, create_speckle(0), create_speckle(1))
    assert measure_discontinuity(Volume(data, GRID)) > 0.8


@pytest.mark.parametrize(
    "anatomy",
    [0, 4 * np.exp(-((HEIGHTS - 5) ** 2)), 3 * (HEIGHTS > 5)],
    ids=["none", "sheet", "step"],
)
def test_measure_discontinuity_flat_anatomy(anatomy):
    data = (create_speckle(0) + anatomy).astype(np.float32)
    assert measure_discontinuity(Volume(data, GRID)) < 0.3


@pytest.mark.parametrize("value", [1.0, np.nan])
@pytest.mark.parametrize("shape", [(30, 30, 30), (30, 30, 2)])
def test_measure_discontinuity_no_structure(value, shape):
    volume = Volume(np.full(shape, value, np.float32), Grid.from_centre(shape, 0.5))
    assert measure_discontinuity(volume) == 0
