"""A hemisphere's folding features, and its spherical parameterisation in fsaverage's space."""

from functools import cache
from typing import Literal

import numpy as np
from scipy.spatial import cKDTree

from bregma.compute import Array
from bregma.cortex.spherical_demons import (
    MAP_LEVEL,
    SphericalDemonsLevel,
    apply_inverse_warp,
    register_spheres,
)
from bregma.data import DATA_DIRECTORY
from bregma.geometry import Affine, Mesh
from bregma.geometry.meshes.parameterisation import parameterise_sphere
from bregma.geometry.meshes.shape import (
    VertexAdjacency,
    compute_dot_products,
    compute_vertex_areas,
    compute_vertex_normals,
)
from bregma.geometry.meshes.sphere import (
    equalise_vertex_areas,
    get_icosphere,
    project_to_sphere,
)
from bregma.geometry.meshes.sphere_locator import SphereLocator
from bregma.geometry.meshes.unflip import untangle_sphere
from bregma.types import Side

FOLDING_FILE = DATA_DIRECTORY / "folding.npz"
FSAVERAGE5_FILE = DATA_DIRECTORY / "fsaverage5.npz"
CHANNELS = ("depth", "curvature", "x", "y", "z")

# The smoothing widths and the weight of the normals are heuristic.
_INFLATION_SIGMAS_MM = (2.0, 3.0, 4.0, 6.0, 8.0)
_NORMAL_WEIGHT_MM = 8.0
# Chosen by the overlap of the regions with FreeSurfer's subject and two manually labelled scans.
TEMPLATE_SCHEDULE = (
    SphericalDemonsLevel(4, 6.0, 30, (1, 0, 0.2, 0.2, 0.2), 0.95),
    SphericalDemonsLevel(5, 3.0, 40, (1, 0.3, 0.2, 0.2, 0.2), 0.95),
    SphericalDemonsLevel(5, 1.5, 30, (1, 1, 0.2, 0.2, 0.2), 0.95),
)
_MATCHING_SIGMA_MM = 3.0
_INITIAL_SPHERE_SIGMA_MM = 12.0
_REFERENCE_SIGMA_MM = 2.0


@cache
def load_fsaverage5(name: Literal["white", "sphere"], side: Side) -> tuple[Array, Array]:
    """Load the vertices and faces of an fsaverage5 surface."""
    with np.load(FSAVERAGE5_FILE) as stored:
        return stored[f"{side}_{name}"], stored["faces"]


@cache
def load_folding_template(side: Side) -> tuple[Array, Array]:
    """Load the mean and variance of `CHANNELS` in healthy adults, at `MAP_LEVEL`."""
    coordinates = get_icosphere(MAP_LEVEL - 1).locate_points(get_icosphere(MAP_LEVEL).vertices)
    with np.load(FOLDING_FILE) as stored:
        return coordinates.interpolate_values(
            stored[f"{side}_mean"]
        ), coordinates.interpolate_values(stored[f"{side}_variance"])


def compute_sulcal_depth(white: Mesh, neighbours: VertexAdjacency) -> Array:
    """Return each vertex's outward displacement in mm during inflation, with zero mean."""
    mesh, depth = white, np.zeros(len(white.vertices))
    for sigma in _INFLATION_SIGMAS_MM:
        smoothed = Mesh(neighbours.smooth_values(mesh.vertices, sigma), white.faces)
        normals = (compute_vertex_normals(mesh) + compute_vertex_normals(smoothed)) / 2
        mesh, depth = (
            smoothed,
            depth + compute_dot_products(smoothed.vertices - mesh.vertices, normals),
        )
    return np.asarray(depth - depth.mean())


def build_folding_channels(depth: Array, curvature: Array, template_points: Array) -> Array:
    """Return (n, CHANNELS) features: standardised depth and curvature, and MNI152 coordinates."""
    folding = np.column_stack([depth, np.clip(curvature, *np.percentile(curvature, (5, 95)))])
    return np.column_stack([(folding - folding.mean(0)) / folding.std(0), template_points]).astype(
        np.float32
    )


def initialise_sphere(
    white: Mesh, template_points: Array, side: Side, neighbours: VertexAdjacency
) -> Mesh:
    """Return an area-preserving spherical parameterisation, coarsely aligned with fsaverage's.

    Each vertex is initialised from the fsaverage vertex closest in position and normal.
    """

    def stack_positions_and_normals(mesh: Mesh) -> Array:
        return np.column_stack([mesh.vertices, _NORMAL_WEIGHT_MM * compute_vertex_normals(mesh)])

    fsaverage_white = Mesh(*load_fsaverage5("white", side))
    smoothed = Mesh(neighbours.smooth_values(template_points, _MATCHING_SIGMA_MM), white.faces)
    matches = cKDTree(stack_positions_and_normals(fsaverage_white)).query(
        stack_positions_and_normals(smoothed), eps=2
    )[1]
    initial = project_to_sphere(
        neighbours.smooth_values(
            load_fsaverage5("sphere", side)[0][matches], _INITIAL_SPHERE_SIGMA_MM
        )
    )
    reference = Mesh(neighbours.smooth_values(white.vertices, _REFERENCE_SIGMA_MM), white.faces)
    parameterised = parameterise_sphere(Mesh(initial, white.faces), reference).vertices
    rotated = project_to_sphere(
        parameterised @ Affine.from_point_pairs(parameterised, initial, rigid=True).matrix[:3, :3].T
    )
    sphere = untangle_sphere(Mesh(rotated, white.faces), neighbours)
    return untangle_sphere(equalise_vertex_areas(sphere, compute_vertex_areas(white)), neighbours)


def resample_to_icosphere(sphere: Mesh, values: Array) -> Array:
    """Resample the per-vertex `values` of `sphere` to the icosphere of `MAP_LEVEL`."""
    return SphereLocator(sphere)(get_icosphere(MAP_LEVEL).vertices).interpolate_values(values)


def align_sphere(sphere: Mesh, channels: Array, template: tuple[Array, Array]) -> Mesh:
    """Return `sphere` registered by its `channels` to `template`, a mean and a variance."""
    warp = register_spheres(*template, resample_to_icosphere(sphere, channels), TEMPLATE_SCHEDULE)
    moved = apply_inverse_warp(sphere.vertices, warp, TEMPLATE_SCHEDULE[-1].level)
    return untangle_sphere(Mesh(moved, sphere.faces), VertexAdjacency(sphere))
