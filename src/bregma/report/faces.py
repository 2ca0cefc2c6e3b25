"""Defacing of the scans in a report by morphological opening of the head mask.

No face is detected, so the result doesn't depend on pose or contrast. The visible region is the
opening of the head by a large ball, eroded to stay below the skin. The ball is too large to enter
the nose, lips or ears, and the region's surface has no anatomical detail.
"""

from dataclasses import dataclass

import numpy as np

from bregma.compute import Array
from bregma.geometry import Volume, sample_volume
from bregma.geometry.filters import downsample_volume, gaussian_filter_mm, gaussian_filter_voxels
from bregma.geometry.morphology import compute_distance_map, dilate_mask, erode_mask
from bregma.measure.brain_volume import is_whole_brain_volume
from bregma.measure.head_mask import fill_head_mask, segment_tissue
from bregma.measure.shape import extract_boundary

# The limits in this module are heuristic unless their comment names a calibration.
SKIN_DEPTH_MM = 8.0
_MIN_BRAIN_DEPTH_MM = 5.0
_SPACING_MM = 2.5
_MAX_HEAD_DEPTH_MM = 115.0
_MAX_HEAD_VOLUME_ML = 9000
_MAX_LOCAL_EXTENT_MM = 150.0
_MAX_LOCAL_VOLUME_ML = 700
_SKULL_SEARCH_LAYERS = 7
# Set on 7 real adult scans, skull-stripped and with the whole head scaled to an infant's size.
_MIN_SKULL_CONTRAST = 0.1
_DESPECKLE_SIGMA_VOXELS = 1.5
_MIN_NEIGHBOURHOOD_FRACTION = 0.2
# The large ball's radius relative to the head's greatest depth, and the small ball's to the large.
_LARGE_RADIUS_FRACTION = 0.65
_SMALL_RADIUS_FRACTION = 0.6
_POLE_MARGIN_MM = 10
# A brain mask is trusted if these fractions of it are inside the head and already visible.
_MIN_INSIDE_HEAD_FRACTION = 0.995
_MIN_VISIBLE_FRACTION = 0.9
_BRAIN_DILATION_MM = 5
_BRAIN_OPENING_MM = 15
# A skull-stripped brain has such semi-axes, few dark voxels and few voxels on the grid's boundary.
_BRAIN_RADIUS_RANGE_MM = (45, 105)
_MAX_CAVITY_FRACTION = 0.08
_MAX_TRUNCATED_FRACTION = 0.005


@dataclass(frozen=True, eq=False)
class DefacingMasks:
    """Masks on a coarse grid: `visible` is 1 where a scan may be shown, and `head` excludes air."""

    visible: Volume
    head: Volume


def compute_defacing_masks(scan: Volume, *, local: bool = False) -> DefacingMasks:
    """Compute the visible region from `scan` alone, independently of any registration or mask.

    A `local` scan is expected to cover only a craniotomy, and is fully visible if it is that small.
    """
    coarse = downsample_volume(scan, _SPACING_MM)
    tissue, has_constant_background = segment_tissue(coarse)
    density = gaussian_filter_voxels(tissue, _DESPECKLE_SIGMA_VOXELS)
    head = coarse.with_data(fill_head_mask(tissue & (density > _MIN_NEIGHBOURHOOD_FRACTION)))
    if local and _is_local_scan(head):
        return DefacingMasks(head.with_data(np.ones(head.grid.shape, np.float32)), head)
    if (
        has_constant_background
        and _is_skull_stripped(head, tissue)
        and not _has_skull_layer(coarse, head)
    ):
        return DefacingMasks(_smooth_mask(dilate_mask(head, 2 * _SPACING_MM)), head)
    depth = compute_distance_map(head.with_data(~head.data))
    if (head.grid.spacing * head.grid.shape).max() < _MAX_LOCAL_EXTENT_MM:
        depth = np.minimum(depth, _MAX_LOCAL_EXTENT_MM / 2)
    # An implausibly large head means that air was classified as tissue, so everything is hidden.
    if depth.max() > _MAX_HEAD_DEPTH_MM or head.compute_mask_ml() > _MAX_HEAD_VOLUME_ML:
        depth[:] = 0
    large_radius = max(_LARGE_RADIUS_FRACTION * float(depth.max()), 1.5 * SKIN_DEPTH_MM)
    small_radius = max(_SMALL_RADIUS_FRACTION * large_radius, 2.5 * SKIN_DEPTH_MM)
    centre_distance = compute_distance_map(head.with_data(depth >= large_radius))
    # The small ball adds the brain's poles. It could enter skin folds, so its margin is doubled.
    poles = dilate_mask(
        head.with_data(depth >= small_radius), small_radius - 2 * SKIN_DEPTH_MM
    ).data
    opened = (centre_distance <= large_radius - SKIN_DEPTH_MM) | (
        poles & (centre_distance <= large_radius + _POLE_MARGIN_MM)
    )
    return DefacingMasks(_smooth_mask(head.with_data(opened)), head)


