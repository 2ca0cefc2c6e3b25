"""A DICOM series as a volume: classic slices, enhanced multi-frame files, or a segmentation."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from bregma.compute import Array
from bregma.errors import InputError
from bregma.geometry import Grid, Volume
from bregma.io import voxels
from bregma.io.dicom.decoding import decode_frames
from bregma.io.dicom.frames import Frame, compute_normal, get_frame_count
from bregma.io.dicom.provenance import compute_series_provenance
from bregma.io.dicom.series import MAX_FILES, Series, find_series

_POSITION_TOLERANCE_MM = 0.02  # Some writers round positions to two decimals.
_SPACING_TOLERANCE = 0.05  # Heuristic, as a fraction of the slice spacing.
_MAX_EDGE_DEVIATION_MM = 5 * _POSITION_TOLERANCE_MM  # Heuristic, at the far edge of a slice.
_MISSING_SLICE_RATIO = 1.5  # Midway between a regular gap and that of one missing slice.


def read_volume(path: Path) -> Volume:
    """Read a series, with its axes along the rows, down the columns and through the slices."""
    series = find_series(path)
    volume = _assemble_volume(series)
    notes = (*series.notes, *volume.notes)
    return replace(volume, notes=notes, provenance=compute_series_provenance(series))


def _assemble_volume(series: Series) -> Volume:
    size = _validate_slice_size(series)
    if series.defect:
        raise InputError(series.defect)
    frames = series.list_frames()
    planes = np.array([frame.get_plane() for frame in frames])
    if (
        np.abs(planes[:, :2] - planes[0, :2]).max(axis=(0, 2)) * size
    ).max() > _MAX_EDGE_DEVIATION_MM:
        raise InputError("the slices differ in orientation or pixel spacing")
    if series.header.get("Modality") == "SEG":
        return _assemble_segmentation(series, frames, planes, size)
    if len(frames) == 1:
        raise InputError("expected a 3D image, received a single 2D slice. Specify its directory")
    order = np.argsort(planes[:, 2] @ compute_normal(planes[0]), kind="stable")
    sorted_frames, planes = [frames[n] for n in order], planes[order]
    is_uneven = _has_contiguous_uneven_slices(sorted_frames, planes)
    step = None if is_uneven else _compute_slice_step(sorted_frames, planes)
    slices = [
        voxels.apply_rescale(pixels, *frame.get_rescale())
        for frame, pixels in zip(frames, _read_pixels(series), strict=True)
    ]
    stack, notes = np.stack([slices[n] for n in order]), []
    if step is None:
        stack, step, note = _resample_slices(stack, planes)
        notes.append(note)
    data = voxels.reverse_axes(stack)
    return Volume(data, _build_grid(data.shape, planes[0], step), tuple(notes))


def _validate_slice_size(series: Series) -> tuple[int, int]:
    """Return (columns, rows), or raise InputError unless all slices are greyscale and equal."""
    for name, header in series.headers.items():
        if "Rows" not in header or "Columns" not in header:
            raise InputError(f"{name} has a truncated header")
        if header.get("SamplesPerPixel", 1) != 1 or "MOSAIC" in (header.get("ImageType") or []):
            raise InputError("expected greyscale slices, received a colour image or a mosaic")
        if (header.Columns, header.Rows) != (series.header.Columns, series.header.Rows):
            raise InputError("the slices differ in size")
    size = series.header.Columns, series.header.Rows
    slice_count = sum(map(get_frame_count, series.headers.values()))
    voxels.check_size((*size, slice_count))
    if slice_count > MAX_FILES:
        raise InputError(f"the series declares {slice_count:,} slices; the limit is {MAX_FILES:,}")
    return size


def _read_pixels(series: Series) -> Iterator[Array]:
    """Yield each frame's stored (rows, columns) values, in the order of the files."""
    for name, stored in series.read_files():
        try:
            pixels = decode_frames(stored)
        except Exception as error:  # Exception types vary by decoder.
            cause = " ".join(str(error).split())[:200]
            raise InputError(f"{name} is truncated, or can't be decoded ({cause})") from error
        if len(pixels) < get_frame_count(series.headers[name]):
            raise InputError(f"{name} is truncated after {len(pixels)} frames")
        yield from (pixels[index] for index in series.get_frame_indices(name))


