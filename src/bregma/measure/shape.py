"""The geometry of one mask: its boundary, centroid and principal axes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bregma.compute import Array
from bregma.geometry import Volume


def extract_interior(mask: Array, *, border_value: bool = False) -> Array:
    """Erode `mask` once with 6-connectivity, taking voxels beyond the grid as `border_value`.

    This equals `scipy.ndimage.binary_erosion`, and is several times faster.
    """
    padded = np.pad(mask, 1, constant_values=border_value)
    eroded = mask.copy()
    for axis in range(3):
        for shifted_slice in (slice(None, -2), slice(2, None)):
            eroded &= padded[tuple(shifted_slice if a == axis else slice(1, -1) for a in range(3))]
    return eroded


def extract_boundary(mask: Array, *, border_value: bool = False) -> Array:
    """Return the voxels of `mask` that have a face neighbour outside it."""
    return np.asarray(mask & ~extract_interior(mask, border_value=border_value))


@dataclass(frozen=True, eq=False)
class MaskGeometry:
    """The lazily computed geometry of a non-empty boolean mask."""

    mask: Volume

    @cached_property
    def cropped_mask(self) -> Volume:
        """The mask cropped to its bounding box."""
        return self.mask.crop_to_box(self.mask.find_bounding_box())

    @cached_property
    def superior_coordinates(self) -> Array:
        """The S coordinate in mm of each voxel of the mask."""
        *steps, origin = self.cropped_mask.grid.affine[2]
        i, j, k = np.indices(self.cropped_mask.grid.shape, sparse=True)
        planes = zip(i * steps[0] + j * steps[1] + origin, self.cropped_mask.data, strict=True)
        return np.concatenate([(rows + k[0] * steps[2])[inside] for rows, inside in planes])

    @cached_property
    def boundary_points(self) -> Array:
        """The (n, 3) centres of the boundary voxels, including those on the grid's edge."""
        return self.cropped_mask.grid.to_world(
            np.argwhere(extract_boundary(self.cropped_mask.data)).astype(np.float64)
        )

    @cached_property
    def centroid(self) -> Array:
        """The centroid in RAS mm."""
        return self.cropped_mask.grid.to_world(self._moments[0])

    @cached_property
    def _moments(self) -> tuple[Array, Array]:
        """The mean and covariance of the voxel indices, computed from three projections."""
        mean, covariance = np.empty(3), np.empty((3, 3))
        for summed_axis, (a, b) in enumerate(((1, 2), (0, 2), (0, 1))):
            counts = self.cropped_mask.data.sum(axis=summed_axis, dtype=np.uint32)
            indices, weights = np.indices(counts.shape).reshape(2, -1), counts.ravel().astype(float)
            mean[[a, b]] = np.average(indices, 1, weights)
            covariance[np.ix_((a, b), (a, b))] = np.cov(indices, aweights=weights, bias=True)
        return mean, covariance

    @cached_property
    def _eigendecomposition(self) -> tuple[Array, Array]:
        steps = self.mask.grid.affine[:3, :3]
        # 1/12 is the variance within one voxel, which keeps a planar mask's eigenvalues positive.
        values, vectors = np.linalg.eigh(steps @ (self._moments[1] + np.eye(3) / 12) @ steps.T)
        return values, vectors * np.sign(np.linalg.det(vectors))

    @property
    def axes(self) -> Array:
        """The principal axes as the columns of a (3, 3) rotation, shortest first."""
        return self._eigendecomposition[1]

    @property
    def eigengap(self) -> float:
        """The smaller relative gap between consecutive eigenvalues; 0 means undefined axes."""
        values = self._eigendecomposition[0]
        return float((np.diff(values) / values[1:]).min())
