"""A coarse atlas on the MNI152 template, model-labelled from one FreeSurfer subject."""

from enum import IntEnum
from functools import cache
from pathlib import Path

import numpy as np

from bregma.data import DATA_DIRECTORY
from bregma.geometry import Grid, Volume

ATLAS_FILE = DATA_DIRECTORY / "regions.npz"


class Region(IntEnum):
    """A bilateral atlas label. CSF and background voxels take the closest region's label."""

    CEREBELLUM = 1
    BRAINSTEM = 2
    VENTRICLE = 3
    NUCLEI = 4
    CALLOSUM = 5
    HIPPOCAMPUS = 6  # with the amygdala
    WHITE = 7
    FRONTAL = 8
    PARIETAL = 9
    TEMPORAL = 10
    OCCIPITAL = 11
    CINGULATE = 12
    INSULA = 13


LOBES = tuple(region for region in Region if region >= Region.FRONTAL)


@cache
def load_region_atlas() -> Volume:
    """Load each voxel's `Region`, in the template's space."""
    return read_atlas_volume(ATLAS_FILE, "regions")


def read_atlas_volume(path: Path, key: str) -> Volume:
    """Read the label array `key`, with its affine, from a shipped atlas."""
    with np.load(path) as stored:
        labels = stored[key]
        return Volume(labels, Grid(labels.shape, stored["affine"]))
