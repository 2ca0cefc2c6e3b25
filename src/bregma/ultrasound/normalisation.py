"""A sweep normalised to its median intensity, with its beam geometry."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bregma.compute import Array
from bregma.geometry import Grid, Volume, resample
from bregma.geometry.filters import gaussian_filter_mm
from bregma.ultrasound.sweep import Sweep, subtract_background

# These constants are heuristic.
_HIGH_PASS_SIGMA_MM = 3.0
_GRID_MARGIN_MM, _MIN_MASK_VALUE = 1.0, 0.9
_APEX_DISTANCE_RATIO = 1.5  # to the distance from the probe to the centroid
_AXIS_SAMPLE_STRIDE = 7
# The scaling of the auxiliary channels, on which trained weights depend.
_DETAIL_GAIN, _DEPTH_OFFSET, _DEPTH_SCALE_MM, _LATERAL_SCALE_MM = 8, 0.5, 30, 20


@dataclass(frozen=True, eq=False)
class NormalisedUltrasound:
    """A sweep's intensities, scaled to 0 for anechoic and 1 for the median, with NaN outside.

    The grid is isotropic. `probe` is the centre of the transducer face, in world coordinates.
    """

    image: Volume
    probe: Array

    @classmethod
    def from_sweep(cls, ultrasound: Volume, sweep: Sweep, spacing: float) -> "NormalisedUltrasound":
        """Normalise `ultrasound` within the mask of `sweep`, resampled to `spacing` in mm."""
        working = sweep.working.with_data(np.isfinite(sweep.working.data))
        grid = Grid.from_points(
            working.grid.crop_to_box(working.find_bounding_box()).corners, spacing, _GRID_MARGIN_MM
        )
        values = resample(subtract_background(ultrasound), onto=grid, fill=np.nan).data
        # Boundary voxels are excluded, because partial volume with the background darkens them.
        inside = (resample(sweep.mask, onto=grid).data > _MIN_MASK_VALUE) & np.isfinite(values)
        values = np.where(inside, values / np.median(values[inside]), np.nan)
        return cls(Volume(values.astype(np.float32), grid), sweep.probe)

    @cached_property
    def inside(self) -> Volume:
        """The mask of voxels that have data."""
        return self.image.with_data(np.isfinite(self.image.data))

    @cached_property
    def centroid(self) -> Array:
        """The sweep's centroid."""
        return self.inside.compute_mask_centroid()

    @property
    def apex(self) -> Array:
        """The approximate virtual apex, where the beams converge behind the transducer face."""
        return np.asarray(self.probe - _APEX_DISTANCE_RATIO * (self.centroid - self.probe))

    @cached_property
    def beam_axes(self) -> Array:
        """The lateral, elevational and axial unit vectors, as the columns of a (3, 3) matrix."""
        axial = (self.centroid - self.probe) / np.linalg.norm(self.centroid - self.probe)
        offsets = (
            self.image.grid.to_world(np.argwhere(self.inside.data)[::_AXIS_SAMPLE_STRIDE])
            - self.centroid
        )
        lateral = np.linalg.eigh(np.cov((offsets - np.outer(offsets @ axial, axial)).T))[1][:, -1]
        return np.stack([lateral, np.cross(axial, lateral), axial], 1)

    @cached_property
    def brightness(self) -> Volume:
        """The intensities compressed to between -1 and 1, with 0 for the median and -1 outside."""
        intensities = np.nan_to_num(self.image.data)
        return self.image.with_data((intensities - 1) / (intensities + 1))

    @cached_property
    def auxiliary_channels(self) -> tuple[Volume, ...]:
        """The high-pass image, the axial depth and the distance from the probe axis; 0 outside."""
        grid, inside = self.image.grid, self.inside.data
        values = self.image.with_data(np.where(inside, self.brightness.data, np.nan))
        detail = np.nan_to_num(values.data - gaussian_filter_mm(values, _HIGH_PASS_SIGMA_MM).data)
        beam_coordinates = ((grid.compute_points() - self.probe) @ self.beam_axes).astype(
            np.float32
        )
        depth = _DEPTH_OFFSET + beam_coordinates[..., 2] / _DEPTH_SCALE_MM
        radial_distance = (
            np.hypot(beam_coordinates[..., 0], beam_coordinates[..., 1]) / _LATERAL_SCALE_MM
        )
        return tuple(
            Volume(channel * inside, grid)
            for channel in (_DETAIL_GAIN * detail, depth, radial_distance)
        )
