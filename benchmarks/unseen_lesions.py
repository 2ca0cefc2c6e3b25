"""Six simulators of type II dysplasia, designed blind to the detector that they test."""

import zlib

import numpy as np
from scipy import ndimage
from skimage.graph import MCP_Geometric

MAX_RADIUS_MM, MAX_TAIL_RADIUS_MM = 22.0, 30.0


class LesionSite:
    """The tissue about a lesion, scaled so that local grey matter is 0 and white matter is 1."""

    def __init__(self, crop, lesion):
        fields = np.array([*lesion.centre, lesion.volume_ml], "<f8")
        self.rng = np.random.default_rng(zlib.crc32(lesion.kind.encode() + fields.tobytes()))
        self.spacing = crop.grid.spacing
        self.voxel_count = round(1000 * lesion.volume_ml / crop.grid.voxel_volume)
        self.offsets = crop.grid.compute_points() - np.asarray(lesion.centre, np.float32)
        self.radius = np.linalg.norm(self.offsets, axis=-1)
        raw = np.nan_to_num(crop.data.astype(np.float32), posinf=0, neginf=0)
        near = raw[(self.radius < 18) & (raw > 0)]
        levels = np.quantile(near, 0.9) * np.array([0.25, 0.6, 0.95])
        for _ in range(8):  # the fluid's level stays fixed: deep sites hold too little to fit it
            classes = np.digitize(near, (levels[1:] + levels[:-1]) / 2)
            levels[1:] = np.median(near[classes == 1]), np.quantile(near[classes == 2], 0.6)
        self.grey, self.contrast = levels[1], levels[2] - levels[1]
        self.image = (raw - self.grey) / self.contrast
        self.denoised = self.smooth_values(self.image, 0.6)
        self.noise = self.image - self.denoised
        self.white = self.denoised > 0.5
        self.tissue_fraction = np.clip((self.image + 0.65) / 0.5, 0, 1) * (raw > 0)
        self.tissue = self.tissue_fraction > 0.5
        self.depth = self.compute_distance_map(self.white) - self.compute_distance_map(
            ~self.white
        )  # mm, > 0 in white
        self.core = self.depth >= min(2, np.quantile(self.depth[self.white], 0.8))
        self.noise_sd = 1.48 * np.median(np.abs(self.noise[self.core]))

    def smooth_values(self, values, mm):
        return ndimage.gaussian_filter(values.astype(np.float32), mm / self.spacing)

    def compute_distance_map(self, inside):
        return ndimage.distance_transform_edt(inside, self.spacing)

    def sample_random_field(self, mm):
        field = self.smooth_values(self.rng.standard_normal(self.image.shape), mm)
        return field / field.std()

    def compute_geodesic_distance(self, step_cost):
        start = np.unravel_index(np.argmin(self.radius + 50 * ~self.white), step_cost.shape)
        return MCP_Geometric(step_cost, sampling=tuple(self.spacing)).find_costs([start])[0]

    def compute_junction_cost(self, max_depth):
        """Return a cost in mm along the grey-white junction, which doesn't cross a sulcus."""
        along = self.compute_geodesic_distance(
            np.where(self.white, 1.0, np.where(self.denoised > -0.1, 4, 12))
        )
        nearest_white = ndimage.distance_transform_edt(~self.white, self.spacing, False, True)
        depth_penalty = np.maximum(self.depth - max_depth, 0) + np.maximum(-self.depth - 3.5, 0)
        return 0.6 * along[tuple(nearest_white)] + 0.4 * self.radius + 3 * depth_penalty

    def select_region(self, cost, feather=1.0):
        """Return the lowest-cost tissue mask of the lesion's volume, and a feathered weight map."""
        allowed = self.tissue & (self.radius < MAX_RADIUS_MM - 3)
        cost_gradient = np.zeros(3, np.float32)
        for _ in range(8):  # tilt the cost until the mask sits on the centre
            tilted = np.where(allowed, cost + self.offsets @ cost_gradient, np.inf)
            mask = allowed & (
                tilted <= np.partition(tilted.ravel(), self.voxel_count)[self.voxel_count]
            )
            centroid_offset = self.offsets[mask].mean(axis=0)
            if np.linalg.norm(centroid_offset) < 3:
                break
            cost_gradient += 0.05 * centroid_offset
        fraction = self.smooth_values(mask, feather) / np.maximum(
            self.smooth_values(self.tissue, feather), 0.1
        )
        return mask, np.clip((fraction - 0.1) / 0.65, 0, 1) * (self.radius < MAX_RADIUS_MM)


