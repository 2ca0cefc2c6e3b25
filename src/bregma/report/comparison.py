"""Slices of several scans side by side, each beside the mirrored opposite hemisphere."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bregma.compute import parallel_map
from bregma.geometry import IDENTITY, Affine, Grid
from bregma.report.blocks import Figure, LegendEntry, Picture
from bregma.report.layers import Layer
from bregma.report.pictures import Plane, View, draw_switchable_slice

_PLANES: tuple[Plane, ...] = ("axial", "coronal", "sagittal")


@dataclass(frozen=True)
class Column:
    """A titled stack of layers, which is sampled through `reflection`."""

    title: str
    layers: Sequence[Layer]
    reflection: Affine = IDENTITY


def compute_midline_reflection(to_template: Affine) -> Affine:
    """Return the rigid reflection in the plane that `to_template` maps to x = 0."""
    plane = to_template.matrix[0] / np.linalg.norm(to_template.matrix[0, :3])
    return Affine(np.eye(4) - 2 * np.outer([*plane[:3], 0], plane))


def draw_comparison(
    view: View, columns: Sequence[Column], keys: Sequence[LegendEntry], pixels: int
) -> Figure:
    """Draw one row for each plane through the centre of `view`."""

    def draw_picture(cell: tuple[Plane, Column]) -> Picture:
        plane, column = cell
        grid = view.build_slice_grid(plane, pixels)
        grid = Grid(grid.shape, column.reflection.matrix @ grid.affine)
        return draw_switchable_slice(grid, column.layers, f"{plane} slice: {column.title}")

    pictures = parallel_map(draw_picture, [(plane, item) for plane in _PLANES for item in columns])
    return Figure(pictures, "", keys, len(columns), [column.title for column in columns])
