"""The fsaverage spheres at every resolution, and resampling of vertex values to fsaverage5."""

from functools import cache

import numpy as np

from bregma.compute import Array
from bregma.cortex.spherical_mapping import load_fsaverage5
from bregma.errors import InputError
from bregma.geometry import Mesh
from bregma.geometry.meshes.closest import BarycentricCoordinates
from bregma.geometry.meshes.shape import VertexAdjacency
from bregma.geometry.meshes.sphere import project_to_sphere

FSAVERAGE5_LEVEL = 5
# Subdivision level by vertex count, from fsaverage3 to fsaverage (level 7).
LEVELS_BY_VERTEX_COUNT = {10 * 4**level + 2: level for level in range(3, 8)}


def get_fsaverage_level(vertex_count: int) -> int:
    """Return the subdivision level of the fsaverage mesh that has `vertex_count` vertices."""
    if vertex_count not in LEVELS_BY_VERTEX_COUNT:
        raise InputError(
            "expected the vertex count of an fsaverage hemisphere "
            f"({', '.join(map(str, LEVELS_BY_VERTEX_COUNT))}), received {vertex_count}"
        )
    return LEVELS_BY_VERTEX_COUNT[vertex_count]


@cache
def build_fsaverage_sphere(level: int) -> Mesh:
    """Return the sphere of either hemisphere at `level`, in FreeSurfer's vertex order."""
    if level == FSAVERAGE5_LEVEL:
        return Mesh(*load_fsaverage5("sphere", "lh"))
    if level > FSAVERAGE5_LEVEL:
        return subdivide_sphere(build_fsaverage_sphere(level - 1))
    finer = build_fsaverage_sphere(level + 1)
    face_count = len(finer.faces) // 4
    children = finer.faces[face_count:].reshape(face_count, 3, 3)
    faces = np.column_stack([finer.faces[:face_count, 0], children[:, 2, 1], children[:, 0, 2]])
    return Mesh(finer.vertices[: faces.max() + 1], faces)


def subdivide_sphere(sphere: Mesh) -> Mesh:
    """Split each face in four, numbering the new vertices and faces as fsaverage does."""
    edges = np.sort(sphere.faces[:, [2, 0, 1, 2, 0, 1]].reshape(-1, 2).astype(np.int64), axis=1)
    _, first_use, inverse = np.unique(edges @ (1 << 32, 1), return_index=True, return_inverse=True)
    midpoint_indices = len(sphere.vertices) + first_use.argsort().argsort()[inverse]
    (a, b, c), (ca, bc, ab) = sphere.faces.T, midpoint_indices.reshape(-1, 3).T
    children = np.column_stack([ca, bc, c, ab, bc, ca, ab, b, bc]).reshape(-1, 3)
    midpoints = project_to_sphere(sphere.vertices[edges[np.sort(first_use)]].sum(axis=1))
    return Mesh(
        np.concatenate([sphere.vertices, midpoints]),
        np.concatenate([np.column_stack([a, ab, ca]), children]),
    )


def average_onto_fsaverage5(
    values: Array, weights: Array, coordinates: BarycentricCoordinates
) -> Array:
    """Return the weighted mean of the `values` around each fsaverage5 vertex, or 0 if none.

    `coordinates` locates each value on the fsaverage5 sphere.
    """
    sphere = build_fsaverage_sphere(FSAVERAGE5_LEVEL)
    indices, neighbours = coordinates.corners.ravel(), VertexAdjacency(sphere)

    def accumulate_terms(terms: Array) -> Array:
        contributions = (coordinates.weights * terms[:, None]).ravel()
        sums = np.bincount(indices, contributions, len(sphere.vertices))
        # Where the sphere is stretched, a vertex receives no value and takes its neighbours'.
        return np.asarray(sums + 1e-6 * neighbours.average_neighbours(sums))

    weight = accumulate_terms(weights)
    return np.asarray(
        accumulate_terms(values * weights) / np.where(weight, weight, np.inf), np.float32
    )
