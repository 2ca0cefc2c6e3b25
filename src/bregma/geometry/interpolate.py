"""Interpolation kernels, which fill `out` with the values of `data` at (n, 3) points.

`matrix` maps the points to voxel indices. As in ITK, an image extends half a voxel beyond its
outermost voxel centres. Outside that extent, and where data is missing, `out` is unchanged.
"""

from typing import Any

import numpy as np

from bregma.compute import Array, inlined, kernel

Triple = tuple[float, float, float]


@inlined
def is_finite(value: float) -> bool:
    """Return whether `value` is finite; fast-math eliminates `np.isfinite` in kernels."""
    return bool(abs(value) < np.inf)


@inlined
def transform_point(matrix: Array, x: float, y: float, z: float) -> Triple:
    """Apply an affine `matrix` to the point (x, y, z)."""
    return (
        matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2] * z + matrix[0, 3],
        matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2] * z + matrix[1, 3],
        matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2] * z + matrix[2, 3],
    )


@inlined
def is_inside(data: Array, x: float, y: float, z: float) -> bool:
    """Return whether the fractional index (x, y, z) lies within the extent of `data`."""
    nx, ny, nz = data.shape[0], data.shape[1], data.shape[2]
    return bool(
        (x >= -0.5) & (x < nx - 0.5) & (y >= -0.5) & (y < ny - 0.5) & (z >= -0.5) & (z < nz - 0.5)
    )


@inlined
def find_bracketing_indices(position: float, size: int) -> tuple[np.uintp, np.uintp, float]:
    """Return the clamped indices below and above `position`, and the upper one's weight."""
    clamped: Any = min(max(np.float32(0), np.float32(position)), np.float32(size - 1))
    low: Any = np.int32(clamped)
    # Unsigned indices avoid Numba's negative-index check.
    return np.uintp(low), np.uintp(min(low + 1, size - 1)), clamped - np.float32(low)


@inlined
def interpolate_cell(
    corners: tuple[float, ...], u: float, v: float, w: float
) -> tuple[float, float, float, float]:
    """Return the trilinear value and gradient at (u, v, w) from eight `corners` in C order."""
    c000, c001, c010, c011, c100, c101, c110, c111 = corners
    z00, z01, z10, z11 = c001 - c000, c011 - c010, c101 - c100, c111 - c110
    c00, c01, c10, c11 = c000 + w * z00, c010 + w * z01, c100 + w * z10, c110 + w * z11
    y0, y1 = c01 - c00, c11 - c10
    c0, c1 = c00 + v * y0, c10 + v * y1
    z0, z1 = z00 + v * (z01 - z00), z10 + v * (z11 - z10)
    return c0 + u * (c1 - c0), c1 - c0, y0 + u * (y1 - y0), z0 + u * (z1 - z0)


@inlined
def sample_trilinear(
    data: Array, x: float, y: float, z: float
) -> tuple[float, float, float, float]:
    """Return the value and per-voxel gradient of a 3D image at a clamped fractional index."""
    i, ii, u = find_bracketing_indices(x, data.shape[0])
    j, jj, v = find_bracketing_indices(y, data.shape[1])
    k, kk, w = find_bracketing_indices(z, data.shape[2])
    corners = (
        data[i, j, k], data[i, j, kk], data[i, jj, k], data[i, jj, kk],
        data[ii, j, k], data[ii, j, kk], data[ii, jj, k], data[ii, jj, kk],
    )  # fmt: skip
    return interpolate_cell(corners, u, v, w)


@inlined
def sample_trilinear_channel(
    data: Array, x: float, y: float, z: float, c: int
) -> tuple[float, float, float, float]:
    """Return the result of `sample_trilinear` for channel `c` of an (x, y, z, channels) image."""
    i, ii, u = find_bracketing_indices(x, data.shape[0])
    j, jj, v = find_bracketing_indices(y, data.shape[1])
    k, kk, w = find_bracketing_indices(z, data.shape[2])
    corners = (
        data[i, j, k, c], data[i, j, kk, c], data[i, jj, k, c], data[i, jj, kk, c],
        data[ii, j, k, c], data[ii, j, kk, c], data[ii, jj, k, c], data[ii, jj, kk, c],
    )  # fmt: skip
    return interpolate_cell(corners, u, v, w)


