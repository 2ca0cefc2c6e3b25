"""Random training phantoms: a healthy brain with a simulated tumour, in three MRI contrasts."""

from dataclasses import dataclass

import numpy as np

from bregma.compute import Array
from bregma.errors import InputError
from bregma.geometry import Grid, Volume, sample_volume
from bregma.geometry.filters import gaussian_filter_mm, gaussian_filter_voxels
from bregma.geometry.morphology import (
    compute_distance_map,
    dilate_mask,
    erode_mask,
    fill_holes_along_axes,
)
from bregma.measure.brain_volume import WHOLE_BRAIN_RANGE_ML, is_whole_brain_volume
from bregma.preprocessing.bias_field import correct_bias
from bregma.simulation.intensities import BONE_INTENSITIES, CSF_INTENSITIES, TISSUE_INTENSITIES
from bregma.simulation.noise import sample_smooth_noise
from bregma.simulation.partial_volume import apply_ramp
from bregma.types import Contrast

_MAX_SPACING_MM = 1.55  # Coarser scans have no voxel close enough to the surface for the probe.


@dataclass(frozen=True)
class HealthyBrain:
    """A brain's tissue map (0 CSF, 1 grey matter, 2 white matter) and distance maps in mm."""

    tissue: Volume
    white_distance: Volume
    surface_distance: Volume
    midline_x: float

    @classmethod
    def from_t1(cls, t1: Volume) -> "HealthyBrain":
        """Segment a skull-stripped T1 by its intensity percentiles."""
        if (finest := t1.grid.spacing.min()) > _MAX_SPACING_MM:
            raise InputError(f"expected a T1 with voxels of about 1 mm, received {finest:.1f} mm")
        brain = t1.with_data(fill_holes_along_axes(t1.data > 0))
        if not is_whole_brain_volume(brain_ml := brain.compute_mask_ml()):
            min_ml, max_ml = WHOLE_BRAIN_RANGE_ML
            raise InputError(
                f"expected a skull-stripped T1 of {min_ml} to {max_ml} ml on a zero "
                f"background, received {brain_ml:.0f} ml"
            )
        corrected = gaussian_filter_mm(correct_bias(t1, brain), 0.4)
        tissue_levels = np.percentile(corrected.data[brain.data][::11], (2.5, 34, 85))
        tissue = corrected.with_data(
            np.interp(corrected.data, tissue_levels, (0, 1, 2)).astype(np.float32)
        )
        hull = erode_mask(dilate_mask(tissue.with_data(tissue.data > 0.6), 6.0), 6.0)
        hull = hull.with_data(fill_holes_along_axes(hull.data))
        signed = compute_distance_map(hull) - compute_distance_map(hull.with_data(~hull.data))
        white = tissue.with_data(tissue.data > 1.5)
        centroid = t1.grid.to_world(np.argwhere(hull.data[::4, ::4, ::4]).mean(axis=0) * 4)
        white_distance, surface_distance = (
            t1.with_data(compute_distance_map(white)),
            t1.with_data(signed),
        )
        return cls(
            tissue, white_distance, gaussian_filter_mm(surface_distance, 1.0), float(centroid[0])
        )


