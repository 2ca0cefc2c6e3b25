"""One iteration of Demons: warp, force, fluid smoothing, composition and diffusion.

Both images lie on one isotropic grid, and a displacement field has shape (3, x, y, z), in voxels.
Each kernel works row by row in short loops with few arrays, so that the compiler vectorises them.
"""

from typing import Literal

import numpy as np

from bregma.compute import Array, kernel, parallel_for
from bregma.geometry.filters import gaussian_filter_channels
from bregma.geometry.interpolate import interpolate_cell

Metric = Literal["lncc", "ssd"]

# These constants are heuristic. The sigma is in voxels of the current level.
_WINDOW_SIGMA = 1.5
_NOISE_VARIANCE = 0.02**2
_STEP_GAIN = 2.0
_DAMPING = 0.01
_MIN_WINDOW_WEIGHT = 1e-3  # defines the local means deep within an excluded region


class DemonsSolver:
    """The images and work buffers of one level, whose axes have at least 2 voxels each.

    `weight` scales the force at each fixed voxel. `exclusion` is the fraction of each moving voxel
    that contributes neither a force nor to the local statistics of its neighbours.
    """

    def __init__(
        self,
        fixed: Array,
        moving: Array,
        weight: Array,
        exclusion: Array | None,
        metric: Metric,
        fluid_sigma: float,
        diffusion_sigma: float,
    ) -> None:
        self._fixed, self._moving, self._weight, self._exclusion = fixed, moving, weight, exclusion
        self._is_local = metric == "lncc"
        self._fluid_sigma, self._diffusion_sigma = fluid_sigma, diffusion_sigma
        self._products = np.empty((3, *fixed.shape), np.float32)
        # A force has 3 numerators and their denominator, and is zero on the grid's faces.
        self._force = np.zeros((4, *fixed.shape), np.float32)
        self._smoothed = np.empty_like(self._force)
        self._fixed_moments = gaussian_filter_channels(np.stack([fixed, fixed**2]), _WINDOW_SIGMA)

    def _warp_image(self, image: Array, field: Array) -> Array:
        """Return `image` warped by `field`, in a buffer that the next call overwrites."""
        parallel_for(_compute_products, len(image), field, image, self._fixed, self._products)
        return np.asarray(self._products[0])

    def _compute_moments(self, inclusion: Array | None, out: Array) -> None:
        """Fill `out` with the products' local means, weighting both images by any `inclusion`."""
        if inclusion is None:
            gaussian_filter_channels(self._products, _WINDOW_SIGMA, out)
            return
        weights = inclusion + np.float32(_MIN_WINDOW_WEIGHT)
        totals = gaussian_filter_channels(weights, _WINDOW_SIGMA)
        channels = (*self._products, self._fixed, self._fixed**2)
        for channel, mean in zip(channels, (*out, *self._fixed_moments), strict=True):
            gaussian_filter_channels(channel * weights, _WINDOW_SIGMA, mean)
            mean /= totals

    def update_field(self, field: Array) -> None:
        """Advance `field` in place by one iteration."""
        weight, inclusion, plane_count = self._weight, None, len(self._fixed)
        if self._exclusion is not None:
            inclusion = 1 - self._warp_image(self._exclusion, field)
            weight = weight * inclusion
        warped, moments = self._warp_image(self._moving, field), self._smoothed[:3]
        if self._is_local:
            self._compute_moments(inclusion, moments)
        parallel_for(
            _compute_force,
            plane_count,
            self._fixed,
            warped,
            weight,
            self._is_local,
            self._fixed_moments,
            moments,
            self._force,
        )
        gaussian_filter_channels(self._force, self._fluid_sigma, self._smoothed)
        parallel_for(_compose_update, plane_count, field, self._smoothed, self._products)
        gaussian_filter_channels(self._products, self._diffusion_sigma, field)


@kernel
def _compute_products(
    start: int, stop: int, field: Array, moving: Array, fixed: Array, out: Array
) -> None:
    """Fill `out` with the warped image, its square and its product with `fixed`."""
    nx, ny, nz = moving.shape
    values, one, row, plane = moving.reshape(-1), np.uintp(1), np.uintp(nz), np.uintp(ny * nz)
    cells, fractions = np.empty((3, nz), np.int32), np.empty((3, nz), np.float32)
    for i in range(np.uintp(start), np.uintp(stop)):
        for j in range(ny):
            for axis in range(3):
                size = np.int32(nx if axis == 0 else ny if axis == 1 else nz)
                origin = np.float32(i) if axis == 0 else np.float32(j * (axis == 1))
                step = np.float32(axis == 2)
                for k in range(nz):
                    position = origin + step * np.float32(np.int32(k)) + field[axis, i, j, k]
                    position = min(max(np.float32(0), position), np.float32(size - 1))
                    cell = np.int32(min(np.float32(size - 2), position))
                    cells[axis, k], fractions[axis, k] = cell, position - np.float32(cell)
            for k in range(nz):
                a = np.uintp((cells[0, k] * ny + cells[1, k]) * nz + cells[2, k])
                b, c, d = a + row, a + plane, a + plane + row
                corners = (
                    values[a], values[a + one], values[b], values[b + one],
                    values[c], values[c + one], values[d], values[d + one],
                )  # fmt: skip
                out[0, i, j, k] = interpolate_cell(
                    corners, fractions[0, k], fractions[1, k], fractions[2, k]
                )[0]
            for k in range(nz):
                value = out[0, i, j, k]
                out[1, i, j, k], out[2, i, j, k] = value * value, value * fixed[i, j, k]


