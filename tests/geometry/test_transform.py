import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from bregma.errors import InputError
from bregma.geometry import Affine, Mesh, Warp
from support import make_oblique_grid, make_smooth_warp

POSE = Affine.rigid((70, -120, 30), (40, -9, 100))
POINTS = np.random.default_rng(0).normal(size=(500, 3)) * 12


def test_affine_rigid_matches_scipy():
    expected = Rotation.from_rotvec((70, -120, 30), degrees=True)
    np.testing.assert_allclose(POSE.matrix[:3, :3], expected.as_matrix(), atol=1e-12)
    assert POSE.rotation_degrees == pytest.approx(np.degrees(expected.magnitude()))


def test_matmul_applies_right_operand_first():
    warp, rotation = make_smooth_warp(make_oblique_grid()), Affine.rigid((0, 0, 20))
    for first, second in [(POSE, rotation), (POSE, warp), (warp, rotation), (warp, warp)]:
        np.testing.assert_allclose((first @ second)(POINTS), first(second(POINTS)), atol=1e-4)


def test_inverse_round_trip_inside_and_outside_grid():
    composite = make_smooth_warp(make_oblique_grid(), 4.0, base=POSE) @ Affine.rigid((0, 10, 0))
    np.testing.assert_allclose(composite.inverse()(composite(POINTS)), POINTS, atol=0.01)


def test_from_displacements_inverts_with_large_rotation():
    grid = make_oblique_grid()
    warp = make_smooth_warp(grid, base=POSE)
    points = grid.compute_points()
    rebuilt = Warp.from_displacements(warp.compute_displacements(), grid)
    np.testing.assert_allclose(rebuilt.inverse()(warp(points)), points, atol=0.01)


@pytest.mark.parametrize("rigid", [True, False])
def test_from_point_pairs_recovers_known_pose(rigid):
    np.testing.assert_allclose(
        Affine.from_point_pairs(POINTS, POSE(POINTS), rigid=rigid).matrix, POSE.matrix, atol=1e-9
    )


def test_mesh_apply_transform_reflection_keeps_outward_normals():
    mesh = Mesh(
        np.vstack([np.zeros(3), np.eye(3)]), np.array([[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]])
    )
    mirrored = mesh.apply_transform(Affine(np.diag([-1, 1, 1, 1])))
    assert np.linalg.det(mirrored.vertices[mirrored.faces]).sum() == pytest.approx(1)


@pytest.mark.parametrize("matrix", [np.eye(3), np.diag([1, 0, 1, 1]), np.full((4, 4), np.nan)])
def test_affine_rejects_invalid_matrix(matrix):
    with pytest.raises(InputError):
        Affine(matrix)
