"""Displacement fields that are smooth within tissue and may be discontinuous across a sulcus."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from bregma.compute import Array, inlined, kernel, parallel_for
from bregma.geometry import Affine, Grid, Transform, Volume, Warp
from bregma.geometry.fields import cross
from bregma.geometry.interpolate import Triple, sample_trilinear, transform_point
from bregma.geometry.meshes.shape import compute_norms, dot, get_point, subtract
from bregma.geometry.morphology import fill_from_nearest

# These limits, iteration counts and damping terms are heuristic.
_DISCONTINUITY_MM = 2.0
_DEMONS_ITERATIONS = 24
_MIN_JACOBIAN = 0.05
_DIFFUSION_ITERATIONS = 10
_DEMONS_DECAY = 0.1
_RESIDUAL_DAMPING = 0.1
_JACOBIAN_DAMPING = 0.1
_JACOBIAN_ITERATION_LIMIT = 60
_WAVEFRONT_ROW_COUNT = 8  # Affects only speed.


class VoxelGraph:
    """A 6-connected graph on the voxels of a mask, whose edges (`links`) can be removed.

    Fields on it are (grid.size, 3) float32. Voxels outside the mask keep their values.
    """

    def __init__(self, mask: Volume) -> None:
        self.grid, shape = mask.grid, mask.grid.shape
        self.voxels = np.flatnonzero(np.pad(mask.data[1:-1, 1:-1, 1:-1], 1))
        self.neighbour_offsets = np.outer((1, -1), (shape[1] * shape[2], shape[2], 1)).ravel()
        self.links = np.ones((len(self.voxels), 6), bool)

    @property
    def discontinuity_mask(self) -> Array:
        """The mask of the voxels from which a link was removed."""
        mask = np.zeros(self.grid.shape, bool)
        mask.flat[self.voxels] = ~self.links.all(axis=1)
        return mask

    def _sort_by_wavefront(self) -> tuple[Array, Array]:
        """Return the voxels and links in an order whose Gauss-Seidel sweep equals memory order's.

        Consecutive voxels lie on a diagonal, so the processor overlaps their independent updates.
        """
        i, j, k = np.unravel_index(self.voxels, self.grid.shape)
        _, height, width = self.grid.shape
        keys = (i * height + j // _WAVEFRONT_ROW_COUNT) * (height + width) + j + k
        order = np.argsort(keys, kind="stable")
        return self.voxels[order], self.links.take(order, axis=0)

    def diffuse_field(self, target_field: Array, data_weights: Array, decay: float) -> Array:
        """Return a smooth fit to `target_field`, which decays where `data_weights` is 0."""
        field, (voxels, links) = np.zeros_like(target_field), self._sort_by_wavefront()
        target_field, data_weights = target_field.take(voxels, axis=0), data_weights[voxels]
        field[voxels] = target_field * np.minimum(2 * data_weights, 1)[:, None]
        _diffuse_field(
            field, voxels, self.neighbour_offsets, links, target_field, data_weights, decay
        )
        return field

    def refine_with_demons(
        self, fixed: Array, moving: Volume, targets: Array, demons_weights: Array
    ) -> Array:
        """Correct target points by the Demons force, smoothing the correction along links only."""
        correction, (voxels, links) = np.zeros_like(targets), self._sort_by_wavefront()
        start_indices = moving.grid.to_index(targets.take(voxels, axis=0)).astype(np.float32)
        images = (fixed.ravel()[voxels], moving.data, demons_weights[voxels])
        _apply_demons_forces(
            correction, voxels, self.neighbour_offsets, links, start_indices, *images
        )
        return np.asarray(targets + correction @ moving.grid.affine[:3, :3].T.astype(np.float32))

    def correct_jacobians(self, targets: Array, tissue: Array) -> None:
        """Move `targets` in place to raise each corner Jacobian in `tissue` to `_MIN_JACOBIAN`."""
        mask = tissue.ravel()[self.voxels]
        volume = float(np.linalg.det(self.grid.affine))
        _correct_jacobians(
            targets, self.voxels[mask], self.neighbour_offsets, self.links[mask], volume
        )


@inlined
def _sum_linked_neighbours(
    field: Array, voxel: int, offsets: Array, links: Array, n: int
) -> tuple[Triple, float]:
    x = y = z = count = 0.0
    for direction in range(6):
        if links[n, direction]:
            neighbour = np.uintp(voxel + offsets[direction])
            x, y, z, count = (
                x + field[neighbour, 0],
                y + field[neighbour, 1],
                z + field[neighbour, 2],
                count + 1,
            )
    return (x, y, z), count


@kernel
def _diffuse_field(
    field: Array,
    voxels: Array,
    offsets: Array,
    links: Array,
    target_field: Array,
    data_weights: Array,
    decay: float,
) -> None:
    """Solve the screened Poisson equation in place by symmetric Gauss-Seidel iteration."""
    for iteration in range(_DIFFUSION_ITERATIONS):
        for index in range(len(voxels)):
            n = index if iteration % 2 else len(voxels) - 1 - index
            total, count = _sum_linked_neighbours(field, voxels[n], offsets, links, n)
            for axis in range(3):
                weighted_sum = total[axis] + data_weights[n] * target_field[n, axis]
                field[voxels[n], axis] = weighted_sum / (count + data_weights[n] + decay)


@kernel
def _apply_demons_forces(
    correction: Array,
    voxels: Array,
    offsets: Array,
    links: Array,
    start_indices: Array,
    fixed: Array,
    moving: Array,
    demons_weights: Array,
) -> None:
    """Alternate neighbour averaging of `correction` with a Demons step, in place."""
    for iteration in range(_DEMONS_ITERATIONS):
        for index in range(len(voxels)):
            n = index if iteration % 2 else len(voxels) - 1 - index
            (x, y, z), count = _sum_linked_neighbours(correction, voxels[n], offsets, links, n)
            count += _DEMONS_DECAY
            x, y, z = x / count, y / count, z / count
            if demons_weights[n] > 0:
                value, a, b, c = sample_trilinear(
                    moving,
                    start_indices[n, 0] + x,
                    start_indices[n, 1] + y,
                    start_indices[n, 2] + z,
                )
                residual = fixed[n] - value
                gain = residual / (
                    a * a
                    + b * b
                    + c * c
                    + count / demons_weights[n]
                    + _RESIDUAL_DAMPING * residual**2
                )
                x, y, z = x + gain * a, y + gain * b, z + gain * c
            correction[voxels[n], 0], correction[voxels[n], 1], correction[voxels[n], 2] = x, y, z


@inlined
def _correct_corner_jacobian(targets: Array, v: int, i: int, j: int, k: int, volume: float) -> bool:
    """Take a Newton step on the Jacobian at corner `v` if it is too low; return whether it was."""
    origin = get_point(targets, v)
    a, b, c = (
        subtract(get_point(targets, i), origin),
        subtract(get_point(targets, j), origin),
        subtract(get_point(targets, k), origin),
    )
    da, db, dc = cross(b, c), cross(c, a), cross(a, b)
    jacobian = dot(a, da) / volume
    if jacobian >= _MIN_JACOBIAN:
        return False
    dv = (da[0] + db[0] + dc[0], da[1] + db[1] + dc[1], da[2] + db[2] + dc[2])
    squared_gradient = dot(da, da) + dot(db, db) + dot(dc, dc) + dot(dv, dv) + _JACOBIAN_DAMPING
    gain = (2 * _MIN_JACOBIAN - jacobian) * volume / squared_gradient
    for axis in range(3):
        targets[i, axis] += gain * da[axis]
        targets[j, axis] += gain * db[axis]
        targets[k, axis] += gain * dc[axis]
        targets[v, axis] -= gain * dv[axis]
    return True


@kernel
def _correct_jacobians(
    targets: Array, voxels: Array, offsets: Array, links: Array, volume: float
) -> None:
    last_moved = np.zeros(len(targets), np.int8)
    for iteration in range(1, _JACOBIAN_ITERATION_LIMIT):
        for n in range(len(voxels)):
            v = voxels[n]
            if last_moved[v] < iteration - 1:
                continue
            for corner in range(8):
                a, b, c = 3 * (corner & 1), 1 + 3 * (corner >> 1 & 1), 2 + 3 * (corner >> 2)
                if not (links[n, a] and links[n, b] and links[n, c]):
                    continue
                signed_volume = volume if (a + b + c) % 2 else -volume
                if _correct_corner_jacobian(
                    targets, v, v + offsets[a], v + offsets[b], v + offsets[c], signed_volume
                ):
                    last_moved[v] = iteration
                    for offset in offsets:
                        last_moved[v + offset] = iteration


def _find_nearest_voxels(grid: Grid, points: Array) -> Array:
    """Return the flat index of the voxel that is closest to each of the (n, 3) `points`."""
    voxels = np.empty(len(points), np.intp)
    points = np.ascontiguousarray(points, np.float32)
    parallel_for(_round_to_voxels, len(points), grid.inverse_affine, grid.shape, points, voxels)
    return voxels


@kernel
def _round_to_voxels(
    start: int, stop: int, to_index: Array, shape: tuple[int, ...], points: Array, voxels: Array
) -> None:
    for n in range(np.uintp(start), np.uintp(stop)):
        position, voxel = transform_point(to_index, points[n, 0], points[n, 1], points[n, 2]), 0
        for axis in range(3):
            index = int(np.rint(np.float32(position[axis])))
            voxel = voxel * shape[axis] + min(max(index, 0), shape[axis] - 1)
        voxels[n] = voxel


@dataclass(frozen=True, eq=False)
class DiscontinuousDisplacementField(Transform):
    """A dense transform that is not interpolated across the jumps in `discontinuity_mask`.

    Where two points map to one, the inverse returns the one of higher `priority`.
    """

    warp: Warp
    discontinuity_mask: Array
    priority: Array

    def __call__(self, points: ArrayLike) -> Array:
        mapped = self.warp(points)
        flat_points, flat_mapped = np.reshape(points, (-1, 3)), mapped.reshape(-1, 3)
        voxels = _find_nearest_voxels(self.warp.grid, flat_points)
        rows = np.flatnonzero(self.discontinuity_mask.take(voxels))
        nearest = self.linear(flat_points[rows]) + self.warp.vectors.reshape(-1, 3)[voxels[rows]]
        is_crossed = compute_norms(nearest - flat_mapped[rows]) > _DISCONTINUITY_MM / 2
        flat_mapped[rows[is_crossed]] = nearest[is_crossed]
        return flat_mapped.reshape(mapped.shape)

    def inverse(self) -> Transform:
        return _DiscontinuousInverse(self, *_compute_inverse_offsets(self)).inherit_provenance(
            self.provenance
        )

    @property
    def linear(self) -> Affine:
        return self.warp.base


def _compute_inverse_offsets(forward: DiscontinuousDisplacementField) -> tuple[Grid, Array]:
    """Return a grid in the moving space, and an approximate inverse displacement per voxel.

    The (grid.size, 3) displacement is relative to the inverse of the linear part.
    """
    points = forward.warp.grid.compute_points().reshape(-1, 3)
    mapped = forward.warp(points)
    grid = Grid.from_points(mapped, 1.0, 1.0)
    order = np.argsort(forward.priority.ravel(), kind="stable")
    sources = np.full(grid.shape, -1, np.int32)
    sources.put(_find_nearest_voxels(grid, mapped)[order], order)  # The last one of a voxel stays.
    offsets = points - forward.linear.inverse()(mapped)
    return grid, offsets.take(fill_from_nearest(sources, sources >= 0).ravel(), axis=0)


@dataclass(frozen=True, eq=False)
class _DiscontinuousInverse(Transform):
    """The inverse by Newton's method, initialised on the correct side of each discontinuity."""

    forward: DiscontinuousDisplacementField
    grid: Grid
    inverse_offsets: Array

    def __call__(self, points: ArrayLike) -> Array:
        initial_points = self.linear(points)
        voxels = _find_nearest_voxels(self.grid, np.reshape(points, (-1, 3)))
        initial_points += self.inverse_offsets.take(voxels, axis=0).reshape(initial_points.shape)
        return self.forward.warp.invert_points(points, initial_points)

    def inverse(self) -> DiscontinuousDisplacementField:
        return self.forward.inherit_provenance(self.provenance)

    @property
    def linear(self) -> Affine:
        return self.forward.linear.inverse()
