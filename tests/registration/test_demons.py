import numpy as np
import pytest

from bregma.errors import InputError
from bregma.geometry import IDENTITY, Affine, Grid, resample
from bregma.registration.demons import register_demons
from bregma.registration.demons_iteration import DemonsSolver
from support import (
    LAYOUTS,
    apply_layout,
    compute_mean_distance,
    make_oblique_grid,
    make_smooth_warp,
    make_texture,
)

LEVELS = ((3.0, 30), (1.5, 30))
START = Affine.rigid((5, -3, 8), (2, 1, -2))
MOVING = make_texture(Grid.from_centre(72, 1.5), sigma=1.5)
TRUTH = make_smooth_warp(Grid.from_centre(40, 3), amplitude=6, base=START)
FIXED = resample(MOVING, TRUTH, onto=make_oblique_grid((40, 44, 32), (1.3, 1.2, 1.6)))
POINTS = FIXED.grid.compute_points()[6:-6, 6:-6, 6:-6].reshape(-1, 3)


@pytest.mark.parametrize("metric", ["lncc", "ssd"])
def test_register_demons_known_deformation(metric):
    actual = register_demons(FIXED, MOVING, START, metric=metric, levels=LEVELS)
    assert compute_mean_distance(START, TRUTH, POINTS) > 1
    assert compute_mean_distance(actual, TRUTH, POINTS) < 0.25


def test_register_demons_bias_field_missing_voxels_and_layout():
    data = MOVING.data * np.linspace(30, 50, 72)[:, None, None] - 9000
    data[30:33, 30:33, 30:33] = np.nan
    fixed, moving = (
        apply_layout(FIXED, LAYOUTS[13]),
        apply_layout(MOVING.with_data(data), LAYOUTS[30]),
    )
    actual = register_demons(fixed, moving, START, levels=LEVELS)
    assert compute_mean_distance(actual, TRUTH, POINTS) < 0.3


def test_register_demons_unrelated_images_give_invertible_field():
    other = make_texture(MOVING.grid, seed=1)
    actual = register_demons(
        FIXED, other, IDENTITY, metric="ssd", levels=LEVELS, diffusion_sigma=0.3
    )
    derivatives = np.stack(
        np.gradient(actual(actual.grid.compute_points()), axis=(0, 1, 2)), axis=-1
    )
    assert np.linalg.det(derivatives).min() > 0
    errors = np.linalg.norm(actual.inverse()(actual(POINTS)) - POINTS, axis=1)
    assert np.percentile(errors, 99.9) < 0.1


def test_register_demons_no_overlap_raises():
    with pytest.raises(InputError, match="overlap"):
        register_demons(FIXED, MOVING, Affine.rigid(shift=(500, 0, 0)), levels=LEVELS)


@pytest.mark.parametrize("metric", ["lncc", "ssd"])
@pytest.mark.parametrize(("slope", "intercept"), [(1e-7, 0), (1, 1e10)])
def test_register_demons_extreme_intensity_scale(metric, slope, intercept):
    fixed, moving = (v.with_data(v.data.astype(float) * slope + intercept) for v in (FIXED, MOVING))
    actual = register_demons(fixed, moving, START, metric=metric, levels=LEVELS)
    assert compute_mean_distance(actual, TRUTH, POINTS) < 0.25


def test_register_demons_ignores_excluded_region():
    is_lesion = np.linalg.norm(MOVING.grid.compute_points() - TRUTH((5, -8, 12)), axis=-1) < 9
    moving = MOVING.with_data(np.where(is_lesion, np.roll(MOVING.data, 2, axis=0), MOVING.data))
    points = POINTS[np.linalg.norm(POINTS - (5, -8, 12), axis=1) < 12]
    included, excluded = (
        register_demons(FIXED, moving, START, excluded=mask, levels=LEVELS)
        for mask in (None, MOVING.with_data(is_lesion))
    )
    assert compute_mean_distance(included, TRUTH, points) > 1
    assert compute_mean_distance(excluded, TRUTH, points) < 0.6


def test_update_field_omits_excluded_voxels_from_local_statistics():
    fixed = MOVING.data[:24, :24, :24] / np.ptp(MOVING.data)
    radii = np.linalg.norm(np.indices(fixed.shape) - 12, axis=0)
    exclusion, fields = (radii < 6).astype(np.float32), []
    for offset in (0, 0.5):
        moving = np.roll(fixed, 1, axis=0) + np.float32(offset) * (radii < 4.5)
        fields.append(np.zeros((3, *fixed.shape), np.float32))
        solver = DemonsSolver(fixed, moving, np.ones_like(fixed), exclusion, "lncc", 1.0, 0.75)
        solver.update_field(fields[-1])
    assert fields[0][0].mean() > 0.3
    np.testing.assert_allclose(*fields, atol=0.02)
