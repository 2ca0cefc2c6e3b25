"""One hemisphere's surfaces and per-vertex measures."""

from dataclasses import dataclass, replace

import numpy as np

from bregma.compute import Array
from bregma.cortex import spherical_mapping, surfaces
from bregma.cortex.white_matter import segment_white_matter
from bregma.geometry import Mesh, Transform, Volume, sample_volume
from bregma.geometry.meshes.closest import BarycentricCoordinates, ClosestPointLocator
from bregma.geometry.meshes.shape import VertexAdjacency, compute_mean_curvature, compute_norms
from bregma.geometry.meshes.sphere_locator import SphereLocator
from bregma.preprocessing.tissue_segmentation import Tissue
from bregma.types import Side

# Both are heuristic.
_CURVATURE_SIGMA_MM = 1.5
_MIN_IN_BRAIN_FRACTION = 0.9


@dataclass(frozen=True, eq=False)
class Hemisphere:
    """Three meshes with corresponding vertices and equal faces, and per-vertex measures.

    Attributes:
        side: "lh" or "rh".
        white: The grey-white boundary, in scanner RAS mm.
        pial: The outer boundary of the cortex, in scanner RAS mm.
        sphere: The spherical parameterisation, aligned with fsaverage's.
        cortex: A mask that is false on the medial wall and in an excluded lesion.
        thickness: Cortical thickness in mm.
        curvature: Mean curvature per mm, positive in sulci.
        depth: Sulcal depth in mm, positive in sulci.
        channels: The features that drive spherical registration (`spherical_mapping.CHANNELS`).
    """

    side: Side
    white: Mesh
    pial: Mesh
    sphere: Mesh
    cortex: Array
    thickness: Array
    curvature: Array
    depth: Array
    channels: Array

    @property
    def midthickness_vertices(self) -> Array:
        """The vertices midway between white and pial."""
        return np.asarray((self.white.vertices + self.pial.vertices) / 2)

    def locate_sphere_points(self, sphere_points: Array) -> BarycentricCoordinates:
        """Return the barycentric coordinates on these meshes of (n, 3) fsaverage sphere points."""
        return SphereLocator(self.sphere)(sphere_points)

    def exclude_lesion(self, lesion: Volume) -> "Hemisphere":
        """Return a copy without cortex where either surface lies in the mask `lesion`."""
        in_white, in_pial = (
            sample_volume(lesion, mesh.vertices, "nearest") for mesh in (self.white, self.pial)
        )
        cortex = self.cortex & ~in_white & ~in_pial
        return replace(self, cortex=cortex, thickness=self.thickness * cortex)

    def align_to_template(self) -> "Hemisphere":
        """Return a copy whose sphere is registered to the folding template."""
        template = spherical_mapping.load_folding_template(self.side)
        return replace(
            self, sphere=spherical_mapping.align_sphere(self.sphere, self.channels, template)
        )


def build_hemisphere(
    side: Side,
    tissue: Tissue,
    to_template: Transform,
    external_surfaces: tuple[Mesh, Mesh] | None = None,
) -> Hemisphere:
    """Build a hemisphere with a coarsely aligned sphere.

    `external_surfaces` holds a white and a pial surface to use instead of reconstructing them.
    """
    white = (
        external_surfaces[0]
        if external_surfaces
        else surfaces.extract_white_surface(segment_white_matter(tissue, side))
    )
    template_points, neighbours = to_template(white.vertices), VertexAdjacency(white)
    if external_surfaces:
        _check_position(side, template_points, sample_volume(tissue.mask, white.vertices))
    cortex = surfaces.compute_cortex_mask(white, tissue, neighbours)
    pial = (
        external_surfaces[1]
        if external_surfaces
        else surfaces.grow_pial_surface(white, cortex, tissue, neighbours)
    )
    curvature = neighbours.smooth_values(
        compute_mean_curvature(white, neighbours), _CURVATURE_SIGMA_MM
    )
    depth = spherical_mapping.compute_sulcal_depth(white, neighbours)
    return Hemisphere(
        side,
        white,
        pial,
        spherical_mapping.initialise_sphere(white, template_points, side, neighbours),
        cortex,
        compute_thickness(white, pial) * cortex,
        curvature,
        depth,
        spherical_mapping.build_folding_channels(depth, curvature, template_points),
    )


def _check_position(side: Side, template_points: Array, in_brain: Array) -> None:
    """Raise `NoSurfaceError` if an external surface is outside the brain or on the wrong side."""
    name = f"The given {surfaces.get_side_name(side)} surface"
    if in_brain.mean() < _MIN_IN_BRAIN_FRACTION:
        raise surfaces.NoSurfaceError(f"{name} lies partly outside this scan's brain.")
    if (template_points[:, 0].mean() < 0) != (side == "lh"):
        raise surfaces.NoSurfaceError(f"{name} lies in the other hemisphere.")


def compute_thickness(white: Mesh, pial: Mesh) -> Array:
    """Return the mean of the white-to-pial and pial-to-white closest distances at each vertex."""
    vertex_indices = np.arange(len(white.vertices))
    white_to_pial, pial_to_white = (
        compute_norms(
            ClosestPointLocator(target)(source.vertices, vertex_indices).interpolate_values(
                target.vertices
            )
            - source.vertices
        )
        for source, target in ((white, pial), (pial, white))
    )
    return np.asarray((white_to_pial + pial_to_white) / 2)
