"""Build the shipped MNI152 and fsaverage5 files from nilearn's copies, without loss.

python tools/build_templates.py
"""

import nibabel
import numpy as np
from nilearn import datasets

from bregma.cortex.spherical_mapping import FSAVERAGE5_FILE
from bregma.cortex.surfaces import SIDES, get_side_name
from bregma.preprocessing.template import MNI_FILE

MNI_LOADERS = {
    "t1": datasets.load_mni152_template,
    "gm": datasets.load_mni152_gm_template,
    "wm": datasets.load_mni152_wm_template,
}


def read_fsaverage5(name, side):
    """Return the arrays of an fsaverage5 file: white, pial, sphere, sulc, curv or thick."""
    path = datasets.fetch_surf_fsaverage("fsaverage5")[f"{name}_{get_side_name(side)}"]
    return tuple(array.data for array in nibabel.load(path).darrays)


def build_mni_file():
    """Store each 8-bit image up to its midline, as differences along x, which compress better."""
    arrays = {}
    for kind, load_image in MNI_LOADERS.items():
        image = load_image(resolution=1)
        levels = np.rint(255 * image.get_fdata()).astype(np.uint8)
        assert np.array_equal(levels, levels[::-1]), f"{kind} is not symmetric"
        left = levels[: len(levels) // 2 + 1]
        arrays[kind] = np.asfortranarray(np.diff(left, axis=0, prepend=np.uint8(0)))
    np.savez_compressed(MNI_FILE, affine=image.affine, **arrays)


def build_fsaverage5_file():
    faces = read_fsaverage5("sphere", "lh")[1]
    arrays = {}
    for name in ("white", "sphere"):
        for side in SIDES:
            arrays[f"{side}_{name}"], own_faces = read_fsaverage5(name, side)
            assert np.array_equal(own_faces, faces), f"{side}.{name} has other faces"
    np.savez_compressed(FSAVERAGE5_FILE, faces=faces, **arrays)


if __name__ == "__main__":
    build_mni_file()
    build_fsaverage5_file()
