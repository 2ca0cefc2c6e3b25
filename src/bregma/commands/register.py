"""`bregma register`: register two scans, and write the transform and the resampled scan."""

from collections.abc import Sequence
from pathlib import Path

from bregma.execution.additional_images import (
    name_additional_inputs,
    read_additional_images,
    save_additional_images,
)
from bregma.execution.export_policy import NO_EXPORT, DicomOptions
from bregma.execution.registration_outputs import save_lesion, save_transform_files
from bregma.execution.reports import bind_report
from bregma.execution.run_context import RunContext, open_run
from bregma.geometry import Volume
from bregma.io.summary import Summary
from bregma.types import DeformableMetric, Model
from bregma.workflows.register import Registration, register_scans


def run_register(
    fixed: Path,
    moving: Path,
    out: Path,
    *,
    model: Model = "rigid",
    metric: DeformableMetric | None = None,
    fixed_mask: Path | None = None,
    moving_mask: Path | None = None,
    exclude: Path | None = None,
    also: Sequence[Path] = (),
    dicom: DicomOptions = NO_EXPORT,
    report: bool = True,
) -> Summary:
    """Register `moving` to `fixed`, and resample the images in `also` with the same transform."""
    additional_inputs = name_additional_inputs(also)
    inputs = {
        "fixed": fixed,
        "moving": moving,
        "fixed_mask": fixed_mask,
        "moving_mask": moving_mask,
        "exclude": exclude,
    }
    settings = {"model": model, "metric": metric or "default"}
    with open_run(
        "register", out, inputs=inputs | additional_inputs, settings=settings, dicom=dicom
    ) as run:
        fixed_image, moving_image = run.read_images("fixed", "moving")
        additional_images = read_additional_images(run, also)
        lesion = run.read_mask("exclude")
        result = register_scans(
            fixed_image,
            moving_image,
            model=model,
            metric=metric,
            fixed_mask=run.read_mask("fixed_mask"),
            moving_mask=run.read_mask("moving_mask"),
            exclude=lesion,
        )
        save_additional_images(run, additional_images, result.transform, fixed_image.grid)
        return commit_registration(run, result, fixed_image, moving_image, lesion, report=report)


def commit_registration(
    run: RunContext,
    result: Registration,
    fixed_image: Volume,
    moving_image: Volume,
    lesion: Volume | None,
    *,
    report: bool,
) -> Summary:
    """Add the files of `result` to `run`, and commit it."""
    run.save("registered.nii.gz", result.registered)
    save_transform_files(run, result.transform, fixed_image.grid, moving_image.grid)
    save_lesion(run, lesion, result.transform, fixed_image.grid)

    renderer = bind_report(
        "bregma.report.registration:render_registration_page",
        fixed_image,
        moving_image,
        result.transform,
        lesion,
        enabled=report,
    )
    measures = {
        "metric": result.metric,
        "evidence": result.evidence,
        "deformation": result.deformation,
        **({"cortex": result.cortex} if result.cortex else {}),
        **({"lesion": result.lesion} if result.lesion else {}),
    }
    return run.commit(result.verdict, measures, renderer)
