"""Connected components of a 3D mask, by union-find over its runs along the last axis.

The run time depends on the number of runs, so it is a fraction of `scipy.ndimage.label`'s.
"""

import numpy as np

from bregma.compute import Array, inlined, kernel

_FACE_NEIGHBOURS = np.abs(np.indices((3, 3, 3)) - 1).sum(axis=0) <= 1


class RunComponents:
    """The runs of true voxels in memory order, with their `lengths` and component `labels`.

    A label is the index of the component's first run. `structure` is a symmetric (3, 3, 3)
    neighbourhood that includes the six face neighbours, which are the default.
    """

    def __init__(self, mask: Array, structure: Array | None = None) -> None:
        # The padding ends every run within its row, and keeps neighbours inside the array.
        padded = np.pad(mask.astype(bool, copy=False), 1)
        flat, self._padded_shape = padded.ravel(), padded.shape
        self._bounds = np.flatnonzero(flat[1:] != flat[:-1]) + 1
        self.lengths = self._bounds[1::2] - self._bounds[::2]
        self.labels = np.arange(len(self.lengths))
        structure = _FACE_NEIGHBOURS if structure is None else structure
        _, height, width = padded.shape
        for x, y in ((0, 0), (0, 1), (0, 2), (1, 0)):
            if len(offsets := np.flatnonzero(structure[x, y]) - 1):
                offsets += ((x - 1) * height + y - 1) * width
                _merge_touching_runs(self._bounds, offsets[0], offsets[-1], self.labels)

    def find_largest_label(self) -> int:
        """Return the label of the component with the most voxels, or 0 if there is none."""
        return int(np.bincount(self.labels, self.lengths, minlength=1).argmax())

    def build_mask(self, is_selected: Array) -> Array:
        """Return the mask of the runs for which `is_selected` is true."""
        values = np.zeros(len(self._bounds) + 1, bool)
        values[1::2] = is_selected
        counts = np.diff(self._bounds, prepend=0, append=np.prod(self._padded_shape))
        return np.repeat(values, counts).reshape(self._padded_shape)[1:-1, 1:-1, 1:-1].copy()


@inlined
def _find_root(parents: Array, run: int) -> int:
    while parents[run] != run:
        parents[run] = parents[parents[run]]
        run = parents[run]
    return run


@kernel
def _merge_touching_runs(bounds: Array, min_offset: int, max_offset: int, parents: Array) -> None:
    """Unite the runs with voxels whose flat indices differ by `min_offset` to `max_offset`."""
    first = 0
    for run in range(len(parents)):
        while bounds[2 * first + 1] <= bounds[2 * run] + min_offset:
            first += 1
        other = first
        while bounds[2 * other] < bounds[2 * run + 1] + max_offset:
            a, b = _find_root(parents, run), _find_root(parents, other)
            parents[max(a, b)] = min(a, b)
            other += 1
    for run in range(len(parents)):
        parents[run] = parents[parents[run]]
