"""A user's fsaverage atlas: one label file for each hemisphere."""

import re
from pathlib import Path

import numpy as np

from bregma.cortex.fsaverage import build_fsaverage_sphere, get_fsaverage_level
from bregma.cortex.label_files import read_surface_labels
from bregma.cortex.parcellation import (
    UNLABELLED,
    Parcellation,
    SurfaceAtlas,
    load_desikan_killiany,
)
from bregma.cortex.surfaces import SIDES, get_side_name
from bregma.errors import InputError
from bregma.geometry.meshes.shape import get_half_edges
from bregma.io.files import AnyPath, wrap_read_errors
from bregma.types import Side

_OPPOSITE_SIDES: dict[Side, Side] = {"lh": "rh", "rh": "lh"}
_TOKEN_PAIRS = [("lh", "rh"), ("LH", "RH"), ("L", "R"), ("l", "r")]
_TOKEN_PAIRS += [("left", "right"), ("Left", "Right"), ("LEFT", "RIGHT")]
# Desikan-Killiany has 1.0 on its own wall and under 0.05 at the other hemisphere's.
_MIN_WALL_FRACTION, _MAX_CORTEX_FRACTION = 0.75, 0.4
# At 163,842 vertices, 500 regions put about 0.08 of the edges on a border.
_MAX_BORDER_FRACTION = 0.25


def read_atlas(*paths: AnyPath) -> SurfaceAtlas:
    """Read an atlas on fsaverage3 to fsaverage, for `Cortex.parcellate`."""
    return {side: read_surface_labels(path)[0] for side, path in find_atlas_files(*paths).items()}


def find_atlas_files(*paths: AnyPath) -> dict[Side, Path]:
    """Return the validated label file of each hemisphere."""
    if len(paths) not in (1, 2):
        raise InputError(f"expected one or two atlas files, received {len(paths)}")
    first = Path(paths[0])
    side = _validate_label_file(first)
    opposite = _OPPOSITE_SIDES[side]
    candidates = [Path(paths[1])] if paths[1:] else _list_counterparts(first, side)
    if not candidates:
        raise InputError(
            f"{first}: this is the {get_side_name(side)} hemisphere, and no file for the "
            f"{get_side_name(opposite)} one is in its directory. Give both files"
        )
    if _validate_label_file(candidates[0]) != opposite:
        raise InputError(
            f"{first} and {candidates[0]} are both the {get_side_name(side)} hemisphere"
        )
    return dict(sorted({side: first, opposite: candidates[0]}.items()))


def _compile_token(token: str) -> re.Pattern[str]:
    return re.compile(f"(?<![A-Za-z0-9]){token}(?![A-Za-z0-9])")


def _list_counterparts(path: Path, side: Side) -> list[Path]:
    index = SIDES.index(side)
    names = [_compile_token(pair[index]).sub(pair[1 - index], path.name) for pair in _TOKEN_PAIRS]
    return [path.with_name(n) for n in names if n != path.name and path.with_name(n).is_file()]


def _validate_label_file(path: Path) -> Side:
    """Return the file's hemisphere, on which its name, metadata and medial wall must agree."""
    parcellation, declared_side = read_surface_labels(path)
    with wrap_read_errors(path, "an fsaverage atlas"):
        _check_vertex_order(parcellation)
        named_sides = {
            side
            for pair in _TOKEN_PAIRS
            for side, token in zip(SIDES, pair, strict=True)
            if _compile_token(token).search(path.name)
        }
        evidence = {
            "name": named_sides.pop() if len(named_sides) == 1 else None,
            "metadata": declared_side,
            "medial wall": _infer_side_from_medial_wall(parcellation),
        }
        sides = {source: side for source, side in evidence.items() if side}
        if not sides:
            raise InputError("the hemisphere is unknown. Start the file's name with lh. or rh.")
        if len(set(sides.values())) > 1:
            listing = ", ".join(
                f"{get_side_name(side)} by {source}" for source, side in sides.items()
            )
            raise InputError(f"the hemisphere is ambiguous: {listing}")
        return next(iter(sides.values()))


def _check_vertex_order(parcellation: Parcellation) -> None:
    """Refuse meshes such as fs_LR 164k, which have fsaverage's vertex count in another order."""
    level, labels = get_fsaverage_level(len(parcellation.labels)), parcellation.labels
    start, end = get_half_edges(build_fsaverage_sphere(level))
    border_fraction = np.mean(labels[start] != labels[end])
    if border_fraction > _MAX_BORDER_FRACTION * 2 ** (7 - level):
        raise InputError(
            f"expected fsaverage's vertex order, but {border_fraction:.0%} of the edges "
            "join different regions"
        )


def _infer_side_from_medial_wall(parcellation: Parcellation) -> Side | None:
    """Return the side whose medial wall is unlabelled; the walls are opposite on the sphere."""
    fractions = {}
    for side in SIDES:
        # Every fsaverage mesh begins with the vertices of the coarser ones.
        wall = load_desikan_killiany(side).labels[: len(parcellation.labels)] == UNLABELLED
        fractions[side] = np.mean(parcellation.labels[: len(wall)][wall] == UNLABELLED)
    labelled_fraction = np.mean(parcellation.labels != UNLABELLED)
    for side, opposite in _OPPOSITE_SIDES.items():
        is_wall = fractions[side] > _MIN_WALL_FRACTION
        if is_wall and fractions[opposite] < _MAX_CORTEX_FRACTION and labelled_fraction > 0.5:
            return side
    return None
