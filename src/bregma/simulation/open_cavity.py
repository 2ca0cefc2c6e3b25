"""Resection cavities that are open to the surface, carved into an acquired sweep.

All ranges are heuristic, from published descriptions of intra-operative ultrasound. No real sweep
from after a resection was available to match them to.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from bregma.compute import Array
from bregma.geometry import Volume
from bregma.geometry.filters import gaussian_filter_mm
from bregma.geometry.morphology import compute_depth_map, compute_distance_map
from bregma.simulation.carving import add_shadow, compute_upstream_fraction
from bregma.simulation.noise import sample_smooth_noise, sample_speckle
from bregma.ultrasound.normalisation import NormalisedUltrasound

CavityShape = Literal["bowl", "flask", "collapsed", "lobed", "oblique"]
CavityContents = Literal["saline", "zero", "blood", "air", "haemostat"]

_RIM_MM = 3.0
_NEAR_FIELD_MM = 1.5


@dataclass(frozen=True)
class CarvedResection:
    """A sweep with a cavity, and two masks on its grid.

    `cavity` is all removed tissue, whatever fills it. `rim` is the tissue within 3 mm of it, which
    stands for residual tumour.
    """

    image: Volume
    cavity: Volume
    rim: Volume


def carve_open_cavity(
    echoes: NormalisedUltrasound,
    shape: CavityShape,
    contents: CavityContents,
    rng: np.random.Generator,
) -> CarvedResection:
    """Carve a cavity under the probe, with an echogenic wall and posterior enhancement.

    The residual rim is between 0.6 and 1.6 times as bright as the tissue that it replaces. With
    `contents` "zero", the fluid has the value of the sweep's background.
    """
    image, inside = echoes.image, echoes.inside.data
    coordinates = (image.grid.compute_points() - _find_entry_point(echoes)) @ echoes.beam_axes
    level_set = _sample_level_set(coordinates.astype(np.float32), shape, rng)
    level_set += (0.9 if shape == "collapsed" else 0.7) * sample_smooth_noise(image.grid, 3.0, rng)
    removed = image.with_data(level_set < 0)
    cavity, distance = removed.data & inside, compute_distance_map(removed)
    rim = inside & ~cavity & (distance <= _RIM_MM)

    fraction = gaussian_filter_mm(removed, rng.uniform(0.4, 0.7))
    upstream = compute_upstream_fraction(fraction, echoes.apex)
    rim_gain = 1 + rng.uniform(-0.4, 0.6) * gaussian_filter_mm(image.with_data(rim), 0.7).data
    # The wall reflects most where the beam meets it through fluid.
    wall = rng.uniform(0.4, 1.4) * (0.5 + upstream) * np.exp(-((distance / 1.3) ** 2))
    speckle = sample_speckle(image.grid, rng)
    tissue = image.data * rim_gain * (1 + rng.uniform(0.3, 1.2) * upstream) + wall * speckle
    filling = _sample_filling(image.with_data(cavity), coordinates, contents, rng) * speckle
    if rng.random() < 0.5:  # The probe's reverberation persists over fluid.
        filling = np.where(compute_depth_map(echoes.inside) <= _NEAR_FIELD_MM, image.data, filling)
    carved = image.with_data(tissue + fraction.data * (filling - tissue))
    if contents == "zero":
        carved = carved.with_data(np.where(cavity, 0, carved.data))
    if contents == "air":
        carved = _add_air_bubbles(carved, cavity, coordinates[..., 2], echoes.apex, rng)
    carved = carved.with_data(carved.data.astype(np.float32))
    return CarvedResection(carved, image.with_data(cavity), image.with_data(rim))


def _find_entry_point(echoes: NormalisedUltrasound) -> Array:
    """Return the point at which the probe's axis enters the sweep."""
    points = echoes.image.grid.to_world(np.argwhere(echoes.inside.data)[::5])
    offsets = (points - echoes.centroid) @ echoes.beam_axes
    on_axis = np.hypot(offsets[:, 0], offsets[:, 1]) < 2
    return np.asarray(echoes.centroid + offsets[on_axis, 2].min() * echoes.beam_axes[:, 2])


