"""Random training samples for the ribbon network.

A sample is a cube of a deformed brain, rendered from its real intensities or from its labels, with
random contrast, dura, vessels, lesions, resolution, noise and skull stripping.
"""

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch.nn import functional

from bregma.geometry.filters import build_gaussian_matrix, gaussian_filter_voxels
from bregma.preprocessing.atlas import Region
from bregma.preprocessing.ribbon_network import REGION_STRIDE


def prepare_brain_arrays(training_map):
    """Return what `SampleGenerator` needs of one result of `build_training_map`."""
    image, white, pial, hindbrain, regions = (
        training_map[name].astype(np.float32)
        for name in ("image", "white", "pial", "hindbrain", "regions")
    )
    exterior = np.clip(1 - pial - hindbrain, 0, 1)
    csf_level = np.percentile(image[(regions == Region.VENTRICLE) & (image > 0)], 15)
    pure = (pial - white > 0.95, (white > 0.95) & (regions >= Region.WHITE))
    grey_level, white_level = (np.median(image[mask]) for mask in pure)
    rendered = (1 - pial) * csf_level + (pial - white) * grey_level + white * white_level
    image = np.where(image > 0, image, rendered)  # CSF continues beyond a stripped brain.
    # The labels say nothing about the inside of the deep structures and the hindbrain.
    is_deep = (regions >= Region.VENTRICLE) & (regions < Region.WHITE)
    unlabelled = np.clip(3 * gaussian_filter_voxels(is_deep, 2.0) * white + 1.5 * hindbrain, 0, 1)
    rendered += unlabelled * (image - rendered)
    channels = [image, rendered, white, pial, exterior]
    channels += [training_map["height"], training_map["ignored"]]
    flows = [_compute_flow(white, 1.5), _compute_flow(exterior, 2.0)]
    return {
        "channels": np.stack(channels, dtype=np.float32),
        "regions": regions[None],
        "flows": np.concatenate(flows),
        "levels": (csf_level, grey_level, white_level),
        "centres": np.argwhere(((pial - white > 0.5) & (channels[-1] == 0))[::4, ::4, ::4]) * 4,
    }


def _compute_flow(fraction, sigma):
    """Return a 2 mm field of about unit length. Sampling along it enlarges the structure."""
    gradient = np.stack(np.gradient(gaussian_filter_voxels(fraction, sigma)))[:, ::2, ::2, ::2]
    return gradient / np.abs(gradient).max()


