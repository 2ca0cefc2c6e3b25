import numpy as np

from bregma.cortex.spherical_demons import (
    MAP_LEVEL,
    SphericalDemonsLevel,
    apply_inverse_warp,
    register_spheres,
)
from bregma.geometry import Affine
from bregma.geometry.meshes.shape import compute_norms
from bregma.geometry.meshes.sphere import get_icosphere, project_to_sphere
from bregma.geometry.meshes.unflip import find_flipped_faces


def test_register_spheres_recovers_known_warp():
    sphere = get_icosphere(MAP_LEVEL)
    moving = sphere.neighbours.smooth_values(np.random.default_rng(0).normal(size=(40962, 2)), 7.0)
    moving /= moving.std()
    expected = project_to_sphere(
        Affine.rigid((3, -2, 2))(sphere.vertices) + 4 * np.sin(sphere.vertices / 25)
    )
    fixed = sphere.locate_points(expected).interpolate_values(moving)
    schedule = [
        SphericalDemonsLevel(4, 6.0, 30, (1, 1), 0.5),
        SphericalDemonsLevel(5, 2.0, 30, (1, 1), 0.5),
    ]
    warp = register_spheres(fixed, np.ones_like(fixed), moving, schedule)
    assert compute_norms(expected - sphere.vertices).mean() > 5
    assert compute_norms(warp.vertices - expected[:10242]).mean() < 0.5
    assert compute_norms(apply_inverse_warp(expected, warp, 5) - sphere.vertices).mean() < 0.5
    assert not find_flipped_faces(warp).any()
