import numpy as np
import pytest
from scipy import ndimage

from bregma.geometry import Affine, Grid, Volume
from bregma.geometry.morphology import compute_depth_map
from bregma.preprocessing.resolution import compute_distinct_spacing, estimate_resolution
from bregma.simulation.artefacts import thicken_slices

GRID = Grid.from_centre(80, 1.0)
MASK = Volume(np.linalg.norm(GRID.compute_points(), axis=-1) < 34, GRID)


@pytest.fixture(scope="module")
def folds():
    """An isotropic pattern of two tissues, with folds of about a gyrus's width."""
    field = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=GRID.shape), 2.2)
    return Volume(np.where(field > 0, 1.0, 0.6).astype(np.float32), GRID)


def estimate_masked_resolution(image):
    return estimate_resolution(image, MASK.data, compute_depth_map(MASK))


def test_estimate_resolution_sharp_image(folds):
    assert estimate_masked_resolution(folds)[0] < 1.3


@pytest.mark.parametrize(("axis", "tilt"), [(0, (0, 0, 0)), (2, (0, 0, 0)), (2, (30, -25, 0))])
def test_estimate_resolution_resampled_thick_slices(folds, axis, tilt):
    resolution_mm, direction = estimate_masked_resolution(thicken_slices(folds, 4.0, axis, tilt))
    assert resolution_mm > 2.1
    assert abs(direction @ Affine.rigid(tilt).matrix[:3, axis]) > 0.9


def test_estimate_resolution_known_gaussian_blur(folds):
    blurred = folds.with_data(ndimage.gaussian_filter1d(folds.data, 3 / 2.355, axis=1))
    assert estimate_masked_resolution(blurred)[0] == pytest.approx(3, abs=0.4)


def test_compute_distinct_spacing_repeated_slices(folds):
    repeated = folds.with_data(np.repeat(folds.data[:, ::4], 4, axis=1) * MASK.data)
    assert compute_distinct_spacing(repeated) == pytest.approx([1, 4, 1], abs=0.3)
