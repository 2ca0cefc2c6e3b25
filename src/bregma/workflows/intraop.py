"""Brain shift correction of a preoperative MRI from one tracked ultrasound sweep."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from bregma.compute import run_concurrently
from bregma.errors import InputError
from bregma.geometry import Affine, Transform, Volume, Warp
from bregma.geometry.morphology import dilate_mask
from bregma.measure.jacobian import JacobianStatistics, compute_jacobian_statistics
from bregma.preprocessing.cranium import find_cranium
from bregma.progress import track_stage
from bregma.registration.pyramid import sample_mask_points
from bregma.result import Result
from bregma.ultrasound.compositing import OutputSpace, feather_mask, match_intensity_range
from bregma.ultrasound.head_field import HeadField
from bregma.ultrasound.normalisation import NormalisedUltrasound
from bregma.ultrasound.quality_rules import ACCURACY_DISCLAIMER, estimate_error_bound
from bregma.ultrasound.registration import SweepQualityMetrics
from bregma.ultrasound.sweep import (
    FINEST_SPACING_MM,
    Sweep,
    analyse_sweep,
    compute_speckle_ratio,
    is_sweep,
)
from bregma.ultrasound.sweep_history import RegisteredSweep
from bregma.verdict import SEVERITY, Verdict
from bregma.workflows.extra_mris import align_extra_mris, name_extra_mri
from bregma.workflows.inputs import add_findings, assess_input, track_inputs
from bregma.workflows.sweep_attempt import SweepAttempt, attempt_registration, mask_excluded

# Heuristic: an MRI with a lower speckle index is never suspected of being the ultrasound.
_MIN_SWAP_SPECKLE = 0.4
_SHIFT_SAMPLE_COUNT = 4000
_CAVITY_WALL_MM = 2.5  # Set on cavities carved into RESECT's case 2.


@dataclass(frozen=True)
class ShiftMeasures:
    """Displacement statistics within the sweep, split into tracking error and brain sag.

    `estimated_error_mm` is an upper bound on the mean error, calibrated on expert landmarks.
    """

    mean_shift_mm: float
    largest_shift_mm: float
    tracking_error_mm: float
    tracking_error_degrees: float
    sag_mm: float
    estimated_error_mm: float


@dataclass(frozen=True)
class BrainShift(Result):
    """The result of `correct_brain_shift`.

    Attributes:
        transform: The whole-head transform from ultrasound points to MRI points.
        inverse: The transform from MRI points to ultrasound points.
        rigid: The result of the rigid registration stage.
        tracking: The estimated tracking error, which is applied rigidly to the whole head.
        sweep: The preprocessed ultrasound and its masks.
        navigation: The output space of the corrected MRI, in the ultrasound's world coordinates.
        preop: The output space of the original MRI.
        verdict: The status and its reasons.
        shift: The displacement statistics and the error bound.
        evidence: The quality metrics on which the verdict is based.
        deformation: The Jacobian statistics within the sweep.
        earlier_ranks: The highest intensity rank of each voxel in earlier sweeps, or None if no
            previous sweep was used.
        used_extra_mris: For each extra MRI, whether it was aligned with the MRI and so was used.
    """

    transform: Warp
    inverse: Warp
    rigid: Affine
    tracking: Affine
    sweep: Sweep
    navigation: OutputSpace
    preop: OutputSpace
    verdict: Verdict
    shift: ShiftMeasures
    evidence: SweepQualityMetrics
    deformation: JacobianStatistics
    earlier_ranks: Volume | None = None
    used_extra_mris: tuple[bool, ...] = ()

    @cached_property
    def registered_sweep(self) -> RegisteredSweep:
        """What the next sweep of the operation needs from this one."""
        return RegisteredSweep.from_sweep(self.sweep, self.transform, self.earlier_ranks)

    def blend_ultrasound(self, space: OutputSpace) -> Volume:
        """Return the MRI of `space` with the intensity-matched ultrasound blended into it."""
        return space.blend_content(*self._ultrasound_layer)

    @cached_property
    def _ultrasound_layer(self) -> tuple[Volume, Volume]:
        return match_intensity_range(self.sweep.image, self.navigation.mri), feather_mask(
            self.sweep.mask
        )


@track_inputs
def correct_brain_shift(
    mri: Volume,
    ultrasound: Volume,
    *,
    extra_mris: Sequence[Volume] = (),
    exclude: Volume | None = None,
    previous: RegisteredSweep | None = None,
) -> BrainShift:
    """Estimate brain shift by registering a preoperative MRI to a tracked ultrasound sweep.

    `bregma.correct_brain_shift` documents the arguments. A result that doesn't pass is attempted
    again without any resection cavity, and then without `previous`. The best verdict decides.
    """
    findings = list(assess_input("previous", previous.transform)) if previous else []
    if any(finding.status == "fail" for finding in findings):
        raise InputError("previous has the verdict `fail`, expected `pass` or `review`")
    for index, extra in enumerate(extra_mris):
        findings += assess_input(name_extra_mri(index), extra)
    with track_stage("Finding the sweep"):
        order_findings = _check_input_order(mri, ultrasound)
        sweep, cranium = run_concurrently(
            partial(analyse_sweep, ultrasound), partial(find_cranium, mri)
        )
    aligned = align_extra_mris(mri, extra_mris)
    register = partial(attempt_registration, mri, list(aligned.values()), cranium, sweep)
    attempts = [register(exclude, previous)]
    # A cavity's bright wall has no counterpart in the MRI, and supports false poses in the search.
    if attempts[-1].verdict.status != "pass" and (cavity := _find_cavity(ultrasound, sweep)):
        exclude = cavity.with_data(cavity.data | np.isnan(mask_excluded(cavity, exclude).data))
        with suppress(InputError):  # Too little of the sweep may be left.
            attempts.append(register(exclude, previous))
    if attempts[-1].verdict.status != "pass" and previous:
        with suppress(InputError):
            attempts.append(register(exclude, None))
    best = min(attempts, key=lambda attempt: SEVERITY[attempt.verdict.status])
    verdict = Verdict.from_findings([best.verdict, *order_findings])
    if verdict.status == "pass":
        verdict = Verdict("pass", (*verdict.reasons, ACCURACY_DISCLAIMER))
    with track_stage("Resampling the MRI"):
        result = _build_result(mri, sweep, best)
    used_extra_mris = tuple(index in aligned for index in range(len(extra_mris)))
    return replace(result, verdict=add_findings(verdict, findings), used_extra_mris=used_extra_mris)


def _find_cavity(ultrasound: Volume, sweep: Sweep) -> Volume | None:
    """Return the mask of any cavity and its wall, found as if the MRI showed only tissue."""
    from bregma.ultrasound.cavity_segmentation import segment_resection_cavity

    with track_stage("Looking for a cavity"):
        echoes = NormalisedUltrasound.from_sweep(ultrasound, sweep, FINEST_SPACING_MM)
        tissue = echoes.image.with_data(np.zeros_like(echoes.image.data))
        cavity = segment_resection_cavity(echoes, tissue).extent
    return dilate_mask(cavity, _CAVITY_WALL_MM) if cavity.data.any() else None


def _build_result(mri: Volume, sweep: Sweep, attempt: SweepAttempt) -> BrainShift:
    field, tracking = attempt.field, attempt.field.local.base
    support, sweep_points = field.local(attempt.support), field.local(attempt.sweep_points)
    previous = attempt.previous
    inverse, navigation_mri, transform, earlier_ranks, deformation = run_concurrently(
        lambda: HeadField.from_transform(
            field.local.inverse(), support, mri.grid, sweep_points
        ).to_warp(),
        partial(field.resample_mri, mri, attempt.grid),
        field.to_warp,
        lambda: previous.resample_ranks(sweep, field.local) if previous else None,
        partial(compute_jacobian_statistics, field.local, attempt.tissue_mask),
    )
    return BrainShift(
        transform,
        inverse,
        attempt.rigid,
        tracking,
        sweep,
        OutputSpace(navigation_mri),
        OutputSpace(mri, inverse, transform),
        attempt.verdict,
        _measure_shift(transform, tracking, attempt.tissue_mask, attempt.evidence),
        attempt.evidence,
        deformation,
        earlier_ranks,
    )


def _check_input_order(mri: Volume, ultrasound: Volume) -> list[Verdict]:
    """Detect swapped arguments, which can register well and yield the inverse of the shift."""
    mri_speckle = compute_speckle_ratio(mri)
    if mri_speckle < _MIN_SWAP_SPECKLE or mri_speckle <= compute_speckle_ratio(ultrasound):
        return []
    message = "The MRI looks more like a sweep than the ultrasound does. Give the MRI first."
    if is_sweep(mri):
        raise InputError(message)
    return [Verdict.from_reason("review", message)]


def _measure_shift(
    transform: Transform, tracking: Affine, tissue: Volume, evidence: SweepQualityMetrics
) -> ShiftMeasures:
    points = sample_mask_points(tissue, _SHIFT_SAMPLE_COUNT)
    moved, tracked = transform(points), tracking(points)
    total_mm, tracking_mm, sag_mm = (
        np.linalg.norm(displacements, axis=1)
        for displacements in (moved - points, tracked - points, moved - tracked)
    )
    return ShiftMeasures(
        float(total_mm.mean()),
        float(total_mm.max()),
        float(tracking_mm.mean()),
        tracking.rotation_degrees,
        float(sag_mm.mean()),
        estimate_error_bound(evidence),
    )
