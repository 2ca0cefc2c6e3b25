"""Transforms map points of the fixed scan to points of the moving scan, in RAS mm."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, overload

import numpy as np
from numpy.typing import ArrayLike

from bregma.compute import Array, parallel_for
from bregma.errors import InputError
from bregma.geometry import fields
from bregma.geometry.grid import Grid, apply_matrix, validate_affine_matrix
from bregma.provenance import HasProvenance

if TYPE_CHECKING:
    import SimpleITK as sitk

_BASE_FIT_SAMPLES_PER_AXIS = 16  # Heuristic.


class Transform(HasProvenance, ABC):
    """A mapping from points of the fixed space to points of the moving space, in RAS mm.

    Transforms compose with `@`: `(a @ b)(p)` is `a(b(p))`. Inverses and compositions inherit
    `provenance`.
    """

    @abstractmethod
    def __call__(self, points: ArrayLike) -> Array:
        """Map points from the fixed space to the moving space.

        Args:
            points: The (..., 3) points in RAS mm.

        Returns:
            The mapped points: float32 for float32 input, and float64 otherwise.

        Raises:
            InputError: If the last axis of `points` does not have length 3.
        """

    @abstractmethod
    def inverse(self) -> "Transform":
        """Return the transform from the moving space to the fixed space."""

    @property
    @abstractmethod
    def linear(self) -> "Affine":
        """The affine component, without local deformations."""

    def __matmul__(self, other: "Transform") -> "Transform":
        return CompositeTransform((self, other))

    def to_warp(self, grid: Grid) -> "Warp":
        """Evaluate the transform as one dense displacement field.

        Args:
            grid: The grid of the field, in the fixed space.

        Returns:
            A warp that equals this transform at the voxel centres of `grid`.
        """
        base = self.linear
        warp = Warp(
            grid.evaluate_vector_field(lambda points, _: self(points) - base(points)), grid, base
        )
        return warp.inherit_provenance(self.provenance)

    @staticmethod
    def from_simpleitk(transform: "sitk.Transform") -> "Transform":
        """Convert a SimpleITK transform, which also maps fixed points to moving points.

        Args:
            transform: A 3D linear, displacement field, B-spline or composite transform.

        Returns:
            The same mapping in RAS mm, which is an `Affine` if `transform` is linear.

        Raises:
            InputError: If `transform` is none of those, or is not finite.
        """
        from bregma.io.simpleitk_objects import convert_transform

        return convert_transform(transform)

    def to_simpleitk(self, grid: Grid | None = None) -> "sitk.Transform":
        """Convert to a SimpleITK transform in LPS, as `SimpleITK.Resample` takes it.

        Args:
            grid: The grid in the fixed space on which to sample a nonlinear transform. Only one
                that is not a displacement field, such as a field's inverse, requires it.

        Returns:
            The transform, without provenance. Beyond a field's grid, only its affine part acts.

        Raises:
            InputError: If `grid` is required.
        """
        from bregma.io.simpleitk_objects import create_transform

        return create_transform(self, grid)

    def measure_extrapolation(self, points: Array) -> Array:
        """Return how far in mm outside a field's grid each of (n, 3) `points` is evaluated."""
        return np.zeros(len(points))


