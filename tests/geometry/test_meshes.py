import numpy as np
import pytest
from scipy.sparse.linalg import expm_multiply
from scipy.spatial import ConvexHull
from skimage.measure import mesh_surface_area

from bregma.geometry import Mesh, Volume
from bregma.geometry.meshes import shape
from bregma.geometry.meshes.closest import ClosestPointLocator
from bregma.geometry.meshes.intersections import find_intersecting_faces
from bregma.geometry.meshes.isosurface import extract_isosurface
from bregma.geometry.meshes.parameterisation import parameterise_sphere
from bregma.geometry.meshes.remesh import remesh_surface
from bregma.geometry.meshes.sphere import (
    equalise_vertex_areas,
    get_icosphere,
    project_to_sphere,
)
from bregma.geometry.meshes.sphere_locator import SphereLocator, create_face_cache
from bregma.geometry.meshes.unflip import find_flipped_faces, untangle_sphere
from cortex_support import GRID, build_sphere_mesh, build_sulcus_mesh
from support import LAYOUTS, apply_layout

RADII = np.linalg.norm(GRID.compute_points(), axis=-1)


@pytest.mark.parametrize("layout", LAYOUTS[::13])
def test_extract_isosurface_sphere_has_outward_normals(layout):
    mesh = remesh_surface(extract_isosurface(apply_layout(Volume(20 - RADII, GRID), layout)), 1.0)
    assert shape.compute_euler_characteristic(mesh) == 2
    assert np.abs(shape.compute_norms(mesh.vertices) - 20).max() < 0.15
    assert (
        shape.compute_dot_products(
            shape.compute_vertex_normals(mesh), shape.normalise_vectors(mesh.vertices)
        ).min()
        > 0.95
    )
    assert shape.compute_vertex_areas(mesh).sum() == pytest.approx(
        mesh_surface_area(mesh.vertices, mesh.faces)
    )


def test_remesh_surface_torus_keeps_genus_with_uniform_edges():
    x, y, z = np.moveaxis(GRID.compute_points(), -1, 0)
    fine = extract_isosurface(Volume(5 - np.hypot(np.hypot(x, y) - 18, z), GRID))
    mesh = remesh_surface(fine, 1.5)
    start, end = shape.get_half_edges(mesh)
    edge_lengths = shape.compute_norms(mesh.vertices[start] - mesh.vertices[end])
    assert shape.compute_euler_characteristic(fine) == shape.compute_euler_characteristic(mesh) == 0
    assert len(mesh.vertices) < len(fine.vertices) / 8
    assert edge_lengths.std() < 0.25 * edge_lengths.mean()


def test_compute_mean_curvature_sphere():
    mesh = build_sphere_mesh(20)
    assert shape.compute_mean_curvature(mesh, shape.VertexAdjacency(mesh)) == pytest.approx(
        -1 / 20, rel=0.02
    )


def test_smooth_values_impulse_response_width():
    mesh = build_sphere_mesh(50, level=5)
    impulse = np.arange(len(mesh.vertices)) == 5000
    response = shape.VertexAdjacency(mesh).smooth_values(impulse, 6.0)
    squared_distances = shape.compute_norms(mesh.vertices - mesh.vertices[5000]) ** 2
    assert np.sqrt(np.average(squared_distances, weights=response) / 2) == pytest.approx(6, rel=0.1)


def build_irregular_sphere():
    """Return a stretched random triangulation, with valences from 3 to over 8."""
    directions = shape.normalise_vectors(np.random.default_rng(0).normal(size=(800, 3)))
    faces = ConvexHull(directions).simplices
    is_flipped = find_flipped_faces(Mesh(directions, faces))
    return Mesh(
        project_to_sphere(directions * (6, 1, 0.5)),
        np.where(is_flipped[:, None], faces[:, ::-1], faces),
    )


@pytest.mark.parametrize("channel_shape", [(), (3,), (3, 3)])
def test_smooth_values_matches_matrix_exponential(channel_shape):
    mesh = build_irregular_sphere()
    neighbours, (start, end) = shape.VertexAdjacency(mesh), shape.get_half_edges(mesh)
    values = np.random.default_rng(1).normal(size=(800, *channel_shape))
    step_count = (
        2 * 40**2 / np.mean(shape.compute_norms(mesh.vertices[start] - mesh.vertices[end]) ** 2)
    )
    expected = expm_multiply(step_count * neighbours.matrix.astype(float), values.reshape(800, -1))
    assert neighbours.smooth_values(values, 40) == pytest.approx(
        np.exp(-step_count) * expected.reshape(values.shape), abs=1e-4
    )


