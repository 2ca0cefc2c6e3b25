"""The hemisphere, lobe and Desikan-Killiany region of a cluster."""

import numpy as np
from scipy.spatial import cKDTree

from bregma.compute import Array
from bregma.cortex.parcellation import UNLABELLED
from bregma.cortex.reconstruction import Cortex
from bregma.cortex.surfaces import get_side_name
from bregma.preprocessing.atlas import Region

# The Desikan-Killiany keys of each lobe.
LOBE_PARCELS = {
    Region.FRONTAL: (3, 12, 14, 17, 18, 19, 20, 24, 27, 28, 32),
    Region.PARIETAL: (8, 22, 25, 29, 31),
    Region.TEMPORAL: (1, 6, 7, 9, 15, 16, 30, 33, 34),
    Region.OCCIPITAL: (5, 11, 13, 21),
    Region.CINGULATE: (2, 10, 23, 26),
    Region.INSULA: (35,),
}


class RegionLocator:
    """Names a set of points by a majority vote of their closest labelled vertices."""

    def __init__(self, cortex: Cortex) -> None:
        self._cortex = cortex
        vertices = np.concatenate([side.midthickness_vertices for side in cortex.hemispheres])
        labels = np.concatenate(
            [
                np.column_stack([np.full(len(side.labels), index), side.labels])
                for index, side in enumerate(cortex.parcellations)
            ]
        )
        is_labelled = labels[:, 1] != UNLABELLED
        self._tree, self._labels = cKDTree(vertices[is_labelled]), labels[is_labelled]

    def __call__(self, points: Array) -> tuple[str, str, str]:
        """Return the side, lobe and region of (n, 3) `points`, each within the one before."""
        side_indices, keys = self._labels[self._tree.query(points)[1]].T
        side_index = int(np.bincount(side_indices).argmax())
        keys = keys[side_indices == side_index]
        lobe = max(LOBE_PARCELS, key=lambda lobe: np.isin(keys, LOBE_PARCELS[lobe]).sum())
        key = int(np.bincount(keys[np.isin(keys, LOBE_PARCELS[lobe])]).argmax())
        return (
            get_side_name(self._cortex.hemispheres[side_index].side),
            lobe.name.lower(),
            self._cortex.parcellations[side_index].regions[key].name,
        )
