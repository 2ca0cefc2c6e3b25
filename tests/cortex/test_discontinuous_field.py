import numpy as np
import pytest

from bregma.cortex.discontinuous_field import DiscontinuousDisplacementField, VoxelGraph
from bregma.geometry import Grid, Volume, Warp
from bregma.measure.jacobian import compute_jacobian_determinants

GRID = Grid.from_centre(24, 1.0)
POINTS = GRID.compute_points().reshape(-1, 3)
SLIP_FIELD = (np.sign(POINTS[:, :1]) * [0, 3, 0]).astype(np.float32)


def build_graph(*, cut):
    graph = VoxelGraph(Volume(np.ones(GRID.shape, bool), GRID))
    for direction, offset in enumerate(graph.neighbour_offsets if cut else ()):
        graph.links[:, direction] = POINTS[graph.voxels, 0] * POINTS[graph.voxels + offset, 0] > 0
    return graph


def test_diffuse_field_preserves_jump_only_across_removed_links():
    interior = (np.abs(POINTS) < 6).all(axis=1)
    errors = [
        np.abs(
            build_graph(cut=cut).diffuse_field(SLIP_FIELD, np.ones(GRID.size, np.float32), 0.0)
            - SLIP_FIELD
        )[interior].max()
        for cut in (True, False)
    ]
    assert errors[0] < 0.05
    assert errors[1] > 1


def test_discontinuous_field_preserves_jump_and_inverts():
    warp = Warp(SLIP_FIELD.reshape(*GRID.shape, 3), GRID)
    transform = DiscontinuousDisplacementField(
        warp, build_graph(cut=True).discontinuity_mask, np.ones(GRID.shape)
    )
    points = np.random.default_rng(0).uniform(-6, 6, (2000, 3))
    assert np.abs(transform(points) - points - np.sign(points[:, :1]) * [0, 3, 0]).max() <= 1
    away_from_jump = points[np.abs(points[:, 0]) > 0.6]
    assert transform.inverse()(transform(away_from_jump)) == pytest.approx(away_from_jump, abs=0.01)
    assert transform(points[0]) == pytest.approx(transform(points)[0])


def test_correct_jacobians_removes_negative_determinants():
    targets = POINTS.copy()
    targets[:, 0] -= 1.6 * POINTS[:, 0] * np.exp(-(POINTS**2).sum(axis=1) / 12)

    def compute_min_jacobian():
        return compute_jacobian_determinants(
            Warp((targets - POINTS).reshape(*GRID.shape, 3), GRID)
        ).min()

    assert compute_min_jacobian() < 0
    build_graph(cut=False).correct_jacobians(targets, np.ones(GRID.shape, bool))
    assert compute_min_jacobian() > 0


def test_diffuse_field_matches_sweep_in_memory_order(monkeypatch):
    rng, grid = np.random.default_rng(0), Grid.from_centre((7, 21, 12), 1.0)
    graph = VoxelGraph(Volume(rng.random(grid.shape) < 0.9, grid))
    arguments = (rng.random((grid.size, 3), np.float32), rng.random(grid.size, np.float32), 0.05)
    result = graph.diffuse_field(*arguments)
    monkeypatch.setattr(graph, "_sort_by_wavefront", lambda: (graph.voxels, graph.links))
    np.testing.assert_array_equal(result, graph.diffuse_field(*arguments))
