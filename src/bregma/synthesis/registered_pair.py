"""A registered ultrasound and MRI on the synthesis grid, with the segmented cavity."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bregma.compute import run_concurrently
from bregma.geometry import Transform, Volume, resample, resample_labels
from bregma.geometry.morphology import dilate_mask
from bregma.synthesis.levels import IntensityLevels, mask_padding, measure_levels
from bregma.types import Contrast
from bregma.ultrasound.cavity_segmentation import CavitySegmentation, segment_resection_cavity
from bregma.ultrasound.head_field import crop_to_field_of_view
from bregma.ultrasound.normalisation import NormalisedUltrasound
from bregma.ultrasound.sweep import FINEST_SPACING_MM, Sweep

_CAVITY_MARGIN_MM = 5.0  # Heuristic: covers blood and posterior acoustic enhancement.


@dataclass(frozen=True)
class RegisteredPair:
    """A sweep, the registered MRI, and the tissue change between them.

    `echoes` and `mri` share the network's grid; `fine` and `change` share a 0.5 mm grid. `mri` is
    normalised by `levels` and is NaN outside the sweep.
    """

    echoes: NormalisedUltrasound
    mri: Volume
    levels: IntensityLevels
    fine: NormalisedUltrasound
    change: CavitySegmentation

    @classmethod
    def from_registration(
        cls,
        mri: Volume,
        ultrasound: Volume,
        sweep: Sweep,
        transform: Transform,
        spacing: float,
        contrast: Contrast | None = None,
        earlier_ranks: Volume | None = None,
    ) -> "RegisteredPair":
        """Resample to `spacing` mm; `transform` maps the ultrasound's points to the MRI's."""
        echoes = NormalisedUltrasound.from_sweep(ultrasound, sweep, spacing)
        surface, deeper = transform(np.array([echoes.probe, echoes.centroid]))
        levels, fine = run_concurrently(
            lambda: measure_levels(mri, surface, deeper, contrast and contrast == "t2"),
            lambda: NormalisedUltrasound.from_sweep(ultrasound, sweep, FINEST_SPACING_MM),
        )
        cropped = crop_to_field_of_view(mri, transform, echoes.image.grid)
        moved = resample(mask_padding(cropped), transform, onto=echoes.image.grid, fill=np.nan)
        change = segment_resection_cavity(
            fine, moved.with_data(levels.compute_non_tissue_fraction(moved.data)), earlier_ranks
        )
        normalised = np.where(
            echoes.inside.data, levels.normalise_intensities(moved.data), np.float32(np.nan)
        )
        return cls(echoes, moved.with_data(normalised), levels, fine, change)

    @cached_property
    def target(self) -> Volume:
        """The MRI with NaN around changed tissue, where it no longer matches the ultrasound."""
        cavity, doubtful = (
            resample_labels(mask, onto=self.mri.grid)
            for mask in (self.change.cavity, self.change.uncertain)
        )
        excluded = dilate_mask(cavity, _CAVITY_MARGIN_MM).data | dilate_mask(doubtful, 2.0).data
        return self.mri.with_data(np.where(excluded, np.float32(np.nan), self.mri.data))
