"""A simulated head: the randomly warped MNI template, with a skull and a scalp."""

from dataclasses import dataclass

import numpy as np

from bregma.compute import Array
from bregma.geometry import IDENTITY, Grid, Transform, Volume, resample
from bregma.geometry.filters import downsample_volume, gaussian_filter_mm, gaussian_filter_voxels
from bregma.geometry.morphology import (
    compute_depth_map,
    compute_distance_map,
    fill_holes_along_axes,
)
from bregma.preprocessing.atlas import Region, load_region_atlas
from bregma.preprocessing.template import load_mni_template
from bregma.simulation.noise import sample_random_warp, sample_smooth_noise
from bregma.simulation.partial_volume import apply_ramp
from bregma.types import Contrast

_TISSUE_INTENSITIES: dict[str, dict[Contrast, float]] = {
    "white": {"t1": 1.0, "t2": 0.7, "flair": 0.75},
    "grey": {"t1": 0.65, "t2": 1.0, "flair": 1.0},
    "fluid": {"t1": 0.18, "t2": 2.3, "flair": 0.12},
    "tumour": {"t1": 0.5, "t2": 1.7, "flair": 1.5},
    "bone": {"t1": 0.08, "t2": 0.08, "flair": 0.06},
    "fat": {"t1": 1.7, "t2": 1.2, "flair": 0.6},
    "muscle": {"t1": 0.6, "t2": 0.45, "flair": 0.45},
}
_TUMOUR_CENTRE, _TUMOUR_RADIUS_MM = (-34.0, 14.0, 38.0), 14.0
_CORTICAL_THICKNESS_MM = 2.8
_NON_CORTICAL_REGIONS = (Region.CEREBELLUM, Region.BRAINSTEM, Region.NUCLEI, Region.HIPPOCAMPUS)
# The centres and semi-axes, in mm, of a neck, a face and a nose.
_SOFT_TISSUE_ELLIPSOIDS = (
    ((0, -28, -90), (55, 55, 60)),
    ((0, 40, -62), (58, 42, 45)),
    ((0, 84, -55), (10, 16, 20)),
)


@dataclass(frozen=True)
class SimulatedHead:
    """The fraction of each tissue in every voxel, and the masks of the brain and of any tumour."""

    tissues: dict[str, Array]
    brain: Volume
    tumour: Volume

    def simulate_mri(
        self,
        contrast: Contrast,
        onto: Grid | None = None,
        pose: Transform = IDENTITY,
        seed: int = 0,
    ) -> Volume:
        """Simulate an MRI with bias and Rician noise; `pose` maps its points to the head's."""
        rng, grid = np.random.default_rng(seed), onto or self.brain.grid
        ideal = sum(
            _TISSUE_INTENSITIES[name][contrast] * fraction
            for name, fraction in self.tissues.items()
        )
        signal = resample(self.brain.with_data(np.asarray(ideal)), pose, onto=grid).data
        signal *= 1 + 0.05 * sample_smooth_noise(grid, 40.0, rng)
        real, imaginary = 0.02 * rng.standard_normal((2, *grid.shape), np.float32)
        return Volume(np.rint(400 * np.hypot(signal + real, imaginary)).astype(np.int16), grid)


