"""A training pair: a normalised sweep and its target MRIs."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bregma.compute import Array
from bregma.geometry import Volume
from bregma.types import Contrast
from bregma.ultrasound.normalisation import NormalisedUltrasound


@dataclass(frozen=True, eq=False)
class TrainingPair:
    """A sweep with normalised MRIs on its grid, which are NaN where excluded from the loss."""

    subject: str
    echoes: NormalisedUltrasound
    targets: dict[Contrast, Volume]
    simulated: bool = False
    scan_hashes: tuple[str, ...] = ()

    @cached_property
    def target_indices(self) -> Array:
        """The (n, 3) indices of the voxels with a finite target."""
        valid = np.any([np.isfinite(target.data) for target in self.targets.values()], axis=0)
        return np.argwhere(valid).astype(np.int16)
