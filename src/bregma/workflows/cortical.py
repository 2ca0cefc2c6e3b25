"""Volume-inflation registration of two T1s, which aligns the banks of a sulcus independently."""

from dataclasses import dataclass

import numpy as np

from bregma.compute import Array, run_concurrently
from bregma.cortex.discontinuous_field import DiscontinuousDisplacementField
from bregma.cortex.infreg import compute_cortical_warp
from bregma.cortex.reconstruction import Cortex
from bregma.cortex.sulci import SulcusDistance, compute_sulcus_distances
from bregma.cortex.thickening import remove_thickening
from bregma.geometry import Transform, resample
from bregma.measure.cortical import (
    TissueAgreement,
    compute_mean_closest_distance,
    compute_tissue_agreement,
    extract_fold_curves,
)
from bregma.measure.jacobian import JacobianStatistics, compute_jacobian_statistics
from bregma.progress import track_stage
from bregma.registration.demons import register_demons
from bregma.result import Result
from bregma.verdict import Verdict
from bregma.workflows.inputs import track_inputs

# Heuristic limits, beyond which the verdict is `review`.
_MAX_FOLDING_PERCENT = 2.0
_MIN_GREY_DICE = 0.8


@dataclass(frozen=True)
class CorticalMeasures:
    """Agreement within the fixed cortex; `deformation` excludes the field's discontinuities."""

    agreement: TissueAgreement
    sulcal_curves_mm: float
    gyral_curves_mm: float
    deformation: JacobianStatistics
    named_sulci: list[SulcusDistance]


@dataclass(frozen=True)
class CorticalRegistration(Result):
    """The result of `register_cortices`.

    Attributes:
        transform: The transform from fixed to moving points, discontinuous across sulci.
        demons_transform: The smooth Demons transform. It equals `transform` if a scan has no
            surfaces.
        verdict: The status and its reasons, including those of both reconstructions.
        measures: The cortical agreement, or None if a scan has no surfaces.
    """

    transform: Transform
    demons_transform: Transform
    verdict: Verdict
    measures: CorticalMeasures | None


@track_inputs
def register_cortices(fixed: Cortex, moving: Cortex) -> CorticalRegistration:
    """Register two cortices by volume inflation, blended into Demons away from the cortex."""
    findings = [
        Verdict(
            cortex.verdict.status,
            tuple(f"{name} scan: {reason}" for reason in cortex.verdict.reasons),
        )
        for name, cortex in (("Fixed", fixed), ("Moving", moving))
    ]
    if not (fixed.hemispheres and moving.hemispheres):
        findings.append(
            Verdict.from_reason("fail", "Without surfaces, this is only a smooth registration.")
        )
        demons_transform = register_brain_volumes(fixed, moving)
        return CorticalRegistration(
            demons_transform, demons_transform, Verdict.from_findings(findings), None
        )
    with track_stage("Setting thickened patches aside"):
        corrected_fixed = remove_thickening(fixed)
    demons_transform = register_brain_volumes(corrected_fixed, moving)
    with track_stage("Inflating and deflating"):
        transform = compute_cortical_warp(corrected_fixed, moving, demons_transform)
    with track_stage("Comparing the cortices"):
        agreement, curve_distances, deformation, sulci = run_concurrently(
            lambda: compute_cortex_agreement(fixed, moving, transform),
            lambda: compute_curve_distances(fixed, moving, transform),
            lambda: _measure_deformation(fixed, transform),
            lambda: compute_sulcus_distances(fixed, moving, transform),
        )
        sulcal_mm, gyral_mm = curve_distances
        measures = CorticalMeasures(agreement, sulcal_mm, gyral_mm, deformation, sulci)
    return CorticalRegistration(
        transform,
        demons_transform,
        Verdict.from_findings([*findings, _assess_measures(measures)]),
        measures,
    )


def register_brain_volumes(fixed: Cortex, moving: Cortex) -> Transform:
    """Register the skull-stripped images with Demons, initialised through the template."""
    with track_stage("Deforming"):
        initial_transform = (
            moving.brain.to_template.linear.inverse() @ fixed.brain.to_template.linear
        )
        return register_demons(fixed.brain.image, moving.brain.image, initial_transform)


def compute_cortex_agreement(
    fixed: Cortex, moving: Cortex, transform: Transform
) -> TissueAgreement:
    """Measure tissue overlap from 3 mm below the white surface to the pial surface."""
    scale = fixed.tissue.scale
    registered = resample(moving.tissue.scale, transform, onto=scale.grid, antialias=False)
    return compute_tissue_agreement(
        scale.data, registered.data, fixed.compute_ribbon_mask(depth_mm=3.0).data
    )


def compute_curve_distances(
    fixed: Cortex, moving: Cortex, transform: Transform
) -> tuple[float, float]:
    """Return the mean closest-point distances in mm between sulcal and between gyral curves."""

    def extract_curves(cortex: Cortex, sulcal: bool) -> Array:
        return np.concatenate(
            [
                extract_fold_curves(
                    hemisphere.pial if sulcal else hemisphere.white,
                    hemisphere.cortex,
                    sulcal=sulcal,
                )
                for hemisphere in cortex.hemispheres
            ]
        )

    sulcal_mm, gyral_mm = (
        compute_mean_closest_distance(
            transform(extract_curves(fixed, sulcal)), extract_curves(moving, sulcal)
        )
        for sulcal in (True, False)
    )
    return sulcal_mm, gyral_mm


def _measure_deformation(
    fixed: Cortex, transform: DiscontinuousDisplacementField
) -> JacobianStatistics:
    scale = fixed.tissue.scale
    return compute_jacobian_statistics(
        transform.warp, scale.with_data((scale.data > 0.5) & ~transform.discontinuity_mask)
    )


def _assess_measures(measures: CorticalMeasures) -> Verdict:
    folding_percent, grey_dice = measures.deformation.folding_percent, measures.agreement.grey_dice
    if folding_percent > _MAX_FOLDING_PERCENT:
        return Verdict.from_reason(
            "review", f"The transform folds {folding_percent:.1f}% of the tissue."
        )
    if grey_dice < _MIN_GREY_DICE:
        return Verdict.from_reason("review", f"The cortices overlap poorly (Dice {grey_dice:.2f}).")
    return Verdict.from_reason("pass", f"The cortices overlap well (Dice {grey_dice:.2f}).")