def _build_grid(shape: tuple[int, ...], first_plane: Array, step: Array) -> Grid:
    affine = np.eye(4)
    affine[:3] = np.column_stack([first_plane[0], first_plane[1], step, first_plane[2]])
    return Grid(shape, voxels.LPS_FLIP @ affine)


def _compute_slice_step(frames: list[Frame], planes: Array) -> Array:
    """Return the vector between sorted slices, which is off the normal with gantry tilt."""
    positions, normal = planes[:, 2], compute_normal(planes[0])
    normal_offsets = positions @ normal
    gaps = np.diff(normal_offsets)
    if gaps[n := gaps.argmin()] < _POSITION_TOLERANCE_MM:
        raise InputError(
            f"slices {n + 1} and {n + 2} are duplicates: {frames[n].name} and {frames[n + 1].name} "
            f"both lie at {normal_offsets[n]:.2f} mm. A 4D series can't be read"
        )
    median_gap = np.quantile(gaps, 0.5, method="lower")
    if gaps[n := gaps.argmax()] > _MISSING_SLICE_RATIO * median_gap:
        raise InputError(
            f"a slice is missing: there is a gap of {gaps[n]:.2f} mm after slice {n + 1}, from "
            f"{normal_offsets[n]:.2f} to {normal_offsets[n + 1]:.2f} mm, "
            f"and {median_gap:.2f} mm elsewhere"
        )
    step = (positions[-1] - positions[0]) / len(gaps)
    errors = np.linalg.norm(positions - positions[0] - np.outer(range(len(frames)), step), axis=1)
    if errors[n := errors.argmax()] > max(_POSITION_TOLERANCE_MM, _SPACING_TOLERANCE * median_gap):
        raise InputError(f"the slices are unevenly spaced: slice {n + 1} is {errors[n]:.2f} mm off")
    normal_step = normal * (step @ normal)
    return np.asarray(
        normal_step
        if np.linalg.norm(step - normal_step) * len(gaps) < _POSITION_TOLERANCE_MM
        else step
    )


def _has_contiguous_uneven_slices(frames: list[Frame], planes: Array) -> bool:
    """Return whether the spacing varies with the slice thickness, and no slice is missing."""
    thicknesses = np.array(
        [
            frame.get_attribute("PixelMeasuresSequence", "SliceThickness") or np.nan
            for frame in frames
        ],
        float,
    )
    offsets = planes[:, 2] - planes[0, 2]
    normal_offsets = offsets @ compute_normal(planes[0])
    gaps = np.diff(normal_offsets)
    tolerance = max(_POSITION_TOLERANCE_MM, _SPACING_TOLERANCE * gaps.min())
    if not (
        gaps.min() > _POSITION_TOLERANCE_MM and np.ptp(gaps) > tolerance and np.ptp(thicknesses) > 0
    ):
        return False
    # With a tilted gantry, the positions lie on a line that is not the normal.
    residuals = offsets - np.outer(normal_offsets / normal_offsets[-1], offsets[-1])
    is_collinear = np.linalg.norm(residuals, axis=1).max() <= tolerance
    is_covered = (gaps <= np.maximum(thicknesses[:-1], thicknesses[1:]) + tolerance).all()
    # Overlapping slices can cover a missing one, so each thickness must also have one spacing.
    is_inner = thicknesses[:-1] == thicknesses[1:]
    inner_gaps, inner_thicknesses = gaps[is_inner], thicknesses[1:][is_inner]
    spreads = (np.ptp(inner_gaps[inner_thicknesses == t]) for t in np.unique(inner_thicknesses))
    return bool(is_collinear and is_covered and max(spreads, default=np.inf) <= 2 * tolerance)


