"""The one conversion of a caller's paths and nibabel and SimpleITK objects to Bregma's types.

In each function, `name` is the parameter that an error message names.
"""

import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, TypeGuard, TypeVar

from bregma.errors import InputError
from bregma.geometry import Grid, Transform, Volume
from bregma.io import images
from bregma.io.files import AnyPath, wrap_read_errors
from bregma.io.series import open_series
from bregma.io.transforms import read_transform
from bregma.types import TransformFormat

Library = Literal["nibabel", "SimpleITK"]
Expected = TypeVar("Expected")

_IMAGE_KINDS = "a Volume, a path, a nibabel image or a SimpleITK image"


def convert_to_volume(value: object, name: str, *, allow_constant: bool = False) -> Volume:
    """Return a volume as it is, and any other image as `read_image` returns its file."""
    if isinstance(value, Volume):
        return value
    if (path := find_source_file(value, name)) is not None:
        return images.read_image(path, allow_constant=allow_constant)
    converter = _import_converter(value, name, _IMAGE_KINDS)
    with wrap_read_errors(name, "an image"):
        return images.validate_values(converter.convert_image(value), allow_constant=allow_constant)


def convert_to_labels(value: object, name: str, *, allow_constant: bool = False) -> Volume:
    """Return a volume as it is, and any other image as `read_labels` returns its file."""
    if isinstance(value, Volume):
        return value
    image = convert_to_volume(value, name, allow_constant=allow_constant)
    source = str(value) if is_path(value) else name
    return images.validate_labels(image, source, allow_constant=allow_constant)


def convert_to_grid(value: object, name: str) -> Grid:
    """Return a grid as it is, or the grid of an image or a 4D series."""
    if isinstance(value, Grid | Volume):
        return value if isinstance(value, Grid) else value.grid
    if (path := find_source_file(value, name)) is not None:
        series = open_series(path)
        image = series.representative if series else images.read_image(path, allow_constant=True)
        return image.grid
    converter = _import_converter(value, name, f"a Grid, {_IMAGE_KINDS}")
    with wrap_read_errors(name, "an image"):
        grid: Grid = converter.convert_grid(value)[0]
    return grid


def convert_to_transform(
    value: Any,
    name: str,
    *,
    fixed: Grid | None = None,
    moving: Grid | None = None,
    format: TransformFormat | None = None,
) -> Transform:
    """Return a transform as it is, read a path, or convert a SimpleITK transform."""
    if isinstance(value, Transform):
        return value
    if (path := find_source_file(value, name)) is not None:
        return read_transform(path, fixed=fixed, moving=moving, format=format)
    if not _is_instance(value, "SimpleITK", "Transform"):
        raise create_type_error(value, name, "a Transform, a path or a SimpleITK transform")
    from bregma.io.simpleitk_objects import convert_transform

    return convert_transform(value, name)


def convert_to_path(value: Any, name: str) -> Path:
    """Return a string or a path-like object as a `Path`."""
    if not is_path(value):
        raise create_type_error(value, name, "a path")
    return Path(os.fsdecode(value))


def convert_library_image(image: object, library: Library) -> Volume:
    """Convert an image of `library`, which may be constant."""
    if _identify_library(image) != library:
        raise create_type_error(image, "image", f"a {library} image")
    return convert_to_volume(image, "image", allow_constant=True)


def find_source_file(value: object, name: str) -> Path | None:
    """Return the file that `value` is, as a path or as a nibabel image unchanged since loading."""
    if is_path(value):
        return convert_to_path(value, name)
    if _identify_library(value) != "nibabel":
        return None
    from bregma.io import nibabel_objects

    with wrap_read_errors(name, "an image"):
        return nibabel_objects.find_source_file(value)


def is_path(value: object) -> TypeGuard[AnyPath]:
    """Return whether `value` is a string or a path-like object."""
    return isinstance(value, str | os.PathLike)


def require_type(value: object, name: str, expected: type[Expected]) -> Expected:
    """Return `value`, or raise InputError unless it is an instance of `expected`."""
    if not isinstance(value, expected):
        raise create_type_error(value, name, f"a {expected.__name__}")
    return value


def create_type_error(value: object, name: str, expected: str) -> InputError:
    """Return the error for a `value` that is not what `expected` describes."""
    message = f"{name}: expected {expected}, received {type(value).__name__}"
    if "Volume" in expected and hasattr(value, "__array__"):
        message += ". An array has no orientation: use Volume(array, Grid(array.shape, affine))"
    return InputError(message)


def _import_converter(value: object, name: str, expected: str) -> Any:
    if (library := _identify_library(value)) is None:
        raise create_type_error(value, name, expected)
    return import_module(f"bregma.io.{library.lower()}_objects")


def _identify_library(image: object) -> Library | None:
    if _is_instance(image, "nibabel.spatialimages", "SpatialImage"):
        return "nibabel"
    return "SimpleITK" if _is_instance(image, "SimpleITK", "Image") else None


def _is_instance(value: object, module: str, class_name: str) -> bool:
    """Test for a class without importing its module, which any instance would have loaded."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))
