"""Agreement of two images' normalised gradient fields, which distinguishes subjects."""

from itertools import product

import numpy as np

from bregma.compute import Array
from bregma.geometry import Volume, sample_volume
from bregma.geometry.filters import downsample_volume, gaussian_filter_mm

# Set on the real scans of benchmarks/hospital.py: a block is about one gyrus wide, and the shift
# exceeds the error of a usable registration.
_SPACING_MM, _BLOCK_MM, _SHIFT_MM = 2.0, 14.0, 4.0
_MIN_EDGE_VOXELS_PER_BLOCK, _MIN_BLOCK_COUNT = 20, 4
_MIN_BLOCK_VOXELS = 5  # along each axis, so that a coarse scan has enough edges in a block
_MAX_EDGE_VOXELS = 200_000
_MIN_EDGE_STRENGTH, _GRADIENT_SIGMA_MM = 0.5, 1.0  # Heuristic.
# No shift first, and then the 18 face and edge neighbours.
_OFFSETS = np.array([o for o in product((0, -1, 1), repeat=3) if np.count_nonzero(o) < 3])


def compute_edge_agreement(image: Volume, reference: Volume) -> float | None:
    """Return the fraction of the edges of `image` whose block fits `reference` best unshifted.

    The fit is the squared cosine between gradients, so the contrasts may differ. Unrelated images
    score about 1/19. The result is None if fewer than 4 blocks of the overlap have edges.
    """
    reference = downsample_volume(reference, _SPACING_MM)
    grid = reference.grid
    if min(grid.shape) < 2:
        return None
    values = sample_volume(
        downsample_volume(image, _SPACING_MM), grid.compute_points(), fill=np.nan
    )
    gradients = _compute_normalised_gradients(Volume(values, grid))
    reference_gradients = _compute_normalised_gradients(reference)
    indices = np.argwhere(np.linalg.norm(gradients, axis=-1) > _MIN_EDGE_STRENGTH)
    indices = indices[:: len(indices) // _MAX_EDGE_VOXELS + 1]
    block_mm = max(_BLOCK_MM, _MIN_BLOCK_VOXELS * np.cbrt(grid.voxel_volume))
    block_indices = (indices * grid.spacing // block_mm).astype(int)
    blocks = np.ravel_multi_index(tuple(block_indices.T), block_indices.max(axis=0, initial=0) + 1)
    edge_counts = np.bincount(blocks)
    is_used = edge_counts >= _MIN_EDGE_VOXELS_PER_BLOCK
    if np.count_nonzero(is_used) < _MIN_BLOCK_COUNT:
        return None
    gradients = gradients[tuple(indices.T)]
    squared_lengths = np.vecdot(gradients, gradients)

    def compute_block_fits(offset: Array) -> Array:
        shifted = reference_gradients[tuple(((indices + offset) % grid.shape).T)]
        products = np.bincount(blocks, np.vecdot(gradients, shifted) ** 2)
        weights = np.bincount(blocks, squared_lengths * np.vecdot(shifted, shifted))
        return np.asarray(products[is_used] / (weights[is_used] + 1e-6))

    step = np.maximum(np.rint(_SHIFT_MM / grid.spacing), 1).astype(int)
    unshifted, *shifted = map(compute_block_fits, _OFFSETS * step)
    return float(np.average(unshifted > np.max(shifted, axis=0), weights=edge_counts[is_used]))


def _compute_normalised_gradients(volume: Volume) -> Array:
    """Return (x, y, z, 3) gradients whose length tends to 1 at edges and to 0 in noise."""
    data = gaussian_filter_mm(volume, _GRADIENT_SIGMA_MM).data
    gradients = np.nan_to_num(np.stack(list(np.gradient(data, *volume.grid.spacing)), axis=-1))
    lengths = np.linalg.norm(gradients, axis=-1, keepdims=True)
    edge_level = max(float(lengths.sum()) / max(int(np.count_nonzero(lengths)), 1), 1e-30)
    return np.asarray(gradients / np.hypot(lengths, edge_level), np.float32)
