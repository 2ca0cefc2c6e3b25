"""Grids, volumes, points, meshes and transforms in RAS mm, and resampling."""

from bregma.geometry.grid import Grid
from bregma.geometry.points import Mesh, Points
from bregma.geometry.resample import resample, resample_labels, sample_volume
from bregma.geometry.transform import IDENTITY, Affine, Transform, Warp
from bregma.geometry.volume import Volume
from bregma.types import Interpolation

__all__ = [
    "IDENTITY",
    "Affine",
    "Grid",
    "Interpolation",
    "Mesh",
    "Points",
    "Transform",
    "Volume",
    "Warp",
    "resample",
    "resample_labels",
    "sample_volume",
]
