import numpy as np
import pytest

from bregma.preprocessing.location import describe_location


@pytest.mark.parametrize(
    ("mni_points", "expected"),
    [
        ([(-55, -10, -20)], "the left temporal lobe"),
        ([(15, -98, 5)], "the right occipital lobe"),
        ([(-15, 68, 5), (15, 68, 5)], "the left and right frontal lobe"),
        ([(30, -65, -45)] * 9 + [(-15, 68, 5)], "the right cerebellum"),
        ([(0, -28, -35)], "the brainstem"),
        ([(-30, -60, 200)], "the left parietal lobe"),
        ([], ""),
    ],
)
def test_describe_location_known_coordinates(mni_points, expected):
    assert describe_location(np.reshape(mni_points, (-1, 3))) == expected
