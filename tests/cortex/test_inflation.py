import numpy as np
import pytest

from bregma.cortex.inflation import HEIGHTS, Inflation
from bregma.geometry import Volume
from cortex_support import GRID, build_sphere_mesh, build_sulcus_mesh

POINTS = GRID.compute_points().reshape(-1, 3)


def test_inflation_sphere_has_known_heights_and_shells():
    inflation = Inflation(build_sphere_mesh(20), GRID)
    band = inflation.band
    assert band.heights == pytest.approx(np.linalg.norm(POINTS[band.voxels], axis=1) - 20, abs=0.05)
    radii = np.linalg.norm(inflation.shells, axis=-1)
    assert np.abs(radii - 20 - HEIGHTS)[:, 1:-1].max() < 0.2
    inner = band.select_voxels(np.abs(band.heights) < 6)
    assert np.abs(inner.deflate_image(inflation.shells) - POINTS[inner.voxels]).max() < 0.3


def test_inflation_shells_and_smoothing_do_not_cross_sulcus():
    white = build_sulcus_mesh()
    inflation = Inflation(white, GRID)
    x, y, z = white.vertices.T
    left_bank = (np.abs(x + 3) < 0.3) & (np.abs(y) < 5) & (np.abs(z - 12) < 2)
    assert inflation.shells[left_bank, :, 0].max() < 0.5

    x, y, z = POINTS.T
    source_mask = (x < -1) & (x > -4) & (np.abs(y) < 4) & (np.abs(z - 12) < 3)
    smoothed = np.zeros(GRID.size)
    smoothed[inflation.band.voxels] = inflation.smooth(
        Volume(source_mask.reshape(GRID.shape), GRID), 3.0
    )
    smoothed = smoothed.reshape(GRID.shape)
    assert smoothed[source_mask.reshape(GRID.shape)].mean() > 0.2
    assert smoothed[source_mask.reshape(GRID.shape)[::-1]].mean() < 0.02
