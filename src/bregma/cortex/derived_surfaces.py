"""A hemisphere's inflated and mid-thickness surfaces, and its measures on fsaverage5."""

import numpy as np

from bregma.compute import Array
from bregma.cortex.fsaverage import (
    FSAVERAGE5_LEVEL,
    average_onto_fsaverage5,
    build_fsaverage_sphere,
)
from bregma.cortex.hemisphere import Hemisphere
from bregma.geometry import Mesh
from bregma.geometry.meshes.shape import VertexAdjacency, compute_vertex_areas
from bregma.geometry.meshes.sphere_locator import SphereLocator

# Chosen by eye on one adult, as the smallest that exposes the insula.
_INFLATION_SIGMA_MM = 12.0


def inflate_surface(white: Mesh) -> Mesh:
    """Return `white` smoothed until its sulci are open, with its original area and centroid."""
    centroid = white.vertices.mean(axis=0)
    offsets = VertexAdjacency(white).smooth_values(white.vertices - centroid, _INFLATION_SIGMA_MM)
    scale = np.sqrt(
        compute_vertex_areas(white).sum() / compute_vertex_areas(Mesh(offsets, white.faces)).sum()
    )
    return Mesh(centroid + scale * offsets, white.faces)


def resample_to_fsaverage5(hemisphere: Hemisphere) -> dict[str, Array]:
    """Return `thickness`, `curvature`, `depth` and `cortex` at fsaverage5's 10,242 vertices.

    Each is an area-weighted local mean. Thickness is averaged over cortex only, and is 0 where
    `cortex` is false.
    """
    coordinates = SphereLocator(build_fsaverage_sphere(FSAVERAGE5_LEVEL))(
        hemisphere.sphere.vertices
    )
    areas = compute_vertex_areas(hemisphere.white)
    cortex = average_onto_fsaverage5(hemisphere.cortex, areas, coordinates) >= 0.5
    cortical_areas = areas * hemisphere.cortex
    thickness = average_onto_fsaverage5(hemisphere.thickness, cortical_areas, coordinates)
    return {
        "thickness": thickness * cortex,
        "curvature": average_onto_fsaverage5(hemisphere.curvature, areas, coordinates),
        "depth": average_onto_fsaverage5(hemisphere.depth, areas, coordinates),
        "cortex": cortex,
    }
