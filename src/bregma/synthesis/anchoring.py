"""The synthesis-anchored stage: a residual diffeomorphism from synthetic to warped MRI."""

import numpy as np
import torch

from bregma.devices import to_device
from bregma.geometry import IDENTITY, Transform, Volume, Warp, resample
from bregma.geometry.filters import gaussian_filter_voxels
from bregma.geometry.morphology import compute_distance_map, fill_from_nearest
from bregma.registration.demons import register_demons
from bregma.synthesis.network_factory import load_network
from bregma.synthesis.networks.synthmorph import integrate_velocity
from bregma.synthesis.presets import Weights

_DEMONS_LEVELS = ((3.0, 10), (1.5, 10))
_TAPER_MM = 8.0


def estimate_residual_warp(
    synthetic: Volume, warped: Volume, weights: Weights | None = None, scale: float = 1
) -> Warp:
    """Estimate the warp from points of `synthetic` to points of `warped`.

    Both volumes share an isotropic grid and are NaN where excluded. The warp comes from the network
    `weights`, or from Demons if that is None, and tapers to zero outside their overlap.
    `scale` multiplies the voxel size at which either runs.
    """
    overlap = synthetic.with_data(np.isfinite(synthetic.data) & np.isfinite(warped.data))
    if weights is None:
        residual = register_demons(
            synthetic,
            warped,
            IDENTITY,
            fixed_mask=overlap,
            levels=tuple((scale * spacing, count) for spacing, count in _DEMONS_LEVELS),
            diffusion_sigma=1.5,
        )
    else:
        residual = _predict_warp(synthetic, warped, overlap, weights, scale)
    grid = overlap.grid.pad_by_margin(2 * _TAPER_MM).with_spacing(2.0)
    support = (
        compute_distance_map(Volume(resample(overlap, onto=grid).data > 0.5, grid)) < _TAPER_MM / 2
    )
    points = grid.compute_points()
    return Warp(
        (residual(points) - points) * gaussian_filter_voxels(support, _TAPER_MM / 6)[..., None],
        grid,
    )


@torch.no_grad()
def _predict_warp(
    synthetic: Volume, warped: Volume, overlap: Volume, weights: Weights, scale: float
) -> Transform:
    grid = overlap.grid.with_spacing(np.multiply(scale, weights.config.spacing))
    images = np.stack(
        [
            resample(image.with_data(fill_from_nearest(image.data, overlap.data)), onto=grid).data
            for image in (synthetic, warped)
        ]
    )
    inside = to_device(resample(overlap, onto=grid).data[None, None])
    velocity = load_network(weights)(to_device(images[None])) * inside
    displacement_voxels = integrate_velocity(velocity)[0].movedim(0, -1).cpu().numpy()
    return Warp(displacement_voxels @ grid.affine[:3, :3].T, grid)
