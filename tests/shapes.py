"""Ellipsoids and ellipsoidal head phantoms, for tests with closed-form results."""

import numpy as np

from bregma.geometry import Affine, Volume

BRAIN_RADII = (62, 80, 52)


def make_ellipsoid(grid, radii, centre=(0, 0, 0), degrees=(0, 0, 0)):
    local = Affine.rigid(degrees, centre).inverse()(grid.compute_points())
    return Volume(((local / np.float32(radii)) ** 2).sum(axis=-1) <= 1, grid)


def make_simple_head(grid, seed=0):
    """Return a noisy brain in a dark skull and a bright scalp, with a bright spot on the left."""
    brain, skull, scalp = (
        make_ellipsoid(grid, np.add(BRAIN_RADII, margin_mm)).data for margin_mm in (0, 7, 14)
    )
    spot = make_ellipsoid(grid, 12, (-30, 0, 0)).data
    noiseless = 300.0 * spot + 400 * brain + 600 * (scalp & ~skull) + 20
    noise = np.random.default_rng(seed).normal(0, 5, grid.shape)
    return Volume((noiseless + noise).astype(np.float32), grid)


def make_head_with_face(grid):
    """Return `make_simple_head` with a jaw, nose, lips and ears, and its skin mask."""
    head = make_simple_head(grid)
    skull = make_ellipsoid(grid, np.add(BRAIN_RADII, 14)).data
    parts = [
        ((55, 60, 55), (0, 28, -55)),
        ((14, 24, 26), (0, 92, -38)),
        ((26, 12, 9), (0, 82, -76)),
        *(((10, 14, 26), (side * 78, 0, -20)) for side in (-1, 1)),
    ]
    face = np.any([make_ellipsoid(grid, *part).data for part in parts], axis=0) & ~skull
    return head.with_data(head.data + np.float32(450) * face), head.with_data(face | skull)
