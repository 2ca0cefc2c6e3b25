"""Normalised mutual information (NMI) of a batch of linear poses, with analytic gradients.

References:
    Studholme et al., An overlap invariant entropy measure of 3D medical image alignment, Pattern
    Recognition, 1999.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bregma.compute import Array, inlined, kernel, parallel_for
from bregma.geometry import Volume, sample_volume
from bregma.geometry.interpolate import is_finite, is_inside, sample_trilinear, transform_point

_MIN_SAMPLE_COUNT = 16  # Heuristic. A pose with fewer samples in the overlap scores 0.


@dataclass(frozen=True)
class PoseScores:
    """For k poses: NMI, its (k, 4, 4) gradient, and mutual information in nats per sample.

    Samples outside the overlap add nothing to `information`. Unlike NMI it therefore can't increase
    as the overlap shrinks, and it can rank poses that are far apart.
    """

    nmi: Array
    gradient: Array
    information: Array


class MutualInformation:
    """The NMI between the source's intensities at (n, 3) points and the transformed target."""

    def __init__(
        self,
        source: Volume,
        target: Volume,
        points: Array,
        bin_count: int,
        max_intensities: tuple[float, float],
    ) -> None:
        values = sample_volume(source, points, fill=np.nan)
        is_finite = np.isfinite(values)
        self.points = np.ascontiguousarray(points[is_finite], dtype=np.float32)
        self._source_bins = np.minimum(
            values[is_finite] * (bin_count / max_intensities[0]), bin_count - 1
        ).astype(np.uint8)
        self._target, self._bin_count, self._scale = (
            target,
            bin_count,
            (bin_count - 1) / max_intensities[1],
        )
        self._to_index = target.grid.inverse_affine

    def __call__(self, poses: Array) -> PoseScores:
        """Score (k, 4, 4) `poses`, which map the sample points to the target's world space."""
        values, gradients = np.zeros((len(poses), 2)), np.zeros((len(poses), 4, 4))
        samples = (self.points, self._source_bins, self._target.data, self._bin_count, self._scale)
        parallel_for(_score_poses, len(poses), self._to_index @ poses, *samples, values, gradients)
        return PoseScores(values[:, 0], self._to_index.T @ gradients, values[:, 1])

    def compute_similarity(self, poses: Array) -> tuple[Array, Array]:
        """Return the NMI of `poses` and its gradient, for the optimiser."""
        scores = self(poses)
        return scores.nmi, scores.gradient


@inlined
def _compute_entropy(counts: Array, total: float, logs: Array) -> float:
    """Return the entropy of the flat histogram `counts`, and store log-probabilities in `logs`."""
    entropy = 0.0
    for n in range(len(counts)):
        logs[n] = np.log(np.float32(counts[n] / total + 1e-7))
        entropy -= counts[n] / total * logs[n]
    return entropy


@kernel
def _score_poses(
    start: int,
    stop: int,
    to_index: Array,
    points: Array,
    source_bins: Array,
    target: Array,
    bin_count: int,
    scale: float,
    values: Array,
    gradients: Array,
) -> None:
    """Fill `values` and `gradients` from joint histograms with a quadratic B-spline window."""
    width = bin_count + 2
    joint, row_totals, column_totals = (
        np.empty(bin_count * width),
        np.empty(bin_count),
        np.empty(width),
    )
    joint_logs, column_logs = np.empty(bin_count * width), np.empty(width)
    # Per sample: its first histogram cell, and its bin offset, image gradient and position.
    cells, cache = np.empty(len(points), np.uint32), np.empty((len(points), 7), np.float32)
    one, two = np.uint32(1), np.uint32(2)
    for pose in range(start, stop):
        for cell in range(len(joint)):
            joint[cell] = 0
        matrix = to_index[pose]
        count: Any = np.uintp(0)
        for n in range(len(points)):
            px, py, pz = points[n, 0], points[n, 1], points[n, 2]
            x, y, z = transform_point(matrix, px, py, pz)
            if not is_inside(target, x, y, z):
                continue
            value, dx, dy, dz = sample_trilinear(target, x, y, z)
            if not is_finite(value):
                continue
            is_unclipped = value * scale < bin_count - 1
            position = min(value * scale, bin_count - 1) + 0.5
            t = position - int(position)
            first = np.uint32(source_bins[n] * width + int(position))
            joint[first] += 0.5 * (1 - t) * (1 - t)
            joint[first + one] += 0.5 + t * (1 - t)
            joint[first + two] += 0.5 * t * t
            cells[count], cache[count, 0] = first, t
            cache[count, 1], cache[count, 2], cache[count, 3] = (
                dx * is_unclipped,
                dy * is_unclipped,
                dz * is_unclipped,
            )
            cache[count, 4], cache[count, 5], cache[count, 6] = px, py, pz
            count += np.uintp(1)
        if count < _MIN_SAMPLE_COUNT:
            continue

        for column in range(width):
            column_totals[column] = 0
        for row in range(bin_count):
            row_totals[row] = 0
            for column in range(width):
                row_totals[row] += joint[row * width + column]
                column_totals[column] += joint[row * width + column]
        marginal_entropy = _compute_entropy(row_totals, count, joint_logs) + _compute_entropy(
            column_totals, count, column_logs
        )
        joint_entropy = _compute_entropy(joint, count, joint_logs)
        nmi = marginal_entropy / joint_entropy
        values[pose, 0], values[pose, 1] = (
            nmi,
            (marginal_entropy - joint_entropy) * count / len(points),
        )

        # Reuse the histogram for the derivative of NMI with respect to each cell.
        for row in range(bin_count):
            for column in range(width):
                derivative = nmi * joint_logs[row * width + column] - column_logs[column]
                joint[row * width + column] = derivative * scale / (joint_entropy * count)
        for axis in range(3):
            gradient_x = gradient_y = gradient_z = gradient_shift = 0.0
            for n in range(count):
                if axis == 0:
                    first, t = cells[n], cache[n, 0]
                    middle = joint[first + one]
                    cache[n, 0] = (middle - joint[first]) * (1 - t) + (
                        joint[first + two] - middle
                    ) * t
                sample_gradient = np.float64(cache[n, 0]) * cache[n, axis + 1]
                gradient_x, gradient_y = (
                    gradient_x + sample_gradient * cache[n, 4],
                    gradient_y + sample_gradient * cache[n, 5],
                )
                gradient_z, gradient_shift = (
                    gradient_z + sample_gradient * cache[n, 6],
                    gradient_shift + sample_gradient,
                )
            gradients[pose, axis, 0], gradients[pose, axis, 1] = gradient_x, gradient_y
            gradients[pose, axis, 2], gradients[pose, axis, 3] = gradient_z, gradient_shift
