import numpy as np
import pytest
import SimpleITK as sitk

from bregma.geometry import Affine, Grid, Volume, resample, resample_labels, sample_volume
from support import (
    LAYOUTS,
    apply_layout,
    make_oblique_grid,
    make_smooth_warp,
    make_texture,
    to_sitk,
    to_sitk_affine,
)

TRANSFORM = Affine.rigid((8, -5, 11), (1.2, -2.1, 0.7), (5, -8, 12))


def resample_reference(volume, onto, method):
    reference = to_sitk(Volume(np.zeros(onto.shape), onto))
    resampled = sitk.Resample(to_sitk(volume), reference, to_sitk_affine(TRANSFORM), method)
    return sitk.GetArrayFromImage(resampled).T


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("nearest", sitk.sitkNearestNeighbor),
        ("linear", sitk.sitkLinear),
        ("cubic", sitk.sitkBSpline),
    ],
)
def test_resample_matches_simpleitk(name, method):
    volume, onto = (
        make_texture(make_oblique_grid()),
        make_oblique_grid((30, 30, 30), 1.1, (40, 3, -9)),
    )
    actual = resample(volume, TRANSFORM, onto=onto, interpolation=name)
    np.testing.assert_allclose(actual.data, resample_reference(volume, onto, method), atol=2e-3)


def test_resample_labels_matches_simpleitk_and_keeps_dtype():
    grid, onto = make_oblique_grid(), make_oblique_grid((30, 30, 30), 1.1, (40, 3, -9))
    labels = Volume(
        np.array([0, 7, 2035], np.int16)[np.digitize(make_texture(grid).data, (90, 110))], grid
    )
    actual = resample_labels(labels, TRANSFORM, onto=onto).data
    assert actual.dtype == np.int16
    assert (actual != resample_reference(labels, onto, sitk.sitkLabelLinear)).mean() < 1e-3


def test_resample_all_layouts():
    volume = make_texture(make_oblique_grid())
    for layout in LAYOUTS:
        stored = apply_layout(volume, layout)
        np.testing.assert_allclose(resample(stored, onto=volume.grid).data, volume.data, atol=1e-3)
        np.testing.assert_array_equal(stored.to_ras_layout().data, volume.data)
        assert stored.to_ras_layout().grid.matches(volume.grid)


def test_resample_antialiases_when_downsampling():
    stripes = Volume(np.indices((60, 12, 12))[0] % 2 * 100.0, Grid.from_centre((60, 12, 12), 1.0))
    coarse = stripes.grid.crop_to_box(np.s_[8:52:4, :, :])
    np.testing.assert_allclose(resample(stripes, onto=coarse).data, 50, atol=1)
    np.testing.assert_allclose(resample(stripes, onto=coarse, antialias=False).data, 0, atol=1e-3)


def test_resample_ramp_through_warp():
    grid = make_oblique_grid()
    ramp, warp = Volume(grid.compute_points()[..., 0], grid), make_smooth_warp(grid)
    inner = grid.crop_to_box(np.s_[4:-4, 4:-4, 4:-4])
    expected = warp(inner.compute_points())[..., 0]
    np.testing.assert_allclose(resample(ramp, warp, onto=inner).data, expected, atol=1e-3)


@pytest.mark.parametrize("interpolation", ["nearest", "linear", "cubic"])
def test_sample_volume_missing_voxels_do_not_propagate(interpolation):
    data = np.full((9, 9, 9), 5.0)
    data[4, 4, 4], data[2, 2, 2] = np.nan, np.inf
    volume = Volume(data, Grid((9, 9, 9), np.eye(4)))
    values = sample_volume(volume, [(4.6, 4, 4), (2, 2.7, 2), (20, 0, 0)], interpolation, fill=-1)
    np.testing.assert_allclose(values, [5, 5, -1], atol=1e-4)
