"""Areas, normals, curvature and surface smoothing on a triangle mesh."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.polynomial import Chebyshev

from bregma.compute import Array, inlined, kernel, parallel_for
from bregma.geometry import Mesh
from bregma.geometry.fields import cross
from bregma.geometry.interpolate import Triple
from bregma.simd import add_scaled_vector, create_zero_vector, load_vector, store_vector

if TYPE_CHECKING:
    from scipy import sparse

_TAUBIN_FACTORS = (0.5, -0.53)  # Taubin's lambda and mu, for a pass band of about 0.1.
_WEIGHT_EPSILON = 1e-4  # Keeps a weighted mean defined where all weights are 0.
_LANE_COUNT = 4  # The channels that are smoothed together.
_RING_SIZE = 8  # Few vertices have more neighbours.


@inlined
def get_point(points: Array, index: int) -> Triple:
    """Return row `index` of (n, 3) `points` as a tuple."""
    return points[index, 0], points[index, 1], points[index, 2]


@inlined
def subtract(a: Triple, b: Triple) -> Triple:
    """Return the vector `a - b`."""
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@inlined
def dot(a: Triple, b: Triple) -> float:
    """Return the dot product of `a` and `b`."""
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inlined
def add_scaled(a: Triple, factor: float, b: Triple) -> Triple:
    """Return the vector `a + factor * b`."""
    return a[0] + factor * b[0], a[1] + factor * b[1], a[2] + factor * b[2]


@inlined
def scale_to_length(vector: Triple, length: float) -> Triple:
    """Return `vector` scaled to `length`, or zero if it is zero."""
    factor = length / max(np.sqrt(dot(vector, vector)), 1e-20)
    return factor * vector[0], factor * vector[1], factor * vector[2]


def compute_dot_products(first: Array, second: Array) -> Array:
    """Return the dot products of two (..., 3) arrays along the last axis."""
    return np.asarray(np.einsum("...i,...i->...", first, second))


def compute_norms(vectors: Array) -> Array:
    """Return the Euclidean norms of (..., 3) `vectors`."""
    return np.asarray(np.sqrt(compute_dot_products(vectors, vectors)))


def normalise_vectors(vectors: Array) -> Array:
    """Scale (..., 3) `vectors` to unit length, leaving zero vectors unchanged."""
    rows = np.array(vectors, np.float64, order="C").reshape(-1, 3)
    _normalise_rows(rows)
    return rows.reshape(vectors.shape).astype(np.result_type(vectors, np.float32), copy=False)


@kernel
def _normalise_rows(rows: Array) -> None:
    for n in range(len(rows)):
        rows[n, 0], rows[n, 1], rows[n, 2] = scale_to_length(get_point(rows, n), 1.0)


@kernel
def _accumulate_face_normals(vertices: Array, faces: Array, normals: Array, areas: Array) -> None:
    """Add each face's unnormalised normal and a third of its area to each of its vertices."""
    for face in range(len(faces)):
        a = get_point(vertices, faces[face, 0])
        b, c = get_point(vertices, faces[face, 1]), get_point(vertices, faces[face, 2])
        normal = cross(subtract(b, a), subtract(c, a))
        corner_area = np.sqrt(dot(normal, normal)) / 6
        for corner in range(3):
            vertex = faces[face, corner]
            areas[vertex] += corner_area
            for axis in range(3):
                normals[vertex, axis] += normal[axis]


def _compute_normals_and_areas(mesh: Mesh) -> tuple[Array, Array]:
    normals, areas = np.zeros_like(mesh.vertices), np.zeros(len(mesh.vertices))
    _accumulate_face_normals(mesh.vertices, mesh.faces, normals, areas)
    return normals, areas


def compute_vertex_normals(mesh: Mesh) -> Array:
    """Return the (n, 3) area-weighted outward unit normals."""
    return normalise_vectors(_compute_normals_and_areas(mesh)[0])


def compute_vector_areas(mesh: Mesh) -> Array:
    """Return a third of the summed area-weighted normals of each vertex's faces, as (n, 3)."""
    return _compute_normals_and_areas(mesh)[0] / 6


def compute_vertex_areas(mesh: Mesh) -> Array:
    """Return the barycentric area of each vertex in square mm."""
    return _compute_normals_and_areas(mesh)[1]


