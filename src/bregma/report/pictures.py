"""World-axis slices of any grid, by default with the patient's left on the left."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

from bregma.compute import Array, kernel, parallel_map
from bregma.geometry import Grid
from bregma.geometry.filters import gaussian_filter_voxels
from bregma.report.blocks import Figure, LegendEntry, Picture
from bregma.report.layers import BACKDROP, GREY, Colour, Layer, Scan, render_layers

Plane = Literal["axial", "coronal", "sagittal"]

# Each plane's (horizontal, vertical, normal) world axes.
_PLANES: dict[Plane, tuple[int, int, int]] = {
    "axial": (0, 1, 2),
    "coronal": (0, 2, 1),
    "sagittal": (1, 2, 0),
}
_AXIS_LABELS = ("LR", "PA", "IS")
_MARGIN_FRACTION = 0.09
_MIN_MARGIN_MM = 2
_PARASAGITTAL_OFFSET_FRACTION = 0.07
_MIN_SLICE_SHAPE = (8, 8, 1)
_SERIES_FRACTION_RANGE = (0.2, 0.82)
# Lines are thickened by adding a blurred copy.
_LINE_BLUR_GAIN = 1.1
_LINE_SIGMA_PIXELS = (0.6, 0.6, 0)

_load_font = cache(ImageFont.load_default)


@dataclass(frozen=True, eq=False)
class View:
    """A box in the fixed space from `low` to `high`, whose slice planes intersect at `centre`."""

    low: Array
    high: Array
    centre: Array

    @classmethod
    def around(cls, points: Array) -> "View":
        """Return the padded bounding box of (n, 3) `points` in RAS mm, sliced at their mean."""
        low, high = points.min(axis=0), points.max(axis=0)
        margin = max(_MARGIN_FRACTION * (high - low).max(), _MIN_MARGIN_MM)
        return cls(low - margin, high + margin, points.mean(axis=0))

    def at(self, point: ArrayLike) -> "View":
        """Return the same box, sliced at `point` in RAS mm."""
        return replace(self, centre=np.asarray(point, dtype=float))

    def offset_from_midline(self) -> "View":
        """Shift the sagittal plane to the right, out of the interhemispheric fissure."""
        return self.at(
            self.centre + _PARASAGITTAL_OFFSET_FRACTION * (self.high - self.low) * (1, 0, 0)
        )

    def build_slice_grid(self, plane: Plane, pixels: int) -> Grid:
        """Return a (columns, rows, 1) grid from the top left, with `pixels` on the longest axis."""
        horizontal_axis, vertical_axis, normal_axis = _PLANES[plane]
        size, centre = self.high - self.low, (self.low + self.high) / 2
        centre[normal_axis] = self.centre[normal_axis]
        spacing = size.max() / pixels
        shape = np.maximum(
            np.round(np.array([size[horizontal_axis], size[vertical_axis], 0]) / spacing),
            _MIN_SLICE_SHAPE,
        )
        return Grid.from_centre(
            shape,
            np.eye(3)[:, (horizontal_axis, vertical_axis, normal_axis)]
            * (spacing, -spacing, spacing),
            centre,
        )


def draw_slice(view: View, plane: Plane, layers: Sequence[Layer], pixels: int = 520) -> Image.Image:
    """Composite `layers` from the bottom up, and add orientation and position labels."""
    grid = view.build_slice_grid(plane, pixels)
    return _label_slice(_composite_stacks(grid, [layers])[0], grid, pixels)


def draw_switchable_slice(grid: Grid, layers: Sequence[Layer], description: str) -> Picture:
    """Draw a slice in both conventions, each with its own labels. A sagittal one has only one."""
    (colours,), pixels = _composite_stacks(grid, [layers]), max(grid.shape)
    picture = Picture.of(_label_slice(colours, grid, pixels), description)
    if _get_direction_labels(grid.affine[:3, 0]) not in ("LR", "RL"):
        return picture
    flip = np.diag([-1.0, 1, 1, 1])
    flip[0, 3] = grid.shape[0] - 1
    flipped = _label_slice(colours[:, ::-1], Grid(grid.shape, grid.affine @ flip), pixels)
    return replace(picture, radiological_source=Picture.of(flipped, description).source)


def _composite_stacks(grid: Grid, stacks: Collection[Sequence[Layer]]) -> list[Array]:
    """Return the (rows, columns, 3) uint8 colours of the slice `grid` for each stack of layers."""
    rendered = render_layers(chain.from_iterable(stacks), grid)
    return [_composite_layers(grid, layers, rendered) for layers in stacks]


def _composite_layers(
    grid: Grid, layers: Sequence[Layer], rendered: Mapping[Layer, tuple[Array, Array]]
) -> Array:
    canvas = np.tile(np.array(BACKDROP, np.float32), grid.size).reshape(*grid.shape, 3)
    for layer in layers:
        level, opacity = rendered[layer]
        if layer.kind == "line":
            opacity = np.minimum(
                opacity + _LINE_BLUR_GAIN * gaussian_filter_voxels(opacity, _LINE_SIGMA_PIXELS),
                opacity.max(),
            )
        levels, opacities = (np.array(values, np.float32).ravel() for values in (level, opacity))
        _blend_colours(levels, opacities, _build_colour_table(layer.colours), canvas.reshape(-1, 3))
    return canvas[:, :, 0].round().astype(np.uint8).transpose(1, 0, 2)


@kernel
def _blend_colours(levels: Array, opacities: Array, table: Array, canvas: Array) -> None:
    for n in range(len(canvas)):
        if opacities[n] > 0:
            row = min(max(int(levels[n] * 255 + 0.5), 0), 255)
            for channel in range(3):
                canvas[n, channel] += opacities[n] * (table[row, channel] - canvas[n, channel])


def _get_direction_labels(direction: Array) -> str:
    """Return the anatomical letters at the start and the end of a RAS `direction`."""
    axis = np.abs(direction).argmax()
    return _AXIS_LABELS[axis][:: 1 if direction[axis] > 0 else -1]


def _label_slice(colours: Array, grid: Grid, pixels: int) -> Image.Image:
    """Add labels that are computed from the sampled `grid`, so they follow any flip of it."""
    image, normal_axis = Image.fromarray(colours), int(np.abs(grid.affine[:3, 2]).argmax())
    left, right, top, bottom = (
        letter for axis in (0, 1) for letter in _get_direction_labels(grid.affine[:3, axis])
    )
    width, height, font_size = image.width, image.height, max(pixels // 24, 19)
    drawing, large_font, small_font = (
        ImageDraw.Draw(image),
        *(_load_font(font_size * scale) for scale in (1, 0.7)),
    )
    position = f"{'xyz'[normal_axis]} = {round(grid.centre[normal_axis])} mm"
    for text, location, anchor, font, grey_level in (
        (left, (5, height / 2), "lm", large_font, 255),
        (right, (width - 5, height / 2), "rm", large_font, 255),
        (top, (width / 2, 5), "mt", small_font, 190),
        (bottom, (width / 2, height - 5), "mb", small_font, 190),
        (position, (5, height - 5), "lb", small_font, 190),
    ):
        drawing.rectangle(drawing.textbbox(location, text, font, anchor), BACKDROP)
        drawing.text(location, text, (grey_level,) * 3, font, anchor)
    return image


def three_planes(
    view: View, layers: Sequence[Layer], caption: str = "", pixels: int = 520
) -> Figure:
    """Draw axial, coronal and sagittal slices through the centre of a view.

    Args:
        view: The region to draw.
        layers: The layers, starting with the background.
        caption: The figure's caption.
        pixels: The number of pixels along the longest axis of `view`.

    Returns:
        The figure, with a legend entry for each coloured layer.
    """
    return draw_three_plane_figures(view, {caption: layers}, pixels)[0]


def draw_three_plane_figures(
    view: View, stacks: Mapping[str, Sequence[Layer]], pixels: int = 520
) -> list[Figure]:
    """Return `three_planes` for each caption's layers, rendering a layer that they share once."""

    def draw_pictures(plane: Plane) -> list[Picture]:
        grid = view.build_slice_grid(plane, pixels)
        images = _composite_stacks(grid, stacks.values())
        return [
            Picture.of(_label_slice(colours, grid, pixels), _describe_slice(plane, layers))
            for colours, layers in zip(images, stacks.values(), strict=True)
        ]

    rows = zip(*parallel_map(draw_pictures, _PLANES), strict=True)
    return [
        _build_figure(list(pictures), layers, caption, 3)
        for pictures, (caption, layers) in zip(rows, stacks.items(), strict=True)
    ]


