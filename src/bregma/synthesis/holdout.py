"""Hold-out blocks excluded from fine-tuning, and the fidelity of synthesis within them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import ceil

import numpy as np
from scipy import ndimage

from bregma.compute import Array
from bregma.geometry import Volume
from bregma.geometry.filters import gaussian_filter_mm
from bregma.geometry.grid import Box
from bregma.measure.similarity import (
    SimilarityMetrics,
    UncertaintyMetrics,
    compute_similarity_metrics,
    compute_uncertainty_metrics,
    normalise_by_reference,
)
from bregma.ultrasound.normalisation import NormalisedUltrasound

BLOCK_MM, GAP_MM = 20.0, 5.0
_MAX_BLOCK_COUNT = 4
_MIN_FILL_FRACTION, _MIN_TRAINING_ML = 0.3, 5.0  # Heuristic.
_LOOKUP_BIN_COUNT = 24


@dataclass(frozen=True)
class HoldoutBlock:
    """A cube of voxels, on a grid of isotropic `spacing` in mm."""

    box: Box
    spacing: float

    def mask_target(self, target: Volume) -> Volume:
        """Return `target` with NaN in the block and within `GAP_MM` of it."""
        data, gap = target.data.copy(), ceil(GAP_MM / self.spacing)
        data[*(slice(max(extent.start - gap, 0), extent.stop + gap) for extent in self.box)] = (
            np.nan
        )
        return target.with_data(data)


@dataclass(frozen=True)
class FidelityMetrics:
    """Agreement with the pre-operative MRI in hold-out blocks, which excludes changed tissue.

    The constant baseline is the blocks' own mean. The lookup baseline maps each ultrasound
    intensity to its mean MRI intensity outside the block. `gain_db` is the PSNR gain over the
    better baseline.
    """

    blocks: int
    held_out_ml: float
    synthesis: SimilarityMetrics
    constant_psnr_db: float
    lookup_psnr_db: float
    gain_db: float
    confidence: UncertaintyMetrics


def select_holdout_blocks(target: Volume) -> list[HoldoutBlock]:
    """Select the lattice cubes with the most valid target voxels, regardless of intensity."""
    spacing, valid = float(target.grid.spacing[0]), np.isfinite(target.data)
    block_size = ceil(BLOCK_MM / spacing - 1e-6)
    corner = (-(block_size // 2),) * 3
    fill_fractions = ndimage.uniform_filter(
        valid.astype(np.float32), block_size, mode="constant", origin=corner
    )

    def rank_cells(offset: tuple[int, ...]) -> list[tuple[float, Array]]:
        cells = fill_fractions[tuple(slice(start, None, block_size) for start in offset)]
        indices = np.stack(np.unravel_index(np.argsort(-cells, None, "stable"), cells.shape), 1)
        return [
            (cells[tuple(index)], index * block_size + offset)
            for index in indices[:_MAX_BLOCK_COUNT]
        ]

    offsets = product(range(0, block_size, max(block_size // 5, 1)), repeat=3)
    best = max(map(rank_cells, offsets), key=lambda cells: sum(fraction for fraction, _ in cells))
    blocks = [
        HoldoutBlock(tuple(slice(int(start), int(start) + block_size) for start in index), spacing)
        for fraction, index in best
        if fraction >= _MIN_FILL_FRACTION
    ]
    min_voxel_count = _MIN_TRAINING_ML * 1000 / spacing**3
    return [
        block
        for block in blocks
        if np.isfinite(block.mask_target(target).data).sum() > min_voxel_count
    ]


def compute_holdout_mask(blocks: Sequence[HoldoutBlock], target: Volume) -> Array:
    """Return the mask of voxels within `blocks` that have a finite target."""
    mask = np.zeros(target.grid.shape, bool)
    for block in blocks:
        mask[block.box] = np.isfinite(target.data[block.box])
    return mask


def stitch_blocks(blocks: Sequence[HoldoutBlock], volumes: Sequence[Volume]) -> Volume:
    """Take each block from its corresponding volume, and all other voxels from the first."""
    data = volumes[0].data.copy()
    for block, volume in zip(blocks[1:], volumes[1:], strict=False):
        data[block.box] = volume.data[block.box]
    return volumes[0].with_data(data)


def measure_fidelity(
    blocks: Sequence[HoldoutBlock],
    echoes: NormalisedUltrasound,
    target: Volume,
    image: Array,
    confidence: Array,
) -> FidelityMetrics:
    """Score `image` and `confidence`, whose values in each block must not be trained on it."""
    mask, reference = compute_holdout_mask(blocks, target), np.nan_to_num(target.data)
    echo, lookup_image = gaussian_filter_mm(echoes.image, 1.0).data, np.zeros_like(reference)
    for block in blocks:
        training_mask = np.isfinite(block.mask_target(target).data) & np.isfinite(echo)
        bins = np.array_split(np.argsort(echo[training_mask]), _LOOKUP_BIN_COUNT)
        bin_centres, means = (
            [values[training_mask][item].mean() for item in bins] for values in (echo, reference)
        )
        lookup_image[block.box] = np.interp(
            np.nan_to_num(echo[block.box], nan=1), bin_centres, means
        )
    mean = reference[mask].clip(*np.percentile(reference[mask], (1, 99))).mean()
    synthesis, constant, lookup = (
        compute_similarity_metrics(item, reference, mask)
        for item in (image, np.full_like(image, mean), lookup_image)
    )
    error = np.abs(np.subtract(*normalise_by_reference(image, reference, mask)))[mask]
    return FidelityMetrics(
        len(blocks),
        np.count_nonzero(mask) * target.grid.voxel_volume / 1000,
        synthesis,
        constant.psnr_db,
        lookup.psnr_db,
        synthesis.psnr_db - max(constant.psnr_db, lookup.psnr_db),
        compute_uncertainty_metrics(confidence[mask], error),
    )
