"""Detection of self-intersections in a triangle mesh."""

from typing import Any

import numpy as np

from bregma.compute import Array, inlined, kernel
from bregma.geometry import Mesh
from bregma.geometry.fields import cross
from bregma.geometry.meshes.shape import dot, get_point, subtract

_CELL_SIZE_FACTOR = 2  # The hash grid's cell size over a face's mean extent. Affects only speed.


def find_intersecting_faces(mesh: Mesh, is_moved: Array | None = None) -> Array:
    """Return whether each face of `mesh` intersects another face.

    With the per-vertex mask `is_moved`, only pairs that include a moved vertex are tested.
    """
    is_moved = np.ones(len(mesh.vertices), bool) if is_moved is None else is_moved
    boxes, is_active = np.empty((len(mesh.faces), 6), np.float32), np.empty(len(mesh.faces), bool)
    _bound_faces(mesh.vertices, mesh.faces, is_moved, boxes, is_active)
    cell_size = _CELL_SIZE_FACTOR * float((boxes[::16, 3:] - boxes[::16, :3]).mean())
    cells = np.empty(boxes.shape, np.int32)
    shape = np.ones(3, np.int32)
    origin = np.array([column.min() for column in boxes.T[:3]])
    _find_cell_ranges(boxes, origin, cell_size, cells, shape)

    # Counting sort: the first pass counts each cell's active faces, and the second lists them.
    ends = np.zeros(shape, np.int32)
    _bin_faces(cells, is_active, ends, np.empty(0, np.int32))
    members = np.empty(ends.sum(), np.int32)
    starts = np.cumsum(ends, dtype=np.int32).reshape(shape) - ends
    ends = starts.copy()
    _bin_faces(cells, is_active, ends, members)
    is_intersecting = np.zeros(len(boxes), bool)
    _test_face_pairs(
        mesh.vertices, mesh.faces, boxes, cells, starts, ends, members, is_active, is_intersecting
    )
    return is_intersecting


@kernel
def _bound_faces(
    vertices: Array, faces: Array, is_moved: Array, boxes: Array, is_active: Array
) -> None:
    """Write each face's lower and upper corner, and whether it has a moved vertex."""
    for face in range(len(faces)):
        i, j, k = np.uintp(faces[face, 0]), np.uintp(faces[face, 1]), np.uintp(faces[face, 2])
        is_active[face] = is_moved[i] | is_moved[j] | is_moved[k]
        for axis in range(3):
            a, b, c = vertices[i, axis], vertices[j, axis], vertices[k, axis]
            boxes[face, axis], boxes[face, axis + 3] = min(a, b, c), max(a, b, c)


@kernel
def _find_cell_ranges(
    boxes: Array, origin: Array, cell_size: float, cells: Array, shape: Array
) -> None:
    """Write the cell of each corner of `boxes`, and raise `shape` to contain them."""
    for face in range(len(boxes)):
        for axis in range(3):
            for column in (axis, axis + 3):
                cells[face, column] = (boxes[face, column] - origin[axis]) / cell_size
            shape[axis] = max(shape[axis], cells[face, axis + 3] + 1)


@kernel
def _bin_faces(cells: Array, is_active: Array, ends: Array, members: Array) -> None:
    """Increment `ends` for each cell of an active face, and fill `members` if non-empty."""
    for face in range(len(cells)):
        if not is_active[face]:
            continue
        for i in range(cells[face, 0], cells[face, 3] + 1):
            for j in range(cells[face, 1], cells[face, 4] + 1):
                for k in range(cells[face, 2], cells[face, 5] + 1):
                    if len(members):
                        members[ends[i, j, k]] = face
                    ends[i, j, k] += 1


@inlined
def _has_crossing_edge(vertices: Array, faces: Array, first: int, second: int) -> bool:
    """Return whether an edge of face `first` crosses face `second` without sharing a vertex."""
    i, j, k = faces[second, 0], faces[second, 1], faces[second, 2]
    for edge in range(3):
        p, q = faces[first, edge], faces[first, edge - 1]
        if (p == i) | (p == j) | (p == k) | (q == i) | (q == j) | (q == k):
            continue
        a = get_point(vertices, i)
        ab, ac = subtract(get_point(vertices, j), a), subtract(get_point(vertices, k), a)
        start, end = subtract(get_point(vertices, p), a), subtract(get_point(vertices, q), a)
        normal = cross(ab, ac)
        start_height, end_height = dot(normal, start), dot(normal, end)
        if start_height * end_height < 0:
            moment = cross(start, end)
            u, v = (
                -dot(ac, moment) / (end_height - start_height),
                dot(ab, moment) / (end_height - start_height),
            )
            if u > 0 and v > 0 and u + v < 1:
                return True
    return False


@kernel
def _test_face_pairs(
    vertices: Array,
    faces: Array,
    boxes: Array,
    cells: Array,
    starts: Array,
    ends: Array,
    members: Array,
    is_active: Array,
    is_intersecting: Array,
) -> None:
    """Set `is_intersecting` for both faces of each intersecting pair that has an active face."""
    for a in range(len(faces)):
        last = a if is_active[a] else len(faces)  # Two active faces are tested once.
        for i in range(cells[a, 0], cells[a, 3] + 1):
            for j in range(cells[a, 1], cells[a, 4] + 1):
                for k in range(cells[a, 2], cells[a, 5] + 1):
                    for member in range(starts[i, j, k], ends[i, j, k]):
                        b: Any = np.uintp(members[np.uintp(member)])
                        if b >= np.uintp(last):
                            break
                        # Each pair is tested in the first cell that it shares.
                        is_candidate = True
                        for axis, index in enumerate((i, j, k)):
                            is_candidate &= max(cells[a, axis], cells[b, axis]) == index
                            is_candidate &= boxes[a, axis] <= boxes[b, axis + 3]
                            is_candidate &= boxes[b, axis] <= boxes[a, axis + 3]
                        if is_candidate and (
                            _has_crossing_edge(vertices, faces, a, b)
                            or _has_crossing_edge(vertices, faces, b, a)
                        ):
                            is_intersecting[a] = is_intersecting[b] = True
