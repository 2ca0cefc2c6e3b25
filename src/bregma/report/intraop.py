"""The report of `intraop`: the alignment before and after correction, and the displacement."""

from collections.abc import Sequence

import numpy as np

from bregma.compute import run_concurrently
from bregma.geometry import Grid, Transform, Volume, resample_labels
from bregma.report.blocks import Figure, Highlight, Section
from bregma.report.layers import PALETTE, DeformationGrid, Edges, Layer, Map, Outline, Scan
from bregma.report.page import Summary, render_page
from bregma.report.pictures import View, draw_three_plane_figures, three_planes
from bregma.report.tables import build_record_tables
from bregma.report.viewer import viewer

_VIEW_SAMPLING_MM = 1.5
_SHIFT_MAP_SIZE = 120


def render_intraop_page(
    summary: Summary,
    ultrasound: Volume,
    sweep: Volume,
    mri: Volume,
    transform: Transform,
    *,
    highlights: Sequence[Highlight] = (),
    sections: Sequence[Section] = (),
) -> str:
    """Render the MRI on the ultrasound before and after correction, and the displacement.

    `sweep` is the ultrasound's mask. `sections` are inserted after the displacement figures.
    """
    background, before = _build_scan_layers(ultrasound, mri)
    after, view = before.with_transform(transform), compute_sweep_view(sweep)
    edges, initial_edges = _build_edge_layer(after), _build_edge_layer(before)
    shift = _compute_shift_map(sweep, transform, view)
    max_shift_mm = np.nanmax(shift.data, initial=1)
    # If a head scan was passed as the sweep, the map's boundary would reveal its face.
    indices = np.argwhere(np.isfinite(shift.data))
    shift.data[*indices[~background.is_visible(shift.grid.to_world(indices))].T] = np.nan
    shift_layer = Map("Shift", shift, 0, float(np.ceil(max_shift_mm)), "mm")
    outline = Outline.of(sweep, "Sweep", background)
    grid_layer = DeformationGrid("5 mm grid", transform)
    stacks: dict[str, list[Layer]] = {
        **_build_edge_stacks(background, edges, initial_edges),
        "The ultrasound on the updated MRI": [after, background.with_warm_colours()],
        "Displacement magnitude within the sweep": [after, shift_layer],
        "Nonlinear component of the deformation": [after, grid_layer, outline],
    }
    figures, viewer_block = run_concurrently(
        lambda: draw_three_plane_figures(view, stacks),
        lambda: viewer(
            view, [background, shift_layer], before=[before, initial_edges], after=[after, edges]
        ),
    )
    return render_page(
        summary,
        "Brain shift from ultrasound",
        [
            Section("Alignment", figures[:3]),
            Section("Shift", figures[3:]),
            *sections,
            Section("Explore", [viewer_block]),
        ],
        highlights=[*_build_highlights(summary), *highlights],
        measures=list(build_record_tables(_omit_block_shifts(summary["measures"]))),
    )


def _omit_block_shifts(measures: Summary) -> Summary:
    """Drop the terms of the error bound, which a reader could take for a second, smaller error."""
    if not (evidence := measures.get("evidence")):
        return measures
    local = {key: value for key, value in evidence["local"].items() if not key.endswith("_mm")}
    return {**measures, "evidence": {**evidence, "local": local}}


def draw_alignment_figure(
    ultrasound: Volume, sweep: Volume, mri: Volume, transform: Transform
) -> Figure:
    """Draw the registered MRI's edges on the ultrasound, at the size of a cohort report."""
    background, moving = _build_scan_layers(ultrasound, mri)
    return three_planes(
        compute_sweep_view(sweep),
        [background, _build_edge_layer(moving.with_transform(transform))],
        pixels=400,
    )


def draw_shift_overview(
    ultrasound: Volume, sweep: Volume, mri: Volume, transform: Transform
) -> list[Figure]:
    """Draw the MRI's edges on the ultrasound, after and before `transform`."""
    background, before = _build_scan_layers(ultrasound, mri)
    edges = map(_build_edge_layer, (before.with_transform(transform), before))
    stacks = _build_edge_stacks(background, *edges)
    return draw_three_plane_figures(compute_sweep_view(sweep), stacks)


def _build_edge_stacks(background: Scan, after: Edges, before: Edges) -> dict[str, list[Layer]]:
    return {
        "After: the MRI's edges should follow the ultrasound": [background, after],
        "Before: as tracked": [background, before],
    }


def compute_sweep_view(sweep: Volume) -> View:
    """Return the bounding box of the mask `sweep`, sliced through its centroid."""
    step = np.maximum(_VIEW_SAMPLING_MM // sweep.grid.spacing, 1).astype(int)
    subsampled = sweep.crop_to_box(tuple(slice(None, None, size) for size in step)).as_mask()
    return View.around(subsampled.grid.to_world(np.argwhere(subsampled.data)))


def _build_scan_layers(ultrasound: Volume, mri: Volume) -> tuple[Scan, Scan]:
    return Scan.of(ultrasound, "Ultrasound", local=True), Scan.of(mri, "MRI", local=True)


def _build_edge_layer(mri: Scan) -> Edges:
    return Edges("Edges of the MRI", mri, PALETTE[1:2], 1.0)


def _build_highlights(summary: Summary) -> list[Highlight]:
    measures = summary["measures"]
    shift, landmarks = (measures.get(name) or {} for name in ("shift", "landmarks"))
    # The bound is calibrated on registrations that pass, and may be too low for any other.
    has_passed = measures.get("registration_verdict", summary["verdict"]) == "pass"
    return [
        Highlight("Mean shift in the sweep", shift.get("mean_shift_mm"), "mm"),
        Highlight("Largest shift", shift.get("largest_shift_mm"), "mm"),
        Highlight(
            "Estimated error, at most",
            shift.get("estimated_error_mm") if has_passed else None,
            "mm",
        ),
        Highlight("Landmark error as tracked", landmarks.get("before_mm"), "mm"),
        Highlight("Landmark error after", landmarks.get("tre_mm"), "mm"),
    ]


def _compute_shift_map(sweep: Volume, transform: Transform, view: View) -> Volume:
    spacing = float((view.high - view.low).max()) / _SHIFT_MAP_SIZE
    grid = Grid.from_points(np.stack([view.low, view.high]), spacing)
    inside = resample_labels(sweep.as_mask(), onto=grid).data
    points, distances = grid.compute_points()[inside], np.full(grid.shape, np.nan, np.float32)
    distances[inside] = np.linalg.norm(transform(points) - points, axis=-1)
    return Volume(distances, grid)
