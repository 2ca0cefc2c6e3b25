"""The public `check_transform`."""

from functools import partial

from bregma.api.call import Call
from bregma.api.types import ImageLike, TransformLike
from bregma.commands.check import commit_check
from bregma.report.overviews import draw_registration_overview
from bregma.workflows import check
from bregma.workflows.check import TransformCheck


def check_transform(
    fixed: ImageLike, moving: ImageLike, transform: TransformLike
) -> TransformCheck:
    """Assess whether a transform aligns two scans, either of which may be an ultrasound sweep.

    Args:
        fixed: The fixed scan.
        moving: The moving scan.
        transform: The transform from fixed points to moving points.

    Returns:
        The verdict and its quality metrics. A wrong transform gives `fail` and raises no error.

    Raises:
        InputError: If a scan can't be registered, or the scans' extents differ over 100-fold.
    """
    call = Call("check", {"format": None})
    fixed_image, moving_image = call.read_image("fixed", fixed), call.read_image("moving", moving)
    mapping = call.read_transform("transform", transform, fixed_image.grid, moving_image.grid)
    arguments = fixed_image, moving_image, mapping
    result = call.run_workflow(check.check_transform, *arguments)
    draw = partial(draw_registration_overview, *arguments)
    return call.bind_result(result, draw, commit_check, *arguments)
