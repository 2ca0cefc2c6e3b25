"""Segmentation of the cortical ribbon by a network, which tells cortex from dura and vessels."""

from functools import cache

import numpy as np
from safetensors.numpy import load_file

from bregma.compute import Array
from bregma.data import DATA_DIRECTORY
from bregma.geometry import Grid, Volume, resample
from bregma.preprocessing.brain_preparation import Brain
from bregma.preprocessing.ribbon_network import REGION_STRIDE, SHAPE_MULTIPLE, predict_fractions

RIBBON_WEIGHTS_FILE = DATA_DIRECTORY / "ribbon.safetensors"


@cache
def load_ribbon_weights() -> dict[str, Array]:
    """Load the network's tensors as float32."""
    stored = load_file(RIBBON_WEIGHTS_FILE)
    return {name: tensor.astype(np.float32) for name, tensor in stored.items()}


def segment_ribbon(brain: Brain, regions: Volume) -> Volume:
    """Return the sum of each voxel's fractions inside the white and inside the pial surface."""
    # Permuting the axes makes the brain upright to within 45 degrees, without interpolation.
    box = brain.mask.find_bounding_box(2)
    grid = brain.image.grid.crop_to_box(box)
    order, flips = Grid(grid.shape, brain.to_template.linear.matrix @ grid.affine).find_ras_layout()
    image, regions = (
        volume.crop_to_box(box).permute_axes(order).crop_to_box(flips)
        for volume in (brain.image, regions)
    )
    padding = [(0, -size % SHAPE_MULTIPLE) for size in image.grid.shape]
    intensities = np.pad(image.data.astype(np.float32), padding)
    labels = np.pad(regions.data, padding, "edge")[(slice(None, None, REGION_STRIDE),) * 3]
    fractions = predict_fractions(load_ribbon_weights(), intensities, labels)
    upright = Volume(fractions, Grid(fractions.shape, image.grid.affine))
    return brain.image.with_data(
        resample(upright, onto=brain.image.grid, interpolation="nearest").data
    )
