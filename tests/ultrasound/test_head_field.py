import numpy as np
import pytest

from bregma import Affine, Grid, Volume, Warp, resample
from bregma.ultrasound.field_extrapolation import find_field_support
from bregma.ultrasound.head_field import HeadField
from support import make_oblique_grid


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_head_field_equals_dense_evaluation(dtype):
    mri_grid = make_oblique_grid((60, 64, 56))
    values = np.random.default_rng(0).uniform(0, 1000, mri_grid.shape).astype(dtype)
    mri, tracking = Volume(values, mri_grid), Affine.rigid((3, -2, 4), (2, 1, -3), mri_grid.centre)
    sag_grid = Grid.from_centre(15, 2.0, mri_grid.centre + 5)
    distances = np.linalg.norm(sag_grid.compute_points() - sag_grid.centre, axis=-1)
    sag = Warp(np.maximum(1 - distances / 11, 0)[..., None] * (0, 2, -4), sag_grid)
    onto = Grid(mri_grid.shape, tracking.inverse().matrix @ mri_grid.affine)
    sweep_points = sag_grid.centre[None]

    support = find_field_support(sag, sweep_points)
    field = HeadField.from_transform(tracking @ sag, support, onto, sweep_points)
    expected = (tracking @ sag).to_warp(field.grid)
    assert field.local.grid.size < field.grid.size / 2
    np.testing.assert_allclose(field.to_warp().vectors, expected.vectors, atol=1e-4)
    np.testing.assert_allclose(
        field.resample_mri(mri, onto).data,
        resample(mri, expected, onto=onto, antialias=False).data,
        atol=0.1,
    )
