"""Simulate the training lesions of `train_pattern.py` by editing a cube of the tissue scale.

Each imaging feature has several generators, so that the network can't learn the artefacts of one.
They share no code with `simulation.lesions` or the benchmarks' lesions, which are reserved for
testing. The parameter ranges are heuristic.
"""

import numpy as np
from scipy.ndimage import map_coordinates
from scipy.spatial.transform import Rotation

from bregma.geometry.filters import gaussian_filter_voxels

CUBE_RADIUS = 16
_OFFSETS = np.moveaxis(np.mgrid[(slice(-CUBE_RADIUS, CUBE_RADIUS + 1),) * 3], 0, -1).astype(
    np.float32
)


def sample_log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def compute_tissue_fraction(scale):
    return np.clip((scale - 0.6) / 0.3, 0, 1)


def compute_white_fraction(scale):
    return np.clip(scale - 1, 0, 1)


def erode_white_matter(scale, weight, rng):
    """Move the white matter boundary inward."""
    white, depth = compute_white_fraction(scale), weight * sample_log_uniform(rng, 0.7, 3.5)
    for step in range(int(np.ceil(depth.max()))):
        padded, squared_gradient = np.pad(white, 1, "edge"), 0
        for axis in range(3):
            neighbours = (np.roll(padded, shift, axis)[1:-1, 1:-1, 1:-1] for shift in (-1, 1))
            squared_gradient = squared_gradient + np.square(
                np.maximum(white - np.minimum(*neighbours), 0)
            )
        white = np.maximum(white - np.clip(depth - step, 0, 1) * np.sqrt(squared_gradient), 0)
    white = np.clip((white - 0.5) * (1 + weight * rng.uniform(0, 0.4)) + 0.5, 0, 1)
    return scale + white - compute_white_fraction(scale)


def expand_cortex(scale, weight, rng):
    """Expand the cortex by a deformation that displaces white matter and CSF."""
    grey = np.maximum(1 - np.abs(scale - rng.uniform(0.9, 1.2)) / 0.5, 0)
    displacement = np.array(np.gradient(gaussian_filter_voxels(grey * weight, rng.uniform(1.5, 3))))
    strain = max(np.abs(np.diff(displacement[axis], axis=axis)).max() for axis in range(3))
    displacement *= rng.uniform(0.45, 0.9) / (strain + 1e-6)  # at 1, the tissue would fold
    return map_coordinates(scale, np.indices(scale.shape) + displacement, order=2, mode="nearest")


def blur_junction(scale, weight, rng):
    """Blur the grey-white junction, keeping the pial boundary sharp."""
    white, tissue, sigma = (
        compute_white_fraction(scale),
        compute_tissue_fraction(scale),
        sample_log_uniform(rng, 0.9, 3),
    )
    return scale + weight * tissue * (
        gaussian_filter_voxels(white * tissue, sigma)
        / (gaussian_filter_voxels(tissue, sigma) + 1e-3)
        - white
    )


def blur_all_tissues(scale, weight, rng):
    return scale + weight * (
        gaussian_filter_voxels(scale, sample_log_uniform(rng, 0.8, 2.5)) - scale
    )


def darken_white_matter(scale, weight, rng):
    """Darken the white matter, either uniformly or mainly subcortically."""
    shallow = np.clip(3 * gaussian_filter_voxels(scale < 1.5, rng.uniform(1.5, 3)), 0, 1)
    depth = shallow if rng.random() < 0.5 else 1
    return scale - compute_white_fraction(scale) * weight * depth * sample_log_uniform(rng, 0.25, 1)


def brighten_grey_matter(scale, weight, rng):
    """Raise the grey matter intensity."""
    grey_fraction = compute_tissue_fraction(scale) * (1 - compute_white_fraction(scale))
    return scale + weight * grey_fraction * rng.uniform(0.2, 0.45)


def reduce_contrast(scale, weight, rng):
    """Move the grey and white matter intensities towards a common intermediate value."""
    fraction = weight * compute_tissue_fraction(scale) * rng.uniform(0.35, 1)
    return scale + fraction * (rng.uniform(1, 1.5) - scale)


def add_transmantle_tail(scale, rng):
    """Darken a funnel from the centre into the white matter, and return the cube and the funnel."""
    inward = (_OFFSETS * compute_white_fraction(scale)[..., None] ** 4).sum(axis=(0, 1, 2))
    axial_distance = _OFFSETS @ (inward / (np.linalg.norm(inward) + 1e-6))
    squared_radial_distance = np.square(_OFFSETS).sum(axis=-1) - axial_distance**2
    width = rng.uniform(2, 5) * np.interp(axial_distance, (0, CUBE_RADIUS), (1, 0.5))
    funnel = np.exp(-squared_radial_distance / width**2) * np.interp(
        axial_distance, (-2, 1, CUBE_RADIUS - 6, CUBE_RADIUS), (0, 1, 1, 0)
    )
    return scale - compute_white_fraction(scale) * funnel * rng.uniform(0.15, 0.6), funnel


_EFFECT_PROBABILITIES = {
    erode_white_matter: 0.25,
    expand_cortex: 0.13,
    blur_junction: 0.24,
    blur_all_tissues: 0.09,
    darken_white_matter: 0.14,
    brighten_grey_matter: 0.07,
    reduce_contrast: 0.08,
}


def add_lesion(scale, rng):
    """Return the cube with a lesion at its centre, the lesion's weight map and its tail's."""
    radii = sample_log_uniform(rng, 4.2, 10.5) * rng.uniform(0.8, 1.25, 3)
    normalised_offsets = _OFFSETS @ (Rotation.random(rng=rng).as_matrix() / radii).astype(
        np.float32
    )
    boundary_noise = gaussian_filter_voxels(rng.standard_normal(scale.shape, np.float32), 3.0)
    inward = (1 - np.linalg.norm(normalised_offsets, axis=-1)) * radii.mean()
    inward += boundary_noise * (
        rng.uniform(0, 0.15) * radii.mean() / boundary_noise[8:-8, 8:-8, 8:-8].std()
    )
    weight = np.clip(inward / sample_log_uniform(rng, 0.7, 6) + 0.5, 0, 1).astype(np.float32)
    weight *= np.abs(_OFFSETS).max(axis=-1) < CUBE_RADIUS - 1
    # A varying part of the noise is kept, so that smoothness alone doesn't identify a lesion.
    original = edited = gaussian_filter_voxels(scale, rng.uniform(0, 0.55))
    effect_count = rng.choice((1, 2, 3), p=(0.5, 0.4, 0.1))
    for apply_effect in rng.choice(
        list(_EFFECT_PROBABILITIES), effect_count, False, list(_EFFECT_PROBABILITIES.values())
    ):
        edited = apply_effect(edited, weight, rng)
    tail = np.zeros_like(weight)
    if rng.random() < 0.15:
        edited, tail = add_transmantle_tail(edited, rng)
    return scale + edited - original, weight, tail
