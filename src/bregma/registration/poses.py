"""Optimisation and comparison of batches of linear poses, stored as (k, 4, 4) matrices."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from bregma.compute import Array
from bregma.geometry.transform import build_cross_product_matrices, build_rotation_matrices
from bregma.registration.lbfgs import minimise_lbfgs

LinearModel = Literal["rigid", "affine"]
Similarity = Callable[[Array], tuple[Array, Array]]
"""Maps (k, 4, 4) poses to their (k,) scores, higher being better, and (k, 4, 4) gradients."""

# Heuristic multiples of the RMS radius, for which a unit of any parameter moves points about 1 mm.
_RIGID_PARAMETER_SCALE, _AFFINE_PARAMETER_SCALE = 0.8, 0.6
_SHORTLIST_FACTOR = 10  # Heuristic: poses considered per distinct pose requested.
_PSI = 1.533751168755204  # The positive root of x^4 = x + 4.


class PointMoments:
    """The centroid and covariance of (n, 3) points, which determine RMS distances between poses."""

    def __init__(self, points: Array) -> None:
        self.centre = points.mean(axis=0, dtype=np.float64)
        self.covariance = np.cov(points.T) + 1e-3 * np.eye(3)
        self.radius = float(np.sqrt(self.covariance.trace()))

    def embed_poses(self, poses: Array) -> Array:
        """Return (k, 12) vectors whose distances equal the RMS distances of the mapped points."""
        frame = np.eye(4)
        frame[:3, :3], frame[:3, 3] = np.linalg.cholesky(self.covariance), self.centre
        return np.asarray((poses[:, :3] @ frame).reshape(len(poses), 12))

    def compute_rms_distances(self, poses: Array, pose: Array) -> Array:
        """Return the RMS distance in mm from each of `poses` to `pose`."""
        return np.asarray(np.linalg.norm(self.embed_poses(poses - pose), axis=1))

    def select_distinct_poses(
        self, poses: Array, scores: Array, count: int, min_separation_mm: float
    ) -> Array:
        """Return the indices of up to `count` poses, best first, by non-maximum suppression."""
        remaining = np.argsort(-scores, kind="stable")[: _SHORTLIST_FACTOR * count]
        embeddings = self.embed_poses(poses)
        selected: list[int] = []
        while len(remaining) and len(selected) < count:
            selected.append(remaining[0])
            squared_distances = ((embeddings[remaining] - embeddings[remaining[0]]) ** 2).sum(
                axis=1
            )
            remaining = remaining[squared_distances >= min_separation_mm**2]
        return np.array(selected, dtype=int)


def optimise_linear_transforms(
    similarity: Similarity,
    starts: Array,
    moments: PointMoments,
    model: LinearModel = "rigid",
    *,
    step: float,
    tolerance: float,
    max_evaluations: int,
) -> Array:
    """Maximise `similarity` locally from each of `starts`. `step` and `tolerance` are in mm."""
    centres = starts[:, :3, :3] @ moments.centre + starts[:, :3, 3]
    parameter_scale = moments.radius * (
        _RIGID_PARAMETER_SCALE if model == "rigid" else _AFFINE_PARAMETER_SCALE
    )

    def build_poses(parameters: Array, indices: Array) -> Array:
        update = parameters[:, 3:] / parameter_scale
        linear_update = (
            build_rotation_matrices(update)
            if model == "rigid"
            else np.eye(3) + update.reshape(-1, 3, 3)
        )
        poses = starts[indices]
        poses[:, :3, :3] = linear_update @ poses[:, :3, :3]
        poses[:, :3, 3] = centres[indices] + parameters[:, :3] - poses[:, :3, :3] @ moments.centre
        return poses

    def compute_cost(parameters: Array, indices: Array) -> tuple[Array, Array]:
        poses = build_poses(parameters, indices)
        scores, gradients = similarity(poses)
        shift_gradient = gradients[:, :3, 3]
        linear_gradient = gradients[:, :3, :3] - shift_gradient[:, :, None] * moments.centre
        if model == "rigid":
            update_gradient = _compute_rotation_gradient(
                linear_gradient @ poses[:, :3, :3].mT, parameters[:, 3:] / parameter_scale
            )
        else:
            update_gradient = (linear_gradient @ starts[indices, :3, :3].mT).reshape(-1, 9)
        return -scores, -np.hstack([shift_gradient, update_gradient / parameter_scale])

    initial = np.zeros((len(starts), 6 if model == "rigid" else 12))
    best = minimise_lbfgs(
        compute_cost, initial, step=step, tolerance=tolerance, max_evaluations=max_evaluations
    )
    return build_poses(best, np.arange(len(starts)))


def _compute_rotation_gradient(moments: Array, vectors: Array) -> Array:
    """Return the gradient with respect to rotation `vectors`, using the left Jacobian of SO(3)."""
    torque = (moments - moments.mT)[:, (2, 0, 1), (1, 2, 0)]
    angle = np.maximum(np.linalg.norm(vectors, axis=1), 1e-3)[:, None, None]
    cross = build_cross_product_matrices(vectors)
    jacobian = np.eye(3) + (1 - np.cos(angle)) / angle**2 * cross
    jacobian += (angle - np.sin(angle)) / angle**3 * (cross @ cross)
    return np.asarray((torque[:, None] @ jacobian)[:, 0])


def sample_uniform_rotations(count: int) -> Array:
    """Return (count, 3, 3) rotations that cover all orientations evenly.

    References:
        Alexa, Super-Fibonacci spirals: fast, low-discrepancy sampling of SO(3), CVPR, 2022.
    """
    steps = np.arange(count) + 0.5
    inner, outer = np.sqrt(steps / count), np.sqrt(1 - steps / count)
    alpha, beta = 2 * np.pi * steps / np.sqrt(2), 2 * np.pi * steps / _PSI
    axes = np.stack([inner * np.sin(alpha), inner * np.cos(alpha), outer * np.sin(beta)], axis=1)
    angles = 2 * np.arccos(outer * np.cos(beta))
    return build_rotation_matrices(axes * (angles / np.linalg.norm(axes, axis=1))[:, None])
