"""The tissue and CSF intensities of an MRI, which normalise it for the networks."""

from dataclasses import dataclass

import numpy as np

from bregma.compute import Array
from bregma.errors import InputError
from bregma.geometry import Volume, resample, resample_labels
from bregma.geometry.filters import downsample_volume
from bregma.geometry.morphology import erode_mask
from bregma.measure.background import find_acquired_voxels
from bregma.preprocessing.cranium import find_cranium
from bregma.simulation.intensities import CSF_CONTRAST

_BLOCK_MM, _SAMPLE_SPACING_MM = 14.0, 1.4
_MIN_BRAIN_SAMPLES = 1000  # Heuristic.
_MAX_BONE_CSF_FRACTION = -0.38  # Heuristic: a T2 has almost no signal below this.


@dataclass(frozen=True)
class IntensityLevels:
    """The median intensity of brain tissue and the intensity of cerebrospinal fluid (CSF)."""

    tissue: float
    fluid: float

    @property
    def has_bright_csf(self) -> bool:
        """Whether CSF is brighter than tissue, as in T2 but not in T1 or FLAIR."""
        return self.fluid > self.tissue

    def normalise_intensities(self, intensities: Array) -> Array:
        """Map tissue to 0 and CSF to ±`CSF_CONTRAST`, preserving the intensity order."""
        return np.asarray((intensities - self.tissue) / self._unit, np.float32)

    def denormalise_intensities(self, values: Array) -> Array:
        """Map normalised `values` back to the MRI's intensities."""
        return np.asarray(values * self._unit + self.tissue, np.float32)

    def compute_csf_fraction(self, intensities: Array) -> Array:
        """Map tissue to 0 and CSF to 1, in any contrast."""
        return np.asarray((intensities - self.tissue) / (self.fluid - self.tissue), np.float32)

    def compute_non_tissue_fraction(self, intensities: Array) -> Array:
        """Map tissue to 0, and CSF and bone to 1; bone is dark even where CSF is bright."""
        csf_fraction = self.compute_csf_fraction(intensities)
        return np.where(
            self.has_bright_csf & (csf_fraction < _MAX_BONE_CSF_FRACTION),
            np.float32(1),
            csf_fraction,
        )

    @property
    def _unit(self) -> float:
        return abs(self.fluid - self.tissue) / CSF_CONTRAST


def mask_padding(mri: Volume) -> Volume:
    """Return `mri` with NaN in the padding left by cropping, resampling or skull stripping."""
    data = mri.data.astype(np.float32)
    valid = find_acquired_voxels(data)
    if valid.mean() < 0.99:
        valid = erode_mask(mri.with_data(valid), 1.5).data  # Edge voxels are mixed with padding.
    return mri.with_data(np.where(valid, data, np.float32(np.nan)))


def measure_levels(
    mri: Volume, surface: Array, deeper: Array, has_bright_csf: bool | None = None
) -> IntensityLevels:
    """Measure the intensity levels over all visible brain, since a sweep may contain no CSF.

    If no cranium is found, use a cone from the point `surface` toward the point `deeper`.
    """
    scan = mask_padding(downsample_volume(mri, 1.0))
    scan = resample(
        scan, onto=scan.grid.with_spacing(_SAMPLE_SPACING_MM), fill=np.nan, antialias=False
    )
    if (cranium := find_cranium(mri)) is not None:
        brain_mask, tail_percent = (
            resample_labels(erode_mask(cranium, 6.0), onto=scan.grid).data,
            0.7,
        )
    else:
        offsets, inward = scan.grid.compute_points() - surface, deeper - surface
        depth = offsets @ inward / np.linalg.norm(inward)
        # A cone stays clear of the skull as it curves away.
        brain_mask, tail_percent = (
            (depth > 12) & (depth > 0.55 * np.linalg.norm(offsets, axis=-1)),
            0.4,
        )
    brain = np.where(brain_mask, scan.data, np.nan)
    values = brain[np.isfinite(brain)]
    if len(values) < _MIN_BRAIN_SAMPLES or values.min() == values.max():
        raise InputError("the MRI shows too little brain to measure its contrast")
    if has_bright_csf is None:
        has_bright_csf = _compute_local_skewness(brain, round(_BLOCK_MM / _SAMPLE_SPACING_MM)) > 0
    tissue, csf = np.percentile(
        values, (50, 100 - tail_percent if has_bright_csf else tail_percent)
    )
    return IntensityLevels(float(tissue), float(csf))


def _compute_local_skewness(values: Array, block_size: int) -> float:
    """Return the median quantile skewness over blocks, positive for a bright tail.

    Sulci occur in most blocks, so a bright tumour does not shift the median. Vessels are too thin
    to shift the 8th or 92nd percentile.
    """
    padded = np.pad(
        values, [(0, -length % block_size) for length in values.shape], constant_values=np.nan
    )
    split = padded.reshape(
        [length for size in padded.shape for length in (size // block_size, block_size)]
    )
    blocks = split.transpose(0, 2, 4, 1, 3, 5).reshape(-1, block_size**3)
    valid = np.isfinite(blocks).mean(axis=1)
    low, median, high = np.nanpercentile(blocks[valid >= 0.7 * valid.max()], (8, 50, 92), axis=1)
    return float(np.median(high + low - 2 * median))
