"""The public `compare_visits`."""

from collections.abc import Sequence
from functools import partial

from bregma.api.call import Call
from bregma.api.types import ImageLike
from bregma.commands.longitudinal import commit_visit_comparison
from bregma.io.conversion import create_type_error
from bregma.report.longitudinal import draw_comparison_overview
from bregma.workflows import longitudinal
from bregma.workflows.longitudinal import VisitComparison


def compare_visits(
    scans: Sequence[ImageLike],
    flairs: Sequence[ImageLike | None] = (),
    *,
    ignore_patient_ids: bool = False,
) -> VisitComparison:
    """Align one subject's T1s in an unbiased template, and measure the change of brain volume.

    Args:
        scans: Each visit's whole-head T1, starting with the baseline. There may be 2 to 30.
        flairs: Each visit's FLAIR or None, in the same order. It may be empty.
        ignore_patient_ids: Whether to accept inputs whose DICOM patients differ.

    Returns:
        The template, the shared masks, each visit's images and volume, and the verdict. Scans of
            different people, or a mirrored one, give `fail`.

    Raises:
        InputError: If the number of `scans` or `flairs` is wrong, the scans derive from different
            patients' DICOM series, or they have no brain in common.

    References:
        Reuter et al., NeuroImage 61, 2012. Freeborough and Fox, IEEE TMI 16, 1997.
    """
    for name, items in (("scans", scans), ("flairs", flairs)):
        if not isinstance(items, list | tuple) or (
            name == "scans" and any(i is None for i in items)
        ):
            raise create_type_error(items, name, "a list of images")
    longitudinal.check_visit_count(len(scans), len(flairs))
    call = Call("longitudinal", {}, ignore_patient_ids=ignore_patient_ids, check_volumes=True)
    inputs = longitudinal.name_visit_inputs(scans, flairs)
    volumes = {role: call.read_image(role, image) for role, image in inputs.items()}
    result = call.run_workflow(
        longitudinal.compare_visits, *longitudinal.split_visit_inputs(volumes)
    )
    last_visit = result.visits[-1]
    draw = partial(
        draw_comparison_overview,
        result.template,
        result.mask,
        result.compared_mask,
        last_visit.t1.difference,
    )
    return call.bind_result(result, draw, commit_visit_comparison)
