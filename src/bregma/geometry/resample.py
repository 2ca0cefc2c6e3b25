"""Resampling of a volume at points, or onto another grid through a transform."""

from collections.abc import Callable
from typing import get_args

import numpy as np
from numpy.typing import ArrayLike

from bregma.compute import Array, kernel, parallel_for, parallel_map
from bregma.errors import InputError
from bregma.geometry import interpolate
from bregma.geometry.aligned_resampling import resample_aligned
from bregma.geometry.filters import FWHM_PER_SIGMA, gaussian_filter_mm
from bregma.geometry.grid import Box, Grid
from bregma.geometry.transform import IDENTITY, Affine, Transform
from bregma.geometry.volume import Volume
from bregma.types import Interpolation

Interpolator = Callable[[Array, Array, Array, Array], None]

_MAX_UNFILTERED_STRIDE = 1.5  # In source voxels; longer strides are anti-aliased. Heuristic.


def sample_volume(
    volume: Volume, points: ArrayLike, interpolation: Interpolation = "linear", *, fill: float = 0
) -> Array:
    """Interpolate `volume` at (..., 3) `points` in RAS mm, with `fill` where there is no data."""
    points = np.asarray(points)
    flat_points = np.ascontiguousarray(points.reshape(-1, 3), dtype=np.float32)
    interpolator, data = _prepare_interpolation(volume, interpolation)
    out, matrix = np.full(len(flat_points), fill, data.dtype), volume.grid.inverse_affine
    parallel_for(
        lambda start, stop: interpolator(data, matrix, flat_points[start:stop], out[start:stop]),
        len(flat_points),
    )
    return _restore_values(out.reshape(points.shape[:-1]), volume, interpolation)


def resample(
    volume: Volume,
    transform: Transform = IDENTITY,
    *,
    onto: Grid,
    interpolation: Interpolation = "linear",
    fill: float = 0,
    antialias: bool = True,
) -> Volume:
    """Resample a volume of the moving space onto a grid of the fixed space."""
    to_index = volume.grid.inverse_affine
    provenance = volume.provenance.merge(transform.provenance)
    if antialias and interpolation in ("linear", "cubic"):
        volume = _apply_antialiasing(volume, to_index @ transform.linear.matrix @ onto.affine)
    if isinstance(transform, Affine):
        index_matrix = to_index @ transform.matrix @ onto.affine
        aligned = resample_aligned(volume, index_matrix, onto.shape, interpolation, fill)
        if aligned is not None:
            return Volume(aligned, onto, provenance=provenance)
    interpolator, data = _prepare_interpolation(volume, interpolation)
    out = np.empty(onto.shape, _restore_values(data[:0], volume, interpolation).dtype)
    is_linear = isinstance(transform, Affine)
    # One index-to-index matrix avoids rounding a linear transform's points to float32.
    to_points = np.eye(4) if is_linear else np.array(onto.affine)
    matrix = to_index @ transform.linear.matrix @ onto.affine if is_linear else to_index

    def fill_slab(box: Box) -> None:
        slab = np.full(out[box].shape, fill, data.dtype)
        points = _compute_slab_points(to_points, box[0].start, len(slab), *onto.shape[1:])
        interpolator(data, matrix, points if is_linear else transform(points), slab.reshape(-1))
        out[box] = _restore_values(slab, volume, interpolation)

    parallel_map(fill_slab, onto.split_into_slabs())
    return Volume(out, onto, provenance=provenance)


def resample_labels(labels: Volume, transform: Transform = IDENTITY, *, onto: Grid) -> Volume:
    """Resample a mask or label map with smooth boundaries and without creating labels."""
    if transform is IDENTITY and labels.grid.matches(onto):
        return Volume(labels.data, onto, provenance=labels.provenance)
    return resample(labels, transform, onto=onto, interpolation="label")


@kernel
def _compute_slab_points(matrix: Array, first: int, nx: int, ny: int, nz: int) -> Array:
    """Return `matrix` applied to each index of the (nx, ny, nz) slab starting at plane `first`."""
    points, n = np.empty((nx * ny * nz, 3), np.float32), np.uintp(0)
    for i in range(first, first + nx):
        for j in range(ny):
            for k in range(nz):
                points[n, 0], points[n, 1], points[n, 2] = interpolate.transform_point(
                    matrix, i, j, k
                )
                n += np.uintp(1)
    return points


def _apply_antialiasing(volume: Volume, index_to_index: Array) -> Volume:
    """Smooth the axes of `volume` that the `index_to_index` matrix undersamples."""
    strides = np.linalg.norm(index_to_index[:3, :3], axis=1)
    strides[strides <= _MAX_UNFILTERED_STRIDE] = 1
    if (strides == 1).all():
        return volume
    return gaussian_filter_mm(
        volume, np.sqrt(strides**2 - 1) / FWHM_PER_SIGMA * volume.grid.spacing
    )


def _prepare_interpolation(
    volume: Volume, interpolation: Interpolation
) -> tuple[Interpolator, Array]:
    """Return the kernel and its input as float32 or float64, since each type compiles anew."""
    match interpolation:
        case "linear":
            return interpolate.interpolate_linear, volume.remove_intensity_offset()
        case "cubic":
            return interpolate.interpolate_cubic, _compute_spline_coefficients(
                volume.remove_intensity_offset()
            )
        case "nearest" | "label":
            data = volume.data.astype(np.promote_types(volume.data.dtype, np.float32), copy=False)
            return (
                interpolate.interpolate_nearest
                if interpolation == "nearest"
                else interpolate.interpolate_labels
            ), data
    raise InputError(
        f"expected interpolation to be one of {get_args(Interpolation)}, received {interpolation!r}"
    )


def _restore_values(values: Array, volume: Volume, interpolation: Interpolation) -> Array:
    """Restore the intensity offset or the data type of `volume` to interpolated `values`."""
    if interpolation in ("linear", "cubic"):
        return volume.restore_intensity_offset(values)
    return values.astype(volume.data.dtype, copy=False)


def _compute_spline_coefficients(data: Array) -> Array:
    """Return the cubic B-spline coefficients that interpolate `data`."""
    from scipy import ndimage

    from bregma.geometry.morphology import fill_from_nearest

    # The prefilter would spread one missing voxel over the whole image.
    filled = fill_from_nearest(data, np.isfinite(data))
    return np.asarray(ndimage.spline_filter(filled, output=np.float32, mode="mirror"))
