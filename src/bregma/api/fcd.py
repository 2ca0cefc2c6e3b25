"""The public `detect_dysplasia`."""

from dataclasses import replace
from functools import partial

from bregma.api.call import Call
from bregma.api.cortex import bind_cortex, create_cortex_call, inherit_scan, read_input_age
from bregma.api.types import ImageLike
from bregma.commands.fcd import commit_detection
from bregma.cortex.reconstruction import Cortex
from bregma.execution.reconstruction_results import find_reconstruction, load_reconstruction
from bregma.fcd.classifier_file import Classifier, read_classifier
from bregma.fcd.norms import Norms
from bregma.fcd.norms_file import DEFAULT_NORMS, read_norms
from bregma.geometry import Grid, Volume
from bregma.io.conversion import convert_to_path, is_path
from bregma.io.files import AnyPath
from bregma.report.fcd import draw_detection_overview
from bregma.types import Method
from bregma.workflows import fcd
from bregma.workflows.fcd import DysplasiaDetection


def detect_dysplasia(
    t1: ImageLike | Cortex,
    norms: Norms | AnyPath = DEFAULT_NORMS,
    *,
    flair: ImageLike | None = None,
    age: float | None = None,
    method: Method = "inflation",
    with_maps: bool = True,
    weights: Classifier | AnyPath | None = None,
    ignore_patient_ids: bool = False,
) -> DysplasiaDetection:
    """Rank up to ten candidate clusters of focal cortical dysplasia in a T1.

    Args:
        t1: A T1-weighted scan, its result from `reconstruct_cortex`, or the result directory
            of `cortex` or `fcd`.
        norms: The normative model of healthy controls, or its path. The default is Bregma's own.
        flair: A FLAIR of the same patient. It is ignored, with the verdict `fail`, if it can't be
            registered to the T1.
        age: The patient's age in years. If None, it is read from the T1's DICOM header or BIDS
            dataset. If it is unknown or outside `norms.supported_ages`, the verdict is at best
            `review`.
        method: The scoring method.
        with_maps: Whether to compute the residual maps in addition to the score maps.
        weights: A classifier from `bregma train --preset fcd`, or its path. The default is
            Bregma's own.
        ignore_patient_ids: Whether to accept inputs whose DICOM patients differ.

    Returns:
        The ranked clusters, their maps and the verdict. There are no clusters if the surface
            reconstruction failed.

    Raises:
        InputError: If no brain can be extracted from `t1`, `flair` is unusable, or `weights`
            are given with the method "map18".
    """
    settings = {"age": age, "method": method}
    call = Call("fcd", settings, ignore_patient_ids=ignore_patient_ids)
    source, grid, source_age = _read_source(call, t1)
    settings["age"] = age = source_age if age is None else age
    flair_image = None if flair is None else call.read_image("flair", flair)
    control_norms = call.read_object("norms", norms, Norms, read_norms)
    classifier = (
        None
        if weights is None
        else call.read_object("weights", weights, Classifier, read_classifier)
    )
    result = call.run_workflow(
        fcd.detect_dysplasia,
        source,
        control_norms,
        flair=flair_image,
        age=age,
        method=method,
        with_maps=with_maps,
        weights=classifier,
    )
    if isinstance(source, Volume):
        (cortex_call := create_cortex_call()).add_input("t1", source, call.get_path("t1"))
        result = replace(result, cortex=bind_cortex(cortex_call, result.cortex, source))
    draw = partial(draw_detection_overview, result.cortex, result.clusters, result.ranks)
    return call.bind_result(
        result, draw, commit_detection, grid, flair_image, source_age, control_norms, method
    )


def _read_source(call: Call, t1: ImageLike | Cortex) -> tuple[Volume | Cortex, Grid, float | None]:
    """Return the scan or its reconstruction, the scan's grid, and the age stored with it."""
    if isinstance(t1, Cortex):
        return t1, inherit_scan(call, t1, "t1").grid, read_input_age(call)
    if is_path(t1) and (path := find_reconstruction(convert_to_path(t1, "t1"))):
        stored = load_reconstruction(path)
        call.add_input("cortex", stored.cortex.brain.image, path)
        return stored.cortex, stored.t1_grid, stored.age
    scan = call.read_image("t1", t1)
    return scan, scan.grid, read_input_age(call)
