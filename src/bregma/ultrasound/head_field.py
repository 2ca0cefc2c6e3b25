"""Dense fields over the whole head, evaluated only where the brain shift isn't rigid."""

from dataclasses import dataclass

import numpy as np

from bregma.compute import Array
from bregma.geometry import Grid, Transform, Volume, Warp, resample
from bregma.geometry.grid import Box
from bregma.measure.jacobian import compute_jacobian_statistics

_SPACING_MM = 1.0
_SWEEP_MARGIN_MM = 5.0
_SAMPLE_SPACING_MM, _BOX_MARGIN_MM = 4.0, 6.0  # The margin covers what lies between samples.


@dataclass(frozen=True)
class HeadField:
    """A field on `grid` that equals its linear part outside `box`, and `local` inside it.

    `local` is 0 on the faces of the box that lie within `grid`, so it is valid beyond them too.
    """

    local: Warp
    grid: Grid
    box: Box

    @classmethod
    def from_transform(
        cls, transform: Transform, support: Array, mri_grid: Grid, sweep_points: Array
    ) -> "HeadField":
        """Sample `transform` at 1 mm along the axes of `mri_grid`, over it and `sweep_points`.

        `transform` must be linear outside the convex hull of the (n, 3) points `support`.
        """
        axes = mri_grid.affine[:3, :3] / mri_grid.spacing
        sweep_grid = Grid.from_points(sweep_points, _SPACING_MM, _SWEEP_MARGIN_MM, axes)
        corners = np.vstack([mri_grid.corners, sweep_grid.corners])
        grid = Grid.from_points(corners, _SPACING_MM, _SPACING_MM, axes)
        box = grid.find_enclosing_box(support)
        return cls(transform.to_warp(grid.crop_to_box(box)), grid, box)

    def to_warp(self) -> Warp:
        """Return the field on the whole of `grid`."""
        vectors = np.zeros((*self.grid.shape, 3), np.float32)
        vectors[self.box] = self.local.vectors
        return Warp(vectors, self.grid, self.local.base)

    def compute_folding_percent(self) -> float:
        """Return the percentage of `grid` in which the field folds."""
        local_percent = compute_jacobian_statistics(self.local).folding_percent
        return local_percent * self.local.grid.size / self.grid.size

    def resample_mri(self, mri: Volume, onto: Grid) -> Volume:
        """Resample `mri` onto its own grid under the inverse of the linear part, `onto`.

        Voxels outside the box therefore keep their values.
        """
        data = mri.data.astype(np.float64 if mri.intensity_offset else np.float32)
        if mri.data.dtype.kind == "f":
            data[~np.isfinite(data)] = mri.intensity_offset
        box = onto.find_enclosing_box(self.local.grid.corners)
        data[box] = resample(
            mri.crop_to_box(box), self.local, onto=onto.crop_to_box(box), antialias=False
        ).data
        return Volume(data, onto, provenance=mri.provenance)


def crop_to_field_of_view(mri: Volume, transform: Transform, grid: Grid) -> Volume:
    """Return the part of `mri` that `transform` maps `grid` to, or all of it if that is empty."""
    box = find_mapped_box(mri.grid, transform, grid)
    return mri.crop_to_box(box) if mri.data[box].size else mri


def find_mapped_box(grid: Grid, transform: Transform, source: Grid) -> Box:
    """Return the box of `grid` that holds the image of the grid `source` under `transform`."""
    sparse = source.with_spacing(np.minimum(_SAMPLE_SPACING_MM, source.spacing * source.shape))
    points = transform(sparse.compute_points().reshape(-1, 3))
    return grid.find_enclosing_box(points, _BOX_MARGIN_MM)
