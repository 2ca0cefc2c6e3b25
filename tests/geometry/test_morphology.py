import numpy as np
import pytest
from scipy import ndimage

from bregma import Grid, Volume
from bregma.geometry.meshes.isosurface import NEIGHBOUR_OFFSETS
from bregma.geometry.morphology import compute_distance_map, extract_largest_component, fill_holes

SHAPES = [(13, 17, 21), (1, 9, 30), (9, 1, 1), (20, 20, 1)]


def create_random_mask(shape, fraction):
    mask = np.random.default_rng(0).random(shape) < fraction
    mask.flat[mask.size // 3] = True
    return mask


def build_tetrahedral_structure():
    structure = np.zeros((3, 3, 3), bool)
    structure[tuple(NEIGHBOUR_OFFSETS.T + 1)] = True
    return structure


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("max_distance", [np.inf, 2.5])
def test_compute_distance_map_matches_scipy(shape, max_distance):
    mask, spacing = create_random_mask(shape, 0.003), (0.7, 1.9, 1.1)
    distances = compute_distance_map(
        Volume(mask, Grid(shape, np.diag([*spacing, 1]))), max_distance
    )
    expected = np.minimum(ndimage.distance_transform_edt(~mask, spacing), max_distance)
    np.testing.assert_allclose(distances, expected, atol=1e-4)


def test_compute_distance_map_is_infinite_for_empty_mask():
    empty = Volume(np.zeros((4, 5, 40), bool), Grid((4, 5, 40), np.eye(4)))
    assert np.isposinf(compute_distance_map(empty)).all()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("structure", "fraction"),
    [(None, 0.3), (build_tetrahedral_structure(), 0.17), (np.ones((3, 3, 3), bool), 0.1)],
)
def test_extract_largest_component_matches_scipy(shape, structure, fraction):
    mask = create_random_mask(shape, fraction)
    labels = ndimage.label(mask, structure)[0]
    expected = labels == np.bincount(labels[mask]).argmax()
    np.testing.assert_array_equal(extract_largest_component(mask, structure), expected)


def test_extract_largest_component_is_empty_for_empty_mask():
    assert not extract_largest_component(np.zeros((3, 4, 5), bool)).any()


@pytest.mark.parametrize("shape", SHAPES)
def test_fill_holes_matches_scipy(shape):
    mask = create_random_mask(shape, 0.7)
    np.testing.assert_array_equal(fill_holes(mask), ndimage.binary_fill_holes(mask))
