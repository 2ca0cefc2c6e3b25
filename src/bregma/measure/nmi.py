"""Normalised mutual information (NMI) of candidate transforms, with the same voxels and bins."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from bregma.compute import Array
from bregma.geometry import Transform, Volume, sample_volume
from bregma.measure.foreground import estimate_intensity_range

DEFAULT_BIN_COUNT = 64
_MAX_SAMPLE_COUNT = 2_000_000


@dataclass(frozen=True)
class ControlledNmi:
    """One NMI per transform, from 1 (independent images) to 2, over `voxels` common voxels."""

    nmi: tuple[float, ...] | None
    voxels: int
    bins: int
    unavailable: dict[str, str] = field(default_factory=dict)


def compute_controlled_nmi(
    fixed: Volume, moving: Volume, transforms: Sequence[Transform], bins: int = DEFAULT_BIN_COUNT
) -> ControlledNmi:
    """Return (H(F) + H(M)) / H(F, M) (Studholme et al., 1999) over the common overlap."""
    fixed, moving = fixed.to_ras_layout(), moving.to_ras_layout()
    fixed_range, moving_range = estimate_intensity_range(fixed), estimate_intensity_range(moving)
    if fixed_range is None or moving_range is None:
        return ControlledNmi(None, 0, bins, {"nmi": "an image has no spread of intensities"})
    fixed = fixed.crop_to_box(fixed.grid.get_strided_box(_MAX_SAMPLE_COUNT))
    points = fixed.grid.compute_points()
    resampled = [sample_volume(moving, transform(points), fill=np.nan) for transform in transforms]
    is_shared = np.all([np.isfinite(values) for values in (fixed.data, *resampled)], axis=0)
    voxel_count = int(is_shared.sum())
    if voxel_count < bins**2:
        reason = "too few voxels lie in the moving image under every transform"
        return ControlledNmi(None, voxel_count, bins, {"nmi": reason})
    rows = bins * _compute_bin_indices(fixed.data[is_shared], *fixed_range, bins)
    scores = []
    for values in resampled:
        cells = rows + _compute_bin_indices(values[is_shared], *moving_range, bins)
        joint = np.bincount(cells, minlength=bins**2).reshape(bins, bins) / voxel_count
        marginal_entropy, joint_entropy = (
            _compute_entropy(joint.sum(0)) + _compute_entropy(joint.sum(1)),
            _compute_entropy(joint),
        )
        scores.append(marginal_entropy / joint_entropy if joint_entropy else 1.0)
    return ControlledNmi(tuple(scores), voxel_count, bins)


def _compute_bin_indices(values: Array, low: float, high: float, bins: int) -> Array:
    """Assign `values` to `bins` equal bins from `low` to `high`, with clipping."""
    scaled = (values - np.float64(low)) * (bins / (high - low))
    return np.clip(scaled, 0, bins - 1).astype(np.intp)


def _compute_entropy(probabilities: Array) -> float:
    """Return the Shannon entropy in nats."""
    probabilities = probabilities[probabilities > 0]
    return float(-(probabilities * np.log(probabilities)).sum())
