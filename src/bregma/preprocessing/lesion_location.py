"""A lesion's coordinates in MNI152 space, and its overlap with the atlas."""

from dataclasses import dataclass

import numpy as np

from bregma.geometry import Transform, Volume
from bregma.measure.lesion_volume import map_lesion_voxels
from bregma.preprocessing.atlas import Region, load_region_atlas

_REGION_NAMES = {
    Region.NUCLEI: "deep nuclei",
    Region.CALLOSUM: "corpus callosum",
    Region.HIPPOCAMPUS: "hippocampus and amygdala",
    Region.WHITE: "white matter",
}


@dataclass(frozen=True)
class RegionOverlap:
    """The part of a lesion in one side of an atlas region.

    Attributes:
        side: "left" or "right".
        region: The region's name.
        volume_ml: The volume of that part in the scan.
        lesion_percent: Its percentage of the lesion.
    """

    side: str
    region: str
    volume_ml: float
    lesion_percent: float


@dataclass(frozen=True)
class LesionLocation:
    """A lesion's position in MNI152NLin2009aSym, in RAS mm.

    Attributes:
        centroid_mm: Its centre of mass.
        minimum_mm: The lowest x, y and z of its voxel centres.
        maximum_mm: The highest x, y and z of its voxel centres.
        regions: Its overlap with the atlas, the largest first.
    """

    centroid_mm: list[float]
    minimum_mm: list[float]
    maximum_mm: list[float]
    regions: list[RegionOverlap]


def locate_lesion(lesion: Volume, from_mni: Transform) -> LesionLocation:
    """Locate the mask `lesion`, given the transform from MNI152 points to its points."""
    points, volumes_ml = map_lesion_voxels(lesion, from_mni)
    atlas = load_region_atlas()
    labels = atlas.data[tuple(atlas.grid.round_indices(atlas.grid.to_index(points)).T)]
    keys, counts = np.unique(2 * labels.astype(int) + (points[:, 0] > 0), return_counts=True)
    overlaps = []
    for index in np.argsort(-counts, kind="stable"):
        label, is_right = divmod(int(keys[index]), 2)
        overlaps.append(
            RegionOverlap(
                "right" if is_right else "left",
                _REGION_NAMES.get(Region(label), Region(label).name.lower()),
                float(counts[index] * lesion.grid.voxel_volume / 1000),
                float(100 * counts[index] / len(points)),
            )
        )
    centroid = np.average(points, axis=0, weights=volumes_ml)
    return LesionLocation(
        centroid.tolist(), points.min(axis=0).tolist(), points.max(axis=0).tolist(), overlaps
    )
