"""Jacobian determinants, which measure the local volume change of a dense transform."""

from dataclasses import dataclass

import numpy as np

from bregma.compute import Array, inlined, kernel, parallel_for
from bregma.geometry import Volume, Warp, resample_labels
from bregma.geometry.fields import cross
from bregma.geometry.interpolate import Triple

MAX_VOLUME_RATIO = 3  # Expansion or compression beyond this counts as strained. Heuristic.


@dataclass(frozen=True)
class JacobianStatistics:
    """Statistics of the Jacobian determinant, which is 1 at constant volume and <= 0 in a fold.

    `strained_percent` of the region expands or contracts by a factor above `MAX_VOLUME_RATIO`.
    """

    folding_percent: float
    strained_percent: float
    sd_log_jacobian: float
    least_jacobian: float
    greatest_jacobian: float


def compute_jacobian_determinants(warp: Warp) -> Array:
    """Return the Jacobian determinant at each voxel of `warp.grid`, by central differences."""
    out = np.empty(warp.grid.shape, np.float32)
    steps = np.ascontiguousarray((warp.base.matrix @ warp.grid.affine)[:3, :3])
    parallel_for(
        _fill_determinants, len(out), warp.vectors, steps, 1 / np.linalg.det(warp.grid.affine), out
    )
    return out


def compute_jacobian_statistics(warp: Warp, region: Volume | None = None) -> JacobianStatistics:
    """Summarise the determinants within `region`, a mask in the fixed space, or everywhere."""
    determinants = compute_jacobian_determinants(warp)
    if region is not None:
        determinants = determinants[resample_labels(region.as_mask(), onto=warp.grid).data]
    positive = determinants[determinants > 0]
    return JacobianStatistics(
        100 * (1 - positive.size / determinants.size),
        100
        * np.count_nonzero(
            (determinants < 1 / MAX_VOLUME_RATIO) | (determinants > MAX_VOLUME_RATIO)
        )
        / determinants.size,
        float(np.log(positive).std()) if positive.size else np.nan,
        float(determinants.min()),
        float(determinants.max()),
    )


@inlined
def _compute_jacobian_column(
    after: Array, before: Array, span: int, steps: Array, axis: int
) -> Triple:
    """Return the derivative of the transform along voxel `axis`, from vectors `span` apart."""
    scale = 1 / max(span, 1)
    return (
        steps[0, axis] + (after[0] - before[0]) * scale,
        steps[1, axis] + (after[1] - before[1]) * scale,
        steps[2, axis] + (after[2] - before[2]) * scale,
    )


@kernel
def _fill_determinants(
    start: int, stop: int, vectors: Array, steps: Array, inverse_voxel_volume: float, out: Array
) -> None:
    """Write the determinants of planes `start` to `stop` into `out`."""
    nx, ny, nz = out.shape
    for i in range(start, stop):
        i0, i1 = max(i - 1, 0), min(i + 1, nx - 1)
        for j in range(ny):
            j0, j1 = max(j - 1, 0), min(j + 1, ny - 1)
            for k in range(nz):
                k0, k1 = max(k - 1, 0), min(k + 1, nz - 1)
                a = _compute_jacobian_column(
                    vectors[i1, j, k], vectors[i0, j, k], i1 - i0, steps, 0
                )
                b = _compute_jacobian_column(
                    vectors[i, j1, k], vectors[i, j0, k], j1 - j0, steps, 1
                )
                c = _compute_jacobian_column(
                    vectors[i, j, k1], vectors[i, j, k0], k1 - k0, steps, 2
                )
                normal = cross(b, c)
                out[i, j, k] = inverse_voxel_volume * (
                    a[0] * normal[0] + a[1] * normal[1] + a[2] * normal[2]
                )
