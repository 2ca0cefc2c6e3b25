"""Random label maps, for training a registration network without anatomical images."""

import numpy as np

from bregma.compute import Array
from bregma.geometry import Grid, Volume, resample_labels
from bregma.geometry.filters import gaussian_filter_voxels
from bregma.simulation.noise import sample_random_warp, sample_smooth_noise

LABEL_COUNT = 5


def sample_shape_pair(size: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Sample two cubic images of `size` voxels, and their label maps, 1-2 voxels apart.

    Label intensities differ only slightly between the two, as between a synthetic and a real MRI.
    """
    grid = Grid.from_centre(size, 1.0)
    noise = gaussian_filter_voxels(
        rng.standard_normal((*grid.shape, LABEL_COUNT), np.float32), rng.uniform(2, 4)
    )
    label_map, intensities = Volume(noise.argmax(axis=-1), grid), rng.random(LABEL_COUNT)
    images, labels = [], []
    for _ in range(2):
        warp = sample_random_warp(grid, 8.0, rng.uniform(0, 1.2), rng)
        labels.append(resample_labels(label_map, warp, onto=grid).data)
        image = (intensities + rng.normal(0, 0.08, LABEL_COUNT))[labels[-1]]
        image = gaussian_filter_voxels(image, rng.uniform(0.4, 1.3)) + 0.03 * sample_smooth_noise(
            grid, 3.0, rng
        )
        images.append(image + rng.uniform(0, 0.03) * rng.standard_normal(grid.shape))
    return np.array(images, np.float32), np.array(labels)