def include_brain_mask(defacing: DefacingMasks, mask: Volume) -> DefacingMasks:
    """Extend the visible region to brain tissue near the air, as in a previously defaced scan.

    `mask` may be wrong, so it is used only if it has a brain's volume, lies within the head and is
    mostly visible already. Its thin parts and those near the skin are excluded.
    """
    visible, head = defacing.visible, defacing.head
    brain = visible.with_data(sample_volume(mask.as_mask(), visible.grid.compute_points()) > 0.5)
    if not is_whole_brain_volume(brain.compute_mask_ml()):
        return defacing
    if (
        head.data[brain.data].mean() < _MIN_INSIDE_HEAD_FRACTION
        or (visible.data[brain.data] > 0.5).mean() < _MIN_VISIBLE_FRACTION
    ):
        return defacing
    candidate = visible.with_data(
        dilate_mask(brain, _BRAIN_DILATION_MM).data & erode_mask(head, _MIN_BRAIN_DEPTH_MM).data
    )
    opened = dilate_mask(erode_mask(candidate, _BRAIN_OPENING_MM), _BRAIN_OPENING_MM)
    extended = np.maximum(visible.data, _smooth_mask(opened).data)
    return DefacingMasks(visible.with_data(extended), head)


def _smooth_mask(mask: Volume) -> Volume:
    return gaussian_filter_mm(mask, _SPACING_MM)


def _compute_principal_radii(head: Volume) -> Array:
    """Return the ascending semi-axes in mm of the ellipsoid with the second moments of `head`."""
    points = head.grid.to_world(np.argwhere(head.data))
    return np.asarray(np.sqrt(5 * np.abs(np.linalg.eigvalsh(np.cov(points.T, bias=True)))))


def _is_local_scan(head: Volume) -> bool:
    return bool(
        0 < head.compute_mask_ml() < _MAX_LOCAL_VOLUME_ML
        and _compute_principal_radii(head)[2] < _MAX_LOCAL_EXTENT_MM / 2
    )


def _is_skull_stripped(head: Volume, tissue: Array) -> bool:
    """Return whether `head` is brain-sized, has no skull or sinus, and is not a slab or a crop."""
    if not is_whole_brain_volume(head.compute_mask_ml()):
        return False
    voxel_count, radii = np.count_nonzero(head.data), _compute_principal_radii(head)
    is_truncated = head.data & extract_boundary(np.ones_like(head.data))
    return bool(
        radii[0] > _BRAIN_RADIUS_RANGE_MM[0]
        and radii[2] < _BRAIN_RADIUS_RANGE_MM[1]
        and np.count_nonzero(head.data & ~tissue) < _MAX_CAVITY_FRACTION * voxel_count
        and np.count_nonzero(is_truncated) < _MAX_TRUNCATED_FRACTION * voxel_count
    )


def _has_skull_layer(scan: Volume, head: Volume) -> bool:
    """Return whether a layer below the outline is darker than both an outer and an inner one.

    An infant's head has the volume of an adult's brain, and a skull too thin to pass for air.
    """
    layers = np.rint(compute_distance_map(head.with_data(~head.data)) / _SPACING_MM)
    layers[~np.isfinite(scan.data)] = 0
    samples = (scan.data[layers == index] for index in range(1, _SKULL_SEARCH_LAYERS + 1))
    profile = np.array([np.median(values) for values in samples if values.size])
    outer, inner = np.maximum.accumulate(profile), np.maximum.accumulate(profile[::-1])[::-1]
    return bool((np.minimum(outer, inner) - profile).max() > _MIN_SKULL_CONTRAST * np.ptp(profile))
