"""Reconstruction of one hemisphere's white and pial surfaces from the tissue segmentation."""

import numpy as np
from scipy import sparse

from bregma.compute import Array, kernel, parallel_for
from bregma.geometry import Mesh, Volume, sample_volume
from bregma.geometry.filters import gaussian_filter_voxels
from bregma.geometry.interpolate import sample_trilinear, transform_point
from bregma.geometry.meshes.intersections import find_intersecting_faces
from bregma.geometry.meshes.isosurface import extract_isosurface
from bregma.geometry.meshes.remesh import remesh_surface
from bregma.geometry.meshes.shape import (
    VertexAdjacency,
    add_scaled,
    compute_dot_products,
    compute_vertex_areas,
    compute_vertex_normals,
    dot,
    get_point,
    subtract,
)
from bregma.geometry.morphology import compute_distance_map
from bregma.preprocessing.atlas import Region
from bregma.preprocessing.tissue_segmentation import Tissue
from bregma.types import Side

SIDES: tuple[Side, Side] = ("lh", "rh")

# All limits in this module are heuristic. Levels are on the tissue scale.

# White surface.
_MIN_EDGE_PER_ROOT_AREA = 0.003
_COARSENING_EDGE_FRACTION = 0.8
_MAX_REPAIR_PASSES = 4
_REPAIR_EDGE_FRACTION = 0.6
_FIT_ITERATIONS = 4
_MAX_FIT_STEP_MM = 0.15
_TAUBIN_ITERATIONS = 3

# Medial wall.
_CUT_PLANE_MARGIN_MM = 1.5
_MEDIAL_WALL_SIGMA_MM = 2.0
_MIN_MEDIAL_WALL_FRACTION = 0.4

# Pial surface. Its level and gains were chosen on one FreeSurfer subject.
_DISTANCE_SIGMA_MM = 0.7
_DISTANCE_MARGIN_MM = 4
_CORTEX_SIGMA_MM = 1.5
_FIRST_PIAL_STEP_MM = 0.4
_LAST_PIAL_STEP_MM = 0.1
_PIAL_ITERATIONS = 34
_UNSHARP_GAIN, _UNSHARP_MM = 0.7, 0.8
_RIBBON_GAIN, _RIBBON_OFFSET = 1.5, 0.1
_CSF_GAIN = 3
_PIAL_LEVEL = 0.6
_INTENSITY_RISE_GAIN = 8
_MAX_INTENSITY_RISE = 0.08
_INTENSITY_RISE_ONSET_MM = 1.5
_MIN_DISTANCE_GRADIENT = 0.15
_MAX_THICKNESS_MM = 7.0
_MIN_THICKNESS_MM = 0.8
_SHRINKAGE_CORRECTION = 0.45
_FALLBACK_STEP = 0.1


class NoSurfaceError(Exception):
    """A hemisphere has no surface that could be used. The message is a verdict's reason."""


def get_side_name(side: Side) -> str:
    """Return "left" for "lh" and "right" for "rh"."""
    return "left" if side == "lh" else "right"


def extract_white_surface(level_set: Volume) -> Mesh:
    """Mesh the zero level of `level_set` with about 70,000 evenly spaced vertices."""
    fine = extract_isosurface(level_set)
    min_edge_mm = _MIN_EDGE_PER_ROOT_AREA * np.sqrt(compute_vertex_areas(fine).sum())
    mesh = remesh_surface(fine, min_edge_mm)
    # Smoothing shrinks spikes that are too thin to be gyri, and remeshing then removes them.
    for _ in range(2):
        mesh = remesh_surface(
            _fit_to_level_set(mesh, level_set), _COARSENING_EDGE_FRACTION * min_edge_mm, (0.5, 1, 1)
        )
    mesh = _fit_to_level_set(mesh, level_set)
    for _ in range(_MAX_REPAIR_PASSES):
        repaired = _remove_self_intersections(mesh, VertexAdjacency(mesh), max_iterations=8)
        if repaired is mesh or not find_intersecting_faces(repaired).any():
            return repaired
        mesh = remesh_surface(repaired, _REPAIR_EDGE_FRACTION * min_edge_mm, (0.5, 1, 1, 1))
    return mesh


