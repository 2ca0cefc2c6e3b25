"""What a registered sweep passes on to the next sweep of the same operation."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bregma.geometry import Transform, Volume, resample
from bregma.geometry.filters import gaussian_filter_mm
from bregma.ultrasound.rank_transform import IntensityRanks
from bregma.ultrasound.sweep import Sweep, analyse_sweep

_RANK_SIGMA_MM = 0.7  # Heuristic: suppresses speckle.


@dataclass(frozen=True)
class RegisteredSweep:
    """A sweep on its 1 mm working grid, with the `transform` from its points to the MRI's.

    `peak_ranks` is the highest intensity rank of each voxel in this and all earlier sweeps. It is
    low only where tissue has always been dark, and so not in a cavity that an earlier sweep showed.
    """

    image: Volume
    peak_ranks: Volume
    transform: Transform

    @classmethod
    def from_sweep(
        cls, sweep: Sweep, transform: Transform, earlier_ranks: Volume | None
    ) -> "RegisteredSweep":
        """Combine `sweep` with the `earlier_ranks` on its working grid, if there are any."""
        ranks = IntensityRanks.from_image(gaussian_filter_mm(sweep.working, _RANK_SIGMA_MM)).fine
        if earlier_ranks is not None:
            ranks = ranks.with_data(np.fmax(ranks.data, earlier_ranks.data))
        return cls(sweep.working, ranks, transform)

    @cached_property
    def tissue(self) -> Volume:
        """The image with NaN in the near field, which moves with the probe."""
        return analyse_sweep(self.image).extract_tissue()

    def resample_ranks(self, sweep: Sweep, transform: Transform) -> Volume:
        """Return `peak_ranks` in a later `sweep`, which `transform` maps to the same MRI."""
        to_earlier = self.transform.inverse() @ transform
        return resample(self.peak_ranks, to_earlier, onto=sweep.working.grid, fill=np.nan)
