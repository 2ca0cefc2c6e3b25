"""Linear registration on MIND-SSC descriptors, for scans whose anatomy may differ.

Between subjects, mutual information can increase when one scan is scaled until its skull lies in
the other's brain. Descriptors match only similar local structure, so they have no such optimum.
"""

from collections.abc import Callable

import numpy as np

from bregma.compute import Array, parallel_map
from bregma.geometry import IDENTITY, Affine, Grid, Transform, resample
from bregma.registration.linear import LinearFit, ScanPair
from bregma.registration.mind_ssc import MindDescriptors, compute_mind_descriptors
from bregma.registration.multistart import PoseSearch
from bregma.registration.mutual_information import MutualInformation
from bregma.registration.poses import LinearModel, PointMoments, optimise_linear_transforms
from bregma.registration.pyramid import Pyramid, sample_mask_points

# These constants are heuristic. Lengths are in units of the pyramids' finest spacing. A level is
# (spacing, sample count).
_SEARCH_LEVEL = (4.0, 2000)
_REFINEMENT_LEVELS = ((3.0, 6000), (2.0, 10_000))
_START_SHIFT = 8.0
_START_SCALES = (0.85, 1.0, 1.18)
_IDENTITY_STARTS = np.eye(4)[None]
_CENTROID_SAMPLE_COUNT = 1000
_MARGIN_VOXELS = 4
_STEPS_PER_VOXEL, _TOLERANCES_PER_VOXEL, _MAX_EVALUATIONS = 2, 50, 25


def fit_affine_by_descriptors(fit: LinearFit) -> Affine:
    """Return the affine transform that best matches descriptors, from the search's candidates."""
    source, target, convert_direction = _order_scans(fit.scans)
    groups = [
        _create_starts(source, convert_direction(Affine(pose))) for pose in fit.candidates.poses
    ]
    transform = _DescriptorObjective(source, target, "affine", *_SEARCH_LEVEL).select_best(groups)
    return convert_direction(_refine_best(source, target, "affine", [transform]))


def fit_mirrored_pose(fit: LinearFit) -> Affine:
    """Return the fit's transform with left and right exchanged, and optimised again.

    The planes of symmetry come from one scan alone, so unlike contrasts can't mislead them.
    """
    source, target, convert_direction = _order_scans(fit.scans)
    reflections = (
        PoseSearch(source, source, "rigid", MutualInformation).run_mirrored_search(IDENTITY).poses
    )
    starts = [convert_direction(fit.transform) @ Affine(pose) for pose in reflections]
    return convert_direction(_refine_best(source, target, fit.search.model, starts))


def _order_scans(scans: ScanPair) -> tuple[Pyramid, Pyramid, Callable[[Affine], Affine]]:
    """Return the smaller head, the other, and the conversion of a transform to or from that order.

    Sampling the smaller head keeps a scalp from being matched to a stripped brain's edge.
    """
    if scans.fixed.head.compute_mask_ml() > scans.moving.head.compute_mask_ml():
        return scans.moving, scans.fixed, Affine.inverse
    return scans.fixed, scans.moving, lambda transform: transform


def _refine_best(
    source: Pyramid, target: Pyramid, model: LinearModel, starts: list[Affine]
) -> Affine:
    for level in _REFINEMENT_LEVELS:
        objective = _DescriptorObjective(source, target, model, *level)
        starts = [objective.select_best([(start, _IDENTITY_STARTS) for start in starts])]
    return starts[0]


def _create_starts(source: Pyramid, pose: Affine) -> tuple[Affine, Array]:
    """Return `pose` without its scaling, and (k, 4, 4) starts to apply before that."""
    centre = sample_mask_points(source.head, _CENTROID_SAMPLE_COUNT).mean(axis=0)
    u, _, vt = np.linalg.svd(pose.matrix[:3, :3])
    rigid = Affine.from_linear(centre, u @ vt, pose(centre) - centre)
    shifts = _START_SHIFT * source.finest_spacing * np.vstack([np.zeros(3), np.eye(3), -np.eye(3)])
    starts = [
        Affine.from_linear(centre, scale * np.eye(3), shift)
        for scale in _START_SCALES
        for shift in shifts
    ]
    return rigid, np.stack([start.matrix for start in (*starts, rigid.inverse() @ pose)])


class _DescriptorObjective:
    """The mean descriptor similarity at points of the source's head."""

    def __init__(
        self,
        source: Pyramid,
        target: Pyramid,
        model: LinearModel,
        relative_spacing: float,
        sample_count: int,
    ) -> None:
        self._target, self._model = target, model
        self._spacing = relative_spacing * source.finest_spacing
        self._points = sample_mask_points(source.head, sample_count)
        self._grid = Grid.from_points(
            self._points, self._spacing, margin=_MARGIN_VOXELS * self._spacing
        )
        self._expected = self._compute_descriptors(source, IDENTITY).sample_vectors(self._points)

    def select_best(self, groups: list[tuple[Affine, Array]]) -> Affine:
        """Optimise each group's base transform from its (k, 4, 4) starts, and return the best."""
        results = parallel_map(lambda group: self._optimise_starts(*group), groups)
        return max(results, key=lambda result: result[1])[0]

    def _optimise_starts(self, base: Affine, starts: Array) -> tuple[Affine, float]:
        # Descriptors are not invariant to rotation, so they are computed after `base`.
        target = self._compute_descriptors(self._target, base)
        homogeneous = np.pad(self._points, ((0, 0), (0, 1)), constant_values=1)

        def compute_similarity(poses: Array) -> tuple[Array, Array]:
            points = np.stack([Affine(pose)(self._points) for pose in poses])
            scores, gradients = target.compute_similarity(self._expected, points)
            pose_gradients = np.zeros_like(poses)
            pose_gradients[:, :3] = np.einsum("kni,nj->kij", gradients, homogeneous) / len(
                homogeneous
            )
            return scores.mean(axis=1, dtype=np.float64), pose_gradients

        poses = optimise_linear_transforms(
            compute_similarity,
            starts.copy(),
            PointMoments(self._points),
            self._model,
            step=self._spacing / _STEPS_PER_VOXEL,
            tolerance=self._spacing / _TOLERANCES_PER_VOXEL,
            max_evaluations=_MAX_EVALUATIONS,
        )
        scores = compute_similarity(poses)[0]
        return base @ Affine(poses[scores.argmax()]), float(scores.max())

    def _compute_descriptors(self, scan: Pyramid, transform: Transform) -> MindDescriptors:
        level = scan.get_soft_tissue_level(2 * scan.finest_spacing)
        image = resample(level, transform, onto=self._grid, fill=np.nan, antialias=False)
        return compute_mind_descriptors(image, noise_factor=1.0)