def _resample_slices(stack: Array, planes: Array) -> tuple[Array, Array, str]:
    """Interpolate sorted slices to their finest spacing. Return them, the step and a note."""
    normal_offsets = (planes[:, 2] - planes[0, 2]) @ compute_normal(planes[0])
    gaps = np.diff(normal_offsets)
    # The gap between two groups of slices is arbitrary, so it counts only if it repeats.
    repeated_gaps = gaps[1:][np.abs(np.diff(gaps)) <= _POSITION_TOLERANCE_MM]
    spacing = float((repeated_gaps if repeated_gaps.size else gaps).min())
    slice_count = int((normal_offsets[-1] + _POSITION_TOLERANCE_MM) / spacing) + 1
    voxels.check_size((*stack.shape[1:], slice_count))
    indices = np.interp(
        np.arange(slice_count) * spacing, normal_offsets, np.arange(len(normal_offsets))
    )
    resampled = np.empty((slice_count, *stack.shape[1:]), np.float32)
    for target, index in zip(resampled, indices.round(4), strict=True):
        lower = min(int(index), len(stack) - 2)
        target[...] = (lower + 1 - index) * stack[lower] + (index - lower) * stack[lower + 1]
    note = (
        f"The slice spacing varies from {gaps.min():.2f} to {gaps.max():.2f} mm with the slice "
        f"thickness. The series was resampled to {spacing:.2f} mm."
    )
    return resampled, (planes[-1, 2] - planes[0, 2]) * spacing / normal_offsets[-1], note


def _assemble_segmentation(
    series: Series, frames: list[Frame], planes: Array, size: tuple[int, int]
) -> Volume:
    """Return a label map of segment numbers. The file may omit empty slices."""
    normal = compute_normal(planes[0])
    first_plane = planes[(planes[:, 2] @ normal).argmin()]
    offsets = planes[:, 2] - first_plane[2]
    normal_offsets = offsets @ normal
    gaps = [gap for gap in np.diff(np.sort(normal_offsets)) if gap > _POSITION_TOLERANCE_MM]
    spacing = abs(
        frames[0].get_attribute("PixelMeasuresSequence", "SpacingBetweenSlices")
        or min(gaps, default=0)
        or frames[0].get_attribute("PixelMeasuresSequence", "SliceThickness")
    )
    slice_indices = np.rint(normal_offsets / spacing).astype(int)
    step = (
        offsets[slice_indices.argmax()] / slice_indices.max()
        if slice_indices.any()
        else normal * spacing
    )
    if np.abs(offsets - np.outer(slice_indices, step)).max() > max(
        _POSITION_TOLERANCE_MM, _SPACING_TOLERANCE * spacing
    ):
        raise InputError("the slices are unevenly spaced")
    voxels.check_size((*size, slice_indices.max() + 1))
    labels, has_overlap = np.zeros((slice_indices.max() + 1, *size[::-1]), np.uint16), False
    threshold = (series.header.get("MaximumFractionalValue") or 1) / 2
    for frame, slice_index, pixels in zip(frames, slice_indices, _read_pixels(series), strict=True):
        if series.header.get("SegmentationType") == "LABELMAP":
            labels[slice_index] = pixels
            continue
        mask = pixels > threshold
        has_overlap |= bool(labels[slice_index][mask].any())
        number = frame.get_attribute("SegmentIdentificationSequence", "ReferencedSegmentNumber")
        labels[slice_index][mask] = np.maximum(labels[slice_index][mask], number)
    data = voxels.reverse_axes(labels, voxels.select_smallest_dtype(labels))
    notes = ("Where its segments overlap, the higher number was kept.",) if has_overlap else ()
    return Volume(data, _build_grid(data.shape, first_plane, step), notes)
