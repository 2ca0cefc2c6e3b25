"""Analysis of an ultrasound sweep: its mask, probe position, near field and anechoic regions."""

from dataclasses import dataclass

import numpy as np

from bregma.compute import Array
from bregma.errors import InputError
from bregma.geometry import IDENTITY, Grid, Transform, Volume, resample, resample_labels
from bregma.geometry.filters import downsample_volume, gaussian_filter_mm, gaussian_filter_voxels
from bregma.geometry.morphology import (
    compute_depth_map,
    dilate_mask,
    erode_mask,
    fill_holes_along_axes,
)
from bregma.measure.background import find_acquired_voxels
from bregma.registration.pyramid import normalise_intensities
from bregma.ultrasound.field_of_view import compute_field_of_view
from bregma.ultrasound.probe import NEAR_FIELD_MM, locate_probe

# These constants are heuristic, unless a comment gives their calibration.
FINEST_SPACING_MM = 0.5
WORKING_SPACING_MM = 1.0
_MARGIN_MM = 5.0
_MAX_EXTENT_MM = 260.0
_MAX_DETECTION_VOLUME_ML = 900.0
_MAX_VOLUME_ML = 1500.0
_MAX_FILL_FRACTION = 0.65
_MIN_SPECKLE_RATIO = 0.85  # Real sweeps have 0.9 to 2, and MRI less.
_SPECKLE_BOX_MM = 40.0
_MRI_MARGIN_MM = 35.0
_ANECHOIC_MARGIN_MM = 3.5
_MIN_CORE_VOXEL_COUNT = 1000
_MRI_SPACING_RATIO = 0.75  # to the working spacing
_DETECTION_SPACING_MM, _SPECKLE_EROSION_MM, _SPECKLE_SIGMAS_MM = 3, 3.0, (0.5, 1.0, 2.5)
_RANGE_PERCENTILES, _RANGE_STRIDE, _MAX_SCALED_INTENSITY = (2, 98), 5, 3
# Background subtraction. Tolerances are relative to the foreground's difference from it.
_BACKGROUND_TOLERANCE, _MIN_BACKGROUND_FRACTION = 1e-3, 0.1
_RINGING_TOLERANCE, _MIN_NEGATIVE_FRACTION, _FLOOR_PERCENTILE = 0.05, 0.3, 0.5
# A region is anechoic below a fraction of the regional mean, or of the reference percentile.
_REFERENCE_PERCENTILE, _MAX_REGIONAL_RATIO, _MAX_REFERENCE_RATIO = 65, 0.5, 0.25
_LOCAL_SIGMA_VOXELS, _REGIONAL_SIGMA_VOXELS, _ANECHOIC_OPENING_MM = 1.0, 8.0, 1.5


@dataclass(frozen=True)
class Sweep:
    """A sweep at 0.5 mm or its own coarser spacing, with masks on a 1 mm RAS working grid.

    Intensities are scaled so that the 2nd and 98th percentiles are 0 and 1, and are NaN outside.
    `near_field` is the bright band under the probe, which moves with the probe and not the brain.
    `anechoic` covers cavities, acoustic shadows and ventricles, with their walls. `probe` is the
    centre of the transducer face, in world coordinates.
    """

    image: Volume
    mask: Volume
    working: Volume
    near_field: Volume
    anechoic: Volume
    probe: Array

    def extract_tissue(self, exclude: Volume | None = None) -> Volume:
        """Return the working image with NaN in the near field and in the mask `exclude`."""
        is_excluded = self.near_field.data
        if exclude is not None:
            excluded = resample_labels(exclude.as_mask(), onto=self.working.grid).data
            if exclude.data.any() and not excluded.any():
                raise InputError(
                    "the exclude mask misses the sweep, expected a mask in the ultrasound's space"
                )
            is_excluded = is_excluded | excluded
        return self.working.with_data(np.where(is_excluded, np.float32(np.nan), self.working.data))


