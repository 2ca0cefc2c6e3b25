"""The public `synthesise_mri`."""

from functools import partial
from pathlib import Path

from bregma.api.call import Call
from bregma.api.types import ImageLike
from bregma.commands.intraop import commit_synthesis
from bregma.execution.synthesis_stage import SynthesisOptions
from bregma.geometry import Volume
from bregma.io.conversion import is_path, require_type
from bregma.io.files import AnyPath
from bregma.report.blocks import Figure
from bregma.report.synthesis import build_synthesis_sections
from bregma.synthesis.presets import FINE_TUNING_STEP_COUNT, Weights
from bregma.synthesis.weights import read_weights
from bregma.types import Contrast
from bregma.verdict import Verdict
from bregma.workflows import synthesis
from bregma.workflows.intraop import BrainShift
from bregma.workflows.synthesis import Synthesis


def synthesise_mri(
    shift: BrainShift,
    ultrasound: ImageLike,
    weights: Weights | AnyPath | None = None,
    *,
    adapt: bool | None = None,
    contrast: Contrast | None = None,
    steps: int = FINE_TUNING_STEP_COUNT,
) -> Synthesis:
    """Synthesise an MRI from a registered ultrasound sweep, and segment the resection cavity.

    Fixed rules segment the cavity, which gets the patient's CSF intensity. By default the rest is
    a copy of the shifted MRI. With `weights` or `adapt`, a generator predicts the rest of the sweep
    instead, and is scored against the pre-operative MRI in hold-out blocks.

    Args:
        shift: The result of `correct_brain_shift` for `ultrasound`.
        ultrasound: The sweep that was passed to `correct_brain_shift`.
        weights: A generator's weights or their path. None selects the bundled generator if `adapt`
            is given, and otherwise no generator.
        adapt: Whether to fine-tune the generator on this patient, which takes minutes.
        contrast: The MRI's contrast: "t1", "t2" or "flair". None infers it from the image.
        steps: The number of fine-tuning steps per hold-out block.

    Returns:
        The synthetic MRI, with its cavity mask, confidence map, measures and verdict.

    Raises:
        InputError: If `weights` are not a generator's, lack the MRI's contrast or do not support
            `adapt`, or if the MRI shows too little brain to measure its contrast.

    References:
        Ronneberger, Fischer and Brox, "U-Net: Convolutional Networks for Biomedical Image
            Segmentation", MICCAI 2015.
    """
    options = SynthesisOptions(Path(weights) if is_path(weights) else None, adapt, contrast)
    call = Call("intraop", {"cube": False, "synthesis": options})
    call.inherit_inputs(require_type(shift, "shift", BrainShift))
    sweep = call.read_image("ultrasound", ultrasound)
    generator = (
        None if weights is None else call.read_object("weights", weights, Weights, read_weights)
    )
    result = call.run_workflow(
        synthesis.synthesise_mri,
        shift,
        sweep,
        generator,
        adapt=adapt,
        contrast=contrast,
        steps=steps,
    )
    return call.bind_result(
        result,
        partial(_draw_overview, result, shift, sweep),
        commit_synthesis,
        shift,
        sweep,
        verdict=Verdict.from_findings([shift.verdict, result.verdict]),
    )


def _draw_overview(result: Synthesis, shift: BrainShift, sweep: Volume) -> list[Figure]:
    volumes = result.volumes(shift.navigation)
    is_generated = result.measures.method == "generator"
    sections = build_synthesis_sections(
        sweep, shift.sweep.mask, shift.navigation.mri, volumes, is_generated
    )
    return [block for section in sections for block in section.blocks if isinstance(block, Figure)]
