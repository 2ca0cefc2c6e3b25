"""`bregma normalise`: register a T1 to MNI152 or another template."""

from collections.abc import Sequence
from pathlib import Path

from bregma.execution.additional_images import (
    name_additional_inputs,
    read_additional_images,
    save_additional_images,
)
from bregma.execution.registration_outputs import save_lesion, save_transform_files
from bregma.execution.reports import bind_report
from bregma.execution.run_context import RunContext, open_run
from bregma.geometry import Volume
from bregma.io.summary import Summary
from bregma.preprocessing.brain_preparation import is_skull_stripped
from bregma.types import NormalisationModel
from bregma.workflows.normalise import Normalisation, normalise_scan


def run_normalise(
    t1: Path,
    out: Path,
    *,
    template: Path | None = None,
    model: NormalisationModel = "deformable",
    exclude: Path | None = None,
    also: Sequence[Path] = (),
    report: bool = True,
) -> Summary:
    """Register `t1` to the template, and resample the images in `also` with the same transform."""
    inputs = {"t1": t1, "template": template, "exclude": exclude, **name_additional_inputs(also)}
    with open_run("normalise", out, inputs=inputs, settings={"model": model}) as run:
        (scan,) = run.read_images("t1")
        fixed = run.read_images("template")[0] if template else None
        lesion, additional_images = run.read_mask("exclude"), read_additional_images(run, also)
        result = normalise_scan(scan, template=fixed, model=model, exclude=lesion)
        save_additional_images(run, additional_images, result.transform, result.template.grid)
        return commit_normalisation(run, result, scan, lesion, report=report)


def commit_normalisation(
    run: RunContext, result: Normalisation, t1: Volume, lesion: Volume | None, *, report: bool
) -> Summary:
    """Add the files of `result` to `run`, and commit it."""
    run.save("registered.nii.gz", result.registered)
    run.save("mask.nii.gz", result.mask)
    save_transform_files(run, result.transform, result.template.grid, t1.grid)
    save_lesion(run, lesion, result.transform, result.template.grid)
    renderer = bind_report(
        "bregma.report.normalisation:render_normalisation_page",
        t1,
        result.template,
        result.transform,
        result.mask,
        lesion,
        enabled=report,
    )
    optional = {
        "cortex": result.cortex,
        "lesion": result.lesion,
        "lesion_location": result.lesion_location,
    }
    measures = {
        "space": result.space,
        "skull_stripped": is_skull_stripped(t1),
        "evidence": result.evidence,
        "deformation": result.deformation,
        **{name: value for name, value in optional.items() if value},
    }
    return run.commit(result.verdict, measures, renderer)
