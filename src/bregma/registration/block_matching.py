"""Block matching: the descriptor correlation of each block at every shift in a search window.

References:
    Ourselin et al., Reconstructing a 3D structure from serial histological sections, Image and
    Vision Computing, 2001.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bregma.compute import Array, inlined, kernel, parallel_for
from bregma.geometry import Affine
from bregma.geometry.filters import filter_axes
from bregma.geometry.transform import build_rotation_matrices
from bregma.registration.mind_ssc import CHANNEL_COUNT, MindDescriptors

# These constants are heuristic.
_MIN_FILL_FRACTION = 0.3  # of a block's voxels that must have data
_MAX_ROTATION_STEP_RADIANS = 0.15
_NORM_REGULARISER = 0.05  # Added to a block's mean square, which is 1 on average.
_MAX_TRIMMING_ITERATIONS = 8
_SHIFTS_PER_PASS = 4  # The number of results of `_correlate_rows`.


@dataclass(frozen=True)
class BlockMatches:
    """The (b, 3) centres of b blocks, and their (b, s, s, s) scores at shifts `step` mm apart.

    Centres and shifts are along the grid's axes, which are the world's if the grid is RAS.
    """

    centres: Array
    scores: Array
    step: float

    @property
    def search_radius(self) -> int:
        """The maximum shift along an axis, in steps."""
        return int(self.scores.shape[1] // 2)

    def find_best_shifts(self, pose: Affine | None = None, radius_mm: float = np.inf) -> Array:
        """Return each block's best shift in mm, as (b, 3), with sub-voxel precision.

        If `pose` is given, only shifts within `radius_mm` of its displacement are considered.
        """
        expected = (
            np.zeros(self.centres.shape) if pose is None else pose(self.centres) - self.centres
        )
        peaks = np.zeros(expected.shape, np.int64)
        _find_peaks(
            self.scores,
            expected / self.step + self.search_radius,
            (np.inf if pose is None else radius_mm) / self.step,
            peaks,
        )
        return np.asarray((peaks - self.search_radius + self._interpolate_peaks(peaks)) * self.step)

    def _interpolate_peaks(self, peaks: Array) -> Array:
        """Return each peak's sub-voxel offset, by parabolic interpolation along each axis."""
        blocks, fractions = np.arange(len(peaks)), np.zeros(peaks.shape)
        for axis, unit in enumerate(np.eye(3, dtype=int)):
            before, peak, after = (
                self.scores[blocks, *np.clip(peaks + sign * unit, 0, 2 * self.search_radius).T]
                for sign in (-1, 0, 1)
            )
            fractions[:, axis] = (after - before) / np.maximum(
                2 * (2 * peak - before - after), 1e-9
            )
        return np.clip(fractions, -0.5, 0.5)

    def vote_rigid_poses(self, max_degrees: float, max_shift_mm: float) -> tuple[Array, Array]:
        """Return the (k, 4, 4) local maxima of a Hough transform over rigid poses, and their votes.

        The poses span rotations up to `max_degrees` and translations up to `max_shift_mm`.
        """
        centroid = self.centres.mean(axis=0)
        centred = self.centres - centroid
        angle_step = min(
            self.step / np.sqrt((centred**2).sum(axis=1).mean() + 1e-6), _MAX_ROTATION_STEP_RADIANS
        )
        half_count = int(np.radians(max_degrees) / angle_step)
        vectors = (np.indices([2 * half_count + 1] * 3).reshape(3, -1).T - half_count) * angle_step
        rotations = build_rotation_matrices(
            vectors[np.linalg.norm(vectors, axis=1) <= np.radians(max_degrees)]
        )
        offsets = np.rint((centred @ rotations.mT - centred) / self.step).astype(np.int64)
        size = 2 * self.search_radius + 1
        shifts = (np.indices([size] * 3).reshape(3, -1).T - self.search_radius) * self.step
        # Zeros between the rows let a whole plane be shifted as one run of memory.
        padding = int(np.abs(offsets[..., 2]).max())
        scores = np.pad(self.scores, [(0, 0)] * 3 + [(padding, 0)]).reshape(-1)
        votes = np.zeros((len(rotations), size, size, size + padding), np.float32)
        parallel_for(_accumulate_votes, len(rotations), np.pad(scores, padding), offsets, votes)
        votes = votes[..., padding:]
        # Maximising over rotations first makes the candidates differ in translation.
        max_votes = votes.max(axis=0)
        local_maxima = sliding_window_view(np.pad(max_votes, 1, "edge"), (3, 3, 3)).max(
            axis=(3, 4, 5)
        )
        is_peak = (max_votes == local_maxima).reshape(-1)
        lengths = np.linalg.norm(shifts, axis=1)
        peaks = np.flatnonzero((is_peak & (lengths <= max_shift_mm)) | (lengths == 0))
        poses = np.tile(np.eye(4), (len(peaks), 1, 1))
        i, j, k = np.unravel_index(peaks, max_votes.shape)
        poses[:, :3, :3] = rotations[votes[:, i, j, k].argmax(axis=0)]
        poses[:, :3, 3] = centroid + shifts[peaks] - poses[:, :3, :3] @ centroid
        return poses, max_votes.reshape(-1)[peaks]


