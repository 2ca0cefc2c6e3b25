"""As-rigid-as-possible (ARAP) spherical parameterisation of a closed surface."""

import numpy as np
from scipy import sparse

from bregma.compute import Array, kernel
from bregma.geometry import Mesh
from bregma.geometry.fields import cross
from bregma.geometry.meshes.multigrid import MultigridSolver
from bregma.geometry.meshes.shape import (
    add_scaled,
    compute_vertex_areas,
    dot,
    get_point,
    scale_to_length,
    subtract,
)
from bregma.geometry.meshes.sphere import SPHERE_RADIUS_MM, project_to_sphere

# These constants are heuristic.
_MIN_RELATIVE_FACE_AREA = 0.05  # Limits the stiffness of sliver triangles.
_DIAGONAL_REGULARISATION = 1e-8  # Removes the Laplacian's null space.


def parameterise_sphere(sphere: Mesh, surface: Mesh, iteration_count: int = 10) -> Mesh:
    """Refine `sphere`, the spherical map of `surface`, to be as rigid as possible.

    The local step fits a rotation to each triangle, and the global step solves a Poisson system for
    the vertices (Liu et al., 2008), by one multigrid cycle from the last solution. The result may
    have a few flipped faces.
    """
    faces, vertex_count = surface.faces, len(surface.vertices)
    sphere_area = 4 * np.pi * SPHERE_RADIUS_MM**2
    derivatives, weights = np.empty((2, *faces.shape)), np.empty(len(faces))
    _compute_face_derivatives(
        surface.vertices * np.sqrt(sphere_area / compute_vertex_areas(surface).sum()),
        faces,
        _MIN_RELATIVE_FACE_AREA * sphere_area / len(faces),
        derivatives,
        weights,
    )
    gradient = sparse.csr_array(
        (derivatives.ravel(), np.tile(faces.ravel(), 2), np.arange(0, derivatives.size + 1, 3)),
        (2 * len(faces), vertex_count),
    )
    solver = MultigridSolver(
        gradient.T.tocsr() @ gradient + _DIAGONAL_REGULARISATION * sparse.eye_array(vertex_count)
    )
    vertices, solution = sphere.vertices, sphere.vertices.copy()
    for _ in range(iteration_count):
        right_hand_side = np.zeros_like(vertices)
        _accumulate_rotated_axes(vertices, faces, derivatives, weights, right_hand_side)
        solver.refine_solution(solution, right_hand_side)
        solution -= np.einsum("ni->i", solution) / vertex_count
        vertices = project_to_sphere(solution)
    return Mesh(vertices, faces)


@kernel
def _compute_face_derivatives(
    vertices: Array, faces: Array, min_area: float, derivatives: Array, weights: Array
) -> None:
    """Write the corners' coefficients in the derivatives along each face's local u and v axes.

    They are multiplied by `weights`, the square root of twice the face's area.
    """
    for face in range(len(faces)):
        a = get_point(vertices, faces[face, 0])
        b, c = get_point(vertices, faces[face, 1]), get_point(vertices, faces[face, 2])
        opposite_edges = (subtract(c, b), subtract(a, c), subtract(b, a))
        normal = cross(opposite_edges[0], opposite_edges[1])
        weights[face] = np.sqrt(max(np.sqrt(dot(normal, normal)), 2 * min_area))
        first_axis = scale_to_length(opposite_edges[0], 1 / weights[face])
        second_axis = cross(first_axis, scale_to_length(normal, 1.0))
        for corner in range(3):
            derivatives[0, face, corner] = dot(opposite_edges[corner], second_axis)
            derivatives[1, face, corner] = dot(opposite_edges[corner], first_axis)


@kernel
def _accumulate_rotated_axes(
    vertices: Array, faces: Array, derivatives: Array, weights: Array, right_hand_side: Array
) -> None:
    """Add the divergence of the tangent frames that are closest to the faces' Jacobians."""
    for face in range(len(faces)):
        centre = along_u = along_v = (0.0, 0.0, 0.0)
        for corner in range(3):
            point = get_point(vertices, faces[face, corner])
            centre = add_scaled(centre, 1.0, point)
            along_u = add_scaled(along_u, derivatives[0, face, corner], point)
            along_v = add_scaled(along_v, derivatives[1, face, corner], point)
        radial = scale_to_length(centre, 1.0)
        v_axis = scale_to_length(
            cross(radial, add_scaled(along_u, 1.0, cross(along_v, radial))), weights[face]
        )
        u_axis = cross(v_axis, radial)
        for corner in range(3):
            u, v = derivatives[0, face, corner], derivatives[1, face, corner]
            for axis in range(3):
                right_hand_side[faces[face, corner], axis] += u * u_axis[axis] + v * v_axis[axis]
