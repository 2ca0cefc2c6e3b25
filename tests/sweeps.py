"""Small sweeps with known contents, built without Bregma's own simulator."""

import numpy as np
from scipy import ndimage

from bregma.geometry import Grid, Volume
from bregma.synthesis.pairs import TrainingPair
from bregma.ultrasound.normalisation import NormalisedUltrasound

PROBE, APEX = np.array([0, 0, 22.0]), np.array([0, 0, 55.0])


def create_sector_sweep(spacing=0.5, seed=0):
    """Return speckled tissue of mean intensity 1, in a sector under a probe that points down."""
    grid = Grid.from_centre(np.array([56, 56, 48]) / spacing, spacing)
    x, y, z = np.moveaxis(grid.compute_points(), -1, 0)
    inside = (np.maximum(abs(x), abs(y)) < 0.35 * (APEX[2] - z)) & (abs(z) < 22)
    speckle = np.random.default_rng(seed).gamma(12, 1 / 12, grid.shape)
    return Volume(np.where(inside, speckle, np.nan).astype(np.float32), grid)


def compute_distances(grid, centre):
    return np.linalg.norm(grid.compute_points() - centre, axis=-1)


def create_blob_pair(seed, subject="a"):
    """Return a training pair with blobs that are bright in the sweep and dark in the MRI."""
    ultrasound = create_sector_sweep(1.0, seed)
    noise = ndimage.gaussian_filter(
        np.random.default_rng(seed).normal(size=ultrasound.grid.shape), 4
    )
    blobs = np.tanh(3 * noise / noise.std())
    image = ultrasound.with_data((ultrasound.data * 2**blobs).astype(np.float32))
    target = ultrasound.with_data((0 * ultrasound.data - 0.5 * blobs).astype(np.float32))
    return TrainingPair(subject, NormalisedUltrasound(image, PROBE), {"t1": target})
