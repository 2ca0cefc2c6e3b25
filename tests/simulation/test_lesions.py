import numpy as np
import pytest
from scipy import ndimage

from bregma.geometry import Grid, Volume
from bregma.simulation.lesions import Lesion, plant


def test_plant_makes_an_irregular_lesion_of_15_ml():
    grid = Grid.from_centre(36, 2.0)
    points = grid.compute_points()
    t1 = Volume(np.where(np.sin(np.pi * points[..., 0] / 4) > 0, 100.0, 65.0), grid)
    lesioned, mask = plant(t1, Lesion("thickened", (0, 0, 0), 15, 1, shape_seed=1))
    assert mask.compute_mask_ml() == pytest.approx(15, rel=0.01)
    assert ndimage.label(mask.data, np.ones((3, 3, 3)))[1] == 1
    assert np.linalg.norm(points[mask.data], axis=1).max() > 1.4 * 15.3  # A ball's radius.
    change = t1.data - lesioned.data
    assert change[mask.data].sum() > 0.8 * np.abs(change).sum() > 0
