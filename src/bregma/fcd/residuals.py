"""Projection of the norms into a patient's space, and the patient's residuals from them."""

import numpy as np

from bregma.compute import Array, parallel_map
from bregma.cortex.reconstruction import Cortex
from bregma.cortex.thickening import remove_thickening
from bregma.fcd.extraction import compute_voxel_maps
from bregma.fcd.features import (
    PROFILE_HEIGHTS,
    PROFILE_NAMES,
    smooth_vertex_values,
)
from bregma.fcd.norms import Norms
from bregma.geometry import Mesh, Volume
from bregma.geometry.meshes.sphere_locator import SphereLocator
from bregma.measure.cortical import compute_ssim_map
from bregma.preprocessing.atlas import Region

# These are heuristic.
_VARIANCE_SIGMA_MM = 3.0
_MIN_PROFILE_SD = 0.05


class SurfaceProjector:
    """A mapping of values from the norms' vertices to the cortical voxels of one subject.

    `warps` are the spherical warps from `SubjectFeatures.align_to_cohort`.
    """

    def __init__(self, cortex: Cortex, warps: list[Mesh]) -> None:
        self.cortex, self.warps, self.grid = cortex, warps, cortex.brain.image.grid
        pairs = list(zip(cortex.hemispheres, cortex.bands, strict=True))
        self._coordinates = parallel_map(
            lambda pair: SphereLocator(pair[0])(pair[1].sphere.vertices),
            zip(warps, cortex.hemispheres, strict=True),
        )
        cerebrum = (cortex.tissue.mask.data & (cortex.tissue.regions.data >= Region.WHITE)).ravel()
        self._bands = [
            band.select_voxels(
                cerebrum[band.voxels]
                & (band.coordinates.interpolate_values(hemisphere.cortex) > 0.5)
            )
            for hemisphere, band in pairs
        ]
        self.heights = self._build_volume([band.heights for band in self._bands], np.nan).data

    def __call__(self, values: Array) -> Volume:
        """Project (vertices,) or (vertices, PROFILE_HEIGHTS) `values`; other voxels are 0."""
        return self._build_volume(
            [
                band.coordinates.interpolate_values(side)
                if values.ndim == 1
                else band.deflate_image(side, PROFILE_HEIGHTS)
                for band, side in zip(self._bands, self._interpolate_sides(values), strict=True)
            ]
        )

    def project_sparse(self, values: Array) -> tuple[Array, Array]:
        """Project (vertices,) `values` that are mostly 0, to flat voxel indices and values."""
        voxels, projected = [], []
        for band, side in zip(self._bands, self._interpolate_sides(values), strict=True):
            part = band.select_voxels(
                np.flatnonzero((side != 0).take(band.coordinates.corners[:, 0]))
            )
            voxels.append(part.voxels)
            projected.append(part.coordinates.interpolate_values(side))
        return np.concatenate(voxels), np.concatenate(projected)

    def project_to_vertices(self, values: Array) -> list[Array]:
        """Interpolate (vertices,) `values` at each hemisphere's own vertices."""
        sides = zip(self.cortex.hemispheres, self._interpolate_sides(values), strict=True)
        return [side * hemisphere.cortex for hemisphere, side in sides]

    def _interpolate_sides(self, values: Array) -> list[Array]:
        sides = zip(self._coordinates, np.split(values, 2), strict=True)
        return [coordinates.interpolate_values(side) for coordinates, side in sides]

    def _build_volume(self, sides: list[Array], fill: float = 0) -> Volume:
        data = np.full(self.grid.shape, fill, np.float32)
        for band, values in zip(self._bands, sides, strict=True):
            data.reshape(-1)[band.voxels] = values
        return Volume(data, self.grid)


def compute_residual_maps(
    projector: SurfaceProjector, norms: Norms, flair: Volume | None, is_lesion_expected: bool
) -> dict[str, Volume]:
    """Return the unsmoothed residuals, their z-scores, the expected image and 1 - SSIM, by name."""
    cortex = projector.cortex
    # The white surface follows a thickened patch inward, which would displace the norms too.
    if is_lesion_expected and (corrected := remove_thickening(cortex)) is not cortex:
        projector = SurfaceProjector(corrected, projector.warps)
    subject_maps, in_band = compute_voxel_maps(cortex, flair), np.isfinite(projector.heights)
    scale, heights = subject_maps["intensity"], projector.heights[in_band]
    layers = np.rint(np.clip(heights, *PROFILE_HEIGHTS[[0, -1]]) - PROFILE_HEIGHTS[0]).astype(
        np.intp
    )
    voxel_counts = np.maximum(np.bincount(layers, minlength=len(PROFILE_HEIGHTS)), 1)

    def compute_residual(name: str) -> Array:
        """Return the scan less the norms, without the offset by depth that a scanner causes."""
        mean = norms.mean.profiles[..., PROFILE_NAMES.index(name)]
        if np.isnan(mean).all():
            return subject_maps[name].data
        values = subject_maps[name].data[in_band] - projector(mean).data[in_band]
        offsets = np.bincount(layers, values, len(PROFILE_HEIGHTS)) / voxel_counts
        residual = np.zeros(scale.grid.shape, np.float32)
        residual[in_band] = values - np.interp(heights, PROFILE_HEIGHTS, offsets)
        return residual

    expected, tissue = scale.data - compute_residual("intensity"), in_band & (scale.data > 0)
    maps = {
        "template": expected,
        "dissimilarity": (1 - compute_ssim_map(scale.data, expected)) * tissue,
    }
    for name, profile in (("extension", "grey"), ("junction", "junction")):
        sd = norms.sd.profiles[..., PROFILE_NAMES.index(profile)]
        sd = np.sqrt(smooth_vertex_values(sd**2, _VARIANCE_SIGMA_MM) + _MIN_PROFILE_SD**2)
        maps[name] = compute_residual(profile) * tissue
        maps[f"{name}_z"] = maps[name] / np.maximum(projector(sd).data, _MIN_PROFILE_SD)
    if flair is not None:
        maps["flair"] = np.where(tissue, compute_residual("flair"), flair.data)
    return {name: scale.with_data(data.astype(np.float32)) for name, data in maps.items()}