@kernel
def _compute_force(
    start: int,
    stop: int,
    fixed: Array,
    warped: Array,
    weight: Array,
    is_local: bool,
    fixed_moments: Array,
    moments: Array,
    out: Array,
) -> None:
    """Fill `out` with the symmetric Demons force, whose quotient is at most half a voxel.

    If `is_local`, the images are standardised locally and weighted by their local correlation.
    """
    nx, ny, nz = fixed.shape
    noise, one = np.float32(_NOISE_VARIANCE), np.uintp(1)
    gains, residuals = np.ones(nz, np.float32), np.empty(nz, np.float32)
    weights = np.empty(nz, np.float32)
    fixed_values, warped_values = fixed.reshape(-1), warped.reshape(-1)
    for i in range(np.uintp(max(start, 1)), np.uintp(min(stop, nx - 1))):
        for j in range(one, np.uintp(ny - 1)):
            if is_local:
                for k in range(nz):
                    fixed_mean, mean = fixed_moments[0, i, j, k], moments[0, i, j, k]
                    fixed_variance = fixed_moments[1, i, j, k] - fixed_mean * fixed_mean + noise
                    variance = moments[1, i, j, k] - mean * mean + noise
                    covariance = max(moments[2, i, j, k] - fixed_mean * mean, np.float32(0))
                    gain = np.sqrt(fixed_variance / variance)
                    gains[k] = gain
                    residuals[k] = fixed[i, j, k] - fixed_mean - gain * (warped[i, j, k] - mean)
                    weights[k] = weight[i, j, k] * covariance * gain / fixed_variance**2
            else:
                for k in range(nz):
                    residuals[k], weights[k] = fixed[i, j, k] - warped[i, j, k], weight[i, j, k]
            for k in range(one, np.uintp(nz - 1)):
                out[3, i, j, k] = weights[k] * residuals[k] * residuals[k]
            row = (i * np.uintp(ny) + j) * np.uintp(nz)
            for axis in range(3):
                stride = np.uintp(ny * nz if axis == 0 else nz if axis == 1 else 1)
                before, after = row - stride, row + stride
                for k in range(one, np.uintp(nz - 1)):
                    gradient = np.float32(0.25) * (
                        fixed_values[after + k]
                        - fixed_values[before + k]
                        + gains[k] * (warped_values[after + k] - warped_values[before + k])
                    )
                    out[axis, i, j, k] = weights[k] * gradient * residuals[k]
                    out[3, i, j, k] += weights[k] * gradient * gradient


@kernel
def _compose_update(start: int, stop: int, field: Array, force: Array, out: Array) -> None:
    """Fill `out` with the composition that applies the update from `force`, then `field`.

    The update is under a voxel long, so `field` is interpolated by upwind differences.
    """
    _, nx, ny, nz = field.shape
    zero, one, last = np.float32(0), np.uintp(1), np.uintp(nz - 1)
    update = np.empty((3, nz), np.float32)
    for i in range(start, stop):
        i0, i1 = np.uintp(max(i - 1, 0)), np.uintp(min(i + 1, nx - 1))
        for j in range(ny):
            j0, j1 = np.uintp(max(j - 1, 0)), np.uintp(min(j + 1, ny - 1))
            for k in range(nz):
                scale = np.float32(_STEP_GAIN) / (force[3, i, j, k] + np.float32(_DAMPING))
                update[0, k], update[1, k] = force[0, i, j, k] * scale, force[1, i, j, k] * scale
                update[2, k] = force[2, i, j, k] * scale
            for c in range(3):
                for k in range(nz):
                    u, v, value = update[0, k], update[1, k], field[c, i, j, k]
                    out[c, i, j, k] = (
                        value
                        + update[c, k]
                        + max(u, zero) * (field[c, i1, j, k] - value)
                        - min(u, zero) * (field[c, i0, j, k] - value)
                        + max(v, zero) * (field[c, i, j1, k] - value)
                        - min(v, zero) * (field[c, i, j0, k] - value)
                    )
                for k in range(one, last):
                    w, value = update[2, k], field[c, i, j, k]
                    forward, backward = field[c, i, j, k + one], field[c, i, j, k - one]
                    out[c, i, j, k] += max(w, zero) * (forward - value) - min(w, zero) * (
                        backward - value
                    )
