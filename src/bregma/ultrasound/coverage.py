"""The error of extrapolating a shift from the part of a sweep that the MRI covers."""

import numpy as np

from bregma.compute import Array

# The width of the sag model's wider Gaussian, and the sag that its prior expects at the probe.
_SAG_SIGMA_MM, _EXPECTED_SAG_MM = 35.0, 8.0


def estimate_unobserved_sag(
    points: Array, displacements: Array, is_covered: Array, probe: Array
) -> float:
    """Return the mean error in mm that sag could cause, given which (n, 3) `points` are covered.

    Sag decays with the distance from `probe`, so a covered part at every depth separates it from a
    tracking error. If that part is shallow, all of its displacement may be sag, which must not be
    extrapolated. If it is deep, a sag of the expected size may go unseen.
    """
    if not is_covered.any():
        return 0.0
    profile = np.exp(-((points - probe) ** 2).sum(axis=1) / (2 * _SAG_SIGMA_MM**2)) + 1e-9
    excess = profile[is_covered].mean() - profile.mean()
    if excess < 0:
        return float(-excess * _EXPECTED_SAG_MM)
    shift_mm = np.linalg.norm(displacements[is_covered].mean(axis=0))
    return float(excess * shift_mm / profile[is_covered].mean())
