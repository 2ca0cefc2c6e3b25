"""Block matching between two head scans, with the scores pooled over neighbouring blocks.

The shift of a single block is ambiguous on a planar edge (the aperture problem) or in a noisy PET.
Pooling resolves it.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bregma.compute import Array, parallel_map
from bregma.geometry import IDENTITY, Grid, Transform, Volume, resample, sample_volume
from bregma.geometry.filters import gaussian_filter_voxels
from bregma.geometry.morphology import erode_mask
from bregma.registration.block_matching import BlockMatches, match_blocks
from bregma.registration.linear import ScanPair
from bregma.registration.mind_ssc import MindDescriptors, compute_mind_descriptors
from bregma.registration.pyramid import sample_mask_points
from bregma.registration.resolution_matching import match_resolutions

# These constants are heuristic.
_DESCRIPTOR_SPACING = 1.7  # One step, in units of the pyramids' finest spacing.
_BLOCK_SIZE, _SEARCH_RADIUS = 7, 2  # in steps
_POOLING_SIGMA = 0.8  # in blocks
_SIMILARITY_SIGMA = 2.5  # in steps
_MIN_POINT_COUNT = 40
_SAMPLE_COUNT = 4000
# The outer layer of each head mask that blocks exclude. The scalp is smooth and similar across
# subjects. In a low-resolution scan, the brain's surface is biased too.
_SCALP_DEPTH_VOXELS, _LOW_RESOLUTION_DEPTH_VOXELS = 1.5, 3.0


@dataclass(frozen=True)
class RegionalShifts:
    """Per block: its (b, 3) centre in the fixed scan, and its region's best shift in mm.

    `prominences` are in standard deviations of the scores over all shifts. `weights` sum to 1.
    """

    centres: Array
    shifts_mm: Array
    prominences: Array
    weights: Array

    def compute_shift_quantile(self, quantile: float) -> float:
        """Return a weighted quantile of the shifts' lengths in mm."""
        return float(
            np.quantile(self.shifts_mm, quantile, weights=self.weights, method="inverted_cdf")
        )

    def sample_shifts(self, points: Array) -> Array:
        """Return the shift's length in mm at the block nearest to each of (n, 3) points."""
        distances = (self.centres**2).sum(axis=1) - 2 * points @ self.centres.T
        return np.asarray(self.shifts_mm[distances.argmin(axis=1)])


class HeadOverlap:
    """The descriptors of the part of the head that both scans show under a transform."""

    def __init__(self, scans: ScanPair, transform: Transform, points: Array) -> None:
        self._levels = levels = match_resolutions(scans)
        axes = scans.fixed.head.grid.affine[:3, :3]
        self._grid = Grid.from_points(
            points, _DESCRIPTOR_SPACING * scans.fixed.finest_spacing, axes=axes
        )
        fixed, moving = parallel_map(
            lambda arguments: self._compute_descriptors(*arguments),
            [(levels.fixed, IDENTITY), (levels.moving, transform)],
        )
        shared = fixed.inside.data & moving.inside.data
        interior = shared & self._find_interior(scans, transform, _SCALP_DEPTH_VOXELS)
        self.points = points[sample_volume(Volume(interior, self._grid), points, "nearest")]
        if levels.is_low_resolution:
            interior &= self._find_interior(scans, transform, _LOW_RESOLUTION_DEPTH_VOXELS)
        self._fixed, self._moving = fixed.apply_mask(interior), moving
        self.matches = match_blocks(self._fixed, moving, _BLOCK_SIZE, _SEARCH_RADIUS)

    @classmethod
    def create(cls, scans: ScanPair, transform: Transform) -> "HeadOverlap | None":
        """Return the overlap, or None if the heads hardly meet."""
        points = sample_mask_points(scans.fixed.head, _SAMPLE_COUNT)
        points = points[sample_volume(scans.moving.head, transform(points), "nearest")]
        if len(points) < _MIN_POINT_COUNT:
            return None
        overlap = cls(scans, transform, points)
        return overlap if len(overlap.points) and len(overlap.matches.centres) else None

    @property
    def is_low_resolution(self) -> bool:
        """Whether either scan is as blurred as a PET."""
        return self._levels.is_low_resolution

    @cached_property
    def regions(self) -> RegionalShifts:
        """The shifts of the blocks after pooling each one's scores with its neighbours'."""
        centres, step = self.matches.centres, self.matches.step
        squared_distances = ((centres[:, None] - centres) ** 2).sum(axis=-1)
        kernel = np.exp(-squared_distances / (2 * (_POOLING_SIGMA * _BLOCK_SIZE * step) ** 2))
        scores = np.einsum(
            "ab,bs->as", kernel.astype(np.float32), self.matches.scores.reshape(len(centres), -1)
        )
        pooled = BlockMatches(centres, scores.reshape(self.matches.scores.shape), step)
        weights = scores.max(axis=1) - np.median(scores, axis=1) + 1e-12
        unshifted = scores[:, scores.shape[1] // 2]
        return RegionalShifts(
            centres @ (self._grid.affine[:3, :3] / step).T,
            np.linalg.norm(pooled.find_best_shifts(), axis=1),
            (unshifted - scores.mean(axis=1)) / (scores.std(axis=1) + 1e-9),
            weights / weights.sum(),
        )

    @cached_property
    def similarity(self) -> Volume:
        """The local mean of the descriptors' dot product."""
        products = np.einsum("xyzc,xyzc->xyz", self._fixed.values, self._moving.values)
        return Volume(gaussian_filter_voxels(products, _SIMILARITY_SIGMA), self._grid)

    def compute_preference(self, alternative: Transform) -> float:
        """Return the paired effect size by which blocks match better than under `alternative`."""
        other = self._compute_descriptors(self._levels.moving, alternative)
        shared = self._fixed.apply_mask(other.inside.data)
        scores, alternative_scores = (
            match_blocks(shared, moving, _BLOCK_SIZE, 1).scores.max(axis=(1, 2, 3))
            for moving in (self._moving, other)
        )
        gains = scores - alternative_scores
        return float(gains.mean() / (gains.std() + 1e-3)) if len(gains) > 1 else 0.0

    def _find_interior(self, scans: ScanPair, transform: Transform, depth_voxels: float) -> Array:
        """Return the voxels that lie at least `depth_voxels` inside both head masks."""
        interior = np.ones(self._grid.shape, bool)
        for head, mapping in ((scans.fixed.head, IDENTITY), (scans.moving.head, transform)):
            eroded = erode_mask(head, depth_voxels * head.grid.spacing.min())
            interior &= resample(eroded, mapping, onto=self._grid).data > 0.5
        return interior

    def _compute_descriptors(self, level: Volume, transform: Transform) -> MindDescriptors:
        image = resample(level, transform, onto=self._grid, fill=np.nan, antialias=False)
        return compute_mind_descriptors(image, noise_factor=1.0)
