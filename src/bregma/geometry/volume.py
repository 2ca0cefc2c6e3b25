"""3D images, masks and label maps with their grids."""

import sys
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from bregma.compute import Array
from bregma.errors import InputError
from bregma.geometry.grid import Box, Grid
from bregma.provenance import NO_PROVENANCE, HasProvenance, Provenance

if TYPE_CHECKING:
    import SimpleITK as sitk
    from nibabel.filebasedimages import FileBasedImage
    from nibabel.nifti1 import Nifti1Image

# Detection of an intensity offset. At the ratio below, float32 keeps 14 bits of contrast.
_OFFSET_SAMPLE_COUNT = 20_000
_BACKGROUND_QUANTILE = 0.005  # Heuristic.
_MIN_OFFSET_TO_CONTRAST_RATIO = 2**10


@dataclass(frozen=True, eq=False, init=False)
class Volume(HasProvenance):
    """A 3D image, mask or label map of any real data type. Non-finite values are missing.

    Attributes:
        data: The voxel values, from an array or a PyTorch tensor. The array is made C-contiguous
            and may be shared, so don't modify it. `numpy.asarray(volume)` returns it.
        grid: The position of the voxels in RAS mm.
        notes: Remarks about the source that belong in a report.
        provenance: How the data was produced. Derived volumes inherit it, and files store it.

    Raises:
        InputError: If `data` is not an array of real numbers with the shape of `grid`.
    """

    data: Array
    grid: Grid
    notes: tuple[str, ...] = ()
    provenance: Provenance = NO_PROVENANCE

    def __init__(
        self,
        data: ArrayLike,
        grid: Grid,
        notes: tuple[str, ...] = (),
        provenance: Provenance = NO_PROVENANCE,
    ) -> None:
        if not isinstance(grid, Grid):
            raise InputError(f"expected grid to be a Grid, received {type(grid).__name__}")
        values = _convert_to_array(data)
        if values.shape != grid.shape:
            raise InputError(f"expected data of shape {grid.shape}, received {values.shape}")
        values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
        vars(self).update(data=values, grid=grid, notes=notes, provenance=provenance)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.data, dtype, copy=copy)

    @staticmethod
    def from_nibabel(image: "FileBasedImage") -> "Volume":
        """Convert a nibabel image to the volume that `read_image` gives for its file.

        Args:
            image: A NIfTI, MGH or MINC image. It may be constant.

        Returns:
            The volume, which shares no memory with `image`.

        Raises:
            InputError: If `image` is not one 3D nibabel image with an anatomical orientation.
        """
        from bregma.io.conversion import convert_library_image

        return convert_library_image(image, "nibabel")

    @staticmethod
    def from_simpleitk(image: "sitk.Image") -> "Volume":
        """Convert a SimpleITK image to the volume that `read_image` gives for its file.

        Args:
            image: A scalar image. It may be constant.

        Returns:
            The volume, whose `data[i, j, k]` is a copy of `image[i, j, k]`.

        Raises:
            InputError: If `image` is not one 3D SimpleITK image with an anatomical orientation.
        """
        from bregma.io.conversion import convert_library_image

        return convert_library_image(image, "SimpleITK")

    def to_nibabel(self) -> "Nifti1Image":
        """Return a copy with the header, data type and provenance that `write_image` stores."""
        from bregma.io.nibabel_objects import create_image

        return create_image(self)

    def to_simpleitk(self) -> "sitk.Image":
        """Return a copy in LPS, whose `[i, j, k]` is `data[i, j, k]`, with the provenance."""
        from bregma.io.simpleitk_objects import create_image

        return create_image(self)

    def with_data(self, data: ArrayLike) -> "Volume":
        """Return a volume with this grid and provenance, and the values `data`."""
        return Volume(data, self.grid, provenance=self.provenance)

    def as_mask(self) -> "Volume":
        """Return a boolean volume that is true where the value is positive."""
        return self if self.data.dtype == bool else self.with_data(self.data > 0)

    def compute_mask_ml(self) -> float:
        """Return the total volume in mL of the voxels with a positive value."""
        return np.count_nonzero(self.as_mask().data) * self.grid.voxel_volume / 1000

    def compute_mask_centroid(self) -> Array:
        """Return the mean world position of the voxels with a positive value."""
        return self.grid.to_world(np.argwhere(self.as_mask().data).mean(axis=0))

    def subtract_level(self, level: float) -> Array:
        """Return `data - level` as a new float32 array, subtracting before rounding."""
        precision = np.promote_types(self.data.dtype, np.float32)
        return np.asarray(np.subtract(self.data, level, dtype=precision), np.float32)

    @cached_property
    def intensity_offset(self) -> float:
        """The background level if it is too large for float32 to resolve the contrast, else 0.

        Filters and the resampler subtract a non-zero offset first, and then return float64.
        """
        if np.can_cast(self.data.dtype, np.float32):
            return 0.0
        values = self.data[self.grid.get_strided_box(_OFFSET_SAMPLE_COUNT)]
        values = values[np.isfinite(values)].astype(np.float64)
        level = (
            float(np.quantile(values, _BACKGROUND_QUANTILE, method="lower")) if values.size else 0.0
        )
        foreground_values = values[values > level] - level
        contrast = np.median(foreground_values) if foreground_values.size else 0.0
        return level if abs(level) > _MIN_OFFSET_TO_CONTRAST_RATIO * contrast > 0 else 0.0

    def remove_intensity_offset(self) -> Array:
        """Return `data - intensity_offset` as float32, which is the input type of the kernels."""
        return (
            self.subtract_level(self.intensity_offset)
            if self.intensity_offset
            else np.asarray(self.data, np.float32)
        )

    def restore_intensity_offset(self, values: Array) -> Array:
        """Add `intensity_offset` to `values` that were computed from `remove_intensity_offset`."""
        return values + np.float64(self.intensity_offset) if self.intensity_offset else values

    def crop_to_box(self, box: Box) -> "Volume":
        """Return the voxels `data[box]` at unchanged world positions."""
        return replace(self, data=self.data[box], grid=self.grid.crop_to_box(box))

    def permute_axes(self, order: tuple[int, ...]) -> "Volume":
        """Return the voxels `data.transpose(order)` at unchanged world positions."""
        return replace(self, data=self.data.transpose(order), grid=self.grid.permute_axes(order))

    def to_ras_layout(self) -> "Volume":
        """Return the volume permuted and flipped so that its axes are closest to R, A and S."""
        order, flips = self.grid.find_ras_layout()
        grid = self.grid.permute_axes(order).crop_to_box(flips)
        return replace(self, data=self.data.transpose(order)[flips], grid=grid)

    def find_bounding_box(self, margin: float = 0.0) -> Box:
        """Find the smallest box that contains the voxels with a positive value.

        Args:
            margin: The extra distance in mm on every side.

        Returns:
            One slice per axis.

        Raises:
            InputError: If no value is positive.
        """
        inside = self.as_mask().data
        if not inside.any():
            raise InputError("the mask is empty")
        projection = np.asarray(inside.any(axis=2))
        occupied = (projection.any(axis=1), projection.any(axis=0), inside.any(axis=(0, 1)))
        margins = np.ceil(margin / self.grid.spacing - 1e-6).astype(int)
        return tuple(
            slice(max(indices[0] - margin_voxels, 0), indices[-1] + 1 + margin_voxels)
            for indices, margin_voxels in zip(map(np.flatnonzero, occupied), margins, strict=True)
        )


def _convert_to_array(data: Any) -> Array:
    """Return the real values of an array, a nested sequence or a tensor on any device."""
    torch: Any = sys.modules.get("torch")  # A tensor exists only if PyTorch has been imported.
    if not isinstance(data, np.ndarray) and torch and torch.is_tensor(data):
        data = (data.float() if data.dtype == torch.bfloat16 else data).numpy(force=True)
    # NumPy would iterate over a SimpleITK image, voxel by voxel.
    if not (hasattr(data, "__array__") or isinstance(data, list | tuple)):
        raise InputError(f"expected data to be an array, received {type(data).__name__}")
    if (values := np.asarray(data)).dtype.kind not in "biuf":
        raise InputError(f"expected data of real numbers, received the type {values.dtype}")
    return values
