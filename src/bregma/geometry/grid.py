"""Voxel grids: the mapping from array indices to RAS world coordinates."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import permutations, product
from math import prod

import numpy as np
from numpy.typing import ArrayLike

from bregma.compute import Array, parallel_map
from bregma.errors import InputError

Box = tuple[slice, ...]
_SLAB_VOXEL_COUNT = 1 << 17
_LAST_ROW_TOLERANCE = 1e-5  # Heuristic.
_MAX_CONDITION_NUMBER = 1e8  # Heuristic.
_ROUNDING_TOLERANCE_VOXELS = 1e-6  # Keeps rounding error from adding a voxel.


def apply_matrix(matrix: Array, points: ArrayLike) -> Array:
    """Apply a (4, 4) affine matrix to (..., 3) points."""
    transformed: Array = np.asarray(points) @ matrix[:3, :3].T
    transformed += matrix[:3, 3]
    return transformed


def _compute_bounds(points: Array) -> Array:
    """Return the minimum and maximum of (n, 3) `points`; by column, NumPy is ten times as fast."""
    return np.array([(column.min(), column.max()) for column in points.T]).T


def validate_affine_matrix(matrix: ArrayLike) -> Array:
    """Return a read-only copy of `matrix`, which must be an invertible (4, 4) affine."""
    validated = np.array(matrix, dtype=np.float64, order="C")
    if validated.shape != (4, 4):
        raise InputError(f"expected a 4 x 4 matrix, received shape {validated.shape}")
    if (
        not np.isfinite(validated).all()
        or np.abs(validated[3] - (0, 0, 0, 1)).max() > _LAST_ROW_TOLERANCE
    ):
        raise InputError(
            f"expected a finite matrix whose last row is 0 0 0 1, received {validated.tolist()}"
        )
    if (condition := np.linalg.cond(validated[:3, :3])) > _MAX_CONDITION_NUMBER:
        raise InputError(
            "the matrix is singular: expected a condition number of at most "
            f"{_MAX_CONDITION_NUMBER:.0e}, received {condition:.1e}"
        )
    validated[3] = (0, 0, 0, 1)
    validated.flags.writeable = False
    return validated


@dataclass(frozen=True, eq=False)
class NiftiForms:
    """The NIfTI header fields other than the affine in use, which outputs on the grid repeat.

    `conflicting_qform` is the qform if it differs from the sform, by up to `conflict_mm`.
    """

    sform_code: int = 1
    qform_code: int = 1
    conflicting_qform: Array | None = None
    conflict_mm: float = 0.0
    pixdim: tuple[float, ...] | None = None  # In mm. FSL uses it instead of the affine's scale.


@dataclass(frozen=True, eq=False)
class Grid:
    """The position of a 3D array's voxels in world space.

    Attributes:
        shape: The number of voxels along each of the three axes.
        affine: The read-only (4, 4) matrix from voxel indices to voxel centres in RAS mm.
        forms: The NIfTI header fields to repeat in files written on this grid.

    Raises:
        InputError: If `shape` is not three positive sizes, or `affine` is not invertible.
    """

    shape: tuple[int, ...]
    affine: Array
    forms: NiftiForms = field(default=NiftiForms(), repr=False)

    def __post_init__(self) -> None:
        if len(self.shape) != 3 or min(self.shape) < 1:
            raise InputError(f"expected a shape of three positive sizes, received {self.shape}")
        object.__setattr__(self, "shape", tuple(int(size) for size in self.shape))
        object.__setattr__(self, "affine", validate_affine_matrix(self.affine))

    @classmethod
    def from_centre(
        cls, shape: ArrayLike, axes: ArrayLike, centre: ArrayLike = (0, 0, 0)
    ) -> "Grid":
        """Create a grid whose field of view is centred on a point.

        Args:
            shape: One size for all axes, or three.
            axes: One spacing in mm, three, or a (3, 3) matrix whose columns are the voxel steps.
            centre: The centre in RAS mm.

        Returns:
            The grid.
        """
        sizes, steps = np.broadcast_to(shape, 3), np.asarray(axes, dtype=float)
        affine = np.eye(4)
        affine[:3, :3] = steps if steps.ndim == 2 else np.eye(3) * steps
        affine[:3, 3] = np.asarray(centre) - affine[:3, :3] @ ((sizes - 1) / 2)
        return cls(tuple(sizes), affine)

    @classmethod
    def from_points(
        cls, points: Array, spacing: float, margin: float = 0.0, axes: Array | None = None
    ) -> "Grid":
        """Create the smallest isotropic grid that contains `points`.

        Args:
            points: The (n, 3) points in RAS mm.
            spacing: The voxel size in mm.
            margin: The extra distance in mm on every side.
            axes: A (3, 3) matrix whose closest orthonormal frame orients the grid. The default is
                RAS.

        Returns:
            The grid.
        """
        u, _, vt = np.linalg.svd(np.eye(3) if axes is None else axes)
        frame = u @ vt
        low, high = _compute_bounds(points @ frame)
        low, high = low - margin, high + margin
        shape = np.ceil((high - low) / spacing - _ROUNDING_TOLERANCE_VOXELS) + 1
        return cls.from_centre(shape, frame * spacing, frame @ (low + high) / 2)

    @property
    def spacing(self) -> Array:
        """The voxel size in mm along each axis."""
        return np.asarray(np.linalg.norm(self.affine[:3, :3], axis=0))

    @property
    def size(self) -> int:
        """The number of voxels."""
        return prod(self.shape)

    @property
    def voxel_volume(self) -> float:
        """The volume of one voxel in cubic mm."""
        return float(abs(np.linalg.det(self.affine[:3, :3])))

    @property
    def centre(self) -> Array:
        """The centre of the field of view in RAS mm."""
        return self.to_world((np.array(self.shape) - 1) / 2)

    @property
    def corners(self) -> Array:
        """The (8, 3) centres of the corner voxels."""
        return self.to_world(list(product(*((0, size - 1) for size in self.shape))))

    @property
    def inverse_affine(self) -> Array:
        """The matrix from RAS mm to voxel indices."""
        return np.linalg.inv(self.affine)

    def to_world(self, indices: ArrayLike) -> Array:
        """Convert (..., 3) voxel `indices` to RAS mm."""
        return apply_matrix(self.affine, indices)

    def to_index(self, points: ArrayLike) -> Array:
        """Convert (..., 3) `points` in RAS mm to fractional voxel indices."""
        return apply_matrix(self.inverse_affine, points)

    def round_indices(self, indices: Array) -> Array:
        """Round (..., 3) fractional `indices` to the nearest voxel within the grid."""
        return np.asarray(np.clip(np.rint(indices), 0, np.array(self.shape) - 1), np.int32)

    def compute_points(self) -> Array:
        """Return the centre of every voxel in RAS mm, as an (x, y, z, 3) float32 array."""
        i, j, k = (np.outer(np.arange(n), self.affine[:3, a]) for a, n in enumerate(self.shape))
        points = np.empty((*self.shape, 3), np.float32)
        for axis, offsets in enumerate(k.T.astype(np.float32)):  # Faster than broadcasting.
            rows = (i[:, None, axis] + j[:, axis] + self.affine[axis, 3]).astype(np.float32)
            np.add(rows[..., None], offsets, out=points[..., axis])
        return points

    def split_into_slabs(self) -> list[Box]:
        """Partition the grid along its first axis, to bound the size of temporary arrays."""
        thickness = max(_SLAB_VOXEL_COUNT // (self.size // self.shape[0]), 1)
        return [
            np.s_[first : first + thickness, :, :] for first in range(0, self.shape[0], thickness)
        ]

    def evaluate_vector_field(self, function: Callable[[Array, Box], Array]) -> Array:
        """Return `function(points, box)` for every slab, as one (x, y, z, 3) float32 array."""
        out = np.empty((*self.shape, 3), np.float32)

        def fill_slab(box: Box) -> None:
            out[box] = function(self.crop_to_box(box).compute_points(), box)

        parallel_map(fill_slab, self.split_into_slabs())
        return out

    def matches(self, other: "Grid", tolerance: float = 1e-3) -> bool:
        """Test whether two grids have the same voxel positions.

        Args:
            other: The grid to compare with.
            tolerance: The largest allowed difference in mm in any coordinate of a corner voxel.

        Returns:
            True if the shapes are equal and the corners agree within `tolerance`.
        """
        return self.shape == other.shape and bool(
            np.abs(self.corners - other.corners).max() <= tolerance
        )

    def with_spacing(self, spacing: ArrayLike) -> "Grid":
        """Return a grid at `spacing` mm with the same axes, centre and extent (to half a voxel)."""
        ratio = np.asarray(spacing) / self.spacing
        shape = np.maximum(np.floor(self.shape / ratio + 0.501), 1)
        return Grid.from_centre(shape, self.affine[:3, :3] * ratio, self.centre)

    def get_box(self, low: Array, high: Array) -> Box:
        """Return the slices that span fractional indices `low` to `high`, clipped to the grid."""
        first, last = (np.clip(ends, 0, self.shape) for ends in (np.floor(low), np.ceil(high) + 1))
        return tuple(slice(int(a), int(b)) for a, b in zip(first, last, strict=True))

    def find_enclosing_box(self, points: ArrayLike, margin: ArrayLike = 0.0) -> Box:
        """Return the clipped slices that span (..., 3) world `points` and `margin` mm beyond."""
        low, high = _compute_bounds(self.to_index(points).reshape(-1, 3))
        margins = np.divide(margin, self.spacing)
        return self.get_box(low - margins, high + margins)

    def get_strided_box(self, sample_count: int) -> Box:
        """Return slices that select at most about `sample_count` evenly spaced voxels."""
        stride = int(np.ceil((self.size / sample_count) ** (1 / 3)))
        return tuple(slice((size - 1) % stride // 2, None, stride) for size in self.shape)

    def crop_to_box(self, box: Box) -> "Grid":
        """Return the grid of `data[box]`."""
        ranges = [range(size)[axis_slice] for size, axis_slice in zip(self.shape, box, strict=True)]
        step = np.diag([*(float(indices.step) for indices in ranges), 1.0])
        step[:3, 3] = [indices.start for indices in ranges]
        return Grid(tuple(len(indices) for indices in ranges), self.affine @ step)

    def pad_by_margin(self, margin: float) -> "Grid":
        """Return this grid extended by at least `margin` mm on every side."""
        extra = 2 * np.ceil(margin / self.spacing - _ROUNDING_TOLERANCE_VOXELS)
        return Grid.from_centre(self.shape + extra, self.affine[:3, :3], self.centre)

    def find_ras_layout(self) -> tuple[tuple[int, ...], Box]:
        """Return the axis permutation and subsequent flips that bring the axes closest to RAS."""
        directions = self.affine[:3, :3] / self.spacing
        order = max(permutations(range(3)), key=lambda axes: abs(directions[:, axes]).trace())
        signs = directions[:, order].diagonal()
        return order, tuple(slice(None, None, -1 if sign < 0 else 1) for sign in signs)

    def permute_axes(self, order: tuple[int, ...]) -> "Grid":
        """Return the grid of `data.transpose(order)`."""
        return Grid(tuple(self.shape[axis] for axis in order), self.affine[:, [*order, 3]])
