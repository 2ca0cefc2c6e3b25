"""Quality assessment of a transform that any registration tool produced."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bregma.geometry import Affine, Transform, Volume, Warp
from bregma.measure.jacobian import JacobianStatistics, compute_jacobian_statistics
from bregma.progress import track_stage
from bregma.registration.linear import register_linear
from bregma.registration.quality_metrics import (
    HeadQualityMetrics,
    HeadReference,
    create_affine_reference,
)
from bregma.registration.quality_rules import assess_head_registration
from bregma.result import Result
from bregma.ultrasound.registration import SweepQualityMetrics
from bregma.ultrasound.sweep import is_sweep
from bregma.verdict import Verdict
from bregma.workflows.check_sweep import check_sweep_transform
from bregma.workflows.inputs import track_inputs

# Heuristic: a transform is rigid if each singular value is within this of 1.
_RIGID_TOLERANCE = 0.01
# Set on the tuning pairs of one subject, which reach 1.2 mm with a PET.
_MAX_RIGID_SHIFT_MM = 1.3


@dataclass(frozen=True)
class TransformCheck(Result):
    """The result of `check_transform`.

    Attributes:
        verdict: The status and its reasons.
        evidence: The quality metrics on which the verdict is based.
        deformation: The Jacobian statistics, or None for a linear transform.
    """

    verdict: Verdict
    evidence: HeadQualityMetrics | SweepQualityMetrics
    deformation: JacobianStatistics | None


@track_inputs
def check_transform(fixed: Volume, moving: Volume, transform: Transform) -> TransformCheck:
    """Assess whether a transform aligns two scans, either of which may be an ultrasound sweep."""
    with track_stage("Checking"):
        if is_sweep(fixed):
            return TransformCheck(*check_sweep_transform(fixed, moving, transform))
        if is_sweep(moving):
            return TransformCheck(*check_sweep_transform(moving, fixed, transform.inverse()))
        return HeadChecker(fixed, moving).check_transform(transform)


class HeadChecker:
    """Assesses any number of transforms between two head scans against one cached registration."""

    def __init__(self, fixed: Volume, moving: Volume) -> None:
        self._scans = fixed, moving
        self._rigid = HeadReference(register_linear(fixed, moving))

    def check_transform(self, transform: Transform) -> TransformCheck:
        """Assess a transform from fixed points to moving points."""
        singular_values = np.linalg.svd(transform.linear.matrix[:3, :3], compute_uv=False)
        is_rigid = isinstance(transform, Affine) and bool(
            np.abs(singular_values - 1).max() < _RIGID_TOLERANCE
        )
        reference = self._rigid if is_rigid else self._best_reference
        evidence = reference.compute_metrics(transform)
        deformation = _measure_deformation(transform, reference.fit.scans.fixed.head)
        verdict = assess_head_registration(
            evidence, transform, require_same_subject=is_rigid, deformation=deformation
        )
        return TransformCheck(verdict, evidence, deformation)

    @cached_property
    def _best_reference(self) -> HeadReference:
        """The rigid registration if it aligns the scans, being more constrained, or else affine."""
        rigid = self._rigid
        if rigid.anatomy != "different" and rigid.median_shift_mm <= _MAX_RIGID_SHIFT_MM:
            return rigid
        return create_affine_reference(register_linear(*self._scans, model="affine"))


def _measure_deformation(transform: Transform, region: Volume) -> JacobianStatistics | None:
    """Return the Jacobian statistics within the mask `region`, or None for a linear transform."""
    if isinstance(transform, Affine):
        return None
    spacing_mm = max(transform.grid.spacing.min(), 1.0) if isinstance(transform, Warp) else 1.0
    grid = region.grid.crop_to_box(region.find_bounding_box()).with_spacing(spacing_mm)
    return compute_jacobian_statistics(transform.to_warp(grid), region)
