import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.distance import cdist

from bregma.errors import InputError
from bregma.geometry import Grid, Volume
from bregma.measure.agreement import compare_masks, compute_dice
from shapes import make_ellipsoid
from support import LAYOUTS, apply_layout, make_oblique_grid, to_sitk

GRID = make_oblique_grid((110, 90, 64), (0.8, 1.0, 1.4))
CENTRE = GRID.centre


def test_compare_masks_matches_simpleitk():
    first = make_ellipsoid(GRID, (25, 35, 20), CENTRE)
    second = make_ellipsoid(GRID, (27, 30, 22), np.add(CENTRE, (3, -2, 1)), (10, 0, 20))
    actual = compare_masks(first, apply_layout(second, LAYOUTS[21]))

    overlap = sitk.LabelOverlapMeasuresImageFilter()
    overlap.Execute(to_sitk(first), to_sitk(second))
    assert actual.dice == pytest.approx(overlap.GetDiceCoefficient())
    assert compute_dice(first.data, second.data) == pytest.approx(overlap.GetDiceCoefficient())
    assert actual.jaccard == pytest.approx(overlap.GetJaccardCoefficient())

    contours = [sitk.BinaryContour(to_sitk(mask)) for mask in (first, second)]
    hausdorff = sitk.HausdorffDistanceImageFilter()
    hausdorff.Execute(*contours)
    assert actual.hausdorff_mm == pytest.approx(hausdorff.GetHausdorffDistance(), abs=1e-4)
    directed = []
    for source, target in (contours, contours[::-1]):
        field = sitk.SignedMaurerDistanceMap(target, squaredDistance=False, useImageSpacing=True)
        directed.append(np.abs(sitk.GetArrayFromImage(field))[sitk.GetArrayFromImage(source) > 0])
    pooled = np.concatenate(directed)
    assert actual.assd_mm == pytest.approx(pooled.mean(), abs=1e-4)
    assert actual.hd95_mm == pytest.approx(max(np.percentile(d, 95) for d in directed), abs=1e-4)
    assert actual.surface_dice_2mm == pytest.approx((pooled <= 2.0001).mean())


def test_compare_masks_shifted_spheres():
    r, d = 30, 8
    actual = compare_masks(
        make_ellipsoid(GRID, r, CENTRE), make_ellipsoid(GRID, r, np.add(CENTRE, (d, 0, 0)))
    )
    sphere, lens = 4 / 3 * np.pi * r**3, np.pi * (4 * r + d) * (2 * r - d) ** 2 / 12
    assert actual.dice == pytest.approx(lens / sphere, abs=0.002)
    assert actual.only_first_ml == pytest.approx((sphere - lens) / 1000, rel=0.01)
    assert actual.centroid_shift_mm == pytest.approx(d, abs=0.03)
    assert actual.hausdorff_mm == pytest.approx(d, abs=0.7)
    assert actual.hd95_mm == pytest.approx(0.95 * d, abs=0.4)
    # Boundaries are a voxel thick, which brings them up to half a voxel closer.
    assert actual.assd_mm == pytest.approx(d / 2, abs=0.5)
    assert actual.axis_angle_degrees is actual.axis_displacement_mm is None
    assert "too round" in actual.unavailable["axis_angle_degrees"]


def test_compare_masks_nested_spheres():
    large, small = make_ellipsoid(GRID, 30, CENTRE), make_ellipsoid(GRID, 24, CENTRE)
    actual, reverse = compare_masks(large, small), compare_masks(small, large)
    assert actual.volume_difference_ml == pytest.approx(4.18879e-3 * (30**3 - 24**3), rel=0.005)
    expected = 2 * (30**3 - 24**3) / (30**3 + 24**3)
    assert actual.volume_difference_fraction == pytest.approx(expected, abs=0.003)
    assert reverse.volume_difference_fraction == -actual.volume_difference_fraction
    assert actual.only_second_ml == actual.surface_dice_2mm == 0
    assert actual.assd_mm == pytest.approx(6, abs=0.5)


@pytest.mark.parametrize("degrees", [(0, 0, 3), (12, -9, 0), (0, 81, 0), (0, 0, 170)])
def test_compare_masks_known_rotation(degrees):
    first, second = (
        make_ellipsoid(GRID, (30, 33, 27), CENTRE, rotation) for rotation in ((0, 0, 0), degrees)
    )
    angle = min(np.linalg.norm(degrees), 180 - np.linalg.norm(degrees))
    actual = compare_masks(first, second)
    assert actual.axis_angle_degrees == pytest.approx(angle, abs=0.5)
    # On a sphere the mean distance from an axis is pi / 4 of the radius.
    chord = 2 * np.sin(np.radians(actual.axis_angle_degrees) / 2) * 29.5 * np.pi / 4
    assert actual.axis_displacement_mm == pytest.approx(chord, rel=0.06)


def test_compare_masks_slice_order_is_layout_invariant():
    grid = Grid.from_centre((8, 8, 9), 1)
    first, second = np.zeros((2, *grid.shape), bool)
    first[:, :, :6] = second[:4, :, :3] = second[:, :, 3:6] = True
    actual = compare_masks(apply_layout(Volume(first, grid), LAYOUTS[47]), Volume(second, grid))
    assert actual.slice_dice == (2 / 3,) * 3 + (1,) * 3 + (None,) * 3
    assert (actual.dice_inferior_third, actual.dice_middle_third) == (2 / 3, 1)
    assert actual.dice_superior_third is None
    assert set(actual.unavailable) >= {"dice_superior_third"}


def test_compare_masks_sheared_grid():
    grid = Grid.from_centre(9, [[1, 0.6, 0], [0, 1, 0.8], [0, 0, 2]])
    sparse = np.random.default_rng(0).random((2, *grid.shape)) < 0.02
    distances = cdist(*(grid.to_world(np.argwhere(mask)) for mask in sparse))
    actual = compare_masks(*(Volume(mask, grid) for mask in sparse))
    assert actual.hausdorff_mm == pytest.approx(max(distances.min(a).max() for a in (0, 1)))


def test_compare_masks_noisy_mask_matches_simpleitk():
    speckle = Volume(np.pad(np.random.default_rng(0).random((108, 88, 62)) < 0.4, 1), GRID)
    sphere, hausdorff = make_ellipsoid(GRID, 20, CENTRE), sitk.HausdorffDistanceImageFilter()
    hausdorff.Execute(*(sitk.BinaryContour(to_sitk(mask)) for mask in (speckle, sphere)))
    actual = compare_masks(speckle, sphere)
    assert actual.hausdorff_mm == pytest.approx(hausdorff.GetHausdorffDistance(), abs=1e-3)


def test_compare_masks_empty_masks():
    sphere, empty = make_ellipsoid(GRID, 10, CENTRE), Volume(np.zeros(GRID.shape, bool), GRID)
    actual = compare_masks(sphere, empty)
    assert (actual.dice, actual.hd95_mm) == (0, None)
    assert "empty" in actual.unavailable["hd95_mm"]
    with pytest.raises(InputError, match="both masks are empty"):
        compare_masks(empty, empty)