def get_half_edges(mesh: Mesh) -> tuple[Array, Array]:
    """Return the start and end vertices of each face's three half-edges, in face order."""
    return mesh.faces.ravel(), mesh.faces[:, (1, 2, 0)].ravel()


def sort_half_edges(mesh: Mesh) -> tuple[Array, Array]:
    """Return `starts` and `half_edges`, where `half_edges[starts[v]:starts[v + 1]]` leave vertex v.

    Half-edge n belongs to face `n // 3`.
    """
    corners = mesh.faces.ravel()
    starts = np.append(0, np.bincount(corners, minlength=len(mesh.vertices)).cumsum())
    half_edges = np.empty(len(corners), np.int32)
    _sort_by_counting(corners, starts.copy(), half_edges)
    return starts, half_edges


@kernel
def _sort_by_counting(keys: Array, cursors: Array, order: Array) -> None:
    for index in range(len(keys)):
        order[cursors[keys[index]]] = index
        cursors[keys[index]] += 1


def find_incident_faces(mesh: Mesh) -> tuple[Array, Array]:
    """Return `starts` and `faces`, where `faces[starts[v]:starts[v + 1]]` contain vertex v."""
    starts, half_edges = sort_half_edges(mesh)
    return starts, half_edges // 3


def _compute_squared_edge_lengths(mesh: Mesh) -> Array:
    """Return the squared length of each half-edge."""
    start, end = get_half_edges(mesh)
    edges = mesh.vertices.take(start, axis=0) - mesh.vertices.take(end, axis=0)
    return compute_dot_products(edges, edges)


def compute_euler_characteristic(mesh: Mesh) -> int:
    """Return V - E + F, which is 2 for a closed surface of genus 0."""
    start, end = get_half_edges(mesh)
    keys = np.sort(np.minimum(start, end).astype(np.int64) << 32 | np.maximum(start, end))
    return len(mesh.vertices) - (1 + int(np.count_nonzero(np.diff(keys)))) + len(mesh.faces)


class VertexAdjacency:
    """Averaging and smoothing operators for per-vertex (n, ...) values on a closed mesh."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, (starts, half_edges) = mesh, sort_half_edges(mesh)
        self._valences, self._neighbours = np.diff(starts), get_half_edges(mesh)[1].take(half_edges)
        self._weights = (1 / np.maximum(self._valences, 1)).astype(np.float32)
        # The rings are padded with an extra vertex of value 0, so that branches are predictable.
        self._padded_starts = np.append(0, np.cumsum(-(-self._valences // _RING_SIZE) * _RING_SIZE))
        self._padded_rings = np.full(self._padded_starts[-1], len(self._valences), np.uint32)
        shifts = np.repeat((self._padded_starts - starts)[:-1], self._valences)
        self._padded_rings[np.arange(len(shifts)) + shifts] = self._neighbours

    @cached_property
    def matrix(self) -> "sparse.csr_array":
        """The sparse operator of `average_neighbours`."""
        from scipy import sparse

        starts = np.append(0, self._valences.cumsum()).astype(np.int32)
        return sparse.csr_array(
            (np.repeat(self._weights, self._valences), self._neighbours, starts),
            (len(self._weights),) * 2,
        ).sorted_indices()

    @cached_property
    def _step_variance(self) -> float:
        return float(_compute_squared_edge_lengths(self._mesh).mean()) / 2

    def _apply_series(self, values: Array, coefficients: Array) -> Array:
        """Apply the Chebyshev series with `coefficients` in the averaging operator, in float32."""
        if len(values) != len(self._weights):
            raise ValueError(f"expected {len(self._weights)} vertex values, received {len(values)}")
        columns = np.ascontiguousarray(values, np.float32).reshape(len(values), -1)
        out = np.empty_like(columns)
        parallel_for(
            _sum_chebyshev_terms,
            -(-columns.shape[1] // _LANE_COUNT),
            self._padded_starts,
            self._padded_rings,
            self._weights,
            coefficients.astype(np.float32),
            columns,
            out,
        )
        return out.reshape(values.shape)

    def average_neighbours(self, values: Array) -> Array:
        """Return the mean of `values` over each vertex's one-ring."""
        return self._apply_series(values, np.array([0, 1]))

    def dilate_selection(self, is_selected: Array, ring_count: int = 1) -> Array:
        """Dilate the vertex mask `is_selected` by `ring_count` rings of neighbours."""
        for _ in range(ring_count):
            is_selected = is_selected | (
                self.average_neighbours(is_selected.astype(np.float32)) > 0
            )
        return is_selected

    def smooth_values(self, values: Array, sigma: float, weights: Array | None = None) -> Array:
        """Smooth `values` with a geodesic Gaussian of `sigma` mm and optional vertex `weights`.

        The heat kernel is evaluated as a Chebyshev series, so the cost is linear in `sigma`.
        """
        if weights is not None:
            weights = (weights + _WEIGHT_EPSILON).reshape(-1, *[1] * (values.ndim - 1))
            return np.asarray(
                self.smooth_values(values * weights, sigma) / self.smooth_values(weights, sigma)
            )
        step_count = sigma**2 / self._step_variance
        # The coefficients decay like a Gaussian of variance `step_count`: keep five sigmas.
        term_count = int(5 * np.sqrt(step_count)) + 6
        angles = np.linspace(0, 2 * np.pi, 4 * term_count, endpoint=False)
        spectrum = np.fft.rfft(np.exp(step_count * (np.cos(angles) - 1)), norm="forward")
        spectrum[1:] *= 2
        return self._apply_series(values, spectrum.real[:term_count])

    def smooth_taubin(self, vertices: Array, iteration_count: int) -> Array:
        """Smooth `vertices` without shrinkage by the lambda-mu filter of Taubin (1995)."""
        shrink, expand = (Chebyshev([1 - factor, factor]) for factor in _TAUBIN_FACTORS)
        return self._apply_series(vertices, ((shrink * expand) ** iteration_count).coef)


