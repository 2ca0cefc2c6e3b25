"""MRI artefacts and tissue defects, added to a scan to test the verdicts."""

import numpy as np
from numpy.typing import ArrayLike

from bregma.compute import Array
from bregma.geometry import Affine, Grid, Interpolation, Volume, resample


def add_motion(scan: Volume, amplitude: float, seed: int = 0, pose_count: int = 8) -> Volume:
    """Fill k-space along axis 1 from random poses, with an SD of `amplitude` mm and degrees."""
    from scipy import fft

    rng = np.random.default_rng(seed)
    line_count = scan.grid.shape[1]
    # The head holds each pose for about three phase-encoding steps.
    pose_indices = rng.integers(pose_count, size=line_count)[np.arange(line_count) // 3]
    spectrum = np.zeros(scan.grid.shape, np.complex64)
    for index in range(pose_count):
        degrees, shift = amplitude * rng.standard_normal((2, 3))
        pose = Affine.rigid(degrees, shift, scan.grid.centre)
        moved = resample(scan, pose, onto=scan.grid).data
        spectrum[:, pose_indices == index] = fft.fft(moved, axis=1)[:, pose_indices == index]
    return scan.with_data(np.abs(fft.ifft(spectrum, axis=1)))


def add_ghosts(scan: Volume, modulation: float, period: int = 4, axis: int = 1) -> Volume:
    """Modulate k-space along `axis` with a `period` in lines, as periodic motion does."""
    from scipy import fft

    line_count = scan.grid.shape[axis]
    gain = 1 + modulation * np.cos(2 * np.pi * fft.fftfreq(line_count, 1 / line_count) / period)
    spectrum = fft.fft(np.moveaxis(scan.data.astype(np.float32), axis, -1))
    return scan.with_data(np.moveaxis(np.abs(fft.ifft(spectrum * np.float32(gain))), -1, axis))


def add_noise(scan: Volume, sigma: float, seed: int = 0) -> Volume:
    """Add Rician noise, with `sigma` in the scan's intensity units."""
    noise = np.random.default_rng(seed).standard_normal((2, *scan.grid.shape), np.float32)
    noise *= sigma
    return scan.with_data(np.hypot(scan.data + noise[0], noise[1]))


def thicken_slices(
    scan: Volume,
    thickness_mm: float,
    axis: int = 2,
    tilt_degrees: ArrayLike = (0, 0, 0),
    interpolation: Interpolation = "linear",
) -> Volume:
    """Average the scan into thick slices, optionally tilted, and resample them onto its grid."""
    tilt = Affine.rigid(tilt_degrees, centre=scan.grid.centre)
    factor = int(np.ceil(thickness_mm / scan.grid.spacing[axis]))
    spacing = scan.grid.spacing
    spacing[axis] = thickness_mm
    thick = Grid(scan.grid.shape, tilt.matrix @ scan.grid.affine).with_spacing(spacing)
    offsets = np.outer((np.arange(factor) + 0.5) / factor - 0.5, thick.affine[:3, axis])
    layers = [
        resample(scan, Affine.rigid(shift=offset), onto=thick, antialias=False).data
        for offset in offsets
    ]
    slices = Volume(np.mean(layers, axis=0), thick)
    return resample(slices, onto=scan.grid, interpolation=interpolation)


def add_wrap_around(scan: Volume, axis: int, start: int, stop: int) -> Volume:
    """Keep indices `start` to `stop` along `axis`, and alias the rest into that field of view."""
    data = np.moveaxis(scan.data.astype(np.float32), axis, 0)
    folded = np.zeros_like(data[start:stop])
    for index, plane in enumerate(data):
        folded[(index - start) % len(folded)] += plane
    box = tuple(slice(start, stop) if other == axis else slice(None) for other in range(3))
    return scan.crop_to_box(box).with_data(np.moveaxis(folded, 0, axis))


def select_cap(brain: Volume, direction: ArrayLike, volume_ml: float) -> Array:
    """Select the half-space towards `direction` that holds `volume_ml` of the mask `brain`."""
    heights = brain.grid.compute_points() @ np.asarray(direction, np.float32)
    level = np.quantile(heights[brain.data], 1 - volume_ml / brain.compute_mask_ml())
    return np.asarray(heights > level)


def select_ball(brain: Volume, centre: ArrayLike, volume_ml: float) -> Array:
    """Select the `volume_ml` of the mask `brain` that lies closest to the RAS point `centre`."""
    distances = np.linalg.norm(
        brain.grid.compute_points() - np.asarray(centre, np.float32), axis=-1
    )
    radius = np.quantile(distances[brain.data], volume_ml / brain.compute_mask_ml())
    return np.asarray(brain.data & (distances < radius))


def add_dropout(scan: Volume, centre: ArrayLike, radius_mm: float) -> Volume:
    """Attenuate the signal about the RAS point `centre`, as metal does: by half at `radius_mm`."""
    distances = np.linalg.norm(scan.grid.compute_points() - np.asarray(centre, np.float32), axis=-1)
    return scan.with_data(scan.data * (1 - 1 / (1 + (distances / radius_mm) ** 8)))
