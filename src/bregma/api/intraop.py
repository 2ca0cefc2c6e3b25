"""The public `correct_brain_shift`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from bregma.api.call import Call
from bregma.api.types import ImageLike
from bregma.commands.intraop import commit_brain_shift
from bregma.errors import InputError
from bregma.execution.previous_result import SWEEP_FILE, read_previous_result
from bregma.geometry import Volume
from bregma.io.conversion import create_type_error, is_path, require_type
from bregma.io.files import AnyPath
from bregma.report.intraop import draw_shift_overview
from bregma.ultrasound.sweep_history import RegisteredSweep
from bregma.workflows import intraop
from bregma.workflows.extra_mris import name_extra_mri
from bregma.workflows.intraop import BrainShift


def correct_brain_shift(
    mri: ImageLike,
    ultrasound: ImageLike,
    *,
    extra_mris: Sequence[ImageLike] = (),
    exclude: ImageLike | None = None,
    previous: BrainShift | AnyPath | None = None,
    ignore_patient_ids: bool = False,
) -> BrainShift:
    """Estimate brain shift by registering a preoperative MRI to a tracked ultrasound sweep.

    Args:
        mri: The preoperative MRI.
        ultrasound: The reconstructed 3D sweep, whose world coordinates agree with the MRI's to
            within 20 mm and 15 degrees.
        extra_mris: A list of further contrasts of the same patient, which refine the registration
            together with `mri`. Each is used only if its rigid registration to `mri` passes.
        exclude: A mask of ultrasound regions to ignore, in addition to those detected
            automatically.
        previous: The result for an earlier sweep of the operation, or its directory. This sweep
            is registered to that one too. The verdict is at best that of `previous`.
        ignore_patient_ids: Whether to accept inputs whose DICOM patients differ.

    Returns:
        The transforms, the corrected MRI, the displacement statistics and the verdict.

    Raises:
        InputError: If the arguments are swapped, the sweep lies outside the MRI, too little of
            the sweep is usable, or `previous` failed or is of another MRI.
    """
    if not isinstance(extra_mris, list | tuple):
        raise create_type_error(extra_mris, "extra_mris", "a list of images")
    settings = {"cube": False, "synthesis": False}
    call = Call("intraop", settings, ignore_patient_ids=ignore_patient_ids)
    preop_mri, sweep = call.read_image("mri", mri), call.read_image("ultrasound", ultrasound)
    earlier_sweep = None if previous is None else _read_previous_sweep(call, previous, preop_mri)
    result = call.run_workflow(
        intraop.correct_brain_shift,
        preop_mri,
        sweep,
        extra_mris=[
            call.read_image(name_extra_mri(index), extra) for index, extra in enumerate(extra_mris)
        ],
        exclude=call.read_mask("exclude", exclude),
        previous=earlier_sweep,
    )
    draw = partial(draw_shift_overview, sweep, result.sweep.mask, preop_mri, result.transform)
    return call.bind_result(result, draw, commit_brain_shift, sweep)


def _read_previous_sweep(
    call: Call, previous: BrainShift | AnyPath, mri: Volume
) -> RegisteredSweep:
    if not is_path(previous):
        earlier = require_type(previous, "previous", BrainShift)
        if not (
            earlier.preop.mri.grid.matches(mri.grid)
            and np.array_equal(earlier.preop.mri.data, mri.data, equal_nan=True)
        ):
            raise InputError("previous was made from another MRI, expected the same as `mri`")
        call.add_input("previous", earlier.registered_sweep.image)
        return earlier.registered_sweep
    if (mri_path := call.get_path("mri")) is None:
        raise InputError("previous is a directory, so `mri` must be the file that it was made from")
    if (sweep := read_previous_result(directory := Path(previous), mri_path)) is None:
        raise InputError(f"{directory}: the previous result has the verdict `fail`")
    call.add_input("previous", sweep.image, directory / SWEEP_FILE)
    return sweep
