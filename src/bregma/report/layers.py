"""Image layers for figures and the viewer, each of which can be sampled in the fixed space.

A scan enters a report only as a `Scan`, which is defaced.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from math import prod
from typing import ClassVar, Self

import numpy as np

from bregma.compute import Array, parallel_map
from bregma.geometry import IDENTITY, Grid, Transform, Volume, sample_volume
from bregma.geometry.filters import downsample_volume, gaussian_filter_mm, gaussian_filter_voxels
from bregma.geometry.morphology import dilate_mask
from bregma.measure.shape import extract_boundary, extract_interior
from bregma.report.faces import DefacingMasks, compute_defacing_masks, include_brain_mask

Colour = tuple[int, int, int]

# These colours are distinguishable with colour vision deficiency, and visible on grey.
PALETTE: tuple[Colour, ...] = (
    (255, 176, 0),
    (0, 190, 255),
    (255, 80, 170),
    (0, 220, 130),
    (250, 245, 100),
    (170, 140, 255),
)
# The background colour distinguishes defaced or missing voxels from dark anatomy.
BACKDROP: Colour = (30, 38, 54)
GREY: tuple[Colour, ...] = ((0, 0, 0), (255, 255, 255))
WARM: tuple[Colour, ...] = ((0, 0, 0), (190, 70, 0), (255, 180, 40), (255, 255, 220))
SPECTRUM: tuple[Colour, ...] = ((50, 30, 130), (30, 130, 170), (70, 195, 110), (255, 230, 40))

_MISSING = np.float32(np.nan)
_MIN_SPACING_MM = 0.5
_MAX_VOXEL_COUNT = 20e6
# The remaining constants affect only the display, and are heuristic.
_MASK_SIGMA_MM = 2.0
_VISIBILITY_RAMP_SLOPE = 5
_OVERLAY_OPACITY_GAIN = 2.5
_FULL_VISIBILITY = 0.9
_MIN_EDGE_SIGMA_VOXELS = 0.7
_EDGE_SIGMA_RATIO = 1.5
# An edge's squared gradient must exceed a percentile, and a fraction of the near-maximum.
_EDGE_PERCENTILE = 55
_EDGE_PEAK_FRACTION, _EDGE_PEAK_PERCENTILE = 0.06, 98
_GRID_LINE_OPACITY = 0.8
_GRID_LINE_RADIUS_PIXELS = 1.2
_WINDOW_SAMPLE_COUNT = 200_000
_WINDOW_PERCENTILES = (1, 98.5)
_WINDOW_WIDTH_FACTOR = 1.2


class Layer(ABC):
    """A drawable layer, whose `colours` are its colour map from level 0 to level 1."""

    name: str
    colours: tuple[Colour, ...]
    kind: ClassVar[str]

    @abstractmethod
    def render_on_grid(self, grid: Grid) -> tuple[Array, Array]:
        """Return each voxel's level and opacity in [0, 1]. A slice is a grid one voxel thick."""

    def format_legend(self) -> str:
        """Return the layer's label in a legend."""
        return self.name


@dataclass(frozen=True, eq=False)
class Scan(Layer):
    """A defaced image, which is sampled from the fixed space through `transform`."""

    name: str
    volume: Volume
    defacing: DefacingMasks
    window: tuple[float, float]
    transform: Transform = IDENTITY
    colours: tuple[Colour, ...] = GREY
    opacity: float = 1.0
    kind = "scan"

    @classmethod
    def of(cls, volume: Volume, name: str, *, local: bool = False) -> Self:
        """Downsample, deface and window a scan in its own space.

        Args:
            volume: The scan.
            name: The layer's name in captions and the viewer.
            local: Whether the scan is an ultrasound sweep, or an MRI cropped to one. Such a scan is
                not defaced if it is too small to contain a face.

        Returns:
            The layer, with the identity transform.
        """
        downsampled = _downsample_for_display(volume)
        defacing = compute_defacing_masks(downsampled, local=local)
        window = _compute_display_window(downsampled, defacing)
        if local and defacing.visible.data.all():
            # Zero means missing data in a local scan, so its boundary must not become an edge.
            downsampled = _downsample_for_display(
                volume.with_data(np.where(volume.data, volume.data, _MISSING))
            )
        return cls(name, downsampled, defacing, window)

    def with_transform(self, transform: Transform) -> Self:
        """Return this layer as the moving scan of `transform`."""
        return replace(self, transform=transform)

    def include_brain_masks(self, *masks: Volume) -> Self:
        """Return a copy in which any plausible brain `masks`, in the scan's space, are visible."""
        return replace(self, defacing=reduce(include_brain_mask, masks, self.defacing))

    def restrict_to_mask(self, mask: Volume, margin: float = 0.0) -> Self:
        """Return a copy that hides voxels over `margin` mm from `mask`, in the scan's space."""
        visible = self.defacing.visible
        dilated = dilate_mask(
            visible.with_data(sample_volume(mask.as_mask(), visible.grid.compute_points()) > 0.5),
            margin,
        )
        visible = visible.with_data(
            np.minimum(visible.data, gaussian_filter_mm(dilated, _MASK_SIGMA_MM).data)
        )
        return replace(self, defacing=replace(self.defacing, visible=visible))

    def with_warm_colours(self, opacity: float = 0.6) -> Self:
        """Return a translucent copy with a warm colour map, to overlay on a greyscale scan."""
        return replace(self, colours=WARM, opacity=opacity)

    def is_visible(self, points: Array) -> Array:
        """Return whether each of the (..., 3) `points` in the scan's space survives defacing."""
        return sample_volume(self.defacing.visible, points) > 0.5

    def extent(self) -> Array:
        """Return (n, 3) points in the fixed space that cover the visible part of the head."""
        visible, head = self.defacing.visible, self.defacing.head
        indices = np.argwhere((visible.data > 0.5) & head.data)
        points = visible.grid.to_world(indices) if len(indices) else visible.grid.corners
        return self.transform.linear.inverse()(points)

    def render_on_grid(self, grid: Grid) -> tuple[Array, Array]:
        points, visible = self.transform(grid.compute_points()), self.defacing.visible
        level = sample_volume(self.volume, points, fill=np.nan)
        visibility = np.isfinite(level).astype(np.float32)
        if visible.data.min() < 1:
            visibility *= np.clip(
                _VISIBILITY_RAMP_SLOPE * (sample_volume(visible, points) - 0.5), 0, 1
            )
        level = _apply_window(level, *self.window) * (visibility > 0)
        intensity_opacity = np.minimum(_OVERLAY_OPACITY_GAIN * level, 1) if self.opacity < 1 else 1
        return level, visibility * self.opacity * intensity_opacity


