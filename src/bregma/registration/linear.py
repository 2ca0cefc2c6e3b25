"""Rigid and affine registration of two scans of one head, in any two contrasts."""

from dataclasses import dataclass

import numpy as np

from bregma.compute import Array, parallel_map
from bregma.geometry import Affine, Volume, sample_volume
from bregma.geometry.filters import gaussian_filter_voxels
from bregma.measure.background import MAX_PADDING_INTENSITY
from bregma.registration.multistart import PoseCandidates, PoseSearch
from bregma.registration.mutual_information import MutualInformation
from bregma.registration.poses import LinearModel, PointMoments, optimise_linear_transforms
from bregma.registration.pyramid import Pyramid, sample_mask_points

# These constants are heuristic.
_FINEST_SPACING_MM = 1.5
_HEAD_EXTENT_MM = 150.0
_SAMPLE_COUNT = 110_000
_BIN_COUNT = 48
_MIN_SAMPLE_COUNT = 100
_STEPS_PER_VOXEL, _TOLERANCES_PER_VOXEL = 3, 300
_MAX_RIGID_EVALUATIONS, _MAX_AFFINE_EVALUATIONS = 25, 50
_MOMENT_STRIDE = 10
_MIN_MASK_VALUE = 0.7  # An interpolated mask above this counts as inside.
# Zero padding is excluded if it covers over _MAX_PADDED_FRACTION of the other scan's tissue, up to
# where its smoothed mask falls below _MAX_PADDING_WEIGHT.
_PADDING_SAMPLE_COUNT, _MAX_PADDED_FRACTION = 2000, 0.005
_PADDING_SIGMA_VOXELS, _MAX_PADDING_WEIGHT = 1.2, 0.03


def compute_finest_spacing(extent_mm: float) -> float:
    """Return the finest pyramid spacing in mm for an object that spans `extent_mm`."""
    return _FINEST_SPACING_MM * min(float(extent_mm) / _HEAD_EXTENT_MM, 1.0)


@dataclass(frozen=True)
class ScanPair:
    """The pyramids of two scans. For an object smaller than a head, all lengths scale down."""

    fixed: Pyramid
    moving: Pyramid

    @classmethod
    def from_volumes(
        cls,
        fixed: Volume,
        moving: Volume,
        fixed_mask: Volume | None = None,
        moving_mask: Volume | None = None,
    ) -> "ScanPair":
        """Build both pyramids, treating voxels outside a given mask as missing."""
        extent_mm = min((scan.grid.spacing * scan.grid.shape).max() for scan in (fixed, moving))
        fixed_pyramid, moving_pyramid = parallel_map(
            lambda scan: Pyramid(*scan, finest_spacing=compute_finest_spacing(extent_mm)),
            [(fixed, fixed_mask), (moving, moving_mask)],
        )
        return cls(fixed_pyramid, moving_pyramid)


@dataclass(frozen=True)
class LinearFit:
    """A transform from fixed to moving points, with the search and its candidate poses."""

    transform: Affine
    scans: ScanPair
    search: PoseSearch
    candidates: PoseCandidates


def register_linear(
    fixed: Volume,
    moving: Volume,
    *,
    model: LinearModel = "rigid",
    fixed_mask: Volume | None = None,
    moving_mask: Volume | None = None,
    global_search: bool = True,
    metric: type[MutualInformation] = MutualInformation,
) -> LinearFit:
    """Register `moving` to `fixed` by multi-start search on normalised mutual information.

    With `global_search`, the starts cover all rotations. Without it, they lie near the pose in the
    headers.
    """
    scans = ScanPair.from_volumes(fixed, moving, fixed_mask, moving_mask)
    search = PoseSearch(scans.fixed, scans.moving, model, metric)
    candidates = search.run_multistart_search(global_search=global_search)
    transform = refine_symmetric(scans, Affine(candidates.poses[0]), model, metric)
    return LinearFit(transform, scans, search, candidates)


def refine_symmetric(
    scans: ScanPair, start: Affine, model: LinearModel, metric: type[MutualInformation]
) -> Affine:
    """Refine `start`, accurate to about two voxels, on the metric summed in both directions."""
    spacing = scans.fixed.finest_spacing
    directions = [(scans.fixed, scans.moving, start), (scans.moving, scans.fixed, start.inverse())]
    valid_masks = [_compute_valid_mask(*direction) for direction in directions]
    forward, backward = parallel_map(
        lambda n: _create_overlap_metric(
            metric, *directions[n], valid_masks[n], valid_masks[1 - n]
        ),
        (0, 1),
    )
    if min(len(forward.points), len(backward.points)) < _MIN_SAMPLE_COUNT:
        return start

    def compute_similarity(poses: Array) -> tuple[Array, Array]:
        inverses = np.linalg.inv(poses)
        forward_scores, backward_scores = parallel_map(
            lambda job: job[0](job[1]), [(forward, poses), (backward, inverses)]
        )
        return (
            forward_scores.nmi + backward_scores.nmi,
            forward_scores.gradient - inverses.mT @ backward_scores.gradient @ inverses.mT,
        )

    best = optimise_linear_transforms(
        compute_similarity,
        start.matrix[None].copy(),
        PointMoments(forward.points[::_MOMENT_STRIDE]),
        model,
        step=spacing / _STEPS_PER_VOXEL,
        tolerance=spacing / _TOLERANCES_PER_VOXEL,
        max_evaluations=_MAX_RIGID_EVALUATIONS if model == "rigid" else _MAX_AFFINE_EVALUATIONS,
    )
    return Affine(best[0])


def _create_overlap_metric(
    metric: type[MutualInformation],
    source: Pyramid,
    target: Pyramid,
    pose: Affine,
    source_mask: Volume,
    target_mask: Volume,
) -> MutualInformation:
    """Return `metric` sampled at the head points that `pose` places inside both masks."""
    points = sample_mask_points(source.head, _SAMPLE_COUNT)
    points = points[
        (sample_volume(source_mask, points) > _MIN_MASK_VALUE)
        & (sample_volume(target_mask, pose(points)) > _MIN_MASK_VALUE)
    ]
    levels = source.get_level(source.finest_spacing), target.get_level(target.finest_spacing)
    return metric(*levels, points, _BIN_COUNT, (source.max_intensity, target.max_intensity))


def _compute_valid_mask(scan: Pyramid, other: Pyramid, to_other: Affine) -> Volume:
    """Return the interior of the scan's data, so the sample set is constant as a pose moves."""
    level = scan.get_level(2 * scan.finest_spacing)
    is_valid = np.isfinite(level.data)
    for axis in range(3):
        if is_valid.shape[axis] > 2:
            np.moveaxis(is_valid, axis, 0)[[0, -1]] = False
    # Zeros where the other scan has tissue are padding or skull stripping, not an anatomical edge.
    is_zero, points = (
        level.data < MAX_PADDING_INTENSITY,
        sample_mask_points(other.head, _PADDING_SAMPLE_COUNT),
    )
    tissue = points[
        sample_volume(other.compute_foreground(2 * other.finest_spacing), points) > _MIN_MASK_VALUE
    ]
    if sample_volume(
        level.with_data(is_zero), to_other.inverse()(tissue)
    ).sum() > _MAX_PADDED_FRACTION * len(tissue):
        is_valid &= gaussian_filter_voxels(is_zero, _PADDING_SIGMA_VOXELS) < _MAX_PADDING_WEIGHT
    return level.with_data(is_valid.astype(np.float32))
