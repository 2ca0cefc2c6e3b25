"""Consistency of a surface with a tissue boundary in an image."""

import numpy as np

from bregma.geometry import Mesh, Volume, sample_volume

_OFFSET_MM = 1.0  # The sampling distance on either side of a face. Heuristic.
_MAX_SAMPLE_COUNT = 20_000


def compute_boundary_consistency(mesh: Mesh, image: Volume) -> float:
    """Return the absolute mean sign of the intensity step across the faces, from 0 to 1."""
    triangles = mesh.vertices[mesh.faces[:: len(mesh.faces) // _MAX_SAMPLE_COUNT + 1]]
    normals = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
    offsets = _OFFSET_MM * normals / np.maximum(np.linalg.norm(normals, axis=1), 1e-12)[:, None]
    outer, inner = (
        sample_volume(image, triangles.mean(axis=1) + sign * offsets) for sign in (1, -1)
    )
    return float(abs(np.mean(outer > inner) - np.mean(outer < inner)))
