"""Registration of two head scans, with a verdict on its quality."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, get_args

from bregma.compute import parallel_map
from bregma.errors import InputError
from bregma.geometry import Transform, Volume, resample
from bregma.measure.jacobian import JacobianStatistics, compute_jacobian_statistics
from bregma.measure.lesion_volume import LesionVolume, measure_lesion_volume
from bregma.progress import track_stage
from bregma.provenance import Provenance
from bregma.registration.deformable import choose_metric, limit_grid_size, register_deformable
from bregma.registration.exclusion import build_excluded_region, remove_excluded_region
from bregma.registration.linear import register_linear
from bregma.registration.quality_metrics import (
    HeadQualityMetrics,
    HeadReference,
    create_affine_reference,
)
from bregma.registration.quality_rules import assess_head_registration
from bregma.result import Result
from bregma.types import DeformableMetric, Model
from bregma.ultrasound.sweep import is_sweep
from bregma.verdict import Verdict
from bregma.workflows.inputs import track_inputs

if TYPE_CHECKING:
    from bregma.workflows.cortical import CorticalMeasures, CorticalRegistration


@dataclass(frozen=True)
class Registration(Result):
    """The result of `register_scans`.

    Attributes:
        transform: The transform from fixed points to moving points.
        registered: The moving scan, resampled on the fixed scan's grid.
        verdict: The status and its reasons.
        evidence: The quality metrics on which the verdict is based.
        deformation: The Jacobian statistics of the deformable model, and otherwise None.
        metric: The name of the similarity metric that was optimised.
        cortex: The cortical agreement of the cortical model, and otherwise None.
        lesion: The excluded lesion's change of volume, or None without one.
    """

    transform: Transform
    registered: Volume
    verdict: Verdict
    evidence: HeadQualityMetrics
    deformation: JacobianStatistics | None = None
    metric: str = "nmi"
    cortex: "CorticalMeasures | None" = None
    lesion: LesionVolume | None = None


@track_inputs
def register_scans(
    fixed: Volume,
    moving: Volume,
    *,
    model: Model = "rigid",
    metric: DeformableMetric | None = None,
    fixed_mask: Volume | None = None,
    moving_mask: Volume | None = None,
    exclude: Volume | None = None,
) -> Registration:
    """Register two head scans of any contrasts, from any initial pose."""
    if model not in get_args(Model):
        raise InputError(f"expected a model among {get_args(Model)}, received {model!r}")
    if metric is not None and (model != "deformable" or metric not in get_args(DeformableMetric)):
        raise InputError(
            f"only the deformable model takes a metric, one of {get_args(DeformableMetric)}: "
            f"received model={model!r} and metric={metric!r}"
        )
    if model == "cortical" and (fixed_mask or moving_mask or exclude):
        raise InputError(
            "the cortical model takes no masks: expected fixed_mask, moving_mask and exclude to "
            "be None"
        )
    excluded, included = None, moving_mask
    if exclude is not None:
        exclude = exclude.as_mask()
        if exclude.grid.matches(fixed.grid) and not exclude.grid.matches(moving.grid):
            raise InputError(
                "the mask in `exclude` lies on the fixed scan's grid, expected a lesion of the "
                "moving scan. Exchange the two scans"
            )
        excluded = build_excluded_region(exclude, moving)
        included = remove_excluded_region(moving_mask, excluded)
    with track_stage("Searching for the pose"):
        fit = register_linear(
            fixed,
            moving,
            model="rigid" if model == "rigid" else "affine",
            fixed_mask=fixed_mask,
            moving_mask=included,
        )
        reference = HeadReference(fit) if model == "rigid" else create_affine_reference(fit)
        fit = reference.fit
    if model == "cortical":
        return _register_cortical(fixed, moving, reference)
    transform: Transform = fit.transform
    deformation = None
    if model == "deformable":
        with track_stage("Deforming"):
            metric = metric or choose_metric(fit)
            deformable_transform = register_deformable(
                fixed, moving, fit, metric, fixed_mask, moving_mask, excluded
            )
            transform = deformable_transform.to_warp(limit_grid_size(fixed.grid))
            deformation = compute_jacobian_statistics(transform, fit.scans.fixed.head)
    with track_stage("Checking"):
        evidence = reference.compute_metrics(transform)
        verdict = assess_head_registration(
            evidence, transform, require_same_subject=model == "rigid", deformation=deformation
        )
        if verdict.status != "pass" and any(map(is_sweep, (fixed, moving))):
            hint = Verdict.from_reason(
                verdict.status,
                "One scan looks like an ultrasound sweep, which `intraop` registers.",
            )
            verdict = Verdict.from_findings([hint, verdict])
    with track_stage("Resampling"):
        # Without antialiasing, any ITK program reproduces this image from the transform.
        registered = resample(moving, transform, onto=fixed.grid, antialias=False)
    lesion = None if exclude is None else measure_lesion_volume(exclude, transform)
    return _mark_cross_subject(
        Registration(
            transform, registered, verdict, evidence, deformation, metric or "nmi", lesion=lesion
        )
    )


def _mark_cross_subject(result: Registration) -> Registration:
    """Record that the scans show two heads, which can't be seen once they are deformed alike."""
    if result.evidence.anatomy != "different":
        return result
    mark = Provenance(cross_subject=True)
    return replace(
        result,
        transform=result.transform.inherit_provenance(mark),
        registered=result.registered.inherit_provenance(mark),
    )


def _register_cortical(fixed: Volume, moving: Volume, reference: HeadReference) -> Registration:
    from bregma.workflows.cortex import reconstruct_cortex
    from bregma.workflows.cortical import register_cortices

    result = register_cortices(*parallel_map(reconstruct_cortex, (fixed, moving)))
    return check_cortical_registration(result, fixed, moving, reference)


def check_cortical_registration(
    result: "CorticalRegistration", fixed: Volume, moving: Volume, reference: HeadReference
) -> Registration:
    """Compare `result` with the affine `reference` over the whole head, and resample `moving`."""
    with track_stage("Checking"):
        evidence = reference.compute_metrics(result.demons_transform)
        head, grid = reference.fit.scans.fixed.head, limit_grid_size(fixed.grid)
        corners = head.grid.crop_to_box(head.find_bounding_box()).corners
        # The margin keeps the differences central within the head.
        box = grid.find_enclosing_box(corners, head.grid.spacing.max() + grid.spacing)
        warp = result.demons_transform.to_warp(grid.crop_to_box(box))
        deformation = compute_jacobian_statistics(warp, head)
        head_verdict = assess_head_registration(
            evidence, result.demons_transform, require_same_subject=False, deformation=deformation
        )
    with track_stage("Resampling"):
        registered = resample(moving, result.transform, onto=fixed.grid, antialias=False)
    return _mark_cross_subject(
        Registration(
            result.transform,
            registered,
            Verdict.from_findings([result.verdict, head_verdict]),
            evidence,
            metric="folds",
            cortex=result.measures,
        )
    )