@kernel
def _sum_chebyshev_terms(
    start: int,
    stop: int,
    starts: Array,
    neighbours: Array,
    weights: Array,
    coefficients: Array,
    values: Array,
    out: Array,
) -> None:
    """Evaluate the series by its three-term recurrence, for each block of `_LANE_COUNT` columns."""
    size, zero = (len(values) + 1) * _LANE_COUNT, create_zero_vector(_LANE_COUNT)
    terms, total = np.zeros(2 * size, np.float32), np.zeros(size, np.float32)
    for block in range(start, stop):
        first = block * _LANE_COUNT
        lane_count = min(_LANE_COUNT, values.shape[1] - first)
        for vertex in range(len(values)):
            store_vector(terms, size + vertex * _LANE_COUNT, zero)
            for lane in range(lane_count):
                element = np.uintp(vertex * _LANE_COUNT + lane)
                terms[element] = values[vertex, np.uintp(first + lane)]
                total[element] = coefficients[0] * terms[element]
        for order in range(1, len(coefficients)):
            source, target = (1 - order % 2) * size, order % 2 * size
            gain = np.float32(min(order, 2))
            for vertex in range(len(values)):
                ring, n = zero, vertex * _LANE_COUNT
                slot = starts[vertex]
                while slot < starts[vertex + 1]:
                    for offset in range(_RING_SIZE):
                        index = source + neighbours[np.uintp(slot + offset)] * _LANE_COUNT
                        ring = add_scaled_vector(ring, 1, load_vector(terms, index, _LANE_COUNT))
                    slot += _RING_SIZE
                term = add_scaled_vector(zero, -1, load_vector(terms, target + n, _LANE_COUNT))
                term = add_scaled_vector(term, gain * weights[vertex], ring)
                store_vector(terms, target + n, term)
                previous = load_vector(total, n, _LANE_COUNT)
                store_vector(total, n, add_scaled_vector(previous, coefficients[order], term))
        for vertex in range(len(values)):
            for lane in range(lane_count):
                out[vertex, np.uintp(first + lane)] = total[np.uintp(vertex * _LANE_COUNT + lane)]


def compute_mean_curvature(mesh: Mesh, neighbours: VertexAdjacency) -> Array:
    """Return the mean curvature in 1/mm, positive in sulci as in FreeSurfer."""
    x = mesh.vertices
    mean = neighbours.average_neighbours(x)
    start = mesh.faces.ravel()
    mean_squared_length = np.bincount(start, _compute_squared_edge_lengths(mesh)) / np.bincount(
        start
    )
    return np.asarray(
        2
        * compute_dot_products(mean - x, compute_vertex_normals(mesh))
        / np.maximum(mean_squared_length, 1e-6)
    )
