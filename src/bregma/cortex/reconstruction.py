"""The result of cortical reconstruction from one T1."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bregma.compute import Array, parallel_map
from bregma.cortex import aparc_aseg, derived_surfaces, regional_stats
from bregma.cortex.hemisphere import Hemisphere
from bregma.cortex.inflation import Inflation, NarrowBand, partition_bands
from bregma.cortex.parcellation import (
    Parcellation,
    SurfaceAtlas,
    load_desikan_killiany,
    transfer_atlas,
)
from bregma.cortex.scan_quality import ScanQuality
from bregma.cortex.surface_quality import SurfaceQuality
from bregma.geometry import Grid, Mesh, Volume
from bregma.preprocessing.brain_preparation import Brain
from bregma.preprocessing.structure_segmentation import correct_fractions, segment_structures
from bregma.preprocessing.tissue_segmentation import Tissue
from bregma.result import Result
from bregma.verdict import Verdict


@dataclass(frozen=True, eq=False)
class Cortex(Result):
    """The result of `reconstruct_cortex`.

    Attributes:
        brain: The preprocessed image, its mask and its transform to MNI152.
        tissue: The tissue segmentation.
        hemispheres: The left and the right hemisphere, or none if no surfaces could be made.
        scan: The quality measures of the T1.
        qualities: The quality measures of each hemisphere's surfaces.
        verdict: The outcome of quality control, with its reasons.
    """

    brain: Brain
    tissue: Tissue
    hemispheres: list[Hemisphere]
    scan: ScanQuality
    qualities: list[SurfaceQuality]
    verdict: Verdict

    def summarise_measures(self) -> dict[str, object]:
        """Collect the quality measures and the tissue volumes.

        Returns:
            The measures of summary.json.
        """
        measures: dict[str, object] = {"scan": self.scan}
        if self.scan.is_t1:
            measures["volumes"] = {
                f"{name}_ml": fraction.data.sum() / 1000
                for name, fraction in self.tissue_fractions.items()
            }
        return measures | dict(zip(("left", "right"), self.qualities, strict=False))

    def compute_ribbon_mask(self, depth_mm: float = 0.0) -> Volume:
        """Compute the mask of the cortical ribbon, without the medial wall.

        Args:
            depth_mm: How far the mask extends below the white surface.

        Returns:
            A boolean volume on the grid of `brain.image`, which ends at the pial surface.
        """
        inside = np.zeros(self.brain.image.grid.shape, bool)
        for hemisphere, band in zip(self.hemispheres, self.bands, strict=True):
            in_ribbon = (band.heights > -depth_mm) & (
                band.heights < band.coordinates.interpolate_values(hemisphere.thickness)
            )
            inside.flat[band.voxels] = in_ribbon & (
                band.coordinates.interpolate_values(hemisphere.cortex) > 0.5
            )
        return self.brain.image.with_data(inside)

    @cached_property
    def segmentation(self) -> Volume:
        """FreeSurfer's aseg numbers on the grid of `brain.image`, and 0 in an excluded lesion."""
        surfaces = [(hemisphere.white, hemisphere.pial) for hemisphere in self.hemispheres]
        return segment_structures(self.brain, self.tissue, surfaces)

    @cached_property
    def tissue_fractions(self) -> dict[str, Volume]:
        """Each voxel's `csf`, `grey` and `white` fraction, with the deep nuclei as grey matter."""
        return correct_fractions(self.tissue, self.segmentation, self.brain.excluded)

    @cached_property
    def inflations(self) -> list[Inflation]:
        """Each hemisphere's mapping to and from its inflated domain."""
        grid = self.brain.image.grid
        return parallel_map(lambda hemisphere: Inflation(hemisphere.white, grid), self.hemispheres)

    @cached_property
    def bands(self) -> list[NarrowBand]:
        """The voxels near each hemisphere's white surface, and not nearer the other's."""
        return partition_bands(self.inflations)

    @cached_property
    def parcellations(self) -> list[Parcellation]:
        """Each hemisphere's Desikan-Killiany regions."""
        return self.parcellate(
            {
                hemisphere.side: load_desikan_killiany(hemisphere.side)
                for hemisphere in self.hemispheres
            }
        )

    @cached_property
    def inflated_surfaces(self) -> list[Mesh]:
        """Each hemisphere's white surface, smoothed until its sulci are open."""
        return parallel_map(
            derived_surfaces.inflate_surface, [hemisphere.white for hemisphere in self.hemispheres]
        )

    @property
    def midthickness_surfaces(self) -> list[Mesh]:
        """Each hemisphere's surface midway between white and pial."""
        return [
            Mesh(hemisphere.midthickness_vertices, hemisphere.white.faces)
            for hemisphere in self.hemispheres
        ]

    def parcellate(self, atlas: SurfaceAtlas) -> list[Parcellation]:
        """Transfer an fsaverage atlas to the surfaces.

        Args:
            atlas: The result of `read_atlas`.

        Returns:
            Each hemisphere's regions. Vertices outside `Hemisphere.cortex` are unlabelled.
        """
        return parallel_map(
            lambda hemisphere: transfer_atlas(atlas[hemisphere.side], hemisphere), self.hemispheres
        )

    def compute_region_stats(
        self, parcellations: Sequence[Parcellation] | None = None
    ) -> list[regional_stats.RegionStats]:
        """Measure the thickness, area and volume of each cortical region.

        Args:
            parcellations: The result of `parcellate`. The default is Desikan-Killiany.

        Returns:
            The rows of cortex_stats.tsv.
        """
        pairs = zip(self.hemispheres, parcellations or self.parcellations, strict=True)
        return [row for pair in pairs for row in regional_stats.compute_region_stats(*pair)]

    def compute_structure_stats(
        self, segmentation: Volume | None = None
    ) -> list[regional_stats.StructureStats]:
        """Measure the intracranial volume, and each structure's volume and asymmetry.

        Args:
            segmentation: An edited copy of `segmentation`, or another program's aseg.

        Returns:
            The rows of volume_stats.tsv.
        """
        intracranial_ml = regional_stats.estimate_intracranial_volume(self.brain)
        return regional_stats.compute_structure_stats(
            segmentation or self.segmentation, self.compute_region_stats(), intracranial_ml
        )

    def build_aparc_aseg(self, grid: Grid, segmentation: Volume | None = None) -> Volume:
        """Combine the Desikan-Killiany regions with the segmented structures.

        Args:
            grid: The grid of the result, such as the T1's.
            segmentation: An edited copy of `segmentation`, or another program's aseg.

        Returns:
            FreeSurfer's aparc+aseg numbers.
        """
        return aparc_aseg.build_aparc_aseg(
            segmentation or self.segmentation, self.hemispheres, self.parcellations, grid
        )

    def resample_to_fsaverage5(self) -> list[dict[str, Array]]:
        """Resample the vertex measures, so that they can be compared between subjects.

        Returns:
            Each hemisphere's `thickness`, `curvature`, `depth` and `cortex`, at 10,242 vertices.
        """
        return parallel_map(derived_surfaces.resample_to_fsaverage5, self.hemispheres)