@dataclass(frozen=True, eq=False)
class Edges(Layer):
    """A scan's strongest edges, as zero crossings of a difference of Gaussians."""

    name: str
    scan: Scan
    colours: tuple[Colour, ...] = PALETTE[:1]
    scale_mm: float = 1.3
    kind = "line"

    def render_on_grid(self, grid: Grid) -> tuple[Array, Array]:
        return render_layers([self], grid)[self]

    def _detect_edges(self, grid: Grid, level: Array, opacity: Array) -> tuple[Array, Array]:
        """Render the edges, given the `level` and `opacity` of the scan on `grid`."""
        visible = opacity > _FULL_VISIBILITY
        sigma = np.maximum(self.scale_mm / grid.spacing, _MIN_EDGE_SIGMA_VOXELS)
        # Normalised convolution prevents an edge at the boundary of the defaced region.
        fine, coarse = (
            gaussian_filter_voxels(level * visible, scale)
            / np.maximum(gaussian_filter_voxels(visible, scale), 1e-3)
            for scale in (sigma, _EDGE_SIGMA_RATIO * sigma)
        )
        is_crossing = extract_boundary(fine > coarse, border_value=True) & extract_interior(
            visible, border_value=True
        )
        if not is_crossing.any():
            return _render_line(is_crossing)
        indices = np.flatnonzero(is_crossing)
        strength = _compute_squared_gradient(fine, indices)
        threshold = max(
            np.percentile(strength, _EDGE_PERCENTILE),
            _EDGE_PEAK_FRACTION * np.percentile(strength, _EDGE_PEAK_PERCENTILE),
        )
        is_crossing.flat[indices] = strength > threshold
        return _render_line(is_crossing)


@dataclass(frozen=True, eq=False)
class Outline(Layer):
    """The contour of a mask that lies in the space of `scan`."""

    name: str
    mask: Volume
    scan: Scan
    colours: tuple[Colour, ...]
    traces_skin: bool
    kind = "line"

    @classmethod
    def of(cls, mask: Volume, name: str, scan: Scan, colour: Colour = PALETTE[0]) -> Self:
        """Build the contour of a mask, which is defaced like `scan` if it follows the skin.

        Args:
            mask: The mask, in the world coordinates of `scan`.
            name: The layer's name in legends and the viewer.
            scan: The layer whose transform and defacing apply.
            colour: The contour's RGB colour, from 0 to 255.

        Returns:
            The layer.
        """
        mask = mask.as_mask()
        if mask.data.any():
            mask = mask.crop_to_box(mask.find_bounding_box(2 * float(mask.grid.spacing.max())))
        mask = _downsample_for_display(mask)
        visible, head = scan.defacing.visible, scan.defacing.head
        hidden_points = head.grid.to_world(np.argwhere(head.data & (visible.data < 0.5)))
        traces_skin = len(hidden_points) > 0 and bool(
            sample_volume(mask, hidden_points).mean() > 0.5
        )
        return cls(name, mask, scan, (colour,), traces_skin)

    def render_on_grid(self, grid: Grid) -> tuple[Array, Array]:
        points = self.scan.transform(grid.compute_points())
        contour = extract_boundary(sample_volume(self.mask, points) > 0.5, border_value=True)
        if self.traces_skin:
            contour &= self.scan.is_visible(points)
        return _render_line(contour)


