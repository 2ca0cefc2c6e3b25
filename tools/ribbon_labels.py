"""Model-labelled training maps for the ribbon network, from a brain and its surfaces."""

from dataclasses import replace

import numpy as np

from bregma.cortex import surfaces
from bregma.cortex.hemisphere import compute_thickness
from bregma.cortex.white_matter import segment_white_matter
from bregma.geometry import Volume, resample
from bregma.geometry.filters import gaussian_filter_voxels
from bregma.geometry.meshes.shape import VertexAdjacency
from bregma.geometry.meshes.voxelise import voxelise_mesh
from bregma.geometry.morphology import compute_distance_map, dilate_mask, erode_mask
from bregma.preprocessing.atlas import Region
from bregma.preprocessing.structure_segmentation import load_structure_atlas
from bregma.preprocessing.structures import Structure

# The 1st and 99th percentiles in FreeSurfer's subject. Beyond them a surface is often wrong.
_RELIABLE_THICKNESS_MM = (1.0, 4.4)
_UNRELIABLE_MARGIN_MM = 2.5
_DURAL_CLOSING_MM = 6.0
_MAX_CSF_LEVEL, _HYPERINTENSE_LEVEL = 0.45, 2.7  # On the tissue scale.


def build_intensity_surfaces(tissue):
    """Return each hemisphere's white and pial mesh, from the intensities alone."""
    scale, regions = tissue.scale, tissue.regions
    # Vessels, dura and fat are brighter than white matter, or adjacent to CSF.
    is_medial = np.isin(regions.data, (Region.VENTRICLE, Region.HIPPOCAMPUS, Region.CALLOSUM))
    is_excluded = dilate_mask(scale.with_data(scale.data < _MAX_CSF_LEVEL), 1.45).data
    is_excluded &= ~dilate_mask(regions.with_data(is_medial), 4).data
    is_excluded |= gaussian_filter_voxels(scale.data > _HYPERINTENSE_LEVEL, 1.0) > 0.1
    ribbon = np.where(is_excluded, np.minimum(scale.data, 1.2), scale.data)
    ribbon *= 1 - gaussian_filter_voxels(regions.data <= Region.BRAINSTEM, 1.0) ** 2
    tissue, pairs = replace(tissue, ribbon=scale.with_data(ribbon)), []
    for side in surfaces.SIDES:
        white = surfaces.extract_white_surface(segment_white_matter(tissue, side))
        neighbours = VertexAdjacency(white)
        cortex = surfaces.compute_cortex_mask(white, tissue, neighbours)
        pairs.append((white, surfaces.grow_pial_surface(white, cortex, tissue, neighbours)))
    return pairs


def find_unreliable_voxels(tissue, surface_pairs):
    """Return the mask of voxels near cortex of implausible thickness."""
    grid = tissue.mask.grid
    unreliable = np.zeros(grid.shape, bool)
    for white, pial in surface_pairs:
        thickness = compute_thickness(white, pial)
        is_outlier = thickness != np.clip(thickness, *_RELIABLE_THICKNESS_MM)
        is_outlier &= surfaces.compute_cortex_mask(white, tissue, VertexAdjacency(white))
        for mesh in (white, pial):
            unreliable[tuple(grid.round_indices(grid.to_index(mesh.vertices[is_outlier])).T)] = True
    return dilate_mask(Volume(unreliable, grid), _UNRELIABLE_MARGIN_MM).data


def build_training_map(brain, tissue, surface_pairs, ignored):
    """Return one brain's arrays. The loss omits `ignored` where real intensities are rendered."""
    grid, image, regions = brain.image.grid, brain.image.data, tissue.regions.data
    whites, pials = (
        [voxelise_mesh(mesh, grid).data for mesh in meshes]
        for meshes in zip(*surface_pairs, strict=True)
    )
    white, pial = np.minimum(sum(whites), 1), np.minimum(sum(pials), 1)
    # The surfaces leave a gap where they cut the corpus callosum.
    white[(regions == Region.CALLOSUM) & (tissue.scale.data > 1.7)] = 1
    pial = np.maximum(white, pial)
    structures = resample(
        load_structure_atlas(), brain.to_template, onto=grid, interpolation="nearest"
    ).data
    hindbrain = (structures >= Structure.BRAINSTEM) & (tissue.scale.data > 0.5) & (pial < 0.5)
    return {
        "image": image,
        "white": white,
        "pial": pial,
        "hindbrain": gaussian_filter_voxels(hindbrain, 0.5),
        "height": _compute_dural_height([*(part > 0.5 for part in pials), hindbrain], grid),
        "regions": regions,
        "ignored": ignored,
    }


def _compute_dural_height(compartments, grid):
    """Return the signed distance to the compartments' envelopes, which the dura follows."""
    envelope = np.zeros(grid.shape, bool)
    for inside in compartments:
        dilated = dilate_mask(Volume(inside, grid), _DURAL_CLOSING_MM)
        envelope |= erode_mask(dilated, _DURAL_CLOSING_MM).data
    outside, inside = (compute_distance_map(Volume(mask, grid)) for mask in (envelope, ~envelope))
    return gaussian_filter_voxels(outside - inside - 0.5 * np.sign(outside - inside), 0.8)