def draw_slice_series(
    view: View,
    layers: Sequence[Layer],
    caption: str = "",
    *,
    plane: Plane = "axial",
    count: int = 10,
    pixels: int = 340,
    switchable: bool = False,
) -> Figure:
    """Draw `count` parallel slices at equal intervals through `view`, in rows of five.

    With `switchable`, the reader can select the radiological convention.
    """
    normal = np.eye(3)[_PLANES[plane][2]]
    fractions = np.linspace(*_SERIES_FRACTION_RANGE, count)
    points = (view.low + fraction * normal * (view.high - view.low) for fraction in fractions)
    description = _describe_slice(plane, layers)

    def draw_picture(slice_view: View) -> Picture:
        if switchable:
            grid = slice_view.build_slice_grid(plane, pixels)
            return draw_switchable_slice(grid, layers, description)
        return Picture.of(draw_slice(slice_view, plane, layers, pixels), description)

    return _build_figure(parallel_map(draw_picture, map(view.at, points)), layers, caption, 5)


def _describe_slice(plane: Plane, layers: Sequence[Layer]) -> str:
    return f"{plane} slice: {', '.join(layer.name for layer in layers)}"


def _build_figure(
    pictures: Sequence[Picture], layers: Sequence[Layer], caption: str, per_row: int
) -> Figure:
    for layer in layers:
        if isinstance(layer, Scan) and layer.defacing.visible.data.max() <= 0.5:
            caption += f" ({layer.name} is hidden: its head could not be segmented for defacing)"
    legend = [
        LegendEntry(layer.format_legend(), layer.colours)
        for layer in layers
        if layer.colours != GREY
    ]
    return Figure(pictures, caption, legend, per_row)


def apply_colour_map(level: Array, colours: Sequence[Colour]) -> Array:
    """Map levels in [0, 1] to (..., 3) RGB values by linear interpolation of `colours`."""
    return np.asarray(_build_colour_table(colours)[(level * 255 + 0.5).astype(np.uint8)])


def _build_colour_table(colours: Sequence[Colour]) -> Array:
    stops, levels = np.linspace(0, 1, len(colours)), np.linspace(0, 1, 256)
    channels = [np.interp(levels, stops, channel) for channel in np.transpose(colours)]
    return np.stack(channels, 1, dtype=np.float32)