@dataclass(frozen=True, eq=False)
class Map(Layer):
    """A colour-mapped volume in the fixed space, transparent at NaN.

    It is not defaced, so `values` must not be the intensities of a head scan.
    """

    name: str
    values: Volume
    low: float
    high: float
    unit: str = ""
    colours: tuple[Colour, ...] = SPECTRUM
    opacity: float = 0.65
    kind = "map"

    def render_on_grid(self, grid: Grid) -> tuple[Array, Array]:
        values = sample_volume(self.values, grid.compute_points(), fill=np.nan)
        opacity = np.float32(self.opacity) * np.isfinite(values)
        return _apply_window(values, self.low, self.high), opacity

    def format_legend(self) -> str:
        return f"{self.name}, {self.low:g} to {self.high:g} {self.unit}".strip()


@dataclass(frozen=True, eq=False)
class DeformationGrid(Layer):
    """A regular grid in the moving space, deformed by `transform`. The viewer can't show it."""

    name: str
    transform: Transform
    pitch_mm: float = 5.0
    colours: tuple[Colour, ...] = PALETTE[1:2]
    kind = "line"

    def render_on_grid(self, grid: Grid) -> tuple[Array, Array]:
        # Removing the linear component aligns the grid lines with the slice's axes.
        moved = self.transform.linear.inverse()(self.transform(grid.compute_points()))
        is_in_plane = np.abs(grid.affine[:3, np.argmin(grid.shape)]) < 1e-6
        line_distances = np.abs((moved[..., is_in_plane] / self.pitch_mm + 0.5) % 1 - 0.5).min(
            axis=-1
        )
        return _render_line(
            _GRID_LINE_OPACITY
            * np.clip(
                _GRID_LINE_RADIUS_PIXELS - line_distances * self.pitch_mm / grid.spacing.min(), 0, 1
            )
        )


def render_layers(layers: Iterable[Layer], grid: Grid) -> dict[Layer, tuple[Array, Array]]:
    """Return each layer's level and opacity on `grid`. A scan and its edges share one sampling."""
    edges_by_source: dict[Layer, list[Edges]] = {}
    for layer in dict.fromkeys(layers):
        if isinstance(layer, Edges):
            edges_by_source.setdefault(layer.scan, []).append(layer)
        else:
            edges_by_source.setdefault(layer, [])
    rendered: dict[Layer, tuple[Array, Array]] = {}

    def render_source(source: Layer) -> None:
        rendered[source] = source.render_on_grid(grid)
        for edges in edges_by_source[source]:
            rendered[edges] = edges._detect_edges(grid, *rendered[source])

    parallel_map(render_source, edges_by_source)
    return rendered


def _apply_window(values: Array, low: float, high: float) -> Array:
    """Map `values` linearly from `low` and `high` to 0 and 1, with clipping. NaN becomes 0."""
    level = (values - low) / (high - low)
    return np.asarray(np.minimum(np.fmax(level, 0, out=level), 1, out=level))


def _compute_squared_gradient(data: Array, flat_indices: Array) -> Array:
    """Return the squared norm of `np.gradient(data)` at `flat_indices` alone."""
    total, values = np.zeros(len(flat_indices), np.float32), data.reshape(-1)
    for axis, size in enumerate(data.shape):
        stride = prod(data.shape[axis + 1 :])
        position = flat_indices // stride % size
        has_previous, has_next = position > 0, position < size - 1
        difference = (
            values[flat_indices + stride * has_next] - values[flat_indices - stride * has_previous]
        )
        total += np.where(has_previous & has_next, difference / 2, difference) ** 2
    return total


def _render_line(opacity: Array) -> tuple[Array, Array]:
    return np.ones(opacity.shape, np.float32), opacity.astype(np.float32)


def _downsample_for_display(volume: Volume) -> Volume:
    """Return `volume` as floats, downsampled to the resolution limit of a report."""
    spacing = (volume.grid.size * volume.grid.voxel_volume / _MAX_VOXEL_COUNT) ** (1 / 3)
    return downsample_volume(volume, max(spacing, _MIN_SPACING_MM))


def _compute_display_window(volume: Volume, defacing: DefacingMasks) -> tuple[float, float]:
    """Return the intensity window of the visible region, which excludes bright scalp fat."""
    subsampled = volume.crop_to_box(volume.grid.get_strided_box(_WINDOW_SAMPLE_COUNT))
    points, is_finite = subsampled.grid.compute_points(), np.isfinite(subsampled.data)
    inside = (
        (sample_volume(defacing.visible, points) > _FULL_VISIBILITY)
        & (sample_volume(defacing.head, points) > 0.5)
        & is_finite
    )
    if not inside.any():
        return 0.0, 1.0
    low = np.percentile(subsampled.data[is_finite], _WINDOW_PERCENTILES[0])
    high = np.percentile(subsampled.data[inside], _WINDOW_PERCENTILES[1])
    return float(low), float(low + _WINDOW_WIDTH_FACTOR * (high - low) if high > low else low + 1)
