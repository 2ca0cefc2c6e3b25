"""The public readers and writers of images, transforms, points and meshes."""

from bregma.api.types import GridLike, ImageLike, TransformLike
from bregma.geometry import Grid, Mesh, Points, Transform, Volume
from bregma.io import images, meshes, transforms
from bregma.io import points as point_files
from bregma.io.conversion import (
    convert_to_grid,
    convert_to_labels,
    convert_to_path,
    convert_to_transform,
    convert_to_volume,
    is_path,
    require_type,
)
from bregma.io.files import AnyPath
from bregma.types import SurfaceCoordinates, TransformFormat


def read_image(
    path: ImageLike, *, allow_constant: bool = False, probe_calibration: AnyPath | None = None
) -> Volume:
    """Read a 3D image, with its geometry in RAS mm.

    Args:
        path: A NIfTI, MGH, NRRD, MetaImage or MINC file, or DICOM as a directory, a zip archive or
            a multi-frame file. If it contains several series, append `@` and a series number or
            description. The tracked 2D frames of a PLUS sequence are reconstructed into a volume.
            A nibabel or SimpleITK image gives what its file would.
        allow_constant: Whether to accept an image whose voxels all have one value.
        probe_calibration: A file with the ImageToProbe matrix of a PLUS sequence.

    Returns:
        The volume, in its stored data type unless the header rescales it. Missing voxels are NaN.
        Its `notes` report them, and any anomaly in the header.

    Raises:
        InputError: If the file is missing, corrupt, too large, constant, not one 3D image, or has
            no anatomical orientation.
    """
    if probe_calibration is None:
        return convert_to_volume(path, "path", allow_constant=allow_constant)
    return images.read_image(
        convert_to_path(path, "path"),
        allow_constant=allow_constant,
        probe_calibration=convert_to_path(probe_calibration, "probe_calibration"),
    )


def read_labels(path: ImageLike, *, allow_constant: bool = False) -> Volume:
    """Read a mask or label map.

    Args:
        path: Any input of `read_image`, including a DICOM segmentation.
        allow_constant: Whether to accept an empty or constant label map.

    Returns:
        The volume, rounded to integers. Missing voxels are 0.

    Raises:
        InputError: If `read_image` refuses the file, or every value rounds to 0.
    """
    return images.round_labels(convert_to_labels(path, "path", allow_constant=allow_constant))


def write_image(volume: ImageLike, path: AnyPath, *, description: str = "") -> None:
    """Write a 3D image atomically, without intensity scaling and with its provenance.

    Args:
        volume: The image. A boolean mask is stored as uint8.
        path: The output file: .nii, .nii.gz, .mgz, .mgh, .nrrd, .mha or .mnc.
        description: Free text for the header, if the format has such a field.

    Raises:
        InputError: If the suffix is unsupported, or `path` is not writable.
        OSError: If writing fails, as on a full disk.
    """
    image = convert_to_volume(volume, "volume", allow_constant=True)
    images.write_image(image, convert_to_path(path, "path"), description=description)


def read_transform(
    path: TransformLike,
    *,
    fixed: GridLike | None = None,
    moving: GridLike | None = None,
    format: TransformFormat | None = None,
) -> Transform:
    """Read a linear transform or a displacement field, detecting its format from the file.

    Args:
        path: An ITK, LTA, MNI .xfm, FSL or NiftyReg transform, or an SPM deformation.
        fixed: The grid of the fixed image, required for an FSL matrix.
        moving: The grid of the moving image, required for an FSL matrix or an FNIRT field.
        format: The expected format. It is required for FSL and NiftyReg matrices, which are
            indistinguishable.

    Returns:
        The transform from fixed points to moving points, in RAS mm.

    Raises:
        InputError: If the file is invalid or not in `format`, or a required argument is None.
    """
    grids = _convert_grids(fixed=fixed, moving=moving)
    return convert_to_transform(path, "path", format=format, **grids)


def write_transform(
    transform: TransformLike,
    path: AnyPath,
    *,
    format: TransformFormat | None = None,
    fixed: GridLike | None = None,
    moving: GridLike | None = None,
) -> None:
    """Write a transform atomically.

    Args:
        transform: The transform from fixed points to moving points, in RAS mm.
        path: The output file. A .nii or .nii.gz file stores an ITK displacement field.
        format: The output format. The default is LTA for .lta, and otherwise ITK.
        fixed: The grid of the fixed image, required for FSL and LTA. A field is sampled on it, or
            else on the transform's own grid.
        moving: The grid of the moving image, required for FSL and LTA.

    Raises:
        InputError: If the format cannot store the transform, or a required grid is None.
        OSError: If writing fails, as on a full disk.
    """
    grids = _convert_grids(fixed=fixed, moving=moving)
    mapping = convert_to_transform(transform, "transform", format=None, **grids)
    transforms.write_transform(mapping, convert_to_path(path, "path"), format=format, **grids)


def write_points(
    points: Points | AnyPath, path: AnyPath, *, paired_with: Points | AnyPath | None = None
) -> None:
    """Write landmarks atomically, with their coordinate system and provenance.

    Args:
        points: The points, in RAS mm.
        path: The output file: .tag, .fcsv, .mrk.json, .csv or .tsv.
        paired_with: The second point of each pair. Only .tag, .csv and .tsv support pairs.

    Raises:
        InputError: If the suffix is unsupported, or `path` is not writable.
        OSError: If writing fails, as on a full disk.
    """
    point_files.write_points(
        _convert_to_points(points, "points"),
        convert_to_path(path, "path"),
        paired_with=None if paired_with is None else _convert_to_points(paired_with, "paired_with"),
    )


def read_mesh(
    path: AnyPath, *, coordinates: SurfaceCoordinates | None = None, image: ImageLike | None = None
) -> Mesh:
    """Read a surface in scanner RAS. FreeSurfer's own coordinates are converted.

    Args:
        path: A GIFTI or FreeSurfer surface.
        coordinates: Whether the vertices are in scanner RAS or FreeSurfer's surface RAS. It is
            used only for a GIFTI of `mris_convert` whose header is the same for both.
        image: The surface's scan, whose fit decides that if `coordinates` is None.

    Returns:
        The mesh.

    Raises:
        InputError: If the file is invalid, or its coordinates remain ambiguous.
    """
    scan = None if image is None else convert_to_volume(image, "image", allow_constant=True)
    return meshes.read_mesh(convert_to_path(path, "path"), coordinates=coordinates, image=scan)


def write_mesh(mesh: Mesh | AnyPath, path: AnyPath) -> None:
    """Write a surface atomically, with its provenance.

    Args:
        mesh: The surface, in scanner RAS.
        path: The output file: GIFTI or a FreeSurfer surface (in scanner RAS), or STL or VTK (in
            LPS). A GIFTI name that starts with `lh.` or `rh.` sets the hemisphere.

    Raises:
        InputError: If the suffix is unsupported, or `path` is not writable.
        OSError: If writing fails, as on a full disk.
    """
    surface = meshes.read_mesh(mesh) if is_path(mesh) else require_type(mesh, "mesh", Mesh)
    meshes.write_mesh(surface, convert_to_path(path, "path"))


def _convert_grids(**values: GridLike | None) -> dict[str, Grid]:
    return {
        name: convert_to_grid(value, name) for name, value in values.items() if value is not None
    }


def _convert_to_points(value: Points | AnyPath, name: str) -> Points:
    return point_files.read_points(value) if is_path(value) else require_type(value, name, Points)
