"""`bregma intraop`: update a pre-operative MRI from an ultrasound sweep."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bregma.errors import InputError
from bregma.execution.additional_images import (
    name_additional_inputs,
    read_additional_images,
    save_additional_images,
)
from bregma.execution.deferred_volumes import limit_memory_use, save_deferred_volume
from bregma.execution.export_policy import NO_EXPORT, DicomOptions
from bregma.execution.previous_result import SWEEP_FILE, read_previous_result, save_registered_sweep
from bregma.execution.reports import bind_report
from bregma.execution.run_context import RunContext, open_run
from bregma.execution.synthesis_stage import (
    DEFAULT_SYNTHESIS,
    SynthesisOptions,
    compose_exportable_volumes,
    measure_optional_inputs,
    run_synthesis,
    save_synthesis,
)
from bregma.geometry import Grid, Points, Volume, resample, resample_labels
from bregma.io.images import read_image
from bregma.io.points import Axes, read_landmark_pairs
from bregma.io.summary import Summary
from bregma.measure.landmarks import compute_landmark_error
from bregma.progress import log, track_stage
from bregma.ultrasound.compositing import OutputSpace
from bregma.ultrasound.sweep import WORKING_SPACING_MM
from bregma.ultrasound.sweep_history import RegisteredSweep
from bregma.verdict import Verdict
from bregma.workflows.extra_mris import name_extra_mri
from bregma.workflows.intraop import BrainShift, correct_brain_shift

if TYPE_CHECKING:
    from bregma.workflows.synthesis import Synthesis

_CUBE_VOXELS, _CUBE_SPACING_MM = 256, 0.5


def run_intraop(
    mri: Path,
    ultrasound: Path,
    out: Path,
    *,
    extra_mris: Sequence[Path] = (),
    landmarks: Path | None = None,
    axes: Axes | None = None,
    probe_calibration: Path | None = None,
    exclude: Path | None = None,
    tumour: Path | None = None,
    previous: Path | RegisteredSweep | None = None,
    reference: Path | None = None,
    also: Sequence[Path] = (),
    cube: bool = False,
    synthesis: bool = True,
    generator: SynthesisOptions = DEFAULT_SYNTHESIS,
    dicom: DicomOptions = NO_EXPORT,
    report: bool = True,
    on_registered: Callable[[BrainShift], None] = lambda result: None,
    on_synthesised: Callable[[Verdict, dict[str, Volume]], None] | None = None,
) -> Summary:
    """Correct brain shift. `landmarks` (MRI, then ultrasound) are used only to score the result.

    `previous` is the result of an earlier sweep, and `reference` a real intra-operative MRI.
    `on_registered` receives the registration before anything is synthesised or saved. The
    registration is committed to `out` before synthesis starts, and remains if synthesis fails.
    If `on_synthesised` is given, nothing is written until it has the verdict and the exportable
    synthetic images, by file name.
    """
    additional_inputs, networks = name_additional_inputs(also), generator.read_networks()
    earlier_sweep = read_previous_result(previous, mri) if isinstance(previous, Path) else previous
    extra_inputs = {name_extra_mri(index): path for index, path in enumerate(extra_mris)}
    inputs = {
        "mri": mri,
        "ultrasound": ultrasound,
        **extra_inputs,
        "probe_calibration": probe_calibration,
        "landmarks": landmarks,
        "exclude": exclude,
        "tumour": tumour,
        "previous": previous / SWEEP_FILE if earlier_sweep and isinstance(previous, Path) else None,
        "reference": reference,
        "weights": generator.weights,
        "anchor_weights": generator.anchor_weights,
    }
    with open_run(
        "intraop",
        out,
        inputs=inputs | additional_inputs,
        settings={"cube": cube, "synthesis": synthesis and generator},
        dicom=dicom,
    ) as run:
        if probe_calibration:
            (preop_mri,) = run.read_images("mri")
            sweep = read_image(ultrasound, probe_calibration=probe_calibration)
            run.add_image("ultrasound", sweep)
        else:
            preop_mri, sweep = run.read_images("mri", "ultrasound")
        additional_images, tumour_mask = (
            read_additional_images(run, also),
            run.read_mask("tumour", inherit=False),
        )
        if (
            tumour_mask is not None
            and not resample_labels(tumour_mask, onto=preop_mri.grid).data.any()
        ):
            raise InputError(f"{tumour}: the outline is empty, or lies outside the MRI")
        landmark_pairs = read_landmark_pairs(landmarks, axes=axes) if landmarks else None
        reference_mri = run.read_images("reference", inherit=False)[0] if reference else None
        if earlier_sweep and inputs["previous"]:
            run.add_image("previous", earlier_sweep.image)
        elif previous and not earlier_sweep:
            run.add_note("The previous result wasn't used, since its verdict is `fail`.")
        result = correct_brain_shift(
            preop_mri,
            sweep,
            extra_mris=run.read_images(*extra_inputs) if extra_inputs else (),
            exclude=run.read_mask("exclude"),
            previous=earlier_sweep,
        )
        if earlier_sweep and result.earlier_ranks is None:
            run.add_note("The previous sweep wasn't used, since the result was better without it.")
        on_registered(result)

        def save_registration(result: BrainShift) -> dict[str, object]:
            """Save a registration's files, and return its measures."""
            with track_stage("Composing"):
                _save_volumes(run, result, cube=cube)
                grid = result.navigation.mri.grid
                save_additional_images(
                    run, additional_images, result.transform, grid, "navigation/"
                )
                if tumour_mask is not None:
                    run.save(
                        "navigation/tumour.nii.gz",
                        resample_labels(tumour_mask, result.transform, onto=grid),
                    )
            return _collect_measures(result, landmark_pairs, tumour_mask)

        measures = save_registration(result)
        renderer = bind_report(_render_report, preop_mri, sweep, result, enabled=report)
        if synthesis and result.verdict.status == "fail":
            run.add_note("Nothing was synthesised, since the registration failed.")
        if not synthesis or result.verdict.status == "fail":
            return run.commit(result.verdict, measures, renderer)

        if on_synthesised is None:
            run.commit(result.verdict, measures, renderer, pending="Synthesis hasn't finished.")
            log.info(f"The registered MRI is ready in {out}. Verdict: {result.verdict.status}")
        try:
            anchored, synthesis_result = run_synthesis(result, sweep, generator, networks)
        except InputError as error:
            synthesis_verdict = Verdict.from_reason("review", f"Nothing was synthesised: {error}.")
            return run.commit(
                Verdict.from_findings([result.verdict, synthesis_verdict]), measures, renderer
            )
        if on_synthesised:
            on_synthesised(
                Verdict.from_findings([anchored.verdict, synthesis_result.verdict]),
                compose_exportable_volumes(synthesis_result, anchored.navigation),
            )
        if anchored is not result:
            measures = save_registration(result := anchored)
        measures |= measure_optional_inputs(
            run, result, synthesis_result, tumour_mask, reference_mri
        )
        spaces = _build_output_spaces(result, cube=cube)
        save_synthesis(run, synthesis_result, spaces, is_exported=dicom.export and dicom.synthetic)
        return _commit_synthesis(run, synthesis_result, result, sweep, measures, report)


