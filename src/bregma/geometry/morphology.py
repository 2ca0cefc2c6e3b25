"""Euclidean distance transforms and binary morphology in mm."""

import numpy as np
from numpy.typing import ArrayLike

from bregma.compute import Array, kernel, parallel_for
from bregma.geometry.components import RunComponents
from bregma.geometry.interpolate import Triple
from bregma.geometry.volume import Volume

_RADIUS_TOLERANCE_MM = 1e-4  # Includes voxels at exactly the radius despite float32 rounding.
_MAX_SEARCH_VOXELS = 20  # Beyond this, the lower envelope is faster than trying each offset.


@kernel
def _transform_distance_lines(
    start: int, stop: int, squared_distances: Array, source: Array, step: float
) -> None:
    """Run one axis of the exact distance transform of Felzenszwalb and Huttenlocher (2012).

    Each line's result is the lower envelope of the parabolas rooted at its voxels.
    """
    size, inner = squared_distances.shape[1], squared_distances.shape[2]
    site, origin = np.empty(size, np.int64), np.empty(size, np.int32)
    height, boundaries = np.empty(size), np.empty(size)
    for line in range(start, stop):
        a, c = divmod(line, inner)
        top = -1
        for q in range(size):
            value = squared_distances[a, q, c] / step**2
            if value == np.inf:
                continue
            intersection = -np.inf
            while top >= 0:
                intersection = (value - height[top] + q * q - site[top] ** 2) / (
                    2 * (q - site[top])
                )
                if intersection > boundaries[top]:
                    break
                top -= 1
            top += 1
            site[top], origin[top], height[top], boundaries[top] = (
                q,
                source[a, q, c],
                value,
                intersection,
            )
        for q in range(size - 1, -1, -1):
            if top < 0:
                break
            while boundaries[top] > q:
                top -= 1
            squared_distances[a, q, c] = ((q - site[top]) ** 2 + height[top]) * step**2
            source[a, q, c] = origin[top]


def compute_feature_transform(mask: Array, spacing: ArrayLike = 1.0) -> tuple[Array, Array]:
    """Return each voxel's distance to the nearest true voxel of `mask`, and its flat index.

    The result is exact for orthogonal axes. The distance to an empty mask is infinite.
    """
    squared = np.ascontiguousarray(np.where(mask, np.float32(0), np.float32(np.inf)))
    source = np.arange(mask.size, dtype=np.int32).reshape(mask.shape)
    for axis, step in enumerate(np.broadcast_to(spacing, 3)):
        shape = (int(np.prod(mask.shape[:axis])), mask.shape[axis], -1)
        line_count = mask.size // mask.shape[axis]
        parallel_for(
            _transform_distance_lines,
            line_count,
            squared.reshape(shape),
            source.reshape(shape),
            float(step),
        )
    return np.sqrt(squared, out=squared), source


def compute_distance_map(mask: Volume, max_distance: float = np.inf) -> Array:
    """Return each voxel's distance in mm to the nearest voxel of `mask`, which is 0 inside it.

    Distances are clipped to `max_distance`, and a small limit is several times faster.
    """
    return _compute_distances(mask.as_mask().data, mask.grid.spacing, max_distance)


def _compute_distances(mask: Array, spacing: Array, max_distance: float) -> Array:
    if max_distance > _MAX_SEARCH_VOXELS * spacing.min():
        distances = compute_feature_transform(mask, spacing)[0]
        return np.asarray(np.minimum(distances, np.float32(max_distance), out=distances))
    distances, steps = np.empty(mask.shape, np.float32), tuple(spacing.astype(np.float32))
    is_true = np.require(mask, requirements=("C", "W")).view(np.uint8)
    parallel_for(_scan_first_axis, mask.shape[1], is_true, distances)
    parallel_for(_minimise_in_planes, len(mask), distances, steps, np.float32(max_distance) ** 2)
    return distances


@kernel
def _scan_first_axis(start: int, stop: int, mask: Array, counts: Array) -> None:
    """Write each voxel's distance in voxels to `mask` along axis 0."""
    one, last = np.float32(1), len(mask) - 1
    run = np.zeros(mask.shape[2], np.float32)
    for y in range(start, stop):
        for z in range(len(run)):
            run[z] = np.inf
        for x in range(len(mask)):
            for z in range(len(run)):
                run[z] = counts[x, y, z] = np.float32(0) if mask[x, y, z] else run[z] + one
        for x in range(last - 1, -1, -1):
            for z in range(len(run)):
                run[z] = counts[x, y, z] = min(counts[x, y, z], run[z] + one)