def match_blocks(
    fixed: MindDescriptors, moving: MindDescriptors, block_size: int, search_radius: int
) -> BlockMatches:
    """Score blocks of `block_size` voxels at every shift up to `search_radius` voxels.

    The grids of `fixed` and `moving` must share one lattice.
    """
    counts = np.array(fixed.grid.shape) // block_size
    tiling_origin = (fixed.grid.shape - counts * block_size) // 2
    tiled_mask = fixed.inside.data[
        tuple(slice(a, a + n * block_size) for a, n in zip(tiling_origin, counts, strict=True))
    ]
    fill_fractions = tiled_mask.reshape(
        counts[0], block_size, counts[1], block_size, counts[2], block_size
    ).mean(axis=(1, 3, 5))
    corners = np.argwhere(fill_fractions >= _MIN_FILL_FRACTION) * block_size + tiling_origin
    origin = np.rint(moving.grid.to_index(fixed.grid.affine[:3, 3])).astype(np.int64)
    scores = np.zeros((len(corners), *[2 * search_radius + 1] * 3), np.float32)
    rows = [
        descriptors.values.reshape(*descriptors.grid.shape[:2], -1)
        for descriptors in (fixed, moving)
    ]
    parallel_for(
        _score_blocks, len(corners), *rows, corners, origin - search_radius, block_size, scores
    )
    # Without normalisation, each block would match the highest-contrast structure in its window.
    norms, firsts = _compute_block_norms(moving, block_size), corners + origin - search_radius
    before = -firsts.min(axis=0, initial=0)
    after = (firsts + scores.shape[1] - norms.shape).max(axis=0, initial=0)
    norms = np.pad(norms, np.stack([before, after], axis=1), "edge")
    for block, corner in zip(scores, firsts + before, strict=True):
        block /= norms[tuple(slice(first, first + len(block)) for first in corner)]
    step = float(fixed.grid.spacing[0])
    centres = fixed.grid.to_world(corners + (block_size - 1) / 2) @ fixed.grid.affine[:3, :3] / step
    return BlockMatches(centres, scores / block_size**3, step)


def _compute_block_norms(descriptors: MindDescriptors, block_size: int) -> Array:
    """Return the regularised root mean square of the block that starts at each voxel."""
    energy = np.einsum("xyzc,xyzc->xyz", descriptors.values, descriptors.values)
    # Missing voxels get the mean energy, so that a block gains nothing by leaving the image.
    energy[~descriptors.inside.data] = 1
    boxes = [np.tri(n, k=block_size - 1) - np.tri(n, k=-1) for n in energy.shape]
    return np.sqrt(
        filter_axes(energy, [box / box.sum(axis=1, keepdims=True) for box in boxes])
        + _NORM_REGULARISER
    )


