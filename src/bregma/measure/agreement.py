"""Agreement of two masks: E-QC's pair geometry, overlap and surface distances."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bregma.compute import Array, get_thread_count
from bregma.errors import InputError
from bregma.geometry import Affine, Volume
from bregma.geometry.morphology import compute_distance_map
from bregma.measure.masks import resample_mask, split_unavailable_metrics
from bregma.measure.shape import MaskGeometry, extract_boundary

MIN_STABLE_EIGENGAP = 0.02  # Principal axes are not compared below this. Heuristic.
SURFACE_TOLERANCE_MM = 2.0

_MAX_KDTREE_POINTS = 200_000  # Larger boundaries use a distance transform, for speed. Heuristic.
_KDTREE_LEAF_SIZE = 32
_ROUNDING_TOLERANCE = 1e-4
_PROPER_ROTATION_SIGNS = np.array([(1, 1, 1), (1, -1, -1), (-1, 1, -1), (-1, -1, 1)])


@dataclass(frozen=True)
class MaskComparison:
    """Metrics of the agreement between two masks, which do not measure accuracy.

    `slice_dice` runs from inferior to superior, with None where neither mask has a voxel.
    `unavailable` gives the reason for each metric that is None.
    """

    volume_difference_ml: float
    volume_difference_fraction: float
    only_first_ml: float
    only_second_ml: float
    dice: float
    jaccard: float
    dice_inferior_third: float | None
    dice_middle_third: float | None
    dice_superior_third: float | None
    slice_dice_median: float
    slice_dice_10th_percentile: float
    slice_dice: tuple[float | None, ...]
    centroid_shift_mm: float | None
    centroid_shift_voxels: float | None
    eigengap: float | None
    axis_angle_degrees: float | None
    axis_displacement_mm: float | None
    hd95_mm: float | None
    hausdorff_mm: float | None
    assd_mm: float | None
    surface_dice_2mm: float | None
    unavailable: dict[str, str] = field(default_factory=dict)


_METRICS_REQUIRING_BOTH_MASKS = (
    *("centroid_shift_mm", "centroid_shift_voxels", "eigengap", "axis_angle_degrees"),
    *("axis_displacement_mm", "hd95_mm", "hausdorff_mm", "assd_mm", "surface_dice_2mm"),
)


def compute_dice(first: Array, second: Array) -> float:
    """Return the Dice coefficient of two boolean arrays, which must not both be empty."""
    total = np.count_nonzero(first) + np.count_nonzero(second)
    return float(2 * np.count_nonzero(first & second) / total)


def compare_masks(first: Volume, second: Volume) -> MaskComparison:
    """Compare two masks on the grid of `first`. Signed metrics are `first` minus `second`."""
    first = first.as_mask().to_ras_layout()
    second = resample_mask(second, first.grid)
    is_nonempty = (first.data.any(), second.data.any())
    if not any(is_nonempty):
        raise InputError("both masks are empty")
    metrics = _compute_overlap_metrics(first, second)
    if all(is_nonempty):
        geometries = MaskGeometry(first), MaskGeometry(second)
        metrics |= _compute_pose_metrics(*geometries) | _compute_surface_distance_metrics(
            *geometries
        )
    else:
        metrics |= dict.fromkeys(_METRICS_REQUIRING_BOTH_MASKS, "one of the masks is empty")
    return MaskComparison(**split_unavailable_metrics(metrics))


def _compute_overlap_metrics(first: Volume, second: Volume) -> dict[str, Any]:
    """Return the volume differences and the overall, per-slice and per-third overlap."""
    a, b, both = (
        mask.sum(axis=0, dtype=np.uint16).sum(axis=0, dtype=np.int64)
        for mask in (first.data, second.data, first.data & second.data)
    )
    total, voxel_ml = a + b, first.grid.voxel_volume / 1000
    slice_dice = 2 * both / np.maximum(total, 1)
    metrics: dict[str, Any] = {
        "volume_difference_ml": float((a - b).sum() * voxel_ml),
        "volume_difference_fraction": float(2 * (a - b).sum() / total.sum()),
        "only_first_ml": float((a - both).sum() * voxel_ml),
        "only_second_ml": float((b - both).sum() * voxel_ml),
        "dice": float(2 * both.sum() / total.sum()),
        "jaccard": float(both.sum() / (total - both).sum()),
        "slice_dice_median": float(np.median(slice_dice[total > 0])),
        "slice_dice_10th_percentile": float(np.percentile(slice_dice[total > 0], 10)),
        "slice_dice": tuple(
            float(d) if n else None for d, n in zip(slice_dice, total, strict=True)
        ),
    }
    thirds = np.array_split(np.arange(len(total)), 3)
    for name, slice_indices in zip(("inferior", "middle", "superior"), thirds, strict=True):
        metrics[f"dice_{name}_third"] = (
            float(2 * both[slice_indices].sum() / total[slice_indices].sum())
            if total[slice_indices].any()
            else "neither mask reaches this third of the field of view"
        )
    return metrics


def _compute_pose_metrics(first: MaskGeometry, second: MaskGeometry) -> dict[str, Any]:
    """Return the centroid shift and the rotation between the masks' principal axes."""
    indices = first.mask.grid.to_index([first.centroid, second.centroid])
    metrics: dict[str, Any] = {
        "centroid_shift_mm": float(np.linalg.norm(first.centroid - second.centroid)),
        "centroid_shift_voxels": float(np.linalg.norm(indices[0] - indices[1])),
        "eigengap": min(first.eigengap, second.eigengap),
    }
    if metrics["eigengap"] < MIN_STABLE_EIGENGAP:
        reason = f"a mask is too round to have stable axes (eigengap below {MIN_STABLE_EIGENGAP})"
        return metrics | dict.fromkeys(("axis_angle_degrees", "axis_displacement_mm"), reason)
    # Eigenvector signs are arbitrary, so use the smallest of the four proper rotations.
    rotation = max(
        ((second.axes * signs) @ first.axes.T for signs in _PROPER_ROTATION_SIGNS), key=np.trace
    )
    offsets = np.concatenate(
        [geometry.boundary_points - geometry.centroid for geometry in (first, second)]
    )
    return metrics | {
        "axis_angle_degrees": Affine.from_linear((0, 0, 0), rotation).rotation_degrees,
        "axis_displacement_mm": float(
            np.linalg.norm(offsets @ rotation.T - offsets, axis=1).mean()
        ),
    }


