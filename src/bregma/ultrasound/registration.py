"""Rigid and deformable registration of an MRI to a tracked ultrasound sweep."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from bregma.compute import Array, parallel_map
from bregma.errors import InputError
from bregma.geometry import IDENTITY, Affine, Grid, Transform, Volume, resample, sample_volume
from bregma.geometry.filters import gaussian_filter_voxels
from bregma.geometry.morphology import compute_distance_map, dilate_mask
from bregma.registration.block_matching import fit_trimmed_rigid, match_blocks
from bregma.registration.bspline import RegularisationWeights, register_bspline
from bregma.registration.mind_ssc import MindDescriptors, compute_mind_descriptors
from bregma.registration.multistart import PoseCandidates
from bregma.registration.poses import PointMoments, optimise_linear_transforms
from bregma.registration.pyramid import sample_mask_points
from bregma.registration.quality_metrics import LocalAgreement, compute_local_agreement
from bregma.ultrasound.coverage import estimate_unobserved_sag
from bregma.ultrasound.regional_agreement import RegionalAgreement, compute_regional_agreement
from bregma.ultrasound.sag_model import TrackerPrior, fit_sag
from bregma.ultrasound.sweep_history import RegisteredSweep

# The capture range exceeds the documented limit of 20 mm and 15 degrees. It and the constants below
# are heuristic, unless a comment gives their calibration.
CAPTURE_MM, CAPTURE_DEGREES = 26.0, 24.0
# A pose's score is weighted by a prior on its rotation, which is 0.94 at 15 degrees.
_HALF_WEIGHT_DEGREES = 30.0
_SEARCH_SPACING_MM = 1.25
_SEARCH_BLOCK_SIZE = 5
_CANDIDATE_COUNT = 8
_SAME_START_MM = 3.0  # Starts this close along every axis are within the capture range's excess.
# With more than this fraction of the sweep outside the MRI, samples within _BOUNDARY_MM of that
# part are dropped. Set on three RESECT cases, whose MRIs miss up to 5% before they are cropped.
_PARTIAL_COVERAGE_FRACTION = 0.08
_BOUNDARY_MM = 3.0
_MIN_COVERED_VOXELS = 1000
_MIN_SEPARATION_MM = 6.0
_CONTROL_SPACING_MM = 8.0
_REGULARISATION = RegularisationWeights(bending=20.0, strain=0.02, volume=0.02)
_MIN_BLOCK_COUNT = 4
_SEARCH_SAMPLE_COUNT, _COARSE_SAMPLE_COUNT, _FINE_SAMPLE_COUNT = 3000, 8000, 40_000
_INITIAL_STEP, _TOLERANCE = 0.6, 0.02  # in units of the descriptor spacing
_MAX_EVALUATIONS = 16
_AGREEMENT_BLOCK_SIZE, _AGREEMENT_SEARCH_RADIUS = 6, 3  # in downsampled voxels
_ULTRASOUND_NOISE_FACTOR, _MRI_NOISE_FACTOR = 0.3, 3.0
_ECHO_SIGMA_VOXELS = 0.6
_PREVIOUS_MARGIN_MM = 4.0  # around a previous sweep, so that its boundary lies within the crop


@dataclass(frozen=True)
class SweepQualityMetrics:
    """The quality metrics from which the verdict on a sweep's registration is derived.

    The search's best `score` is compared with the second best pose's by `margin_ratio`, and with a
    mirrored MRI's best by `mirrored_ratio`. `extrapolation_mm` is the mean distance from the
    sweep's voxels to the nearest one that the MRI covers, and `unobserved_sag_mm` the mean error
    that sag could cause there. `discontinuity` depends on the sweep alone, and the caller supplies
    it.
    """

    local: LocalAgreement
    overlap_fraction: float
    score: float = 0.0
    margin_ratio: float | None = None
    mirrored_ratio: float = 0.0
    regional: RegionalAgreement = field(default_factory=RegionalAgreement)
    extrapolation_mm: float = 0.0
    discontinuity: float = 0.0
    unobserved_sag_mm: float = 0.0


class SweepRegistration:
    """The registration of a sweep, on an isotropic RAS grid with NaN as missing, to an MRI.

    `crop_mri` returns the part of the MRI around the sweep under a given pose. `excluded_mask`
    marks regions that may have no counterpart in the MRI. They are excluded from the deformation
    and the quality metrics, but not from the rigid stage, which is robust to outliers and can use a
    ventricle's wall.

    With a `previous` sweep, poses and deformations map to that sweep's space, where the MRI is seen
    through `previous.transform`. The objective is then the sum of the similarities to both.
    """

    def __init__(
        self,
        ultrasound: Volume,
        excluded_mask: Volume,
        crop_mri: Callable[[Affine], Volume],
        start: Affine = IDENTITY,
        previous: RegisteredSweep | None = None,
    ) -> None:
        self._crop_mri, self._start, self._previous = crop_mri, start, previous
        self._mri = crop_mri(_map_to_mri(start, previous))
        self._search_grid = ultrasound.grid.with_spacing(_SEARCH_SPACING_MM)
        coarse = resample(ultrasound, onto=self._search_grid, fill=np.nan)
        self._full_descriptors, search_descriptors = parallel_map(
            compute_ultrasound_descriptors, (ultrasound, coarse)
        )
        self._search_descriptors, self._tissue_descriptors = (
            search_descriptors.downsampled,
            self._full_descriptors.apply_mask(~excluded_mask.data),
        )

    def search_poses(self) -> PoseCandidates:
        """Return the best rigid poses within the capture range."""
        return self._search_from_pose(self._mri, self._start, self._previous)

    def score_mirrored_mri(self, mri_grid: Grid) -> float:
        """Return the best score of a mirrored MRI within the capture range.

        A brain is nearly symmetric, so a sweep can fit the wrong hemisphere well enough to pass.
        The MRI is mirrored in both ways that a faulty conversion does: by reversing its left-right
        voxel axis, and by negating world x.
        """
        left_right_axis = mri_grid.find_ras_layout()[0][0]
        flipped_grid = mri_grid.crop_to_box(
            tuple(slice(None, None, 1 - 2 * (n == left_right_axis)) for n in range(3))
        )
        flips = [flipped_grid.affine @ mri_grid.inverse_affine, np.diag([-1, 1, 1, 1])]
        searches = []
        starts = [Affine(flip) @ self._start for flip in flips]
        corners = self._search_grid.corners
        if np.abs(starts[0](corners) - starts[1](corners)).max() < _SAME_START_MM:
            starts.pop()
        for start in starts:
            with suppress(InputError):  # The flipped MRI may miss the sweep altogether.
                searches.append((self._crop_mri(start), start))
        mirrored = parallel_map(lambda search: self._search_from_pose(*search, None), searches)
        return max((float(result.information[0]) for result in mirrored), default=0.0)

    def refine_pose(
        self, pose: Affine, probe: Array, crop_extra_mris: Sequence[Callable[[Affine], Volume]] = ()
    ) -> tuple[Affine, Transform]:
        """Refine `pose`, accurate to a few mm, into a rigid transform and a fold-free deformation.

        The stages are rigid optimisation, the sag fit centred on `probe`, and a B-spline that is
        regularised toward the fitted sag. `crop_extra_mris` are like `crop_mri`, for further
        contrasts in the MRI's world coordinates, whose similarities are averaged with the MRI's.
        """
        mris = [self._mri]
        for crop_extra_mri in crop_extra_mris:
            with suppress(InputError):  # An extra MRI may not reach the sweep.
                mris.append(crop_extra_mri(_map_to_mri(pose, self._previous)))
        compute_moving_descriptors = partial(
            _compute_joint_descriptors, mris, self._previous, onto=self._full_descriptors.grid
        )
        moving = compute_moving_descriptors(pose)
        rotation = (self._start.inverse() @ pose).matrix[:3, :3]
        prior = TrackerPrior(rotation, 1 - self._compute_overlap(moving))
        full, tissue = self._full_descriptors, self._tissue_descriptors
        if prior.missing_fraction > _PARTIAL_COVERAGE_FRACTION:
            # Samples near the MRI's boundary would bias the pose toward a larger overlap.
            uncovered = full.inside.with_data(full.inside.data & ~moving.inside.data)
            is_covered = ~dilate_mask(uncovered, _BOUNDARY_MM).data
            if np.count_nonzero(is_covered & tissue.inside.data) > _MIN_COVERED_VOXELS:
                full, tissue = (
                    full.apply_mask(is_covered),
                    tissue.apply_mask(is_covered),
                )
        update = _optimise_rigid_poses(
            full.downsampled, moving.downsampled, np.eye(4)[None], _COARSE_SAMPLE_COUNT, prior
        )[0]
        rigid = pose @ Affine(
            _optimise_rigid_poses(full, moving, update, _FINE_SAMPLE_COUNT, prior)[0][0]
        )
        sag = rigid.inverse() @ pose @ fit_sag(tissue.downsampled, moving.downsampled, probe, prior)
        deformed = register_bspline(
            tissue,
            compute_moving_descriptors,
            rigid,
            _REGULARISATION,
            _CONTROL_SPACING_MM,
            sag,
        )
        if self._previous is None:
            return rigid, deformed
        points = sample_mask_points(full.inside, _SEARCH_SAMPLE_COUNT)
        to_mri = self._previous.transform
        rigid = Affine.from_point_pairs(points, to_mri(rigid(points)), rigid=True)
        return rigid, to_mri @ deformed

    def compute_metrics(
        self,
        transform: Transform,
        candidates: PoseCandidates,
        mirrored_score: float,
        probe: Array,
        *,
        include_previous: bool = False,
    ) -> SweepQualityMetrics:
        """Return the quality metrics of any `transform`, given the results of both searches.

        `transform` maps to the MRI's points. Agreement is measured with the MRI alone, on which the
        verdict's limits were calibrated, unless `include_previous` is set.
        """
        previous = self._previous if include_previous else None
        moving = _compute_joint_descriptors(
            [self._mri],
            previous,
            previous.transform.inverse() @ transform if previous else transform,
            self._full_descriptors.grid,
        )
        score = float(candidates.information[0])
        points = sample_mask_points(self._full_descriptors.inside, _SEARCH_SAMPLE_COUNT)
        return SweepQualityMetrics(
            compute_local_agreement(
                self._tissue_descriptors.downsampled,
                moving.downsampled,
                _AGREEMENT_BLOCK_SIZE,
                _AGREEMENT_SEARCH_RADIUS,
            ),
            self._compute_overlap(moving),
            score,
            candidates.margin_ratio if np.isfinite(candidates.margin_ratio) else None,
            mirrored_score / max(score, 1e-6),
            compute_regional_agreement(self._tissue_descriptors.downsampled, moving.downsampled),
            self._compute_extrapolation(moving),
            unobserved_sag_mm=estimate_unobserved_sag(
                points,
                transform(points) - self._start(points),
                sample_volume(moving.inside, points, "nearest"),
                probe,
            ),
        )

    def _compute_overlap(self, moving: MindDescriptors) -> float:
        return float(moving.inside.data[self._full_descriptors.inside.data].mean())

    def _compute_extrapolation(self, moving: MindDescriptors) -> float:
        inside = self._full_descriptors.downsampled.inside
        covered = inside.with_data(inside.data & moving.downsampled.inside.data)
        return (
            float(compute_distance_map(covered)[inside.data].mean()) if covered.data.any() else 0.0
        )

    def _search_from_pose(
        self, mri: Volume, start: Affine, previous: RegisteredSweep | None
    ) -> PoseCandidates:
        """Return candidate poses around `start`, by block voting, trimmed fits and refinement."""
        search_radius = round(CAPTURE_MM / (2 * _SEARCH_SPACING_MM)) + 1
        grid = self._search_grid.pad_by_margin(2 * (search_radius - 2) * _SEARCH_SPACING_MM)
        # Crop to the MRI from an even index, so both sides still downsample onto one lattice.
        mri_corners = grid.to_index(_map_to_mri(start, previous).inverse()(mri.grid.corners))
        low = np.minimum((mri_corners.min(axis=0) - 3) // 2 * 2, np.array(grid.shape) // 2 * 2 - 4)
        box = grid.get_box(low, np.maximum(mri_corners.max(axis=0) + 3, 4))
        moving = _compute_joint_descriptors(
            [mri], previous, start, grid.crop_to_box(box)
        ).downsampled
        blocks = match_blocks(self._search_descriptors, moving, _SEARCH_BLOCK_SIZE, search_radius)
        if len(blocks.centres) < _MIN_BLOCK_COUNT:
            raise InputError(
                f"too little of the sweep is left to register: {len(blocks.centres)} blocks, "
                f"expected at least {_MIN_BLOCK_COUNT}"
            )
        moments = PointMoments(blocks.centres)
        poses, votes = blocks.vote_rigid_poses(CAPTURE_DEGREES, CAPTURE_MM)
        fits = [
            fit_trimmed_rigid(
                blocks.centres, blocks.find_best_shifts(Affine(pose), 2 * blocks.step)
            ).matrix
            for pose in poses[
                moments.select_distinct_poses(poses, votes, _CANDIDATE_COUNT, _MIN_SEPARATION_MM)
            ]
        ]
        poses, scores = _optimise_rigid_poses(
            self._search_descriptors, moving, np.array(fits), _SEARCH_SAMPLE_COUNT
        )
        angles = np.array([Affine(pose).rotation_degrees for pose in poses])
        scores /= 1 + (angles / _HALF_WEIGHT_DEGREES) ** 4
        retained = moments.select_distinct_poses(
            poses, scores, _CANDIDATE_COUNT, _MIN_SEPARATION_MM
        )
        agreeing_count = np.count_nonzero(
            moments.compute_rms_distances(poses, poses[retained[0]]) < _MIN_SEPARATION_MM
        )
        return PoseCandidates(start.matrix @ poses[retained], scores[retained], int(agreeing_count))


def compute_ultrasound_descriptors(image: Volume) -> MindDescriptors:
    """Compute a sweep's descriptors with a low noise floor, as contrast attenuates with depth."""
    return compute_mind_descriptors(
        image,
        noise_factor=_ULTRASOUND_NOISE_FACTOR,
        compute_echo_map=lambda data: gaussian_filter_voxels(data, _ECHO_SIGMA_VOXELS),
    )


