"""Untangling: the removal of flipped faces from a spherical mesh centred on the origin."""

import numpy as np

from bregma.compute import Array, inlined, kernel
from bregma.geometry import Mesh
from bregma.geometry.fields import cross
from bregma.geometry.meshes.shape import (
    VertexAdjacency,
    dot,
    find_incident_faces,
    get_point,
    scale_to_length,
    subtract,
)

# The constants below are heuristic.
_MIN_RELATIVE_AREA = 2e-3  # A face below this fraction of the mean area is degenerate.
_MAX_ATTEMPTS = 30
_EPSILON_SCHEDULE = np.geomspace(0.3, 1e-3, 6)  # Regularisation of the barrier against flips.
_STEP_LENGTHS = (1.6, 0.8, 0.2)  # Line search, starting with over-relaxation.
_REFERENCE_DIRECTION = (0.36, 0.48, 0.8)  # An arbitrary unit vector that orients tangent planes.


def _compute_signed_areas(vertices: Array, faces: Array) -> Array:
    """Return the signed face areas after rounding `vertices` to float32, as files store them."""
    areas = np.empty(len(faces))
    _fill_signed_areas(vertices.astype(np.float32).astype(np.float64), faces, areas)
    return areas


@kernel
def _fill_signed_areas(vertices: Array, faces: Array, areas: Array) -> None:
    for face in range(len(faces)):
        a = get_point(vertices, faces[face, 0])
        b, c = get_point(vertices, faces[face, 1]), get_point(vertices, faces[face, 2])
        areas[face] = dot(cross(subtract(b, a), subtract(c, a)), scale_to_length(a, 0.5))


def find_flipped_faces(sphere: Mesh) -> Array:
    """Return whether each face of `sphere` has an inward normal."""
    return np.asarray(_compute_signed_areas(sphere.vertices, sphere.faces) <= 0)


def untangle_sphere(sphere: Mesh, neighbours: VertexAdjacency) -> Mesh:
    """Remove flipped and degenerate faces by relaxing a growing neighbourhood of each.

    The vertices minimise the distortion energy of Garanzha et al. (2021), whose barrier against
    flips tightens as epsilon decreases. Some flips may remain after `_MAX_ATTEMPTS`.
    """
    vertices, faces = sphere.vertices.copy(), sphere.faces
    areas = _compute_signed_areas(vertices, faces)
    mean_area = float(np.abs(areas).mean())
    if areas.min() > _MIN_RELATIVE_AREA * mean_area:
        return sphere
    starts, incident_faces = find_incident_faces(sphere)
    for attempt in range(_MAX_ATTEMPTS):
        is_tangled = np.zeros(len(vertices), bool)
        is_tangled[faces[areas <= _MIN_RELATIVE_AREA * mean_area]] = True
        if not is_tangled.any():
            break
        is_free = neighbours.dilate_selection(is_tangled, 1 + attempt)
        for epsilon in _EPSILON_SCHEDULE:
            free_vertices = np.flatnonzero(is_free)
            _relax_vertices(
                vertices,
                faces,
                starts,
                incident_faces,
                free_vertices,
                mean_area,
                epsilon,
                3 + 2 * attempt,
            )
        is_changed = is_free[faces.T].any(axis=0)
        areas[is_changed] = _compute_signed_areas(vertices, faces[is_changed])
    return Mesh(vertices, faces)


@inlined
def _compute_energy(x: float, y: float, ring: Array, epsilon: float) -> float:
    """Return the distortion energy of a vertex at (x, y) in its tangent plane.

    Each row of `ring` holds the other two corners of one incident face. The divisor 7 is about 4 *
    sqrt(3), the sum of squared edge lengths of an equilateral triangle of unit area.
    """
    total = 0.0
    for n in range(len(ring)):
        ax, ay, bx, by = ring[n, 0] - x, ring[n, 1] - y, ring[n, 2] - x, ring[n, 3] - y
        area = (ax * by - ay * bx) / 2
        squared_lengths = ax**2 + ay**2 + bx**2 + by**2 + (ax - bx) ** 2 + (ay - by) ** 2
        total += (squared_lengths / 7 + 1 + area**2) / (area + np.sqrt(area**2 + epsilon**2))
    return total


@inlined
def _compute_newton_step(ring: Array, epsilon: float) -> tuple[float, float]:
    """Return the Newton step for `_compute_energy` from the origin, with a convex Hessian."""
    gx = gy = xx = xy = yy = 0.0
    for n in range(len(ring)):
        ax, ay, bx, by = ring[n, 0], ring[n, 1], ring[n, 2], ring[n, 3]
        area, dx, dy = (ax * by - ay * bx) / 2, (ay - by) / 2, (bx - ax) / 2
        squared_lengths = ax**2 + ay**2 + bx**2 + by**2 + (ax - bx) ** 2 + (ay - by) ** 2
        numerator, root = squared_lengths / 7 + 1 + area**2, np.sqrt(area**2 + epsilon**2)
        scale = 1 / (area + root)
        first_derivative, second_derivative = (
            scale * (2 * area - numerator / root),
            scale * (2 + 2 * numerator / root**2),
        )
        gx += first_derivative * dx - scale * (ax + bx) * 2 / 7
        gy += first_derivative * dy - scale * (ay + by) * 2 / 7
        xx += second_derivative * dx * dx + scale * 4 / 7
        yy += second_derivative * dy * dy + scale * 4 / 7
        xy += second_derivative * dx * dy
    determinant = xx * yy - xy * xy
    return (xy * gy - yy * gx) / determinant, (xy * gx - xx * gy) / determinant


@kernel
def _relax_vertices(
    vertices: Array,
    faces: Array,
    starts: Array,
    incident_faces: Array,
    free_vertices: Array,
    mean_area: float,
    epsilon: float,
    iteration_count: int,
) -> None:
    """Take Newton steps for `free_vertices` in their tangent planes, in units of `mean_area`."""
    ring_buffer = np.empty((len(incident_faces), 4))
    for _ in range(iteration_count):
        for v in free_vertices:
            position, ring = get_point(vertices, v), ring_buffer[: starts[v + 1] - starts[v]]
            u_axis = scale_to_length(cross(position, _REFERENCE_DIRECTION), mean_area**-0.5)
            v_axis = scale_to_length(cross(position, u_axis), mean_area**-0.5)
            for n in range(len(ring)):
                face = incident_faces[starts[v] + n]
                corner = (faces[face, 1] == v) + 2 * (faces[face, 2] == v)
                for k in range(2):
                    edge = subtract(
                        get_point(vertices, faces[face, (corner + 1 + k) % 3]), position
                    )
                    ring[n, 2 * k], ring[n, 2 * k + 1] = dot(edge, u_axis), dot(edge, v_axis)
            (x, y), initial_energy = (
                _compute_newton_step(ring, epsilon),
                _compute_energy(0.0, 0.0, ring, epsilon),
            )
            for length in _STEP_LENGTHS:
                if _compute_energy(length * x, length * y, ring, epsilon) < initial_energy:
                    a, b = -length * x * mean_area, -length * y * mean_area
                    negative_step = (
                        a * u_axis[0] + b * v_axis[0],
                        a * u_axis[1] + b * v_axis[1],
                        a * u_axis[2] + b * v_axis[2],
                    )
                    new_position = scale_to_length(
                        subtract(position, negative_step), np.sqrt(dot(position, position))
                    )
                    vertices[v, 0], vertices[v, 1], vertices[v, 2] = new_position
                    break
