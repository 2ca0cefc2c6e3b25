"""Options of `bregma intraop`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from bregma.cli.shared import (
    AlsoImages,
    AxesOption,
    Dicom,
    Force,
    IgnorePatientIds,
    NoReport,
    Port,
    ProbeCalibration,
    Synthetic,
    print_result,
)
from bregma.types import Contrast


def run_command(
    mri: Annotated[Path, typer.Argument(help="The pre-operative MRI, of any contrast.")],
    ultrasound: Annotated[
        Path | None,
        typer.Argument(metavar="US", help="A 3D sweep or tracked frames, in the same world frame."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", metavar="DIR", help="The output directory.")
    ] = None,
    extra_mri: Annotated[
        list[Path] | None,
        typer.Option(metavar="IMAGE", help="Another contrast to register by. Repeat for more."),
    ] = None,
    landmarks: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Pairs of MRI and ultrasound points, only for scoring."),
    ] = None,
    axes: AxesOption = None,
    probe_calibration: ProbeCalibration = None,
    exclude: Annotated[
        Path | None, typer.Option(metavar="MASK", help="Parts of the ultrasound to ignore.")
    ] = None,
    tumour: Annotated[
        Path | None,
        typer.Option(
            metavar="MASK",
            help="The MRI's tumour outline, to shift and compare with the cavity.",
        ),
    ] = None,
    previous: Annotated[
        Path | None,
        typer.Option(metavar="RESULT", help="The result of an earlier sweep of this operation."),
    ] = None,
    reference: Annotated[
        Path | None,
        typer.Option(metavar="IMAGE", help="A real intra-operative MRI, only for scoring."),
    ] = None,
    also: AlsoImages = None,
    cube: Annotated[
        bool, typer.Option("--cube", help="Also write a 0.5 mm cube about the sweep.")
    ] = False,
    no_synthesis: Annotated[
        bool, typer.Option("--no-synthesis", help="Only register; write no synthetic volume.")
    ] = False,
    weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="From `bregma train`, or a published .pth.")
    ] = None,
    adapt: Annotated[
        bool | None,
        typer.Option(help="Synthesise from the ultrasound alone, with or without fitting."),
    ] = None,
    contrast: Annotated[
        Contrast | None,
        typer.Option(case_sensitive=False, help="The MRI's contrast. By default, it is detected."),
    ] = None,
    anchor: Annotated[
        bool, typer.Option("--anchor", help="Refine the registration against the synthetic MRI.")
    ] = False,
    anchor_weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Refine it with trained SynthMorph weights.")
    ] = None,
    listen: Annotated[
        bool, typer.Option("--listen", help="Answer sweeps over OpenIGTLink, in place of US.")
    ] = False,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Port = 18944,
    dicom: Dicom = False,
    synthetic: Synthetic = False,
    force: Force = False,
    ignore_patient_ids: IgnorePatientIds = False,
    no_report: NoReport = False,
) -> None:
    """Update a pre-operative MRI from ultrasound during surgery."""
    from bregma.commands.intraop import run_intraop
    from bregma.execution.export_policy import DicomOptions
    from bregma.execution.synthesis_stage import SynthesisOptions

    options = DicomOptions(dicom, force, ignore_patient_ids, synthetic)
    run = partial(
        run_intraop,
        mri,
        extra_mris=extra_mri or (),
        landmarks=landmarks,
        axes=axes,
        probe_calibration=probe_calibration,
        exclude=exclude,
        tumour=tumour,
        previous=previous,
        reference=reference,
        also=also or (),
        cube=cube,
        synthesis=not no_synthesis and (synthetic or not listen),
        generator=SynthesisOptions(weights, adapt, contrast, anchor, anchor_weights),
        dicom=options,
        report=not no_report and out is not None,
    )
    if no_synthesis and (weights or anchor or anchor_weights or reference):
        raise typer.BadParameter("--no-synthesis excludes --weights, --anchor and --reference")
    if listen and (anchor or anchor_weights):
        raise typer.BadParameter("--listen answers before synthesis, so it can't use --anchor")
    if listen and probe_calibration:
        raise typer.BadParameter("--listen takes each frame's calibrated pose from its message")
    if listen and ultrasound is None:
        from bregma.commands.listen import serve_sweeps

        serve_sweeps(run, mri, (host, port), out, options)
    elif ultrasound and out and not listen:
        summary = run(ultrasound, out)
        if landmark_errors := summary["measures"]["landmarks"]:
            before, after = landmark_errors["before_mm"], landmark_errors["tre_mm"]
            typer.echo(f"Mean landmark error: {before:.2f} mm as tracked, {after:.2f} mm after")
        if volumes := summary["measures"].get("tumour"):
            typer.echo(
                "Planned tumour outside the cavity: {residual_ml:.1f} of {planned_ml:.1f} mL "
                "(range {lower_ml:.1f} to {upper_ml:.1f})".format(**volumes)
            )
        print_result(summary, out)
    else:
        raise typer.BadParameter("give either US and -o, or --listen")
