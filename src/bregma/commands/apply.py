"""`bregma apply`: transform an image, a series, points or a surface, and write one file."""

from pathlib import Path

from bregma.errors import InputError
from bregma.execution.provenance import (
    read_grid,
    read_image_or_series,
    read_surface,
    warn_about_provenance,
)
from bregma.geometry import Interpolation, Volume, Warp
from bregma.io.files import check_not_an_input, has_suffix
from bregma.io.images import write_image
from bregma.io.meshes import is_mesh, write_mesh
from bregma.io.points import POINT_SUFFIXES, Axes, read_points, write_points
from bregma.io.series import write_series
from bregma.io.transforms import read_transform
from bregma.progress import log
from bregma.provenance import Provenance
from bregma.types import SurfaceCoordinates, TransformFormat
from bregma.workflows.apply import (
    apply_transform,
    choose_interpolation,
    is_blank,
    transform_volumes,
)
from bregma.workflows.inputs import assess_input


def run_apply(
    transform: Path,
    source: Path,
    out: Path,
    *,
    like: Path | None = None,
    inverse: bool = False,
    interpolation: Interpolation | None = None,
    antialias: bool = True,
    format: TransformFormat | None = None,
    fixed: Path | None = None,
    moving: Path | None = None,
    axes: Axes | None = None,
    coordinates: SurfaceCoordinates | None = None,
) -> Provenance:
    """Write `source` in the fixed scan's space, or with `inverse` in the moving scan's.

    Returns the provenance of the output.
    """
    check_not_an_input(out, [transform, source, like, fixed, moving])
    is_points, is_surface = has_suffix(source, POINT_SUFFIXES), is_mesh(source)
    image, series = (None, None) if is_points or is_surface else read_image_or_series(source)
    onto = read_grid(like)

    # FSL's matrices depend on both grids, which as in FLIRT default to the input and output grids.
    output_grid, input_grid = onto, image.grid if image else None
    fixed_grid, moving_grid = (input_grid, output_grid) if inverse else (output_grid, input_grid)
    mapping = read_transform(
        transform,
        format=format,
        fixed=read_grid(fixed) or fixed_grid,
        moving=read_grid(moving) or moving_grid,
    )
    if inverse:
        mapping = mapping.inverse()
    if mapping.provenance.status != "fail":  # `apply_transform` warns of that.
        warn_about_provenance(transform, mapping.provenance)

    if image is not None:
        findings = assess_input("image", image)  # A header conflict calls for review here too.
        image = image.inherit_provenance(*(Provenance(finding.status) for finding in findings))
        warn_about_provenance(source, image.provenance)
        if interpolation is None and (onto is not None or isinstance(mapping, Warp)):
            interpolation = _infer_interpolation(image, source)
        resampled = apply_transform(
            mapping, image, onto=onto, interpolation=interpolation, antialias=antialias
        )
        if is_blank(resampled, image):
            raise InputError(
                f"{source}: nothing of it falls on the output's grid. "
                "Check that the transform is this scan's, and its direction (`inverse`)"
            )
        if series:
            volumes = (
                volume.inherit_provenance(resampled.provenance) for volume in series.read_volumes()
            )
            write_series(
                transform_volumes(mapping, volumes, onto, interpolation, antialias), series, out
            )
        else:
            write_image(resampled, out)
        return resampled.provenance
    if is_points:
        points = read_points(source, axes=axes)
        write_points(apply_transform(mapping, points), out)
        provenance = points.provenance
    else:
        mesh = read_surface(source, coordinates, fixed if inverse else moving)
        write_mesh(apply_transform(mapping, mesh), out)
        provenance = mesh.provenance
    warn_about_provenance(source, provenance)
    return provenance.merge(mapping.provenance)


def _infer_interpolation(image: Volume, source: Path) -> Interpolation:
    if (interpolation := choose_interpolation(image)) is None:
        raise InputError(
            f"{source}: its values may be labels or intensities. "
            'Set `interpolation="label"` or `interpolation="linear"`'
        )
    if interpolation == "label":
        log.info("Treating the input as a label map. `interpolation` overrides that.")
    return interpolation
