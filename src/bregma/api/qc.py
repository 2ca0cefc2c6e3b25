"""The public `inspect_masks`."""

from collections.abc import Mapping
from functools import partial

from bregma.api.call import Call
from bregma.api.types import ImageLike
from bregma.commands.qc import commit_mask_quality
from bregma.io.conversion import create_type_error
from bregma.report.overviews import draw_mask_overview
from bregma.workflows import qc
from bregma.workflows.qc import MaskQuality


def inspect_masks(image: ImageLike, masks: Mapping[str, ImageLike]) -> MaskQuality:
    """Compute the descriptors of each brain mask and the agreement of each pair (E-QC).

    Args:
        image: The head scan, on whose grid the masks are measured.
        masks: The brain masks by name, on any grids in the image's world coordinates.

    Returns:
        The measures and a verdict of `review` or `fail`. An empty mask gives `fail`.

    References:
        Mirzabeigi et al., A3PreCore, arXiv:2610.20561.
    """
    if not isinstance(masks, Mapping):
        raise create_type_error(masks, "masks", "a mapping from names to images")
    call = Call("qc", {})
    scan = call.read_image("image", image)
    masks_by_name = {
        name: call.read_labels(f"mask_{number}", mask, allow_constant=True).as_mask()
        for number, (name, mask) in enumerate(masks.items(), 1)
    }
    result = call.run_workflow(qc.inspect_masks, scan, masks_by_name)
    draw = partial(draw_mask_overview, scan, masks_by_name)
    return call.bind_result(result, draw, commit_mask_quality, scan, masks_by_name, {})
