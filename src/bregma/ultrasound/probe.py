"""Localisation of the probe in a sweep, from the band of reverberation under its face.

Brightness alone doesn't identify that band, since bone at the sweep's far side can be brighter.
Only the band is both thin and wide.
"""

import numpy as np

from bregma.compute import Array
from bregma.geometry import Volume
from bregma.geometry.filters import gaussian_filter_voxels
from bregma.geometry.morphology import dilate_mask

NEAR_FIELD_MM = 3.5
# These constants were set on the 11 real sweeps. Depths are from the sweep's boundary.
_SURFACE_DEPTH_MM, _SUBSURFACE_DEPTH_MM = 1.5, 6.5
_LAYER_SIGMA_MM = 3.0
_LOG_FLOOR = 0.02  # of the intensity range
# Below 1, so that in a sweep without a band, attenuation marks the probe's side.
_SUBSURFACE_WEIGHT = 0.7
_MIN_LOG_STEP = 0.35  # from the subsurface layer to a band
_FACE_PERCENTILE, _PROBE_PERCENTILE, _NEAR_FIELD_PERCENTILE = 95, 93, 99.5
_NEAR_FIELD_DILATION_MM = 1.5


def locate_probe(echoes: Volume, depth: Array) -> tuple[Array, Volume]:
    """Return the centre of the transducer face in world coordinates, and the near field's mask.

    `echoes` is on an isotropic grid, with 0 for no echo. `depth` is each voxel's distance in mm
    from the sweep's boundary, and 0 outside the sweep.
    """
    grid, inside = echoes.grid, depth > 0
    surface = inside & (depth <= _SURFACE_DEPTH_MM)
    log_echoes, sigma = np.log(echoes.data + _LOG_FLOOR), _LAYER_SIGMA_MM / grid.spacing

    def average_layer(layer: Array) -> Array:
        """Return the local mean of `log_echoes` in `layer`, at each voxel of `surface`."""
        total, weight = (
            gaussian_filter_voxels(values, sigma)[surface] for values in (log_echoes * layer, layer)
        )
        return np.asarray(total / (weight + 1e-9))

    outer = average_layer(surface)
    inner = average_layer((depth > NEAR_FIELD_MM) & (depth <= _SUBSURFACE_DEPTH_MM))
    scores = outer - _SUBSURFACE_WEIGHT * inner
    face = np.argwhere(surface)[scores >= np.percentile(scores, _FACE_PERCENTILE)]
    indices = np.argwhere(inside)
    centroid = indices.mean(axis=0)
    heights = (indices - centroid) @ (np.median(face, axis=0) - centroid)
    proximal, band = np.zeros((2, *grid.shape), bool)
    proximal[inside], band[surface] = heights >= 0, outer - inner > _MIN_LOG_STEP

    shell, core = proximal & (depth <= NEAR_FIELD_MM), depth > NEAR_FIELD_MM
    brightest = shell & (echoes.data >= np.percentile(echoes.data[shell], _PROBE_PERCENTILE))
    band |= echoes.data > np.percentile(echoes.data[core], _NEAR_FIELD_PERCENTILE)
    near_field = dilate_mask(echoes.with_data(shell & band), _NEAR_FIELD_DILATION_MM)
    return np.median(grid.to_world(np.argwhere(brightest)), axis=0), near_field
