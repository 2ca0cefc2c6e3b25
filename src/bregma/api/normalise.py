"""The public `normalise_scan`."""

from functools import partial

from bregma.api.call import Call
from bregma.api.types import ImageLike
from bregma.commands.normalise import commit_normalisation
from bregma.report.normalisation import draw_normalisation_overview
from bregma.types import NormalisationModel
from bregma.workflows import normalise
from bregma.workflows.normalise import Normalisation


def normalise_scan(
    t1: ImageLike,
    *,
    template: ImageLike | None = None,
    model: NormalisationModel = "deformable",
    exclude: ImageLike | None = None,
) -> Normalisation:
    """Register the brain of a whole-head or skull-stripped T1, in any pose, to a template.

    Args:
        t1: The T1-weighted scan.
        template: A T1-weighted template, with or without a skull. If None, it is the 1 mm ICBM 152
            nonlinear symmetric template of 2009a (MNI152NLin2009aSym).
        model: The transform model: "affine", "deformable" or "cortical".
        exclude: A lesion's mask in the space of `t1`. It contributes nothing to the metric, and
            moves with the tissue around it.

    Returns:
        The transform, the scan in the template's space, the verdict and the lesion's measures.

    Raises:
        InputError: If `model` is unknown, a scan holds no brain, or `exclude` is empty, lies
            outside the brain, covers most of it or is given with the cortical model.
    """
    call = Call("normalise", {"model": model})
    scan = call.read_image("t1", t1)
    fixed = None if template is None else call.read_image("template", template)
    lesion = call.read_mask("exclude", exclude)
    result = call.run_workflow(
        normalise.normalise_scan, scan, template=fixed, model=model, exclude=lesion
    )
    draw = partial(
        draw_normalisation_overview, scan, result.template, result.transform, result.mask
    )
    return call.bind_result(result, draw, commit_normalisation, scan, lesion)