def compute_mri_descriptors(mri: Volume, transform: Transform, onto: Grid) -> MindDescriptors:
    """Compute the descriptors of `mri` under `transform`, on the grid `onto`.

    A high noise floor suppresses homogeneous tissue. The echo channel is the gradient magnitude,
    because ultrasound reflects at tissue boundaries.
    """
    image = resample(mri, transform, onto=onto, fill=np.nan, antialias=False)
    return compute_mind_descriptors(
        image, noise_factor=_MRI_NOISE_FACTOR, compute_echo_map=_compute_gradient_magnitude
    )


def _map_to_mri(pose: Affine, previous: RegisteredSweep | None) -> Affine:
    return previous.transform.linear @ pose if previous else pose


def _compute_joint_descriptors(
    mris: Sequence[Volume], previous: RegisteredSweep | None, transform: Transform, onto: Grid
) -> MindDescriptors:
    """Return the mean descriptors of `mris`, plus those of any `previous` sweep, within the first.

    `transform` maps to the previous sweep if there is one. The similarity is a dot product, so
    adding descriptors adds the similarities to their images.
    """
    to_mri = previous.transform @ transform if previous else transform
    descriptors, *extras = (compute_mri_descriptors(mri, to_mri, onto) for mri in mris)
    values, inside = descriptors.values, descriptors.inside
    if extras:
        counts = 1 + np.sum([extra.inside.data for extra in extras], axis=0, dtype=np.float32)
        values = sum((extra.values for extra in extras), values) * (inside.data / counts)[..., None]
    if previous:
        image = resample(previous.tissue, transform, onto=onto, fill=np.nan, antialias=False)
        if (has_data := image.with_data(np.isfinite(image.data))).data.any():
            box = has_data.find_bounding_box(_PREVIOUS_MARGIN_MM)
            earlier = compute_ultrasound_descriptors(image.crop_to_box(box)).values
            earlier[~inside.data[box]] = 0
            values[box] += earlier
    return MindDescriptors(values, inside)


