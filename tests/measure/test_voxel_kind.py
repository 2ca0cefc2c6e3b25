import numpy as np
import pytest

from bregma import Grid, Volume, read_image
from bregma.measure.voxel_kind import classify_voxels
from support import make_texture

GRID = Grid.from_centre(40, 1)
SCAN = np.rint(make_texture(GRID).data).astype(np.int16)


def classify_array(data):
    return classify_voxels(Volume(data, Grid.from_centre(data.shape, 1)))


def upsample_nearest(data, factor):
    return np.kron(data, np.ones((factor,) * 3, data.dtype))


@pytest.mark.parametrize("in_mask", [False, True])
def test_classify_voxels_single_voxel_contacts(in_mask):
    data = np.zeros(GRID.shape, np.int16)
    data[5:35, 5:35, 5:35] = 100 * in_mask
    data[8:32:3, 10:30:4, 20] = np.arange(1, 41).reshape(8, 5)
    assert classify_array(data) == "labels"


@pytest.mark.parametrize("factor", [1, 2, 4])
def test_classify_voxels_upsampled_integer_scan(factor):
    assert classify_array(upsample_nearest(SCAN[::2, ::2, ::2], factor)) == "image"


def test_classify_voxels_wide_integer_range():
    assert classify_array(np.random.default_rng(0).integers(2**30, size=(80, 80, 80))) == "image"


def test_classify_voxels_partial_volume_map():
    distance = np.linalg.norm(GRID.compute_points() + 0.17, axis=-1)
    assert classify_array(np.rint(255 * np.clip((14 - distance) / 2, 0, 1))) == "image"


def test_classify_voxels_thick_slice_parcellation(real_data):
    labels = read_image(real_data / "freesurfer/mri/aparc+aseg.mgz").data[:, ::3]
    assert classify_array(labels * (labels > 1000)) == "labels"
