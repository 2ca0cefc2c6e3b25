import numpy as np
import pytest

from bregma.geometry import Grid, Volume, sample_volume
from bregma.simulation.scanner import Scanner, simulate_scan


def test_simulate_scan_keeps_world_coordinates_and_adds_dura():
    grid = Grid.from_centre(56, (-1, 1, 1), (5, -3, 8))
    points = grid.compute_points() - grid.centre
    levels = np.where(points[..., 0] > 5, 50.0, 100.0) * (np.linalg.norm(points, axis=-1) < 22)
    t1 = Volume(levels, grid)
    scanner = Scanner(
        2.0, spacing_mm=(1, 1.3, 1), noise_sd=0, bias_sd=0, dura_level=0.6, margin_mm=3
    )
    scan = simulate_scan(t1, scanner, np.random.default_rng(0))
    values = sample_volume(scan, grid.centre + np.array([(12, 0, 0), (-12, 0, 0)]))
    assert values == pytest.approx([250, 1000], rel=0.02)
    assert scan.grid.spacing == pytest.approx((1, 1.3, 1))
    exterior = scan.data[np.linalg.norm(scan.grid.compute_points() - grid.centre, axis=-1) > 23]
    assert 400 < np.percentile(exterior[exterior > 0], 75) < 900
