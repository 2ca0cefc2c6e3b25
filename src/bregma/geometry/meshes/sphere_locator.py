"""Point location on a triangulated sphere that is centred on the origin."""

import numpy as np

from bregma.compute import Array, inlined, kernel, parallel_for
from bregma.geometry import Mesh
from bregma.geometry.fields import cross
from bregma.geometry.interpolate import Triple
from bregma.geometry.meshes.closest import BarycentricCoordinates
from bregma.geometry.meshes.shape import dot, get_point, sort_half_edges, subtract

_FACES_PER_CELL = 1.5  # Affects only speed.
_MAX_STEP_COUNT = 10_000  # Several laps of the finest mesh; only flipped faces can exhaust it.
_WEIGHT_TOLERANCE = 1e-9  # Ends a walk on an edge despite rounding.


class SphereLocator:
    """Projects points radially onto a spherical mesh, by walking from face to face.

    A cube map of face indices gives each walk a start near its end.
    """

    def __init__(self, sphere: Mesh) -> None:
        self._sphere = sphere
        self._adjacent_faces = np.repeat(np.arange(len(sphere.faces), dtype=np.int32), 3)
        _find_adjacent_faces(sphere.faces, *sort_half_edges(sphere), self._adjacent_faces)
        self._cell_count = max(round((len(sphere.faces) / 6 / _FACES_PER_CELL) ** 0.5), 1)
        cube_map = np.full(6 * self._cell_count**2, -1, np.int32)
        _fill_cube_map(sphere.vertices, sphere.faces, self._cell_count, cube_map)
        # A cell without a face takes the previous one's, or the next one's at the start of a row.
        rows = cube_map.reshape(-1, self._cell_count)
        for view in (rows, rows[:, ::-1]):
            columns = np.maximum.accumulate((view >= 0) * np.arange(self._cell_count), axis=1)
            view[:] = np.take_along_axis(view, columns, axis=1)
        self._cube_map = cube_map.clip(0)

    def __call__(self, points: Array, last_faces: Array | None = None) -> BarycentricCoordinates:
        """Locate the directions of (n, 3) `points`.

        For points that move in small steps, pass the same `create_face_cache` as `last_faces`.
        """
        points = np.ascontiguousarray(points, np.float64)
        corners, weights = np.empty(points.shape, np.int32), np.empty(points.shape, np.float32)
        last_faces = create_face_cache(len(points)) if last_faces is None else last_faces
        mesh = (self._sphere.vertices, self._sphere.faces, self._adjacent_faces)
        starts = (self._cube_map, self._cell_count, last_faces)
        parallel_for(_walk_to_points, len(points), *mesh, *starts, points, corners, weights)
        return BarycentricCoordinates(corners, weights)


def create_face_cache(point_count: int) -> Array:
    """Return an array in which one `SphereLocator` keeps the last face of each point."""
    return np.full(point_count, -1, np.int32)


@kernel
def _find_adjacent_faces(faces: Array, starts: Array, half_edges: Array, adjacent: Array) -> None:
    """Write the face across each half-edge, where there is one."""
    for face in range(len(faces)):
        for corner in range(3):
            start, end = faces[face, corner], faces[face, (corner + 1) % 3]
            for slot in range(starts[end], starts[end + 1]):
                other, other_corner = divmod(np.uintp(half_edges[slot]), np.uintp(3))
                if faces[other, (other_corner + np.uintp(1)) % np.uintp(3)] == start:
                    adjacent[3 * face + corner] = other


@inlined
def _find_cell(point: Triple, cell_count: int) -> int:
    """Return the flat index of the cube map's cell in the direction of `point`."""
    (depth, u, v), side = point, 0
    if abs(u) > abs(depth):
        depth, u, side = u, depth, 2
    if abs(v) > abs(depth):
        depth, v, side = v, depth, 4
    row = min(max(int((u / depth + 1) * cell_count / 2), 0), cell_count - 1)
    column = min(max(int((v / depth + 1) * cell_count / 2), 0), cell_count - 1)
    return ((side + (depth < 0)) * cell_count + row) * cell_count + column


@kernel
def _fill_cube_map(vertices: Array, faces: Array, cell_count: int, cube_map: Array) -> None:
    for face in range(len(faces)):
        a = get_point(vertices, faces[face, 0])
        b, c = get_point(vertices, faces[face, 1]), get_point(vertices, faces[face, 2])
        centre = (a[0] + b[0] + c[0], a[1] + b[1] + c[1], a[2] + b[2] + c[2])
        cube_map[_find_cell(centre, cell_count)] = face


@kernel
def _walk_to_points(
    start: int,
    stop: int,
    vertices: Array,
    faces: Array,
    adjacent_faces: Array,
    cube_map: Array,
    cell_count: int,
    last_faces: Array,
    points: Array,
    corners: Array,
    weights: Array,
) -> None:
    """Cross edges that separate the current face from the point, until none does."""
    for n in range(start, stop):
        point = get_point(points, n)
        face, random_state = last_faces[n], 1
        if face < 0:
            face = cube_map[_find_cell(point, cell_count)]
        for _ in range(_MAX_STEP_COUNT):
            i, j, k = faces[face, 0], faces[face, 1], faces[face, 2]
            a, b, c = get_point(vertices, i), get_point(vertices, j), get_point(vertices, k)
            u = dot(point, cross(b, subtract(c, b)))
            v = dot(point, cross(c, subtract(a, c)))
            w = dot(point, cross(a, subtract(b, a)))
            limit = -_WEIGHT_TOLERANCE * abs(u + v + w)
            if min(u, v, w) >= limit:
                break
            # A fixed choice between two such edges can cycle, unless the mesh is Delaunay.
            random_state = random_state * 16807 & 0x7FFFFFFF
            if random_state & 0x40000000:
                edge = 0 if w < limit else 1 if u < limit else 2
            else:
                edge = 2 if v < limit else 1 if u < limit else 0
            face = adjacent_faces[3 * face + edge]
        u, v, w = max(u, 1e-30), max(v, 0.0), max(w, 0.0)
        last_faces[n], scale = face, 1 / (u + v + w)
        corners[n, 0], corners[n, 1], corners[n, 2] = i, j, k
        weights[n, 0], weights[n, 1], weights[n, 2] = u * scale, v * scale, w * scale
