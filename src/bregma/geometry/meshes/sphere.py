"""Icospheres and area equalisation, at FreeSurfer's radius of 100 mm."""

from functools import cache, cached_property
from itertools import combinations, product

import numpy as np
from scipy import sparse

from bregma.compute import Array
from bregma.geometry import Mesh
from bregma.geometry.meshes.closest import BarycentricCoordinates
from bregma.geometry.meshes.shape import (
    VertexAdjacency,
    compute_dot_products,
    compute_vertex_areas,
    get_half_edges,
    normalise_vectors,
)
from bregma.geometry.meshes.sphere_locator import SphereLocator, create_face_cache
from bregma.geometry.meshes.unflip import find_flipped_faces

SPHERE_RADIUS_MM = 100.0
# The constants below are heuristic.
_DENSITY_FLOOR_FRACTION = 0.05  # Keeps the log density finite in empty regions.
# Icosphere level, density sigma in mm and iteration count, from coarse to fine.
_EQUALISATION_SCHEDULE = ((4, 8.0, 10), (5, 4.0, 4), (6, 2.0, 3))


def project_to_sphere(points: Array) -> Array:
    """Project `points` radially onto the sphere of `SPHERE_RADIUS_MM` about the origin."""
    return normalise_vectors(points) * SPHERE_RADIUS_MM


class Icosphere:
    """An icosahedron subdivided `level` times, with its search and differential operators.

    The vertices of each coarser level are a prefix of `vertices`.
    """

    def __init__(self, level: int) -> None:
        self.mesh: Mesh = (
            _subdivide_faces(get_icosphere(level - 1).mesh) if level else _build_icosahedron()
        )
        self.vertices, self.areas = self.mesh.vertices, compute_vertex_areas(self.mesh)
        self.spacing = float(np.sqrt(self.areas.mean() / np.sin(np.pi / 3)))
        self.neighbours, self.locate_points = (
            VertexAdjacency(self.mesh),
            SphereLocator(self.mesh),
        )

    @cached_property
    def _gradient(self) -> sparse.csr_array:
        return _build_gradient_matrix(self.mesh)

    def compute_gradient(self, values: Array) -> Array:
        """Return the (n, 3, channels) tangential gradient per mm of (n, channels) `values`."""
        return np.asarray(self._gradient @ values).reshape(len(values), 3, -1)

    def accumulate_values(self, coordinates: BarycentricCoordinates, values: Array) -> Array:
        """Distribute `values` at `coordinates` to the vertices by their barycentric weights."""
        contributions = coordinates.weights * values[:, None]
        return np.bincount(coordinates.corners.ravel(), contributions.ravel(), len(self.vertices))


@cache
def get_icosphere(level: int) -> Icosphere:
    """Return the cached icosphere with 10 * 4^level + 2 vertices, such as 10,242 at level 5."""
    return Icosphere(level)


def equalise_vertex_areas(sphere: Mesh, areas: Array) -> Mesh:
    """Move the vertices of `sphere` down the log-density gradient of their target `areas`."""
    vertices = sphere.vertices
    for level, sigma, iteration_count in _EQUALISATION_SCHEDULE:
        icosphere, last_faces = get_icosphere(level), create_face_cache(len(vertices))
        for _ in range(iteration_count):
            coordinates = icosphere.locate_points(vertices, last_faces)
            density = icosphere.neighbours.smooth_values(
                icosphere.accumulate_values(coordinates, areas) / icosphere.areas, sigma
            )
            gradient = icosphere.compute_gradient(
                np.log(density + _DENSITY_FLOOR_FRACTION * density.mean())[:, None]
            )[..., 0]
            flow = -(sigma**2) * gradient
            flow /= np.sqrt(1 + compute_dot_products(flow, flow) / (sigma / 2) ** 2)[:, None]
            vertices = project_to_sphere(vertices + coordinates.interpolate_values(flow))
    return Mesh(vertices, sphere.faces)


def _build_icosahedron() -> Mesh:
    """Return an outward-facing icosahedron inscribed in the sphere."""
    pairs = np.array([(0, a, b * (1 + 5**0.5) / 2) for a, b in product((-1, 1), repeat=2)])
    vertices = project_to_sphere(
        np.concatenate([np.roll(pairs, shift, axis=1) for shift in range(3)])
    )
    is_edge = vertices @ vertices.T > 0  # Neighbours are 63 degrees apart, and the next are 117.
    faces = np.array(
        [face for face in combinations(range(12), 3) if is_edge[np.ix_(face, face)].all()]
    )
    is_flipped = find_flipped_faces(Mesh(vertices, faces))
    return Mesh(vertices, np.where(is_flipped[:, None], faces[:, ::-1], faces))


def _subdivide_faces(mesh: Mesh) -> Mesh:
    """Split each face into four, and project the new vertices onto the sphere."""
    edges = np.sort(np.stack(get_half_edges(mesh), axis=1), axis=1).astype(np.int64)
    _, first, edge_indices = np.unique(edges @ (1 << 32, 1), return_index=True, return_inverse=True)
    (a, b, c), (ab, bc, ca) = mesh.faces.T, edge_indices.reshape(-1, 3).T + len(mesh.vertices)
    faces = np.array([(a, ab, ca), (b, bc, ab), (c, ca, bc), (ab, bc, ca)]).transpose(2, 0, 1)
    midpoints = project_to_sphere(mesh.vertices[edges[first]].mean(axis=1))
    return Mesh(np.concatenate([mesh.vertices, midpoints]), faces.reshape(-1, 3))


def _build_gradient_matrix(mesh: Mesh) -> sparse.csr_array:
    """Return the (3n, n) operator for the least-squares gradient over each vertex's one-ring."""
    start, end = get_half_edges(mesh)
    vertex_count, normals = len(mesh.vertices), normalise_vectors(mesh.vertices)
    edges = mesh.vertices[end] - mesh.vertices[start]
    edges -= compute_dot_products(edges, normals[start])[:, None] * normals[start]
    scatter = normals[:, :, None] * normals[:, None]
    for row, column in product(range(3), repeat=2):
        scatter[:, row, column] += np.bincount(start, edges[:, row] * edges[:, column])
    weights = (
        np.einsum("nij,nj->ni", np.linalg.inv(scatter)[start], edges).astype(np.float32).ravel()
    )
    rows = (3 * start[:, None] + np.arange(3)).ravel()
    ends, starts = (
        sparse.csr_array((weights, (rows, np.repeat(column, 3))), (3 * vertex_count, vertex_count))
        for column in (end, start)
    )
    return ends - starts