def _sample_level_set(coordinates: Array, shape: CavityShape, rng: np.random.Generator) -> Array:
    """Sample an approximate signed distance in mm to the wall, given beam `coordinates`."""

    def compute_ellipsoid(centre: tuple[float, ...], radii: tuple[float, ...] | float) -> Array:
        scaled = (coordinates - np.asarray(centre, np.float32)) / np.asarray(radii, np.float32)
        return np.asarray((np.linalg.norm(scaled, axis=-1) - 1) * np.min(radii))

    def compute_corridor(end: tuple[float, ...], radius: float) -> Array:
        axis = np.asarray(end, np.float32)
        along = np.minimum(coordinates @ axis / (axis @ axis), 1)
        return np.asarray(np.linalg.norm(coordinates - along[..., None] * axis, axis=-1) - radius)

    x, y = rng.uniform(-3, 3, 2)
    match shape:
        case "bowl":
            return compute_ellipsoid((x, y, 5), (*rng.uniform(9, 14, 2), rng.uniform(12, 19)))
        case "flask":
            centre = (x, y, (radius := rng.uniform(8, 11)) + rng.uniform(2, 5))
            neck = compute_corridor(centre, rng.uniform(3, 5))
            return np.asarray(np.minimum(compute_ellipsoid(centre, radius), neck))
        case "collapsed":
            radii = rng.permutation([rng.uniform(3.5, 5), rng.uniform(10, 14)])
            return compute_ellipsoid((x, y, 7), (*radii, rng.uniform(13, 18)))
        case "lobed":
            centres = rng.uniform((-7, -7, 9), (7, 7, 19), (3, 3))
            lobes = [compute_ellipsoid(tuple(centre), rng.uniform(6, 8)) for centre in centres]
            neck = compute_corridor(tuple(centres.mean(axis=0)), rng.uniform(4, 6))
            return np.asarray(np.min([neck, *lobes], axis=0))
        case "oblique":
            azimuth, length = rng.uniform(0, 2 * np.pi), rng.uniform(14, 19)
            end = length * np.array([0.5 * np.cos(azimuth), 0.5 * np.sin(azimuth), 0.87])
            return compute_corridor(tuple(end), rng.uniform(6, 8))


def _sample_filling(
    cavity: Volume, coordinates: Array, contents: CavityContents, rng: np.random.Generator
) -> Array:
    """Sample the mean echo of the cavity's contents, relative to tissue."""
    filling = np.full(cavity.grid.shape, rng.uniform(0.03, 0.25), np.float32)
    depth = coordinates[..., 2]
    if contents == "blood":  # A sediment on the floor, and clots that float.
        level = np.percentile(depth[cavity.data], rng.uniform(80, 92))
        clots = np.clip(2 * sample_smooth_noise(cavity.grid, 1.2, rng) - 2.8, 0, 1)
        filling += rng.uniform(0.8, 1.4) * np.maximum(np.clip(depth - level, 0, 1), clots)
    if contents == "haemostat":  # A lining of the deeper half, and a loose sheet.
        is_deep = depth > np.median(depth[cavity.data])
        lining = is_deep & (compute_depth_map(cavity) <= rng.uniform(0.7, 1.3))
        offsets = coordinates - coordinates[cavity.data].mean(axis=0)
        sheet = (np.abs(offsets @ (0.4, 0.2, 0.9)) < 0.8) & (np.linalg.norm(offsets, axis=-1) < 5)
        filling += 2 * gaussian_filter_mm(cavity.with_data(lining | sheet), 0.4).data
    return filling


def _add_air_bubbles(
    image: Volume, cavity: Array, depth: Array, apex: Array, rng: np.random.Generator
) -> Volume:
    """Add bright bubbles, each with its shadow, to the most superficial third of `cavity`."""
    sites = np.argwhere(cavity & (depth < np.percentile(depth[cavity], 33)))
    points = image.grid.compute_points()
    for centre in image.grid.to_world(rng.choice(sites, 3)):
        radius = rng.uniform(1.0, 2.5)
        bubble = np.clip(radius + 0.5 - np.linalg.norm(points - centre, axis=-1), 0, 1) * cavity
        image = add_shadow(image.with_data(image.data + 3 * bubble), centre, radius, apex, rng)
    return image
