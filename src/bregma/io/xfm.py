"""MNI transform files, as the MINC tools and FreeSurfer's talairach.xfm have them."""

import re

import numpy as np

from bregma.errors import InputError
from bregma.geometry import IDENTITY, Affine

SIGNATURE = "MNI Transform File"


def parse_xfm(text: str) -> Affine:
    """Return the inverse of the file's steps, which map source (moving) points to the target."""
    _, *steps = re.split(r"Transform_Type\s*=", re.sub("[%#].*", "", text))
    if not steps:
        raise InputError("expected at least one Transform_Type, received none")
    to_fixed = IDENTITY
    for step in steps:
        if (kind := step.partition(";")[0].strip()) != "Linear":
            raise InputError(f"expected the Transform_Type Linear, received {kind!r}")
        match = re.search(r"Linear_Transform\s*=([^;=]*);", step)
        if match is None or len(numbers := match[1].split()) != 12:
            raise InputError("expected a Linear_Transform of 12 numbers and a closing ';'")
        matrix = Affine(np.array([*numbers, 0, 0, 0, 1], float).reshape(4, 4))
        is_inverted = re.search(r"Invert_Flag\s*=\s*True", step)
        to_fixed = (matrix.inverse() if is_inverted else matrix) @ to_fixed
    return to_fixed.inverse()
