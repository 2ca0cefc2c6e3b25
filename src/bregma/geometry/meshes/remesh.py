"""Isotropic remeshing by edge collapse, edge flips and tangential relaxation.

The method follows Botsch and Kobbelt (2004) without edge splits, and preserves topology. The mesh
is stored as one-rings: `rings[v, :valences[v]]` lists the neighbours of v anticlockwise.
"""

import numpy as np

from bregma.compute import Array, inlined, kernel
from bregma.geometry import Mesh
from bregma.geometry.fields import cross
from bregma.geometry.meshes.shape import dot, get_point, subtract

# These four constants are heuristic.
_MAX_VALENCE = 12
_LENGTH_SCHEDULE = (0.2, 0.4, 0.55, 0.7, 0.8, 0.9, 1, 1, 1)
_VALENCE_WEIGHT = 0.3  # Weight of the valence excess against the Delaunay criterion in a flip.
_RELAXATION_RATE = 0.7


def remesh_surface(
    mesh: Mesh, min_length: float, length_schedule: tuple[float, ...] = _LENGTH_SCHEDULE
) -> Mesh:
    """Collapse the edges shorter than `min_length` mm, and regularise the remaining triangles.

    Each entry of `length_schedule` is one pass's collapse threshold, as a fraction of `min_length`.
    """
    vertices, vertex_count = mesh.vertices.copy(), len(mesh.vertices)
    valences = np.bincount(mesh.faces.ravel(), minlength=vertex_count).astype(np.int32)
    rings = np.zeros((vertex_count, max(valences.max(), _MAX_VALENCE) + 1), np.int32)
    _build_rings(mesh.faces, rings, np.zeros_like(rings), np.zeros_like(valences))
    for fraction in length_schedule:
        _collapse_edges(vertices, rings, valences, float(fraction * min_length))
        vertex_count = _remove_collapsed_vertices(vertices, rings, valences)
        vertices, rings, valences = (rows[:vertex_count] for rows in (vertices, rings, valences))
        _flip_edges(vertices, rings, valences)
        _relax_tangentially(vertices, rings, valences)
    faces = np.empty((valences.sum() // 3, 3), np.int32)
    _list_faces(rings, valences, faces)
    return Mesh(vertices.copy(), faces)


@inlined
def _find_neighbour(rings: Array, valences: Array, vertex: int, neighbour: int) -> int:
    """Return the index of `neighbour` in the one-ring of `vertex`, or -1."""
    for slot in range(valences[vertex]):
        if rings[vertex, slot] == neighbour:
            return slot
    return -1


@inlined
def _get_flanking_neighbours(
    rings: Array, valences: Array, vertex: int, slot: int
) -> tuple[int, int]:
    """Return the neighbours after and before `slot` in the one-ring of `vertex`."""
    last = valences[vertex] - 1
    return rings[vertex, slot + 1 if slot < last else 0], rings[vertex, slot - 1 if slot else last]


@inlined
def _remove_neighbour(rings: Array, valences: Array, vertex: int, neighbour: int) -> None:
    """Remove `neighbour` from the one-ring of `vertex`."""
    for slot in range(_find_neighbour(rings, valences, vertex, neighbour), valences[vertex] - 1):
        rings[vertex, slot] = rings[vertex, slot + 1]
    valences[vertex] -= 1


@inlined
def _insert_neighbour(
    rings: Array, valences: Array, vertex: int, neighbour: int, new_neighbour: int
) -> None:
    """Insert `new_neighbour` after `neighbour` in the one-ring of `vertex`."""
    new_slot = _find_neighbour(rings, valences, vertex, neighbour) + 1
    for slot in range(valences[vertex], new_slot, -1):
        rings[vertex, slot] = rings[vertex, slot - 1]
    rings[vertex, new_slot] = new_neighbour
    valences[vertex] += 1


@kernel
def _build_rings(faces: Array, rings: Array, successors: Array, valences: Array) -> None:
    """Fill `rings` and `valences` from `faces`, using `successors` as scratch space."""
    for face in range(len(faces)):
        for corner in range(3):
            vertex = faces[face, corner]
            rings[vertex, valences[vertex]] = faces[face, (corner + 1) % 3]
            successors[vertex, valences[vertex]] = faces[face, (corner + 2) % 3]
            valences[vertex] += 1
    for v in range(len(valences)):
        for slot in range(1, valences[v]):
            other = _find_neighbour(rings, valences, v, successors[v, slot - 1])
            rings[v, slot], rings[v, other] = rings[v, other], rings[v, slot]
            successors[v, slot], successors[v, other] = successors[v, other], successors[v, slot]


@kernel
def _list_faces(rings: Array, valences: Array, faces: Array) -> None:
    """Write each face once, starting from its lowest vertex index."""
    face = 0
    for v in range(len(valences)):
        for slot in range(valences[v]):
            second, third = rings[v, slot], _get_flanking_neighbours(rings, valences, v, slot)[0]
            if v < min(second, third) and face < len(faces):
                faces[face, 0], faces[face, 1], faces[face, 2] = v, second, third
                face += 1


@kernel
def _remove_collapsed_vertices(vertices: Array, rings: Array, valences: Array) -> int:
    """Move the vertices that have neighbours to the first rows, and return their number."""
    new_indices, count = np.zeros(len(valences), np.int32), 0
    for v in range(len(valences)):
        new_indices[v] = count
        count += valences[v] > 0
    for v in range(len(valences)):
        if valences[v]:
            target = new_indices[v]
            valences[target] = valences[v]
            for slot in range(valences[v]):
                rings[target, slot] = new_indices[rings[v, slot]]
            for axis in range(3):
                vertices[target, axis] = vertices[v, axis]
    return count


@kernel
def _collapse_edges(vertices: Array, rings: Array, valences: Array, min_length: float) -> None:
    """Collapse each vertex's shortest edge if it is too short and meets the link condition."""
    for v in range(len(valences)):
        min_squared, shortest_slot = min_length**2, -1
        for slot in range(valences[v]):
            edge = subtract(get_point(vertices, rings[v, slot]), get_point(vertices, v))
            if dot(edge, edge) < min_squared:
                min_squared, shortest_slot = dot(edge, edge), slot
        if shortest_slot < 0:
            continue
        u = rings[v, shortest_slot]
        left, right = _get_flanking_neighbours(rings, valences, v, shortest_slot)
        shared_count = 0
        for slot in range(valences[v]):
            shared_count += _find_neighbour(rings, valences, u, rings[v, slot]) >= 0
        exceeds_valence = valences[u] + valences[v] - 4 > _MAX_VALENCE
        if shared_count != 2 or exceeds_valence or valences[left] < 4 or valences[right] < 4:
            continue
        _remove_neighbour(rings, valences, v, u)
        _remove_neighbour(rings, valences, left, u)
        _remove_neighbour(rings, valences, right, u)
        start, last = _find_neighbour(rings, valences, u, right), right
        for step in range(1, valences[u] - 2):
            neighbour = rings[u, (start + step) % valences[u]]
            rings[neighbour, _find_neighbour(rings, valences, neighbour, u)] = v
            _insert_neighbour(rings, valences, v, last, neighbour)
            last = neighbour
        valences[u] = 0
        for axis in range(3):
            vertices[v, axis] = (vertices[v, axis] + vertices[u, axis]) / 2


@inlined
def _compute_cotangent(vertices: Array, apex: int, first: int, second: int) -> float:
    """Return the cotangent of a triangle's angle at vertex `apex`."""
    a = subtract(get_point(vertices, first), get_point(vertices, apex))
    b = subtract(get_point(vertices, second), get_point(vertices, apex))
    normal = cross(a, b)
    return float(dot(a, b) / np.sqrt(dot(normal, normal) + 1e-12))


@kernel
def _flip_edges(vertices: Array, rings: Array, valences: Array) -> None:
    """Flip edges towards a Delaunay triangulation and a valence of six."""
    for v in range(len(valences)):
        for slot in range(valences[v]):
            u = rings[v, slot]
            if u < v or valences[v] < 5 or valences[u] < 5:
                continue
            left, right = _get_flanking_neighbours(rings, valences, v, slot)
            cotangent_sum = _compute_cotangent(vertices, left, u, v) + _compute_cotangent(
                vertices, right, u, v
            )
            valence_excess = valences[u] + valences[v] - valences[left] - valences[right] - 2
            if (
                cotangent_sum > _VALENCE_WEIGHT * valence_excess
                or max(valences[left], valences[right]) >= _MAX_VALENCE
            ):
                continue
            if _find_neighbour(rings, valences, left, right) < 0:
                _remove_neighbour(rings, valences, v, u)
                _remove_neighbour(rings, valences, u, v)
                _insert_neighbour(rings, valences, left, v, right)
                _insert_neighbour(rings, valences, right, u, left)
                break


@kernel
def _relax_tangentially(vertices: Array, rings: Array, valences: Array) -> None:
    """Move each vertex in its tangent plane towards the centroid of its neighbours."""
    for v in range(len(valences)):
        position = get_point(vertices, v)
        previous_edge = subtract(get_point(vertices, rings[v, valences[v] - 1]), position)
        negative_edge_sum, normal = (0.0, 0.0, 0.0), (0.0, 0.0, 0.0)
        for slot in range(valences[v]):
            edge = subtract(get_point(vertices, rings[v, slot]), position)
            negative_edge_sum, normal, previous_edge = (
                subtract(negative_edge_sum, edge),
                subtract(normal, cross(previous_edge, edge)),
                edge,
            )
        normal_component = dot(negative_edge_sum, normal) / (dot(normal, normal) + 1e-12)
        for axis in range(3):
            vertices[v, axis] -= (
                _RELAXATION_RATE
                * (negative_edge_sum[axis] - normal_component * normal[axis])
                / valences[v]
            )
