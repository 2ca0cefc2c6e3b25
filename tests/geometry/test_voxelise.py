import numpy as np
import pytest

from bregma.geometry import Affine, Grid, Mesh
from bregma.geometry.meshes.sphere import get_icosphere
from bregma.geometry.meshes.voxelise import voxelise_mesh


@pytest.mark.parametrize("handedness", [1, -1])
def test_voxelise_mesh_sphere_on_oblique_grid(handedness):
    sphere, centre, radius = get_icosphere(4), np.array([1.3, -2.1, 0.4]), 10
    mesh = Mesh(sphere.vertices * radius / 100 + centre, sphere.mesh.faces)
    axes = Affine.rigid(degrees=(20, -30, 10)).matrix[:3, :3] * (handedness * 0.9, 1, 1.2)
    grid = Grid.from_centre(32, axes)
    fractions = voxelise_mesh(mesh, grid).data
    assert fractions.sum() * grid.voxel_volume == pytest.approx(4 / 3 * np.pi * radius**3, 0.005)
    centroid = np.average(grid.compute_points().reshape(-1, 3), axis=0, weights=fractions.ravel())
    np.testing.assert_allclose(centroid, centre, atol=0.01)