def commit_brain_shift(
    run: RunContext, result: BrainShift, sweep: Volume, *, report: bool
) -> Summary:
    """Add the files of a registration without synthesis to `run`, and commit it."""
    _save_volumes(run, result, cube=False)
    renderer = bind_report(_render_report, result.preop.mri, sweep, result, enabled=report)
    return run.commit(result.verdict, _collect_measures(result), renderer)


def commit_synthesis(
    run: RunContext, synthesis: "Synthesis", result: BrainShift, sweep: Volume, *, report: bool
) -> Summary:
    """Add the files of a registration and of its synthesis to `run`, and commit it."""
    _save_volumes(run, result, cube=False)
    measures = _collect_measures(result) | measure_optional_inputs(
        run, result, synthesis, tumour=None, reference=None
    )
    save_synthesis(run, synthesis, _build_output_spaces(result, cube=False))
    return _commit_synthesis(run, synthesis, result, sweep, measures, report)


def _commit_synthesis(
    run: RunContext,
    synthesis: "Synthesis",
    result: BrainShift,
    sweep: Volume,
    measures: dict[str, object],
    report: bool,
) -> Summary:
    return run.commit(
        Verdict.from_findings([result.verdict, synthesis.verdict]),
        measures | {"registration_verdict": result.verdict.status, "synthesis": synthesis.measures},
        bind_report(_render_report, result.preop.mri, sweep, result, synthesis, enabled=report),
    )


