"""The sag fit: a parametric model of brain shift that is largest at the craniotomy.

Sag is modelled as two Gaussian radial basis functions centred on the probe, each with a 3D
displacement. A uniform strain of the whole sweep stands for errors of the probe's calibration, the
speed of sound and a drifting tracker. With the rigid motion that makes 18 parameters. Fitting them
first recovers a shift beyond the B-spline's capture range, and interpolates it through regions
without structure.
"""

from dataclasses import dataclass

import numpy as np

from bregma.compute import Array
from bregma.geometry import Grid, Warp
from bregma.geometry.transform import build_cross_product_matrices
from bregma.registration.lbfgs import Objective, minimise_lbfgs
from bregma.registration.mind_ssc import MindDescriptors
from bregma.registration.pyramid import sample_mask_points

# These constants are heuristic, unless a comment gives their calibration.
_SAG_SIGMAS_MM = (20.0, 35.0)
_START_COUNT = 48
_SEARCH_LEVELS = ((3000, 16, 5), (12000, 16, 1))  # (samples, evaluations, retained candidates)
# L2 penalty per mm² on the sag coefficients, parallel and perpendicular to the probe axis.
_PARALLEL_PENALTY, _PERPENDICULAR_PENALTY = 5e-5, 3e-4
# L2 penalty on the strain tensor's squared norm: about what the B-spline's elastic energy charges.
_STRAIN_PENALTY = 0.3
# For a sweep wholly outside the MRI: the L2 penalty per square degree of rotation, and the
# relative increase of the other penalties. Set on three RESECT cases' MRIs, cropped on each side.
_ROTATION_PENALTY = 1e-3
_EXTRAPOLATION_PENALTY = 8.0
# A strain's error grows with distance, so its penalty rises by this slope beyond this missing
# fraction. Set on case 3's slab, which the strain otherwise made 0.25 mm worse.
_STRAIN_PENALTY_SLOPE, _STRAIN_MISSING_FRACTION = 20.0, 0.25
_BASIS_SAMPLE_COUNT = 2000
_PRECONDITIONER_PENALTY_WEIGHT = 30
# The normal distributions of the starts, in mm: sag along the probe axis, sag in any direction, and
# the whitened rigid parameters.
_START_AXIAL_MEAN, _START_AXIAL_SD, _START_ISOTROPIC_SD, _START_RIGID_SD = 3, 4, 2, 1.1
_START_STRAIN_SD = 0.04
_INITIAL_STEP_MM, _TOLERANCE_MM = 1.0, 0.04
_FIELD_SPACING_MM, _FIELD_MARGIN_MM = 4.0, 16.0


@dataclass(frozen=True)
class TrackerPrior:
    """Regularisation in proportion to the `missing_fraction` of the sweep that has no MRI.

    A rotation or sag that is fitted to one part of a sweep is extrapolated to the rest, where its
    error grows. `rotation` is the (3, 3) rotation of the present pose from the tracker's.
    """

    rotation: Array
    missing_fraction: float

    @property
    def rotation_weight(self) -> float:
        """The L2 penalty per square radian of rotation from the tracker's pose."""
        return float(_ROTATION_PENALTY * np.degrees(1) ** 2 * self.missing_fraction)

    @property
    def rotation_vector(self) -> Array:
        """The rotation's axis times the sine of its angle."""
        return np.asarray((self.rotation - self.rotation.T)[(2, 0, 1), (1, 2, 0)] / 2)


def compute_motion_basis(points: Array, centre: Array, probe: Array) -> Array:
    """Return the (n, 3, 12) displacements of `points` per unit of each motion parameter.

    The parameters are 3 translations in mm, 3 small rotations about `centre` in radians, and 3 sag
    coefficients in mm for each Gaussian centred on `probe`.
    """
    distances = np.linalg.norm(points - probe, axis=1)[:, None, None]
    sags = (np.exp(-((distances / sigma) ** 2) / 2) * np.eye(3) for sigma in _SAG_SIGMAS_MM)
    shift = np.broadcast_to(np.eye(3), (len(points), 3, 3))
    return np.concatenate([shift, -build_cross_product_matrices(points - centre), *sags], axis=2)


def _compute_fit_basis(points: Array, centre: Array, probe: Array) -> Array:
    """Return `compute_motion_basis`, followed by 6 orthonormal strains about `centre`."""
    rows, columns = np.triu_indices(3)
    tensors = np.zeros((len(rows), 3, 3))
    for tensor, row, column in zip(tensors, rows, columns, strict=True):
        tensor[row, column] = tensor[column, row] = 1 if row == column else np.sqrt(0.5)
    strains = ((points - centre) @ tensors).transpose(1, 2, 0)
    return np.concatenate([compute_motion_basis(points, centre, probe), strains], axis=2)


