"""Thickness, area and volume by cortical region, and volumes by structure."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from bregma.compute import Array
from bregma.cortex.hemisphere import Hemisphere
from bregma.cortex.parcellation import Parcellation
from bregma.geometry import Mesh, Volume
from bregma.geometry.meshes.shape import (
    compute_dot_products,
    compute_vector_areas,
    compute_vertex_areas,
)
from bregma.preprocessing.brain_preparation import Brain
from bregma.preprocessing.structures import FREESURFER_LABELS, Structure
from bregma.types import Side

# FreeSurfer's scale factor for eTIV, in MNI305, whose volume is within 1% of MNI152's.
_TEMPLATE_INTRACRANIAL_ML = 1948.1


@dataclass(frozen=True)
class RegionStats:
    """One row of cortex_stats.tsv. `thickness_mm` is None for a region without vertices."""

    hemisphere: Side
    region: str
    thickness_mm: float | None
    area_mm2: float
    volume_ml: float


@dataclass(frozen=True)
class StructureStats:
    """One row of volume_stats.tsv. The last three fields are None for a midline structure.

    `asymmetry_percent` is 100 (left - right) / mean(left, right).
    """

    structure: str
    volume_ml: float
    left_ml: float | None = None
    right_ml: float | None = None
    asymmetry_percent: float | None = None


def compute_region_stats(hemisphere: Hemisphere, parcellation: Parcellation) -> list[RegionStats]:
    """Return each region's area-weighted mean thickness, white surface area and grey volume."""
    indices, areas = parcellation.compute_region_indices(), compute_vertex_areas(hemisphere.white)
    volumes = compute_vertex_volumes(hemisphere.white, hemisphere.pial)
    sums = (
        np.bincount(indices, values, len(parcellation.regions) + 1)[1:].tolist()
        for values in (areas * hemisphere.thickness, areas, volumes / 1000)
    )
    return [
        RegionStats(hemisphere.side, region.name, thickness / area if area else None, area, volume)
        for region, thickness, area, volume in zip(
            parcellation.regions.values(), *sums, strict=True
        )
    ]


def compute_vertex_volumes(white: Mesh, pial: Mesh) -> Array:
    """Return each vertex's third of the prisms between its white and pial faces, in cubic mm."""
    # A face's vector area is quadratic in depth, so two-point Gauss quadrature is exact.
    offsets = pial.vertices - white.vertices
    first, second = (
        compute_vector_areas(Mesh(white.vertices + depth * offsets, white.faces))
        for depth in (0.5 - 12**-0.5, 0.5 + 12**-0.5)
    )
    return compute_dot_products(offsets, (first + second) / 2)


def estimate_intracranial_volume(brain: Brain) -> float:
    """Return the intracranial volume in mL by atlas scaling (Buckner et al., NeuroImage 2004).

    The affine is fitted to the brain, so wide CSF spaces lower the estimate. The brain mask
    includes them, and is a lower bound.
    """
    scale = abs(float(np.linalg.det(brain.to_template.linear.matrix)))
    return max(_TEMPLATE_INTRACRANIAL_ML / scale, float(brain.mask.compute_mask_ml()))


def compute_structure_stats(
    segmentation: Volume, region_stats: Iterable[RegionStats], intracranial_ml: float
) -> list[StructureStats]:
    """Return the intracranial volume, and then each structure's volume and asymmetry.

    `segmentation` holds FreeSurfer's aseg numbers. The cortex is the sum of `region_stats`.
    """
    volumes_ml = np.bincount(segmentation.data.ravel(), minlength=256) * (
        segmentation.grid.voxel_volume / 1000
    )
    cortex_ml = {"lh": 0.0, "rh": 0.0}
    for row in region_stats:
        cortex_ml[row.hemisphere] += row.volume_ml
    rows = [StructureStats("Intracranial", intracranial_ml)]
    for structure, (name, left_label, right_label) in FREESURFER_LABELS.items():
        left, right = volumes_ml[[left_label, right_label]].tolist()
        if structure == Structure.CEREBRAL_CORTEX:
            left, right = cortex_ml["lh"], cortex_ml["rh"]
        if left_label == right_label:
            rows.append(StructureStats(name, left))
        else:
            asymmetry = 200 * (left - right) / (left + right) if left + right else None
            rows.append(StructureStats(name, left + right, left, right, asymmetry))
    return rows