def _fit_to_level_set(mesh: Mesh, level_set: Volume) -> Mesh:
    """Alternate steps towards the zero level of `level_set` with Taubin smoothing."""
    neighbours, vertices = VertexAdjacency(mesh), mesh.vertices
    for _ in range(_FIT_ITERATIONS):
        normals = compute_vertex_normals(Mesh(vertices, mesh.faces))
        step = np.clip(
            sample_volume(level_set, vertices, fill=-1), -_MAX_FIT_STEP_MM, _MAX_FIT_STEP_MM
        )
        vertices = neighbours.smooth_taubin(vertices + step[:, None] * normals, _TAUBIN_ITERATIONS)
    return Mesh(vertices, mesh.faces)


def compute_cortex_mask(white: Mesh, tissue: Tissue, neighbours: VertexAdjacency) -> Array:
    """Return a vertex mask of the cortex, which excludes one connected medial wall."""
    outside = white.vertices + compute_vertex_normals(white)
    regions = sample_volume(tissue.regions, outside, "nearest")
    on_cut_plane = (
        np.abs(sample_volume(tissue.midline_distance, white.vertices)) < _CUT_PLANE_MARGIN_MM
    ) & (regions == Region.WHITE)
    on_cut_plane |= (
        sample_volume(tissue.regions, 2 * white.vertices - outside, "nearest") == Region.HIPPOCAMPUS
    )
    medial_wall = _find_largest_patch(
        neighbours.smooth_values((regions < Region.WHITE) | on_cut_plane, _MEDIAL_WALL_SIGMA_MM)
        > _MIN_MEDIAL_WALL_FRACTION,
        neighbours,
    )
    return _find_largest_patch(~medial_wall, neighbours)


def _find_largest_patch(selected: Array, neighbours: VertexAdjacency) -> Array:
    """Return the largest connected component of the vertex mask `selected`."""
    patch = np.zeros_like(selected)
    if selected.any():
        components = sparse.csgraph.connected_components(
            neighbours.matrix[selected][:, selected], False
        )[1]
        patch[selected] = components == np.bincount(components).argmax()
    return patch


def grow_pial_surface(
    white: Mesh, cortex: Array, tissue: Tissue, neighbours: VertexAdjacency
) -> Mesh:
    """Deform `white` outward until it meets CSF, an intensity minimum or the opposite bank."""
    box = tissue.mask.grid.to_index(white.vertices)
    crop = tuple(
        slice(max(int(a) - 9, 0), int(b) + 10) for a, b in zip(box.min(0), box.max(0), strict=True)
    )
    scale = _build_pial_image(tissue.scale.crop_to_box(crop), tissue.ribbon.data[crop])
    sources = np.zeros(scale.grid.shape, bool)
    sources[tuple(np.round(scale.grid.to_index(white.vertices)).astype(int).T)] = True
    white_distance = gaussian_filter_voxels(
        compute_distance_map(scale.with_data(sources), _MAX_THICKNESS_MM + _DISTANCE_MARGIN_MM),
        _DISTANCE_SIGMA_MM,
    )

    mobility = np.clip(2 * neighbours.smooth_values(cortex, _CORTEX_SIGMA_MM) - 1, 0, 1)
    images = (np.asarray(scale.data, np.float32), white_distance, scale.grid.inverse_affine)
    vertices, state = white.vertices.copy(), np.empty((len(white.vertices), 4), np.float32)
    for step in np.linspace(_FIRST_PIAL_STEP_MM, _LAST_PIAL_STEP_MM, _PIAL_ITERATIONS):
        normals = compute_vertex_normals(Mesh(vertices, white.faces))
        parallel_for(
            _compute_pial_speeds, len(vertices), vertices, normals, white.vertices, *images, state
        )
        ring_means = neighbours.average_neighbours(state)
        laplacian = ring_means[:, :3] - state[:, :3]
        # Cancelling the ring's mean curvature keeps smoothing from rounding off the crowns.
        shrinkage = neighbours.average_neighbours(compute_dot_products(laplacian, normals))
        advance = step * (state[:, 3] + ring_means[:, 3]) / 2 - _SHRINKAGE_CORRECTION * shrinkage
        vertices += mobility[:, None] * (laplacian / 2 + advance[:, None] * normals)
    return _remove_self_intersections(Mesh(vertices, white.faces), neighbours, white.vertices)


