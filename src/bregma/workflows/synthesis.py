"""MRI synthesis from a registered sweep, composited into the real MRI where tissue has changed."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from bregma.compute import Array, run_concurrently
from bregma.errors import InputError
from bregma.geometry import Volume, resample
from bregma.geometry.morphology import erode_mask
from bregma.measure.jacobian import compute_jacobian_statistics
from bregma.progress import track_stage
from bregma.provenance import Provenance
from bregma.result import Result
from bregma.synthesis.confidence import compute_input_quality, render_red_overlay
from bregma.synthesis.fingerprint import TrainingOverlap, find_training_overlap
from bregma.synthesis.inpainting import SyntheticImage, inpaint_resection
from bregma.synthesis.levels import IntensityLevels
from bregma.synthesis.presets import FINE_TUNING_STEP_COUNT, Weights
from bregma.synthesis.quality_rules import assess_inpainting, assess_synthesis
from bregma.synthesis.registered_pair import RegisteredPair
from bregma.types import Contrast
from bregma.ultrasound.compositing import OutputSpace
from bregma.ultrasound.sweep import WORKING_SPACING_MM
from bregma.verdict import Verdict
from bregma.workflows.inputs import track_inputs
from bregma.workflows.intraop import BrainShift

if TYPE_CHECKING:
    from bregma.synthesis.holdout import FidelityMetrics

VOLUME_NAMES = ("simri", "updated", "change", "confidence", "deviation", "input_quality")
_ANCHORING_REASON = (
    "Anchoring on the synthetic MRI moved the registration after it was checked, "
    "and can add several mm of error."
)


@dataclass(frozen=True)
class SynthesisMeasures:
    """The measures of a synthesis, as written to the summary.

    The default method uses no weights, so it has no `trained_on`, NCC or fidelity.

    Attributes:
        method: "inpainting" for the default, or "generator" for a network.
        contrast: The synthesised contrast. Inpainting doesn't tell T1 from FLAIR, and has None for
            either unless it was given.
        fitted_to_patient: Whether the generator was fine-tuned on this patient.
        trained_on: The step and pair counts of each training run of the weights.
        levels: The MRI's tissue and CSF intensities.
        change_ml: The cavity's volume.
        change_percent: The cavity's percentage of the sweep's volume.
        doubtful_ml: The volume of anechoic tissue that was not accepted as cavity.
        mean_deviation: The mean of `deviation`, as a fraction of the tissue-to-CSF intensity
            difference.
        ncc_of_ultrasound_and_synthesis: The slice-wise normalised cross-correlation (NCC) of the
            ultrasound and the synthetic MRI.
        ncc_of_ultrasound_and_insert: The slice-wise NCC of the ultrasound and the ultrasound
            insert.
        held_out: The fidelity in hold-out blocks, if measured and `training_overlap` is "none".
        training_overlap: Whether the weights were trained on these scans: "none", "seen" or
            "unknown".
        not_held_out: The same fidelity, if `training_overlap` is not "none".
    """

    method: Literal["inpainting", "generator"]
    contrast: Contrast | None
    levels: IntensityLevels
    change_ml: float
    change_percent: float
    doubtful_ml: float
    mean_deviation: float
    fitted_to_patient: bool = False
    trained_on: tuple[str, ...] = ()
    ncc_of_ultrasound_and_synthesis: float | None = None
    ncc_of_ultrasound_and_insert: float | None = None
    held_out: "FidelityMetrics | None" = None
    training_overlap: TrainingOverlap = "none"
    not_held_out: "FidelityMetrics | None" = None


@dataclass(frozen=True)
class Synthesis(Result):
    """The result of `synthesise_mri`.

    The volumes cover only the sweep, in the ultrasound's world coordinates. `volumes` composites
    them into a whole MRI.

    Attributes:
        pair: The registered ultrasound and MRI from which the image was synthesised.
        image: The synthetic MRI, in the real MRI's intensities.
        content: What replaces the real MRI, in its intensities.
        weight: The fraction of each voxel that `content` replaces.
        confidence: Values from 0 to 1 that rank the voxels of this case by predicted accuracy. They
            are not comparable between cases.
        deviation: The estimated standard deviation, in the real MRI's intensities. A generator's is
            that over its passes.
        input_quality: Values near 1 on clean speckle and near 0 in acoustic shadow.
        measures: The cavity's volume and the fidelity metrics.
        verdict: The verdict on the synthesis alone, without that on the registration.
    """

    pair: RegisteredPair
    image: Volume
    content: Volume
    weight: Volume
    confidence: Volume
    deviation: Volume
    input_quality: Volume
    measures: SynthesisMeasures
    verdict: Verdict

    def __post_init__(self) -> None:
        provenance = Provenance(synthetic=True, modality="MR").merge(self.image.provenance)
        object.__setattr__(self, "image", replace(self.image, provenance=provenance))

    @property
    def change(self) -> Volume:
        """The mask of the resection cavity: tissue in the MRI that is fluid in the ultrasound."""
        return self.pair.change.cavity

    def volumes(self, space: OutputSpace) -> dict[str, Volume]:
        """Composite the outputs into the MRI of one space.

        Args:
            space: `shift.navigation` or `shift.preop`, where `shift` is the result of
                `correct_brain_shift`.

        Returns:
            Volumes on the grid of `space`, by name. `simri` is synthetic where `weight` is above 0,
                and `updated` only within `change`; both are the real MRI elsewhere. `change`,
                `confidence`, `deviation` and `input_quality` are the resampled attributes. All are
                marked as synthetic.
        """
        return {name: compose_volume(self, name, space) for name in VOLUME_NAMES}

    def render_overlay(self, space: OutputSpace, simri: Volume) -> Array:
        """Render the synthetic MRI in grey, tinted red where confidence is low.

        Args:
            space: The space that was passed to `volumes`.
            simri: The `simri` volume of that space.

        Returns:
            An (x, y, z, 3) uint8 RGB array on the grid of `space`.
        """
        uncertainty = self.confidence.with_data(
            (1 - self.confidence.data) * self.pair.echoes.inside.data
        )
        has_bright_csf = self.pair.levels.has_bright_csf
        low, high = self.pair.levels.denormalise_intensities(
            np.array((-0.4, 1.0) if has_bright_csf else (-1.0, 0.6))
        )
        return render_red_overlay(simri, space.resample_content(uncertainty), (low, high))


def compose_volume(synthesis: Synthesis, name: str, space: OutputSpace) -> Volume:
    """Return `synthesis.volumes(space)[name]` alone, since each is as large as the MRI."""
    match name:
        case "simri":
            volume = space.blend_content(synthesis.content, synthesis.weight)
        case "updated":
            data = space.mri.data.astype(np.promote_types(space.mri.data.dtype, np.float32))
            is_changed = space.resample_content(synthesis.change, labels=True).data
            data[is_changed] = synthesis.pair.levels.fluid
            volume = space.mri.with_data(data)
        case _:
            volume = space.resample_content(getattr(synthesis, name), labels=name == "change")
    return volume.inherit_provenance(synthesis.image.provenance)


@track_inputs
def synthesise_mri(
    shift: BrainShift,
    ultrasound: Volume,
    weights: Weights | None = None,
    *,
    adapt: bool | None = None,
    contrast: Contrast | None = None,
    steps: int = FINE_TUNING_STEP_COUNT,
) -> Synthesis:
    """Inpaint the resection in the shifted MRI, or run a generator if `weights` or `adapt` is set.

    `bregma.synthesise_mri` documents the arguments.
    """
    if weights is None and adapt is not None:
        from bregma.synthesis.weights import read_bundled_weights

        weights = read_bundled_weights()
    if weights is not None:
        weights.check_generator(contrast, adapt=bool(adapt))
    mri, spacing = shift.preop.mri, weights.config.resolution if weights else WORKING_SPACING_MM
    with track_stage("Looking for a cavity"):
        pair = RegisteredPair.from_registration(
            mri, ultrasound, shift.sweep, shift.transform, spacing, contrast, shift.earlier_ranks
        )
    if weights is None:
        with track_stage("Synthesising"):
            error_bound_mm = shift.shift.estimated_error_mm
            synthetic, input_quality, verdict = run_concurrently(
                lambda: inpaint_resection(pair, mri, shift.transform, error_bound_mm),
                lambda: compute_input_quality(pair.fine),
                lambda: assess_inpainting(pair.change.unverified, pair.fine.inside),
            )
        contrast = contrast or ("t2" if pair.levels.has_bright_csf else None)
        measures = _measure_change(pair, synthetic, contrast)
    else:
        from bregma.workflows.generator import measure_coherence, run_generator

        output = run_generator(shift, ultrasound, pair, weights, contrast, steps if adapt else None)
        synthetic, fidelity = output.synthetic, output.fidelity
        overlap = find_training_overlap(weights, pair.fine, ultrasound, mri)
        synthesis_ncc, insert_ncc = measure_coherence(shift, pair, synthetic.image)
        measures = replace(
            _measure_change(pair, synthetic, output.contrast),
            method="generator",
            fitted_to_patient=output.is_fine_tuned,
            trained_on=weights.describe_training(),
            ncc_of_ultrasound_and_synthesis=synthesis_ncc,
            ncc_of_ultrasound_and_insert=insert_ncc,
            held_out=fidelity if overlap == "none" else None,
            training_overlap=overlap,
            not_held_out=None if overlap == "none" else fidelity,
        )
        verdict = assess_synthesis(fidelity, overlap, pair.change.unverified, pair.fine.inside)
        input_quality = compute_input_quality(pair.fine)
    return Synthesis(
        pair,
        **vars(synthetic),
        input_quality=input_quality,
        measures=measures,
        verdict=verdict,
    )


def _measure_change(
    pair: RegisteredPair, synthetic: SyntheticImage, contrast: Contrast | None
) -> SynthesisMeasures:
    mean_deviation = synthetic.deviation.data[pair.echoes.inside.data].mean()
    return SynthesisMeasures(
        "inpainting",
        contrast,
        pair.levels,
        pair.change.volume_ml,
        100 * float(pair.change.cavity.data[pair.fine.inside.data].mean()),
        pair.change.uncertain_ml,
        float(mean_deviation / abs(pair.levels.fluid - pair.levels.tissue)),
    )


def anchor_on_synthesis(
    shift: BrainShift, synthesis: Synthesis, weights: Weights | None = None
) -> BrainShift:
    """Refine the registration against the synthetic MRI, with the network `weights` or Demons."""
    from bregma.synthesis.anchoring import estimate_residual_warp

    if synthesis.measures.method != "generator":
        raise InputError("anchoring needs a generator's synthesis, received a copy of the MRI")
    pair = synthesis.pair
    predicted = resample(synthesis.image, onto=pair.mri.grid, fill=np.nan)
    residual = estimate_residual_warp(
        predicted.with_data(pair.levels.normalise_intensities(predicted.data)), pair.target, weights
    )
    transform = (shift.transform @ residual).to_warp(shift.transform.grid)
    inverse, mri = transform.inverse().to_warp(shift.inverse.grid), shift.preop.mri
    moved = resample(mri, transform, onto=shift.navigation.mri.grid, antialias=False)
    deformation = compute_jacobian_statistics(transform, erode_mask(pair.echoes.inside, 2.0))
    verdict = Verdict.from_findings(
        [shift.verdict, Verdict.from_reason("review", _ANCHORING_REASON)]
    )
    if deformation.folding_percent > shift.deformation.folding_percent:
        verdict = Verdict.from_findings(
            [verdict, Verdict.from_reason("fail", "Anchoring made the shift fold.")]
        )
    return replace(
        shift,
        verdict=verdict,
        transform=transform,
        inverse=inverse,
        navigation=OutputSpace(moved),
        preop=OutputSpace(mri, inverse, transform),
        deformation=deformation,
    )
