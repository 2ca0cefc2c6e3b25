"""Transformation of images, label maps, points and meshes from moving space to fixed space."""

from collections.abc import Iterable, Iterator
from typing import TypeVar, cast

import numpy as np

from bregma.errors import InputError
from bregma.geometry import (
    Affine,
    Grid,
    Interpolation,
    Mesh,
    Points,
    Transform,
    Volume,
    Warp,
    resample,
)
from bregma.io.images import round_labels
from bregma.measure.voxel_kind import classify_voxels
from bregma.progress import log

Transformable = TypeVar("Transformable", bound=Volume | Points | Mesh)

_MAX_ROUNDING_ERROR = 0.05  # Labels stored with a scale factor have values such as 0.988.
# Heuristic: a smooth deformation changes little over this distance.
_MAX_EXTRAPOLATION_MM = 5.0
_ORTHOGONALITY_TOLERANCE = 1e-4  # Heuristic: it allows for matrices that were stored as text.


def apply_transform(
    transform: Transform,
    item: Transformable,
    *,
    onto: Grid | None = None,
    interpolation: Interpolation | None = None,
    antialias: bool = True,
) -> Transformable:
    """Transform a volume, points or a mesh from the moving scan's space to the fixed scan's."""
    if transform.provenance.status == "fail":
        log.warning("Warning: The transform has the verdict `fail`, and so has the output.")
    if isinstance(item, Volume):
        return cast(
            Transformable, _transform_volume(transform, item, onto, interpolation, antialias)
        )
    inverse = transform.inverse()
    points = item.coordinates if isinstance(item, Points) else item.vertices
    distances = inverse.measure_extrapolation(points)
    if outside_count := np.count_nonzero(distances > _MAX_EXTRAPOLATION_MM):
        log.warning(
            "Note: %d of %d points lie up to %.0f mm outside the field's grid, where the "
            "deformation is extrapolated. Check their axes, and the transform's direction.",
            outside_count,
            len(points),
            distances.max(),
        )
    return cast(Transformable, item.apply_transform(inverse))


def transform_volumes(
    transform: Transform,
    volumes: Iterable[Volume],
    onto: Grid | None,
    interpolation: Interpolation | None,
    antialias: bool,
) -> Iterator[Volume]:
    """Lazily transform each volume of a series as `apply_transform` does, without its warnings."""
    return (
        _transform_volume(transform, volume, onto, interpolation, antialias) for volume in volumes
    )


def _transform_volume(
    transform: Transform,
    item: Volume,
    onto: Grid | None,
    interpolation: Interpolation | None,
    antialias: bool,
) -> Volume:
    if onto is None and isinstance(transform, Warp):
        onto = transform.grid
    if onto is None:
        if not (isinstance(transform, Affine) and _is_rigid(transform)):
            raise InputError("this transform needs an output grid: give one with `onto`")
        grid = Grid(item.grid.shape, transform.inverse().matrix @ item.grid.affine)
        return Volume(item.data, grid, provenance=item.provenance.merge(transform.provenance))
    if (interpolation := interpolation or choose_interpolation(item)) is None:
        raise InputError(
            "the values may be labels or intensities: expected interpolation 'label' or 'linear', "
            "received None"
        )
    if interpolation == "label" and _compute_rounding_error(item) == 0:
        item = round_labels(item)  # Only the type changes.
    return resample(item, transform, onto=onto, interpolation=interpolation, antialias=antialias)


def choose_interpolation(volume: Volume) -> Interpolation | None:
    """Return the interpolation that suits the values of `volume`, or None if that is ambiguous."""
    if (kind := classify_voxels(volume)) is None:
        return None
    return "label" if kind == "labels" else "linear"


def is_blank(moved: Volume, original: Volume) -> bool:
    """Return whether the resampled volume `moved` holds only the background of `original`."""
    return not moved.data.any() or bool((moved.data == original.intensity_offset).all())


def is_label_map(volume: Volume) -> bool:
    """Return whether the values are unambiguously labels that stay distinct when rounded."""
    if classify_voxels(volume) != "labels" or _compute_rounding_error(volume) > _MAX_ROUNDING_ERROR:
        return False
    values = np.unique(volume.data[np.isfinite(volume.data)])
    return len(np.unique(np.rint(values))) == len(values)


def _compute_rounding_error(volume: Volume) -> float:
    data = volume.data
    return float(np.nanmax(np.abs(data - np.rint(data)))) if data.dtype.kind == "f" else 0.0


def _is_rigid(transform: Affine) -> bool:
    linear = transform.matrix[:3, :3]
    return bool(np.allclose(linear.T @ linear, np.eye(3), atol=_ORTHOGONALITY_TOLERANCE))
