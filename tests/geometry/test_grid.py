import numpy as np

from bregma import Grid

GRID = Grid((20, 20, 10), np.diag([-1.0, 1, 3, 1]))


def test_find_enclosing_box_margin_is_in_mm():
    points = GRID.to_world([(5.5, 8, 4), (9, 10.2, 5)])
    assert GRID.find_enclosing_box(points, 3) == np.s_[2:13, 5:15, 3:7]


def test_find_enclosing_box_is_clipped_to_grid():
    assert GRID.find_enclosing_box([(50, -50, 0), (-3, 50, 3)]) == np.s_[0:4, 0:20, 0:2]
