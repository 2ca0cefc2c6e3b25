"""One attempt to register a sweep to an MRI, up to its verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bregma.compute import Array, run_concurrently
from bregma.geometry import Affine, Grid, Volume, resample_labels
from bregma.measure.jacobian import compute_jacobian_statistics
from bregma.progress import track_stage
from bregma.registration.pyramid import sample_mask_points
from bregma.ultrasound.discontinuity import measure_discontinuity
from bregma.ultrasound.field_extrapolation import (
    approximate_cranium,
    estimate_tracking_error,
    extrapolate_brain_shift,
    find_field_support,
)
from bregma.ultrasound.head_field import HeadField
from bregma.ultrasound.quality_rules import assess_sweep_registration
from bregma.ultrasound.registration import SweepQualityMetrics, SweepRegistration
from bregma.ultrasound.sweep import Sweep, crop_mri_to_sweep
from bregma.ultrasound.sweep_history import RegisteredSweep
from bregma.verdict import Verdict

_EXTENT_SAMPLE_COUNT = 10_000
_PREVIOUS_ONLY_REASON = (
    "The sweep matches the previous one, but agrees too weakly with the MRI to confirm the result."
)


@dataclass(frozen=True)
class SweepAttempt:
    """A registration before it is evaluated over the whole head.

    `support` and `sweep_points` are the arguments of `HeadField.from_transform` that gave `field`.
    `grid` is the MRI's, moved by the tracking error.
    """

    field: HeadField
    support: Array
    sweep_points: Array
    grid: Grid
    rigid: Affine
    tissue_mask: Volume
    previous: RegisteredSweep | None
    evidence: SweepQualityMetrics
    verdict: Verdict


def attempt_registration(
    mri: Volume,
    extra_mris: Sequence[Volume],
    cranium: Volume | None,
    sweep: Sweep,
    exclude: Volume | None,
    previous: RegisteredSweep | None,
) -> SweepAttempt:
    """Register `sweep` without the region `exclude`. `cranium` is None for a cropped MRI."""
    with track_stage("Searching for the pose"):
        tissue = sweep.extract_tissue(exclude)
        registration = SweepRegistration(
            tissue, sweep.anechoic, partial(crop_mri_to_sweep, mri, sweep), previous=previous
        )
        candidates, discontinuity = run_concurrently(
            registration.search_poses,
            lambda: measure_discontinuity(mask_excluded(sweep.image, exclude)),
        )
    with track_stage("Deforming"):
        crop_extra_mris = [partial(crop_mri_to_sweep, extra, sweep) for extra in extra_mris]
        (rigid, local_transform), mirrored_score = run_concurrently(
            lambda: registration.refine_pose(
                Affine(candidates.poses[0]), sweep.probe, crop_extra_mris
            ),
            partial(registration.score_mirrored_mri, mri.grid),
        )
    with track_stage("Extending the shift to the whole head"):
        tissue_mask = tissue.with_data(np.isfinite(tissue.data))
        tracking = estimate_tracking_error(local_transform, tissue_mask, sweep.probe)
        cranium = cranium or approximate_cranium(local_transform, tissue_mask, sweep.probe)
        sag = extrapolate_brain_shift(local_transform, tracking, tissue_mask, cranium)
        # Moving the MRI's grid rigidly avoids interpolation outside the deformed region.
        grid = Grid(mri.grid.shape, tracking.inverse().matrix @ mri.grid.affine)
        sweep_points = sample_mask_points(sweep.mask, _EXTENT_SAMPLE_COUNT)
        support = find_field_support(sag, sweep_points)
        field = HeadField.from_transform(tracking @ sag, support, grid, sweep_points)
    with track_stage("Checking"):
        compute_metrics = partial(
            registration.compute_metrics, field.local, candidates, mirrored_score, sweep.probe
        )
        evidence, strain, folding_percent = run_concurrently(
            compute_metrics,
            lambda: compute_jacobian_statistics(
                local_transform.to_warp(tissue_mask.grid), tissue_mask
            ),
            field.compute_folding_percent,
        )
        evidence = replace(evidence, discontinuity=discontinuity)
        # Strain is assessed within the sweep, and folding over the whole field.
        strain = replace(strain, folding_percent=folding_percent)
        verdict = assess_sweep_registration(evidence, field.local, strain)
        if previous and verdict.status == "fail":
            joint_evidence = compute_metrics(include_previous=True)
            if assess_sweep_registration(joint_evidence, field.local, strain).status == "pass":
                verdict = Verdict.from_reason("review", _PREVIOUS_ONLY_REASON)
    return SweepAttempt(
        field, support, sweep_points, grid, rigid, tissue_mask, previous, evidence, verdict
    )


def mask_excluded(image: Volume, exclude: Volume | None) -> Volume:
    """Return `image` with NaN inside the mask `exclude`."""
    if exclude is None:
        return image
    is_excluded = resample_labels(exclude.as_mask(), onto=image.grid).data
    return image.with_data(np.where(is_excluded, np.float32(np.nan), image.data))
