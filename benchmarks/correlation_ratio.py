"""The correlation ratio (FLIRT's default), which replaces mutual information in the ablation."""

import numpy as np

from bregma.compute import kernel, parallel_for
from bregma.geometry.interpolate import is_finite, is_inside, sample_trilinear, transform_point
from bregma.registration.mutual_information import MutualInformation, PoseScores


class CorrelationRatio(MutualInformation):
    def __call__(self, poses):
        values, gradients = np.zeros((len(poses), 2)), np.zeros((len(poses), 4, 4))
        samples = (self.points, self._source_bins, self._target.data, self._bin_count)
        parallel_for(
            _compute_correlation_ratios,
            len(poses),
            self._to_index @ poses,
            *samples,
            values,
            gradients,
        )
        return PoseScores(values[:, 0], self._to_index.T @ gradients, values[:, 1])


@kernel
def _compute_correlation_ratios(
    start, stop, to_index, points, rows, target, bins, values, gradients
):
    samples_and_gradients = np.empty((len(points), 4))
    for pose in range(start, stop):
        counts, sums, squares = np.zeros(bins), np.zeros(bins), 0.0
        for n in range(len(points)):
            x, y, z = transform_point(to_index[pose], points[n, 0], points[n, 1], points[n, 2])
            (
                samples_and_gradients[n, 0],
                samples_and_gradients[n, 1],
                samples_and_gradients[n, 2],
                samples_and_gradients[n, 3],
            ) = sample_trilinear(target, x, y, z)
            if is_inside(target, x, y, z) and is_finite(samples_and_gradients[n, 0]):
                counts[rows[n]] += 1
                sums[rows[n]] += samples_and_gradients[n, 0]
                squares += samples_and_gradients[n, 0] ** 2
            else:
                samples_and_gradients[n, 0] = np.nan
        if counts.sum() < 16:
            continue
        means, mean = sums / np.maximum(counts, 1), sums.sum() / counts.sum()
        total = squares - mean * sums.sum() + 1e-9
        ratio = (counts * (means - mean) ** 2).sum() / total
        values[pose, 0], values[pose, 1] = ratio, ratio * counts.sum() / len(points)
        for n in range(len(points)):
            if is_finite(samples_and_gradients[n, 0]):
                derivative = (
                    2
                    * (means[rows[n]] - mean - ratio * (samples_and_gradients[n, 0] - mean))
                    / total
                )
                for axis in range(3):
                    gradients[pose, axis, 3] += derivative * samples_and_gradients[n, axis + 1]
                    for column in range(3):
                        gradients[pose, axis, column] += (
                            derivative * samples_and_gradients[n, axis + 1] * points[n, column]
                        )
