"""The public `register_cortices`."""

from functools import partial

from bregma.api.call import Call
from bregma.api.cortex import inherit_scan
from bregma.api.types import ImageLike
from bregma.commands.register import commit_registration
from bregma.cortex.reconstruction import Cortex
from bregma.execution.run_context import RunContext
from bregma.geometry import Volume
from bregma.io.summary import Summary
from bregma.registration.linear import register_linear
from bregma.registration.quality_metrics import create_affine_reference
from bregma.report.overviews import draw_registration_overview
from bregma.workflows import cortical
from bregma.workflows.cortex import reconstruct_cortex
from bregma.workflows.cortical import CorticalRegistration
from bregma.workflows.register import check_cortical_registration


def register_cortices(
    fixed: Cortex | ImageLike, moving: Cortex | ImageLike
) -> CorticalRegistration:
    """Register two cortices by volume inflation, blended into Demons away from the cortex.

    Args:
        fixed: The result of `reconstruct_cortex` for the fixed scan, or that scan. Its cortical
            thickening is preserved, so pass the patient here.
        moving: The result of `reconstruct_cortex` for the moving scan, or that scan.

    Returns:
        The whole-brain transform and its verdict, which is `fail` if a scan has no surfaces.
    """
    call = Call("register", {"model": "cortical", "metric": "default"})
    # Both inputs are read first, so that a bad one fails before any reconstruction.
    inputs = {"fixed": fixed, "moving": moving}
    scans = [
        inherit_scan(call, value, role, f"{role}_t1_")
        if isinstance(value, Cortex)
        else call.read_image(role, value)
        for role, value in inputs.items()
    ]
    cortices = (
        value if isinstance(value, Cortex) else call.run_workflow(reconstruct_cortex, scan)
        for value, scan in zip(inputs.values(), scans, strict=True)
    )
    result = call.run_workflow(cortical.register_cortices, *cortices)
    draw = partial(draw_registration_overview, scans[0], scans[1], result.transform)
    return call.bind_result(result, draw, _commit_as_registration, *scans)


def _commit_as_registration(
    run: RunContext, result: CorticalRegistration, fixed: Volume, moving: Volume, *, report: bool
) -> Summary:
    """Add the whole-head check that `register_scans` makes, and commit as its result does."""
    reference = create_affine_reference(register_linear(fixed, moving, model="affine"))
    registration = check_cortical_registration(result, fixed, moving, reference)
    return commit_registration(run, registration, fixed, moving, None, report=report)
