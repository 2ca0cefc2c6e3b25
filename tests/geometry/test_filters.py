import tracemalloc

import numpy as np
from scipy import ndimage

from bregma.geometry import Volume, filters
from bregma.geometry.filters import downsample_volume, gaussian_filter_mm, gaussian_filter_voxels
from bregma.geometry.morphology import (
    compute_distance_map,
    dilate_mask,
    erode_mask,
    fill_from_nearest,
)
from support import make_oblique_grid, make_texture

GRID = make_oblique_grid((40, 44, 30))


def test_gaussian_filter_mm_matches_scipy_in_interior():
    volume = make_texture(GRID, sigma=0.5)
    expected = ndimage.gaussian_filter(volume.data, 2.1 / GRID.spacing)
    inner = np.s_[8:-8, 8:-8, 8:-8]
    np.testing.assert_allclose(
        gaussian_filter_mm(volume, 2.1).data[inner], expected[inner], atol=0.3
    )


def test_gaussian_filter_voxels_independent_channels():
    channels = np.stack([make_texture(GRID, seed).data for seed in range(3)], axis=-1)
    np.testing.assert_allclose(
        gaussian_filter_voxels(channels, 1.5)[..., 1],
        gaussian_filter_voxels(channels[..., 1], 1.5),
        rtol=1e-5,
    )


def test_gaussian_filter_voxels_on_slice_matches_scipy_in_interior():
    data = make_texture(GRID, sigma=0.5).data[:, :, 7:8]
    expected = ndimage.gaussian_filter(data, (2.0, 2.0, 0), truncate=3)
    actual = gaussian_filter_voxels(data, 2.0)
    np.testing.assert_allclose(actual[6:-6, 6:-6], expected[6:-6, 6:-6], atol=1e-4 * np.ptp(data))


def test_downsample_volume_preserves_world_positions():
    downsampled = downsample_volume(Volume(GRID.compute_points()[..., 1], GRID), 3.0)
    inner = np.s_[2:-2, 2:-2, 2:-2]
    np.testing.assert_allclose(downsampled.grid.spacing, 3)
    np.testing.assert_allclose(
        downsampled.data[inner], downsampled.grid.compute_points()[inner][..., 1], atol=0.04
    )


def test_downsample_volume_ignores_missing_voxels():
    data = np.full(GRID.shape, 7.0)
    data[::3, ::3, ::3] = np.nan
    np.testing.assert_allclose(downsample_volume(Volume(data, GRID), 4.0).data, 7, rtol=1e-5)


def test_compute_distance_map_matches_scipy():
    mask = Volume(make_texture(GRID).data > 150, GRID)
    outside = ndimage.distance_transform_edt(~mask.data, GRID.spacing)
    inside = ndimage.distance_transform_edt(mask.data, GRID.spacing)
    np.testing.assert_allclose(compute_distance_map(mask), outside, atol=1e-4)
    np.testing.assert_array_equal(dilate_mask(mask, 2.5).data, outside <= 2.5)
    np.testing.assert_array_equal(erode_mask(mask, 1.5).data, inside > 1.5)
    sources = fill_from_nearest(GRID.compute_points(), mask.data, GRID.spacing)
    np.testing.assert_allclose(
        np.linalg.norm(sources - GRID.compute_points(), axis=-1), outside, atol=1e-3
    )


def test_downsample_volume_in_slabs_matches_whole_without_float_copy(monkeypatch):
    grid = make_oblique_grid((200, 44, 30))
    volume = Volume(np.random.default_rng(0).integers(0, 999, grid.shape, np.int16), grid)
    spacing = grid.spacing * (2.3, 2, 1)
    expected = downsample_volume(volume, spacing)
    monkeypatch.setattr(filters, "_MAX_WHOLE_SIZE", 0)
    monkeypatch.setattr(filters, "_SLAB_SIZE", grid.size // 20)
    tracemalloc.start()
    result = downsample_volume(volume, spacing)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(result.data, expected.data, rtol=1e-6)
    assert peak_bytes < grid.size * np.float32().itemsize
