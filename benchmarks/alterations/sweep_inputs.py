"""Alterations of a real MRI and its sweep, each with the motion that it gives to the anatomy."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

import bregma
from bregma import Affine, Grid, Volume, Warp
from bregma.geometry import IDENTITY
from bregma.geometry.filters import gaussian_filter_voxels
from bregma.registration.pyramid import sample_mask_points
from harness import mirror_volume, sample_direction, transform_header
from ultrasound import add_simulated_sag, perturb_mri


@dataclass(frozen=True)
class Inputs:
    """An MRI and a sweep, and where each now shows a point of the unaltered scan."""

    mri: Volume
    ultrasound: Volume
    map_mri_points: Callable = IDENTITY
    map_sweep_points: Callable = IDENTITY
    """Gives NaN for a point that the sweep no longer shows."""

    def sample_sweep_points(self):
        return sample_mask_points(self.ultrasound.as_mask(), 2000).astype(float)


def get_grid_axis(grid, index):
    """Return the unit normal of one of a grid's six faces."""
    return grid.affine[:3, index % 3] / grid.spacing[index % 3] * (-1) ** (index // 3)


def keep_inputs(inputs, index, random):
    return inputs


def move_start(inputs, index, random):
    mri, pose = perturb_mri(inputs.mri, inputs.ultrasound.grid.centre, random)
    return replace(inputs, mri=mri, map_mri_points=pose)


def crop_mri(inputs, index, random):
    """Crop each face in turn, to cover about 70% of the sweep, then 55%, then 35%."""
    axis, is_low_side = index % 3, index % 6 < 3
    fraction = (0.7, 0.55, 0.35)[index // 6] + random.uniform(-0.07, 0.07)
    indices = inputs.mri.grid.to_index(inputs.sample_sweep_points())[:, axis]
    limit = round(np.quantile(indices, fraction if is_low_side else 1 - fraction))
    box = [slice(None)] * 3
    box[axis] = slice(limit) if is_low_side else slice(limit, None)
    return replace(inputs, mri=inputs.mri.crop_to_box(tuple(box)))


def mask_mri(inputs, normal, quantiles):
    low, high = np.quantile(inputs.sample_sweep_points() @ normal, quantiles)
    heights = inputs.mri.grid.compute_points() @ normal
    is_kept = ((heights > low) | (quantiles[0] == 0)) & (heights < high)
    return replace(inputs, mri=inputs.mri.with_data(inputs.mri.data * is_kept))


def cut_mri_obliquely(inputs, index, random):
    return mask_mri(inputs, sample_direction(random), (0, random.uniform(0.3, 0.9)))


def cut_mri_to_slab(inputs, index, random):
    low = random.uniform(0.1, 0.3)
    return mask_mri(inputs, sample_direction(random), (low, low + random.uniform(0.4, 0.65)))


def move_sweep_part(inputs, normal, fraction, motion):
    """Move the `fraction` of the sweep that lies furthest along `normal`."""
    sweep = inputs.ultrasound
    limit = np.quantile(inputs.sample_sweep_points() @ normal, 1 - fraction)
    moved = bregma.resample(sweep, motion.inverse(), onto=sweep.grid).data
    data = np.where(sweep.grid.compute_points() @ normal > limit, moved, sweep.data)

    def map_points(points):
        unmoved = np.where((points @ normal <= limit)[:, None], points, np.nan)
        return np.where((motion(points) @ normal > limit)[:, None], motion(points), unmoved)

    return replace(inputs, ultrasound=sweep.with_data(data), map_sweep_points=map_points)


def add_tracker_jump(inputs, index, random):
    """Shift the last third by 8-10 mm."""
    motion = Affine.rigid(shift=sample_direction(random) * random.uniform(8, 10))
    normal = get_grid_axis(inputs.ultrasound.grid, index)
    return move_sweep_part(inputs, normal, random.uniform(0.25, 0.36), motion)


def add_oblique_jump(inputs, index, random):
    """Shift 20-50% of the sweep by 6-14 mm and rotate it by 5 degrees."""
    shift = sample_direction(random) * random.uniform(6, 14)
    motion = Affine.rigid(5 * sample_direction(random), shift, inputs.ultrasound.grid.centre)
    return move_sweep_part(inputs, sample_direction(random), random.uniform(0.2, 0.5), motion)


def warp_sweep(inputs, transform):
    sweep, grid = inputs.ultrasound, inputs.ultrasound.grid.pad_by_margin(6)
    inside = bregma.resample_labels(sweep.as_mask(), transform, onto=grid).data
    warped = Volume(bregma.resample(sweep, transform, onto=grid).data * inside, grid)
    return replace(inputs, ultrasound=warped, map_sweep_points=transform.inverse())


def add_tracker_drift(inputs, index, random):
    """Shift the frames progressively, by 5-15 mm at the last one."""
    normal = get_grid_axis(inputs.ultrasound.grid, index)
    heights = inputs.sample_sweep_points() @ normal
    grid = Grid.from_points(inputs.ultrasound.grid.corners, 3.0, 20.0)
    progress = np.clip((grid.compute_points() @ normal - heights.min()) / np.ptp(heights), 0, 1)
    drift = sample_direction(random) * random.uniform(5, 15)
    return warp_sweep(inputs, Warp(progress[..., None] ** 2 * drift, grid))


def scale_sweep(inputs, index, random):
    """A probe calibration that is 5-25% off, along one axis or two."""
    normal = get_grid_axis(inputs.ultrasound.grid, index)
    axes = np.outer(normal, normal) if index % 2 else np.eye(3) - np.outer(normal, normal)
    change = random.choice([-1, 1]) * random.uniform(0.05, 0.25)
    return distort_header(inputs, change * axes)


def shear_sweep(inputs, index, random):
    """A probe calibration that is rotated, which shears the stack of frames by 10-35%."""
    normal = sample_direction(random)
    direction = np.cross(normal, sample_direction(random))
    shear = random.uniform(0.1, 0.35) * direction / np.linalg.norm(direction)
    return distort_header(inputs, np.outer(shear, normal))


def distort_header(inputs, gradient):
    """Apply a uniform (3, 3) displacement `gradient` about the sweep's centre."""
    motion = Affine.from_linear(inputs.ultrasound.grid.centre, np.eye(3) + gradient)
    return replace(
        inputs, ultrasound=transform_header(inputs.ultrasound, motion), map_sweep_points=motion
    )


def add_tracker_oscillation(inputs, index, random):
    """Shift the frames in their plane by a sine of 2-5 mm, with a period of 40-70 mm."""
    normal = get_grid_axis(inputs.ultrasound.grid, index)
    grid = Grid.from_points(inputs.ultrasound.grid.corners, 2.0, 20.0)
    cycles = grid.compute_points() @ normal / random.uniform(40, 70) + random.random()
    direction = np.cross(normal, sample_direction(random))
    shift = random.uniform(2, 5) * direction / np.linalg.norm(direction)
    return warp_sweep(inputs, Warp(np.sin(2 * np.pi * cycles)[..., None] * shift, grid))


def add_sag(inputs, index, random):
    ultrasound, sag = add_simulated_sag(inputs.ultrasound, random)
    return replace(inputs, ultrasound=ultrasound, map_sweep_points=sag.inverse())


def add_sag_and_cut_mri(inputs, index, random):
    """Add a sag, and keep the MRI for 25-55% of the sweep."""
    cut = mask_mri(inputs, sample_direction(random), (0, random.uniform(0.25, 0.55)))
    return add_sag(cut, index, random)


def add_shadow(inputs, index, random):
    """Replace a cylinder 20-40 mm wide by faint noise."""
    sweep, points, axis = inputs.ultrasound, inputs.sample_sweep_points(), sample_direction(random)
    offsets = sweep.grid.compute_points() - points[random.integers(len(points))]
    is_shadow = np.linalg.norm(np.cross(offsets, axis), axis=-1) < random.uniform(10, 20)
    noise = random.uniform(0.02, 0.2, sweep.grid.shape) * np.median(sweep.data[sweep.data > 0])
    data = np.where(is_shadow & (sweep.data > 0), noise, sweep.data)
    return replace(inputs, ultrasound=sweep.with_data(data.astype(np.float32)))


def add_noise(inputs, index, random):
    """Multiply by log-normal speckle with a standard deviation of 0.1-0.6."""
    sweep = inputs.ultrasound
    noise = gaussian_filter_voxels(random.normal(size=sweep.grid.shape).astype(np.float32), 1.0)
    gain = np.exp(noise * np.float32(random.uniform(0.1, 0.6) / noise.std()))
    return replace(inputs, ultrasound=sweep.with_data(sweep.data * gain))


def change_gamma(inputs, index, random):
    sweep = inputs.ultrasound
    data = (np.maximum(sweep.data, 0) / sweep.data.max()) ** (0.5, 2.2)[index % 2]
    return replace(inputs, ultrasound=sweep.with_data(data.astype(np.float32)))


def thicken_slices(inputs, index, random):
    spacing = np.where(np.arange(3) == index % 3, 4.0, inputs.mri.grid.spacing)
    mri = bregma.resample(inputs.mri, onto=inputs.mri.grid.with_spacing(spacing))
    return replace(inputs, mri=mri)


def exceed_capture_range(inputs, index, random):
    """Move the MRI by 25-40 mm and 20-35 degrees."""
    degrees, shift = (sample_direction(random) * random.uniform(low, low + 15) for low in (20, 25))
    pose = Affine.rigid(degrees, shift, inputs.ultrasound.grid.centre)
    return replace(inputs, mri=transform_header(inputs.mri, pose), map_mri_points=pose)


def mirror_mri(inputs, index, random):
    return replace(inputs, mri=mirror_volume(inputs.mri))
