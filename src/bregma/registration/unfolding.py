"""Fold removal: local smoothing of a displacement field until its Jacobian is positive.

A field with discontinuities can't be smoothed across them, and has its own correction in
`cortex.discontinuous_field`.
"""

from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np

from bregma.compute import Array, inlined, kernel, parallel_for
from bregma.geometry.fields import cross
from bregma.geometry.filters import gaussian_filter_channels
from bregma.geometry.interpolate import Triple

# These constants are heuristic. Each pair is a Gaussian sigma in voxels, and the number of
# iterations in which it grows by 1.
_REGION_SIGMA, _REGION_GROWTH_PERIOD = 1.5, 20
_SMOOTHING_SIGMA, _SMOOTHING_GROWTH_PERIOD = 0.8, 30
_BLEND_GAIN, _BLEND_GROWTH = 8, 1.25
_DECAY, _DECAY_GROWTH_PERIOD = 0.99, 50
_JACOBIAN_MARGIN = 1.6  # Determinants under this multiple of the minimum are smoothed too.


def unfold_field(
    vectors: Array,
    compute_jacobians: Callable[[Array], Array],
    min_jacobian: float,
    frozen_mask: Array | None = None,
) -> Array:
    """Smooth and shrink (x, y, z, 3) `vectors` where their determinant is below `min_jacobian`.

    `compute_jacobians` returns the determinants of such an array. Voxels in `frozen_mask` must have
    zero displacement, and keep it. Their limit is a third of `min_jacobian`.
    """
    is_free = np.True_ if frozen_mask is None else ~frozen_mask
    limits = np.where(is_free, min_jacobian, min_jacobian / 3)
    # The smoothing widens and strengthens with each iteration, so severe folds converge too.
    for iteration in count():
        jacobians = compute_jacobians(vectors)
        if not (jacobians < limits).any():
            break
        fold_region = gaussian_filter_channels(
            jacobians < _JACOBIAN_MARGIN * min_jacobian,
            _REGION_SIGMA + iteration / _REGION_GROWTH_PERIOD,
        )
        indices = np.unravel_index(np.flatnonzero((fold_region > 0) & is_free), fold_region.shape)
        blend_weights = np.minimum(_BLEND_GAIN * _BLEND_GROWTH**iteration * fold_region[indices], 1)
        smoothed = gaussian_filter_channels(
            np.moveaxis(vectors, -1, 0), _SMOOTHING_SIGMA + iteration / _SMOOTHING_GROWTH_PERIOD
        )
        decay = _DECAY ** (1 + iteration**2 / _DECAY_GROWTH_PERIOD)
        targets = decay * np.moveaxis(smoothed, 0, -1)[indices]
        if not iteration:
            vectors = vectors.copy(order="K")
        vectors[indices] += blend_weights[:, None] * (targets - vectors[indices])
    return vectors


def compute_cell_jacobians(vectors: Array) -> Array:
    """Return each cell's least Jacobian determinant, for (x, y, z, 3) `vectors` in voxels."""
    jacobians = np.ones(vectors.shape[:3], np.float32)
    field = np.ascontiguousarray(np.moveaxis(vectors, -1, 0), np.float32)
    parallel_for(_compute_min_jacobians, len(jacobians) - 1, field, jacobians)
    return jacobians


@kernel
def _compute_min_jacobians(start: int, stop: int, field: Array, out: Array) -> None:
    """Fill `out` with the minimum Jacobian determinant over each cell's 8 corners.

    Central differences can miss a fold within a cell.
    """
    _, _, ny, nz = field.shape
    x, y, z = field[0].reshape(-1), field[1].reshape(-1), field[2].reshape(-1)
    for i in range(start, stop):
        for j in range(ny - 1):
            minima, first = out[i, j], (i * ny + j) * nz
            for corner in range(8):
                di, dj, dk = (corner >> 2) * ny * nz, (corner >> 1 & 1) * nz, corner & 1
                for k in range(np.uintp(nz - 1)):
                    a = _subtract_vectors(x, y, z, k + np.uintp(first + dj + dk), ny * nz)
                    b = _subtract_vectors(x, y, z, k + np.uintp(first + di + dk), nz)
                    c = _subtract_vectors(x, y, z, k + np.uintp(first + di + dj), 1)
                    one: Any = np.float32(1)
                    normal = cross((b[0], b[1] + one, b[2]), (c[0], c[1], c[2] + one))
                    determinant = (a[0] + one) * normal[0] + a[1] * normal[1] + a[2] * normal[2]
                    minima[k] = min(minima[k], determinant) if corner else determinant


@inlined
def _subtract_vectors(x: Array, y: Array, z: Array, index: np.uintp, stride: int) -> Triple:
    """Return the vector at the flat `index + stride` minus the one at `index`."""
    after = index + np.uintp(stride)
    return x[after] - x[index], y[after] - y[index], z[after] - z[index]