@inlined
def _read_cell(data: Array, x: float, y: float, z: float, values: Array, weights: Array) -> None:
    """Write the eight voxels around (x, y, z) into `values`, and their trilinear `weights`."""
    i, ii, u = find_bracketing_indices(x, data.shape[0])
    j, jj, v = find_bracketing_indices(y, data.shape[1])
    k, kk, w = find_bracketing_indices(z, data.shape[2])
    for corner in range(8):
        a, b, c = corner & 4, corner & 2, corner & 1
        values[corner] = data[ii if a else i, jj if b else j, kk if c else k]
        weights[corner] = (u if a else 1 - u) * (v if b else 1 - v) * (w if c else 1 - w)


@kernel
def interpolate_nearest(data: Array, matrix: Array, points: Array, out: Array) -> None:
    """Interpolate by nearest neighbour."""
    for n in range(len(points)):
        x, y, z = transform_point(matrix, points[n, 0], points[n, 1], points[n, 2])
        if is_inside(data, x, y, z):
            value = data[int(x + 0.5), int(y + 0.5), int(z + 0.5)]
            if is_finite(value):
                out[n] = value


@kernel
def interpolate_linear(data: Array, matrix: Array, points: Array, out: Array) -> None:
    """Interpolate trilinearly from the finite voxels, if they have at least half the weight."""
    values, weights = np.empty(8, np.float32), np.empty(8, np.float32)
    for n in range(len(points)):
        x, y, z = transform_point(matrix, points[n, 0], points[n, 1], points[n, 2])
        if not is_inside(data, x, y, z):
            continue
        value = sample_trilinear(data, x, y, z)[0]
        if is_finite(value):
            out[n] = value
            continue
        _read_cell(data, x, y, z, values, weights)
        total, finite_weight = 0.0, 0.0
        for corner in range(8):
            if is_finite(values[corner]):
                total += weights[corner] * values[corner]
                finite_weight += weights[corner]
        if finite_weight >= 0.5:
            out[n] = total / finite_weight


@kernel
def interpolate_labels(data: Array, matrix: Array, points: Array, out: Array) -> None:
    """Select the label with the highest trilinear weight, or the lower label on a tie."""
    labels, weights = np.empty(8, data.dtype), np.empty(8, np.float32)
    for n in range(len(points)):
        x, y, z = transform_point(matrix, points[n, 0], points[n, 1], points[n, 2])
        if not is_inside(data, x, y, z):
            continue
        _read_cell(data, x, y, z, labels, weights)
        best_label, best_weight = labels[0], 0.0
        for candidate in range(8):
            label_weight = 0.0
            for corner in range(8):
                label_weight += weights[corner] * (labels[corner] == labels[candidate])
            if label_weight > best_weight or (
                label_weight == best_weight and labels[candidate] < best_label
            ):
                best_label, best_weight = labels[candidate], label_weight
            if best_weight > 0.5:
                break
        out[n] = best_label


@inlined
def _compute_spline_taps(position: float, size: int, indices: Array, weights: Array) -> None:
    """Write the four mirrored `indices` and cubic B-spline `weights` at `position`."""
    low = np.floor(position)
    t = position - low
    weights[0], weights[3] = (1 - t) ** 3 / 6, t**3 / 6
    weights[1] = (3 * t**3 - 6 * t**2 + 4) / 6
    weights[2] = 1 - weights[0] - weights[1] - weights[3]
    for tap in range(4):
        index = abs(int(low) - 1 + tap)
        indices[tap] = max(min(index, 2 * size - 2 - index), 0)


@kernel
def interpolate_cubic(data: Array, matrix: Array, points: Array, out: Array) -> None:
    """Evaluate the cubic B-spline with coefficients `data` and mirror boundary conditions."""
    index, weight = np.empty((3, 4), np.intp), np.empty((3, 4), np.float32)
    for n in range(len(points)):
        position = transform_point(matrix, points[n, 0], points[n, 1], points[n, 2])
        if not is_inside(data, position[0], position[1], position[2]):
            continue
        for axis in range(3):
            _compute_spline_taps(position[axis], data.shape[axis], index[axis], weight[axis])
        total = 0.0
        for a in range(4):
            for b in range(4):
                for c in range(4):
                    value = data[index[0, a], index[1, b], index[2, c]]
                    total += weight[0, a] * weight[1, b] * weight[2, c] * value
        out[n] = total