@kernel
def _minimise_in_planes(
    start: int, stop: int, distances: Array, steps: Triple, max_squared: float
) -> None:
    """Complete the result of `_scan_first_axis`, trying offsets until none can lower a distance.

    Unlike a lower envelope of parabolas, this vectorises.
    """
    height, width = distances.shape[1], distances.shape[2]
    plane, row = np.zeros((height, width), np.float32), np.zeros(width, np.float32)
    padded = np.zeros(3 * width, np.float32)
    for z in range(len(padded)):
        padded[z] = max_squared
    for x in range(start, stop):
        for y in range(height):
            for z in range(width):
                plane[y, z] = min((distances[x, y, z] * steps[0]) ** 2, max_squared)
        for y in range(height):
            for z in range(width):
                row[z] = plane[y, z]
            for offset in range(1, max(y + 1, height - y)):
                cost, pending = (np.float32(offset) * steps[1]) ** 2, np.int32(0)
                low, high = max(y - offset, 0), min(y + offset, height - 1)
                for z in range(width):
                    pending = np.int32(pending + np.int32(row[z] > cost))
                    row[z] = min(row[z], cost + min(plane[low, z], plane[high, z]))
                if not pending:
                    break
            for z in range(width):
                padded[np.uintp(width + z)] = row[z]
            for offset in range(1, width):
                cost, pending = (np.float32(offset) * steps[2]) ** 2, np.int32(0)
                for z in range(width):
                    pending = np.int32(pending + np.int32(row[z] > cost))
                    before, after = np.uintp(width + z - offset), np.uintp(width + z + offset)
                    row[z] = min(row[z], cost + min(padded[before], padded[after]))
                if not pending:
                    break
            for z in range(width):
                distances[x, y, z] = np.sqrt(row[z])


def fill_from_nearest(data: Array, mask: Array, spacing: ArrayLike = 1.0) -> Array:
    """Replace the voxels of (x, y, z, ...) `data` outside `mask` by the nearest value inside it."""
    if mask.all():
        return data
    sources = compute_feature_transform(mask, spacing)[1]
    return np.asarray(data.reshape(mask.size, *data.shape[3:]).take(sources, axis=0))


def dilate_mask(mask: Volume, radius: float) -> Volume:
    """Dilate `mask` with a ball of `radius` mm."""
    dilated = mask.as_mask().data.copy()
    if radius > 0 and dilated.any():
        box = mask.find_bounding_box(radius)
        distances = _compute_distances(
            dilated[box], mask.grid.spacing, radius + 2 * _RADIUS_TOLERANCE_MM
        )
        dilated[box] = distances <= radius + _RADIUS_TOLERANCE_MM
    return mask.with_data(dilated)


def erode_mask(mask: Volume, radius: float) -> Volume:
    """Erode `mask` with a ball of `radius` mm, treating space beyond the grid as foreground."""
    return mask.with_data(~dilate_mask(mask.with_data(~mask.as_mask().data), radius).data)


def fill_holes_along_axes(mask: Array, min_axis_count: int = 3) -> Array:
    """Fill the voxels that have `mask` on both sides along at least `min_axis_count` axes.

    A count of 2 also fills a skull that the field of view truncates, unlike a flood fill.
    """
    axis_counts = np.zeros(mask.shape, np.uint8)
    for axis, size in enumerate(mask.shape):
        index = np.arange(size, dtype=np.int16).reshape([-1 if a == axis else 1 for a in range(3)])
        after_last = (mask * (index + np.int16(1))).max(axis, keepdims=True)
        first = size - (mask * (np.int16(size) - index)).max(axis, keepdims=True)
        axis_counts += (index >= first) & (index < after_last)
    return axis_counts >= min_axis_count


def compute_depth_map(mask: Volume, max_depth: float = np.inf) -> Array:
    """Return each voxel's distance in mm to the nearest voxel outside `mask` or beyond the grid."""
    outside = np.pad(~mask.as_mask().data, 1, constant_values=True)
    return _compute_distances(outside, mask.grid.spacing, max_depth)[1:-1, 1:-1, 1:-1]


def extract_largest_component(mask: Array, structure: Array | None = None) -> Array:
    """Return the largest connected component of `mask`.

    `structure` is a symmetric (3, 3, 3) neighbourhood. The default is 6-connectivity.
    """
    components = RunComponents(mask, structure)
    return components.build_mask(components.labels == components.find_largest_label())


def fill_holes(mask: Array) -> Array:
    """Fill the background of `mask` that is not 6-connected to the grid's boundary."""
    background = RunComponents(np.pad(~mask, 1, constant_values=True))
    return ~background.build_mask(background.labels == background.labels[0])[1:-1, 1:-1, 1:-1]
