"""Volume-inflation registration (InfReg): from matched surfaces to a whole-brain transform."""

from dataclasses import dataclass, replace

import numpy as np

from bregma.compute import Array, parallel_map
from bregma.cortex import spherical_mapping
from bregma.cortex.discontinuous_field import DiscontinuousDisplacementField, VoxelGraph
from bregma.cortex.hemisphere import Hemisphere
from bregma.cortex.inflation import Inflation, NarrowBand
from bregma.cortex.reconstruction import Cortex
from bregma.cortex.spherical_demons import MAP_LEVEL, SphericalDemonsLevel, register_spheres
from bregma.geometry import Transform, Warp
from bregma.geometry.meshes.closest import BarycentricCoordinates
from bregma.geometry.meshes.shape import compute_norms
from bregma.geometry.meshes.sphere import SPHERE_RADIUS_MM, get_icosphere
from bregma.preprocessing.atlas import Region

# The schedule, weights and distances are heuristic.
_PAIRWISE_SCHEDULE = (
    SphericalDemonsLevel(5, 2.0, 10, (1,) * 5, 0.7),
    SphericalDemonsLevel(MAP_LEVEL, 1.0, 20, (1,) * 5, 0.5),
)
_DEMONS_WEIGHT = 30.0
_ABOVE_WHITE_MM = 0.5
_DIFFUSION_DECAY = 0.05
_CORTEX_SIGMA_MM = 2.0
_THICKNESS_SIGMA_MM = 1.5
_MIN_THICKNESS_MM = 0.5
_MIN_BANK_DISTANCE_MM = 5
_MIN_DISPLACEMENT_JUMP_MM = 3


@dataclass(frozen=True, eq=False)
class _BandTargets:
    """The correspondence of each voxel of a narrow band.

    Attributes:
        points: The target position in the moving space.
        data_weights: The weight of `points` against smoothness.
        demons_weights: The weight of the intensity term in the Demons refinement.
        sphere_positions: The position on the sphere, offset so that the hemispheres are disjoint.
    """

    points: Array
    data_weights: Array
    demons_weights: Array
    sphere_positions: Array


def match_hemispheres(
    fixed: Hemisphere, moving: Hemisphere, initial: Transform
) -> BarycentricCoordinates:
    """Return each fixed vertex's barycentric coordinates on the moving hemisphere.

    Both spheres are already aligned with the template. Spherical Demons refines that by their
    folding and by their positions under the volumetric transform `initial`, whose errors differ.
    """
    maps = [
        spherical_mapping.resample_to_icosphere(
            hemisphere.sphere,
            np.column_stack(
                [hemisphere.channels[:, :2], transform(hemisphere.midthickness_vertices)]
            ),
        )
        for hemisphere, transform in ((fixed, initial), (moving, np.asarray))
    ]
    warp = register_spheres(
        maps[0], spherical_mapping.load_folding_template(fixed.side)[1], maps[1], _PAIRWISE_SCHEDULE
    )
    return moving.locate_sphere_points(
        get_icosphere(MAP_LEVEL)
        .locate_points(fixed.sphere.vertices)
        .interpolate_values(warp.vertices)
    )


