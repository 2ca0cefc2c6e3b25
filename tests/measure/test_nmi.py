import numpy as np
import pytest
from skimage.metrics import normalized_mutual_information

from bregma.geometry import IDENTITY, Affine, Grid, Volume
from bregma.measure.nmi import compute_controlled_nmi
from support import make_oblique_grid, make_texture

GRID = make_oblique_grid((40, 44, 30))


def test_compute_controlled_nmi_matches_scikit_image():
    rng = np.random.default_rng(0)
    first = rng.integers(0, 8, GRID.shape)
    second = (first + rng.integers(0, 3, GRID.shape)) % 8
    actual = compute_controlled_nmi(
        Volume(first + 1, GRID), Volume(second + 1, GRID), [IDENTITY], bins=61
    )
    # The lowest level is background, and shares its bin with the next.
    expected = normalized_mutual_information(np.maximum(first, 1), np.maximum(second, 1), bins=7)
    assert actual.nmi == pytest.approx((expected,), abs=1e-6)


def test_compute_controlled_nmi_true_transform_scores_highest():
    fixed, truth = make_texture(GRID), Affine.rigid((5, 0, 9), (4, 2, 0))
    moving = Volume(fixed.data, Grid(GRID.shape, truth.matrix @ GRID.affine))
    actual = compute_controlled_nmi(fixed, moving, [IDENTITY, truth])
    assert actual.nmi[0] < 1.05
    assert actual.nmi[1] == pytest.approx(2, abs=0.01)
    assert actual.voxels == compute_controlled_nmi(fixed, moving, [IDENTITY]).voxels < GRID.size


def test_compute_controlled_nmi_no_overlap():
    image = make_texture(GRID)
    actual = compute_controlled_nmi(image, image, [IDENTITY, Affine.rigid(shift=(500, 0, 0))])
    assert actual.nmi is None
    assert "too few voxels" in actual.unavailable["nmi"]
