"""The synthesis stage of `bregma intraop`, which imports PyTorch only when it is needed."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from bregma.errors import InputError
from bregma.execution.deferred_volumes import limit_memory_use, save_deferred_volume
from bregma.execution.run_context import RunContext
from bregma.execution.workflow_specs import WORKFLOW_SPECS
from bregma.geometry import Volume
from bregma.io.files import wrap_read_errors
from bregma.io.nifti import write_colours
from bregma.progress import track_stage
from bregma.provenance import Provenance
from bregma.ultrasound.compositing import OutputSpace
from bregma.workflows.intraop import BrainShift

if TYPE_CHECKING:
    from bregma.synthesis.presets import Weights
    from bregma.types import Contrast
    from bregma.workflows.synthesis import Synthesis

_DESCRIPTIONS = {
    "simri": "SYNTHETIC in the whole sweep. Not a scan",
    "updated": "SYNTHETIC inside change.nii.gz, and the real MRI elsewhere",
    "change": "Where updated.nii.gz is SYNTHETIC",
    "confidence": "Relative confidence in the SYNTHETIC image",
    "deviation": "Estimated standard deviation of the SYNTHETIC image",
    "input_quality": "Quality of the ultrasound",
    "overlay": "SYNTHETIC in the whole sweep; red is low confidence",
}
_INPAINTING_DESCRIPTIONS = {
    "simri": "SYNTHETIC in and near the cavity, and the real MRI elsewhere. Not a scan",
    "overlay": "SYNTHETIC in and near the cavity; red is low confidence",
}


@dataclass(frozen=True)
class SynthesisOptions:
    """The options of `synthesise_mri`. `anchor` or `anchor_weights` refines the registration."""

    weights: Path | None = None
    adapt: bool | None = None
    contrast: "Contrast | None" = None
    anchor: bool = False
    anchor_weights: Path | None = None

    def read_networks(self) -> "tuple[Weights | None, Weights | None]":
        """Read the weights of the generator and of the anchoring network, where given."""
        if not (self.weights or self.anchor_weights):
            return None, None
        from bregma.synthesis.weights import read_weights

        paths = (self.weights, self.anchor_weights)
        generator, anchor_network = (read_weights(path) if path else None for path in paths)
        if self.weights and generator:
            with wrap_read_errors(self.weights, "weights"):
                generator.check_generator(self.contrast, adapt=bool(self.adapt))
        if anchor_network and anchor_network.config.family != "synthmorph":
            raise InputError(f"{self.anchor_weights}: expected weights of the preset synthmorph")
        return generator, anchor_network


DEFAULT_SYNTHESIS = SynthesisOptions()


def run_synthesis(
    shift: BrainShift,
    ultrasound: Volume,
    options: SynthesisOptions,
    networks: "tuple[Weights | None, Weights | None]",
) -> "tuple[BrainShift, Synthesis]":
    """Synthesise the MRI, and return it after the registration, refined if `options` says so."""
    from bregma.workflows.synthesis import anchor_on_synthesis, synthesise_mri

    is_anchored = bool(options.anchor or options.anchor_weights)
    # A copy of the MRI has nothing to anchor on, so anchoring selects the generator.
    adapt = bool(options.adapt) if is_anchored else options.adapt
    synthesis = synthesise_mri(
        shift, ultrasound, networks[0], adapt=adapt, contrast=options.contrast
    )
    if is_anchored:
        with track_stage("Anchoring on the synthesis"):
            shift = anchor_on_synthesis(shift, synthesis, networks[1])
    return shift, synthesis


def measure_optional_inputs(
    run: RunContext,
    shift: BrainShift,
    synthesis: "Synthesis",
    tumour: Volume | None,
    reference: Volume | None,
) -> dict[str, object]:
    """Return the residual volume of `tumour`, and the scores against `reference`, where given."""
    measures: dict[str, object] = {"tumour": None, "reference": None}
    if tumour is not None:
        from bregma.synthesis.residual_tumour import measure_residual_tumour

        pair, error_bound_mm = synthesis.pair, shift.shift.estimated_error_mm
        measures["tumour"] = measure_residual_tumour(
            tumour, shift.inverse, pair.change, pair.fine.inside, error_bound_mm
        )
    if reference is not None:
        from bregma.workflows.reference_scoring import score_against_reference

        try:
            with track_stage("Scoring against the reference"):
                measures["reference"] = score_against_reference(shift, synthesis, reference)
        except InputError as error:  # The images are worth keeping without their score.
            run.add_note(f"The synthesis wasn't scored: {error}.")
    return measures


def compose_exportable_volumes(
    synthesis: "Synthesis", navigation: OutputSpace
) -> dict[str, Volume]:
    """Return the synthetic images that a navigator can receive, by file name."""
    from bregma.workflows.synthesis import compose_volume

    return {
        file_name: compose_volume(synthesis, Path(file_name).name.partition(".")[0], navigation)
        for file_name in WORKFLOW_SPECS["intraop"].synthetic_outputs
    }


def save_synthesis(
    run: RunContext,
    synthesis: "Synthesis",
    spaces: Mapping[str, OutputSpace],
    *,
    is_exported: bool = False,
) -> None:
    """Save each synthetic volume in each output space, with a description in its header.

    `is_exported` says that `run` exports the synthetic images as DICOM.
    """
    from bregma.workflows.synthesis import VOLUME_NAMES, compose_volume

    is_inpainted = synthesis.measures.method == "inpainting"
    descriptions = _DESCRIPTIONS | (_INPAINTING_DESCRIPTIONS if is_inpainted else {})

    def write_overlay(space: OutputSpace, path: Path, provenance: Provenance) -> None:
        with limit_memory_use(space.mri.grid):
            write_colours(
                synthesis.render_overlay(space, compose_volume(synthesis, "simri", space)),
                space.mri.grid,
                path,
                provenance,
                description=descriptions["overlay"],
            )

    for space_name, space in spaces.items():
        for name in VOLUME_NAMES:
            compose = partial(compose_volume, synthesis, name, space)
            file_name = f"{space_name}/{name}.nii.gz"
            if is_exported and file_name in WORKFLOW_SPECS["intraop"].synthetic_outputs:
                run.save(file_name, compose(), description=descriptions[name])
            else:
                save_deferred_volume(run, file_name, space.mri.grid, compose, descriptions[name])
        run.save_with_provenance(f"{space_name}/overlay.nii.gz", partial(write_overlay, space))
    if (volume_ml := synthesis.measures.change_ml) > 0:
        run.add_note(
            f"{volume_ml:.1f} mL looks like a resection cavity, and is fluid in `updated`. "
            "Check it against the ultrasound: these images can't rule out leftover tumour."
        )
