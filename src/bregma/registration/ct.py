"""Recognition of a CT by its histogram, and its soft-tissue window."""

import numpy as np

from bregma.geometry import Volume

AIR_HU = -1000.0
_BRAIN_HU = 32.0
# The window as (HU values, output values). CSF, fat, air and bone map to 0, so that edges lie where
# they do in an MRI. It and the constants below are heuristic.
_SOFT_TISSUE_WINDOW = ((0.0, 45.0, 70.0, 150.0), (0.0, 1.0, 1.0, 0.0))
_SAMPLE_COUNT = 30_000
_CANDIDATE_COUNT = 200
_SOFT_TISSUE_HALF_WIDTH_HU = 30
_AIR_RANGE_HU, _GAP_RANGE_HU, _BONE_RANGE_HU = (-1080, -920), (-800, -200), (300, 3100)
_MIN_PEAK_FRACTION = 0.02  # of all voxels, for both soft tissue and air
_MIN_SOFT_TO_GAP_RATIO, _MIN_BONE_TO_SOFT_RATIO = 1.5, 0.1


def estimate_water_level(volume: Volume) -> float | None:
    """Return the stored value of 0 HU if `volume` is a CT of a head, and otherwise None.

    A CT has a narrow peak of soft tissue 1,000 units above one of air, little between, and bone.
    """
    values = np.sort(volume.crop_to_box(volume.grid.get_strided_box(_SAMPLE_COUNT)).data, axis=None)
    values = values[np.isfinite(values)].astype(np.float64)
    if not len(values):
        return None
    candidates = values[:: len(values) // _CANDIDATE_COUNT + 1] - _BRAIN_HU

    def compute_fractions(low_hu: float, high_hu: float) -> np.ndarray:
        below, above = (np.searchsorted(values, candidates + hu) for hu in (low_hu, high_hu))
        return np.asarray((above - below) / len(values))

    soft_fraction = compute_fractions(
        _BRAIN_HU - _SOFT_TISSUE_HALF_WIDTH_HU, _BRAIN_HU + _SOFT_TISSUE_HALF_WIDTH_HU
    )
    is_ct = (soft_fraction > _MIN_PEAK_FRACTION) & (
        soft_fraction > _MIN_SOFT_TO_GAP_RATIO * compute_fractions(*_GAP_RANGE_HU)
    )
    is_ct &= (compute_fractions(*_AIR_RANGE_HU) > _MIN_PEAK_FRACTION) & (
        compute_fractions(*_BONE_RANGE_HU) > _MIN_BONE_TO_SOFT_RATIO * soft_fraction
    )
    if not is_ct.any():
        return None
    peak = candidates[np.argmax(soft_fraction * is_ct)] + _BRAIN_HU
    return float(np.median(values[np.abs(values - peak) <= _SOFT_TISSUE_HALF_WIDTH_HU]) - _BRAIN_HU)


def apply_soft_tissue_window(volume: Volume, water_level: float) -> Volume:
    """Return a CT on a scale of 0-1 that shows the brain, with bone as dark as fluid."""
    levels = np.add(_SOFT_TISSUE_WINDOW[0], water_level)
    return volume.with_data(
        np.interp(volume.data, levels, _SOFT_TISSUE_WINDOW[1]).astype(np.float32)
    )
