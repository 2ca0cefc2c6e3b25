"""The public `transfer_mask`."""

from functools import partial

from bregma.api.call import Call
from bregma.api.types import ImageLike
from bregma.commands.mask import commit_mask_transfer
from bregma.report.overviews import draw_mask_overview
from bregma.workflows import mask
from bregma.workflows.mask import MaskTransfer


def transfer_mask(
    t1: ImageLike,
    flair: ImageLike,
    t1_mask: ImageLike | None = None,
    *,
    dilation: float = 0.0,
    ignore_patient_ids: bool = False,
) -> MaskTransfer:
    """Transfer the T1's brain mask to a FLAIR of the same subject by rigid registration.

    Args:
        t1: A whole-head T1-weighted scan.
        flair: The FLAIR on whose grid the mask is returned.
        t1_mask: A brain mask in the T1's world coordinates. If None, the brain is extracted.
        dilation: The radius in mm, from 0 to 50, by which to dilate the transferred mask.
        ignore_patient_ids: Whether to accept inputs whose DICOM patients differ.

    Returns:
        The mask, the transform, the quality metrics and the verdict.

    Raises:
        InputError: If `dilation` is out of range, or the T1's mask is empty, outside the T1 or too
            small for a brain.

    References:
        Mirzabeigi et al., A3PreCore, arXiv:2610.20561.
    """
    call = Call("mask", {"dilation_mm": dilation}, ignore_patient_ids=ignore_patient_ids)
    t1_image, flair_image = call.read_image("t1", t1), call.read_image("flair", flair)
    brain_mask = call.read_mask("t1_mask", t1_mask)
    result = call.run_workflow(
        mask.transfer_mask, t1_image, flair_image, brain_mask, dilation=dilation
    )
    draw = partial(draw_mask_overview, flair_image, {"Brain mask": result.mask})
    return call.bind_result(result, draw, commit_mask_transfer, t1_image, flair_image)
