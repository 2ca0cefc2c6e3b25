"""Per-vertex features of focal cortical dysplasia, on a mesh that is common to all subjects.

That mesh is the icosphere of 10,242 vertices on fsaverage's sphere, with the left hemisphere's
vertices first.
"""

from dataclasses import dataclass, replace

import numpy as np

from bregma.compute import Array, parallel_map
from bregma.cortex.spherical_demons import MAP_LEVEL, SphericalDemonsLevel, register_spheres
from bregma.geometry import Mesh
from bregma.geometry.meshes.closest import BarycentricCoordinates
from bregma.geometry.meshes.sphere import get_icosphere

# The smoothing widths and limits in this module are heuristic.
FEATURE_LEVEL = 5
PROFILE_HEIGHTS = np.arange(-5, 6.0)
PROFILE_NAMES = ("intensity", "grey", "junction", "flair")
FEATURE_NAMES = ("thickness", "flatness", "junction", "extension", "flair")
SIGMAS_MM = (1.8, 3.3)
MIN_CORTEX_FRACTION = 0.9

_REFINEMENT_SCHEDULE = (SphericalDemonsLevel(FEATURE_LEVEL, 1.5, 10, (1,) * 5, 0.7),)
_VARIANCE_SIGMA_MM = 4.0
_VARIANCE_FLOOR_FRACTION = 0.3
# The absolute value of a standard normal variable has its 80th percentile at 1.28.
_SCALE_PERCENTILE = 80
_SCALE_QUANTILE = 1.28


@dataclass(frozen=True, eq=False)
class SubjectFeatures:
    """The features of one subject, or a statistic of a cohort. FLAIR values are NaN without one.

    The field names are keys in norms files.

    Attributes:
        folds: The (vertices, `spherical_mapping.CHANNELS`) folding features.
        cortex: Each vertex's cortex fraction, which is 0 on the medial wall.
        points: The RAS mm position of the highest flatness along each vertex's normal.
        thickness: Cortical thickness in mm.
        profiles: The (vertices, `PROFILE_HEIGHTS`, `PROFILE_NAMES`) depth profiles.
        signs: The (vertices, `SIGMAS_MM`, `FEATURE_NAMES`) standardised features.
        pattern: The network's log odds at each vertex, or a column for each of two networks.
        scanner: The grey-white contrast, the border step and the median thickness.
        map18: The baseline's voxel features in template space. Like `profiles`, it is empty unless
            the features come from `extract_features`.
    """

    folds: Array
    cortex: Array
    points: Array
    thickness: Array
    profiles: Array
    signs: Array
    pattern: Array
    scanner: Array
    map18: Array

    def align_to_cohort(
        self, mean: "SubjectFeatures", sd: "SubjectFeatures"
    ) -> tuple["SubjectFeatures", list[Mesh]]:
        """Return the features registered to a cohort's folding, and each side's spherical warp."""
        sphere = get_icosphere(FEATURE_LEVEL)
        finer = sphere.locate_points(get_icosphere(MAP_LEVEL).vertices)
        variance = (
            smooth_vertex_values(sd.folds**2, _VARIANCE_SIGMA_MM)
            + _VARIANCE_FLOOR_FRACTION * (sd.folds**2).mean(axis=0)
            + 1e-6
        )
        sides = zip(
            *(np.split(maps, 2) for maps in (mean.folds, variance, self.folds)), strict=True
        )

        def register_side(maps: tuple[Array, ...]) -> Mesh:
            fixed, dispersion, moving = map(finer.interpolate_values, maps)
            return register_spheres(fixed, dispersion, moving, _REFINEMENT_SCHEDULE)

        warps = parallel_map(register_side, sides)
        return self.apply_warps(warps), warps

    def apply_warps(self, warps: list[Mesh]) -> "SubjectFeatures":
        """Return the features resampled by the spherical warps from `align_to_cohort`."""
        sphere = get_icosphere(FEATURE_LEVEL)
        left, right = (sphere.locate_points(warp.vertices) for warp in warps)
        coordinates = BarycentricCoordinates(
            np.concatenate([left.corners, right.corners + len(sphere.vertices)]),
            np.concatenate([left.weights, right.weights]),
        )
        vertex_fields = ("folds", "cortex", "points", "thickness", "profiles", "signs", "pattern")
        return replace(
            self,
            **{name: coordinates.interpolate_values(getattr(self, name)) for name in vertex_fields},
        )


def smooth_vertex_values(values: Array, sigma: float) -> Array:
    """Smooth (vertices, ...) `values` on each side's sphere, with `sigma` in mm."""
    sides = np.split(values.reshape(len(values), -1), 2)
    return np.concatenate(
        [get_icosphere(FEATURE_LEVEL).neighbours.smooth_values(side, sigma) for side in sides]
    ).reshape(values.shape)


def standardise_robustly(values: Array, inside: Array, min_scale: float = 1e-9) -> Array:
    """Return robust z-scores of `values`, from the median and a percentile of those `inside`."""
    centred = values - np.median(values[inside], axis=0)
    dispersion = np.percentile(np.abs(centred[inside]), _SCALE_PERCENTILE, axis=0) / _SCALE_QUANTILE
    return np.asarray(centred / np.maximum(dispersion, min_scale))
