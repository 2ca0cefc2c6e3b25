"""Kernels that apply an affine matrix or a displacement field to points, or invert the field."""

import numpy as np

from bregma.compute import Array, inlined, kernel
from bregma.geometry.interpolate import Triple, sample_trilinear_channel, transform_point

# Convergence criteria of the Newton inversion. Heuristic.
_INVERSE_TOLERANCE_MM = 1e-3
_MAX_INVERSE_ITERATIONS = 40
_MIN_DETERMINANT = 1e-3  # Bounds the step where the field is nearly singular. Heuristic.


@kernel
def apply_affine(start: int, stop: int, matrix: Array, points: Array, out: Array) -> None:
    """Write `matrix` applied to `points[start:stop]` into `out`."""
    for n in range(np.uintp(start), np.uintp(stop)):
        out[n, 0], out[n, 1], out[n, 2] = transform_point(
            matrix, points[n, 0], points[n, 1], points[n, 2]
        )


@kernel
def apply_displacement_field(
    start: int, stop: int, vectors: Array, to_index: Array, base: Array, points: Array, out: Array
) -> None:
    """Write `base(p) + vectors(p)` into `out` for each p in `points[start:stop]`."""
    for n in range(np.uintp(start), np.uintp(stop)):
        i, j, k = transform_point(to_index, points[n, 0], points[n, 1], points[n, 2])
        x, y, z = transform_point(base, points[n, 0], points[n, 1], points[n, 2])
        x += sample_trilinear_channel(vectors, i, j, k, 0)[0]
        y += sample_trilinear_channel(vectors, i, j, k, 1)[0]
        z += sample_trilinear_channel(vectors, i, j, k, 2)[0]
        out[n, 0], out[n, 1], out[n, 2] = x, y, z


@inlined
def _linearise_component(
    vectors: Array, to_index: Array, base: Array, point: Triple, c: int
) -> tuple[float, Triple]:
    """Return component `c` of the transform at `point`, and that component's gradient."""
    i, j, k = transform_point(to_index, point[0], point[1], point[2])
    value, di, dj, dk = sample_trilinear_channel(vectors, i, j, k, c)
    # The field is constant outside the grid. Clamping zeroes the gradient only at the upper end.
    a, b, d = di * (i >= 0), dj * (j >= 0), dk * (k >= 0)
    value += base[c, 0] * point[0] + base[c, 1] * point[1] + base[c, 2] * point[2] + base[c, 3]
    return value, (
        base[c, 0] + a * to_index[0, 0] + b * to_index[1, 0] + d * to_index[2, 0],
        base[c, 1] + a * to_index[0, 1] + b * to_index[1, 1] + d * to_index[2, 1],
        base[c, 2] + a * to_index[0, 2] + b * to_index[1, 2] + d * to_index[2, 2],
    )


@inlined
def cross(a: Triple, b: Triple) -> Triple:
    """Return the cross product of `a` and `b`."""
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@kernel
def invert_displacement_field(
    start: int,
    stop: int,
    vectors: Array,
    to_index: Array,
    base: Array,
    points: Array,
    out: Array,
) -> None:
    """Solve `base(out) + vectors(out) = points` by Newton's method with step halving.

    On entry, `out` holds the initial estimates.
    """
    for n in range(start, stop):
        trial = (out[n, 0] + 0.0, out[n, 1] + 0.0, out[n, 2] + 0.0)
        best, min_error, step, step_length = trial, np.inf, (0.0, 0.0, 0.0), 1.0
        for _ in range(_MAX_INVERSE_ITERATIONS):
            x, row_x = _linearise_component(vectors, to_index, base, trial, 0)
            y, row_y = _linearise_component(vectors, to_index, base, trial, 1)
            z, row_z = _linearise_component(vectors, to_index, base, trial, 2)
            x, y, z = points[n, 0] - x, points[n, 1] - y, points[n, 2] - z
            error = x * x + y * y + z * z
            if error < min_error:
                best, min_error, step_length = trial, error, 1.0
                if error < _INVERSE_TOLERANCE_MM**2:
                    break
                a, b, c = cross(row_y, row_z), cross(row_z, row_x), cross(row_x, row_y)
                determinant = row_x[0] * a[0] + row_x[1] * a[1] + row_x[2] * a[2]
                scale = np.sign(determinant) / max(abs(determinant), _MIN_DETERMINANT)
                step = (
                    scale * (x * a[0] + y * b[0] + z * c[0]),
                    scale * (x * a[1] + y * b[1] + z * c[1]),
                    scale * (x * a[2] + y * b[2] + z * c[2]),
                )
            else:
                step_length /= 2
            trial = (
                best[0] + step_length * step[0],
                best[1] + step_length * step[1],
                best[2] + step_length * step[2],
            )
        out[n, 0], out[n, 1], out[n, 2] = best
