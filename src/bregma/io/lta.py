"""FreeSurfer's linear transform files, and the volume geometry that they share with surfaces."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from bregma.errors import InputError
from bregma.geometry import Affine, Grid

_VOXEL_TO_VOXEL, _RAS_TO_RAS = "0", "1"


def parse_lta(text: str) -> Affine:
    """Return the transform of an LTA file, whose `src` is the moving image and `dst` the fixed."""
    head, *sections = re.split(r"(?m)^[ \t]*(src|dst) volume info", re.sub("#.*", "", text))
    volumes = dict(zip(sections[::2], map(_parse_fields, sections[1::2]), strict=True))
    fields = _parse_fields(head)
    rows = re.search(r"(?m)^[ \t]*1[ \t]+4[ \t]+4((?:\s+[^\s=]+){16})", head)
    if rows is None or fields.get("nxforms") != ["1"]:
        raise InputError("expected an LTA file that holds one 4 x 4 matrix")
    to_fixed = Affine(np.array(rows[1].split(), float).reshape(4, 4))
    kind = "".join(fields.get("type", []))
    if kind == _VOXEL_TO_VOXEL:
        moving, fixed = (
            Affine(_decode_volume_info(volumes.get(n, {})).affine) for n in ("src", "dst")
        )
        to_fixed = fixed @ to_fixed @ moving.inverse()
    elif kind != _RAS_TO_RAS:
        raise InputError(f"expected an LTA of type 0 or 1, received type {kind}")
    return to_fixed.inverse()


def format_lta(transform: Affine, fixed: Grid, moving: Grid) -> str:
    """Return the text of an LTA file of type 1 (RAS to RAS)."""
    lines = ["type = 1 # LINEAR_RAS_TO_RAS", "nxforms = 1", "mean = 0 0 0", "sigma = 1", "1 4 4"]
    lines += map(_format_numbers, transform.inverse().matrix)
    for role, name, grid in (("src", "moving", moving), ("dst", "fixed", fixed)):
        lines += [f"{role} volume info", "valid = 1  # volume info valid", f"filename = {name}"]
        lines += (
            f"{key:6} = {_format_numbers(values)}"
            for key, values in compute_volume_info(grid).items()
        )
    return "\n".join([*lines, ""])


def compute_volume_info(grid: Grid) -> dict[str, Any]:
    """Return `grid` as the fields of FreeSurfer's volume geometry."""
    xras, yras, zras = (grid.affine[:3, :3] / grid.spacing).T
    cras = grid.to_world(np.array(grid.shape) / 2)
    sizes = {"volume": grid.shape, "voxelsize": grid.spacing}
    return sizes | {"xras": xras, "yras": yras, "zras": zras, "cras": cras}


def check_volume_info(info: Mapping[str, Any]) -> None:
    """Raise InputError if the volume geometry is absent or marked as invalid."""
    if not "".join(info.get("valid", "0")).startswith("1"):
        raise InputError("the file has no valid volume geometry, so its position is unknown")


def _decode_volume_info(info: Mapping[str, Any]) -> Grid:
    """Return the grid of `info`, as the inverse of `compute_volume_info`."""
    check_volume_info(info)
    keys = ("volume", "voxelsize", "cras", "xras", "yras", "zras")
    if invalid_keys := [key for key in keys if len(info.get(key, ())) != 3]:
        raise InputError(f"expected three numbers as a volume's {invalid_keys[0]}")
    shape, spacing, cras, *axes = np.array([info[key] for key in keys], float)
    steps = np.transpose(axes) * spacing
    return Grid.from_centre(shape, steps, cras - steps.sum(axis=1) / 2)


def _parse_fields(text: str) -> dict[str, list[str]]:
    return {key: value.split() for key, value in re.findall(r"\b(\w+)[ \t]*=(.*)", text)}


def _format_numbers(values: Any) -> str:
    return " ".join(f"{value:.15g}" for value in values)
