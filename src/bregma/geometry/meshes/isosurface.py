"""Isosurface extraction by marching tetrahedra.

Each cube is split into six tetrahedra about one diagonal, which gives every voxel 14 neighbours. No
case is ambiguous, so the mesh has the topology of the voxels under that connectivity.
"""

from functools import cache
from itertools import combinations, permutations, product

import numpy as np

from bregma.compute import Array, kernel
from bregma.geometry import Mesh, Volume

EDGE_OFFSETS = np.array(list(product((0, 1), repeat=3))[1:])
NEIGHBOUR_OFFSETS = np.concatenate([EDGE_OFFSETS, -EDGE_OFFSETS])
_EDGE_FRACTION_RANGE = (0.02, 0.98)  # Prevents degenerate faces at voxel centres. Heuristic.


def _triangulate_tetrahedron(corners: Array, inside: Array) -> list[list[tuple[int, int]]]:
    """Return the outward-facing triangles of one tetrahedron, each as three of its edges."""
    edges = [(a, b) for a, b in combinations(range(4), 2) if inside[a] != inside[b]]
    outward = corners[~inside].mean(axis=0) - corners[inside].mean(axis=0)
    triangles: list[list[tuple[int, int]]] = []
    # Of four edges in this order, the first and the last are always opposite.
    for first in range(len(edges) - 2):
        triangle = edges[first : first + 3]
        a, b, c = corners[np.array(triangle)].mean(axis=1)
        triangles.append([*triangle][:: 1 if np.cross(b - a, c - a) @ outward > 0 else -1])
    return triangles


@cache
def _build_cube_table() -> tuple[Array, Array]:
    """Return the triangles of a cube for each bit pattern of its corners, and their counts.

    Corner (x, y, z) has the number 4x + 2y + z. A triangle is three edges, each of two corners.
    """
    table, counts = np.zeros((256, 12, 3, 2), np.uint8), np.zeros(256, np.uint8)
    for order in permutations(np.eye(3, dtype=int)):
        corners = np.cumsum([(0, 0, 0), *order], axis=0)
        numbers = corners @ (4, 2, 1)
        cases = (np.arange(256)[:, None] >> numbers & 1) @ (1 << np.arange(4))
        for case in range(1, 15):
            patterns = np.flatnonzero(cases == case)
            for triangle in _triangulate_tetrahedron(corners, case >> np.arange(4) & 1 > 0):
                table[patterns, counts[patterns]] = numbers[np.array(triangle)]
                counts[patterns] += 1
    return table, counts


def extract_isosurface(field: Volume) -> Mesh:
    """Return the zero level set of `field`, which must not be positive on the grid's edge."""
    values, shape = np.asarray(field.data, np.float32).ravel(), field.grid.shape
    corner_offsets = np.append(0, EDGE_OFFSETS @ (shape[1] * shape[2], shape[2], 1))
    inside = (values > 0).view(np.uint8)
    patterns = np.zeros(len(values) - corner_offsets[-1], np.uint8)
    for corner, offset in enumerate(corner_offsets):
        patterns |= inside[offset : offset + len(patterns)] * np.uint8(1 << corner)
    cubes = np.flatnonzero((patterns != 0) & (patterns != 255))
    patterns = patterns[cubes]

    # A vertex lies on each edge that leaves a cube's first corner and crosses the surface.
    crossings = np.where(patterns & 1, ~patterns, patterns)
    cube_rows = np.zeros(len(values), np.int32)
    cube_rows[cubes] = np.arange(len(cubes))
    vertices = np.empty((np.bitwise_count(crossings).sum(), 3))
    vertex_indices = np.zeros((len(cubes), 8), np.int32)
    _place_vertices(values, shape, corner_offsets, cubes, crossings, vertices, vertex_indices)
    table, counts = _build_cube_table()
    faces = np.empty((counts[patterns].sum(), 3), np.int32)
    _connect_vertices(
        corner_offsets, cubes, patterns, table, counts, cube_rows, vertex_indices, faces
    )
    winding = 1 if np.linalg.det(field.grid.affine) > 0 else -1
    return Mesh(field.grid.to_world(vertices), faces[:, ::winding])


@kernel
def _place_vertices(
    values: Array,
    shape: tuple[int, ...],
    corner_offsets: Array,
    cubes: Array,
    crossings: Array,
    vertices: Array,
    vertex_indices: Array,
) -> None:
    """Write the voxel coordinates of each crossing, and its index by cube and corner."""
    vertex = 0
    for row in range(len(cubes)):
        cube = cubes[row]
        origin = (cube // (shape[1] * shape[2]), cube // shape[2] % shape[1], cube % shape[2])
        for corner in range(1, 8):
            if crossings[row] >> corner & 1:
                fraction = values[cube] / (values[cube] - values[cube + corner_offsets[corner]])
                fraction = min(max(fraction, _EDGE_FRACTION_RANGE[0]), _EDGE_FRACTION_RANGE[1])
                for axis in range(3):
                    vertices[vertex, axis] = origin[axis] + (corner >> (2 - axis) & 1) * fraction
                vertex_indices[row, corner] = vertex
                vertex += 1


@kernel
def _connect_vertices(
    corner_offsets: Array,
    cubes: Array,
    patterns: Array,
    table: Array,
    counts: Array,
    cube_rows: Array,
    vertex_indices: Array,
    faces: Array,
) -> None:
    face = 0
    for row in range(len(cubes)):
        for triangle in range(counts[patterns[row]]):
            for n in range(3):
                start, end = (
                    table[patterns[row], triangle, n, 0],
                    table[patterns[row], triangle, n, 1],
                )
                faces[face, n] = vertex_indices[
                    cube_rows[cubes[row] + corner_offsets[start]], end ^ start
                ]
            face += 1
