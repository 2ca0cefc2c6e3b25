"""E-QC's descriptors of one mask on an image, as defined in docs/quality.md."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bregma.compute import Array, kernel, parallel_for
from bregma.geometry import Grid, Volume, resample_labels
from bregma.measure.foreground import estimate_intensity_range, rescale_intensities
from bregma.measure.head_mask import segment_head
from bregma.measure.shape import MaskGeometry, extract_boundary, extract_interior

# Both are part of the descriptors' definitions.
PERIPHERAL_EROSION_COUNT = 3
TAIL_AREA_FRACTION = 0.2
_MIN_SIGNAL_RATIO = 1e-9  # A smaller denominator is rounding error.

_GEOMETRIC_DESCRIPTORS = ("centroid_ras_mm", "centroid_offset_fraction", "inferior_tail_fraction")
_INTENSITY_DESCRIPTORS = (
    "intensity_ratio",
    "boundary_gradient_ratio",
    "peripheral_fraction",
    "outside_head_fraction",
)


@dataclass(frozen=True)
class MaskDescription:
    """Separate descriptors with no combined score. `unavailable` gives the reason for a None."""

    volume_ml: float
    centroid_ras_mm: tuple[float, ...] | None = None
    centroid_offset_fraction: float | None = None
    intensity_ratio: float | None = None
    boundary_gradient_ratio: float | None = None
    peripheral_fraction: float | None = None
    outside_head_fraction: float | None = None
    inferior_tail_fraction: float | None = None
    unavailable: dict[str, str] = field(default_factory=dict)


def describe_mask(mask: Volume, image: Volume) -> MaskDescription:
    """Compute the descriptors of `mask` on the grid of `image`."""
    return describe_masks([mask], image)[0]


def describe_masks(masks: Iterable[Volume], image: Volume) -> list[MaskDescription]:
    """Compute the descriptors of each of `masks`, analysing `image` once."""
    image = image.to_ras_layout()
    intensity_range = estimate_intensity_range(image)
    features = (
        _ImageFeatures(rescale_intensities(image, *intensity_range)) if intensity_range else None
    )
    return [_compute_descriptors(resample_mask(mask, image.grid), features) for mask in masks]


def resample_mask(mask: Volume, grid: Grid) -> Volume:
    """Resample `mask`, without a transform, to booleans on `grid`, which is in RAS layout."""
    return resample_labels(mask.as_mask().to_ras_layout(), onto=grid)


def split_unavailable_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    """Replace each string in `metrics` by None, and list it as the reason under "unavailable"."""
    unavailable = {name: value for name, value in metrics.items() if isinstance(value, str)}
    return metrics | dict.fromkeys(unavailable) | {"unavailable": unavailable}


def _compute_descriptors(mask: Volume, features: "_ImageFeatures | None") -> MaskDescription:
    """Compute the descriptors of `mask`; `features` is None for a constant image."""
    if not mask.data.any():
        reason = "the mask has no voxel within the image"
        return MaskDescription(
            0.0, unavailable=dict.fromkeys(_GEOMETRIC_DESCRIPTORS + _INTENSITY_DESCRIPTORS, reason)
        )
    geometry, grid = MaskGeometry(mask), mask.grid
    half_diagonal = np.linalg.norm(grid.shape * grid.spacing) / 2
    metrics: dict[str, Any] = {
        "volume_ml": mask.compute_mask_ml(),
        "centroid_ras_mm": tuple(geometry.centroid.tolist()),
        "centroid_offset_fraction": float(
            np.linalg.norm(geometry.centroid - grid.centre) / half_diagonal
        ),
        "inferior_tail_fraction": _compute_inferior_tail_fraction(geometry),
    }
    if features is None:
        metrics |= dict.fromkeys(
            _INTENSITY_DESCRIPTORS, "the image's 1st and 99th percentiles are equal"
        )
    else:
        metrics |= features.compute_descriptors(mask)
    return MaskDescription(**split_unavailable_metrics(metrics))


def _compute_inferior_tail_fraction(geometry: MaskGeometry) -> float:
    """Return the fraction of the mask below its lowest layer of `TAIL_AREA_FRACTION` peak area."""
    # At this thickness each layer takes one voxel of every column, so oblique grids don't alias.
    thickness = np.abs(geometry.mask.grid.affine[2, :3]).max()
    heights = geometry.superior_coordinates
    bottom = heights.min() - thickness / 2
    layer_count = int((heights.max() - bottom) / thickness) + 1
    layer_counts, _ = np.histogram(heights, layer_count, (bottom, bottom + layer_count * thickness))
    first_wide_layer = np.argmax(layer_counts >= TAIL_AREA_FRACTION * layer_counts.max())
    return float(layer_counts[:first_wide_layer].sum() / layer_counts.sum())


class _ImageFeatures:
    """The maps that the intensity descriptors share. They overwrite the normalised `image`."""

    def __init__(self, image: Volume) -> None:
        self.head = core = segment_head(image).data
        for _ in range(PERIPHERAL_EROSION_COUNT):
            core = extract_interior(core, border_value=True)
        self.peripheral_band = self.head & ~core
        self.gradient = np.empty_like(image.data)
        to_world = np.ascontiguousarray(image.grid.inverse_affine[:3, :3].T, np.float32)
        parallel_for(
            _compute_gradient_magnitude, len(image.data), image.data, to_world, self.gradient
        )
        self.gradient_total = _compute_sum_and_count(self.gradient)
        self.squared = np.square(image.data, out=image.data)
        self.squared_total = _compute_sum_and_count(self.squared)

    def compute_descriptors(self, mask: Volume) -> dict[str, float | str]:
        """Return each intensity descriptor of `mask`, or the reason why it is undefined."""
        box = mask.find_bounding_box(float(mask.grid.spacing.max()))
        inside = mask.data[box]
        voxel_count = np.count_nonzero(inside)
        # The image has no edge where the field of view truncates the mask, so exclude that face.
        boundary = extract_boundary(inside, border_value=True)
        inside_total = _compute_sum_and_count(self.squared[box][inside])
        return {
            "intensity_ratio": _compute_ratio_of_means(
                inside_total,
                self.squared_total - inside_total,
                "inside the mask",
                "outside the mask",
            ),
            "boundary_gradient_ratio": _compute_ratio_of_means(
                _compute_sum_and_count(self.gradient[box][boundary]),
                self.gradient_total,
                "on the mask's boundary",
                "in its gradient",
            ),
            "peripheral_fraction": float(
                np.count_nonzero(self.peripheral_band[box] & inside) / voxel_count
            ),
            "outside_head_fraction": float(
                np.count_nonzero(inside & ~self.head[box]) / voxel_count
            ),
        }


def _compute_sum_and_count(values: Array) -> Array:
    """Return the sum and the count of the `values` that are not NaN."""
    is_valid = ~np.isnan(values)
    if not is_valid.all():
        values = values[is_valid]
    return np.array([values.sum(dtype=np.float64), values.size])


def _compute_ratio_of_means(
    numerator: Array, denominator: Array, numerator_region: str, denominator_region: str
) -> float | str:
    """Return the ratio of two means, each given as (sum, count), or why it is undefined."""
    if not numerator[1]:
        return f"the image has no voxel {numerator_region}"
    if not denominator[1] or denominator[0] <= _MIN_SIGNAL_RATIO * numerator[0]:
        return f"the image has no signal {denominator_region}"
    return float((numerator[0] / numerator[1]) / (denominator[0] / denominator[1]))


@kernel
def _compute_gradient_magnitude(
    start: int, stop: int, data: Array, to_world: Array, out: Array
) -> None:
    """Write the gradient magnitude per mm by central differences, one-sided at the grid's edge."""
    nx, ny, nz = data.shape
    for i in range(start, stop):
        i0, i1 = max(i - 1, 0), min(i + 1, nx - 1)
        for j in range(ny):
            j0, j1 = max(j - 1, 0), min(j + 1, ny - 1)
            for k in range(nz):
                k0, k1 = max(k - 1, 0), min(k + 1, nz - 1)
                a = (data[i1, j, k] - data[i0, j, k]) / np.float32(max(i1 - i0, 1))
                b = (data[i, j1, k] - data[i, j0, k]) / np.float32(max(j1 - j0, 1))
                c = (data[i, j, k1] - data[i, j, k0]) / np.float32(max(k1 - k0, 1))
                total = np.float32(0)
                for row in range(3):
                    component = to_world[row, 0] * a + to_world[row, 1] * b + to_world[row, 2] * c
                    total += component * component
                out[i, j, k] = np.sqrt(total)