def fit_sag(
    fixed: MindDescriptors, moving: MindDescriptors, probe: Array, prior: TrackerPrior
) -> Warp:
    """Run the sag fit on rigidly aligned descriptors, and return its displacement field.

    The sag, the strain and a rigid correction maximise the mean MIND-SSC similarity, by L-BFGS from
    seeded random starts. An L2 penalty favours sag along the axis from the sweep's centroid to
    `probe`. `prior` adds regularisation where the MRI covers only part of the sweep.
    """
    points = sample_mask_points(fixed.inside, _BASIS_SAMPLE_COUNT)
    centre = points.mean(axis=0, dtype=np.float64)
    basis = _compute_fit_basis(points, centre, probe).reshape(3 * len(points), -1)
    axis = (probe - centre) / max(np.linalg.norm(probe - centre), 1e-6)
    penalty = np.zeros((basis.shape[1],) * 2)
    anisotropy = (_PARALLEL_PENALTY - _PERPENDICULAR_PENALTY) * np.outer(axis, axis)
    axis_penalty = _PERPENDICULAR_PENALTY * np.eye(3) + anisotropy
    penalty[6:-6, 6:-6] = np.kron(np.eye(len(_SAG_SIGMAS_MM)), axis_penalty)
    penalty[-6:, -6:] = _STRAIN_PENALTY * np.eye(6)
    penalty *= 1 + _EXTRAPOLATION_PENALTY * prior.missing_fraction
    excess_fraction = max(prior.missing_fraction - _STRAIN_MISSING_FRACTION, 0)
    penalty[-6:, -6:] += _STRAIN_PENALTY_SLOPE * excess_fraction * np.eye(6)
    # The prior applies to the mean rotation of the whole sweep, to which a sag contributes.
    to_rotation = np.linalg.lstsq(basis[:, :6], basis)[0][3:]
    penalty += prior.rotation_weight * to_rotation.T @ to_rotation
    linear_term = 2 * prior.rotation_weight * prior.rotation_vector @ to_rotation
    # Whitened, with the rigid parameters first, so that a sag leaves the mean pose as it is.
    whitening = np.linalg.cholesky(
        basis.T @ basis / len(points) + _PRECONDITIONER_PENALTY_WEIGHT * penalty
    ).T
    to_motion = np.linalg.inv(whitening)

    rng = np.random.default_rng(0)
    axial_shape = (_START_COUNT, len(_SAG_SIGMAS_MM), 1)
    sags = rng.normal(_START_AXIAL_MEAN, _START_AXIAL_SD, axial_shape) * axis
    sags += rng.normal(0, _START_ISOTROPIC_SD, sags.shape)
    poses, strains = (
        rng.normal(0, sd, (_START_COUNT, 6)) for sd in (_START_RIGID_SD, _START_STRAIN_SD)
    )
    deformations = np.hstack([sags.reshape(_START_COUNT, -1), strains])
    candidates = np.hstack([poses, deformations @ whitening[6:, 6:].T])
    candidates[0] = 0
    for sample_count, max_evaluations, retained_count in _SEARCH_LEVELS:
        points = sample_mask_points(fixed.inside, sample_count)
        modes = _compute_fit_basis(points, centre, probe) @ to_motion
        objective = _create_objective(
            fixed, moving, points, modes, to_motion.T @ penalty @ to_motion, linear_term @ to_motion
        )
        candidates = minimise_lbfgs(
            objective,
            candidates,
            step=_INITIAL_STEP_MM,
            tolerance=_TOLERANCE_MM,
            max_evaluations=max_evaluations,
        )
        candidates = candidates[objective(candidates, candidates)[0].argsort()[:retained_count]]

    grid = Grid.from_points(fixed.grid.corners, _FIELD_SPACING_MM, margin=_FIELD_MARGIN_MM)
    grid_basis = _compute_fit_basis(grid.compute_points().reshape(-1, 3), centre, probe)
    vectors = grid_basis @ (to_motion @ candidates[0])
    return Warp(vectors.reshape(*grid.shape, 3), grid)


def _create_objective(
    fixed: MindDescriptors,
    moving: MindDescriptors,
    points: Array,
    modes: Array,
    penalty: Array,
    linear_term: Array,
) -> Objective:
    """Return the penalised negative similarity of (n, 3) `points` moved by (n, 3, m) `modes`."""
    fixed_vectors = fixed.sample_vectors(points)
    flat_modes = modes.reshape(points.size, -1).astype(np.float32)

    def compute_cost(coefficients: Array, _: Array) -> tuple[Array, Array]:
        count = len(coefficients)
        displacements = (coefficients.astype(np.float32) @ flat_modes.T).reshape(count, -1, 3)
        scores, point_gradients = moving.compute_similarity(fixed_vectors, points + displacements)
        mean_scores = scores.mean(axis=1, dtype=np.float64)
        score_gradients = point_gradients.reshape(count, -1) @ flat_modes / len(points)
        costs = ((coefficients @ penalty) * coefficients).sum(axis=1) - mean_scores
        gradients = 2 * coefficients @ penalty - score_gradients
        return costs + coefficients @ linear_term, gradients + linear_term

    return compute_cost
