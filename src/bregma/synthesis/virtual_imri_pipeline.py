"""Virtual iMRI's published resampling, windowing and two-stage inference, in float32."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage

from bregma.compute import Array
from bregma.devices import to_device
from bregma.geometry import Grid, Transform, Volume
from bregma.synthesis.networks.virtual_imri import VirtualImri, upsample_to

_STEPS_MM = np.array([0.859375, 0.859375, -2.0])
_MIN_SIZE, _SIZE_MULTIPLES = 8, (8, 8, 4)
_WINDOW_SAMPLE_COUNT, _MIN_WINDOW_WIDTH = 200_000, 1e-3


@dataclass(frozen=True)
class VirtualImriResult:
    """Arrays on the grid of `ultrasound`. The last five are 0 outside `field_of_view`.

    `image` is 0 to 1 over `window`, in the MRI's intensities. `mirrored_image` is the same from a
    pass of the compositing network with left and right exchanged.
    """

    ultrasound: Volume
    field_of_view: Array
    window: Array
    image: Array
    rewrite: Array
    cavity: Array
    displacement_mm: Array
    mirrored_image: Array


@torch.no_grad()
def run_virtual_imri(
    network: VirtualImri, ultrasound: Volume, mri: Volume, transform: Transform
) -> VirtualImriResult:
    """Predict the MRI within the sweep; `transform` maps the ultrasound's points to the MRI's."""
    sweep, field_of_view = _resample_ultrasound(ultrasound)
    padding = np.negative(sweep.grid.shape) % _SIZE_MULTIPLES
    padded = np.pad(sweep.data, [(0, count) for count in padding])
    indices = np.moveaxis(np.indices(padded.shape, np.float64), 0, -1)
    intensities = np.nan_to_num(mri.data.astype(np.float32))

    def sample_mri(positions: Array) -> Array:
        coordinates = np.moveaxis(
            mri.grid.to_index(transform(sweep.grid.to_world(positions))), -1, 0
        )
        return np.asarray(
            ndimage.map_coordinates(intensities, coordinates, order=1, mode="grid-constant")
        )

    samples = sample_mri(indices)
    foreground = samples[padded > 0]
    low, high = np.percentile(
        foreground[:: max(1, len(foreground) // _WINDOW_SAMPLE_COUNT)], (1, 99)
    )
    high = max(high, low + _MIN_WINDOW_WIDTH)

    def stack_inputs(mri_samples: Array) -> torch.Tensor:
        windowed = 2 * np.clip((mri_samples - low) / (high - low), 0, 1) - 1
        return to_device(np.stack([padded / 127.5 - 1, windowed])[None].astype(np.float32))

    inputs = stack_inputs(samples)
    field_mm = upsample_to(network.g1(inputs), inputs)[0].movedim(0, -1).cpu().numpy()
    inputs = stack_inputs(sample_mri(indices + field_mm / np.abs(_STEPS_MM)))
    composite, mirrored = network.g2(inputs), network.g2(inputs.flip(2)).image.flip(2)
    outputs = torch.cat([composite.image, composite.rewrite, composite.cavity, mirrored], 1)
    image, rewrite, cavity, mirrored_image = outputs[0].cpu().numpy()
    displacement_mm = np.linalg.norm(field_mm, axis=-1)
    maps = ((image + 1) / 2, rewrite, cavity, displacement_mm, (mirrored_image + 1) / 2)
    cropped = (values[*map(slice, sweep.grid.shape)] * field_of_view for values in maps)
    return VirtualImriResult(sweep, field_of_view, np.array([low, high]), *cropped)


def _resample_ultrasound(ultrasound: Volume) -> tuple[Volume, Array]:
    """Return the sweep as uint8 on the network's axial grid, and its field of view."""
    values = np.nan_to_num(ultrasound.data.astype(np.float32))
    if values.max() <= 1:
        values *= 255
    elif values.max() > 255:
        values *= 255 / np.percentile(values[values > 0], 99.9)
    values = values.clip(0, 255)

    (box,) = ndimage.find_objects((values > 0).astype(np.uint8))
    extremes = np.meshgrid(*((axis.start, axis.stop - 1.0) for axis in box))
    corners = ultrasound.grid.to_world(np.stack(extremes, -1).reshape(-1, 3))
    low, high = corners.min(axis=0), corners.max(axis=0)
    shape = np.maximum(np.ceil((high - low) / np.abs(_STEPS_MM)).astype(int) + 1, _MIN_SIZE)
    affine = np.diag([*_STEPS_MM, 1.0])
    affine[:3, 3] = low[0], low[1], high[2]

    matrix = ultrasound.grid.inverse_affine @ affine
    resampled = ndimage.affine_transform(values, matrix, output_shape=tuple(shape), order=1)
    in_plane = ndimage.generate_binary_structure(2, 1)[..., None]
    closed = (resampled > 0) | ndimage.binary_closing(resampled > 0, in_plane, iterations=2)
    grid = Grid(resampled.shape, affine)
    return Volume(resampled.astype(np.uint8), grid), ndimage.binary_fill_holes(closed, in_plane)
