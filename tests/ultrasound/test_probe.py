import numpy as np
import pytest

from bregma.ultrasound.sweep import analyse_sweep
from sweeps import PROBE, compute_distances, create_sector_sweep

SECTOR = create_sector_sweep(1.0)
HEIGHTS = SECTOR.grid.compute_points()[..., 2]


@pytest.mark.parametrize("bone_echo", [1, 6])
def test_analyse_sweep_finds_probe_despite_brighter_bone(bone_echo):
    is_bone = compute_distances(SECTOR.grid, (12, 0, -20)) < 14
    gain = np.select([HEIGHTS > 20, is_bone], [3, bone_echo], 1)
    sweep = analyse_sweep(SECTOR.with_data(SECTOR.data * gain))
    assert np.linalg.norm(sweep.probe - PROBE) < 4
    heights = sweep.near_field.grid.to_world(np.argwhere(sweep.near_field.data))[:, 2]
    assert np.count_nonzero(heights > 20) > 400
    assert heights.min() > -10


def test_analyse_sweep_finds_probe_from_attenuation_alone():
    sweep = analyse_sweep(SECTOR.with_data(SECTOR.data * np.exp(HEIGHTS / 40)))
    assert np.linalg.norm(sweep.probe - PROBE) < 6
