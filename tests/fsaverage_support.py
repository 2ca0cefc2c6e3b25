"""A `Cortex` made of fsaverage5's own surfaces, whose regions are known, without reconstruction."""

from functools import cache
from types import SimpleNamespace

import numpy as np

from bregma.cortex.hemisphere import Hemisphere
from bregma.cortex.parcellation import load_desikan_killiany
from bregma.cortex.reconstruction import Cortex
from bregma.geometry import Affine, Grid, Mesh, Volume
from bregma.geometry.meshes.voxelise import voxelise_mesh
from bregma.preprocessing.brain_preparation import Brain
from bregma.verdict import Verdict
from build_templates import read_fsaverage5

OFFSET_MM = np.array([11.0, -7.0, 23.0])
GRID = Grid.from_centre((100, 124, 96), 1.5, np.add(OFFSET_MM, (0, -18, 15)))


def build_hemisphere(side):
    white, pial, sphere = (
        Mesh(*read_fsaverage5(name, side)) for name in ("white", "pial", "sphere")
    )
    white, pial = (Mesh(mesh.vertices + OFFSET_MM, mesh.faces) for mesh in (white, pial))
    cortex = load_desikan_killiany(side).labels > 0
    thickness, curvature, depth = (
        read_fsaverage5(name, side)[0] for name in ("thick", "curv", "sulc")
    )
    return Hemisphere(side, white, pial, sphere, cortex, thickness * cortex, curvature, depth, None)


@cache
def build_fsaverage_cortex():
    """Return the cortex, and its segmentation into white matter and cortex."""
    hemispheres = [build_hemisphere(side) for side in ("lh", "rh")]
    labels, scale = np.zeros(GRID.shape, np.uint8), np.zeros(GRID.shape, np.float32)
    for hemisphere, white_label in zip(hemispheres, (2, 41), strict=True):
        for mesh, label in ((hemisphere.pial, white_label + 1), (hemisphere.white, white_label)):
            inside = voxelise_mesh(mesh, GRID).data > 0.5
            labels[inside] = label
            scale += inside
    brain = Brain(Volume(scale / 2, GRID), Volume(labels > 0, GRID), Affine.rigid(shift=-OFFSET_MM))
    tissue = SimpleNamespace(scale=Volume(scale, GRID))
    cortex = Cortex(
        brain, tissue, hemispheres, None, [], Verdict.from_reason("review", "A reason.")
    )
    vars(cortex)["segmentation"] = Volume(labels, GRID)
    return cortex, cortex.segmentation
