"""A perceptual hash that recognises a training sweep after resampling, moving or a new grey map."""

import re
from itertools import product
from typing import Literal

import numpy as np

from bregma.compute import Array
from bregma.geometry import Grid, Volume, resample
from bregma.geometry.filters import gaussian_filter_mm
from bregma.synthesis.presets import UNRECORDED_SCANS, Weights
from bregma.ultrasound.normalisation import NormalisedUltrasound
from bregma.ultrasound.rank_transform import IntensityRanks

TrainingOverlap = Literal["none", "seen", "unknown"]

_PREFIX = "sweep:"
_PATTERN = re.compile(_PREFIX + "[0-9a-f]{128}")
_LATTICE_SIDE, _LATTICE_SPACING_MM = 8, 4.0
_BAND_PASS_MM = (2.5, 5.0)
# Two of the 11 real sweeps agree by 0.69 at most, and altered copies of one by 0.77 at least.
_MIN_AGREEMENT = 0.75


def compute_fingerprint(echoes: NormalisedUltrasound) -> str:
    """Return the sweep's 512-bit hash as text, for `Weights.scan_hashes`."""
    return _PREFIX + np.packbits(_compute_bits(echoes)).tobytes().hex()


def find_training_overlap(
    weights: Weights, echoes: NormalisedUltrasound, *scans: Volume
) -> TrainingOverlap:
    """Return whether `weights` were trained on the sweep `echoes` or on any of `scans`."""
    if weights.was_trained_on(*scans):
        return "seen"
    if fingerprints := [text for text in weights.scan_hashes if _PATTERN.fullmatch(text)]:
        bits = _compute_bits(echoes)
        if any(_compute_agreement(bits, text) >= _MIN_AGREEMENT for text in fingerprints):
            return "seen"
    return "unknown" if UNRECORDED_SCANS in weights.scan_hashes else "none"


def _compute_bits(echoes: NormalisedUltrasound) -> Array:
    """Return the sign of the band-passed ranks, on a lattice along the sweep's principal axes."""
    ranks = IntensityRanks.from_image(echoes.image).median
    points = ranks.grid.to_world(np.argwhere(np.isfinite(ranks.data)))
    axes = np.linalg.eigh(np.cov(points.T))[1]
    lattice = Grid.from_centre(_LATTICE_SIDE, _LATTICE_SPACING_MM * axes, points.mean(axis=0))
    fine, coarse = (
        resample(gaussian_filter_mm(ranks, sigma), onto=lattice, antialias=False).data
        for sigma in _BAND_PASS_MM
    )
    detail = np.nan_to_num(fine - coarse)
    return np.asarray(detail > np.median(detail))


def _compute_agreement(bits: Array, fingerprint: str) -> float:
    """Return the highest fraction of equal bits over the 8 signs of the principal axes."""
    packed = np.frombuffer(bytes.fromhex(fingerprint.removeprefix(_PREFIX)), np.uint8)
    expected = np.unpackbits(packed).reshape(bits.shape)
    return max(
        float(np.mean(bits[::x, ::y, ::z] == expected)) for x, y, z in product((1, -1), repeat=3)
    )