def _compute_directed_distances(source: MaskGeometry, target: MaskGeometry) -> Array:
    """Return the distance in mm from each boundary voxel of `source` to that of `target`."""
    grid = source.mask.grid
    directions = grid.affine[:3, :3] / grid.spacing
    # A distance transform is faster for a noisy mask, but is exact only on an orthogonal grid.
    is_large = max(len(source.boundary_points), len(target.boundary_points)) > _MAX_KDTREE_POINTS
    if is_large and np.allclose(directions.T @ directions, np.eye(3), atol=_ROUNDING_TOLERANCE):
        source_boundary, target_boundary = (
            extract_boundary(geometry.mask.data) for geometry in (source, target)
        )
        return np.asarray(
            compute_distance_map(Volume(target_boundary, grid))[source_boundary], dtype=np.float64
        )

    from scipy.spatial import KDTree

    tree = KDTree(
        target.boundary_points, _KDTREE_LEAF_SIZE, balanced_tree=False, compact_nodes=False
    )
    return np.asarray(tree.query(source.boundary_points, workers=get_thread_count())[0])


def _compute_surface_distance_metrics(first: MaskGeometry, second: MaskGeometry) -> dict[str, Any]:
    """Return HD95, the Hausdorff distance, the mean surface distance (ASSD) and surface Dice."""
    directed = [
        _compute_directed_distances(first, second),
        _compute_directed_distances(second, first),
    ]
    pooled = np.concatenate(directed)
    return {
        "hd95_mm": float(max(np.percentile(distances, 95) for distances in directed)),
        "hausdorff_mm": float(pooled.max()),
        "assd_mm": float(pooled.mean()),
        "surface_dice_2mm": float((pooled <= SURFACE_TOLERANCE_MM + _ROUNDING_TOLERANCE).mean()),
    }
