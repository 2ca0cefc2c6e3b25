"""Detection of a low-resolution scan, such as a PET, and smoothing of the other scan to match.

Blur displaces the apparent position of an asymmetric edge. Descriptors of a sharp and a blurred
scan therefore match best 1-2 mm from the true pose, most of all at the brain's surface.
"""

from typing import NamedTuple

import numpy as np

from bregma.compute import Array
from bregma.geometry import Volume, sample_volume
from bregma.geometry.filters import gaussian_filter_mm
from bregma.registration.linear import ScanPair
from bregma.registration.pyramid import Pyramid, sample_mask_points

# Simulated PETs of 5-7 mm FWHM reach 0.34. Real MRIs and simulated CTs have 0.44 or more.
_MIN_SHARPNESS = 0.385
# Lengths are in units of the pyramids' finest spacing. The sigma was set on the same PETs.
_MATCHING_SIGMA = 1.2
_FINE_OFFSET, _COARSE_OFFSET = 2, 6
_EDGE_QUANTILE = 0.99
_SAMPLE_COUNT = 8000


class MatchedLevels(NamedTuple):
    """The finest soft-tissue levels of two scans, and whether either scan has a low resolution."""

    fixed: Volume
    moving: Volume
    is_low_resolution: bool


def match_resolutions(scans: ScanPair) -> MatchedLevels:
    """Return both scans' levels, with a sharp one smoothed if the other has a low resolution."""
    pyramids = scans.fixed, scans.moving
    is_blurred = [is_low_resolution(scan) for scan in pyramids]
    levels = [scan.get_soft_tissue_level(scan.finest_spacing) for scan in pyramids]
    if sum(is_blurred) == 1:
        index = is_blurred.index(False)
        levels[index] = gaussian_filter_mm(
            levels[index], _MATCHING_SIGMA * scans.fixed.finest_spacing
        )
    return MatchedLevels(levels[0], levels[1], any(is_blurred))


def is_low_resolution(scan: Pyramid) -> bool:
    """Return whether `scan` is blurred along all three axes, to about 5 mm FWHM or more."""
    return _compute_sharpness(scan) < _MIN_SHARPNESS


def _compute_sharpness(scan: Pyramid) -> float:
    """Return the ratio of fine to coarse second differences at edges, along the sharpest axis."""
    level, points = (
        scan.get_level(scan.finest_spacing),
        sample_mask_points(scan.head, _SAMPLE_COUNT),
    )
    centre = sample_volume(level, points, fill=np.nan)

    def compute_edge_amplitude(offset_mm: Array) -> float:
        before, after = (
            sample_volume(level, points + sign * offset_mm, fill=np.nan) for sign in (-1, 1)
        )
        differences = np.nan_to_num(np.abs(before + after - 2 * centre))
        return float(np.quantile(differences, _EDGE_QUANTILE)) + 1e-9

    return max(
        compute_edge_amplitude(_FINE_OFFSET * step) / compute_edge_amplitude(_COARSE_OFFSET * step)
        for step in scan.finest_spacing * np.eye(3)
    )
