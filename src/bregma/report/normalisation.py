"""The report of `normalise`."""

from bregma.geometry import Affine, Transform, Volume
from bregma.report.blocks import Figure, Highlight, Section
from bregma.report.layers import PALETTE, DeformationGrid, Edges, Outline, Scan
from bregma.report.page import Summary, render_page
from bregma.report.pictures import View, draw_slice_series, three_planes
from bregma.report.registration import build_lesion_highlights, build_lesion_view
from bregma.report.viewer import viewer

_ALIGNMENT_CAPTION = "The template's edges should follow the scan"


def draw_normalisation_overview(
    t1: Volume, template: Volume, transform: Transform, mask: Volume
) -> list[Figure]:
    """Draw the scan in the template's space, under the template's edges."""
    view, scan, edges = _build_layers(t1, template, transform, mask)
    return [three_planes(view, [scan, edges], _ALIGNMENT_CAPTION)]


def render_normalisation_page(
    summary: Summary,
    t1: Volume,
    template: Volume,
    transform: Transform,
    mask: Volume,
    lesion: Volume | None,
) -> str:
    """Render the scan in the template's space, with the template's edges and any lesion."""
    view, scan, edges = _build_layers(t1, template, transform, mask)
    measures, background = summary["measures"], edges.scan
    figures = [
        three_planes(view, [scan, edges], _ALIGNMENT_CAPTION),
        draw_slice_series(view, [scan, edges], "From inferior to superior"),
        three_planes(view, [background], "The template"),
    ]
    if not isinstance(transform, Affine):
        grid_layer = DeformationGrid("8 mm grid", transform, 8.0)
        figures.append(three_planes(view, [scan, grid_layer], "The deformation"))
    highlights = [
        Highlight("Space", measures["space"]),
        Highlight("Correlation with the template", measures["evidence"]["correlation"]),
        *build_lesion_highlights(summary),
    ]
    outlines, lesion_figures = [], []
    if lesion is not None:
        outlines.append(Outline.of(lesion, "Excluded lesion", scan, PALETTE[2]))
        centroid = ", ".join(str(round(x)) for x in measures["lesion_location"]["centroid_mm"])
        highlights.append(Highlight("Lesion centroid in MNI152", centroid, "mm"))
        lesion_view = build_lesion_view(view, lesion, transform)
        lesion_figures = [
            three_planes(lesion_view, [scan, *outlines], "The lesion, in the template's space"),
            three_planes(lesion_view, [background, *outlines], "Its outline on the template"),
        ]
    return render_page(
        summary,
        "Normalisation",
        [
            Section("Alignment", figures),
            Section("Lesion", lesion_figures),
            Section("Explore", [viewer(view, [background, scan, edges, *outlines])]),
        ],
        highlights=highlights,
    )


def _build_layers(
    t1: Volume, template: Volume, transform: Transform, mask: Volume
) -> tuple[View, Scan, Edges]:
    background = Scan.of(template, "Template")
    scan = Scan.of(t1, "T1").include_brain_masks(mask).with_transform(transform)
    view = View.around(background.extent()).offset_from_midline()
    return view, scan, Edges("Edges of the template", background)
