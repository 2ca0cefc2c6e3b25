"""Cubic B-spline free-form deformation (FFD) on MIND-SSC, with bending and elastic penalties.

References:
    Rueckert et al., Nonrigid registration using free-form deformations, IEEE TMI, 1999.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement

import numpy as np

from bregma.compute import Array
from bregma.geometry import Affine, Grid, Transform, Warp, sample_volume
from bregma.geometry.filters import build_gaussian_matrix, filter_axes
from bregma.measure.jacobian import compute_jacobian_determinants
from bregma.registration.lbfgs import minimise_lbfgs
from bregma.registration.mind_ssc import MindDescriptors
from bregma.registration.unfolding import unfold_field

# These constants are heuristic. The stride is no simple multiple of the descriptor spacing, which
# would bias the result toward whole-voxel shifts.
_SAMPLE_STRIDE = 1.37
_MIN_JACOBIAN = 0.25
_IS_COARSE_BY_LEVEL = (True, False)
_MAX_EVALUATIONS = 25
_GRADIENT_SIGMA = 0.9  # in control points
_INITIAL_STEP, _TOLERANCE = 1.5, 0.02  # in units of the descriptor spacing


@dataclass(frozen=True)
class RegularisationWeights:
    """The penalty weights of bending energy (in mm²), linear-elastic strain and volume change."""

    bending: float
    strain: float
    volume: float


@dataclass(frozen=True)
class BSplineField:
    """A displacement field as (x, y, z, 3) coefficients in mm, on an isotropic RAS control grid."""

    coefficients: Array
    grid: Grid

    def compute_basis(self, onto: Grid) -> list[Array]:
        """Return, per axis, the control points' weights at each voxel of the RAS grid `onto`."""
        to_controls = self.grid.inverse_affine @ onto.affine
        matrices = []
        for axis, (control_count, size) in enumerate(zip(self.grid.shape, onto.shape, strict=True)):
            positions = to_controls[axis, axis] * np.arange(size) + to_controls[axis, 3]
            t = np.abs(np.clip(positions, 1, control_count - 2)[:, None] - np.arange(control_count))
            matrices.append(np.where(t < 1, 2 / 3 - t**2 + t**3 / 2, np.maximum(2 - t, 0) ** 3 / 6))
        return matrices

    def to_warp(self, spacing: float) -> Warp:
        """Evaluate the spline as a dense displacement field with `spacing` in mm."""
        grid = self.grid.with_spacing(spacing)
        return Warp(filter_axes(self.coefficients, self.compute_basis(grid)), grid)

    def remove_folds(self, min_jacobian: float, frozen_mask: Array | None = None) -> "BSplineField":
        """Apply `unfold_field` to the control points."""

        def compute_jacobians(vectors: Array) -> Array:
            return compute_jacobian_determinants(Warp(vectors, self.grid))

        unfolded = unfold_field(self.coefficients, compute_jacobians, min_jacobian, frozen_mask)
        return replace(self, coefficients=unfolded)


def register_bspline(
    fixed: MindDescriptors,
    compute_moving_descriptors: Callable[[Transform], MindDescriptors],
    pose: Affine,
    regularisation: RegularisationWeights,
    spacing: float,
    prior: Transform | None = None,
) -> Transform:
    """Refine `pose` by a fold-free B-spline deformation with control points `spacing` mm apart.

    `compute_moving_descriptors` returns the moving scan's descriptors on the fixed grid, under a
    transform. It is called at each level because descriptors are not rotation-invariant. The
    regularisation penalises the difference from the `prior` deformation.
    """
    grid = Grid.from_points(fixed.grid.corners, spacing, margin=spacing)
    reference = (
        np.zeros((*grid.shape, 3)) if prior is None else prior.to_warp(grid).compute_displacements()
    )
    spline, energy = (
        BSplineField(reference, grid),
        _RegularisationEnergy(grid, reference, regularisation),
    )
    transform = pose @ spline.to_warp(spacing / 4)
    for is_coarse in _IS_COARSE_BY_LEVEL:
        moving = compute_moving_descriptors(transform)
        descriptors = (fixed.downsampled, moving.downsampled) if is_coarse else (fixed, moving)
        spline = _optimise_level(*descriptors, spline, energy)
        transform = pose @ spline.to_warp(spacing / 4)
    return transform


