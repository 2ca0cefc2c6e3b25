"""The inflated domain: the cortex as a stack of offset surfaces, which separates sulcal banks.

A point near the cortex has barycentric coordinates on the white surface and a height above it in
mm, negative in the white matter. An inflated image is an array of (vertices, heights).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bregma.compute import Array
from bregma.geometry import Grid, Mesh, Volume, sample_volume
from bregma.geometry.filters import gaussian_filter_voxels
from bregma.geometry.meshes.closest import BarycentricCoordinates, ClosestPointLocator
from bregma.geometry.meshes.shape import (
    VertexAdjacency,
    compute_dot_products,
    compute_norms,
    compute_vertex_normals,
)
from bregma.geometry.morphology import compute_feature_transform

MAX_HEIGHT_MM = 8
HEIGHTS = np.arange(-MAX_HEIGHT_MM, MAX_HEIGHT_MM + 1.0)
# Heuristic: the smoothing of the distance map, and the gradient norm below which steps shorten.
_DISTANCE_SIGMA_VOXELS = 0.5
_MIN_GRADIENT_NORM = 0.8


@dataclass(frozen=True, eq=False)
class NarrowBand:
    """The flat indices of voxels near a white surface, with closest points and signed heights."""

    voxels: Array
    coordinates: BarycentricCoordinates
    heights: Array

    def select_voxels(self, selection: Array) -> "NarrowBand":
        """Return the part of the band that `selection`, a mask or indices, selects."""
        coordinates = BarycentricCoordinates(
            self.coordinates.corners[selection], self.coordinates.weights[selection]
        )
        return NarrowBand(self.voxels[selection], coordinates, self.heights[selection])

    def deflate_image(self, inflated: Array, heights: Array = HEIGHTS) -> Array:
        """Sample a (vertices, heights, ...) image at each voxel; `heights` is evenly spaced."""
        level = np.clip(
            (self.heights - heights[0]) / (heights[1] - heights[0]), 0, len(heights) - 1
        )
        lower_index = np.minimum(level.astype(np.int32), len(heights) - 2)[:, None]
        fraction = (level[:, None] - lower_index).astype(np.float32)
        rows, weights = (
            self.coordinates.corners * len(heights) + lower_index,
            self.coordinates.weights,
        )
        flat = inflated.reshape(-1, *inflated.shape[2:])
        lower, upper = (
            BarycentricCoordinates(rows, weights * (1 - fraction)),
            BarycentricCoordinates(rows + 1, weights * fraction),
        )
        return np.asarray(lower.interpolate_values(flat) + upper.interpolate_values(flat))


class Inflation:
    """The mapping between a grid of about 1 mm and the inflated domain of one white surface."""

    def __init__(self, white: Mesh, grid: Grid) -> None:
        self.white, self.grid = white, grid
        self.neighbours, self._normals = VertexAdjacency(white), compute_vertex_normals(white)
        indices = grid.round_indices(grid.to_index(white.vertices))
        low = np.maximum(indices.min(axis=0) - MAX_HEIGHT_MM - 1, 0)
        self._box = tuple(map(slice, low, indices.max(axis=0) + MAX_HEIGHT_MM + 2))
        vertex_indices = np.full(grid.crop_to_box(self._box).shape, -1, np.int32)
        vertex_indices[tuple((indices - low).T)] = np.arange(len(indices))
        distance, source = compute_feature_transform(vertex_indices >= 0, grid.spacing)
        in_band = distance <= MAX_HEIGHT_MM + 0.5

        voxels = np.argwhere(in_band) + low
        points = grid.to_world(voxels)
        coordinates = ClosestPointLocator(white)(points, vertex_indices.ravel()[source[in_band]])
        offsets = points - coordinates.interpolate_values(white.vertices)
        heights = np.copysign(
            compute_norms(offsets),
            compute_dot_products(offsets, coordinates.interpolate_values(self._normals)),
        )
        self.band = NarrowBand(
            np.ravel_multi_index(tuple(voxels.T), grid.shape),
            coordinates,
            heights.astype(np.float32),
        )

    @cached_property
    def shells(self) -> Array:
        """The (vertices, HEIGHTS, 3) points that follow the gradient of the signed distance.

        The gradient vanishes midway between two sulcal banks, so no shell reaches the opposite one.
        """
        distance = np.full(self.grid.shape, MAX_HEIGHT_MM + 1, np.float32)
        distance.flat[self.band.voxels] = np.abs(self.band.heights)
        distance_map = Volume(distance, self.grid).crop_to_box(self._box)
        gradients = [
            distance_map.with_data(gradient)
            for gradient in np.gradient(
                gaussian_filter_voxels(distance_map.data, _DISTANCE_SIGMA_VOXELS)
            )
        ]
        to_world = self.grid.inverse_affine[:3, :3].astype(np.float32)
        start = self.white.vertices.astype(np.float32)
        shells = np.repeat(start[:, None], len(HEIGHTS), axis=1)
        for sign in (-1, 1):
            # The unsigned distance has no gradient on the surface itself.
            step = (sign * self._normals).astype(np.float32)
            for layer in range(1, MAX_HEIGHT_MM + 1):
                points = shells[:, MAX_HEIGHT_MM + sign * (layer - 1)]
                if layer > 1:
                    step = (
                        np.stack(
                            [sample_volume(gradient, points) for gradient in gradients], axis=1
                        )
                        @ to_world
                    )
                    step /= np.maximum(compute_norms(step), _MIN_GRADIENT_NORM)[:, None]
                shells[:, MAX_HEIGHT_MM + sign * layer] = (
                    points + self.neighbours.average_neighbours(step)
                )
        return shells

    def inflate(self, image: Volume) -> Array:
        """Resample an image into the inflated domain.

        Args:
            image: An image in the same space as the white surface.

        Returns:
            A (vertices, heights) array, for heights from -8 to 8 mm in steps of 1 mm.
        """
        return sample_volume(image, self.shells)

    def smooth(self, image: Volume, sigma: float) -> Array:
        """Smooth an image parallel to the white surface, without mixing the banks of a sulcus.

        Args:
            image: An image in the same space as the white surface.
            sigma: The Gaussian's standard deviation along the surface, in mm.

        Returns:
            One value for each flat voxel index in `band.voxels`.
        """
        return self.band.deflate_image(self.neighbours.smooth_values(self.inflate(image), sigma))


def partition_bands(inflations: list[Inflation]) -> list[NarrowBand]:
    """Return disjoint bands, assigning each shared voxel to the one in which its height is less."""
    min_heights = np.full(inflations[0].grid.size, np.inf, np.float32)
    bands = [inflation.band for inflation in inflations]
    for band in bands:
        min_heights[band.voxels] = np.minimum(min_heights[band.voxels], band.heights)
    return [band.select_voxels(band.heights == min_heights[band.voxels]) for band in bands]
