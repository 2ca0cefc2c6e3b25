"""Build the region and structure atlases: python tools/build_atlas.py FREESURFER_SUBJECT

The subject's labels are merged into regions and carried to the MNI152 template. The template is
symmetric, so each side votes for both.
"""

import sys
from pathlib import Path

import nibabel
import numpy as np

from bregma.fcd.regions import LOBE_PARCELS
from bregma.geometry import Grid, Volume, resample_labels
from bregma.geometry.filters import gaussian_filter_voxels
from bregma.geometry.morphology import fill_from_nearest
from bregma.preprocessing.atlas import ATLAS_FILE, Region
from bregma.preprocessing.brain_preparation import prepare_brain
from bregma.preprocessing.structure_segmentation import (
    STRUCTURE_ATLAS_FILE,
    load_normalised_template,
)
from bregma.preprocessing.structures import DEEP_GREY, FREESURFER_LABELS, Structure
from bregma.preprocessing.template import load_mni_template
from bregma.registration.demons import register_demons

SUBCORTICAL = {
    Region.CEREBELLUM: (7, 8, 46, 47),
    Region.BRAINSTEM: (15, 16, 85),
    Region.VENTRICLE: (4, 14, 31, 43, 63),
    Region.NUCLEI: (10, 11, 12, 13, 26, 28, 49, 50, 51, 52, 58, 60),
    Region.CALLOSUM: (251, 252, 253, 254, 255),
    Region.HIPPOCAMPUS: (5, 17, 18, 44, 53, 54),
    Region.WHITE: (2, 41, 77),
}
# The template's median intensities, relative to white matter. The thalamus has that of its lateral
# border, so that the border is matched there.
NUCLEUS_INTENSITIES = {
    Structure.THALAMUS: 0.95,
    Structure.CAUDATE: 0.816,
    Structure.PUTAMEN: 0.88,
    Structure.PALLIDUM: 0.945,
    Structure.ACCUMBENS: 0.765,
    Structure.VENTRAL_DIENCEPHALON: 0.885,
}


def read_freesurfer_volume(path):
    image = nibabel.load(path)
    return Volume(np.asarray(image.dataobj), Grid(image.shape, image.affine))


def build_structure_lookup():
    lookup = np.zeros(3000, np.uint8)
    for structure, (_, left, right) in FREESURFER_LABELS.items():
        lookup[[left, right]] = structure
    lookup[1000:] = Structure.CEREBRAL_CORTEX
    lookup[[31, 63]] = Structure.LATERAL_VENTRICLE  # choroid plexus
    # Vessels, hypointensities and the corpus callosum.
    lookup[[30, 62, 77, *SUBCORTICAL[Region.CALLOSUM]]] = Structure.CEREBRAL_WHITE_MATTER
    return lookup


def symmetrise_labels(labels, classes):
    votes = np.stack([gaussian_filter_voxels(labels == label, 0.8) for label in classes])
    return np.array(list(classes), np.uint8)[(votes + votes[:, ::-1]).argmax(axis=0)]


def render_nuclei(image, structures):
    """Redraw the nuclei from their labels, since FreeSurfer's T1.mgz makes most of them white."""
    labels = resample_labels(structures, onto=image.grid).data
    lookup = np.array([NUCLEUS_INTENSITIES.get(structure, 0) for structure in Structure])
    weight = gaussian_filter_voxels(lookup[labels] > 0, 0.6)
    return image.with_data(image.data * (1 - weight) + gaussian_filter_voxels(lookup[labels], 0.6))


def register_structures(brain, structures, warp):
    """Return `structures` on the template through `warp`, with a stiffer fit of the nuclei."""
    template = load_normalised_template()
    labels = resample_labels(structures, warp, onto=template.grid).data
    is_deep = np.isin(labels, DEEP_GREY)
    box = template.with_data(is_deep | is_deep[::-1]).find_bounding_box(14)
    fixed, moving = template.crop_to_box(box), render_nuclei(brain.image, structures)
    stiff = register_demons(fixed, moving, brain.to_template.linear.inverse(), diffusion_sigma=1.5)
    labels[box] = resample_labels(structures, stiff, onto=fixed.grid).data
    return labels


def main(subject_directory):
    lookup_table = np.zeros(3000, np.uint8)
    for region, labels in SUBCORTICAL.items():
        lookup_table[list(labels)] = region
    for region, parcels in LOBE_PARCELS.items():
        lookup_table[np.add.outer((1000, 2000), parcels)] = region
    labels = read_freesurfer_volume(subject_directory / "mri" / "aparc+aseg.mgz")
    brain, template = (
        prepare_brain(read_freesurfer_volume(subject_directory / "mri" / "T1.mgz")),
        load_mni_template(),
    )
    warp = register_demons(template, brain.image, brain.to_template.linear.inverse())
    regions = resample_labels(
        labels.with_data(lookup_table[labels.data]), warp, onto=template.grid
    ).data
    regions = fill_from_nearest(regions, regions > 0)
    structures = labels.with_data(build_structure_lookup()[labels.data])
    structures = register_structures(brain, structures, warp)
    assert abs(template.grid.centre[0]) < 1e-3, "flipping the first axis must mirror the template"
    affine = template.grid.affine
    np.savez_compressed(ATLAS_FILE, regions=symmetrise_labels(regions, Region), affine=affine)
    np.savez_compressed(
        STRUCTURE_ATLAS_FILE, structures=symmetrise_labels(structures, Structure), affine=affine
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
