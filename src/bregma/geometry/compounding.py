"""Freehand 3D ultrasound: compound tracked 2D frames into a volume."""

import numpy as np
from scipy import ndimage

from bregma.compute import Array, kernel
from bregma.errors import InputError
from bregma.geometry.grid import Grid
from bregma.geometry.morphology import fill_holes_along_axes
from bregma.geometry.volume import Volume

MAX_FRAME_COUNT = 20_000
_MAX_OUTPUT_VOXELS = 150_000_000  # A cube of 265 mm; `intraop` accepts 260 mm.
_MAX_EXTENT_MM = 1000.0  # Heuristic: only a damaged pose lies this far from the others.
_MIN_SPACING_MM = 0.5  # The finest grid that `intraop` computes on.
_MAX_GAP_MM, _MAX_GAP_VOXELS = 5.0, 4  # About twice a probe's elevational beam width.
_INTERPOLATED_WEIGHT = 0.05  # Acquired frames dominate wherever there are any.
_STACK_TOLERANCE_MM = 0.01  # Frames this close to a regular stack are not resampled. Heuristic.
_MIN_IMAGED_FRACTION = 0.99  # A block must lie wholly within the fan, up to rounding.


def compound_frames(frames: Array, poses: Array) -> Volume:
    """Reconstruct (n, rows, columns) frames, whose (n, 4, 4) poses map (column, row, 0) to mm.

    Pixels are distributed trilinearly. Gaps between consecutive frames are filled by linear
    interpolation of their poses and values. Voxels that no frame reaches get the minimum value.
    """
    frame_count, row_count, column_count = frames.shape
    if not 2 <= frame_count <= MAX_FRAME_COUNT:
        raise InputError(
            f"expected 2 to {MAX_FRAME_COUNT:,} valid tracked 2D frames, received {frame_count}"
        )
    planes = poses[:, :3][:, :, [0, 1, 3]]
    pixel_corners = [[x, y, 1] for x in (0, column_count - 1) for y in (0, row_count - 1)]
    corners = np.einsum("nij,cj->nci", planes, pixel_corners)
    pixel_mm = np.median(np.linalg.norm(planes[:, :, :2], axis=1), axis=0)
    spacing = max(_MIN_SPACING_MM, float(pixel_mm.max()))
    column_step, row_step = planes[frame_count // 2, :, :2].T
    normal = np.cross(column_step, row_step)
    normal /= np.linalg.norm(normal)
    if not (extent := np.ptp(corners @ normal)) >= spacing:
        raise InputError(f"the frames' poses span {extent:.2g} mm, so the probe was not tracked")

    step = (corners[-1, 0] - corners[0, 0]) / (frame_count - 1)
    regular_corners = corners[0] + np.arange(frame_count)[:, None, None] * step
    if np.abs(corners - regular_corners).max() < _STACK_TOLERANCE_MM:
        affine = poses[0].copy()
        affine[:3, 2] = step
        return Volume(frames.T, Grid(frames.shape[::-1], affine))

    axes = np.column_stack([column_step, row_step, normal])
    grid = Grid.from_points(corners.reshape(-1, 3), spacing, spacing, axes)
    if grid.size > _MAX_OUTPUT_VOXELS or max(grid.shape) * spacing > _MAX_EXTENT_MM:
        raise InputError(
            f"the frames' poses span {np.ptp(corners, axis=(0, 1)).max():.4g} mm, which exceeds "
            f"the limit of {_MAX_OUTPUT_VOXELS:,} voxels or {_MAX_EXTENT_MM:.0f} mm. "
            "Check the tracking and the calibration"
        )
    gaps = np.linalg.norm(np.diff(corners, axis=0), axis=2).max(axis=1)
    max_gap = max(_MAX_GAP_MM, _MAX_GAP_VOXELS * spacing)
    step_counts = np.where(gaps <= max_gap, np.ceil(gaps / spacing), 0).astype(int)
    block_shape = np.clip(np.rint(spacing / pixel_mm), 1, (column_count, row_count)).astype(int)
    data = _accumulate_frames(frames, planes, grid, block_shape, step_counts)
    notes = [f"It was reconstructed from {frame_count} tracked frames, at {spacing:.2g} mm."]
    if gap_count := np.count_nonzero(gaps > max_gap):
        notes.append(f"{gap_count} gaps of over {max_gap:.0f} mm between frames were not filled.")
    return Volume(data, grid, tuple(notes))


def _accumulate_frames(
    frames: Array, planes: Array, grid: Grid, block_shape: Array, step_counts: Array
) -> Array:
    """Return the weighted mean of the frames, each averaged over blocks of pixels first."""
    width, height = map(int, block_shape)
    block_to_pixel = np.diag([width, height, 1.0])
    block_to_pixel[:2, 2] = (block_shape - 1) / 2
    block_to_voxel = grid.inverse_affine[:3, :3] @ planes @ block_to_pixel
    block_to_voxel[:, :, 2] += grid.inverse_affine[:3, 3]
    # Pixels outside the fan must not darken tissue that another frame covers.
    background = np.nanmin(frames)
    is_imaged = (np.fmax.reduce(frames) > background).astype(frames.dtype)
    mask = _average_blocks(is_imaged, 0.0, width, height)[..., 1] > _MIN_IMAGED_FRACTION

    sums = np.zeros((*grid.shape, 3), np.float32)
    previous = np.empty(0)
    for index, frame in enumerate(frames):
        current = _average_blocks(frame, float(background), width, height)
        _splat_frame(current, mask, block_to_voxel[index], 1.0, sums)
        step_count = int(step_counts[index - 1]) if index else 0
        for fraction in (step / step_count for step in range(1, step_count)):
            matrix = (1 - fraction) * block_to_voxel[index - 1] + fraction * block_to_voxel[index]
            values = (1 - fraction) * previous + fraction * current
            _splat_frame(values, mask, matrix, _INTERPOLATED_WEIGHT, sums)
        previous = current
    # A voxel is foreground by majority, since a blend would line the sweep with a dark rim.
    data = np.full(grid.shape, background, np.float32)
    np.divide(sums[..., 0], sums[..., 1], out=data, where=sums[..., 1] > sums[..., 2] / 2)
    data = _sharpen_edge(data, background)
    return data if frames.dtype.kind == "f" else np.rint(data, out=data).astype(frames.dtype)


def _sharpen_edge(data: Array, background: float) -> Array:
    """Undo the blending of the sweep's edge with the background, as scan conversion causes it.

    The edge is cut at half the interior's level, and what remains of it is raised to that level.
    """
    for is_cut in (True, False):
        is_foreground = data > background
        edge = is_foreground & ndimage.binary_dilation(~fill_holes_along_axes(is_foreground))
        indices = np.argwhere(edge)
        total, count = np.zeros((2, len(indices)))
        interior = np.pad(is_foreground & ~edge, 1)
        for offset in np.ndindex(3, 3, 3):
            is_interior = interior[tuple((indices + offset).T)]
            total[is_interior] += data[tuple((indices[is_interior] + offset - 1).T)]
            count += is_interior
        values = data[edge]
        level = np.divide(total, count, out=values.astype(float), where=count > 0)
        if is_cut:
            data[edge] = np.where(values < (level + background) / 2, background, values)
        else:
            data[edge] = np.maximum(values, level)
    return data


@kernel
def _average_blocks(frame: Array, background: float, width: int, height: int) -> Array:
    """Return each block's foreground sum and foreground count, both divided by its size."""
    means = np.zeros((frame.shape[0] // height, frame.shape[1] // width, 2), np.float32)
    for row in range(means.shape[0] * height):
        for column in range(means.shape[1]):
            total = 0.0
            count = 0.0
            for offset in range(width):
                value = np.float32(frame[row, column * width + offset])
                total += float(value) if value > background else 0.0
                count += value > background
            block_row, pixel_count = row // height, width * height
            means[block_row, column, 0] += total / pixel_count
            means[block_row, column, 1] += count / pixel_count
    return means


@kernel
def _splat_frame(values: Array, mask: Array, matrix: Array, weight: float, sums: Array) -> None:
    """Add weighted values and weights to `sums`, whose grid has a margin of one voxel."""
    for row in range(values.shape[0]):
        for column in range(values.shape[1]):
            if not mask[row, column]:
                continue
            x = matrix[0, 0] * column + matrix[0, 1] * row + matrix[0, 2]
            y = matrix[1, 0] * column + matrix[1, 1] * row + matrix[1, 2]
            z = matrix[2, 0] * column + matrix[2, 1] * row + matrix[2, 2]
            i, j, k = int(x), int(y), int(z)
            for a in range(i, i + 2):
                for b in range(j, j + 2):
                    line_weight = weight * (1 - abs(x - a)) * (1 - abs(y - b))
                    for c in range(k, k + 2):
                        voxel_weight = line_weight * (1 - abs(z - c))
                        sums[a, b, c, 0] += voxel_weight * values[row, column, 0]
                        sums[a, b, c, 1] += voxel_weight * values[row, column, 1]
                        sums[a, b, c, 2] += voxel_weight
