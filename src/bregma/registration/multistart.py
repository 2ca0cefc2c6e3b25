"""Multi-start global search over all rotations, which prunes candidates from coarse to fine."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bregma.compute import Array
from bregma.geometry import Affine
from bregma.registration.mutual_information import MutualInformation
from bregma.registration.poses import (
    LinearModel,
    PointMoments,
    optimise_linear_transforms,
    sample_uniform_rotations,
)
from bregma.registration.pyramid import Pyramid, sample_mask_points


class _SearchLevel(NamedTuple):
    """One resolution level, which compares either foreground masks or intensities."""

    uses_foreground: bool
    spacing: float  # in units of the pyramids' finest spacing, which is 1.5 mm for a head
    sample_count: int
    bin_count: int
    max_evaluations: int
    retained_fraction: float  # of the number of starts


# These constants are heuristic.
_SEARCH_LEVELS = (
    _SearchLevel(True, 5.5, 400, 5, 10, 0.2),
    _SearchLevel(True, 3.3, 800, 6, 8, 0.05),
    _SearchLevel(False, 2.0, 1500, 12, 12, 0.006),
    _SearchLevel(False, 2.0, 12000, 32, 12, 0.0),
)
_MIN_CANDIDATE_COUNT = 4
_ROTATION_COUNTS = (500, 1700)  # The second applies if the first misses _MIN_MARGIN_RATIO.
_MIRROR_PLANE_COUNT = 48
_MIN_MARGIN_RATIO = 1.25
# Lengths in units of the finest spacing.
_OFFSET_STEP = 18.0
_MIN_SEPARATION = 5.0
_MAX_OFFSET_STEPS = 4
_MOMENT_SAMPLE_COUNT = 4000
_INITIAL_STEP, _TOLERANCE = 0.7, 0.03  # in units of a level's spacing
_FIRST_INTENSITY_LEVEL = 2  # The index in _SEARCH_LEVELS.


@dataclass(frozen=True)
class PoseCandidates:
    """Distinct (k, 4, 4) poses from fixed to moving points and their scores, best first.

    `information` is the ranking score, by default mutual information. `agreeing_start_count` is the
    number of independent starts that converged to the best pose.
    """

    poses: Array
    information: Array
    agreeing_start_count: int

    @property
    def margin_ratio(self) -> float:
        """The best pose's score over the second best's, or infinity if there is only one."""
        other_scores = self.information[1:]
        return (
            float(self.information[0] / max(other_scores[0], 1e-6)) if len(other_scores) else np.inf
        )


class PoseSearch:
    """A multi-start search for the linear poses of two scans, accurate to about 1 mm."""

    def __init__(
        self, fixed: Pyramid, moving: Pyramid, model: LinearModel, metric: type[MutualInformation]
    ) -> None:
        # Sampling the smaller scan means that the right pose loses few samples.
        self._is_swapped = fixed.head.compute_mask_ml() > moving.head.compute_mask_ml()
        source, target = (moving, fixed) if self._is_swapped else (fixed, moving)
        self._source_moments, self._target_moments = (
            PointMoments(sample_mask_points(scan.head, _MOMENT_SAMPLE_COUNT))
            for scan in (source, target)
        )
        self._metrics = [
            _create_level_metric(metric, source, target, level) for level in _SEARCH_LEVELS
        ]
        self.model, self._finest_spacing = model, fixed.finest_spacing

    def run_multistart_search(self, *, global_search: bool = True) -> PoseCandidates:
        """Search from the headers' pose and orientation, and with `global_search` all rotations."""
        if not global_search:
            return self.run_local_search(np.eye(3)[None])
        seed_poses = np.concatenate([np.eye(4)[None], self._create_starts(np.eye(3)[None])])
        candidates = self._prune_candidates(
            self._create_starts(sample_uniform_rotations(_ROTATION_COUNTS[0])), seed_poses
        )
        if candidates.margin_ratio >= _MIN_MARGIN_RATIO:
            return candidates
        starts = self._create_starts(sample_uniform_rotations(_ROTATION_COUNTS[1]))
        jitter = np.random.default_rng(0).normal(size=(len(starts), 3))
        starts[:, :3, 3] += jitter * _OFFSET_STEP * self._finest_spacing / 4
        return self._prune_candidates(starts, self._convert_direction(candidates.poses))

    def run_local_search(self, rotations: Array) -> PoseCandidates:
        """Search from the headers' pose, and from (k, 3, 3) `rotations` about the centroids."""
        seed_poses = np.concatenate([np.eye(4)[None], self._create_starts(rotations)])
        return self._prune_candidates(seed_poses[:0], seed_poses)

    def run_mirrored_search(self, pose: Affine) -> PoseCandidates:
        """Search from reflections of `pose` in many planes, one of which is near midsagittal."""
        steps = np.arange(_MIRROR_PLANE_COUNT) + 0.5
        height, azimuth = steps / _MIRROR_PLANE_COUNT, steps * np.pi * (3 - np.sqrt(5))
        radius = np.sqrt(1 - height**2)
        normals = np.stack([radius * np.cos(azimuth), radius * np.sin(azimuth), height], axis=1)
        reflections = [
            Affine.from_linear(self._source_moments.centre, np.eye(3) - 2 * np.outer(n, n))
            for n in normals
        ]
        starts = self._convert_direction(pose.matrix) @ np.stack(
            [reflection.matrix for reflection in reflections]
        )
        return self._prune_candidates(starts, starts[:0])

    def _prune_candidates(self, poses: Array, seed_poses: Array) -> PoseCandidates:
        """Optimise `poses` at each level, and retain the best distinct ones for the next.

        `seed_poses` are added again at the first intensity level, because foreground masks are too
        coarse to reject them.
        """
        start_count, min_separation_mm = len(poses), _MIN_SEPARATION * self._finest_spacing
        poses, poses_by_level = np.concatenate([poses, seed_poses]), []
        for level, metric in zip(_SEARCH_LEVELS, self._metrics, strict=True):
            if level is _SEARCH_LEVELS[_FIRST_INTENSITY_LEVEL]:
                poses = np.concatenate([poses, seed_poses])
            spacing = level.spacing * self._finest_spacing
            poses = optimise_linear_transforms(
                metric.compute_similarity,
                poses,
                self._source_moments,
                "rigid" if level.uses_foreground else self.model,
                step=_INITIAL_STEP * spacing,
                tolerance=_TOLERANCE * spacing,
                max_evaluations=level.max_evaluations,
            )
            poses_by_level.append(poses)
            information = metric(poses).information
            if level.uses_foreground:
                # Many poses fit a slab's foreground better than the true one; few fit its
                # intensities.
                information = (
                    information / 2 + self._metrics[_FIRST_INTENSITY_LEVEL](poses).information
                )
            count = max(round(level.retained_fraction * start_count), _MIN_CANDIDATE_COUNT)
            retained = self._source_moments.select_distinct_poses(
                poses, information, count, min_separation_mm
            )
            poses, information = poses[retained], information[retained]
        agreeing_count = np.count_nonzero(
            self._source_moments.compute_rms_distances(poses_by_level[0], poses[0])
            < 2 * min_separation_mm
        )
        return PoseCandidates(self._convert_direction(poses), information, int(agreeing_count))

    def _convert_direction(self, poses: Array) -> Array:
        """Convert `poses` between fixed-to-moving and source-to-target, in either direction."""
        return np.linalg.inv(poses) if self._is_swapped else poses

    def _create_starts(self, rotations: Array) -> Array:
        """Return poses that align the centroids, offset along the target's axis of excess extent.

        The offsets locate a slab within a head, or a head above a long neck.
        """
        source, target, step = (
            self._source_moments,
            self._target_moments,
            _OFFSET_STEP * self._finest_spacing,
        )
        extents = [
            np.sqrt(3 * np.linalg.eigvalsh(moments.covariance)) for moments in (source, target)
        ]
        half_count = np.clip(round((extents[1] - extents[0]).max() / step), 0, _MAX_OFFSET_STEPS)
        offsets = np.arange(-half_count, half_count + 1)[:, None, None] * step
        rotated_covariances = rotations @ source.covariance @ rotations.mT
        directions = np.linalg.eigh(target.covariance - rotated_covariances)[1][:, :, -1]
        starts = np.tile(np.eye(4), (len(offsets), len(rotations), 1, 1))
        starts[..., :3, :3] = rotations
        starts[..., :3, 3] = target.centre - rotations @ source.centre + offsets * directions
        return starts.reshape(-1, 4, 4)


def _create_level_metric(
    metric: type[MutualInformation], source: Pyramid, target: Pyramid, level: _SearchLevel
) -> MutualInformation:
    spacing, points = (
        level.spacing * source.finest_spacing,
        sample_mask_points(source.dilated_head, level.sample_count),
    )
    if level.uses_foreground:
        images, max_intensities = (
            (source.compute_foreground(spacing), target.compute_foreground(spacing)),
            (1.0, 1.0),
        )
    else:
        images = source.get_level(spacing), target.get_level(spacing)
        max_intensities = source.max_intensity, target.max_intensity
    return metric(*images, points, level.bin_count, max_intensities)
