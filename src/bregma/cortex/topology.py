"""Topology correction: making a voxel segmentation homeomorphic to a ball."""

from functools import cache

import numpy as np

from bregma.compute import Array, kernel
from bregma.geometry.components import RunComponents
from bregma.geometry.filters import gaussian_filter_voxels
from bregma.geometry.meshes.isosurface import NEIGHBOUR_OFFSETS
from bregma.geometry.morphology import extract_largest_component

_PRIORITY_COUNT = 128
# Heuristic: the largest summed cost of a correction in each pass.
_COST_LIMITS = (0.3, 1.0, 3.0, 10.0)
_CONNECTIVITY = np.zeros((3, 3, 3), bool)
_CONNECTIVITY[tuple(NEIGHBOUR_OFFSETS.T + 1)] = True
# Heuristic: no voxel is free to change.
_MIN_VOXEL_COST = 0.02


def correct_topology(level_set: Array) -> Array:
    """Return the mask `level_set > 0` after topology correction, without handles or cavities.

    Homotopic dilation adds only simple points, which leave the topology unchanged, in order of
    confidence. Dilating the foreground from a seed cuts each handle where it is weakest, and
    dilating the background fills the handle's tunnel instead. Corrections of both kinds are applied
    in order of cost, the sum of |`level_set`| over their voxels. The result is a final foreground
    dilation, so its surface has genus 0 whichever corrections were applied. `level_set` ranges from
    about -1 to 1.

    References:
        Kriegeskorte and Goebel, NeuroImage 2001, for the choice between cutting and filling.
    """
    level_set = np.pad(level_set, 2, constant_values=-1)
    target = extract_largest_component(level_set > 0, _CONNECTIVITY)
    target = ~extract_largest_component(~target, _CONNECTIVITY)
    confidence = gaussian_filter_voxels(np.clip(level_set, -1, 1), 1.0) / 2 + np.clip(
        level_set, -0.5, 0.5
    )
    foreground_priority = ((confidence + 1) * (_PRIORITY_COUNT - 1) / 2).astype(np.uint8)
    background_priority, cost = (
        _PRIORITY_COUNT - 1 - foreground_priority,
        np.abs(level_set) + _MIN_VOXEL_COST,
    )

    foreground, background = np.zeros_like(target), np.ones_like(target)
    depth = gaussian_filter_voxels(target, 3.0) * target
    foreground.flat[depth.argmax()] = True
    background[2:-2, 2:-2, 2:-2] = False
    # No correction removes a voxel from either dilation, so each continues from its last result.
    for max_cost in _COST_LIMITS:
        background = _dilate_homotopically(background, ~target, background_priority)
        target |= _select_low_cost_corrections(~background & ~target, cost, max_cost)
        foreground = _dilate_homotopically(foreground, target, foreground_priority)
        target &= ~_select_low_cost_corrections(target & ~foreground, cost, max_cost)
    return foreground[2:-2, 2:-2, 2:-2]


def _select_low_cost_corrections(corrections: Array, cost: Array, max_cost: float) -> Array:
    """Return the connected components of `corrections` whose summed cost is below `max_cost`."""
    runs = RunComponents(corrections, _CONNECTIVITY)
    totals = np.bincount(np.repeat(runs.labels, runs.lengths), cost[corrections])
    return runs.build_mask(totals[runs.labels] < max_cost)


@cache
def _build_simple_point_table() -> Array:
    """Return whether a voxel is a simple point, for each bit pattern of its 14 neighbours.

    It is simple if its foreground and its background neighbours form one connected component each.
    """
    patterns = np.arange(1 << len(NEIGHBOUR_OFFSETS))
    dilated = patterns.copy()
    for bit, offset in enumerate(NEIGHBOUR_OFFSETS):
        is_adjacent = (
            (NEIGHBOUR_OFFSETS[:, None] - offset == NEIGHBOUR_OFFSETS).all(axis=2).any(axis=1)
        )
        dilated |= (patterns >> bit & 1) * (is_adjacent @ (1 << np.arange(len(NEIGHBOUR_OFFSETS))))
    reached = patterns & -patterns
    for _ in NEIGHBOUR_OFFSETS:
        reached = dilated[reached] & patterns
    is_connected = (reached == patterns) & (patterns > 0)
    return np.asarray(is_connected & is_connected[::-1])


def _dilate_homotopically(seed: Array, allowed: Array, priority: Array) -> Array:
    """Dilate `seed` within `allowed` by simple points, in descending order of `priority`."""
    inside, is_pending = seed.copy(), allowed & ~seed
    offsets = NEIGHBOUR_OFFSETS @ np.array(inside.strides)
    frontier = np.zeros(inside.size, bool)
    for offset in offsets:
        frontier |= np.roll(inside.ravel(), offset)
    initial_voxels = np.flatnonzero(frontier & is_pending.ravel())
    _add_simple_points(
        inside.ravel(),
        is_pending.ravel(),
        priority.ravel(),
        initial_voxels,
        offsets,
        _build_simple_point_table(),
    )
    return inside


@kernel
def _add_simple_points(
    inside: Array,
    is_pending: Array,
    priority: Array,
    initial_voxels: Array,
    offsets: Array,
    is_simple: Array,
) -> None:
    """Add the pending simple points to `inside`, using one FIFO queue per priority level."""
    heads, tails = np.full(_PRIORITY_COUNT, -1, np.int32), np.full(_PRIORITY_COUNT, -1, np.int32)
    next_voxel = np.empty(len(inside), np.int32)
    max_priority, origin, candidates = 0, 0, initial_voxels
    while True:
        for candidate in candidates:
            voxel = origin + candidate
            if is_pending[voxel]:
                is_pending[voxel], next_voxel[voxel], level = False, -1, priority[voxel]
                if heads[level] < 0:
                    heads[level] = voxel
                else:
                    next_voxel[tails[level]] = voxel
                tails[level], max_priority = voxel, max(max_priority, level)
        while True:
            while max_priority >= 0 and heads[max_priority] < 0:
                max_priority -= 1
            if max_priority < 0:
                return
            origin = heads[max_priority]
            heads[max_priority], pattern = next_voxel[origin], 0
            for bit in range(14):
                pattern |= inside[origin + offsets[bit]] << bit
            if is_simple[pattern]:
                break
            is_pending[origin] = True
        inside[origin], candidates = True, offsets
