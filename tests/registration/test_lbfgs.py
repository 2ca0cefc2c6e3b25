import numpy as np
from scipy.optimize import rosen, rosen_der
from scipy.spatial.transform import Rotation

from bregma.registration.lbfgs import minimise_lbfgs
from bregma.registration.mutual_information import MutualInformation
from bregma.registration.poses import sample_uniform_rotations
from bregma.registration.pyramid import Pyramid, sample_mask_points
from support import FLAIR_POSE


def test_minimise_lbfgs_rosenbrock_batch():
    starts = np.random.default_rng(0).uniform(-1.5, 1.5, (12, 2))
    actual = minimise_lbfgs(
        lambda x, _: (rosen(x.T), np.array([rosen_der(row) for row in x])),
        starts,
        step=0.3,
        tolerance=1e-7,
        max_evaluations=300,
    )
    np.testing.assert_allclose(actual, 1, atol=1e-3)


def test_mutual_information_gradient_matches_finite_differences(t1, flair):
    fixed, moving = (Pyramid(scan, finest_spacing=3.0) for scan in (flair, t1))
    points = sample_mask_points(fixed.head, 20_000) * np.float32(0.7)
    metric = MutualInformation(fixed.get_level(3.0), moving.get_level(3.0), points, 16, (1.0, 1.0))
    pose = FLAIR_POSE.matrix + np.diag([0.02, -0.01, 0.015, 0])
    steps = np.eye(16)[:12].reshape(12, 4, 4) * [2e-4, 2e-4, 2e-4, 1e-2]
    numerical = (metric(pose + steps).nmi - metric(pose - steps).nmi) / 2
    analytic = (metric(pose[None]).gradient * steps).sum(axis=(1, 2))
    np.testing.assert_allclose(analytic, numerical, atol=0.02 * np.abs(numerical).max())


def test_sample_uniform_rotations_covers_all_orientations():
    random_rotations = Rotation.random(300, rng=0).as_matrix()
    traces = np.einsum("aij,bij->ab", random_rotations, sample_uniform_rotations(500)).max(axis=1)
    assert np.degrees(np.arccos((traces - 1) / 2)).max() < 30
