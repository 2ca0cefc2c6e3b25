"""Spatial normalisation of a T1 to MNI152 or another template, with a verdict on its quality."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, get_args

from bregma.errors import InputError
from bregma.geometry import Affine, Transform, Volume, resample
from bregma.geometry.grid import NiftiForms
from bregma.measure.jacobian import JacobianStatistics
from bregma.measure.lesion_volume import LesionVolume, measure_lesion_volume
from bregma.preprocessing.lesion_location import LesionLocation, locate_lesion
from bregma.preprocessing.template import MNI_SPACE, load_mni_template
from bregma.preprocessing.template_quality import (
    TemplateQualityMetrics,
    assess_template_fit,
    measure_local_deformation,
    measure_template_fit,
)
from bregma.preprocessing.template_registration import (
    StrippedBrain,
    fit_template_affine,
    fit_template_warp,
    load_template_brain,
    strip_brain,
)
from bregma.progress import track_stage
from bregma.registration.exclusion import build_excluded_region
from bregma.result import Result
from bregma.types import NormalisationModel
from bregma.verdict import Verdict
from bregma.workflows.inputs import track_inputs

if TYPE_CHECKING:
    from bregma.workflows.cortical import CorticalMeasures, CorticalRegistration

_MNI_FORMS = NiftiForms(sform_code=4, qform_code=4)  # NIFTI_XFORM_MNI_152


@dataclass(frozen=True)
class Normalisation(Result):
    """The result of `normalise_scan`.

    Attributes:
        transform: The transform from the template's points to the scan's.
        registered: The scan, resampled on the template's grid.
        template: The template.
        space: "MNI152NLin2009aSym", or "custom" for a given template.
        mask: The brain mask that was registered, on the scan's grid.
        verdict: The status and its reasons.
        evidence: The quality metrics on which the verdict is based.
        deformation: The Jacobian statistics in the brain without the affine scaling, or None for
            the affine model.
        lesion: The excluded lesion's change of volume, or None without one.
        lesion_location: Its MNI152 coordinates and atlas overlap, whatever the template, or None.
        cortex: The cortical agreement of the cortical model, and otherwise None.
    """

    transform: Transform
    registered: Volume
    template: Volume
    space: str
    mask: Volume
    verdict: Verdict
    evidence: TemplateQualityMetrics
    deformation: JacobianStatistics | None = None
    lesion: LesionVolume | None = None
    lesion_location: LesionLocation | None = None
    cortex: "CorticalMeasures | None" = None


@track_inputs
def normalise_scan(
    t1: Volume,
    *,
    template: Volume | None = None,
    model: NormalisationModel = "deformable",
    exclude: Volume | None = None,
) -> Normalisation:
    """Register the brain of a T1 to a template, as `bregma.normalise_scan` describes."""
    if model not in (models := get_args(NormalisationModel)):
        raise InputError(f"expected a model among {models}, received {model!r}")
    if model == "cortical" and exclude is not None:
        raise InputError('the cortical model can\'t exclude a lesion: use `model="deformable"`')
    lesion = None if exclude is None else exclude.as_mask()
    excluded = None if lesion is None else build_excluded_region(lesion, t1)
    brain = strip_brain(t1, excluded)
    fixed, template_brain = _prepare_template(template)
    cortical = _register_cortical(fixed, t1) if model == "cortical" else None
    # The checks apply to a smooth transform, and the cortical one is discontinuous across sulci.
    smooth = (
        cortical.demons_transform
        if cortical
        else _fit_transform(template_brain, brain, model, excluded)
    )
    with track_stage("Checking"):
        evidence, deformation = measure_template_fit(template_brain, brain, smooth, excluded), None
        if not isinstance(smooth, Affine):
            smooth = smooth.to_warp(fixed.grid)
            deformation = measure_local_deformation(smooth, template_brain.mask)
        findings = list(assess_template_fit(evidence, deformation))
    transform = cortical.transform if cortical else smooth
    location = None
    if lesion is not None:
        from_mni = transform
        if template is not None:
            from_mni = _fit_transform(load_template_brain(), brain, model, excluded)
        location = locate_lesion(lesion, from_mni)
    with track_stage("Resampling"):
        # Without antialiasing, any ITK program reproduces this image from the transform.
        registered = resample(t1, transform, onto=fixed.grid, antialias=False)
    return Normalisation(
        transform,
        registered,
        fixed,
        MNI_SPACE if template is None else "custom",
        resample(brain.mask, onto=t1.grid, interpolation="nearest"),
        Verdict.from_findings([*findings, cortical.verdict] if cortical else findings),
        evidence,
        deformation,
        None if lesion is None else measure_lesion_volume(lesion, transform),
        location,
        cortical.measures if cortical else None,
    )


def _prepare_template(template: Volume | None) -> tuple[Volume, StrippedBrain]:
    """Return `template`, or MNI152 if it is None, and its brain."""
    if template is None:
        mni = load_mni_template()
        return Volume(mni.data, replace(mni.grid, forms=_MNI_FORMS)), load_template_brain()
    try:
        return template, strip_brain(template)
    except InputError as error:
        raise InputError(f"`template` can't be used: {error}") from error


def _fit_transform(
    template: StrippedBrain,
    brain: StrippedBrain,
    model: NormalisationModel,
    excluded: Volume | None,
) -> Transform:
    with track_stage("Searching for the pose"):
        affine = fit_template_affine(template, brain, excluded)
    if model == "affine":
        return affine
    with track_stage("Deforming"):
        return fit_template_warp(template, brain, affine, excluded)


def _register_cortical(template: Volume, t1: Volume) -> "CorticalRegistration":
    from bregma.workflows.cortex import reconstruct_cortex
    from bregma.workflows.cortical import register_cortices

    return register_cortices(reconstruct_cortex(template), reconstruct_cortex(t1))
