"""Detection of a tracker jump, from the discontinuity that it leaves in a reconstructed sweep.

The frames before and after a jump meet along the plane of one frame. Echoes lose their correlation
across that plane alone. Flat anatomy, such as the falx, lowers it across adjacent planes too.
"""

import numpy as np

from bregma.compute import Array, kernel, parallel_for
from bregma.geometry import Grid, Volume, sample_volume
from bregma.geometry.filters import gaussian_filter_voxels

# These constants are heuristic.
_EDGE_POINT_COUNT = 3000
_NORMAL_COUNT = 2500  # These lie about 3 degrees apart.
_CANDIDATE_COUNT = 4
_MIN_AXIS_SIZE = 5
_SECTION_GAP_VOXELS = 2.0
_DETAIL_SIGMA_MM = 3.0
_MIN_AREA_MM2 = 300
_MIN_CORRELATION = 0.25  # A floor on the denominator, for echoes that barely correlate anywhere.
_ENERGY_SIGMA_CELLS, _MIN_INTERIOR_WEIGHT = 1.2, 0.9
_OFFSET_MARGIN_MM = 5
_SUPPRESSION_COSINE, _SUPPRESSION_MM = 0.99, 4  # Non-maximum suppression of Hough peaks.
_REFINEMENT_SIGMAS_MM = (0.8, 0.6, 0.4, 0.3, 0.3)
_SECTION_EXTENT_RATIO = 1.2  # to the sweep's longest side


def measure_discontinuity(sweep: Volume) -> float:
    """Return the largest relative loss of correlation across a plane: 0 for none, 1 for total.

    `sweep` is on its own lattice, so that no interpolation has blurred it, and is NaN outside.
    """
    if min(sweep.grid.shape) < _MIN_AXIS_SIZE:
        return 0.0
    whitening = _compute_whitening(sweep.data)
    indices, directions = _find_edge_points(sweep.data, whitening)
    points = sweep.grid.to_world(indices) - sweep.grid.centre
    planes = _find_candidate_planes(points, directions, whitening @ sweep.grid.affine[:3, :3].T)
    return max((_compute_correlation_drop(sweep, *plane) for plane in planes), default=0.0)


def _compute_whitening(data: Array) -> Array:
    """Return the (3, 3) matrix that makes gradients isotropic: most lie along the beam."""
    origin = data[:-1:3, :-1:3, :-1:3]
    neighbours = data[1::3, :-1:3, :-1:3], data[:-1:3, 1::3, :-1:3], data[:-1:3, :-1:3, 1::3]
    gradients = (np.stack(neighbours) - origin).reshape(3, -1)
    gradients = gradients[:, np.isfinite(gradients).all(axis=0)].astype(np.float64)
    values, vectors = np.linalg.eigh(gradients @ gradients.T + 1e-6 * np.eye(3))
    return np.asarray(vectors * np.sqrt(values[-1] / values) @ vectors.T, np.float32)


