"""Segmentation of the subcortical structures, by maximum a posteriori fusion with an atlas."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from bregma.compute import Array, run_concurrently
from bregma.data import DATA_DIRECTORY
from bregma.geometry import Mesh, Volume, resample, resample_labels
from bregma.geometry.filters import gaussian_filter_voxels
from bregma.geometry.meshes.voxelise import voxelise_mesh
from bregma.geometry.morphology import dilate_mask
from bregma.preprocessing.atlas import Region, read_atlas_volume
from bregma.preprocessing.brain_preparation import Brain
from bregma.preprocessing.structures import (
    DEEP_GREY,
    FIRST_SUBCORTICAL,
    FREESURFER_LABELS,
    Structure,
)
from bregma.preprocessing.template import load_mni_template
from bregma.preprocessing.tissue_segmentation import GREY_WHITE_LEVEL, Tissue
from bregma.registration.demons import register_demons

STRUCTURE_ATLAS_FILE = DATA_DIRECTORY / "structures.npz"

# Chosen on the FreeSurfer subject and on two manually labelled scans.
_REFINEMENT_LEVELS = ((4.0, 30), (2.0, 25), (1.0, 12))
_REFINEMENT_SIGMA = 1.3
_MAX_REFINEMENT_INTENSITY = 0.92
# The rest are heuristic.
_REFINEMENT_MARGIN_MM = 8
_MIN_WHITE_PRIOR = 0.9
_PRIOR_SIGMA_MM = 1.0
_MIN_CLASS_SD = 0.07  # of white matter's intensity
_MARGIN_MM = 4
_MIDLINE_GAP_MM = 1.5
_CSF_GREY_LEVEL = 0.5
_PARTIAL_VOLUME_SIGMA_MM = 0.4


@cache
def load_structure_atlas() -> Volume:
    """Load each voxel's `Structure`, in the template's space."""
    return read_atlas_volume(STRUCTURE_ATLAS_FILE, "structures")


def segment_structures(
    brain: Brain, tissue: Tissue, surfaces: Sequence[tuple[Mesh, Mesh]]
) -> Volume:
    """Return FreeSurfer's aseg label numbers on the brain's grid.

    `surfaces` holds each hemisphere's white and pial mesh, which tell the cerebrum from dura,
    venous sinuses and vessels of the same intensity.
    """
    atlas_labels, structures = run_concurrently(
        lambda: _register_atlas(brain), lambda: _label_cerebrum(brain, tissue, surfaces)
    )
    box = atlas_labels.with_data(atlas_labels.data >= FIRST_SUBCORTICAL).find_bounding_box(
        _MARGIN_MM
    )
    fused = _fuse_labels(atlas_labels.crop_to_box(box), brain.image.data[box])
    structures[box] = np.where(fused >= FIRST_SUBCORTICAL, fused, structures[box])
    lookup = np.zeros((len(Structure), 2), np.uint8)
    for structure, (_, left, right) in FREESURFER_LABELS.items():
        lookup[structure] = left, right
    is_right = (tissue.midline_distance.data > 0).view(np.uint8)
    inside = _subtract_lesion(brain.mask, brain.excluded)
    return brain.mask.with_data(lookup[structures, is_right] * inside)


def _label_cerebrum(brain: Brain, tissue: Tissue, surfaces: Sequence[tuple[Mesh, Mesh]]) -> Array:
    """Return each voxel's `Structure` among the exterior, the cortex and the white matter."""
    structures = np.digitize(tissue.scale.data, (_CSF_GREY_LEVEL, GREY_WHITE_LEVEL))
    if surfaces:
        in_white, in_pial = (
            np.sum([voxelise_mesh(mesh, brain.image.grid).data for mesh in meshes], axis=0) >= 0.5
            for meshes in zip(*surfaces, strict=True)
        )
        # The surfaces cut through the corpus callosum, and enclose some CSF on the medial wall.
        is_medial = tissue.regions.data < Region.WHITE
        is_white = in_white & ~(is_medial & (structures == Structure.EXTERIOR))
        near_white = dilate_mask(brain.mask.with_data(in_white), _MIDLINE_GAP_MM).data
        is_white |= (
            near_white
            & (tissue.regions.data == Region.CALLOSUM)
            & (structures == Structure.CEREBRAL_WHITE_MATTER)
        )
        structures = np.select(
            [is_white, in_pial & ~in_white],
            [Structure.CEREBRAL_WHITE_MATTER, Structure.CEREBRAL_CORTEX],
        )
    return structures