def fit_trimmed_rigid(points: Array, shifts: Array) -> Affine:
    """Fit a rigid transform to (n, 3) `shifts` by least trimmed squares, with 50% inliers."""
    targets = points + shifts
    fitted = Affine.rigid(shift=np.median(shifts, axis=0))
    inliers = np.zeros(len(points), bool)
    for _ in range(_MAX_TRIMMING_ITERATIONS):
        errors = np.linalg.norm(fitted(points) - targets, axis=1)
        previous, inliers = inliers, errors <= np.sort(errors)[len(errors) // 2]
        if (inliers == previous).all():
            break
        fitted = Affine.from_point_pairs(points[inliers], targets[inliers], rigid=True)
    return fitted


@kernel
def _score_blocks(
    start: int,
    stop: int,
    fixed: Array,
    moving: Array,
    corners: Array,
    first_shift: Array,
    block_size: int,
    scores: Array,
) -> None:
    """Fill `scores` with each block's dot product at every shift; out-of-bounds voxels add 0.

    The last axis of `fixed` and `moving` is z and the channels, flattened.
    """
    shift_count, row_length = scores.shape[1], block_size * CHANNEL_COUNT
    row_count, plane_length = block_size + shift_count - 1, block_size * row_length
    block = np.empty((block_size, plane_length), np.float32)
    window = np.zeros((row_count + _SHIFTS_PER_PASS - 1) * row_length, np.float32)
    for b in range(start, stop):
        x, y, z = corners[b, 0], corners[b, 1], corners[b, 2] * CHANNEL_COUNT
        for i in range(block_size):
            for j in range(block_size):
                for n in range(row_length):
                    block[i, j * row_length + n] = fixed[x + i, y + j, z + n]
        first_x, first_y = x + first_shift[0], y + first_shift[1]
        first_row, end_row = max(-first_y, 0), min(moving.shape[1] - first_y, row_count)
        for i in range(max(-first_x, 0), min(moving.shape[0] - first_x, row_count)):
            for k in range(shift_count):
                first_z = z + (first_shift[2] + k) * CHANNEL_COUNT
                low, high = max(-first_z, 0), min(moving.shape[2] - first_z, row_length)
                if high <= low or end_row <= first_row:
                    continue
                # In `window`, which fits the fastest cache, a plane is contiguous at every shift.
                if high - low < row_length or end_row - first_row < row_count:
                    window[:] = 0
                for j in range(first_row, end_row):
                    source = moving[first_x + i, first_y + j, first_z + low : first_z + high]
                    target = window[j * row_length + low :]
                    for n in range(len(source)):
                        target[n] = source[n]
                for plane in range(max(i - shift_count + 1, 0), min(i + 1, block_size)):
                    for j in range(
                        max(first_row - block_size + 1, 0),
                        min(end_row, shift_count),
                        _SHIFTS_PER_PASS,
                    ):
                        totals = _correlate_rows(block[plane], window[j * row_length :], row_length)
                        for n in range(min(_SHIFTS_PER_PASS, shift_count - j)):
                            scores[b, i - plane, j + n, k] += totals[n]


@inlined
def _correlate_rows(values: Array, window: Array, stride: int) -> tuple[np.float32, ...]:
    """Return the dot products of `values` with `window` at four offsets, `stride` apart."""
    second, third, fourth = window[stride:], window[2 * stride :], window[3 * stride :]
    a = b = c = d = np.float32(0)
    for n in range(len(values)):
        a, b = a + values[n] * window[n], b + values[n] * second[n]
        c, d = c + values[n] * third[n], d + values[n] * fourth[n]
    return a, b, c, d


@kernel
def _find_peaks(scores: Array, centres: Array, radius: float, peaks: Array) -> None:
    """Write the index of each block's highest score within `radius` of its row of `centres`."""
    size, squared_radius = scores.shape[1], radius * radius
    for b in range(len(scores)):
        best = -np.inf
        for i in range(size):
            for j in range(size):
                squared_distance = (i - centres[b, 0]) ** 2 + (j - centres[b, 1]) ** 2
                if squared_distance > squared_radius:
                    continue
                for k in range(size):
                    is_near = squared_distance + (k - centres[b, 2]) ** 2 <= squared_radius
                    if is_near and scores[b, i, j, k] > best:
                        best = scores[b, i, j, k]
                        peaks[b, 0], peaks[b, 1], peaks[b, 2] = i, j, k


@kernel
def _accumulate_votes(start: int, stop: int, scores: Array, offsets: Array, votes: Array) -> None:
    """Sum the blocks' `scores` into `votes`, each displaced by its offset under the rotation.

    `scores` is flat. Its rows start with the padding that those of `votes` have, and both of its
    ends have as much again.
    """
    size, row_length = votes.shape[2], votes.shape[3]
    for pose in range(start, stop):
        flat_votes = votes[pose].reshape(-1)
        for b in range(offsets.shape[1]):
            x, y, z = offsets[pose, b, 0], offsets[pose, b, 1], offsets[pose, b, 2]
            shift = ((b * size + x) * size + y) * row_length + z + row_length - size
            for i in range(max(-x, 0), min(size - x, size)):
                first = (i * size + max(-y, 0)) * row_length
                total = flat_votes[first : first + max(size - abs(y), 0) * row_length]
                added = scores[first + shift :]
                for n in range(len(total)):
                    total[n] += added[n]
