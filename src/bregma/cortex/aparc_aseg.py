"""The label volume that combines the cortical parcellation with the segmented structures."""

from collections.abc import Sequence

import numpy as np

from bregma.compute import Array, parallel_map
from bregma.cortex.hemisphere import Hemisphere
from bregma.cortex.parcellation import Parcellation
from bregma.cortex.surfaces import SIDES
from bregma.geometry import Grid, Volume, resample_labels
from bregma.geometry.grid import Box
from bregma.geometry.meshes.voxelise import voxelise_mesh
from bregma.geometry.morphology import fill_from_nearest
from bregma.preprocessing.structures import FREESURFER_LABELS, Structure

CORTEX_LABEL_OFFSETS = {"lh": 1000, "rh": 2000}

_CORTEX_LABELS = FREESURFER_LABELS[Structure.CEREBRAL_CORTEX][1:]
_WHITE_LABELS = FREESURFER_LABELS[Structure.CEREBRAL_WHITE_MATTER][1:]


def build_aparc_aseg(
    segmentation: Volume,
    hemispheres: Sequence[Hemisphere],
    parcellations: Sequence[Parcellation],
    grid: Grid,
) -> Volume:
    """Return FreeSurfer's aparc+aseg numbers on `grid`, from aseg numbers and the surfaces.

    The surfaces decide the borders of the cortex, and `segmentation` those of all other
    structures. A ribbon voxel takes the region of the closest vertex.
    """
    labels = np.zeros(grid.shape, np.int16)
    box = grid.find_enclosing_box(segmentation.grid.corners)
    labels[box] = resample_labels(segmentation, onto=grid.crop_to_box(box)).data
    is_cortex = np.zeros(grid.shape, bool)
    is_cortex[box] = np.isin(labels[box], _CORTEX_LABELS)
    labels[is_cortex] = 0
    maps = parallel_map(lambda hemisphere: _map_hemisphere(hemisphere, grid), hemispheres)
    for hemisphere, parcellation, (box, in_white, in_pial, closest_vertices) in zip(
        hemispheres, parcellations, maps, strict=True
    ):
        part = labels[box]
        is_white = np.isin(part, _WHITE_LABELS)
        ribbon = in_pial & ~in_white & (is_white | (part == 0))
        part[in_white & (is_white | is_cortex[box])] = _WHITE_LABELS[SIDES.index(hemisphere.side)]
        closest = closest_vertices[ribbon]
        regions = CORTEX_LABEL_OFFSETS[hemisphere.side] + parcellation.labels[closest]
        part[ribbon] = np.where(hemisphere.cortex[closest], regions, part[ribbon])
    return Volume(labels, grid, provenance=segmentation.provenance)


def _map_hemisphere(hemisphere: Hemisphere, grid: Grid) -> tuple[Box, Array, Array, Array]:
    """Return a box of `grid`, its masks inside both surfaces, and each voxel's closest vertex."""
    box = grid.find_enclosing_box(hemisphere.pial.vertices)
    grid = grid.crop_to_box(box)
    in_white, in_pial = (
        voxelise_mesh(mesh, grid).data >= 0.5 for mesh in (hemisphere.white, hemisphere.pial)
    )
    seeds = np.full(grid.shape, -1, np.int32)
    for vertices in (hemisphere.white.vertices, hemisphere.midthickness_vertices):
        seeds[tuple(grid.round_indices(grid.to_index(vertices)).T)] = np.arange(len(vertices))
    return box, in_white, in_pial, fill_from_nearest(seeds, seeds >= 0, grid.spacing)