def simulate_thickening(site, strength):
    """Thicken the cortex into the white matter by greyscale erosion, keeping a sharp junction."""
    mask, weight = site.select_region(site.compute_junction_cost(3) + site.sample_random_field(3))
    eroded = np.maximum(site.denoised, 0.08)  # the floor keeps the fluid from spreading too
    result, advance = eroded.copy(), 2.7 * strength * weight
    for step in range(4):  # alternate neighbourhoods approximate a ball
        footprint = ndimage.generate_binary_structure(3, 1 + step % 2)
        previous, eroded = eroded, ndimage.grey_erosion(eroded, footprint=footprint)
        result += np.clip(advance / site.spacing.mean() - step, 0, 1) * (eroded - previous)
    result = site.smooth_values(result, 0.5) + 0.05 * site.sample_random_field(
        1.2
    )  # bare erosion looks painted
    replaced = np.clip(advance, 0, 1) * np.clip(site.denoised / 0.25, 0, 1)
    clipped_noise = np.clip(
        site.noise, -1.5 * site.noise_sd, 1.5 * site.noise_sd
    )  # drops the old edge
    return site.image + replaced * (result + clipped_noise - site.image), mask


def simulate_blurring(site, strength):
    """Diffuse intensities across the junction, with no flux into CSF, and add new noise."""
    mask, weight = site.select_region(
        site.compute_junction_cost(2.5) + 1.5 * site.sample_random_field(4), 1.3
    )
    image, conductance = site.image.copy(), weight * np.clip((site.image + 0.3) / 0.6, 0, 1) ** 2
    step = site.spacing.min() ** 2 / 7  # within the explicit scheme's limit of stability
    for _ in range(round((3 * strength) ** 2 / 2 / step)):
        for axis, mm in enumerate(site.spacing):
            values, axis_conductance = (
                np.moveaxis(image, axis, 0),
                np.moveaxis(conductance, axis, 0),
            )
            flux = (
                step
                / mm**2
                * np.minimum(axis_conductance[1:], axis_conductance[:-1])
                * (values[1:] - values[:-1])
            )
            values[:-1] += flux
            values[1:] -= flux
    image += (site.image - image) * np.clip(
        (0.2 - site.denoised) / 0.6, 0, 1
    )  # keeps the pial edge
    image -= 0.2 * strength * weight * np.clip(image, 0, 1)  # ectopic neurons darken the white side
    return image + np.sqrt(conductance) * site.noise_sd * site.sample_random_field(0.45), mask


def simulate_sulcal_lesion(site, strength):
    """Deform the cortex inwards at the sulcal fundus, where most white matter surrounds it."""
    white_density = site.smooth_values(site.white, 3.5)
    candidates = (site.radius < 5) & ~site.white
    bottom = site.offsets.reshape(-1, 3)[
        np.argmax(np.where(candidates, white_density, -site.radius))
    ]
    cost = (
        0.5 * np.linalg.norm(site.offsets - bottom, axis=-1)
        - 6 * white_density
        + site.compute_junction_cost(3.5)
    )
    mask, weight = site.select_region(cost, 1.4)
    white_fraction = np.clip(site.denoised, 0, 1)
    gradient = np.array(np.gradient(site.smooth_values(white_fraction, 1.6), *site.spacing))
    velocity = (
        -gradient / (np.linalg.norm(gradient, axis=0) + 0.04) * np.clip(2.5 * white_fraction, 0, 1)
    )
    moving = weight > 0
    source = np.array(np.nonzero(moving), float)
    for _ in range(10):
        direction = np.array([ndimage.map_coordinates(part, source, order=1) for part in velocity])
        source += 0.33 * strength * weight[moving] * direction / site.spacing[:, None]
    image = site.image.copy()
    image[moving] = ndimage.map_coordinates(site.image, source, order=3, mode="nearest")
    noise = site.noise_sd * site.sample_random_field(0.5)
    # Squeezed white matter would be sharper than the scanner's resolution allows.
    squeezed = (
        np.clip(3 * site.smooth_values(np.abs(image - site.image), 1), 0, 1)
        * weight
        * site.tissue_fraction
    )
    return image + squeezed * (site.smooth_values(image, 0.85) + noise - image), mask