@dataclass(frozen=True)
class Phantom:
    """Tissue fractions on a grid whose third axis points away from the probe.

    `pia` is the sheet where a sulcus's banks meet. `incidence` is 1 where an interface is normal to
    the third axis. `vessels` and `dura` enhance with a contrast agent. `heterogeneity` is zero-mean
    noise that textures the tumour.
    """

    grid: Grid
    fluid: Array
    white: Array
    bone: Array
    dura: Array
    pia: Array
    incidence: Array
    vessels: Array
    tumour: Array
    heterogeneity: Array

    @classmethod
    def from_brain(
        cls,
        brain: HealthyBrain,
        grid: Grid,
        centre: Array,
        radius: float,
        rng: np.random.Generator,
    ) -> "Phantom":
        """Add a tumour of about `radius` mm at `centre` that displaces or infiltrates gyri."""

        def sample_noise(scale: float) -> Array:
            return sample_smooth_noise(grid, scale, rng)

        def smooth_array(values: Array, sigma: float) -> Array:
            return gaussian_filter_voxels(values, sigma / grid.spacing)

        points = grid.compute_points()
        offsets = points - centre.astype(np.float32)
        normalised_radius = np.linalg.norm(
            offsets * rng.uniform(0.75, 1.3, 3).astype(np.float32), axis=-1
        )
        normalised_radius /= radius * np.exp(rng.uniform(0.05, 0.2) * sample_noise(6.0))
        mass_effect = rng.uniform(0.1, 0.95)
        source = (
            points
            - offsets * (1 - np.cbrt(1 - mass_effect / (1 + normalised_radius**4)))[..., None]
        )
        tissue = sample_volume(brain.tissue, source)
        white_distance = smooth_array(sample_volume(brain.white_distance, source, fill=30), 0.5)
        surface_distance = sample_volume(brain.surface_distance, points, fill=30) - rng.uniform(
            0.5, 2.5
        )
        tissue *= apply_ramp(-surface_distance, 1.0)

        second_derivatives = [
            np.gradient(gradient, axis=axis)
            for axis, gradient in enumerate(np.gradient(white_distance))
        ]
        ridge = -sum(second_derivatives) / grid.spacing[0] ** 2
        pia = (
            np.clip(2 * ridge - 0.3, 0, 1) ** 1.5
            * apply_ramp(white_distance - 1.3, 0.8)
            * apply_ramp(-surface_distance, 1.0)
        )
        squared_gradients = np.square(
            np.gradient(smooth_array(tissue + 0.3 * white_distance.clip(0, 6), 0.7))
        )
        incidence = smooth_array(squared_gradients[2], 1.5) / (
            smooth_array(squared_gradients.sum(axis=0), 1.5) + 1e-5
        )

        # The tumour spreads along white matter, with a border of random width.
        white, fluid = np.clip(tissue - 1, 0, 1), np.clip(1 - tissue, 0, 1)
        edge = (1 - normalised_radius) * radius + rng.uniform(0, 5) * (
            smooth_array(white, 1.5) - 0.5
        )
        tumour = apply_ramp(edge, rng.uniform(1.5, 9)) * apply_ramp(-surface_distance, 1.0)
        # Oedema effaces the sulci, but not the ventricles.
        effacement = np.clip(rng.uniform(0.25, 0.9) + tumour, 0, 0.9) * apply_ramp(
            -surface_distance - 1, 2.0
        )
        fluid *= 1 - effacement * (1 - apply_ramp(smooth_array(fluid, 2.0) - 0.5, 0.2))
        solid = tumour * min(1.0, rng.uniform(0, 1.6) * mass_effect + 0.15)
        cysts = apply_ramp(sample_noise(rng.uniform(1, 3)) - rng.uniform(1.5, 4), 0.4) * tumour**4
        falx = np.minimum(2 * pia, 1) * apply_ramp(
            4.5 - np.abs(source[..., 0] - brain.midline_x), 2.0
        )
        vessels = apply_ramp(sample_noise(1.1) + 1.3 * pia + 0.5 * fluid - 2.7, 0.6) * apply_ramp(
            -surface_distance, 1.0
        )
        return cls(
            grid,
            fluid=np.maximum(fluid, cysts),
            white=white,
            bone=apply_ramp(surface_distance - 1.2, 1.2),
            dura=np.maximum(np.exp(-(surface_distance**2)), falx * (1 - tumour)),
            pia=pia * (1 - solid),
            incidence=incidence,
            vessels=vessels,
            tumour=tumour,
            heterogeneity=0.8 * sample_noise(3.5) + 0.5 * sample_noise(1.2),
        )

    def simulate_mri(self, contrast: Contrast, cavity: Array) -> Array:
        """Return a normalised MRI with CSF in `cavity`. The T1 is contrast-enhanced."""
        grey, white, tumour = TISSUE_INTENSITIES[contrast]
        values = grey + self.white * (white - grey)
        values += self.tumour * (0.6 + 0.3 * self.white) * (tumour - values)
        values += np.maximum(self.fluid, 0.12 * self.pia) * (CSF_INTENSITIES[contrast] - values)
        values += self.bone * (BONE_INTENSITIES[contrast] - values)
        if contrast == "t1":
            values += 0.6 * np.maximum(self.vessels, 0.7 * self.dura) * (0.5 - values)
        values += cavity * (CSF_INTENSITIES[contrast] - values)
        return gaussian_filter_voxels(values, 0.45 / self.grid.spacing)