def compute_cortical_warp(
    fixed: Cortex, moving: Cortex, initial: Transform
) -> DiscontinuousDisplacementField:
    """Inflate the fixed cortex, deflate it as the moving one, and blend that into `initial`."""
    grid, bands = fixed.brain.image.grid, fixed.bands
    arguments = zip(
        fixed.hemispheres,
        fixed.inflations,
        bands,
        moving.hemispheres,
        moving.inflations,
        strict=True,
    )
    band_targets = parallel_map(
        lambda hemisphere: _compute_band_targets(*hemisphere, initial), arguments
    )

    def scatter_to_grid(parts: list[Array]) -> Array:
        values = np.zeros((grid.size, *parts[0].shape[1:]), np.float32)
        values[np.concatenate([band.voxels for band in bands])] = np.concatenate(parts)
        return values

    points = grid.compute_points().reshape(-1, 3)
    initial_points = initial(points)
    displacements = scatter_to_grid(
        [
            side_targets.points - initial_points.take(band.voxels, axis=0)
            for side_targets, band in zip(band_targets, bands, strict=True)
        ]
    )
    in_band = scatter_to_grid([np.ones(len(band.voxels)) for band in bands]).reshape(grid.shape) > 0
    graph = VoxelGraph(
        fixed.brain.mask.with_data(in_band & (fixed.tissue.regions.data > Region.BRAINSTEM))
    )
    above_white = scatter_to_grid([band.heights for band in bands]) > _ABOVE_WHITE_MM
    _disconnect_sulcal_banks(
        graph,
        above_white,
        scatter_to_grid([side_targets.sphere_positions for side_targets in band_targets]),
        displacements,
    )

    targets = initial_points + graph.diffuse_field(
        displacements,
        scatter_to_grid([side_targets.data_weights for side_targets in band_targets]),
        decay=_DIFFUSION_DECAY,
    )
    fixed_scale = fixed.tissue.clipped.data
    demons_weights = scatter_to_grid([side_targets.demons_weights for side_targets in band_targets])
    targets = graph.refine_with_demons(fixed_scale, moving.tissue.clipped, targets, demons_weights)
    graph.correct_jacobians(targets, fixed_scale > 0.5)
    vectors = (targets - initial.linear(points)).reshape(*grid.shape, 3)
    # The inverse prefers brighter tissue, and voxels away from a discontinuity.
    priority = (
        (fixed_scale > 0.5).astype(np.uint8)
        + (fixed_scale > 0.7) * ~graph.discontinuity_mask
        + (fixed_scale > 0.9)
    )
    return DiscontinuousDisplacementField(
        Warp(vectors, grid, initial.linear), graph.discontinuity_mask, priority
    )


def _compute_band_targets(
    fixed: Hemisphere,
    inflation: Inflation,
    band: NarrowBand,
    moving: Hemisphere,
    moving_inflation: Inflation,
    initial: Transform,
) -> _BandTargets:
    """Map white to white and pial to pial, and preserve heights beyond those surfaces."""
    coordinates, neighbours = match_hemispheres(fixed, moving, initial), inflation.neighbours
    shared_cortex = fixed.cortex * coordinates.interpolate_values(moving.cortex.astype(np.float32))
    thicknesses = np.column_stack(
        [fixed.thickness, coordinates.interpolate_values(moving.thickness)]
    )
    cortex_weight = np.clip(2 * neighbours.smooth_values(shared_cortex, _CORTEX_SIGMA_MM) - 1, 0, 1)
    at_vertices = np.column_stack(
        [
            np.maximum(
                neighbours.smooth_values(thicknesses, _THICKNESS_SIGMA_MM), _MIN_THICKNESS_MM
            ),
            cortex_weight,
        ]
    )
    fixed_thickness, moving_thickness, cortex_weight = band.coordinates.interpolate_values(
        at_vertices.astype(np.float32)
    ).T

    heights = band.heights + np.clip(band.heights / fixed_thickness, 0, 1) * (
        moving_thickness - fixed_thickness
    )
    ribbon_weight = np.clip(
        np.minimum(1 + band.heights / 2, 1 - 2 * (band.heights - fixed_thickness)), 0, 1
    )
    sphere_positions = fixed.sphere.vertices + 3 * SPHERE_RADIUS_MM * (fixed.side == "rh")
    return _BandTargets(
        replace(band, heights=heights).deflate_image(
            coordinates.interpolate_values(moving_inflation.shells)
        ),
        cortex_weight * ribbon_weight,
        cortex_weight * _DEMONS_WEIGHT,
        band.coordinates.interpolate_values(sphere_positions.astype(np.float32)),
    )


def _disconnect_sulcal_banks(
    graph: VoxelGraph, above_white: Array, sphere_positions: Array, displacements: Array
) -> None:
    """Unlink adjacent voxels that are distant on the sphere and differ in displacement."""
    rows = np.flatnonzero(above_white[graph.voxels])
    voxels = graph.voxels[rows]
    for direction, offset in enumerate(graph.neighbour_offsets):
        is_separate = above_white[voxels + offset]
        for values, limit_mm in (
            (sphere_positions, _MIN_BANK_DISTANCE_MM),
            (displacements, _MIN_DISPLACEMENT_JUMP_MM),
        ):
            candidates = voxels[is_separate]
            jumps = values.take(candidates, axis=0) - values.take(candidates + offset, axis=0)
            is_separate[is_separate] = compute_norms(jumps) > limit_mm
        graph.links[rows[is_separate], direction] = False