def _find_edge_points(data: Array, whitening: Array) -> tuple[Array, Array]:
    """Return the indices whose whitened gradient most exceeds those nearby, and its directions."""
    energy = np.zeros((2, *((np.array(data.shape) - 1) // 2)), np.float32)
    edges = np.zeros((*energy.shape[1:], 6), np.float32)
    parallel_for(_find_cell_maxima, energy.shape[1], data, whitening, energy, edges)
    is_interior = gaussian_filter_voxels(energy[0] > 0, _ENERGY_SIGMA_CELLS) > _MIN_INTERIOR_WEIGHT
    ratios = (
        energy[1] * is_interior / (gaussian_filter_voxels(energy[0], _ENERGY_SIGMA_CELLS) + 1e-12)
    )
    selected = np.flatnonzero(ratios)
    if len(selected) > _EDGE_POINT_COUNT:
        order = np.argpartition(-ratios.reshape(-1)[selected], _EDGE_POINT_COUNT)
        selected = selected[order[:_EDGE_POINT_COUNT]]
    indices, gradients = np.hsplit(edges.reshape(-1, 6)[selected], 2)
    return indices, gradients / np.linalg.norm(gradients, axis=1, keepdims=True)


@kernel
def _find_cell_maxima(
    start: int, stop: int, data: Array, w: Array, energy: Array, edges: Array
) -> None:
    """Summarise the gradients, whitened by the matrix `w`, in each cell of 2x2x2 voxels.

    `energy` receives the total and the maximum squared gradient, and `edges` the index and the
    gradient at that maximum.
    """
    for i in range(start, stop):
        for j in range(energy.shape[2]):
            for k in range(energy.shape[3]):
                if np.isnan(data[2 * i, 2 * j, 2 * k]):
                    continue
                total = maximum = np.float32(0)
                for corner in range(8):
                    x, y, z = 2 * i + corner // 4, 2 * j + corner // 2 % 2, 2 * k + corner % 2
                    value = data[x, y, z]
                    dx, dy = data[x + 1, y, z] - value, data[x, y + 1, z] - value
                    dz = data[x, y, z + 1] - value
                    gx = w[0, 0] * dx + w[0, 1] * dy + w[0, 2] * dz
                    gy = w[1, 0] * dx + w[1, 1] * dy + w[1, 2] * dz
                    gz = w[2, 0] * dx + w[2, 1] * dy + w[2, 2] * dz
                    squared = gx * gx + gy * gy + gz * gz
                    total += squared
                    if squared > maximum:
                        maximum, row = squared, edges[i, j, k]
                        half = 0.5 / (dx * dx + dy * dy + dz * dz)
                        row[0], row[1] = x + half * dx * dx, y + half * dy * dy
                        row[2], row[3], row[4], row[5] = z + half * dz * dz, gx, gy, gz
                if total > 0:  # False for NaN.
                    energy[0, i, j, k], energy[1, i, j, k] = total, maximum


def _find_candidate_planes(
    points: Array, directions: Array, to_direction: Array
) -> list[tuple[Array, float]]:
    """Return the normals and offsets of the strongest peaks of a Hough transform.

    `to_direction` takes a plane's normal to the whitened gradient of an edge along that plane.
    """
    steps = np.arange(_NORMAL_COUNT)
    heights, azimuths = (steps + 0.5) / _NORMAL_COUNT, steps * np.pi * (3 - np.sqrt(5))
    radii = np.sqrt(1 - heights**2)
    normals = np.stack([radii * np.cos(azimuths), radii * np.sin(azimuths), heights], axis=1)
    expected = normals @ to_direction.T
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    radius = int(np.linalg.norm(points, axis=1).max(initial=0)) + _OFFSET_MARGIN_MM
    votes = np.zeros((_NORMAL_COUNT, 2 * radius), np.float32)
    columns = (np.ascontiguousarray(values.T, np.float32) for values in (points, directions))
    parallel_for(
        _accumulate_votes,
        _NORMAL_COUNT,
        np.hstack([normals, expected]).astype(np.float32),
        *columns,
        votes,
    )
    # Two bins against those on either side, so that a thick band of edges scores nothing.
    pairs = votes[:, :-1] + votes[:, 1:]
    scores = pairs[:, 2:-2] - np.maximum(pairs[:, :-4], pairs[:, 4:])
    offsets = np.arange(scores.shape[1]) + 3.0 - radius
    planes: list[tuple[Array, float]] = []
    while len(planes) < _CANDIDATE_COUNT and scores.max() > 0:
        row, column = np.unravel_index(scores.argmax(), scores.shape)
        weights = (directions @ expected[row]) ** 2
        planes.append(_refine_plane(points, weights, normals[row], float(offsets[column])))
        cosines = normals @ normals[row]
        for neighbour in np.flatnonzero(np.abs(cosines) > _SUPPRESSION_COSINE):
            scores[
                neighbour,
                np.abs(np.sign(cosines[neighbour]) * offsets - offsets[column]) < _SUPPRESSION_MM,
            ] = 0
    return planes


@kernel
def _accumulate_votes(
    start: int, stop: int, normals: Array, points: Array, directions: Array, votes: Array
) -> None:
    radius = np.float32(votes.shape[1] // 2)
    for row in range(start, stop):
        x, y, z = normals[row, 0], normals[row, 1], normals[row, 2]
        u, v, w = normals[row, 3], normals[row, 4], normals[row, 5]
        for n in range(points.shape[1]):
            cosine = u * directions[0, n] + v * directions[1, n] + w * directions[2, n]
            offset = x * points[0, n] + y * points[1, n] + z * points[2, n]
            votes[row, np.uintp(offset + radius)] += cosine * cosine


def _refine_plane(
    points: Array, edge_weights: Array, normal: Array, offset: float
) -> tuple[Array, float]:
    """Fit a plane to the edge points near it, by iteratively reweighted least squares."""
    for sigma_mm in _REFINEMENT_SIGMAS_MM:
        weights = np.exp(-(((points @ normal - offset) / sigma_mm) ** 2) / 2)
        weights = weights * edge_weights + 1e-12
        centre = np.average(points, axis=0, weights=weights)
        normal = np.linalg.eigh((points - centre).T * weights @ (points - centre))[1][:, 0]
        offset = float(centre @ normal)
    return normal, offset


def _compute_correlation_drop(sweep: Volume, normal: Array, offset: float) -> float:
    """Compare the correlation across a plane with that across the plane on either side."""
    gap = _SECTION_GAP_VOXELS * np.linalg.norm(normal @ sweep.grid.affine[:3, :3])
    axes = np.vstack([gap * normal, np.linalg.svd(normal[None])[2][1:]]).T
    size = int((sweep.grid.spacing * sweep.grid.shape).max() * _SECTION_EXTENT_RATIO) + 1
    grid = Grid.from_centre((4, size, size), axes, sweep.grid.centre + offset * normal)
    sections = sample_volume(sweep, grid.compute_points(), fill=np.nan)
    is_valid = np.asarray(np.isfinite(sections).all(axis=0))
    if np.count_nonzero(is_valid) < _MIN_AREA_MM2:
        return 0.0
    sigmas = (0, _DETAIL_SIGMA_MM, _DETAIL_SIGMA_MM)
    sections, weights = (
        np.where(is_valid, sections, 0),
        gaussian_filter_voxels(is_valid[None], sigmas) + 1e-6,
    )
    detail = (sections - gaussian_filter_voxels(sections, sigmas) / weights) * is_valid
    # Equalised, so that no single bright structure decides the correlation.
    detail /= np.sqrt(gaussian_filter_voxels(detail**2, sigmas) / weights) + 1e-6
    detail = detail[:, is_valid]
    detail /= np.linalg.norm(detail, axis=1, keepdims=True) + 1e-12
    before, across, after = (detail[:-1] * detail[1:]).sum(axis=1)
    return float((min(before, after) - across) / max(min(before, after), _MIN_CORRELATION))
