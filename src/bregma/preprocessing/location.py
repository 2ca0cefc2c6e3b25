"""Anatomical names for the locations that verdicts report."""

from collections import Counter
from functools import cache

import numpy as np

from bregma.compute import Array
from bregma.geometry import Affine, Volume
from bregma.geometry.morphology import fill_from_nearest
from bregma.preprocessing.atlas import LOBES, Region, load_region_atlas

_NAMES = {
    **{lobe: f"{lobe.name.lower()} lobe" for lobe in LOBES},
    Region.CINGULATE: "cingulate gyrus",
    Region.INSULA: "insula",
    Region.CEREBELLUM: "cerebellum",
    Region.BRAINSTEM: "brainstem",
}
_MAX_NAME_COUNT = 4
_MIN_RELATIVE_COUNT = 0.3


@cache
def _load_lobe_atlas() -> Volume:
    """Load the atlas at 3 mm, with each deep structure assigned to its closest named region."""
    atlas = load_region_atlas().crop_to_box(np.s_[::3, ::3, ::3])
    return atlas.with_data(fill_from_nearest(atlas.data, np.isin(atlas.data, list(_NAMES))))


def get_lobes(template_points: Array) -> Array:
    """Return the lobe, cerebellum or brainstem closest to each of (n, 3) template points."""
    atlas = _load_lobe_atlas()
    return np.asarray(
        atlas.data[tuple(atlas.grid.round_indices(atlas.grid.to_index(template_points)).T)]
    )


def describe_location(template_points: Array) -> str:
    """Name the sides and lobes that hold most of (n, 3) template points, or "" if n is 0."""
    lobes, is_right = get_lobes(template_points), template_points[:, 0] > 0
    ranked = Counter(zip(lobes.tolist(), is_right.tolist(), strict=True)).most_common(
        _MAX_NAME_COUNT
    )
    sides: dict[Region, list[str]] = {}
    for (lobe, right), count in ranked:
        if count >= _MIN_RELATIVE_COUNT * ranked[0][1]:
            sides.setdefault(Region(lobe), []).append("right" if right else "left")
    return ", ".join(
        "the brainstem"
        if lobe == Region.BRAINSTEM
        else f"the {' and '.join(sorted(names))} {_NAMES[lobe]}"
        for lobe, names in sides.items()
    )


def describe_mask_location(mask: Volume, to_template: Affine) -> str:
    """Name the sides and lobes that hold most of `mask`, or "" if it is empty."""
    return describe_location(to_template(mask.grid.to_world(np.argwhere(mask.data))))
