import pytest

from bregma.geometry import Grid
from bregma.workflows.cohort import SubjectQuality
from bregma.workflows.qc import inspect_masks
from shapes import BRAIN_RADII, make_ellipsoid, make_simple_head

GRID = Grid.from_centre((68, 76, 56), 3)


@pytest.mark.parametrize(("degrees", "expected"), [(3, False), (20, True)])
def test_has_failed_mask_rotated_within_head(degrees, expected):
    masks = {
        "rotated": make_ellipsoid(GRID, BRAIN_RADII, degrees=(0, 0, degrees)),
        "upright": make_ellipsoid(GRID, BRAIN_RADII),
    }
    subject = SubjectQuality("s", inspect_masks(make_simple_head(GRID), masks))
    assert subject.quality.masks["rotated"].outside_head_fraction < 0.05
    assert (subject.has_failed("rotated"), subject.has_failed("upright")) == (expected, False)
