"""Simulated focal cortical dysplasias, inserted into a raw T1.

This module uses none of Bregma's tissue maps or surfaces, so it is independent of the detector.
"""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from scipy import ndimage

from bregma.compute import Array
from bregma.errors import InputError
from bregma.geometry import Volume, resample
from bregma.geometry.filters import gaussian_filter_mm
from bregma.simulation.noise import sample_smooth_noise

Kind = Literal["blurred", "thickened", "sulcus", "transmantle"]
KINDS: tuple[Kind, ...] = get_args(Kind)

_PATCH_RADIUS_MM = 32
_THICKENING_MM = 3.0
_BLUR_MM = 2.5
_MAX_SITE_ATTEMPTS = 200
# The path costs of an irregular outline are heuristic. Its patch holds a lesion of 15 mL.
_IRREGULAR_PATCH_RADIUS_MM = 44
_COST_SIGMA_MM = 6.0
_LOG_COST_SD = 0.6
_GREY_COST, _CSF_COST = 2.0, 20.0
_FLAIR_EDGE_SIGMA_MM = 1.0


@dataclass(frozen=True)
class Lesion:
    """A lesion at `centre` (RAS mm), with `strength` 0 (absent), 0.4 (subtle) or up to 1.

    At strength 1, a `thickened` cortex gains 3 mm and a `blurred` junction is smoothed with a sigma
    of 2.5 mm. A `sulcus` lesion has two thirds of both, and a `transmantle` lesion adds a
    hypointense tail.

    The outline is spherical if `shape_seed` is None. Otherwise it is irregular, follows the gyri
    and is determined by that seed. `volume_ml` may be up to 15.
    """

    kind: Kind
    centre: tuple[float, ...]
    volume_ml: float
    strength: float
    shape_seed: int | None = None


def choose_site(
    t1: Volume, cortex: Volume, rng: np.random.Generator, *, sulcus: bool
) -> tuple[float, ...]:
    """Choose a random point on the grey-white junction.

    Args:
        t1: The raw T1.
        cortex: A mask near which the point must lie.
        rng: The random generator.
        sulcus: Whether the point must be at the bottom of a sulcus.

    Returns:
        The point in RAS mm.

    Raises:
        InputError: If no junction is found near the mask.
    """
    for index in rng.permutation(np.argwhere(cortex.data))[:_MAX_SITE_ATTEMPTS]:
        point = cortex.grid.to_world(index)
        patch = _Patch(t1, point)
        border = patch.white & (patch.grey_distance < 1.2) & (patch.distance < 4)
        # White matter wraps around the bottom of a sulcus.
        border &= patch.smooth_array(patch.white, 3.0) > (0.62 if sulcus else 0.3)
        if border.any():
            return tuple(patch.points[border][patch.distance[border].argmin()].tolist())
    raise InputError("no grey-white border was found within the mask")


def plant(t1: Volume, lesion: Lesion) -> tuple[Volume, Volume]:
    """Insert a lesion into a T1, preserving the scan's noise.

    Args:
        t1: The raw T1.
        lesion: The lesion's kind, position, volume and strength.

    Returns:
        The modified T1, and the lesion's mask without any transmantle tail.
    """
    if lesion.shape_seed is None:
        patch = _Patch(t1, np.array(lesion.centre))
        distance = patch.distance
    else:
        patch = _Patch(t1, np.array(lesion.centre), _IRREGULAR_PATCH_RADIUS_MM)
        distance = _compute_random_path_cost(t1, patch, np.random.default_rng(lesion.shape_seed))
    tissue = patch.white | patch.grey
    layer = tissue & (patch.grey_distance < 4)
    radius = np.sort(distance[layer])[: int(1000 * lesion.volume_ml / t1.grid.voxel_volume)][-1]
    thickening, blurring = {"blurred": (0, 1), "thickened": (1, 0)}.get(lesion.kind, (2 / 3, 2 / 3))
    lesion_weight = np.clip((radius - distance) / 3 + 0.5, 0, 1)

    # Only the white matter fraction changes, so the pial surface does not move.
    white_fraction = np.clip((patch.denoised - patch.grey_level) / patch.contrast, 0, 1)
    new_white_fraction = white_fraction
    if thickening:
        thickening_mm = _THICKENING_MM * thickening * lesion.strength * lesion_weight
        new_white_fraction = white_fraction * np.maximum(
            np.clip((patch.grey_distance - 0.5 - thickening_mm) / 1.5 + 0.5, 0, 1),
            1 - 2 * thickening_mm,
        )
    if blurring:
        sigma = _BLUR_MM * blurring * lesion.strength
        blurred = patch.smooth_array(new_white_fraction * tissue, sigma) / np.maximum(
            patch.smooth_array(tissue, sigma), 1e-3
        )
        new_white_fraction = new_white_fraction + lesion_weight * tissue * (
            blurred - new_white_fraction
        )
    if lesion.kind == "transmantle":
        new_white_fraction = new_white_fraction * (
            1 - 0.5 * lesion.strength * _compute_transmantle_tail(t1, patch, radius)
        )

    data, mask = t1.data.astype(np.float32), np.zeros(t1.grid.shape, bool)
    data[patch.box] += (new_white_fraction - white_fraction) * patch.contrast
    mask[patch.box] = layer & (distance <= radius)
    return t1.with_data(data), t1.with_data(mask)


