"""The public `register_scans`."""

from functools import partial

from bregma.api.call import Call
from bregma.api.types import ImageLike
from bregma.commands.register import commit_registration
from bregma.report.overviews import draw_registration_overview
from bregma.types import DeformableMetric, Model
from bregma.workflows import register
from bregma.workflows.register import Registration


def register_scans(
    fixed: ImageLike,
    moving: ImageLike,
    *,
    model: Model = "rigid",
    metric: DeformableMetric | None = None,
    fixed_mask: ImageLike | None = None,
    moving_mask: ImageLike | None = None,
    exclude: ImageLike | None = None,
    ignore_patient_ids: bool = False,
) -> Registration:
    """Register two head scans of any contrasts, from any initial pose.

    Args:
        fixed: The scan that defines the output grid.
        moving: The scan to align with `fixed`.
        model: The transform model: "rigid", "affine", "deformable" or "cortical".
        metric: The deformable model's similarity metric. If None, it is chosen from the contrasts.
        fixed_mask: If given, only the voxels of `fixed` inside it contribute to the metric.
        moving_mask: If given, only the voxels of `moving` inside it contribute to the metric.
        exclude: A lesion's mask in the space of `moving`. It contributes nothing to the metric,
            and moves with the tissue around it.
        ignore_patient_ids: Whether to accept inputs whose DICOM patients differ.

    Returns:
        The transform, the resampled moving scan, the quality metrics and the verdict.

    Raises:
        InputError: If `model` is unknown, `metric` or a mask doesn't apply to it, a scan can't be
            registered, or the scans' extents differ over 100-fold.
    """
    settings = {"model": model, "metric": metric or "default"}
    call = Call("register", settings, ignore_patient_ids=ignore_patient_ids)
    scans = call.read_image("fixed", fixed), call.read_image("moving", moving)
    lesion = call.read_mask("exclude", exclude)
    result = call.run_workflow(
        register.register_scans,
        *scans,
        model=model,
        metric=metric,
        fixed_mask=call.read_mask("fixed_mask", fixed_mask),
        moving_mask=call.read_mask("moving_mask", moving_mask),
        exclude=lesion,
    )
    draw = partial(draw_registration_overview, *scans, result.transform)
    return call.bind_result(result, draw, commit_registration, *scans, lesion)
