"""The MNI152 template: ICBM 2009a, symmetric, without a skull."""

from functools import cache
from itertools import pairwise
from typing import Literal

import numpy as np

from bregma.data import DATA_DIRECTORY
from bregma.geometry import Grid, Volume

MNI_SPACE = "MNI152NLin2009aSym"  # The template's name in BIDS and TemplateFlow.
MNI_FILE = DATA_DIRECTORY / "mni152.npz"


@cache
def load_mni_template(kind: Literal["t1", "gm", "wm"] = "t1") -> Volume:
    """Load the T1, or the grey or white matter probability, at 1 mm and scaled to 0-1."""
    with np.load(MNI_FILE) as stored:
        # The file holds the left half and the midline, as differences along x modulo 256.
        left, affine = np.ascontiguousarray(stored[kind]), stored["affine"]
    for previous, plane in pairwise(left):  # Several times faster than `cumsum`.
        plane += previous
    data = np.divide(np.concatenate([left, left[-2::-1]]), 255, dtype=np.float32)
    return Volume(data, Grid(data.shape, affine))