def correct_fractions(
    tissue: Tissue, segmentation: Volume, excluded: Volume | None
) -> dict[str, Volume]:
    """Return the tissue fractions, with the deep nuclei as grey and none in `excluded`.

    The thalamus, putamen and pallidum are brighter than cortex in a T1, so their intensity alone
    makes them mostly white matter. Dura and vessels, which have no label, count as neither.
    """
    csf, grey, white = (fraction.data for fraction in tissue.compute_fractions().values())
    labels = [label for structure in DEEP_GREY for label in FREESURFER_LABELS[structure][1:]]
    is_deep_grey = np.isin(segmentation.data, labels)
    moved = white * gaussian_filter_voxels(is_deep_grey, _PARTIAL_VOLUME_SIGMA_MM)
    near_labels = dilate_mask(segmentation, 1.0).data
    inside = _subtract_lesion(tissue.mask, excluded)
    fractions = {
        "csf": csf,
        "grey": (grey + moved) * near_labels,
        "white": (white - moved) * near_labels,
    }
    return {name: tissue.mask.with_data(values * inside) for name, values in fractions.items()}


def _subtract_lesion(mask: Volume, excluded: Volume | None) -> Array:
    return mask.data if excluded is None else mask.data & ~excluded.data


def _register_atlas(brain: Brain) -> Volume:
    """Resample the atlas onto the brain, through a finer registration around the nuclei."""
    atlas, grid = load_structure_atlas(), brain.image.grid
    labels = resample(atlas, brain.to_template, onto=grid, interpolation="nearest")
    is_deep = np.isin(labels.data, DEEP_GREY)
    if is_deep.any():
        box = labels.with_data(is_deep).find_bounding_box(_REFINEMENT_MARGIN_MM)
        image = brain.image.crop_to_box(box)
        # Some scans show no contrast in the nuclei, such as FreeSurfer's T1.mgz. So the fit starts
        # again from the affine, is stiff, and ignores intensities close to white matter's.
        fixed, moving = (
            volume.with_data(np.minimum(volume.data, _MAX_REFINEMENT_INTENSITY))
            for volume in (image, load_normalised_template())
        )
        transform = register_demons(
            fixed,
            moving,
            brain.to_template.linear,
            levels=_REFINEMENT_LEVELS,
            diffusion_sigma=_REFINEMENT_SIGMA,
        )
        labels.data[box] = resample_labels(atlas, transform, onto=image.grid).data
    return labels


def load_normalised_template() -> Volume:
    """Load the template's T1, scaled to 1 in white matter."""
    template, is_white = load_mni_template(), load_mni_template("wm").data > _MIN_WHITE_PRIOR
    return template.with_data(template.data / np.median(template.data[is_white]))


def _fuse_labels(atlas_labels: Volume, image: Array) -> Array:
    """Return the label that maximises the smoothed atlas prior times the intensity likelihood."""
    best_posterior = np.zeros(image.shape, np.float32)
    labels = np.zeros(image.shape, np.uint8)
    for structure in Structure:
        inside = atlas_labels.with_data(atlas_labels.data == structure)
        values = image[inside.data & (image > 0)]
        if not values.size:
            continue
        low, median, high = np.percentile(values, (25, 50, 75)).tolist()
        sd = max((high - low) / 1.35, _MIN_CLASS_SD)
        box = inside.find_bounding_box(_MARGIN_MM)
        # Student's t with 3 degrees of freedom tolerates partial volumes.
        likelihood = 1 / (sd * np.square(1 + np.square((image[box] - median) / sd) / 3))
        posterior = gaussian_filter_voxels(inside.data[box], _PRIOR_SIGMA_MM) * likelihood
        labels[box][posterior > best_posterior[box]] = structure
        np.maximum(best_posterior[box], posterior, out=best_posterior[box])
    return labels
