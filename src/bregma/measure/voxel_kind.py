"""Classification of a volume as a label map or an intensity image."""

from typing import Literal, NamedTuple

import numpy as np

from bregma.compute import Array
from bregma.geometry import Volume

VoxelKind = Literal["labels", "image"]

_SAMPLE_COUNT = 50_000
_MAX_MASK_VALUES = 16
_MAX_SMALL_LABEL_COUNT = 2000  # Atlases have up to about 1,000 regions.
_MAX_LABEL_COUNT = 10_000  # With more values, the sample underestimates the perplexity.
# Isolated voxels and one-voxel lines have at most 2 of 6 neighbours in the foreground.
_MAX_SPARSE_NEIGHBOUR_FRACTION = 1 / 3
_MAX_ISLAND_PERPLEXITY = 1.5  # Labels that lie within one other label, such as contacts in a mask.
# A FreeSurfer parcellation at 1-3 mm has a perplexity of 2-4, and Voronoi cells have up to 8.
# Real MRIs upsampled by nearest neighbour have over 50, or 13-30 if reduced to 64 grey levels.
_MAX_LABEL_PERPLEXITY, _MIN_IMAGE_PERPLEXITY = 10.0, 16.0
# That parcellation has a boundary fraction of up to 0.41, and native MRIs have over 0.95.
_MIN_IMAGE_BOUNDARY_FRACTION = 0.75
# Above this, regions are nested like the levels of a smooth map. The parcellation has 0.1.
_MAX_LABEL_UNIT_STEP_FRACTION = 0.7


class AdjacencyStatistics(NamedTuple):
    """Statistics of the pairs of adjacent foreground voxels.

    `boundary_fraction` is the fraction of a value's pairs that differ, as the median over values.
    `perplexity` is the effective number of other values that a value borders.
    `unit_step_fraction` is the fraction of differing pairs whose values are consecutive in rank.
    """

    boundary_fraction: float
    perplexity: float
    unit_step_fraction: float


def classify_voxels(volume: Volume) -> VoxelKind | None:
    """Return the kind of the values in `volume`, or None if it is ambiguous.

    A label forms regions that border few other labels, whereas an intensity recurs throughout an
    image beside many others, also after nearest-neighbour upsampling. The data type is ignored.
    """
    if volume.data.dtype == bool:
        return "labels"
    centres, neighbours, sample_count = _sample_foreground_pairs(volume)
    values, ranks = np.unique(np.concatenate([centres, neighbours]), return_inverse=True)
    if len(centres) <= _MAX_SPARSE_NEIGHBOUR_FRACTION * 6 * sample_count:
        return "labels"
    if len(values) < _MAX_MASK_VALUES:
        return "labels"
    if len(values) > _MAX_SMALL_LABEL_COUNT and (values != np.rint(values)).any():
        return "image"
    boundary, perplexity, unit_steps = compute_adjacency_statistics(*ranks.reshape(2, -1))
    if perplexity <= _MAX_ISLAND_PERPLEXITY and len(values) <= _MAX_SMALL_LABEL_COUNT:
        return "labels"
    if perplexity >= _MIN_IMAGE_PERPLEXITY or boundary >= _MIN_IMAGE_BOUNDARY_FRACTION:
        return "image"
    if len(values) > _MAX_LABEL_COUNT or unit_steps > _MAX_LABEL_UNIT_STEP_FRACTION:
        return None
    return "labels" if perplexity <= _MAX_LABEL_PERPLEXITY else None


def compute_adjacency_statistics(first: Array, second: Array) -> AdjacencyStatistics:
    """Compute the statistics from the value ranks of both voxels of each pair."""
    first, second = np.concatenate([first, second]), np.concatenate([second, first])
    differs, value_count = first != second, int(first.max()) + 1
    if not differs.any():
        return AdjacencyStatistics(0.0, 1.0, 0.0)
    boundary_counts = np.bincount(first[differs], minlength=value_count)
    pairs, counts = np.unique(first[differs] * value_count + second[differs], return_counts=True)
    own, other = np.divmod(pairs, value_count)
    probabilities = counts / boundary_counts[own]
    perplexities = np.exp(np.bincount(own, -probabilities * np.log(probabilities), value_count))
    # The lower of each pair discounts a label, such as white matter, that borders all others.
    lower = np.minimum(perplexities[own], perplexities[other])
    return AdjacencyStatistics(
        float(np.median(boundary_counts / np.bincount(first))),
        float(np.median(np.repeat(lower, counts))),
        float(counts[np.abs(own - other) == 1].sum() / counts.sum()),
    )


def _sample_foreground_pairs(volume: Volume) -> tuple[Array, Array, int]:
    """Return the values of adjacent foreground voxels, and the number of voxels sampled."""
    data = volume.data
    values, counts = np.unique(data[volume.grid.get_strided_box(_SAMPLE_COUNT)], return_counts=True)
    foreground = np.isfinite(data) & (data != values[counts.argmax()])
    indices = np.flatnonzero(foreground)
    if len(indices) > _SAMPLE_COUNT:
        indices = indices[np.random.default_rng(0).integers(len(indices), size=_SAMPLE_COUNT)]
    voxels = np.column_stack(np.unravel_index(indices, data.shape))
    centres, neighbours = [], []
    for step in (*np.eye(3, dtype=int), *-np.eye(3, dtype=int)):
        adjacent = voxels + step
        adjacent = adjacent[((adjacent >= 0) & (adjacent < data.shape)).all(axis=1)]
        adjacent = adjacent[foreground[tuple(adjacent.T)]]
        centres.append(data[tuple((adjacent - step).T)])
        neighbours.append(data[tuple(adjacent.T)])
    return np.concatenate(centres), np.concatenate(neighbours), len(indices)