def test_vertex_operators_reject_too_few_values():
    sphere = get_icosphere(1)
    with pytest.raises(ValueError, match="42 vertex values, received 12"):
        sphere.neighbours.average_neighbours(np.ones(12))
    with pytest.raises(ValueError, match="42 vertex values, received 12"):
        sphere.locate_points(sphere.vertices).interpolate_values(np.ones(12))


def test_sphere_locator_projects_radially_on_irregular_mesh():
    mesh = build_irregular_sphere()
    locator, last_faces = SphereLocator(mesh), create_face_cache(1603)
    points = np.concatenate([mesh.vertices, mesh.vertices[::-1, ::-1], np.eye(3)])
    for targets in (points, -points):
        coordinates = locator(targets, last_faces)
        assert coordinates.weights.min() >= 0
        assert project_to_sphere(coordinates.interpolate_values(mesh.vertices)) == pytest.approx(
            project_to_sphere(targets), abs=1e-3
        )


def test_find_intersecting_faces_tests_only_moved_vertices():
    first, second = build_sphere_mesh(20), build_sphere_mesh(20, centre=(35, 0.03, 0.07))
    faces = np.concatenate([first.faces, second.faces + len(first.vertices)])
    combined = Mesh(np.concatenate([first.vertices, second.vertices]), faces)
    is_first = np.arange(len(combined.vertices)) < len(first.vertices)
    for is_moved in (is_first, ~is_first):
        assert (
            find_intersecting_faces(combined, is_moved) == find_intersecting_faces(combined)
        ).all()
    assert not find_intersecting_faces(combined, combined.vertices[:, 0] < 0).any()


def test_closest_point_locator_sphere():
    points = np.random.default_rng(0).normal(size=(500, 3)) * 15
    expected = np.abs(shape.compute_norms(points) - 20)
    sphere = build_sphere_mesh(20)
    closest = ClosestPointLocator(sphere)(points).interpolate_values(sphere.vertices)
    assert shape.compute_norms(closest - points) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("gap", [-5.0, 0.2])
def test_find_intersecting_faces_two_spheres(gap):
    first, second = build_sphere_mesh(20), build_sphere_mesh(20, centre=(40 + gap, 0.03, 0.07))
    faces = np.concatenate([first.faces, second.faces + len(first.vertices)])
    combined = Mesh(np.concatenate([first.vertices, second.vertices]), faces)
    x = combined.vertices[faces, 0] - (40 + gap) / 2
    is_crossing = (x.min(axis=1) < -0.05) & (x.max(axis=1) > 0.05)
    is_intersecting = find_intersecting_faces(combined)
    assert is_intersecting[is_crossing].all()
    assert is_intersecting.sum() <= 1.2 * is_crossing.sum()


def test_untangle_sphere_changes_only_tangled_patch():
    sphere = get_icosphere(4)
    patch = sphere.vertices[:, 2] > 90
    noise = np.random.default_rng(0).normal(size=sphere.vertices.shape) * 10 * patch[:, None]
    tangled = Mesh(project_to_sphere(sphere.vertices + noise), sphere.mesh.faces)
    untangled = untangle_sphere(tangled, sphere.neighbours)
    is_distant = sphere.vertices[:, 2] < 50
    assert find_flipped_faces(tangled).sum() > 50
    assert not find_flipped_faces(untangled).any()
    assert untangled.vertices[is_distant] == pytest.approx(sphere.vertices[is_distant])


def test_parameterise_sphere_folded_surface_preserves_areas():
    mesh = build_sulcus_mesh()
    neighbours, areas = shape.VertexAdjacency(mesh), shape.compute_vertex_areas(mesh)
    smoothed = neighbours.smooth_values(mesh.vertices, 15.0)
    initial = Mesh(project_to_sphere(smoothed - smoothed.mean(axis=0)), mesh.faces)
    sphere = untangle_sphere(
        equalise_vertex_areas(parameterise_sphere(initial, mesh), areas), neighbours
    )
    assert not find_flipped_faces(sphere).any()
    assert np.log(shape.compute_vertex_areas(sphere) / areas).std() < 0.25
