"""Cluster ranking in the patient's space: from ranked peaks to labelled voxels and table rows."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from bregma.compute import Array, parallel_map
from bregma.fcd import map18
from bregma.fcd.extraction import remove_exterior
from bregma.fcd.regions import RegionLocator
from bregma.fcd.residuals import SurfaceProjector
from bregma.fcd.scoring import AnomalyScores, compute_empirical_p_value
from bregma.fcd.stability import Candidate
from bregma.geometry import Volume, resample, sample_volume
from bregma.geometry.morphology import dilate_mask, erode_mask
from bregma.types import Method

# Heuristic. It affects only the list in `Cluster.features`.
_MIN_REPORTED_Z_SCORE = 3.0
# These were set on planted lesions. The level is on the tissue scale.
_MAX_DEPTH_MM, _MIN_TISSUE_LEVEL = 3.0, 0.5
_CLOSING_RADIUS_MM = 6.0


@dataclass(frozen=True)
class Cluster:
    """One candidate lesion.

    Attributes:
        rank: The position in descending order of `strength`, from 1.
        marked: Whether `strength` exceeds the detection threshold.
        side: "left" or "right".
        lobe: The lobe that contains most of its voxels.
        x: The centroid's right coordinate in the scan's RAS mm.
        y: Its anterior coordinate.
        z: Its superior coordinate.
        volume_ml: The volume of its voxels.
        strength: The combined score at its peak, or its median under perturbations of the scan if
            that lowers it to the threshold.
        healthy_percent: The percentage of the norms' controls with a cluster at least as strong.
        features: The names of the features with a z-score of 3 or more.
        region: The Desikan-Killiany region of `lobe` that contains most of its voxels.
        mni_x: The centroid's right coordinate in MNI152 mm.
        mni_y: Its anterior coordinate.
        mni_z: Its superior coordinate.
        stability_percent: The percentage of perturbations of the scan in which it exceeds the
            threshold. It is None if its peak score doesn't, and for the method "map18".
    """

    rank: int
    marked: bool
    side: str
    lobe: str
    x: float
    y: float
    z: float
    volume_ml: float
    strength: float
    healthy_percent: float
    features: str
    region: str
    mni_x: float
    mni_y: float
    mni_z: float
    stability_percent: float | None = None

    @property
    def centre(self) -> tuple[float, float, float]:
        """The centroid in RAS mm."""
        return self.x, self.y, self.z

    @property
    def mni_centre(self) -> tuple[float, float, float]:
        """The centroid in MNI152 mm."""
        return self.mni_x, self.mni_y, self.mni_z


def find_clusters(
    projector: SurfaceProjector,
    scores: AnomalyScores,
    candidates: list[Candidate],
    threshold: float,
    control_strengths: Array,
    method: Method,
) -> tuple[list[Cluster], Volume, dict[str, Volume]]:
    """Return the ranked clusters, a label volume of their ranks, and the score volumes by name.

    Each of `candidates` is projected to voxels, and takes those above half its maximum membership
    that no higher rank has taken. It is marked if its strength exceeds `threshold`.
    """
    tissue = projector.cortex.tissue

    def project_to_volume(values: Array) -> Volume:
        if method == "map18":
            return resample(
                map18.to_volume(values), projector.cortex.brain.to_template, onto=projector.grid
            )
        return Volume(projector(values).data * is_searched, projector.grid)

    def project_to_voxels(indicator: Array) -> tuple[Array, Array]:
        if method == "map18":
            membership = project_to_volume(indicator).data
            return np.flatnonzero(membership), membership[membership != 0]
        voxels, membership = projector.project_sparse(indicator)
        return voxels, membership * is_searched.take(voxels)

    locate_region = RegionLocator(projector.cortex)
    is_tissue = remove_exterior(tissue).data > _MIN_TISSUE_LEVEL
    is_searched = is_tissue & (projector.heights > -_MAX_DEPTH_MM)
    ranks = np.zeros(projector.grid.shape, np.uint8)
    clusters: list[Cluster] = []
    for candidate in candidates:
        members, strength = candidate.members, candidate.strength
        indicator = np.zeros(len(scores.total), np.float32)
        indicator[members] = 1
        voxels, membership = project_to_voxels(indicator)
        membership *= ranks.take(voxels) == 0
        voxels = voxels[membership >= max(membership.max(initial=0) / 2, 1e-6)]
        if not len(voxels):
            continue
        indices, margin = (
            np.column_stack(np.unravel_index(voxels, ranks.shape)),
            2 * _CLOSING_RADIUS_MM,
        )
        box = projector.grid.get_box(indices.min(axis=0) - margin, indices.max(axis=0) + margin)
        ranks.put(voxels, rank := len(clusters) + 1)
        outline = _close_outline(
            Volume(ranks[box] == rank, projector.grid.crop_to_box(box)),
            is_tissue[box] & (ranks[box] == 0),
        )
        ranks[box][outline.data] = rank
        peak_z_scores = {
            name: z[members].max()
            for name, z in scores.z_scores.items()
            if z[members].max() >= _MIN_REPORTED_Z_SCORE
        }
        points = outline.grid.to_world(np.argwhere(outline.data))
        side, lobe, region = locate_region(points)
        x, y, z = points.mean(axis=0).tolist()
        mni_x, mni_y, mni_z = projector.cortex.brain.to_template((x, y, z)).tolist()
        clusters.append(
            Cluster(
                rank,
                strength > threshold,
                side,
                lobe,
                x,
                y,
                z,
                float(len(points) * projector.grid.voxel_volume / 1000),
                strength,
                100 * compute_empirical_p_value(strength, control_strengths),
                ", ".join(
                    sorted(
                        peak_z_scores, key=lambda name: (name == "asymmetry", -peak_z_scores[name])
                    )
                ),
                region,
                mni_x,
                mni_y,
                mni_z,
                stability_percent=candidate.stability and 100 * candidate.stability,
            )
        )
    named_scores = scores.get_named_scores()
    return (
        clusters,
        Volume(ranks, projector.grid),
        dict(
            zip(named_scores, parallel_map(project_to_volume, named_scores.values()), strict=True)
        ),
    )


def _close_outline(mask: Volume, is_available: Array) -> Volume:
    """Add the available voxels that `mask` encloses: the core of a lesion is far from a surface."""
    dilated = dilate_mask(mask, _CLOSING_RADIUS_MM)
    filled = dilated.with_data(ndimage.binary_fill_holes(dilated.data))
    return mask.with_data(mask.data | erode_mask(filled, _CLOSING_RADIUS_MM).data & is_available)


def compute_vertex_scores(
    projector: SurfaceProjector, scores: AnomalyScores, maps: dict[str, Volume], method: Method
) -> dict[str, list[Array]]:
    """Return each score of `find_clusters` at the vertices of the left and the right surface."""
    if method == "map18":
        sides = projector.cortex.hemispheres
        return {
            name: [sample_volume(image, side.midthickness_vertices) * side.cortex for side in sides]
            for name, image in maps.items()
        }
    return {name: projector.project_to_vertices(z) for name, z in scores.get_named_scores().items()}
