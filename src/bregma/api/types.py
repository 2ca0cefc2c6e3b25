"""The types that the public functions accept. A type checker sees the other libraries' classes."""

from typing import TYPE_CHECKING, Any

from bregma.geometry import Grid, Transform, Volume
from bregma.io.files import AnyPath

if TYPE_CHECKING:
    from nibabel.filebasedimages import FileBasedImage as NibabelImage  # What `load` returns.
    from SimpleITK import Image as SimpleITKImage
    from SimpleITK import Transform as SimpleITKTransform
else:  # Importing SimpleITK would slow every start.
    NibabelImage = SimpleITKImage = SimpleITKTransform = Any

ImageLike = Volume | AnyPath | NibabelImage | SimpleITKImage
GridLike = Grid | ImageLike
TransformLike = Transform | AnyPath | SimpleITKTransform
