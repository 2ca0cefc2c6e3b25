"""Twelve primary sulci, as borders between Desikan-Killiany regions."""

from dataclasses import dataclass

import numpy as np

from bregma.compute import Array
from bregma.cortex.hemisphere import Hemisphere
from bregma.cortex.parcellation import Parcellation
from bregma.cortex.reconstruction import Cortex
from bregma.geometry import Transform
from bregma.geometry.meshes.shape import get_half_edges
from bregma.measure.cortical import compute_mean_closest_distance

_MIDDLE_FRONTAL = ("caudalmiddlefrontal", "rostralmiddlefrontal")
_INFERIOR_FRONTAL = ("parsopercularis", "parstriangularis")
_INFERIOR_PARIETAL = ("inferiorparietal", "supramarginal")
_CINGULATE = ("rostralanteriorcingulate", "caudalanteriorcingulate", "posteriorcingulate")

# The regions on either bank. The atlas gives the calcarine sulcus a region of its own and no
# border along its fundus, so that sulcus is not listed.
SULCUS_BANKS = {
    "central": (("precentral",), ("postcentral",)),
    "precentral": (("precentral",), ("caudalmiddlefrontal", "parsopercularis")),
    "postcentral": (("postcentral",), ("superiorparietal", "supramarginal")),
    "superior_frontal": (("superiorfrontal",), _MIDDLE_FRONTAL),
    "inferior_frontal": (_MIDDLE_FRONTAL, _INFERIOR_FRONTAL),
    "intraparietal": (("superiorparietal",), _INFERIOR_PARIETAL),
    "superior_temporal": (("superiortemporal",), ("middletemporal",)),
    "inferior_temporal": (("middletemporal",), ("inferiortemporal",)),
    "circular": (
        ("insula",),
        (
            *_INFERIOR_FRONTAL,
            "precentral",
            "postcentral",
            "supramarginal",
            "superiortemporal",
            "transversetemporal",
        ),
    ),
    "cingulate": (_CINGULATE, ("superiorfrontal", "paracentral")),
    "parieto_occipital": (("precuneus",), ("cuneus",)),
    "collateral": (("fusiform",), ("lingual", "parahippocampal", "entorhinal")),
}


@dataclass(frozen=True)
class SulcusDistance:
    """The mean closest distance between two brains' curves; None if either lacks the sulcus."""

    sulcus: str
    left_mm: float | None
    right_mm: float | None


def compute_sulcus_distances(
    fixed: Cortex, moving: Cortex, transform: Transform
) -> list[SulcusDistance]:
    """Return how far apart `transform` leaves each named sulcus of `fixed` and `moving`."""
    fixed_sides, moving_sides = (
        list(map(extract_named_sulci, cortex.hemispheres, cortex.parcellations))
        for cortex in (fixed, moving)
    )

    def compute_distance(name: str, side_index: int) -> float | None:
        first, second = fixed_sides[side_index][name], moving_sides[side_index][name]
        return (
            compute_mean_closest_distance(transform(first), second)
            if first.size and second.size
            else None
        )

    return [
        SulcusDistance(name, compute_distance(name, 0), compute_distance(name, 1))
        for name in SULCUS_BANKS
    ]


def extract_named_sulci(hemisphere: Hemisphere, parcellation: Parcellation) -> dict[str, Array]:
    """Return (n, 3) white surface points along each sulcus; n is 0 where its banks don't meet."""
    start, end = get_half_edges(hemisphere.white)
    is_border = parcellation.labels[start] != parcellation.labels[end]
    start, end = start[is_border], end[is_border]
    midpoints = np.asarray(hemisphere.white.vertices[start] + hemisphere.white.vertices[end]) / 2
    return {
        name: midpoints[
            parcellation.select_vertices(*first)[start] & parcellation.select_vertices(*second)[end]
        ]
        for name, (first, second) in SULCUS_BANKS.items()
    }
