"""The report of `cortex`: surface contours on slices, and surface renderings."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bregma.compute import Array, run_concurrently
from bregma.cortex.hemisphere import Hemisphere
from bregma.cortex.parcellation import Parcellation
from bregma.cortex.reconstruction import Cortex
from bregma.cortex.surfaces import get_side_name
from bregma.geometry import Grid, Mesh
from bregma.report.blocks import Figure, Highlight, LegendEntry, Picture, Section
from bregma.report.layers import PALETTE, SPECTRUM, Colour, Layer, Scan
from bregma.report.page import Summary, render_page
from bregma.report.pictures import View, apply_colour_map, draw_slice_series, three_planes
from bregma.report.surface_view import render_surface
from bregma.report.surface_viewer import ScalarMap, build_surface_viewer
from bregma.report.viewer import viewer

_THICKNESS_RANGE_MM = (1, 4)
_SULCAL_DEPTH_SPAN = 12
_CONTOUR_OPACITY = 0.85
_SAMPLES_PER_SEGMENT = 10
_MEDIAL_WALL_GREY = 60.0
_SULCAL_DEPTH_COLOURS: tuple[Colour, ...] = ((245, 245, 245), (90, 90, 90))


@dataclass(frozen=True, eq=False)
class MeshContour(Layer):
    """The intersection of meshes with a slice; on a 3D grid, the voxels that contain vertices."""

    name: str
    meshes: Sequence[Mesh]
    colours: tuple[Colour, ...]
    kind = "line"

    def render_on_grid(self, grid: Grid) -> tuple[Array, Array]:
        opacity = np.zeros(grid.shape, np.float32)
        for mesh in self.meshes:
            points = (
                _compute_plane_intersections(mesh, grid) if grid.shape[2] == 1 else mesh.vertices
            )
            voxels = np.rint(grid.to_index(points)).astype(int)
            opacity[tuple(voxels[((voxels >= 0) & (voxels < grid.shape)).all(axis=1)].T)] = (
                _CONTOUR_OPACITY
            )
        return np.ones_like(opacity), opacity


def _compute_plane_intersections(mesh: Mesh, grid: Grid) -> Array:
    """Sample the segments where the faces intersect the plane whose third index is 0."""
    heights = mesh.vertices @ grid.inverse_affine[2, :3] + grid.inverse_affine[2, 3]
    is_above = heights > 0
    first, second, third = is_above.take(mesh.faces).T
    faces = mesh.faces[(first != second) | (first != third)]
    start, end = faces.ravel(), np.roll(faces, -1, axis=1).ravel()
    is_crossing = is_above[start] != is_above[end]
    start, end = start[is_crossing], end[is_crossing]
    fractions = (heights[start] / (heights[start] - heights[end]))[:, None]
    crossings = mesh.vertices[start] + fractions * (mesh.vertices[end] - mesh.vertices[start])
    segments = crossings.reshape(-1, 2, 3)
    return np.linspace(segments[:, 0], segments[:, 1], _SAMPLES_PER_SEGMENT).reshape(-1, 3)


def build_brain_layer(cortex: Cortex) -> Scan:
    """Return a layer of the skull-stripped T1 in which the whole brain is visible."""
    return Scan.of(cortex.brain.image, "T1").include_brain_masks(cortex.brain.mask)


def render_cortex_page(
    summary: Summary, cortex: Cortex, regions: Sequence[Parcellation] | None = None
) -> str:
    """Render the surface contours, the cortical thickness and the sulcal depth."""
    background, hemispheres = build_brain_layer(cortex), cortex.hemispheres
    view = View.around(background.extent()).offset_from_midline()
    if not hemispheres:
        return render_page(
            summary, "Cortex", [Section("Extracted brain", [three_planes(view, [background])])]
        )
    layers = _build_contour_layers(background, hemispheres)
    depth_colours = [
        apply_colour_map(
            np.clip(hemisphere.depth / _SULCAL_DEPTH_SPAN + 0.5, 0, 1), _SULCAL_DEPTH_COLOURS
        )
        for hemisphere in hemispheres
    ]
    depth_key = LegendEntry(
        "Sulcal depth, from gyral crowns to sulcal fundi", _SULCAL_DEPTH_COLOURS
    )
    thickness_map = ScalarMap(
        "Thickness",
        [hemisphere.thickness for hemisphere in hemispheres],
        _THICKNESS_RANGE_MM,
        SPECTRUM,
        "mm",
    )
    view_3d, viewer_block, thickness_figure, depth_figure, *slices = run_concurrently(
        lambda: build_surface_viewer(cortex, [thickness_map], regions or cortex.parcellations),
        lambda: viewer(view, layers),
        lambda: _draw_thickness_figure(cortex),
        lambda: draw_surface_figure(cortex, "white", depth_colours, depth_key),
        lambda: three_planes(view, layers, pixels=700),
        lambda: draw_slice_series(view, layers, plane="coronal", pixels=520),
    )
    return render_page(
        summary,
        "Cortex",
        [
            Section("Surfaces on the scan", slices),
            Section("Surfaces", [thickness_figure, depth_figure, view_3d]),
            Section("Explore", [viewer_block]),
        ],
        highlights=[
            Highlight(
                f"Thickness, {get_side_name(hemisphere.side)}", quality.median_thickness_mm, "mm"
            )
            for hemisphere, quality in zip(hemispheres, cortex.qualities, strict=True)
        ],
    )


def draw_cortex_overview(cortex: Cortex) -> list[Figure]:
    """Draw the surface contours and the cortical thickness, or only the brain without surfaces."""
    background = build_brain_layer(cortex)
    view = View.around(background.extent()).offset_from_midline()
    if not cortex.hemispheres:
        return [three_planes(view, [background], "Extracted brain")]
    layers = _build_contour_layers(background, cortex.hemispheres)
    return [three_planes(view, layers, "Surfaces on the scan"), _draw_thickness_figure(cortex)]


def _build_contour_layers(background: Scan, hemispheres: Sequence[Hemisphere]) -> list[Layer]:
    return [
        background,
        MeshContour(
            "White surface", [hemisphere.white for hemisphere in hemispheres], PALETTE[1:2]
        ),
        MeshContour("Pial surface", [hemisphere.pial for hemisphere in hemispheres], PALETTE[:1]),
    ]


def _draw_thickness_figure(cortex: Cortex) -> Figure:
    low, high = _THICKNESS_RANGE_MM
    return draw_surface_figure(
        cortex,
        "pial",
        [
            apply_colour_map(np.clip((hemisphere.thickness - low) / (high - low), 0, 1), SPECTRUM)
            for hemisphere in cortex.hemispheres
        ],
        LegendEntry(f"Thickness, {low} to {high} mm", SPECTRUM),
    )


def draw_surface_figure(
    cortex: Cortex, surface: str, colours: Sequence[Array], legend_entry: LegendEntry
) -> Figure:
    """Draw lateral and medial views of each hemisphere's `surface` in template orientation."""

    def draw_hemisphere(hemisphere: Hemisphere, vertex_colours: Array) -> list[Picture]:
        mesh, side = (
            getattr(hemisphere, surface).apply_transform(cortex.brain.to_template.linear),
            get_side_name(hemisphere.side),
        )
        vertex_colours = np.where(hemisphere.cortex[:, None], vertex_colours, _MEDIAL_WALL_GREY)
        views = {"lateral": side, "medial": "right" if side == "left" else "left"}
        return [
            Picture.of(
                render_surface(mesh, vertex_colours, view), f"{side} hemisphere, {name} view"
            )
            for name, view in views.items()
        ]

    pictures = [
        picture
        for pair in zip(cortex.hemispheres, colours, strict=True)
        for picture in draw_hemisphere(*pair)
    ]
    caption = f"Lateral and medial views of the left {surface} surface, then of the right"
    return Figure(pictures, caption, [legend_entry], per_row=4)
