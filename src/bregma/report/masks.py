"""The reports of `mask` and `qc`, and the figures of a cohort's masks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bregma.compute import run_concurrently
from bregma.geometry import Transform, Volume, resample_labels
from bregma.report.blocks import Block, Figure, Highlight, Section, Viewer
from bregma.report.layers import PALETTE, Edges, Outline, Scan
from bregma.report.page import Summary, render_page
from bregma.report.pictures import View, draw_slice_series, three_planes
from bregma.report.ranking import draw_ranking_panel
from bregma.report.registration import build_displacement_highlights
from bregma.report.tables import build_comparison_table, build_record_tables
from bregma.report.viewer import viewer

_BRAIN_MARGIN_MM = 10.0


def render_mask_page(
    summary: Summary, flair: Volume, mask: Volume, t1: Volume, transform: Transform
) -> str:
    """Render the mask's contour on the FLAIR, and the alignment of the T1 with the FLAIR."""
    background, before = run_concurrently(
        lambda: Scan.of(flair, "FLAIR").include_brain_masks(mask), lambda: Scan.of(t1, "T1")
    )
    t1_mask = resample_labels(mask.as_mask(), transform.inverse(), onto=before.defacing.head.grid)
    before = before.include_brain_masks(t1_mask)
    view = View.around(background.extent()).offset_from_midline()
    outline = Outline.of(mask, "Brain mask", background)
    edges = Edges("Edges of the T1", before.with_transform(transform), PALETTE[1:2])

    def build_viewer() -> Viewer:
        brain = before.restrict_to_mask(t1_mask, _BRAIN_MARGIN_MM)
        layers = [background.restrict_to_mask(mask, _BRAIN_MARGIN_MM), outline]
        return viewer(view, layers, before=[brain], after=[brain.with_transform(transform)])

    viewer_block, outline_section, alignment_figure = run_concurrently(
        build_viewer,
        lambda: _build_outline_section(view, background, [outline]),
        lambda: three_planes(view, [background, edges], "The T1's edges should follow the FLAIR"),
    )
    return render_page(
        summary,
        "Brain mask on the FLAIR",
        [
            outline_section,
            Section("Alignment", [alignment_figure]),
            Section("Explore", [viewer_block]),
        ],
        highlights=[
            Highlight("Brain volume", mask.compute_mask_ml(), "mL"),
            *build_displacement_highlights(transform, background),
        ],
    )


def render_qc_page(summary: Summary, image: Volume, masks: Mapping[str, Volume]) -> str:
    """Render the measures of all `masks`, and the contours of the first six on `image`."""
    background = Scan.of(image, "Image").include_brain_masks(*masks.values())
    view = View.around(background.extent()).offset_from_midline()
    coloured_masks = zip(masks.items(), PALETTE, strict=False)
    outlines = [
        Outline.of(mask, name, background, colour) for (name, mask), colour in coloured_masks
    ]
    measures = dict(summary["measures"])
    descriptions, pairs = measures.pop("masks"), measures.pop("pairs")
    tables: list[Block] = [
        "Descriptors are kept apart, with no combined score. Agreement is not accuracy.",
        build_comparison_table(
            [(item["name"], item) for item in descriptions], "Each mask", skip=["name"]
        ),
    ]
    highlights = [Highlight(item["name"], item["volume_ml"], "mL") for item in descriptions[:3]]
    if pairs:
        named_pairs = [(f"{item['first']} and {item['second']}", item) for item in pairs]
        tables.append(
            build_comparison_table(named_pairs, "Each pair", skip=["first", "second", "slice_dice"])
        )
        worst_pair, is_single_pair = min(pairs, key=lambda item: item["dice"]), len(pairs) == 1
        highlights.append(
            Highlight("Dice" if is_single_pair else "Lowest Dice", worst_pair["dice"])
        )
        highlights.append(
            Highlight(
                "HD95" if is_single_pair else "HD95 of that pair", worst_pair["hd95_mm"], "mm"
            )
        )
    return render_page(
        summary,
        "Quality of brain masks",
        [
            _build_outline_section(view, background, outlines),
            Section("Explore", [viewer(view, [background, *outlines])]),
        ],
        highlights=highlights,
        measures=[*tables, *build_record_tables(measures)],
    )


@dataclass(frozen=True)
class SubjectFigures:
    """A subject's overview figure, and its blinded ranking `panels` by method."""

    overview: Figure
    panels: dict[str, Figure]


def draw_subject(image: Volume, masks: dict[str, Volume], methods: Sequence[str]) -> SubjectFigures:
    """Draw a subject's masks, with colours fixed by each method's index in `methods`."""
    scan = Scan.of(image, "Image").include_brain_masks(*masks.values())
    outlines = [
        Outline.of(masks[method], method, scan, colour)
        for method, colour in zip(methods, PALETTE, strict=False)
        if method in masks
    ]
    view = View.around(scan.extent()).offset_from_midline()
    panels = (
        {name: draw_ranking_panel(scan, masks[name]) for name in masks} if len(masks) > 1 else {}
    )
    return SubjectFigures(three_planes(view, [scan, *outlines], pixels=400), panels)


def _build_outline_section(view: View, background: Scan, outlines: list[Outline]) -> Section:
    layers = [background, *outlines]
    return Section(
        "Outline" if len(outlines) == 1 else "Outlines",
        [
            three_planes(view, layers, "The outline should follow the brain's surface"),
            draw_slice_series(view, layers, "From inferior to superior"),
        ],
    )