def simulate_head(seed: int = 0, *, spacing: float = 1.0, tumour: bool = False) -> SimulatedHead:
    """Simulate an asymmetric head from `seed`, with any tumour in the left frontal lobe."""
    rng = np.random.default_rng(seed)
    grid = Grid.from_centre(np.ceil(np.array([184, 228, 208]) / spacing), spacing, (0, -12, 0))
    anatomy_warp = _sample_anatomy_warp(grid, rng)
    grey, white = (
        resample(downsample_volume(load_mni_template(kind), spacing), anatomy_warp, onto=grid).data
        for kind in ("gm", "wm")
    )
    outline = gaussian_filter_mm(Volume(fill_holes_along_axes(grey + white > 0.4), grid), 4.0)
    brain = outline.with_data((outline.data > 0.4) | (grey + white > 0.5))
    # The template is an average, so its borders are sharpened to look like one person's.
    tissue, white_fraction = (
        apply_ramp(grey + white, 0.35, midpoint=0.78),
        apply_ramp(white / (grey + white + 0.001), 0.5, midpoint=0.5),
    )
    points = grid.compute_points()
    radius = _TUMOUR_RADIUS_MM + 1.5 * sample_smooth_noise(grid, 6.0, rng)
    lesion = tumour * apply_ramp(
        radius - np.linalg.norm(points - np.array(_TUMOUR_CENTRE, np.float32), axis=-1), 2
    )

    signed_distance = (
        compute_distance_map(brain)
        - compute_depth_map(brain)
        + 0.8 * sample_smooth_noise(grid, 15.0, rng)
    )
    inside, within_bone, within_skin = (
        apply_ramp(-signed_distance, spacing, midpoint=-edge) for edge in (2.0, 8.0, 13.0)
    )
    soft_tissue = np.zeros(grid.shape, np.float32)
    for centre, axes in _SOFT_TISSUE_ELLIPSOIDS:
        normalised_radius = np.linalg.norm(
            (points - np.array(centre, np.float32)) / np.array(axes, np.float32), axis=-1
        )
        soft_tissue = np.maximum(soft_tissue, apply_ramp(-normalised_radius, 0.04, midpoint=-1))
    fat_fraction = apply_ramp(sample_smooth_noise(grid, 4.0, rng), 0.5, midpoint=0.6)
    healthy = inside * (1 - lesion)
    tissues = {
        "white": healthy * tissue * white_fraction,
        "grey": healthy * tissue * (1 - white_fraction),
        "fluid": healthy * (1 - tissue),
        "tumour": inside * lesion,
        "bone": within_bone - inside,
        "fat": within_skin - within_bone + (1 - within_skin) * soft_tissue * fat_fraction,
        "muscle": (1 - within_skin) * soft_tissue * (1 - fat_fraction),
    }
    return SimulatedHead(tissues, brain, brain.with_data(brain.data & (lesion > 0.5)))


def simulate_brain(seed: int = 0) -> SimulatedHead:
    """Simulate a skull-stripped brain at 1 mm, with a normal, uniform cortical thickness.

    In `simulate_head`, sulci averaged out of the template are solid grey matter and resemble
    dysplasia.
    """
    rng = np.random.default_rng(seed)
    grid = Grid.from_centre((164, 204, 172), 1.0, (0, -17, 6))
    anatomy_warp = _sample_anatomy_warp(grid, rng)
    grey, white = (
        resample(load_mni_template(kind), anatomy_warp, onto=grid).data for kind in ("gm", "wm")
    )
    regions = resample(load_region_atlas(), anatomy_warp, onto=grid, interpolation="nearest").data
    non_cortical = gaussian_filter_voxels(np.isin(regions, _NON_CORTICAL_REGIONS), 1.5)
    outline = gaussian_filter_mm(Volume(fill_holes_along_axes(grey + white > 0.4), grid), 3.0)
    core = Volume(white > 0.35, grid)
    signed_distance = gaussian_filter_voxels(
        compute_distance_map(core) - compute_depth_map(core), 0.7
    )
    thickness = _CORTICAL_THICKNESS_MM + 0.2 * sample_smooth_noise(grid, 12.0, rng)
    ribbon = apply_ramp(thickness + 0.5 - signed_distance, 1.2)
    tissue = np.maximum(ribbon, non_cortical) * apply_ramp(grey + white, 0.4, midpoint=0.6)
    white_fraction = (1 - non_cortical) * apply_ramp(
        -signed_distance, 2.4
    ) + non_cortical * white / (grey + white + 1e-3)
    brain = outline.with_data((outline.data > 0.4) | (tissue > 0.1))
    tissues = {
        "white": tissue * white_fraction,
        "grey": tissue * (1 - white_fraction),
        "fluid": brain.data * (1 - tissue),
    }
    return SimulatedHead(tissues, brain, brain.with_data(np.zeros(grid.shape, bool)))


def _sample_anatomy_warp(grid: Grid, rng: np.random.Generator) -> Transform:
    return sample_random_warp(grid, 25.0, 2.5, rng) @ sample_random_warp(grid, 7.0, 1.6, rng)