class SampleGenerator:
    """Draws cubes of `size` voxels from brains, which are chosen with the given probabilities."""

    def __init__(self, brains, probabilities, size, device, seed=0):
        self.brains = [
            brain
            | {
                name: torch.from_numpy(brain[name]).to(device)
                for name in ("channels", "regions", "flows")
            }
            for brain in brains
        ]
        self.probabilities, self.size, self.device = probabilities, size, device
        self.random = np.random.default_rng(seed)
        axis = torch.arange(size, device=device) - (size - 1) / 2
        self.offsets = torch.stack(torch.meshgrid(axis, axis, axis, indexing="ij"))

    def draw_sample(self):
        """Return the image, the atlas regions, the two target fractions and the loss weight."""
        brain = self.brains[self.random.choice(len(self.brains), p=self.probabilities)]
        indices, atlas_indices = self._draw_geometry(brain)
        real, rendered, white, pial, exterior, height, ignored = _sample_volume(
            brain["channels"], indices
        )
        is_real = self._flip_coin(0.6)
        image = self._render_tissue(brain["levels"], real, rendered, is_real)
        image = self._add_meninges(image, exterior, height)
        image, weight = self._add_lesions(image, white)
        image = self._simulate_acquisition(image) * self._draw_brain_mask(exterior, height)
        weight = weight * (image > 0) * (1 - ignored * is_real)
        regions = _sample_volume(brain["regions"], atlas_indices, "nearest")[0].long()
        return image[None], regions, torch.stack([white, pial]), weight[None]

    def _draw_geometry(self, brain):
        """Return the indices at which to sample the brain, and those of a misregistered atlas."""
        random = self.random
        degrees = random.normal(0, 25 if self._flip_coin(0.2) else 10, 3)
        scales = np.exp(random.normal(0, 0.05) + random.normal(0, 0.04, 3))
        scales[0] *= random.choice((-1, 1))
        linear = Rotation.from_rotvec(degrees, degrees=True).as_matrix() * scales
        centre = (7 * random.choice(brain["centres"]) + brain["centres"].mean(axis=0)) / 8
        indices = torch.einsum("ij,jxyz->ixyz", self._to_tensor(linear), self.offsets)
        indices = indices + self._to_tensor(centre)[:, None, None, None]
        indices = indices + random.uniform(0, 1.5) * self._draw_noise(14, 3)
        coarse = functional.avg_pool3d(indices[None], REGION_STRIDE)[0]
        flows = _sample_volume(brain["flows"], coarse / 2)
        # Thickness varies at random, so that the network measures it and doesn't assume it.
        growth = random.normal(0, 0.3) + random.uniform(0, 0.5) * self._draw_noise(16, stride=2)
        atrophy = random.uniform(0, 1.6) * self._flip_coin(0.4)
        step = growth * flows[:3] + atrophy * flows[3:]
        indices += functional.interpolate(step[None], scale_factor=2, mode="trilinear")[0]
        return indices, coarse + random.uniform(0, 1.5) * self._draw_noise(24, 3, stride=2)

    def _render_tissue(self, levels, real, rendered, is_real):
        random = self.random
        image = real if is_real else rendered + random.uniform(0, 0.5) * (real - rendered)
        image = image + random.uniform(0, 1.2 * is_real) * (image - self._blur(image, 0.6))
        # Scanners differ in their levels of CSF and grey matter, which also vary over the cortex.
        grey = random.uniform(0.52, 0.85)
        csf = grey * random.uniform(0.08, 0.58)
        grey = (grey + random.uniform(0, 0.04) * self._draw_noise(20)).clamp(csf + 0.12, 0.89)
        below = csf + (image - levels[0]) * (grey - csf) / (levels[1] - levels[0])
        above = grey + (image - levels[1]) * (1 - grey) / (levels[2] - levels[1])
        return torch.where(image < levels[1], below, above).clamp(min=0)

    def _add_meninges(self, image, exterior, height):
        random = self.random
        is_enhanced = self._flip_coin(0.2)
        if self._flip_coin(0.8):
            gap = (random.uniform(-0.3, 2.2) + 0.8 * self._draw_noise(12)).clamp(min=-0.2)
            thickness = (random.uniform(0.6, 2.2) + 0.5 * self._draw_noise(10)).clamp(min=0)
            inner, outer = _step(height - gap), _step(height - gap - thickness)
            brightness = random.uniform(0.7, 1.5) if is_enhanced else random.uniform(0.3, 0.85)
            dura = brightness * (1 + 0.2 * self._draw_noise(10))
            # Beyond the dura lie dark bone, and patches of marrow, fat or venous sinus.
            patches = _step(3 * (self._draw_noise(10) - random.uniform(0, 2)))
            skull = random.uniform(0.03, 0.2) + random.uniform(0.3, 1.4) * patches
            image = image + exterior * ((inner - outer) * (dura - image) + outer * (skull - image))
        # Two smooth random fields are both zero along curves, which serve as vessels.
        distance = 14 * torch.hypot(*self._draw_noise(14, 2))
        vessels = _step(random.uniform(0.3, 2.0 if is_enhanced else 1.3) - distance)
        brightness = random.uniform(1.1, 2.0) if is_enhanced else random.uniform(0.4, 1.4)
        return image + vessels * exterior**2 * (brightness - image)

    def _add_lesions(self, image, white):
        """Add white-matter hypointensities, and a mass that the loss ignores."""
        random, weight = self.random, torch.ones_like(image)
        if self._flip_coin(0.3):
            is_deep = _step(10 * (self._blur(white, 2.0) - 0.88))
            blobs = _step(2 * (self._draw_noise(random.integers(3, 7)) - random.uniform(0.8, 1.6)))
            image = image * (1 - random.uniform(0.1, 0.5) * is_deep * blobs)
        if self._flip_coin(0.05):
            centre = self._to_tensor(random.uniform(-0.5, 0.5, (3, 1, 1, 1)) * self.size)
            distance = (self.offsets - centre).square().sum(0).sqrt() + 3 * self._draw_noise(12)
            depth = random.uniform(8, 22) - distance
            mass = random.uniform(0.1, 1.2) + 0.15 * self._draw_noise(5)
            image, weight = image + _step(depth) * (mass - image), 1 - _step(depth + 2)
        return image, weight

    def _simulate_acquisition(self, image):
        random = self.random
        bias = random.uniform(0, 0.1) * self._draw_noise(40)
        susceptibility = (self._draw_noise(20).abs() - 1.0).clamp(min=0) * random.normal(0, 0.2)
        image = image * torch.exp(bias + susceptibility + random.normal(0, 0.05))
        sigmas = np.full(3, random.uniform(0.3, 0.7) if self._flip_coin(0.4) else 0.1)
        if self._flip_coin(0.15):
            sigmas[random.integers(3)] = random.uniform(0.5, 1.1)
        noise = self._blur(torch.randn_like(image), random.uniform(0.1, 0.8))
        image = self._blur(image, sigmas) + 0.05 * random.random() ** 1.5 * noise / noise.std()
        return image.clamp(0.01, random.uniform(1.3, 2.0))

    def _draw_brain_mask(self, exterior, height):
        if self._flip_coin(0.15):  # Stripped at the pial surface, sulci included.
            return self._blur(1 - exterior, 1.0) > self.random.uniform(0.05, 0.45)
        margin = (self.random.uniform(0.5, 5) + self._draw_noise(16)).clamp(min=0.3)
        return height < (margin - 2).clamp(-1.5, 0.5) if self._flip_coin(0.1) else height < margin

    def _flip_coin(self, probability):
        return self.random.random() < probability

    def _to_tensor(self, array):
        return torch.from_numpy(np.asarray(array, np.float32)).to(self.device, non_blocking=True)

    def _draw_noise(self, spacing, channel_count=1, stride=1):
        """Return smooth noise of about unit variance, with independent values `spacing` apart."""
        count = self.size // spacing + 4
        positions = 1.5 + self.random.random() + np.arange(0, self.size, stride) / spacing
        weights = np.exp(-0.5 * np.square((positions[:, None] - np.arange(count)) / 0.55))
        weights = self._to_tensor(weights / np.linalg.norm(weights, axis=1, keepdims=True))
        noise = torch.randn(channel_count, count, count, count, device=self.device)
        return _filter_axes(noise, [weights] * 3).squeeze(0)

    def _blur(self, image, sigmas):
        matrices = [build_gaussian_matrix(self.size, sigma) for sigma in np.broadcast_to(sigmas, 3)]
        return _filter_axes(image[None], map(self._to_tensor, matrices))[0]


def _filter_axes(channels, matrices):
    for matrix in matrices:
        channels = torch.einsum("cxyz,ax->cyza", channels, matrix)
    return channels


def _step(distance):
    """Return the partial volume of a voxel at a signed distance in mm from a boundary."""
    return (distance + 0.5).clamp(0, 1)


def _sample_volume(channels, indices, mode="bilinear"):
    scaled = [2 * indices[axis] / (channels.shape[axis + 1] - 1) - 1 for axis in (2, 1, 0)]
    grid = torch.stack(scaled, dim=-1)[None]
    return functional.grid_sample(channels[None], grid, mode, "border", True)[0]