def simulate_transmantle_sign(site, strength):
    """Darken a funnel of white matter that tapers towards the centre of the brain."""
    start = np.unravel_index(np.argmin(site.radius), site.radius.shape)
    step_cost = np.where(
        site.white, 1 + 3 / np.maximum(site.depth, 1), np.where(site.tissue, 12, 60)
    )
    routes = MCP_Geometric(step_cost, sampling=tuple(site.spacing))
    path_cost, _ = routes.find_costs([start])
    length = min(
        12 + 6 * (site.voxel_count * site.spacing.prod() / 1000) ** 0.7, MAX_TAIL_RADIUS_MM - 5
    )
    inwardness = site.offsets @ site.inward - 0.4 * path_cost
    end = np.argmax(np.where(np.abs(site.radius - length) < 1, inwardness, -np.inf))
    path = site.offsets[
        tuple(np.transpose(routes.traceback(np.unravel_index(end, step_cost.shape))))
    ]
    path = ndimage.gaussian_filter1d(path, 2, axis=0, mode="nearest")
    tail = np.zeros_like(site.image)
    for along, point in zip(np.linspace(0, 1, len(path)), path, strict=True):
        width = length * (0.05 + 0.13 * (1 - along) ** 1.5)
        profile = np.exp(-np.square(site.offsets - point).sum(axis=-1) / (2 * width**2))
        tail = np.maximum(tail, (1 - 0.45 * along) * profile)
    mask, weight = site.select_region(site.compute_junction_cost(2) - 5 * tail * site.white)
    loss = strength * np.maximum(0.62 * weight, 0.85 * tail) * (site.radius < MAX_TAIL_RADIUS_MM)
    return site.image - loss * np.clip(site.denoised - 0.1, 0, 1), mask


def simulate_subcortical_lesion(site, strength):
    """Grow a mottled region geodesically under the cortex, and fill it with copied texture."""
    step_cost = np.where(site.white, 1 + 0.5 * np.maximum(site.depth - 3, 0), 2.8)
    step_cost = np.where(site.denoised > -0.1, step_cost, 14) * np.exp(
        0.3 * site.sample_random_field(2)
    )
    mask, weight = site.select_region(
        0.6 * site.compute_geodesic_distance(step_cost) + 0.4 * site.compute_junction_cost(4)
    )
    # Runs of voxels from deep white matter lend the scanner's own noise, free of any anatomy.
    texture = np.resize(site.noise[site.core], step_cost.shape)
    replacement = 0.28 + 0.09 * site.sample_random_field(1.3) + texture
    fraction = 0.9 * strength * weight * np.clip((site.denoised - 0.2) / 0.35, 0, 1)
    return site.image + fraction * (replacement - site.image), mask


def simulate_hyperintensity(site, strength):
    """Resynthesise a brighter, wider cortex with a gradual junction from tissue fractions."""
    mask, weight = site.select_region(
        site.compute_junction_cost(1.5) + site.sample_random_field(2.5)
    )
    depth = site.smooth_values(site.depth, 0.7)
    white_fraction = 0.5 + 0.5 * np.tanh((depth - 2.0 * strength) / (1.2 + 1.3 * strength))
    cortex = 0.42 * strength + 0.6 * np.minimum(site.denoised, 0)
    white = np.maximum(site.denoised, 0.95)
    signal = site.grey + site.contrast * (cortex + white_fraction * (white - cortex))
    noise = [site.contrast * site.noise_sd * site.sample_random_field(0.4) for _ in range(2)]
    rician = (np.hypot(signal + noise[0], noise[1]) - site.grey) / site.contrast
    return site.image + weight * site.tissue_fraction * (rician - site.image), mask


LESION_GENERATORS = {
    "thick": simulate_thickening,
    "blurred": simulate_blurring,
    "sulcal": simulate_sulcal_lesion,
    "transmantle": simulate_transmantle_sign,
    "subcortical": simulate_subcortical_lesion,
    "bright": simulate_hyperintensity,
}
UNSEEN_KINDS = tuple(LESION_GENERATORS)


def insert_unseen_lesion(t1, lesion):
    """Return the skull-stripped scan with the lesion, as floats, and the lesion's mask.

    The mask of a transmantle lesion excludes the thin end of its tail.
    """
    index = t1.grid.to_index(lesion.centre)
    half_width = (
        MAX_TAIL_RADIUS_MM if lesion.kind == "transmantle" else MAX_RADIUS_MM + 3
    ) / t1.grid.spacing
    box, sparse = (
        t1.grid.get_box(index - half_width, index + half_width),
        t1.grid.get_strided_box(50_000),
    )
    site = LesionSite(t1.crop_to_box(box), lesion)
    inward = (
        t1.grid.crop_to_box(sparse).compute_points()[t1.data[sparse] > 0].mean(axis=0)
        - lesion.centre
    )
    site.inward = inward / np.linalg.norm(inward)
    image, inside = LESION_GENERATORS[lesion.kind](site, lesion.strength)
    data = t1.data.astype(np.promote_types(t1.data.dtype, np.float32))
    data[box] += site.contrast * (image - site.image) * (data[box] > 0)
    mask = np.zeros(t1.grid.shape, bool)
    mask[box] = inside
    return t1.with_data(data), t1.with_data(mask)
