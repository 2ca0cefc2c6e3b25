"""The public functions that move images, points and meshes through a transform."""

from typing import overload

from bregma import geometry
from bregma.api.types import GridLike, ImageLike, TransformLike
from bregma.geometry import IDENTITY, Mesh, Points, Volume
from bregma.io.conversion import (
    convert_to_grid,
    convert_to_labels,
    convert_to_transform,
    convert_to_volume,
    is_path,
)
from bregma.io.files import AnyPath, has_suffix
from bregma.io.meshes import is_mesh, read_mesh
from bregma.io.points import POINT_SUFFIXES, read_points
from bregma.types import Interpolation
from bregma.workflows import apply


def resample(
    volume: ImageLike,
    transform: TransformLike = IDENTITY,
    *,
    onto: GridLike,
    interpolation: Interpolation = "linear",
    fill: float = 0,
    antialias: bool = True,
) -> Volume:
    """Resample a volume of the moving space onto a grid of the fixed space.

    Args:
        volume: The moving volume.
        transform: The transform from fixed points to moving points.
        onto: The output grid, or an image on it.
        interpolation: "nearest", "linear", "cubic" (B-spline) or "label".
        fill: The value outside `volume` and where it is missing. For "linear" and "cubic" it is
            relative to `volume.intensity_offset`.
        antialias: Whether "linear" and "cubic" first smooth each axis that is downsampled by a
            factor of more than 1.5.

    Returns:
        The volume on `onto`. "nearest" and "label" keep the data type. "linear" and "cubic" give
        float32, or float64 if `volume` has an `intensity_offset`.

    Raises:
        InputError: If `interpolation` is unknown.
    """
    image = convert_to_volume(volume, "volume", allow_constant=True)
    grid = convert_to_grid(onto, "onto")
    mapping = convert_to_transform(transform, "transform", fixed=grid, moving=image.grid)
    return geometry.resample(
        image, mapping, onto=grid, interpolation=interpolation, fill=fill, antialias=antialias
    )


def resample_labels(
    labels: ImageLike, transform: TransformLike = IDENTITY, *, onto: GridLike
) -> Volume:
    """Resample a mask or label map with smooth boundaries and without creating labels.

    Args:
        labels: The mask or label map in the moving space.
        transform: The transform from fixed points to moving points.
        onto: The output grid, or an image on it.

    Returns:
        The labels on `onto`, in the same data type, and 0 outside `labels`. Each voxel has the
        label with the highest trilinear weight.
    """
    image = convert_to_labels(labels, "labels", allow_constant=True)
    grid = convert_to_grid(onto, "onto")
    mapping = convert_to_transform(transform, "transform", fixed=grid, moving=image.grid)
    return geometry.resample_labels(image, mapping, onto=grid)


@overload
def apply_transform(transform: TransformLike, item: Points) -> Points: ...
@overload
def apply_transform(transform: TransformLike, item: Mesh) -> Mesh: ...
@overload
def apply_transform(transform: TransformLike, item: AnyPath) -> Volume | Points | Mesh: ...
@overload
def apply_transform(
    transform: TransformLike,
    item: ImageLike,
    *,
    onto: GridLike | None = None,
    interpolation: Interpolation | None = None,
    antialias: bool = True,
) -> Volume: ...
def apply_transform(
    transform: TransformLike,
    item: ImageLike | Points | Mesh,
    *,
    onto: GridLike | None = None,
    interpolation: Interpolation | None = None,
    antialias: bool = True,
) -> Volume | Points | Mesh:
    """Transform a volume, points or a mesh from the moving scan's space to the fixed scan's.

    A volume is resampled on `onto`. If that is None, a displacement field's own grid is used, and
    a rigid transform changes only the voxel-to-world affine. By default, label maps are detected
    and interpolated as labels, and other images linearly.

    Args:
        transform: The transform from fixed points to moving points.
        item: An image, points or a mesh in the moving scan's space, or the path of one.
        onto: The output grid of a volume, or an image on that grid.
        interpolation: Overrides the recognition of label maps.
        antialias: Whether to smooth an image before sampling it on a coarser grid.

    Returns:
        The transformed item, whose provenance is merged with that of `transform`.

    Raises:
        InputError: If `onto` is required, or if `interpolation` is None and the values may be
            either labels or intensities.
    """
    source, grid = _convert_item(item), None if onto is None else convert_to_grid(onto, "onto")
    moving = source.grid if isinstance(source, Volume) else None
    mapping = convert_to_transform(transform, "transform", fixed=grid, moving=moving)
    return apply.apply_transform(
        mapping, source, onto=grid, interpolation=interpolation, antialias=antialias
    )


def _convert_item(item: ImageLike | Points | Mesh) -> Volume | Points | Mesh:
    if isinstance(item, Points | Mesh):
        return item
    if is_path(item) and has_suffix(item, POINT_SUFFIXES):
        return read_points(item)
    if is_path(item) and is_mesh(item):
        return read_mesh(item)
    return convert_to_volume(item, "item", allow_constant=True)
