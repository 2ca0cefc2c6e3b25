"""Agreement of two cortices, on the tissue scale (0 CSF, 1 grey, 2 white) and as fold curves."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import cKDTree

from bregma.compute import Array
from bregma.geometry import Mesh
from bregma.geometry.filters import gaussian_filter_voxels
from bregma.geometry.meshes.shape import VertexAdjacency, compute_mean_curvature
from bregma.measure.agreement import compute_dice

_TISSUE_SCALE_RANGE = 2.0
_SSIM_SIGMA_VOXELS, _SSIM_K1, _SSIM_K2 = 1.5, 0.01, 0.03  # From Wang et al. (2004).
_FALSE_POSITIVE_SSIM = 0.5
# The parameters of the fold curves are heuristic.
_CURVE_PERCENT = 15
_CURVATURE_SIGMA_MM = 1.5
_THINNING_ITERATIONS, _THINNING_SELF_WEIGHT = 8, 0.1


@dataclass(frozen=True)
class TissueAgreement:
    """Agreement within a region. A false positive is a voxel with an SSIM below 0.5."""

    ssim: float
    grey_dice: float
    white_dice: float
    false_positive_volume_percent: float


def compute_ssim_map(first: Array, second: Array) -> Array:
    """Return the structural similarity (Wang et al., 2004) at each voxel, in a Gaussian window.

    scikit-image's version is slower, and pads the image where this one renormalises the window.
    """
    a, b, aa, bb, ab = (
        gaussian_filter_voxels(moment, _SSIM_SIGMA_VOXELS)
        for moment in (first, second, first * first, second * second, first * second)
    )
    c1, c2 = (_SSIM_K1 * _TISSUE_SCALE_RANGE) ** 2, (_SSIM_K2 * _TISSUE_SCALE_RANGE) ** 2
    luminance = (2 * a * b + c1) / (a * a + b * b + c1)
    return np.asarray(luminance * (2 * (ab - a * b) + c2) / (aa - a * a + bb - b * b + c2))


def compute_tissue_agreement(fixed: Array, registered: Array, region: Array) -> TissueAgreement:
    """Compare the tissue scales `fixed` and `registered`, on one grid, within mask `region`."""
    fixed, registered = np.clip(fixed, 0, 2), np.clip(registered, 0, 2)
    first, second = fixed[region], registered[region]
    grey, white = (
        compute_dice(np.rint(first) == level, np.rint(second) == level) for level in (1, 2)
    )
    ssim = compute_ssim_map(fixed, registered)[region]
    return TissueAgreement(
        float(ssim.mean()), grey, white, 100 * float(np.mean(ssim < _FALSE_POSITIVE_SSIM))
    )


def extract_fold_curves(surface: Mesh, vertex_mask: Array, *, sulcal: bool) -> Array:
    """Return (n, 3) points along the sulcal fundi if `sulcal`, or else along the gyral crests.

    The most curved vertices in `vertex_mask` are contracted to curves by Laplacian smoothing.
    """
    neighbours = VertexAdjacency(surface)
    curvature = neighbours.smooth_values(
        compute_mean_curvature(surface, neighbours), _CURVATURE_SIGMA_MM
    ) * (1 if sulcal else -1)
    is_selected = vertex_mask & (
        curvature > np.percentile(curvature[vertex_mask], 100 - _CURVE_PERCENT)
    )
    adjacency, points = (
        neighbours.matrix[is_selected][:, is_selected],
        surface.vertices[is_selected],
    )
    for _ in range(_THINNING_ITERATIONS):
        points = (_THINNING_SELF_WEIGHT * points + adjacency @ points) / (
            _THINNING_SELF_WEIGHT + adjacency.sum(axis=1)[:, None]
        )
    return np.asarray(points)


def compute_mean_closest_distance(first: Array, second: Array) -> float:
    """Return the symmetric mean nearest-neighbour distance in mm between two point sets."""
    pairs = ((first, second), (second, first))
    return float(np.mean([cKDTree(target).query(source)[0].mean() for target, source in pairs]))
