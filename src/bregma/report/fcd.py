"""The report of `fcd`: ranked clusters beside the mirrored side, 3D scores and reformatting."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from bregma.compute import Array
from bregma.cortex.reconstruction import Cortex
from bregma.fcd.clusters import Cluster
from bregma.geometry import Affine, Volume, resample, sample_volume
from bregma.geometry.filters import downsample_volume, gaussian_filter_mm
from bregma.geometry.meshes.isosurface import extract_isosurface
from bregma.geometry.morphology import compute_depth_map, dilate_mask, erode_mask
from bregma.report.blocks import (
    Block,
    Figure,
    Highlight,
    Jump,
    LegendEntry,
    Picture,
    Section,
    Table,
)
from bregma.report.comparison import Column, compute_midline_reflection, draw_comparison
from bregma.report.cortex import build_brain_layer, draw_cortex_overview
from bregma.report.layers import PALETTE, WARM, Map, Outline, Scan
from bregma.report.page import Summary, render_page
from bregma.report.pictures import View, draw_slice_series, three_planes
from bregma.report.surface_view import VIEW_AXES, render_surface
from bregma.report.surface_viewer import ScalarMap, build_surface_viewer
from bregma.report.tables import build_record_tables
from bregma.report.viewer import viewer

_TITLE = "Possible dysplasia"
_FEATURE_LEGEND = (
    "Features: pattern is a network's likeness to simulated dysplasia; thickness, thick cortex; "
    "junction, a blurred grey-white border; flatness, uniform tissue darker than white matter; "
    "extension, grey matter far from white matter; flair, a bright FLAIR; asymmetry, a higher "
    "score than on the other side."
)
_REFORMATTING_DEPTHS_MM = (5, 10, 15)
_MIN_DETAIL_HALF_WIDTH_MM, _DETAIL_MARGIN_MM = 32, 8
_DETAIL_PIXELS = 220
# The remaining constants affect only the display, and are heuristic.
_MIN_VISIBLE_SCORE = 7
_MAX_SCORE = 20
_FLAIR_WINDOW_PERCENTILE, _FLAIR_WINDOW_FACTOR = 90, 1.45
_SURFACE_COLOURS = WARM[1:]
_TISSUE_WINDOW = (0.0, 2.1)
_ENVELOPE_SPACING_MM = 2.0
_ENVELOPE_THRESHOLD = 0.6
_ENVELOPE_CLOSING_MM = 8
_ENVELOPE_SIGMA_MM = 3.0
_PADDING_VOXELS, _PADDING_MM = 5, 9.9  # The margin in mm rounds up to the same voxel count.
_WINDOW_LOW, _WINDOW_WIDTH = 0.2, 0.85
_CLUSTER_OPACITY = 0.45
_PIXELS_PER_MM = 2.4


def render_fcd_page(
    summary: Summary,
    cortex: Cortex,
    clusters: Sequence[Cluster],
    ranks: Volume,
    maps: Mapping[str, Volume],
    vertex_scores: Mapping[str, Sequence[Array]],
    flair: Volume | None,
) -> str:
    """Render every candidate cluster, whether or not it is marked. `flair` is in the T1's space."""
    background = build_brain_layer(cortex)
    view = View.around(background.extent()).offset_from_midline()
    if not clusters:
        return render_page(
            summary, _TITLE, [Section("Extracted brain", [three_planes(view, [background])])]
        )
    marked_count, score = sum(cluster.marked for cluster in clusters), maps["score"]
    marked = ranks.with_data((ranks.data > 0) & (ranks.data <= marked_count))
    outlines = _build_outlines(background, ranks, marked_count)
    score_layer = Map(
        "Score",
        score.with_data(np.where(score.data > _MIN_VISIBLE_SCORE, score.data, np.nan)),
        0,
        _MAX_SCORE,
        colours=WARM,
    )
    overview: list[Block] = [
        "This list doesn't exclude dysplasia, and a marked cluster is not a diagnosis. "
        "It says where to look first.",
        _build_cluster_table(clusters, summary["measures"]["norms"]["calibrating"]),
        f"A cluster is marked if its strength exceeds {summary['measures']['threshold']:.1f}, also "
        "in most trials with other noise, sharpness and contrast. Stability is the percentage of "
        "those trials.",
        _FEATURE_LEGEND,
        draw_slice_series(view, [background, *outlines], switchable=True),
    ]
    scans = [background, *([_build_flair_layer(cortex, background, flair)] if flair else [])]
    template_layer = None
    if template := maps.get("template"):  # It is absent from a detection without residual maps.
        template_layer = replace(
            background, name="Template", volume=template, window=_TISSUE_WINDOW
        )
    reflection = compute_midline_reflection(cortex.brain.to_template.linear)
    score_map = ScalarMap(
        "Score",
        vertex_scores["score"],
        (_MIN_VISIBLE_SCORE, _MAX_SCORE),
        _SURFACE_COLOURS,
        hide_low=True,
    )
    surface_viewer = build_surface_viewer(cortex, [score_map], cortex.parcellations)
    measures = {name: value for name, value in summary["measures"].items() if name != "clusters"}
    return render_page(
        summary,
        _TITLE,
        [
            Section("Overview", overview),
            Section(
                "Explore",
                [viewer(view.at(clusters[0].centre), [*scans, score_layer, *outlines])],
            ),
            Section(
                "Scores on the surface", [replace(surface_viewer, initial_side=clusters[0].side)]
            ),
            *(
                _build_cluster_section(cluster, ranks, scans, template_layer, reflection)
                for cluster in clusters
            ),
            Section("Curvilinear reformatting", _draw_curvilinear_reformatting(cortex, marked)),
        ],
        highlights=[
            Highlight("Marked clusters", str(marked_count)),
            Highlight(
                "Strongest" if marked_count else "Strongest, not marked",
                f"{clusters[0].side} {clusters[0].lobe}",
            ),
        ],
        measures=list(build_record_tables(measures)),
    )