def analyse_sweep(ultrasound: Volume) -> Sweep:
    """Segment and analyse the sweep in `ultrasound`, whose background is constant or NaN."""
    image, mask = _extract_sweep(subtract_background(ultrasound))
    grid = Grid.from_points(_sample_extent_points(mask), WORKING_SPACING_MM, _MARGIN_MM)
    if (extent_mm := max(grid.shape) * WORKING_SPACING_MM) > _MAX_EXTENT_MM:
        raise InputError(
            f"the ultrasound spans {extent_mm:.0f} mm, so it isn't a sweep: "
            f"expected at most {_MAX_EXTENT_MM:.0f} mm"
        )
    working = resample(image, onto=grid, fill=np.nan)
    inside = np.isfinite(working.data)
    if (volume_ml := working.with_data(inside).compute_mask_ml()) > _MAX_VOLUME_ML:
        raise InputError(
            f"the ultrasound fills {volume_ml:.0f} mL, as a head does, so it isn't a sweep: "
            f"expected at most {_MAX_VOLUME_ML:.0f} mL"
        )
    depth = compute_depth_map(working.with_data(inside))
    if (core_count := np.count_nonzero(depth > NEAR_FIELD_MM)) < _MIN_CORE_VOXEL_COUNT:
        raise InputError(
            f"the ultrasound is too small or too thin to be a 3D sweep: {core_count} interior "
            f"voxels, expected at least {_MIN_CORE_VOXEL_COUNT}"
        )
    echoes = working.with_data(np.nan_to_num(working.data - np.nanmin(image.data)))
    probe, near_field = locate_probe(echoes, depth)
    return Sweep(image, mask, working, near_field, _find_anechoic_regions(echoes, inside), probe)


def crop_mri_to_sweep(mri: Volume, sweep: Sweep, transform: Transform = IDENTITY) -> Volume:
    """Return `mri` cropped around `sweep` under `transform`, scaled to 0-1, with padding as NaN."""
    corners = sweep.working.grid.pad_by_margin(_MRI_MARGIN_MM).corners
    box = mri.grid.find_enclosing_box(transform(corners))
    cropped = mri.data[box]
    if min(cropped.shape) < 2 or not np.nanmax(cropped) > np.nanmin(cropped):
        raise InputError(
            "the sweep lies outside the MRI's head. Both must be in the navigator's world frame"
        )
    return downsample_volume(
        normalise_intensities(mri.crop_to_box(box), find_acquired_voxels(cropped)),
        _MRI_SPACING_RATIO * WORKING_SPACING_MM,
    )


def is_sweep(volume: Volume) -> bool:
    """Return whether `volume` has the size, shape and speckle of an ultrasound sweep."""
    return compute_speckle_ratio(volume) > _MIN_SPECKLE_RATIO