def plant_flair(flair: Volume, mask: Volume, contrast: float) -> Volume:
    """Make a lesion hyperintense in a FLAIR.

    Args:
        flair: The FLAIR.
        mask: The lesion's mask from `plant`, in the world coordinates of `flair`.
        contrast: The relative increase of the intensity, such as 0.2 for 20%.

    Returns:
        The modified FLAIR.
    """
    weight = resample(gaussian_filter_mm(mask.as_mask(), _FLAIR_EDGE_SIGMA_MM), onto=flair.grid)
    return flair.with_data(flair.data * (1 + np.float32(contrast) * weight.data))


class _Patch:
    """The neighbourhood of a point, split into grey and white matter by its local histogram."""

    def __init__(self, t1: Volume, centre: Array, radius_mm: float = _PATCH_RADIUS_MM) -> None:
        self.spacing, self.centre = t1.grid.spacing, centre
        centre_index, radius_voxels = (
            np.rint(t1.grid.to_index(centre)).astype(int),
            (radius_mm / self.spacing).astype(int),
        )
        self.box = tuple(
            map(
                slice, np.maximum(centre_index - radius_voxels, 0), centre_index + radius_voxels + 1
            )
        )
        self.points = t1.grid.crop_to_box(self.box).compute_points()
        self.distance = np.linalg.norm(self.points - centre, axis=-1)
        self.denoised = self.smooth_array(t1.data[self.box], 0.45)
        values = self.denoised[self.distance < 16]
        white = np.percentile(values[values > 0], 88)
        self.grey_level = np.median(values[(values > 0.4 * white) & (values < 0.78 * white)])
        self.contrast = white - self.grey_level
        self.white = self.denoised > self.grey_level + self.contrast / 2
        self.grey = ~self.white & (self.denoised > 0.65 * self.grey_level)
        self.grey_distance = ndimage.distance_transform_edt(self.white, self.spacing)

    def smooth_array(self, data: Array, sigma: float) -> Array:
        return np.asarray(ndimage.gaussian_filter(data.astype(np.float32), sigma / self.spacing))


def _compute_random_path_cost(t1: Volume, patch: _Patch, rng: np.random.Generator) -> Array:
    """Return the geodesic distance in about mm from the centre, under a random cost per mm."""
    from skimage.graph import MCP_Geometric  # It is slow to import.

    noise = sample_smooth_noise(t1.grid.crop_to_box(patch.box), _COST_SIGMA_MM, rng)
    costs = np.select([patch.white, patch.grey], [1.0, _GREY_COST], _CSF_COST)
    paths = MCP_Geometric(costs * np.exp(_LOG_COST_SD * noise), sampling=tuple(patch.spacing))
    start = np.unravel_index(patch.distance.argmin(), costs.shape)
    return np.asarray(paths.find_costs([start])[0])


def _compute_transmantle_tail(t1: Volume, patch: _Patch, radius: float) -> Array:
    """Return 0-1 weights of a funnel that narrows from the lesion toward the brain's centre."""
    inward = t1.grid.to_world(ndimage.center_of_mass(t1.data > np.mean(t1.data))) - patch.centre
    axial_distance = (patch.points - patch.centre) @ (inward / np.linalg.norm(inward))
    lateral_distance = np.sqrt(np.maximum(patch.distance**2 - axial_distance**2, 0))
    width = np.interp(axial_distance, (0, 25), (0.6 * radius, 1.5))
    return np.asarray(
        np.exp(-((lateral_distance / width) ** 2))
        * np.interp(axial_distance, (-2, 2, 20, 28), (0, 1, 1, 0))
    )