def _build_flair_layer(cortex: Cortex, t1_layer: Scan, flair: Volume) -> Scan:
    """Return the FLAIR within the brain mask, which excludes the face."""
    mask = cortex.brain.mask
    values = np.where(mask.data, np.nan_to_num(resample(flair, onto=mask.grid).data), np.nan)
    low, high = np.nanpercentile(values, (0.1, _FLAIR_WINDOW_PERCENTILE))
    window = float(low), float(low + _FLAIR_WINDOW_FACTOR * (high - low))
    volume = mask.with_data(np.nan_to_num(values, nan=low))
    return replace(t1_layer, name="FLAIR", volume=volume, window=window)


def _format_point(point: Sequence[float]) -> str:
    return ",\N{NO-BREAK SPACE}".join(str(round(value)) for value in point)


def draw_detection_overview(
    cortex: Cortex, clusters: Sequence[Cluster], ranks: Volume
) -> list[Figure]:
    """Draw slices through each marked cluster, or else through the strongest candidate."""
    if not clusters:
        return draw_cortex_overview(cortex)
    background, marked_count = build_brain_layer(cortex), sum(item.marked for item in clusters)
    view = View.around(background.extent())
    layers = [background, *_build_outlines(background, ranks, marked_count)]
    return [
        three_planes(
            view.at(cluster.centre),
            layers,
            f"{_format_cluster_name(cluster)}, {'marked' if cluster.marked else 'not marked'}. "
            "This is where to look first, and not a diagnosis",
        )
        for cluster in clusters[: max(marked_count, 1)]
    ]


def _build_outlines(background: Scan, ranks: Volume, marked_count: int) -> list[Outline]:
    marked = ranks.with_data((ranks.data > 0) & (ranks.data <= marked_count))
    return [
        Outline.of(marked, "Marked clusters", background, PALETTE[2]),
        Outline.of(
            ranks.with_data(ranks.data > marked_count), "Other candidates", background, PALETTE[1]
        ),
    ]


def _format_cluster_name(cluster: Cluster) -> str:
    return f"{cluster.rank}. {cluster.side.capitalize()} {cluster.lobe}"


def _format_mark(cluster: Cluster) -> str:
    mark, percent = "yes" if cluster.marked else "no", cluster.stability_percent
    return mark if percent is None else f"{mark} ({percent:.0f}%)"


def _build_jump_cell(cluster: Cluster) -> Jump:
    return Jump(_format_point(cluster.centre), cluster.centre)


