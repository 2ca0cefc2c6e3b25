"""The sections of the `intraop` report that show the synthetic MRI."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bregma.geometry import Volume
from bregma.report.blocks import Block, Highlight, Section
from bregma.report.intraop import compute_sweep_view
from bregma.report.layers import PALETTE, Map, Outline, Scan
from bregma.report.page import Summary
from bregma.report.pictures import three_planes

_LOW_CONFIDENCE_COLOURS = ((110, 0, 0), (255, 30, 30))
_LOW_CONFIDENCE = 0.5  # Heuristic: lower confidence is highlighted.
_GENERATOR_TEXTS = (
    "A network synthesised this image from the ultrasound. It is not a scan, and can show "
    "plausible anatomy that isn't there. Confidence is relative within this sweep, and "
    "can be high where the ultrasound fails to show a structure.",
    "SYNTHETIC throughout the sweep",
)
_INPAINTING_TEXTS = (
    "This is the shifted pre-operative MRI, with the probable cavity filled in by fixed rules: "
    "fluid like CSF, and clot, haemostat or air halfway to tissue. It is not a scan, and shows no "
    "other change since the MRI.",
    "SYNTHETIC in the cavity, and the real MRI elsewhere",
)


def build_synthesis_sections(
    ultrasound: Volume,
    sweep: Volume,
    mri: Volume,
    volumes: Mapping[str, Volume],
    is_generated: bool,
) -> list[Section]:
    """Build the cavity and synthesis sections from volumes in the ultrasound's world coordinates.

    `volumes` holds the synthetic outputs by file stem. `is_generated` says that a network
    synthesised the whole sweep.
    """
    background, real_mri = (
        Scan.of(ultrasound, "Ultrasound", local=True),
        Scan.of(mri, "MRI", local=True),
    )
    # The synthetic layers reuse the real MRI's defacing and intensity window.
    simri, updated = (
        replace(real_mri, name=f"SYNTHETIC {name}", volume=volumes[name])
        for name in ("simri", "updated")
    )
    view, change = compute_sweep_view(sweep), volumes["change"]
    sweep_outline = Outline.of(
        sweep, "SYNTHETIC inside this line" if is_generated else "Sweep", background
    )
    cavity_blocks: list[Block] = [
        "No cavity was found, so the updated image is the real MRI throughout. "
        "That doesn't show that nothing was removed."
    ]
    if change.data.any():
        view = view.at(change.compute_mask_centroid())
        cavity = Outline.of(change, "Cavity: SYNTHETIC inside this line", background, PALETTE[2])
        cavity_blocks = [
            "A region is synthesised as fluid only if it is anechoic, has a sharp wall, casts no "
            "acoustic shadow and was tissue in the MRI. Sediment and doubtful parts stay real.",
            three_planes(view, [background, cavity], "The cavity in the ultrasound"),
            three_planes(view, [updated, cavity], "Updated: the real MRI outside the cavity"),
        ]
    confidence = volumes["confidence"]
    uncertainty = np.where(
        (confidence.data > 0) & (confidence.data < _LOW_CONFIDENCE), 1 - confidence.data, np.nan
    )
    uncertainty_layer = Map(
        "Low confidence",
        confidence.with_data(uncertainty),
        1 - _LOW_CONFIDENCE,
        1,
        colours=_LOW_CONFIDENCE_COLOURS,
        opacity=0.5,
    )
    explanation, caption = _GENERATOR_TEXTS if is_generated else _INPAINTING_TEXTS
    synthesis_blocks: list[Block] = [
        explanation,
        three_planes(view, [simri, sweep_outline], caption),
        three_planes(
            view, [real_mri, replace(sweep_outline, name="Sweep")], "The real MRI, for comparison"
        ),
        three_planes(view, [simri, uncertainty_layer], "Regions of highest predicted uncertainty"),
    ]
    return [Section("Changed tissue", cavity_blocks), Section("Synthetic MRI", synthesis_blocks)]


def build_synthesis_highlights(summary: Summary) -> list[Highlight]:
    """Return the cavity volume, the residual tumour and a generator's held-out fidelity gain."""
    measures = summary["measures"]["synthesis"]
    gain_db = (measures["held_out"] or {}).get("gain_db")
    tumour = summary["measures"].get("tumour") or {}
    return [
        Highlight("Cavity", measures["change_ml"], "mL"),
        Highlight("Planned tumour outside the cavity", tumour.get("residual_ml"), "mL"),
        Highlight("Its lower limit", tumour.get("lower_ml"), "mL"),
        Highlight("Its upper limit", tumour.get("upper_ml"), "mL"),
        Highlight("Held-out PSNR gain over baselines", gain_db, "dB"),
    ]
