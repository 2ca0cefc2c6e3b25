"""Soft tissue boundaries for the simulators."""

import numpy as np

from bregma.compute import Array


def apply_ramp(values: Array, width: float, midpoint: float = 0) -> Array:
    """Map `values` linearly from 0 to 1 over an interval of `width` centred on `midpoint`."""
    return np.asarray(np.clip((values - midpoint) / width + 0.5, 0, 1))
