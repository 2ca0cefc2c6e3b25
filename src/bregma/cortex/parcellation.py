"""Named cortical regions, and their transfer from an fsaverage atlas to a hemisphere."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy import sparse

from bregma.compute import Array
from bregma.cortex.fsaverage import build_fsaverage_sphere, get_fsaverage_level
from bregma.cortex.hemisphere import Hemisphere
from bregma.data import DATA_DIRECTORY
from bregma.geometry import Mesh
from bregma.geometry.meshes.shape import VertexAdjacency, get_half_edges
from bregma.geometry.meshes.sphere_locator import SphereLocator
from bregma.types import Side

DESIKAN_KILLIANY_FILE = DATA_DIRECTORY / "desikan_killiany.npz"
UNLABELLED = 0

# At 1.3 mm edges, this is a Gaussian of sigma 2.5 mm, under fsaverage5's vertex spacing.
_SMOOTHING_ITERATIONS = 8
# A smaller fraction of a region is a fragment at the medial wall or at an excluded lesion.
_MIN_COMPONENT_FRACTION = 0.2


@dataclass(frozen=True)
class CorticalRegion:
    """A region's name, and its RGB colour in 0-255."""

    name: str
    colour: tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class Parcellation:
    """The regions of one hemisphere, on a subject's mesh or on fsaverage.

    Attributes:
        labels: Each vertex's key in `regions`, or 0 where it belongs to no region.
        regions: Each region by its positive key.
    """

    labels: Array
    regions: Mapping[int, CorticalRegion]

    def select_vertices(self, *names: str) -> Array:
        """Return a mask of the vertices in the named regions."""
        keys = [key for key, region in self.regions.items() if region.name in names]
        return np.isin(self.labels, keys)

    def compute_region_indices(self) -> Array:
        """Return each vertex's 1-based index in `regions`, or 0 where it is unlabelled."""
        keys = np.array([UNLABELLED, *self.regions])
        order = keys.argsort()
        return np.asarray(order[np.searchsorted(keys[order], self.labels)])


SurfaceAtlas = Mapping[Side, Parcellation]


@cache
def load_desikan_killiany(side: Side) -> Parcellation:
    """Return the atlas on fsaverage5. Keys are FreeSurfer's label numbers modulo 1000."""
    with np.load(DESIKAN_KILLIANY_FILE) as stored:
        table = zip(*(stored[name].tolist() for name in ("keys", "names", "colours")), strict=True)
        regions = {key: CorticalRegion(name, tuple(colour)) for key, name, colour in table}
        return Parcellation(stored[side].astype(np.int32), regions)


def transfer_atlas(atlas: Parcellation, hemisphere: Hemisphere) -> Parcellation:
    """Label the cortex of `hemisphere` through its registered sphere.

    Each connected component of an atlas region is transferred separately, so a region with
    several components keeps them and gains no fragment.
    """
    atlas_sphere = build_fsaverage_sphere(get_fsaverage_level(len(atlas.labels)))
    atlas_components = label_components(atlas_sphere, atlas.labels)
    coordinates = SphereLocator(atlas_sphere)(hemisphere.sphere.vertices)
    vertex_indices = np.repeat(np.arange(len(coordinates.corners)), 3)
    columns = atlas_components[coordinates.corners.ravel()]
    membership = sparse.csr_array((coordinates.weights.ravel(), (vertex_indices, columns)))
    neighbours = VertexAdjacency(hemisphere.white)
    for _ in range(_SMOOTHING_ITERATIONS):
        membership = neighbours.matrix @ membership

    keys = np.zeros(atlas_components.max() + 1, np.int32)
    keys[atlas_components] = atlas.labels
    components = _compute_row_argmax(membership)
    components = np.where(hemisphere.cortex & (keys[components] != UNLABELLED), components + 1, 0)
    components = merge_fragments(hemisphere.white, components) * hemisphere.cortex
    return replace(atlas, labels=np.append(UNLABELLED, keys)[components].astype(np.int32))


def label_components(mesh: Mesh, labels: Array) -> Array:
    """Return the index of each vertex's connected component of equal `labels`."""
    start, end = get_half_edges(mesh)
    selected = (start < end) & (labels[start] == labels[end])
    graph = sparse.coo_array(
        (np.ones(selected.sum(), bool), (start[selected], end[selected])), (len(labels),) * 2
    )
    return np.asarray(sparse.csgraph.connected_components(graph, directed=False)[1])


def merge_fragments(mesh: Mesh, labels: Array) -> Array:
    """Give each small disconnected component of a nonzero label the labels that surround it."""
    components = label_components(mesh, labels)
    sizes = np.bincount(components)[components]
    largest = np.zeros(labels.max() + 1, sizes.dtype)
    np.maximum.at(largest, labels, sizes)
    pending = (labels != UNLABELLED) & (sizes < _MIN_COMPONENT_FRACTION * largest[labels])
    merged = np.where(pending, UNLABELLED, labels)
    start, end = get_half_edges(mesh)
    start, end = start[pending[start]], end[pending[start]]
    while (frontier := (merged[start] == UNLABELLED) & (merged[end] != UNLABELLED)).any():
        merged[start[frontier]] = merged[end[frontier]]
    return merged


def _compute_row_argmax(matrix: sparse.csr_array) -> Array:
    """Return the column of each row's maximum. SciPy's own `argmax` loops in Python."""
    row_indices = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
    is_maximum = matrix.data == np.maximum.reduceat(matrix.data, matrix.indptr[:-1])[row_indices]
    columns = np.zeros(matrix.shape[0], np.int32)
    columns[row_indices[is_maximum]] = matrix.indices[is_maximum]
    return columns
