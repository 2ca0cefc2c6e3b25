"""Closest-point queries on a triangle mesh."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bregma.compute import Array, inlined, kernel, parallel_for
from bregma.geometry import Mesh
from bregma.geometry.fields import cross
from bregma.geometry.interpolate import Triple
from bregma.geometry.meshes.shape import (
    dot,
    find_incident_faces,
    get_point,
    subtract,
)

_MIN_SQUARED_DISTANCE_DECREASE = 1e-12  # Makes the search terminate despite rounding.
_WEIGHT_TOLERANCE = 1e-9  # A smaller barycentric weight counts as zero.


@dataclass(frozen=True, eq=False)
class BarycentricCoordinates:
    """Points on a mesh, as (n, 3) vertex indices `corners` and barycentric `weights`."""

    corners: Array
    weights: Array

    def interpolate_values(self, values: Array) -> Array:
        """Interpolate per-vertex `values` of shape (vertices, ...) at the points."""
        if self.corners.max(initial=0) >= len(values):
            raise ValueError(
                f"expected at least {self.corners.max(initial=0) + 1} vertex values, "
                f"received {len(values)}"
            )
        dtype = np.result_type(values, np.float32)
        columns = np.ascontiguousarray(values, dtype).reshape(len(values), -1)
        out = np.empty((len(self.corners), columns.shape[1]), dtype)
        corners = np.ascontiguousarray(self.corners, np.int32)
        weights = np.ascontiguousarray(self.weights, np.float32)
        parallel_for(_sum_corner_values, len(out), corners, weights, columns, out)
        return out.reshape(len(out), *values.shape[1:])


@kernel
def _sum_corner_values(
    start: int, stop: int, corners: Array, weights: Array, values: Array, out: Array
) -> None:
    for n in range(np.uintp(start), np.uintp(stop)):
        a, b, c = np.uintp(corners[n, 0]), np.uintp(corners[n, 1]), np.uintp(corners[n, 2])
        u, v, w = weights[n, 0], weights[n, 1], weights[n, 2]
        for column in range(out.shape[1]):
            out[n, column] = u * values[a, column] + v * values[b, column] + w * values[c, column]


class ClosestPointLocator:
    """A closest-point search: a k-d tree query for a vertex, then greedy descent over faces."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self._starts, self._faces = find_incident_faces(mesh)

    @cached_property
    def _tree(self) -> Any:
        from scipy.spatial import cKDTree

        return cKDTree(self.mesh.vertices, balanced_tree=False, compact_nodes=False)

    def __call__(
        self, points: Array, initial_vertices: Array | None = None
    ) -> BarycentricCoordinates:
        """Locate (n, 3) `points`, starting from `initial_vertices` instead of the tree if given."""
        points = np.ascontiguousarray(points, np.float64)
        initial_vertices = (
            self._tree.query(points)[1] if initial_vertices is None else initial_vertices
        )
        coordinates = BarycentricCoordinates(
            np.empty(points.shape, np.int32), np.empty(points.shape, np.float32)
        )
        connectivity = (self.mesh.vertices, self.mesh.faces, self._starts, self._faces)
        outputs = (coordinates.corners, coordinates.weights)
        parallel_for(
            _search_closest_faces,
            len(points),
            *connectivity,
            points,
            initial_vertices.astype(np.int32),
            *outputs,
        )
        return coordinates


@inlined
def _project_onto_edge(p: Triple, edge: Triple) -> float:
    """Return the parameter in [0, 1] of the point on `edge` that is closest to `p`."""
    return min(max(dot(p, edge) / (dot(edge, edge) + 1e-20), 0.0), 1.0)


@inlined
def _project_onto_triangle(p: Triple, ab: Triple, ac: Triple) -> Triple:
    """Return the squared distance from a + p to triangle abc, and the weights of b and c."""
    normal = cross(ab, ac)
    scale = 1 / (dot(normal, normal) + 1e-20)
    u, v = dot(cross(p, ac), normal) * scale, dot(cross(ab, p), normal) * scale
    if u > 0 and v > 0 and u + v < 1:
        return dot(p, normal) ** 2 * scale, u, v
    bc_fraction = _project_onto_edge(subtract(p, ab), subtract(ac, ab))
    best = (np.inf, 0.0, 0.0)
    for u, v in (
        (_project_onto_edge(p, ab), 0.0),
        (0.0, _project_onto_edge(p, ac)),
        (1 - bc_fraction, bc_fraction),
    ):
        residual = subtract(
            p, (u * ab[0] + v * ac[0], u * ab[1] + v * ac[1], u * ab[2] + v * ac[2])
        )
        if dot(residual, residual) < best[0]:
            best = (dot(residual, residual), u, v)
    return best


@kernel
def _search_closest_faces(
    start: int,
    stop: int,
    vertices: Array,
    faces: Array,
    starts: Array,
    incident_faces: Array,
    points: Array,
    initial_vertices: Array,
    corners: Array,
    weights: Array,
) -> None:
    """Write each point's locally closest triangle into `corners`, and its barycentric `weights`."""
    for n in range(start, stop):
        vertex, previous, min_squared = initial_vertices[n], -1, np.inf
        while vertex != previous:
            searched, previous = previous, vertex
            for slot in range(starts[previous], starts[previous + 1]):
                i, j, k = (
                    faces[incident_faces[slot], 0],
                    faces[incident_faces[slot], 1],
                    faces[incident_faces[slot], 2],
                )
                if (i == searched) | (j == searched) | (k == searched):
                    continue
                a = get_point(vertices, i)
                ab, ac = subtract(get_point(vertices, j), a), subtract(get_point(vertices, k), a)
                squared, u, v = _project_onto_triangle(subtract(get_point(points, n), a), ab, ac)
                if squared < min_squared - _MIN_SQUARED_DISTANCE_DECREASE:
                    min_squared = squared
                    corners[n, 0], corners[n, 1], corners[n, 2] = i, j, k
                    weights[n, 0], weights[n, 1], weights[n, 2] = 1 - u - v, u, v
                    # On an edge or a vertex, continue from the other end of that edge.
                    wa, wb, wc = (
                        (1 - u - v) * (i != previous),
                        u * (j != previous),
                        v * (k != previous),
                    )
                    vertex = i if wa >= max(wb, wc) else j if wb >= wc else k
                    if (
                        min(1 - u - v, u, v) > _WEIGHT_TOLERANCE
                        or max(wa, wb, wc) < _WEIGHT_TOLERANCE
                    ):
                        vertex = previous
