"""FLAIR hyperintensity relative to the same subject's tissue."""

import numpy as np

from bregma.compute import Array
from bregma.cortex.reconstruction import Cortex
from bregma.fcd.features import FEATURE_LEVEL, standardise_robustly
from bregma.geometry import Transform, Volume, resample
from bregma.geometry.filters import FWHM_PER_SIGMA, gaussian_filter_mm, gaussian_filter_voxels
from bregma.geometry.meshes.sphere import get_icosphere
from bregma.preprocessing.atlas import Region
from bregma.preprocessing.bias_field import correct_bias

# Heuristic. The level is on the tissue scale.
_MIN_TISSUE_LEVEL = 0.8
_HIGH_PASS_SIGMA_MM = 15.0
_MAX_RESIDUAL = 0.5
_OUTLIER_SIGMA_MM, _MIN_OUTLIER_Z_SCORE = 3.0, 3.0
# Set on two real 3D FLAIRs, with 1 and 50 mL of multiple sclerosis lesions.
_MAX_NULL_Z_SCORE = 3.5
_NULL_PERCENTILE, _NULL_PERCENTILE_FACTOR = 95, 3.0
_CONTRALATERAL_FACTOR = 1.5
_CONTRALATERAL_RING_COUNT = 3  # About 10 mm.
_RAMP_FRACTION = 0.5


def compute_flair_hyperintensity(cortex: Cortex, flair: Volume, to_flair: Transform) -> Volume:
    """Return the residual of a regression of `flair` on the T1's tissue fractions.

    It is on the brain's grid, as a fraction of the median FLAIR intensity. It is 0 in CSF and where
    `flair` has no data.
    """
    scale = cortex.tissue.clipped
    registered = resample(flair, to_flair, onto=scale.grid, fill=np.nan)
    has_data = np.isfinite(registered.data) & cortex.tissue.mask.data
    tissue = (
        has_data & (scale.data > _MIN_TISSUE_LEVEL) & (cortex.tissue.regions.data >= Region.WHITE)
    )
    registered = correct_bias(
        registered.with_data(np.nan_to_num(registered.data, nan=np.nanmin(registered.data))),
        scale.with_data(tissue),
        levels=2,
    )
    # Thick slices mix tissues, so the prediction is made from the fractions at several blurs.
    voxel_axes = (scale.grid.inverse_affine @ to_flair.linear.inverse().matrix @ flair.grid.affine)[
        :3, :3
    ]
    sigma = np.linalg.norm(voxel_axes, axis=1) / FWHM_PER_SIGMA
    fractions = list(cortex.tissue.compute_fractions().values())[1:]
    design_matrix = np.column_stack(
        [
            np.ones(tissue.sum()),
            *(
                gaussian_filter_mm(fraction, width).data[tissue]
                for fraction in fractions
                for width in (sigma, 2 * sigma)
            ),
        ]
    )
    values = registered.data[tissue] / np.median(registered.data[tissue])
    residuals = np.zeros(scale.grid.shape, np.float32)
    residuals[tissue] = (
        values - design_matrix @ np.linalg.lstsq(design_matrix[::10], values[::10])[0]
    )
    # A large lesion would raise the background that is subtracted from it.
    z_scores = standardise_robustly(gaussian_filter_voxels(residuals, _OUTLIER_SIGMA_MM), tissue)
    background = gaussian_filter_voxels(
        residuals * (z_scores < _MIN_OUTLIER_Z_SCORE), _HIGH_PASS_SIGMA_MM
    )
    return scale.with_data(np.clip(residuals - background, -_MAX_RESIDUAL, _MAX_RESIDUAL) * tissue)


def calibrate_flair_scores(z_scores: Array, is_reference: Array, contralateral: Array) -> Array:
    """Return the vertices' FLAIR `z_scores`, which fade to 0 at a threshold of the subject's own.

    The threshold follows the tail of the scores where `is_reference`. It is higher where the
    `contralateral` vertices are bright too, as at periventricular caps and in limbic cortex.
    """
    adjacency = get_icosphere(FEATURE_LEVEL).neighbours.matrix
    maxima: Array = z_scores.reshape(2, -1)
    for _ in range(_CONTRALATERAL_RING_COUNT):
        ring = np.maximum.reduceat(maxima[:, adjacency.indices], adjacency.indptr[:-1], axis=1)
        maxima = np.maximum(maxima, ring)
    maxima = maxima.ravel()
    # Many lesions would lift the tail, so it is measured away from the brightest vertices.
    is_null = is_reference & (maxima <= max(_MAX_NULL_Z_SCORE, np.median(maxima[is_reference])))
    tail = float(np.percentile(z_scores[is_null], _NULL_PERCENTILE))
    threshold = _NULL_PERCENTILE_FACTOR * max(tail, 1.0)
    excess = z_scores - np.maximum(threshold, _CONTRALATERAL_FACTOR * maxima[contralateral])
    return np.asarray(z_scores * np.clip(excess / (_RAMP_FRACTION * threshold), 0, 1))