def _build_cluster_table(clusters: Sequence[Cluster], control_count: int) -> Table:
    header = (
        "Candidate",
        "Marked (stability)",
        "Region",
        "Scanner RAS (mm)",
        "MNI (mm)",
        "Volume (mL)",
        "Strength",
        "Controls with an equal or stronger cluster",
        "Features",
    )
    return Table(
        header,
        [
            (
                _format_cluster_name(cluster),
                _format_mark(cluster),
                cluster.region,
                _build_jump_cell(cluster),
                _format_point(cluster.mni_centre),
                f"{cluster.volume_ml:.1f}",
                f"{cluster.strength:.1f}",
                f"{cluster.healthy_percent * control_count / 100:.0f} of {control_count}",
                cluster.features,
            )
            for cluster in clusters
        ],
    )


def _build_cluster_section(
    cluster: Cluster,
    ranks: Volume,
    scans: Sequence[Scan],
    template: Scan | None,
    reflection: Affine,
) -> Section:
    mask, colour = ranks.with_data(ranks.data == cluster.rank), PALETTE[2 if cluster.marked else 1]
    points = mask.grid.to_world(np.argwhere(mask.data))
    # The centroid of a curved cluster can lie outside it.
    centre = points[np.linalg.norm(points - cluster.centre, axis=1).argmin()]
    half_width = max(_MIN_DETAIL_HALF_WIDTH_MM, np.abs(points - centre).max() + _DETAIL_MARGIN_MM)
    outline = Outline.of(mask, f"Cluster {cluster.rank}", scans[0], colour)
    other_side = "right" if cluster.side == "left" else "left"
    columns = [
        *(Column(f"{scan.name}, {cluster.side}", [scan, outline]) for scan in scans),
        *(Column(f"{scan.name}, {other_side} mirrored", [scan], reflection) for scan in scans),
        *([Column("Healthy template", [template, outline])] if template else []),
    ]
    figure = draw_comparison(
        View(centre - half_width, centre + half_width, centre),
        columns,
        [LegendEntry(outline.name, outline.colours)],
        _DETAIL_PIXELS,
    )
    caption = f"{cluster.region}, MNI {_format_point(cluster.mni_centre)}"
    return Section(
        _format_cluster_name(cluster) + (", marked" if cluster.marked else ""),
        [
            Table((), [("Show in the viewer", _build_jump_cell(cluster))]),
            replace(figure, caption=caption),
        ],
    )


def _draw_curvilinear_reformatting(cortex: Cortex, marked: Volume) -> list[Block]:
    """Draw the T1 on surfaces at constant depths below the brain's smoothed envelope."""
    coarse = downsample_volume(cortex.tissue.scale, _ENVELOPE_SPACING_MM)
    padded_mask = Volume(
        np.pad(coarse.data > _ENVELOPE_THRESHOLD, _PADDING_VOXELS),
        coarse.grid.pad_by_margin(_PADDING_MM),
    )
    depth = gaussian_filter_mm(
        padded_mask.with_data(
            compute_depth_map(
                erode_mask(dilate_mask(padded_mask, _ENVELOPE_CLOSING_MM), _ENVELOPE_CLOSING_MM)
            )
        ),
        _ENVELOPE_SIGMA_MM,
    )
    figures: list[Block] = []
    for depth_mm in _REFORMATTING_DEPTHS_MM:
        mesh = extract_isosurface(depth.with_data(depth.data - 1 - depth_mm))
        intensities = sample_volume(cortex.brain.image, mesh.vertices)
        grey = 255 * np.clip((intensities - _WINDOW_LOW) / _WINDOW_WIDTH, 0, 1)[:, None]
        opacity = _CLUSTER_OPACITY * sample_volume(marked, mesh.vertices)[:, None]
        colours: Array = grey * (1 - opacity) + opacity * PALETTE[2]
        oriented_mesh = mesh.apply_transform(cortex.brain.to_template.linear)
        pictures = [
            Picture.of(render_surface(oriented_mesh, colours, name, _PIXELS_PER_MM), f"from {name}")
            for name in VIEW_AXES
        ]
        caption = f"{depth_mm} mm deep, seen from the left, the right, above and below"
        figures.append(Figure(pictures, caption, [LegendEntry("Marked clusters", PALETTE[2:3])], 4))
    return figures