def _build_pial_image(scale: Volume, ribbon: Array) -> Volume:
    """Blend the intensities, which resolve narrow sulci, with the ribbon, which excludes dura."""
    clipped = np.minimum(scale.data, 2)
    sharpened = clipped + _UNSHARP_GAIN * (clipped - gaussian_filter_voxels(clipped, _UNSHARP_MM))
    return scale.with_data(
        np.minimum((sharpened + ribbon) / 2, _RIBBON_GAIN * ribbon + _RIBBON_OFFSET)
    )


@kernel
def _compute_pial_speeds(
    start: int,
    stop: int,
    vertices: Array,
    normals: Array,
    white_vertices: Array,
    scale: Array,
    white_distance: Array,
    to_index: Array,
    state: Array,
) -> None:
    """Write each vertex's position and its outward speed into the four columns of `state`."""
    for n in range(start, stop):
        point, normal = get_point(vertices, n), get_point(normals, n)
        centre = transform_point(to_index, *point)
        inner = transform_point(to_index, *add_scaled(point, -0.5, normal))
        outer = transform_point(to_index, *add_scaled(point, 0.5, normal))
        rise = sample_trilinear(scale, *outer)[0] - sample_trilinear(scale, *inner)[0]
        distance_gradient = (
            sample_trilinear(white_distance, *outer)[0]
            - sample_trilinear(white_distance, *inner)[0]
        )
        offset = subtract(point, get_point(white_vertices, n))
        displacement_mm = np.sqrt(dot(offset, offset))
        # One limit each for CSF, a rising intensity, the opposite bank and the maximum thickness.
        speed = min(
            _CSF_GAIN * (sample_trilinear(scale, *centre)[0] - _PIAL_LEVEL),
            _INTENSITY_RISE_GAIN * (_MAX_INTENSITY_RISE - rise)
            + 2 * max(_INTENSITY_RISE_ONSET_MM - displacement_mm, 0.0),
            2 * (distance_gradient - _MIN_DISTANCE_GRADIENT) + 2 * max(1 - displacement_mm, 0.0),
            _MAX_THICKNESS_MM - displacement_mm,
        )
        state[n, 0], state[n, 1], state[n, 2] = point
        state[n, 3] = min(max(speed, 2 * (_MIN_THICKNESS_MM - displacement_mm), -1.0), 1.0)


def _remove_self_intersections(
    mesh: Mesh,
    neighbours: VertexAdjacency,
    fallback_vertices: Array | None = None,
    max_iterations: int = 16,
) -> Mesh:
    """Smooth around self-intersections, and move them towards `fallback_vertices` if given.

    The result is `mesh` itself if it has none.
    """
    vertices, moved = mesh.vertices.copy(), None
    for iteration in range(max_iterations):
        is_intersecting = find_intersecting_faces(Mesh(vertices, mesh.faces), moved)
        if not is_intersecting.any():
            break
        in_intersection = np.zeros(len(vertices), bool)
        in_intersection[mesh.faces[is_intersecting]] = True
        moved = neighbours.dilate_selection(in_intersection, iteration // 4)
        rows = neighbours.matrix[moved]
        for _ in range(2):
            vertices[moved] += 0.5 * (rows @ vertices - vertices[moved])
        if fallback_vertices is not None:
            vertices[in_intersection] += _FALLBACK_STEP * (
                fallback_vertices[in_intersection] - vertices[in_intersection]
            )
    return mesh if moved is None else Mesh(vertices, mesh.faces)
