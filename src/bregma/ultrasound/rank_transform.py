"""The rank transform of a sweep, which is invariant to every strictly increasing grey map."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bregma.compute import Array
from bregma.geometry import Volume
from bregma.geometry.grid import Box

# Heuristic: the number of rank levels, and the precision at which intensities count as tied.
_QUANTILE_COUNT = 1024
_MANTISSA_BITS = 12


@dataclass(frozen=True)
class IntensityRanks:
    """The fraction of the sweep that is at most as bright as each voxel; NaN outside the sweep.

    `fine` is on the image's grid. `unfiltered` has every second voxel of it, and `median` the
    median of the 27 voxels around each of those. `distinct` lists the ranks that occur.
    """

    fine: Volume
    unfiltered: Volume
    median: Volume
    distinct: Array

    @classmethod
    def from_image(cls, image: Volume) -> "IntensityRanks":
        """Rank the finite voxels of `image`."""
        inside = np.isfinite(image.data)
        # Interpolation's rounding errors must not break the ties of a clipped intensity.
        mantissa, exponent = np.frexp(image.data[inside])
        values = np.ldexp(np.round(mantissa * 2**_MANTISSA_BITS), exponent)
        fractions = np.arange(1, _QUANTILE_COUNT + 1) / _QUANTILE_COUNT
        quantiles = np.sort(values)[np.ceil(fractions * len(values)).astype(int) - 1]
        fine = np.full(image.grid.shape, np.nan, np.float32)
        fine[inside] = np.searchsorted(quantiles, values, "right") / _QUANTILE_COUNT

        unfiltered = image.with_data(fine).crop_to_box((slice(1, -1, 2),) * 3)
        has_data = np.isfinite(unfiltered.data)
        windows = sliding_window_view(fine, (3, 3, 3))[::2, ::2, ::2][has_data].reshape(-1, 27)
        windows.sort(axis=1)
        median = unfiltered.data.copy()
        median[has_data] = windows[np.arange(len(windows)), np.isfinite(windows).sum(axis=1) // 2]
        distinct = np.unique(np.searchsorted(quantiles, quantiles, "right")) / _QUANTILE_COUNT
        return cls(image.with_data(fine), unfiltered, unfiltered.with_data(median), distinct)

    def crop(self, box: Box) -> "IntensityRanks":
        """Restrict `unfiltered` and `median` to `box`."""
        unfiltered, median = self.unfiltered.crop_to_box(box), self.median.crop_to_box(box)
        return replace(self, unfiltered=unfiltered, median=median)

    def round_up(self, fraction: float) -> float:
        """Return the lowest rank that occurs and is at least `fraction`."""
        return float(self.distinct[np.searchsorted(self.distinct, fraction)])

    def round_down(self, rank: float) -> float:
        """Return the fraction of the sweep that is strictly darker than a voxel of `rank`."""
        return float(self.distinct.max(where=self.distinct < rank, initial=0))
