"""The choice lists of options and parameters. This module imports no heavy library."""

from typing import Literal

Contrast = Literal["t1", "t2", "flair"]
Side = Literal["lh", "rh"]
Model = Literal["rigid", "affine", "deformable", "cortical"]
NormalisationModel = Literal["affine", "deformable", "cortical"]
DeformableMetric = Literal["mind", "lncc", "ssd"]
Method = Literal["inflation", "map18"]
Interpolation = Literal["nearest", "linear", "cubic", "label"]
TransformFormat = Literal["itk", "fsl", "niftyreg", "lta"]
Axes = Literal["ras", "lps"]
SurfaceCoordinates = Literal["scanner", "surface"]
Modality = Literal["MR", "CT", "PT"]
Preset = Literal["compact", "resvit-2.5d", "resvit-3d", "syndiff-2.5d", "synthmorph", "fcd"]
