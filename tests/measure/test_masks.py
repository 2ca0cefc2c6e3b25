import json
from dataclasses import asdict

import numpy as np
import pytest
import SimpleITK as sitk

from bregma.geometry import Grid, Volume
from bregma.measure.masks import describe_mask
from shapes import BRAIN_RADII, make_ellipsoid, make_simple_head
from support import LAYOUTS, apply_layout, make_oblique_grid, to_sitk

GRID = make_oblique_grid((96, 84, 60), (2.2, 2.6, 3.4))


@pytest.fixture(scope="module")
def head():
    return make_simple_head(GRID)


def test_describe_mask_volume_and_centroid_match_simpleitk(head):
    mask = make_ellipsoid(GRID, (40, 55, 30), (10, -5, 20))
    actual = describe_mask(mask, head)
    reference = sitk.LabelShapeStatisticsImageFilter()
    reference.Execute(to_sitk(mask))
    assert actual.volume_ml == pytest.approx(4 / 3 * np.pi * 40 * 55 * 30 / 1000, rel=0.005)
    assert actual.volume_ml == pytest.approx(reference.GetPhysicalSize(1) / 1000)
    assert actual.centroid_ras_mm == pytest.approx(
        np.multiply(reference.GetCentroid(1), (-1, -1, 1))
    )
    half_diagonal = np.linalg.norm((96 * 2.2, 84 * 2.6, 60 * 3.4)) / 2
    expected = np.linalg.norm((5, 3, 8)) / half_diagonal
    assert actual.centroid_offset_fraction == pytest.approx(expected, rel=0.01)


def test_describe_mask_intensity_ramp():
    grid = Grid.from_centre((200, 20, 20), (1, 2, 3))
    x = grid.compute_points()[..., 0]
    actual = describe_mask(Volume(x > 0, grid), Volume(x + 500, grid))
    # The means of t² over the upper and lower halves of 0..1 are 7/12 and 1/12.
    assert actual.intensity_ratio == pytest.approx(7, rel=0.1)
    assert actual.boundary_gradient_ratio == pytest.approx(1, rel=0.04)


def test_describe_mask_gradient_ratio_matches_simpleitk(head):
    mask = make_ellipsoid(GRID, BRAIN_RADII)
    low, high = np.percentile(head.data, (1.5, 99))
    clipped = to_sitk(head.with_data(np.clip(head.data, low, high)))
    gradient = sitk.GetArrayFromImage(sitk.GradientMagnitude(clipped))
    boundary = sitk.GetArrayFromImage(sitk.BinaryContour(to_sitk(mask))) > 0
    expected = gradient[boundary].mean() / gradient.mean()
    assert describe_mask(mask, head).boundary_gradient_ratio == pytest.approx(expected, rel=0.02)


def test_describe_mask_misaligned_mask(head):
    aligned = describe_mask(make_ellipsoid(GRID, BRAIN_RADII), head)
    misaligned = describe_mask(make_ellipsoid(GRID, BRAIN_RADII, (30, 0, 0)), head)
    assert aligned.peripheral_fraction == aligned.outside_head_fraction == 0
    assert misaligned.peripheral_fraction > 0.04
    assert misaligned.outside_head_fraction > 0.04
    assert misaligned.intensity_ratio < aligned.intensity_ratio
    assert misaligned.boundary_gradient_ratio < aligned.boundary_gradient_ratio


def test_describe_mask_inferior_tail_on_oblique_grid(head):
    x, y, z = np.moveaxis(GRID.compute_points(), -1, 0)
    body = (np.hypot(x, y) < 50) & (np.abs(z) < 25)
    stalk = (np.hypot(x, y) < 15) & (np.abs(z) < 70)
    below, above = (Volume(body | (stalk & side), GRID) for side in (z < 0, z > 0))
    expected = 15**2 * 45 / (15**2 * 45 + 50**2 * 50)
    assert describe_mask(below, head).inferior_tail_fraction == pytest.approx(expected, abs=0.01)
    assert describe_mask(above, head).inferior_tail_fraction < 0.005


def test_describe_mask_is_layout_and_scale_invariant(head):
    mask = make_ellipsoid(GRID, BRAIN_RADII, (12, 0, 0))
    expected = asdict(describe_mask(mask, head))
    rescaled = head.with_data(head.data * 3 - 5000)
    actual = asdict(
        describe_mask(apply_layout(mask, LAYOUTS[13]), apply_layout(rescaled, LAYOUTS[30]))
    )
    for name, value in expected.items():
        assert actual[name] == pytest.approx(value, rel=1e-3), name


def test_describe_mask_ignores_missing_voxels(head):
    mask, data = make_ellipsoid(GRID, BRAIN_RADII), head.data.copy()
    data[::9, ::7, ::5] = np.nan
    data[40, 40, 31] = np.inf
    expected, actual = describe_mask(mask, head), describe_mask(mask, head.with_data(data))
    assert actual.intensity_ratio == pytest.approx(expected.intensity_ratio, rel=0.01)
    assert actual.boundary_gradient_ratio == pytest.approx(
        expected.boundary_gradient_ratio, rel=0.01
    )


def test_describe_mask_undefined_metrics_have_reasons(head):
    brain = make_ellipsoid(GRID, BRAIN_RADII)
    cases = {
        "no voxel within": describe_mask(make_ellipsoid(GRID, 5, (900, 0, 0)), head),
        "outside the mask": describe_mask(brain.with_data(np.ones(GRID.shape)), head),
        "percentiles are equal": describe_mask(brain, brain),
    }
    for reason, actual in cases.items():
        record = json.loads(json.dumps(asdict(actual), allow_nan=False))
        assert reason in actual.unavailable["intensity_ratio"]
        assert {name for name, value in record.items() if value is None} == set(actual.unavailable)