def compute_speckle_ratio(volume: Volume) -> float:
    """Return the ratio of high-pass to band-pass amplitude at the foreground's centroid.

    The ratio is 0 if the foreground is too large for a sweep, or fills too much of the volume.
    """
    strides = np.maximum(_DETECTION_SPACING_MM // volume.grid.spacing, 1).astype(int)
    sparse = volume.crop_to_box(tuple(slice(None, None, stride) for stride in strides))
    foreground = np.argwhere(subtract_background(sparse).data > 0)
    max_voxel_count = min(
        _MAX_DETECTION_VOLUME_ML * 1e3 / sparse.grid.voxel_volume,
        _MAX_FILL_FRACTION * sparse.grid.size,
    )
    if not 0 < len(foreground) < max_voxel_count:
        return 0.0
    centroid, half_width = (
        foreground.mean(axis=0) * strides,
        _SPECKLE_BOX_MM / 2 / volume.grid.spacing,
    )
    box = volume.grid.get_box(centroid - half_width, centroid + half_width)
    image = downsample_volume(subtract_background(volume).crop_to_box(box), FINEST_SPACING_MM)
    inside = erode_mask(image.with_data(image.data > 0), _SPECKLE_EROSION_MM).data
    if not inside.any():
        return 0.0
    fine, medium, coarse = (
        gaussian_filter_mm(image, sigma).data[inside] for sigma in _SPECKLE_SIGMAS_MM
    )
    anatomy_amplitude = np.nanmedian(np.abs(medium - coarse))
    return (
        float(np.nanmedian(np.abs(image.data[inside] - fine)) / anatomy_amplitude)
        if anatomy_amplitude
        else 0.0
    )


def subtract_background(volume: Volume) -> Volume:
    """Return `volume` with its background at 0 and its foreground positive.

    The background is the corners' median if over a tenth of the volume has that value, and
    otherwise the minimum. The minimum alone would be wrong after cubic resampling, which
    undershoots, or z-scoring, which puts the background within the foreground's range.
    """
    data, finite = volume.data, _compute_finite_mask(volume.data)
    minimum = data.min(where=finite, initial=data.max(where=finite, initial=0))
    background = np.median(data[np.ix_(*[[0, -1]] * 3)].astype(np.float64))
    sparse = data[::3, ::3, ::3]
    if minimum < background < np.inf and len(offsets := sparse[np.isfinite(sparse)] - background):
        is_background = np.abs(offsets) <= _BACKGROUND_TOLERANCE * np.percentile(
            np.abs(offsets), 99
        )
        if _MIN_BACKGROUND_FRACTION < is_background.mean() < 1:
            return volume.with_data(_shift_foreground(data - background, offsets[~is_background]))
    return volume if minimum == 0 else volume.with_data(volume.subtract_level(minimum))


def _shift_foreground(offsets: Array, foreground: Array) -> Array:
    """Map `offsets` from the background to values from 0, given a `foreground` sample of them."""
    tolerance = _RINGING_TOLERANCE * np.median(np.abs(foreground))
    if np.mean(foreground < -tolerance) < _MIN_NEGATIVE_FRACTION:
        return np.where(offsets <= tolerance, 0, offsets).astype(np.float32)
    intensities = np.maximum(
        offsets - np.percentile(foreground, _FLOOR_PERCENTILE), tolerance / 100
    )
    return np.where(fill_holes_along_axes(np.abs(offsets) > tolerance), intensities, 0).astype(
        np.float32
    )


def _compute_finite_mask(data: Array) -> Array | np.bool:
    return np.isfinite(data) if data.dtype.kind == "f" else np.True_


def _extract_sweep(ultrasound: Volume) -> tuple[Volume, Volume]:
    """Return the cropped, downsampled and scaled image of the sweep, and its mask."""
    foreground = ultrasound.with_data(_compute_finite_mask(ultrasound.data) & (ultrasound.data > 0))
    if not foreground.data.any():
        raise InputError("the ultrasound is constant or empty")
    box = foreground.find_bounding_box()
    image = downsample_volume(ultrasound.crop_to_box(box), FINEST_SPACING_MM).to_ras_layout()
    coverage = downsample_volume(foreground.crop_to_box(box), FINEST_SPACING_MM).to_ras_layout()
    mask = compute_field_of_view(coverage.with_data(coverage.data > 0.5))
    if not (mask := mask & np.isfinite(image.data)).any():
        raise InputError("the ultrasound holds only scattered voxels")
    low, high = np.percentile(image.data[mask][::_RANGE_STRIDE], _RANGE_PERCENTILES)
    if high <= low:
        raise InputError("the ultrasound is constant inside its sweep")
    scaled = np.clip((image.data - low) / (high - low), -low / (high - low), _MAX_SCALED_INTENSITY)
    return image.with_data(np.where(mask, scaled, np.nan).astype(np.float32)), image.with_data(mask)


def _sample_extent_points(mask: Volume) -> Array:
    sparse = mask.crop_to_box((slice(None, None, 2),) * 3)
    return (
        sparse.grid.to_world(np.argwhere(sparse.data)) if sparse.data.any() else mask.grid.corners
    )


def _find_anechoic_regions(echoes: Volume, inside: Array) -> Volume:
    """Return the dilated mask of regions much darker than their surroundings.

    Gradual attenuation is not included, since it has no edge that could be mismatched.
    """
    intensities = echoes.data
    reference = np.percentile(intensities[inside], _REFERENCE_PERCENTILE)
    local_mean = gaussian_filter_voxels(intensities, _LOCAL_SIGMA_VOXELS) / np.maximum(
        gaussian_filter_voxels(inside, _LOCAL_SIGMA_VOXELS), 1e-3
    )
    # Capped, so that a bright tumour doesn't make its neighbours look dark.
    regional_mean = gaussian_filter_voxels(
        np.minimum(intensities, reference), _REGIONAL_SIGMA_VOXELS
    ) / np.maximum(gaussian_filter_voxels(inside, _REGIONAL_SIGMA_VOXELS), 1e-3)
    anechoic = echoes.with_data(
        inside
        & (
            local_mean
            < np.maximum(_MAX_REGIONAL_RATIO * regional_mean, _MAX_REFERENCE_RATIO * reference)
        )
    )
    return dilate_mask(
        erode_mask(anechoic, _ANECHOIC_OPENING_MM), _ANECHOIC_OPENING_MM + _ANECHOIC_MARGIN_MM
    )