def _collect_measures(
    result: BrainShift,
    landmark_pairs: tuple[Points, Points] | None = None,
    tumour_mask: Volume | None = None,
) -> dict[str, object]:
    return {
        "shift": result.shift,
        "used_previous": result.earlier_ranks is not None,
        "used_extra_mris": result.used_extra_mris or None,
        "landmarks": landmark_pairs
        and compute_landmark_error(
            result.transform, landmark_pairs[1], landmark_pairs[0], tumour_mask
        ),
        "landmarks_after_linear_stage": landmark_pairs
        and compute_landmark_error(result.rigid, landmark_pairs[1], landmark_pairs[0], tumour_mask),
        "deformation": result.deformation,
        "evidence": result.evidence,
    }


def _render_report(
    summary: Summary,
    mri: Volume,
    sweep: Volume,
    result: BrainShift,
    synthesis: "Synthesis | None" = None,
) -> str:
    """Render the report on the registration and, if there is one, on the synthesis."""
    from bregma.report.intraop import compute_sweep_view, render_intraop_page
    from bregma.report.synthesis import build_synthesis_highlights, build_synthesis_sections

    mask = result.sweep.mask
    render_page = partial(render_intraop_page, summary, sweep, mask, mri, result.transform)
    with limit_memory_use(mri.grid):
        if synthesis is None:
            return render_page()
        view = compute_sweep_view(mask)
        view_grid = Grid.from_points(np.stack([view.low, view.high]), WORKING_SPACING_MM)
        volumes = synthesis.volumes(result.navigation.crop_to_grid(view_grid))
        sections = build_synthesis_sections(
            sweep, mask, result.navigation.mri, volumes, synthesis.measures.method == "generator"
        )
        return render_page(highlights=build_synthesis_highlights(summary), sections=sections)


def _save_volumes(run: RunContext, result: BrainShift, *, cube: bool) -> None:
    run.save("transform.nii.gz", result.transform)
    run.save("inverse.nii.gz", result.inverse)
    save_registered_sweep(run, result.registered_sweep)
    for index, is_used in enumerate(result.used_extra_mris):
        if not is_used:
            run.add_note(
                f"{name_extra_mri(index)}: it wasn't used, since its registration to the MRI "
                "didn't pass. It may be mirrored, of another patient, or overlap too little."
            )
    for name, space in _build_output_spaces(result, cube=cube).items():
        run.save(f"{name}/mri.nii.gz", space.mri)
        save_deferred_volume(
            run, f"{name}/us_insert.nii.gz", space.mri.grid, partial(result.blend_ultrasound, space)
        )


def _build_output_spaces(result: BrainShift, *, cube: bool) -> dict[str, OutputSpace]:
    spaces = {"navigation": result.navigation, "preop": result.preop}
    if cube:
        grid = Grid.from_centre(_CUBE_VOXELS, _CUBE_SPACING_MM, result.sweep.working.grid.centre)
        spaces["cube"] = OutputSpace(resample(result.preop.mri, result.transform, onto=grid))
    return spaces