@dataclass(frozen=True, eq=False)
class Affine(Transform):
    """A rigid or affine transform.

    Attributes:
        matrix: The read-only (4, 4) matrix from fixed points to moving points, in RAS mm.

    Raises:
        InputError: If `matrix` is not a finite, invertible (4, 4) affine matrix.
    """

    matrix: Array

    def __post_init__(self) -> None:
        object.__setattr__(self, "matrix", validate_affine_matrix(self.matrix))

    @classmethod
    def from_linear(
        cls, centre: ArrayLike, linear: ArrayLike, shift: ArrayLike = (0, 0, 0)
    ) -> "Affine":
        """Create a transform that applies a linear map about a point, and then a translation.

        Args:
            centre: The fixed point of the linear map, in RAS mm.
            linear: The (3, 3) matrix.
            shift: The translation in mm.

        Returns:
            The transform.

        Raises:
            InputError: If `linear` is singular.
        """
        matrix = np.eye(4)
        matrix[:3, :3] = linear
        matrix[:3, 3] = np.add(centre, shift) - matrix[:3, :3] @ np.asarray(centre)
        return cls(matrix)

    @classmethod
    def rigid(
        cls,
        degrees: ArrayLike = (0, 0, 0),
        shift: ArrayLike = (0, 0, 0),
        centre: ArrayLike = (0, 0, 0),
    ) -> "Affine":
        """Create a transform that applies a rotation about a point, and then a translation.

        Args:
            degrees: The rotation vector: the unit axis times the angle in degrees.
            shift: The translation in mm.
            centre: The centre of rotation in RAS mm.

        Returns:
            The transform.
        """
        return cls.from_linear(centre, build_rotation_matrices(np.radians(degrees)), shift)

    @classmethod
    def from_point_pairs(cls, fixed: Array, moving: Array, *, rigid: bool = False) -> "Affine":
        """Fit a transform to corresponding points by least squares.

        Args:
            fixed: The (n, 3) points in the fixed space.
            moving: The corresponding (n, 3) points in the moving space.
            rigid: Whether to fit only a rotation and a translation.

        Returns:
            The transform from `fixed` to `moving`.

        References:
            Kabsch (1976), Acta Crystallographica A32, 922-923, for the rigid fit.
        """
        fixed_centroid, moving_centroid = (
            points.mean(axis=0, dtype=np.float64) for points in (fixed, moving)
        )
        centred = fixed - fixed_centroid
        covariance = np.einsum("ni,nj->ij", moving - moving_centroid, centred)
        if rigid:
            u, _, vt = np.linalg.svd(covariance)
            linear = u @ np.diag([1, 1, np.linalg.det(u @ vt)]) @ vt
        else:
            scatter = np.einsum("ni,nj->ij", centred, centred)
            # Solving for the deviation from the identity leaves unconstrained directions unchanged.
            linear = np.eye(3) + (covariance - scatter) @ np.linalg.pinv(scatter, 1e-10)
        return cls.from_linear(fixed_centroid, linear, moving_centroid - fixed_centroid)

    def __call__(self, points: ArrayLike) -> Array:
        points = _to_float_points(points)
        if points.dtype == np.float64:
            return apply_matrix(self.matrix, points)
        out = np.empty_like(points)
        flat = points.reshape(-1, 3)
        # A read-only matrix would compile a second copy of the kernel.
        parallel_for(fields.apply_affine, len(flat), self.matrix.copy(), flat, out.reshape(-1, 3))
        return out

    def inverse(self) -> "Affine":
        return Affine(np.linalg.inv(self.matrix)).inherit_provenance(self.provenance)

    @property
    def linear(self) -> "Affine":
        return self

    @property
    def is_reflection(self) -> bool:
        """Whether the determinant is negative, which swaps left and right."""
        return bool(np.linalg.det(self.matrix) < 0)

    @property
    def rotation_degrees(self) -> float:
        """The angle in degrees of the rotation closest to the matrix."""
        u, _, vt = np.linalg.svd(self.matrix[:3, :3])
        return float(np.degrees(np.arccos(np.clip((np.trace(u @ vt) - 1) / 2, -1, 1))))

    @overload
    def __matmul__(self, other: "Affine") -> "Affine": ...
    @overload
    def __matmul__(self, other: Transform) -> Transform: ...
    def __matmul__(self, other: Transform) -> Transform:
        if isinstance(other, Affine):
            product = Affine(self.matrix @ other.matrix)
            return product.inherit_provenance(self.provenance, other.provenance)
        return super().__matmul__(other)


IDENTITY = Affine(np.eye(4))


