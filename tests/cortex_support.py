"""Small shapes with known surfaces, and simulated subjects."""

from functools import cache
from types import SimpleNamespace

import numpy as np

from bregma.geometry import Affine, Grid, Mesh, Volume, resample, resample_labels
from bregma.geometry.meshes.isosurface import extract_isosurface
from bregma.geometry.meshes.remesh import remesh_surface
from bregma.geometry.meshes.sphere import get_icosphere
from bregma.simulation.head import simulate_head
from bregma.simulation.lesions import Lesion, choose_site, plant
from bregma.workflows.cortex import reconstruct_cortex
from support import apply_layout, make_smooth_warp

GRID = Grid.from_centre(64, 1.0)
TRUE_WARP = make_smooth_warp(
    Grid.from_centre(40, 7), amplitude=6, base=Affine.rigid((6, -4, 9), (3, 2, -2))
)


def build_sphere_mesh(radius, level=4, centre=(0, 0, 0)):
    sphere = get_icosphere(level).mesh
    return Mesh(sphere.vertices * radius / 100 + centre, sphere.faces)


def build_sulcus_level_set(half_width=3.0):
    """Return a level set of a ball of radius 22 with one deep sulcus, at x = 0 above z = 0."""
    points = GRID.compute_points()
    x, _, z = np.moveaxis(points, -1, 0)
    slot = np.hypot(x, np.minimum(z, 0)) - half_width
    return Volume(np.minimum(22 - np.linalg.norm(points, axis=-1), slot), GRID)


@cache
def build_sulcus_mesh():
    return remesh_surface(extract_isosurface(build_sulcus_level_set()), 0.8)


@cache
def build_simulated_head():
    return simulate_head(3)


def simulate_stripped_scan(contrast="t1"):
    head = build_simulated_head()
    scan = head.simulate_mri(contrast)
    return scan.with_data(scan.data * head.brain.data)


@cache
def build_simulated_cortex():
    """Return a scan that is stored in a mirrored layout, and its reconstruction."""
    scan = apply_layout(simulate_stripped_scan(), ((2, 0, 1), (1, -1, 1)))
    return scan, reconstruct_cortex(scan)


@cache
def build_simulated_patient():
    """Return the same head with a dysplasia at `site`, deformed by TRUE_WARP."""
    scan, healthy = build_simulated_cortex()
    near_site = (
        np.linalg.norm(healthy.brain.image.grid.compute_points() - (-40, 5, 40), axis=-1) < 12
    )
    ribbon = healthy.brain.mask.with_data(healthy.compute_ribbon_mask().data & near_site)
    site = choose_site(scan, ribbon, np.random.default_rng(0), sulcus=True)
    lesioned, mask = plant(scan, Lesion("thickened", site, 2.5, 1.0))
    # The head's averaged sulci are solid grey matter, so thickening alone scores only about 15.
    lesioned = plant(lesioned, Lesion("transmantle", site, 2.5, 1.0))[0]
    warped, lesion = (
        resample(lesioned, TRUE_WARP, onto=scan.grid),
        resample_labels(mask, TRUE_WARP, onto=scan.grid),
    )
    return SimpleNamespace(scan=warped, cortex=reconstruct_cortex(warped), site=site, lesion=lesion)
