"""Resampling between grids with parallel axes, where interpolation is separable or only a copy.

The results are those of the kernels in `interpolate`, several times sooner.
"""

from math import prod

import numpy as np

from bregma.compute import Array
from bregma.geometry.filters import filter_axes
from bregma.geometry.volume import Volume
from bregma.types import Interpolation

_TOLERANCE_VOXELS = 2e-3  # A header's float32 matrix is this accurate across a scan.
_MIN_SPLINE_WEIGHT = 1e-7  # Smaller weights vanish in float32, and would widen the filter's band.
_MIN_VOXEL_COUNT = 50_000  # Below this, building the filters takes longer than the kernels.
_MAX_VOXEL_COUNT = 40_000_000  # The kernels need no temporary copies of larger images.
_MAX_AXIS_LENGTH = 1024  # The filters are dense matrices.


def resample_aligned(
    volume: Volume,
    index_matrix: Array,
    shape: tuple[int, ...],
    interpolation: Interpolation,
    fill: float,
) -> Array | None:
    """Return an array of `shape` whose indices `index_matrix` maps to those of `volume`.

    The result is None unless the axes are parallel, `volume` is finite and both sizes are usual.
    """
    is_large = max(prod(shape), volume.grid.size) > _MAX_VOXEL_COUNT
    is_long = max(*shape, *volume.grid.shape) > _MAX_AXIS_LENGTH
    if is_large or is_long or prod(shape) < _MIN_VOXEL_COUNT:
        return None
    order = np.abs(index_matrix[:3, :3]).argmax(axis=0)
    steps, origins = index_matrix[order, (0, 1, 2)], index_matrix[order, 3]
    shear_voxels = (np.abs(index_matrix[:3, :3]).sum(axis=0) - np.abs(steps)) @ shape
    if len(set(order)) < 3 or shear_voxels > _TOLERANCE_VOXELS:
        return None
    box, positions = [], []
    for step, origin, count, axis in zip(steps, origins, shape, order, strict=True):
        indices = origin + step * np.arange(count)
        inside = np.flatnonzero((indices >= -0.5) & (indices < volume.grid.shape[axis] - 0.5))
        if not len(inside):
            return None
        box.append(slice(inside[0], inside[-1] + 1))
        positions.append(indices[inside])
    is_copy = all(np.abs(axis - np.rint(axis)).max() < _TOLERANCE_VOXELS for axis in positions)
    is_smooth = interpolation in ("linear", "cubic")
    if not (is_smooth or (is_copy and interpolation in ("nearest", "label"))):
        return None
    data = (volume.remove_intensity_offset() if is_smooth else volume.data).transpose(order)
    if data.dtype.kind == "f" and not np.isfinite(data).all():
        return None
    out = np.full(shape, np.float64(fill).astype(data.dtype))
    if is_copy:
        for axis, indices in enumerate(positions):
            data = _select_indices(data, np.rint(indices).astype(int), axis)
        out[tuple(box)] = data
    else:
        build = build_linear_matrix if interpolation == "linear" else _build_cubic_matrix
        out[tuple(box)] = filter_axes(data, list(map(build, positions, data.shape)))
    return volume.restore_intensity_offset(out) if is_smooth else out


def _select_indices(data: Array, indices: Array, axis: int) -> Array:
    """Return a view of the evenly spaced `indices` along `axis`."""
    step = int(indices[1] - indices[0]) if len(indices) > 1 else 1
    if not step:
        return data.take(indices, axis)
    return data.swapaxes(0, axis)[indices[0] :: step][: len(indices)].swapaxes(0, axis)


def build_linear_matrix(positions: Array, size: int) -> Array:
    """Return the weights that interpolate `size` samples at `positions`, clamped at the ends."""
    distances = np.abs(positions.clip(0, size - 1)[:, None] - np.arange(size))
    return np.asarray(np.maximum(1 - distances, 0))


def evaluate_cubic_spline(distances: Array) -> Array:
    """Return the cubic B-spline at `distances` from its centre, in knot spacings."""
    outer, inner = (np.maximum(radius - np.abs(distances), 0) for radius in (2, 1))
    return np.asarray((outer**3 - 4 * inner**3) / 6)


def _build_cubic_matrix(positions: Array, size: int) -> Array:
    """Return the weights of the interpolating cubic spline with mirror boundary conditions."""

    def build_basis(points: Array) -> Array:
        knots = np.floor(points).astype(int)[:, None] + np.arange(-1, 3)
        columns = np.minimum(np.abs(knots), 2 * size - 2 - np.abs(knots)).clip(0)
        basis = np.zeros((len(points), size))
        rows = np.arange(len(points))[:, None]
        np.add.at(basis, (rows, columns), evaluate_cubic_spline(points[:, None] - knots))
        return basis

    weights = np.linalg.solve(build_basis(np.arange(size)).T, build_basis(positions).T).T
    return np.where(np.abs(weights) < _MIN_SPLINE_WEIGHT, 0, weights)