@dataclass(frozen=True, eq=False)
class Warp(Transform):
    """A dense transform that maps p to `base(p) + vectors(p)`.

    Vectors are interpolated trilinearly, and extrapolated with the value at the grid's edge.

    Attributes:
        vectors: The (x, y, z, 3) float32 displacements in RAS mm, excluding `base`.
        grid: The grid of `vectors`, in the fixed space.
        base: The affine component.

    Raises:
        InputError: If the shape of `vectors` is not `(*grid.shape, 3)`.
    """

    vectors: Array
    grid: Grid
    base: Affine = IDENTITY

    def __post_init__(self) -> None:
        expected = (*self.grid.shape, 3)
        if self.vectors.shape != expected:
            raise InputError(f"expected vectors of shape {expected}, received {self.vectors.shape}")
        object.__setattr__(self, "vectors", np.ascontiguousarray(self.vectors, dtype=np.float32))

    @classmethod
    def from_displacements(cls, displacements: Array, grid: Grid) -> "Warp":
        """Create a warp from total displacements.

        Args:
            displacements: The (x, y, z, 3) displacement of each voxel in RAS mm.
            grid: The grid of `displacements`, in the fixed space.

        Returns:
            A warp whose `base` is the least-squares affine fit, with the residual as `vectors`.
        """
        sample_box = tuple(
            slice(None, None, max(size // _BASE_FIT_SAMPLES_PER_AXIS, 1)) for size in grid.shape
        )
        fixed = grid.crop_to_box(sample_box).compute_points().reshape(-1, 3).astype(np.float64)
        base = Affine.from_point_pairs(fixed, fixed + displacements[sample_box].reshape(-1, 3))
        residual = grid.evaluate_vector_field(
            lambda points, box: displacements[box] - (base(points) - points)
        )
        return cls(residual, grid, base)

    def compute_displacements(self) -> Array:
        """Return each voxel's total displacement, including `base`, as (x, y, z, 3) RAS mm."""
        return self.grid.evaluate_vector_field(
            lambda points, box: self.base(points) - points + self.vectors[box]
        )

    def __call__(self, points: ArrayLike) -> Array:
        return self._run_kernel(fields.apply_displacement_field, points, None)

    def invert_points(self, points: ArrayLike, initial_estimates: ArrayLike) -> Array:
        """Find the fixed points that map to given moving points, by Newton's method.

        Args:
            points: The (..., 3) moving points in RAS mm.
            initial_estimates: A fixed point from which to start for each.

        Returns:
            The fixed points, or the best iterate where the method does not converge.
        """
        return self._run_kernel(fields.invert_displacement_field, points, initial_estimates)

    def _run_kernel(
        self, field_kernel: Callable[..., None], points: ArrayLike, out: ArrayLike | None
    ) -> Array:
        points = _to_float_points(points)
        flat = points.reshape(-1, 3).astype(np.float32, copy=False)
        out = np.empty_like(flat) if out is None else np.array(out, np.float32, order="C")
        field = (self.vectors, self.grid.inverse_affine, self.base.matrix.copy())
        parallel_for(field_kernel, len(flat), *field, flat, out.reshape(-1, 3))
        return out.reshape(points.shape).astype(points.dtype, copy=False)

    def inverse(self) -> Transform:
        return _InverseWarp(self).inherit_provenance(self.provenance)

    def measure_extrapolation(self, points: Array) -> Array:
        indices = self.grid.to_index(points)
        excess = indices - np.clip(indices, -0.5, np.array(self.grid.shape) - 0.5)
        return np.asarray(np.linalg.norm(excess @ self.grid.affine[:3, :3].T, axis=-1))

    @property
    def linear(self) -> Affine:
        return self.base.inherit_provenance(self.provenance)

    def to_warp(self, grid: Grid) -> "Warp":
        return self if grid is self.grid else super().to_warp(grid)


@dataclass(frozen=True, eq=False)
class _InverseWarp(Transform):
    """The inverse of a warp, solved at each query point to avoid a second interpolation."""

    forward: Warp

    def __call__(self, points: ArrayLike) -> Array:
        return self.forward.invert_points(points, self.linear(points))

    def inverse(self) -> Warp:
        return self.forward.inherit_provenance(self.provenance)

    def measure_extrapolation(self, points: Array) -> Array:
        return self.forward.measure_extrapolation(self(points))

    @property
    def linear(self) -> Affine:
        return self.forward.base.inverse().inherit_provenance(self.provenance)


@dataclass(frozen=True, eq=False)
class CompositeTransform(Transform):
    """A composition of transforms without resampling. The last of `steps` is applied first."""

    steps: tuple[Transform, ...]

    def __post_init__(self) -> None:
        merged = self.provenance.merge(*(step.provenance for step in self.steps))
        object.__setattr__(self, "provenance", merged)

    def __call__(self, points: ArrayLike) -> Array:
        return reduce(lambda moved, step: step(moved), self.steps[::-1], _to_float_points(points))

    def inverse(self) -> "CompositeTransform":
        steps = tuple(step.inverse() for step in self.steps[::-1])
        return CompositeTransform(steps).inherit_provenance(self.provenance)

    def measure_extrapolation(self, points: Array) -> Array:
        distances = np.zeros(len(points))
        for step in self.steps[::-1]:
            distances = np.maximum(distances, step.measure_extrapolation(points))
            points = step(points)
        return distances

    @property
    def linear(self) -> Affine:
        matrix = reduce(np.matmul, (step.linear.matrix for step in self.steps))
        return Affine(matrix).inherit_provenance(self.provenance)


def build_cross_product_matrices(vectors: Array) -> Array:
    """Return the (..., 3, 3) skew-symmetric matrices M of `vectors`, with M w = cross(v, w)."""
    matrices = np.zeros((*vectors.shape, 3))
    matrices[..., (2, 0, 1), (1, 2, 0)] = vectors
    matrices[..., (1, 2, 0), (2, 0, 1)] = -vectors
    return matrices


def build_rotation_matrices(vectors: Array) -> Array:
    """Convert (..., 3) rotation `vectors` in radians to matrices by Rodrigues' formula."""
    angles_over_pi = np.linalg.norm(vectors, axis=-1)[..., None, None] / np.pi
    cross = build_cross_product_matrices(vectors)
    return np.asarray(
        np.eye(3)
        + np.sinc(angles_over_pi) * cross
        + np.sinc(angles_over_pi / 2) ** 2 / 2 * (cross @ cross)
    )


def _to_float_points(points: ArrayLike) -> Array:
    """Return `points` as contiguous float64, but keep float32 to save memory on dense grids."""
    array = np.asarray(points)
    if array.shape[-1:] != (3,):
        raise InputError(f"expected points of shape (..., 3), received {array.shape}")
    return np.ascontiguousarray(array, np.float32 if array.dtype == np.float32 else np.float64)