def _compute_gradient_magnitude(data: Array) -> Array:
    x, y, z = np.gradient(gaussian_filter_voxels(data, _ECHO_SIGMA_VOXELS))
    return np.asarray(np.sqrt(x * x + y * y + z * z))


def _optimise_rigid_poses(
    fixed: MindDescriptors,
    moving: MindDescriptors,
    starts: Array,
    sample_count: int,
    prior: TrackerPrior | None = None,
) -> tuple[Array, Array]:
    """Maximise descriptor similarity from each of `starts`; return the poses and their scores."""
    points = sample_mask_points(fixed.inside, sample_count)
    fixed_vectors, spacing = fixed.sample_vectors(points), float(fixed.grid.spacing[0])
    homogeneous = np.hstack([points, np.ones((len(points), 1), np.float32)])

    def compute_similarity(poses: Array) -> tuple[Array, Array]:
        moved = homogeneous @ poses[:, :3].mT.astype(np.float32)
        matches, point_gradients = moving.compute_similarity(fixed_vectors, moved)
        gradients = np.zeros((len(poses), 4, 4))
        gradients[:, :3] = point_gradients.mT @ homogeneous / len(points)
        scores = matches.mean(axis=1, dtype=np.float64)
        if prior is not None:  # A rotation's trace is 3 less its squared angle, to second order.
            traces = np.einsum("ij,kji->k", prior.rotation, poses[:, :3, :3])
            scores += prior.rotation_weight * (traces - 3)
            gradients[:, :3, :3] += prior.rotation_weight * prior.rotation.T
        return scores, gradients

    poses = optimise_linear_transforms(
        compute_similarity,
        starts,
        PointMoments(points),
        step=_INITIAL_STEP * spacing,
        tolerance=_TOLERANCE * spacing,
        max_evaluations=_MAX_EVALUATIONS,
    )
    return poses, compute_similarity(poses)[0]
