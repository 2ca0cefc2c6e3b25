"""Reading of another program's white and pial surfaces from a directory."""

from pathlib import Path

import numpy as np

from bregma.cortex.surfaces import SIDES
from bregma.errors import InputError
from bregma.geometry import Mesh, Volume
from bregma.geometry.meshes.shape import (
    compute_dot_products,
    compute_euler_characteristic,
    get_half_edges,
)
from bregma.io.meshes import read_mesh
from bregma.types import Side

_SURFACE_NAMES = ("white", "pial")
# Heuristic: fsaverage5, with 10,242 vertices, is the coarsest standard mesh that passes.
_MIN_VERTEX_COUNT = 10_000


def find_surfaces(directory: Path) -> dict[str, Path]:
    """Return the paths of "lh.white", "lh.pial" and so on, from FreeSurfer or BIDS file names."""
    if not directory.is_dir():
        raise InputError(
            f"{directory}: expected a FreeSurfer subject directory, or one with GIFTI surfaces"
        )
    surface_directory = directory / "surf" if (directory / "surf").is_dir() else directory
    paths = {}
    for side in SIDES:
        for surface_name in _SURFACE_NAMES:
            name = f"{side}.{surface_name}"
            patterns = (
                name,
                f"{name}.T1",
                f"{name}.surf.gii",
                f"{name}.gii",
                f"*hemi-{side[0].upper()}*_{surface_name}.surf.gii",
            )
            matches = next(
                filter(None, (sorted(surface_directory.glob(pattern)) for pattern in patterns)), []
            )
            if len(matches) != 1:
                raise InputError(
                    f"{surface_directory}: expected one file among {', '.join(patterns)}, "
                    f"found {len(matches)}"
                )
            paths[name] = matches[0]
    return paths


def read_surfaces(
    files: dict[str, Path], image: Volume | None = None
) -> dict[Side, tuple[Mesh, Mesh]]:
    """Read each side's white and pial surface, in scanner RAS."""
    surfaces = {}
    for side in SIDES:
        white, pial = (
            _read_closed_surface(files[f"{side}.{surface_name}"], image)
            for surface_name in _SURFACE_NAMES
        )
        if not np.array_equal(white.faces, pial.faces):
            raise InputError(
                f"{files[f'{side}.pial']}: expected the same faces as the white surface"
            )
        surfaces[side] = (white, pial)
    return surfaces


def _read_closed_surface(path: Path, image: Volume | None) -> Mesh:
    """Read a closed surface of genus 0, and orient its faces outward."""
    mesh = read_mesh(path, image=image)
    start, end = (corners.astype(np.int64) for corners in get_half_edges(mesh))
    is_closed = np.array_equal(np.sort(start << 32 | end), np.sort(end << 32 | start))
    if (
        not is_closed
        or compute_euler_characteristic(mesh) != 2
        or not np.bincount(start, minlength=len(mesh.vertices)).all()
    ):
        raise InputError(
            f"{path}: expected a closed surface with Euler number 2, "
            f"found {compute_euler_characteristic(mesh)}"
        )
    if len(mesh.vertices) < _MIN_VERTEX_COUNT:
        raise InputError(
            f"{path}: expected at least {_MIN_VERTEX_COUNT} vertices, found {len(mesh.vertices)}"
        )
    a, b, c = mesh.vertices[mesh.faces.T]
    return (
        mesh
        if compute_dot_products(a, np.cross(b, c)).sum() > 0
        else Mesh(mesh.vertices, mesh.faces[:, ::-1])
    )
