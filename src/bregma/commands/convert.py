"""`bregma convert`: write an image, points, a surface or a transform in another format."""

from pathlib import Path

from bregma.errors import InputError
from bregma.execution.provenance import (
    read_grid,
    read_image_with_notes,
    read_surface,
    warn_about_provenance,
)
from bregma.io import fields
from bregma.io.files import check_not_an_input, has_suffix
from bregma.io.images import is_image, write_image
from bregma.io.meshes import is_mesh, write_mesh
from bregma.io.points import POINT_SUFFIXES, Axes, read_point_sets, write_points
from bregma.io.transforms import TRANSFORM_SUFFIXES, read_transform, write_transform
from bregma.types import SurfaceCoordinates, TransformFormat


def run_convert(
    source: Path,
    out: Path,
    *,
    to: TransformFormat | None = None,
    format: TransformFormat | None = None,
    fixed: Path | None = None,
    moving: Path | None = None,
    axes: Axes | None = None,
    coordinates: SurfaceCoordinates | None = None,
    probe_calibration: Path | None = None,
) -> None:
    """Convert `source` to the format that the suffix of `out`, or for a transform `to`, selects."""
    check_not_an_input(out, [source, fixed, moving, probe_calibration])
    is_points, is_surface = has_suffix(source, POINT_SUFFIXES), is_mesh(source)
    is_field = fields.is_field(source) or (format == "fsl" and is_image(source))
    # A matrix may have any name, but becomes a field only on a fixed grid.
    is_matrix = has_suffix(source, TRANSFORM_SUFFIXES) or not (
        is_points or is_surface or is_image(source) or (is_image(out) and fixed is None)
    )
    if is_field or is_matrix:
        fixed_grid, moving_grid = read_grid(fixed), read_grid(moving)
        transform = read_transform(source, format=format, fixed=fixed_grid, moving=moving_grid)
        write_transform(transform, out, format=to, fixed=fixed_grid, moving=moving_grid)
        provenance = transform.provenance
    elif to is not None:
        raise InputError(f"{source}: `to` is for transforms. The output's suffix sets its format")
    elif is_points:
        first, *second = read_point_sets(source, axes=axes)
        write_points(first, out, paired_with=second[0] if second else None)
        provenance = first.provenance
    elif is_surface:
        write_mesh(mesh := read_surface(source, coordinates, moving or fixed), out)
        provenance = mesh.provenance
    else:
        write_image(
            image := read_image_with_notes(source, probe_calibration=probe_calibration), out
        )
        provenance = image.provenance
    warn_about_provenance(source, provenance)
