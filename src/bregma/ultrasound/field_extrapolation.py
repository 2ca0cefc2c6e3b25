"""Extrapolation of the brain shift measured in a sweep to a field over the whole head.

The shift is decomposed into the navigation system's tracking error, which is rigid and includes the
skull, and the brain's sag, which decays with distance from the sweep and is zero in the skull.
"""

import numpy as np

from bregma.compute import Array
from bregma.geometry import Affine, Grid, Transform, Volume, Warp, resample
from bregma.geometry.morphology import compute_distance_map, dilate_mask
from bregma.registration.bspline import BSplineField
from bregma.registration.pyramid import sample_mask_points
from bregma.ultrasound.sag_model import compute_motion_basis

# These constants are heuristic.
_SPACING_MM = 2.0
_MIN_JACOBIAN = 0.12
_MIN_TAPER_MM = 25.0
# The standard deviations of the Gaussian priors on translation, rotation and sag.
_TRACKING_MM, _TRACKING_DEGREES, _SAG_MM = 4.0, 1.5, 8.0
_EFFECTIVE_SAMPLE_COUNT = 8
_MIN_NOISE_MM = 0.15
_FIT_SAMPLE_COUNT, _FIELD_SAMPLE_COUNT = 2000, 40_000
_ITERATION_COUNT = 6
_SUPPORT_MARGIN_MM, _NEGLIGIBLE_SAG_MM = 6.0, 1e-4
_TAPER_PER_SHIFT = 2.5  # The taper's minimum length, over the largest displacement.
# The sphere that replaces the cranium of a cropped MRI: its radius, and its height above the
# brain's surface at the probe. Set on a simulated head.
_CRANIUM_RADIUS_MM, _CRANIUM_GAP_MM = 75.0, 1.7


def estimate_tracking_error(transform: Transform, tissue: Volume, probe: Array) -> Affine:
    """Return the rigid component of `transform` that sag centred on `probe` does not explain.

    The displacements in `tissue` are fitted as a rigid motion plus the sag basis, by ridge
    regression with Gaussian priors. The ridge grows with the residual variance.
    """
    points = sample_mask_points(tissue, _FIT_SAMPLE_COUNT).astype(np.float64)
    centre, targets = points.mean(axis=0), transform(points)
    design = compute_motion_basis(points, centre, probe).reshape(points.size, -1)
    design[:, :3] *= _TRACKING_MM
    design[:, 3:6] *= np.radians(_TRACKING_DEGREES)
    design[:, 6:] *= _SAG_MM
    normal_matrix = design.T @ design / len(points)
    coefficients, noise_mm = np.zeros(len(normal_matrix)), 1.0
    for _ in range(_ITERATION_COUNT):
        rigid = Affine.rigid(
            _TRACKING_DEGREES * coefficients[3:6], _TRACKING_MM * coefficients[:3], centre
        )
        # Gauss-Newton: linearised about the current rotation, so a large one is recovered exactly.
        residual = (targets - rigid(points)).reshape(-1) - design[:, 6:] @ coefficients[6:]
        ridge = noise_mm**2 / _EFFECTIVE_SAMPLE_COUNT
        step = np.linalg.solve(
            normal_matrix + ridge * np.eye(len(coefficients)),
            design.T @ residual / len(points) - ridge * coefficients,
        )
        coefficients += step
        noise_mm = max(2 * float((residual - design @ step).std()), _MIN_NOISE_MM)
    return Affine.rigid(
        _TRACKING_DEGREES * coefficients[3:6], _TRACKING_MM * coefficients[:3], centre
    )


def approximate_cranium(transform: Transform, tissue: Volume, probe: Array) -> Volume:
    """Return a spherical intracranial mask in the MRI's space, whose apex lies over `probe`."""
    centroid = sample_mask_points(tissue, _FIT_SAMPLE_COUNT).mean(axis=0)
    apex, deep_point = transform(np.stack([probe, centroid]))
    inward = (deep_point - apex) / max(np.linalg.norm(deep_point - apex), 1e-6)
    centre = apex + (_CRANIUM_RADIUS_MM - _CRANIUM_GAP_MM) * inward
    size = 2 * round(_CRANIUM_RADIUS_MM / _SPACING_MM) + 3
    grid = Grid.from_centre((size, size, size), _SPACING_MM, centre)
    return Volume(
        np.linalg.norm(grid.compute_points() - centre, axis=-1) < _CRANIUM_RADIUS_MM, grid
    )


def extrapolate_brain_shift(
    transform: Transform, tracking: Affine, tissue: Volume, cranium: Volume
) -> Warp:
    """Return the sag, which gives `transform` in `tissue` if it is applied before `tracking`.

    It is 0 in the skull and far from the sweep.
    """
    sag = tracking.inverse() @ transform
    points = sample_mask_points(tissue, _FIELD_SAMPLE_COUNT)
    moved = sag(points)
    # A taper that is short relative to the displacement would shear the surrounding tissue.
    taper_mm = max(
        _MIN_TAPER_MM, _TAPER_PER_SHIFT * float(np.linalg.norm(moved - points, axis=1).max())
    )
    grid = Grid.from_points(points, _SPACING_MM, taper_mm + 3 * _SPACING_MM)
    tissue_distance = np.maximum(_compute_point_distances(points, grid) - _SPACING_MM, 0)
    proximity = np.clip(1 - tissue_distance / taper_mm, 0, 1)
    weight = proximity**2 * (3 - 2 * proximity)
    # The cranium mask is coarse, so imaged tissue overrides it, before and after the shift.
    skull = resample(cranium, tracking, onto=grid).data < 0.5
    skull &= (tissue_distance > 0) & (_compute_point_distances(moved, grid) > 0)
    if skull.any():
        skull_distance = compute_distance_map(Volume(skull, grid))
        weight *= skull_distance / (skull_distance + tissue_distance)
    vectors = sag.to_warp(grid).compute_displacements() * weight[..., None]
    return BSplineField(vectors, grid).remove_folds(_MIN_JACOBIAN, skull).to_warp(_SPACING_MM)


def find_field_support(sag: Warp, sweep_points: Array) -> Array:
    """Return (n, 3) points whose convex hull holds `sweep_points` and all that `sag` displaces."""
    grid = sag.grid.pad_by_margin(_SUPPORT_MARGIN_MM)
    coarse = grid.with_spacing(_SUPPORT_MARGIN_MM / 2)
    points = coarse.compute_points()
    is_displaced = np.abs(sag(points) - points).max(axis=-1) > _NEGLIGIBLE_SAG_MM
    is_displaced[tuple(coarse.round_indices(coarse.to_index(sweep_points)).T)] = True
    support = dilate_mask(Volume(is_displaced, coarse), _SUPPORT_MARGIN_MM)
    return np.asarray(points[support.data])


def _compute_point_distances(points: Array, grid: Grid) -> Array:
    occupied = np.zeros(grid.shape, bool)
    occupied[tuple(np.rint(grid.to_index(points)).astype(int).T)] = True
    return compute_distance_map(Volume(occupied, grid))