def _optimise_level(
    fixed: MindDescriptors,
    moving: MindDescriptors,
    current: BSplineField,
    energy: "_RegularisationEnergy",
) -> BSplineField:
    """Optimise `current` by L-BFGS, given `moving` descriptors that it has already warped."""
    spacing = float(fixed.grid.spacing[0])
    sample_grid = fixed.grid.with_spacing(_SAMPLE_STRIDE * spacing)
    all_points = sample_grid.compute_points().reshape(-1, 3)
    indices = np.flatnonzero(sample_volume(fixed.inside, all_points, "nearest"))
    points, fixed_vectors = all_points[indices], fixed.sample_vectors(all_points[indices])
    # Gaussian preconditioning makes low spatial frequencies converge as fast as high ones.
    smoothing = [build_gaussian_matrix(n, _GRADIENT_SIGMA) for n in current.grid.shape]
    basis = [
        matrix @ smoother
        for matrix, smoother in zip(current.compute_basis(sample_grid), smoothing, strict=True)
    ]
    point_gradients = np.zeros_like(all_points)

    def compute_cost(parameters: Array, _: Array) -> tuple[Array, Array]:
        change = parameters.reshape(current.coefficients.shape)
        displacements = filter_axes(change, basis).reshape(-1, 3).take(indices, axis=0)
        scores, point_gradients[indices] = moving.compute_similarity(
            fixed_vectors, points + displacements
        )
        similarity_gradient = filter_axes(
            point_gradients.reshape(*sample_grid.shape, 3), [matrix.T for matrix in basis]
        )
        cost, penalty_gradient = energy(
            current.coefficients + _apply_separable_matrices(change, smoothing)
        )
        gradient = (
            _apply_separable_matrices(penalty_gradient, [m.T for m in smoothing])
            - similarity_gradient * sample_grid.voxel_volume
        )
        cost -= scores.sum(dtype=np.float64) * sample_grid.voxel_volume
        return np.array([cost]), gradient.reshape(1, -1)

    start = np.zeros((1, current.coefficients.size))
    best = minimise_lbfgs(
        compute_cost,
        start,
        step=_INITIAL_STEP * spacing,
        tolerance=_TOLERANCE * spacing,
        max_evaluations=_MAX_EVALUATIONS,
    )
    change = _apply_separable_matrices(best.reshape(current.coefficients.shape), smoothing)
    return replace(current, coefficients=current.coefficients + change).remove_folds(_MIN_JACOBIAN)


def _apply_separable_matrices(values: Array, matrices: list[Array]) -> Array:
    """Apply one matrix along each spatial axis, in double precision and on one thread."""
    x, y, z, channels = values.shape
    partial = matrices[1] @ (matrices[0] @ values.reshape(x, -1)).reshape(-1, y, z * channels)
    return np.asarray(matrices[2] @ partial.reshape(len(partial), -1, z, channels))


class _RegularisationEnergy:
    """The bending and linear-elastic energy, from finite differences of the coefficients."""

    def __init__(self, grid: Grid, reference: Array, regularisation: RegularisationWeights) -> None:
        spacing = float(grid.spacing[0])
        self._reference, self._weights, self._cell_volume = (
            reference,
            regularisation,
            grid.voxel_volume,
        )

        def create_difference_matrix(size: int, order: int) -> Array:
            return np.asarray(np.diff(np.eye(size), order, axis=0) / spacing**order)

        def create_midpoint_matrix(size: int) -> Array:
            return (np.eye(size)[1:] + np.eye(size)[:-1]) / 2

        sizes = list(enumerate(grid.shape))
        self._first_derivatives = [
            [
                create_difference_matrix(n, 1)
                if axis == derivative_axis
                else create_midpoint_matrix(n)
                for axis, n in sizes
            ]
            for derivative_axis in range(3)
        ]
        self._bending_terms = []
        for pair in combinations_with_replacement(range(3), 2):
            derivatives = [create_difference_matrix(n, pair.count(axis)) for axis, n in sizes]
            self._bending_terms.append(
                (len(set(pair)), [derivative.T @ derivative for derivative in derivatives])
            )

    def __call__(self, coefficients: Array) -> tuple[float, Array]:
        """Return the energy of `coefficients` and its gradient."""
        weights, coefficients = self._weights, coefficients - self._reference
        gradient = np.zeros(coefficients.shape)
        for multiplicity, matrices in self._bending_terms:
            gradient += (
                2
                * multiplicity
                * weights.bending
                * _apply_separable_matrices(coefficients, matrices)
            )
        jacobian = np.stack(
            [
                _apply_separable_matrices(coefficients, operators)
                for operators in self._first_derivatives
            ],
            axis=-1,
        )
        divergence = np.trace(jacobian, axis1=-2, axis2=-1)[..., None, None]
        stress = weights.strain * (jacobian + jacobian.mT)
        stress += 2 * weights.volume * divergence * np.eye(3)
        for axis, operators in enumerate(self._first_derivatives):
            gradient += _apply_separable_matrices(
                stress[..., axis], [matrix.T for matrix in operators]
            )
        # The energy is quadratic, so it is half the coefficients' product with its gradient.
        return float(
            (coefficients * gradient).sum() * self._cell_volume / 2
        ), gradient * self._cell_volume
