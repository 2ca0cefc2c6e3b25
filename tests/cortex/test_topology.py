import numpy as np
import pytest
from scipy import ndimage

from bregma.cortex.topology import correct_topology
from bregma.geometry import Grid, Volume
from bregma.geometry.meshes.isosurface import extract_isosurface
from bregma.geometry.meshes.shape import compute_euler_characteristic


def compute_mask_euler_number(mask):
    padded = np.pad(mask, 1) - 0.5
    return compute_euler_characteristic(
        extract_isosurface(Volume(padded, Grid.from_centre(padded.shape, 1)))
    )


@pytest.mark.parametrize("seed", range(4))
def test_correct_topology_random_level_set_has_genus_zero(seed):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(30,) * 3), seed / 2)
    level_set = noise / noise.std() / 2
    corrected = correct_topology(level_set)
    assert compute_mask_euler_number(level_set > 0) != 2
    assert compute_mask_euler_number(corrected) == 2
    assert (corrected == (level_set > 0)).mean() > 0.7


def test_correct_topology_fills_tunnel_and_cuts_handle():
    expected = np.zeros((40, 30, 30), bool)
    expected[4:36, 4:26, 4:9] = expected[8:11, 4:26, 4:26] = expected[28:31, 4:26, 4:26] = True
    damaged = expected.copy()
    damaged[8:11, 10, 18] = False
    damaged[11:28, 20, 22] = True
    corrected = correct_topology(damaged - 0.5)
    assert compute_mask_euler_number(corrected) == 2
    assert (expected & ~corrected).sum() <= 2
    assert not corrected[11:28, 20, 22].all()
    assert not (corrected & ~expected & ~damaged).any()
