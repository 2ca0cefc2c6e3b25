import base64

import numpy as np
import pytest
from PIL import ImageDraw

from bregma.geometry import Affine, Grid, Volume
from bregma.report.comparison import Column, compute_midline_reflection, draw_comparison
from bregma.report.layers import GREY, Map
from bregma.report.pictures import View
from browsing import decode_pixels


def test_compute_midline_reflection_is_rigid_for_a_scaled_head():
    pose = Affine.rigid((5, 20, -30), (40, -7, 3))
    reflection = compute_midline_reflection(Affine(np.diag([1.2, 0.9, 1.1, 1])) @ pose)
    np.testing.assert_allclose(pose(reflection(pose.inverse()((30, 4, 9)))), (-30, 4, 9))


@pytest.mark.parametrize("plane_index", [0, 1])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_draw_comparison_labels_the_true_side(monkeypatch, plane_index, is_mirrored):
    """The image brightens toward the patient's right, so R must be on the brighter edge."""
    grid, left_labels = Grid.from_centre(30, 5.0), []
    layer = Map("x", Volume(grid.compute_points()[..., 0], grid), -70, 70, "", GREY, 1)

    def record_text(_, location, text, colour, font, anchor):
        left_labels.extend([text] if anchor == "lm" else [])

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", record_text)
    monkeypatch.setattr("bregma.report.comparison.parallel_map", lambda *a: list(map(*a)))
    column = Column("T1", [layer], Affine(np.diag([-1.0 if is_mirrored else 1, 1, 1, 1])))
    centre = np.array([-35.0, 0, 0])
    figure = draw_comparison(View(centre - 30, centre + 30, centre), [column], [], 120)
    picture = figure.pictures[plane_index]
    labels = left_labels[2 * plane_index : 2 * plane_index + 2]
    assert labels == (["R", "L"] if is_mirrored else ["L", "R"])
    for source, label in zip((picture.source, picture.radiological_source), labels, strict=True):
        row = decode_pixels(base64.b64decode(source.partition(",")[2]))[35, :, 0]
        assert (row[5] > row[-5]) == (label == "R")
        assert (row[60] > 128) == is_mirrored
