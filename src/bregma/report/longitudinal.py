"""The report of `longitudinal`."""

from collections.abc import Mapping, Sequence

import numpy as np

from bregma.geometry import Volume
from bregma.report.blocks import Figure, Highlight, Section, Table
from bregma.report.layers import PALETTE, Edges, Map, Outline, Scan
from bregma.report.page import Summary, render_page
from bregma.report.pictures import View, draw_slice_series, three_planes
from bregma.report.tables import build_record_tables

_DIVERGING = ((0, 200, 255), (20, 90, 200), (25, 25, 25), (200, 70, 10), (255, 210, 40))
_DIFFERENCE_LIMIT_PERCENT = 25
_VOLUME_COLUMNS = {
    "visit": "Visit",
    "brain_ml": "Brain (mL)",
    "change_ml": "Change (mL)",
    "change_percent": "Change (%)",
    "skull_change_percent": "Skull change (%)",
    "change_relative_to_skull_percent": "Change relative to skull (%)",
}


def draw_comparison_overview(
    template: Volume, mask: Volume, compared_mask: Volume, difference: Volume | None
) -> list[Figure]:
    """Draw the template with its masks, and the last visit's `difference` from the first."""
    background, view = _build_scene(template, mask)
    figures = [_draw_template(background, view, mask, compared_mask)]
    if difference is not None:
        layers = [background, _build_difference_layer(difference, compared_mask)]
        figures.append(three_planes(view, layers, "The last visit's T1, minus the first's"))
    return figures


def render_longitudinal_page(
    summary: Summary,
    template: Volume,
    mask: Volume,
    compared_mask: Volume,
    registered: Mapping[str, Volume],
    differences: Mapping[str, Volume],
) -> str:
    """Render the volumes, the template, and the images and differences under their captions."""
    background, view = _build_scene(template, mask)
    rows: Sequence[Summary] = summary["measures"]["visits"]
    table = Table(
        list(_VOLUME_COLUMNS.values()),
        [[row[column] for column in _VOLUME_COLUMNS] for row in rows],
        "Brain tissue in the region that every visit covers, relative to the first visit",
    )
    change_text = f"{rows[-1]['change_percent']:+.2f}"
    edges = Edges("Edges of the template", background)
    difference_figures = [
        draw_slice_series(
            view, [background, _build_difference_layer(image, compared_mask)], caption, count=5
        )
        for caption, image in differences.items()
    ]
    alignment_figures = [
        three_planes(view, [Scan.of(image, caption).include_brain_masks(mask), edges], caption, 400)
        for caption, image in registered.items()
    ]
    return render_page(
        summary,
        "Comparison of visits",
        [
            Section("Brain volume", [table]),
            Section("Template", [_draw_template(background, view, mask, compared_mask)]),
            Section("Differences", difference_figures),
            Section("Alignment", alignment_figures),
        ],
        highlights=[
            Highlight("Brain volume change, first to last visit", change_text, "%"),
            Highlight("Compared", 100 * summary["measures"]["evidence"]["compared_fraction"], "%"),
        ],
        measures=list(build_record_tables(summary["measures"]["evidence"])),
    )


def _build_scene(template: Volume, mask: Volume) -> tuple[Scan, View]:
    view = View.around(mask.grid.to_world(np.argwhere(mask.data)[::7])).offset_from_midline()
    return Scan.of(template, "Template").include_brain_masks(mask), view


def _draw_template(background: Scan, view: View, mask: Volume, compared_mask: Volume) -> Figure:
    outlines = [
        Outline.of(mask, "Brain mask", background, PALETTE[1]),
        Outline.of(compared_mask, "Covered by every visit", background),
    ]
    return three_planes(view, [background, *outlines], "The mean of the visits")


def _build_difference_layer(difference: Volume, compared_mask: Volume) -> Map:
    is_shown = compared_mask.data & (difference.data != 0)
    values = difference.with_data(np.where(is_shown, difference.data, np.nan))
    limit = _DIFFERENCE_LIMIT_PERCENT
    return Map("Difference", values, -limit, limit, "% of white matter", _DIVERGING, 0.9)
