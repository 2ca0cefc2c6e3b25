"""Resection cavity segmentation: regions that are tissue in the MRI and anechoic in the sweep.

Candidates are connected components of level sets of the median-filtered sweep. A cavity must have a
posterior wall, which an acoustic shadow lacks, a step edge all around, which hypoechoic tissue
lacks, and tissue in the MRI, which a ventricle lacks.

Only intensity ranks are used, so gamma and gain have no effect. Ties count against a cavity, so
clipping and quantisation can only weaken the evidence for a wall.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from bregma.compute import Array
from bregma.geometry import Volume, resample, sample_volume
from bregma.geometry.filters import gaussian_filter_mm, gaussian_filter_voxels
from bregma.geometry.grid import Box
from bregma.geometry.morphology import (
    compute_depth_map,
    compute_distance_map,
    dilate_mask,
    erode_mask,
)
from bregma.ultrasound.normalisation import NormalisedUltrasound
from bregma.ultrasound.rank_transform import IntensityRanks

# Fractions of the sweep at which level sets are taken. The last limits a cavity's size.
_LEVELS = (0.01, 0.02, 0.035, 0.055, 0.08, 0.12, 0.17, 0.24, 0.33, 0.45)
_MAX_LEVEL = 0.5
_UNCERTAIN_FRACTION = 0.05
# Set on the 11 real sweeps, with and without carved cavities. Each row is sufficient:
# minimum volume in mL, wall AUC, and rank gap from the level to the wall's lower quartile.
_WALL_CRITERIA = ((0.4, 0.97, 0.18), (1.0, 0.995, 0.0), (1.0, 0.9, 0.45))
_MIN_VOLUME_ML = min(volume_ml for volume_ml, _, _ in _WALL_CRITERIA)
_SHELL_MM = (1.0, 2.3)
_MAX_OPEN_FRACTION, _MAX_SHADOWED_FRACTION = 0.15, 0.2  # of the wall
# Set on simulated shadows whose noise rises with depth. Steps are differences of rank.
_MIN_POSTERIOR_STEP, _MIN_POSTERIOR_SHARPNESS, _MAX_NOISE_RANK = 0.03, 0.5, 0.6
# Set on open cavities carved into six real sweeps.
_MIN_ECHOGENIC_RANK = 0.7
_MAX_LOBE_AUC = 0.85
# Set on those, and on two cavities in further sweeps that leaked into dark tissue and a shadow.
_MAX_SPECKLE_SDS, _DEEP_FRACTION, _WALL_BLUR_MM = 1.75, 0.15, 1.5
# Set on the six sweeps: the boundary's position from the fluid's rank to the wall's. Ranks saturate
# at a bright wall, so its half-maximum lies nearer the wall's rank.
_WALL_RANKS, _WALL_FRACTIONS = (0.6, 0.85, 0.95), (0.4, 0.6, 0.8)
# A beam is shadowed if it stays below this position from the fluid's rank to the median wall's.
_SHADOW_FRACTION, _SHADOW_OFFSETS_MM, _SHADOW_CLOSING_MM = 0.3, (0, 1, 2), 4.0
# The remaining constants are heuristic.
_MIN_POSTERIOR_COSINE = 0.45  # between the beam and the posterior wall's normal
_CROP_MARGIN_MM = 10.0
_MIN_CSF_FRACTION = 0.65
_OPENING_RADIUS_MM = 1.5
_MIN_TISSUE_DISTANCE_MM, _MIN_MEDIAN_DISTANCE_MM = 1, 3  # from the MRI's fluid
_CAVITY_MARGIN_MM, _SHADOW_MARGIN_MM = 1.5, 4.0
_MIN_CORE_MM3_PER_ML = 100  # Dilation multiplies a compact core's volume by less than 10.
# Distances in mm along the beam from where it exits a candidate, at which ranks are sampled.
_FLUID_OFFSETS_MM, _WALL_OFFSETS_MM, _DISTAL_OFFSETS_MM = (-1.5, -5), (2.5, 4), (6, 8)
_GRADIENT_STEP_MM = 1.5
_VOTE_SIGMA_VOXELS, _VOTE_OPENING_MM, _VOTE_DILATION_MM = 2.5, 2.0, 3.0
_MIN_WALL_COSINE = -0.5  # Excludes the side that faces the probe, where a cavity may be open.
_WALL_QUANTILE = 0.25
# Region growing on the fine grid.
_GROWTH_MARGIN_MM, _MAX_GROWTH_MM, _WALL_RANGE_MM = 6.0, 2.1, (1.5, 3.5)
_RANK_SIGMA_MM, _WALL_SIGMA_MM, _BOUNDARY_SIGMA_MM = 0.4, 2.0, 0.5
_NEAR_FIELD_MM, _DEBRIS_RADIUS_MM = 2.5, 2.5
MAX_OPENING_DEPTH_MM = 5.0  # the near field, which hides a cavity's opening, and a margin
_MIN_RANK_DROP = 0.08  # from an earlier sweep to a cavity's level


@dataclass(frozen=True)
class CavitySegmentation:
    """The result of cavity segmentation, as masks on the sweep's grid.

    `uncertain` is anechoic in the sweep and tissue in the MRI, but not confirmed as `cavity`.
    `extent` is the best estimate of all removed tissue: `cavity`, with its parts next to a shadow
    and the debris along its wall. `unverified` is the part of `cavity` that no earlier sweep shows
    to have been echogenic.
    """

    cavity: Volume
    uncertain: Volume
    extent: Volume
    unverified: Volume

    @property
    def volume_ml(self) -> float:
        """The volume of the cavity in mL."""
        return self.cavity.compute_mask_ml()

    @property
    def uncertain_ml(self) -> float:
        """The volume of the uncertain region in mL."""
        return self.uncertain.compute_mask_ml()


def segment_resection_cavity(
    ultrasound: NormalisedUltrasound, csf_fraction: Volume, earlier_ranks: Volume | None = None
) -> CavitySegmentation:
    """Run cavity segmentation on `ultrasound`, a sweep at about 0.5 mm, against its MRI.

    Level sets of the intensity ranks are tested from dark to bright. A component is accepted if its
    beams exit through a posterior wall and a step edge encloses it. Its part that was tissue in the
    MRI is then grown to the wall at full resolution.

    `csf_fraction` is the registered MRI, scaled to 0 for tissue and 1 for CSF or bone, with NaN
    where it has no data. `earlier_ranks` is each voxel's highest intensity rank in earlier sweeps.
    An enclosed region that was always dark is no cavity.
    """
    ranks = IntensityRanks.from_image(ultrasound.image)
    coarse = ranks.median
    coarse_csf = resample(csf_fraction, onto=coarse.grid, fill=np.nan)
    # Morphological opening removes the sulci, which count as the tissue around them.
    csf_distance = compute_distance_map(
        _open_mask(coarse_csf.with_data(coarse_csf.data > _MIN_CSF_FRACTION), _OPENING_RADIUS_MM)
    )
    was_tissue = np.isfinite(coarse_csf.data) & (csf_distance > _MIN_TISSUE_DISTANCE_MM)

    depth = compute_depth_map(coarse.with_data(np.isfinite(coarse.data)))
    earlier = np.full(coarse.grid.shape, np.nan, np.float32)
    if earlier_ranks is not None:
        earlier = resample(earlier_ranks, onto=coarse.grid, fill=np.nan).data

    cavity, unverified = np.zeros((2, *ultrasound.image.grid.shape), bool)
    accepted, accepted_level_sets = np.zeros((2, *coarse.grid.shape), bool)
    for box, region, level_set, level in _find_level_sets(ranks):
        local_ranks = ranks.crop(box)
        if accepted[box][region.data].mean() > 0.5 and not _adds_fluid(
            region, accepted[box], local_ranks
        ):
            continue
        fluid = _select_by_posterior_wall(region, local_ranks.median, ultrasound.apex)
        for component in _split_components(_open_mask(fluid, _OPENING_RADIUS_MM)):
            if accepted[box][component.data].any() and not _adds_fluid(
                component, accepted[box], local_ranks
            ):
                continue
            if not _has_wall(component, level_set, local_ranks, level, ultrasound.apex, depth[box]):
                continue
            accepted[box] |= component.data
            accepted_level_sets[box] |= region.data
            fluid_level = min(level, _estimate_fluid_level(component, local_ranks, ultrasound.apex))
            seed = component.data & was_tissue[box] & (local_ranks.median.data <= fluid_level)
            for resected in _split_components(
                _open_mask(component.with_data(seed), _OPENING_RADIUS_MM)
            ):
                # A thin region along a ventricle is registration error.
                is_near_csf = np.median(csf_distance[box][resected.data]) <= _MIN_MEDIAN_DISTANCE_MM
                if is_near_csf or resected.compute_mask_ml() < _MIN_VOLUME_ML / 2:
                    continue
                rank_drop = earlier[box][resected.data] - level
                is_enclosed = depth[box][resected.data].min() > MAX_OPENING_DEPTH_MM
                if is_enclosed and np.mean(rank_drop <= _MIN_RANK_DROP) > 0.5:
                    continue
                grown = _grow_to_wall(resected, fluid_level, ranks.fine, ultrasound.apex)
                cavity |= grown
                if np.mean(rank_drop > _MIN_RANK_DROP) <= 0.5:
                    unverified |= grown

    fine_cavity = ultrasound.image.with_data(cavity)
    near_cavity = dilate_mask(
        coarse.with_data(resample(fine_cavity, onto=coarse.grid).data > 0.5), _CAVITY_MARGIN_MM
    ).data
    fluid_fraction = accepted.sum() / np.isfinite(coarse.data).sum()
    darkest = accepted_level_sets | (coarse.data <= fluid_fraction + _UNCERTAIN_FRACTION)
    uncertain, shadow = (
        _open_mask(coarse.with_data(mask & was_tissue & ~near_cavity), _OPENING_RADIUS_MM)
        for mask in (darkest, accepted_level_sets)
    )
    # A shadow that touches a cavity hides the wall between them, which may be tumour.
    fine_uncertain, near_shadow = (
        resample(mask, onto=fine_cavity.grid).data > 0.5
        for mask in (uncertain, dilate_mask(shadow, _SHADOW_MARGIN_MM))
    )
    return CavitySegmentation(
        fine_cavity.with_data(cavity & ~near_shadow),
        fine_cavity.with_data(fine_uncertain | (cavity & near_shadow)),
        _include_debris(fine_cavity),
        fine_cavity.with_data(unverified & ~near_shadow),
    )


def _find_level_sets(ranks: IntensityRanks) -> Iterator[tuple[Box, Volume, Array, float]]:
    """Yield each dark component's box, its mask and all components' there, and its rising level."""
    median = ranks.median
    inside = np.isfinite(median.data)
    margins = np.ceil(_CROP_MARGIN_MM / median.grid.spacing).astype(int)
    for level in sorted({ranks.round_up(fraction) for fraction in _LEVELS}):
        if level > _MAX_LEVEL:
            return
        labels = ndimage.label(
            erode_mask(median.with_data(median.data <= level), _OPENING_RADIUS_MM).data
        )[0]
        for label, bounds in enumerate(ndimage.find_objects(labels), 1):
            if (
                labels[bounds] == label
            ).sum() * median.grid.voxel_volume < _MIN_CORE_MM3_PER_ML * _MIN_VOLUME_ML:
                continue
            box = tuple(
                slice(max(axis.start - margin, 0), axis.stop + margin)
                for axis, margin in zip(bounds, margins, strict=True)
            )
            region, level_set = (
                dilate_mask(median.crop_to_box(box).with_data(cores), _OPENING_RADIUS_MM).data
                & inside[box]
                for cores in (labels[box] == label, labels[box] > 0)
            )
            yield box, Volume(region, median.grid.crop_to_box(box)), level_set, level


def _adds_fluid(region: Volume, accepted: Array, ranks: IntensityRanks) -> bool:
    """Return whether `region` adds a lobe that is as dark as its `accepted` part.

    A higher level set around a cavity may instead add a hypoechoic rim of tumour.
    """
    lobes = _open_mask(region.with_data(region.data & ~accepted), _OPENING_RADIUS_MM).data
    fluid, added = (ranks.unfiltered.data[region.data & mask] for mask in (accepted, lobes))
    return len(added) > 0 and _compute_auc(fluid, added) < _MAX_LOBE_AUC


def _compute_auc(darker: Array, brighter: Array) -> float:
    """Return the probability that a value of `brighter` strictly exceeds one of `darker`."""
    return float(np.searchsorted(np.sort(darker), brighter).mean() / len(darker))


def _trace_beams(region: Volume, apex: Array) -> tuple[Array, Array]:
    """Return where each voxel's beam has left `region`, to within 1 mm, and its unit direction."""
    points = region.grid.to_world(np.argwhere(region.data))
    beams = (points - apex) / np.linalg.norm(points - apex, axis=1, keepdims=True)
    filled = region.with_data(ndimage.binary_fill_holes(region.data).astype(np.float32))
    active = np.arange(len(points))
    while len(active):
        points[active] += beams[active]
        active = active[sample_volume(filled, points[active]) > 0.5]
    return points, beams


def _select_by_posterior_wall(region: Volume, median: Volume, apex: Array) -> Volume:
    """Return the part of `region` whose beams exit through a step edge that faces the probe."""
    points, beams = _trace_beams(region, apex)

    def sample_rank(offsets: Array) -> Array:
        return sample_volume(median, points + offsets, fill=np.nan)

    before = sample_rank(_FLUID_OFFSETS_MM[0] * beams)
    after = np.fmin(
        sample_rank(_WALL_OFFSETS_MM[0] * beams), sample_rank(_WALL_OFFSETS_MM[1] * beams)
    )
    # Noise that grows with depth also ends a shadow, but by a ramp and not a step.
    beyond = np.minimum(
        np.fmin(
            sample_rank(_DISTAL_OFFSETS_MM[0] * beams), sample_rank(_DISTAL_OFFSETS_MM[1] * beams)
        ),
        _MAX_NOISE_RANK,
    )
    ramp = beyond - np.fmin(before, sample_rank(_FLUID_OFFSETS_MM[1] * beams))
    min_step = np.fmax(_MIN_POSTERIOR_STEP, _MIN_POSTERIOR_SHARPNESS * ramp)
    gradient = np.stack(
        [
            sample_rank(beams + step) - sample_rank(beams - step)
            for step in _GRADIENT_STEP_MM * np.eye(3)
        ],
        1,
    )
    faces_probe = (gradient * beams).sum(axis=1) > _MIN_POSTERIOR_COSINE * np.linalg.norm(
        gradient, axis=1
    )
    votes = np.zeros(region.grid.shape, np.float32)
    # An echogenic wall suffices: it may be thin, with hypoechoic tumour behind it.
    is_echogenic = np.fmax(sample_rank(0 * beams), sample_rank(beams)) > _MIN_ECHOGENIC_RANK
    votes[region.data] = is_echogenic | (faces_probe & (after - before > min_step))
    majority = region.with_data(
        region.data
        & (
            gaussian_filter_voxels(votes, _VOTE_SIGMA_VOXELS)
            > 0.5 * gaussian_filter_voxels(region.data, _VOTE_SIGMA_VOXELS)
        )
    )
    # Beams graze the sides of even a true cavity.
    return region.with_data(
        region.data & dilate_mask(_open_mask(majority, _VOTE_OPENING_MM), _VOTE_DILATION_MM).data
    )


def _has_wall(
    component: Volume, region: Array, ranks: IntensityRanks, level: float, apex: Array, depth: Array
) -> bool:
    """Return whether a step edge encloses `component`, a part of the level set `region`.

    The rest of `region` is no wall: it is a shadow, or fluid beyond a sheet of haemostat. `depth`
    is the distance in mm from the sweep's boundary.
    """
    if component.compute_mask_ml() < _MIN_VOLUME_ML:
        return False
    outer, inner = (
        (distance > _SHELL_MM[0]) & (distance <= _SHELL_MM[1])
        for distance in (compute_distance_map(component), compute_depth_map(component))
    )
    centre = component.compute_mask_centroid()
    offsets = component.grid.to_world(np.argwhere(outer)) - centre
    axial_offsets = offsets @ (centre - apex) / np.linalg.norm(centre - apex)
    is_lateral_or_distal = axial_offsets > _MIN_WALL_COSINE * np.linalg.norm(offsets, axis=1)
    unfiltered = ranks.unfiltered.data
    # Poor contact darkens the sweep's side too.
    if np.isnan(unfiltered[outer][is_lateral_or_distal]).mean() > _MAX_OPEN_FRACTION:
        return False
    outer &= np.isfinite(unfiltered)
    if region[outer].mean() > _MAX_SHADOWED_FRACTION:
        return False
    # At a cavity's opening, the shell lies in the layer of fluid on the brain's surface.
    wall = unfiltered[outer & ~region & (depth > _SHELL_MM[1])]
    if not len(wall):
        return False
    auc = _compute_auc(unfiltered[inner], wall)  # Speckle is included.
    gap = ranks.round_down(float(np.quantile(ranks.median.data[outer], _WALL_QUANTILE))) - level
    return any(
        component.compute_mask_ml() >= min_volume_ml and auc >= min_auc and gap >= min_gap
        for min_volume_ml, min_auc, min_gap in _WALL_CRITERIA
    )


def _estimate_fluid_level(component: Volume, ranks: IntensityRanks, apex: Array) -> float:
    """Return the highest rank that the speckle of the fluid in `component` can explain.

    Noise rises with depth, so the fluid is brightest in its deepest part.
    """
    median = ranks.median.data[component.data]
    ranges = np.linalg.norm(component.grid.to_world(np.argwhere(component.data)) - apex, axis=1)
    deep_median = np.median(median[ranges >= np.quantile(ranges, 1 - _DEEP_FRACTION)])
    speckle_sd = np.std(ranks.unfiltered.data[component.data] - median)
    return float(max(np.median(median), deep_median) + _MAX_SPECKLE_SDS * speckle_sd)


def _grow_to_wall(component: Volume, level: float, ranks: Volume, apex: Array) -> Array:
    """Grow `component` on the grid of `ranks` until the rank rises from `level` to the wall's.

    The result includes what the fluid encloses, and the probe's reverberation above it.
    """
    coarse = ranks.with_data(resample(component, onto=ranks.grid).data > 0.5)
    box = coarse.find_bounding_box(_GROWTH_MARGIN_MM)
    rank, distance = (
        gaussian_filter_mm(ranks.crop_to_box(box), _RANK_SIGMA_MM).data,
        compute_distance_map(coarse.crop_to_box(box)),
    )
    wall = (distance > _WALL_RANGE_MM[0]) & (distance <= _WALL_RANGE_MM[1]) & np.isfinite(rank)
    sigma = _WALL_SIGMA_MM / ranks.grid.spacing
    wall_rank = gaussian_filter_voxels(np.where(wall, rank, 0), sigma) / (
        gaussian_filter_voxels(wall, sigma) + 1e-6
    )
    fraction = np.interp(wall_rank, _WALL_RANKS, _WALL_FRACTIONS)
    core = ranks.crop_to_box(box).with_data((distance <= _MAX_GROWTH_MM) & (rank <= level))
    # A wider band than the wall's blur would be dark tissue or a shadow.
    rim = (distance <= _MAX_GROWTH_MM) & dilate_mask(core, _WALL_BLUR_MM).data
    rim &= rank < level + fraction * (wall_rank - level)
    inside = ranks.crop_to_box(box).with_data(np.isfinite(rank))
    fraction_map = inside.with_data(np.where(inside.data, rim | (distance == 0), np.nan))
    fluid = inside.with_data(gaussian_filter_mm(fraction_map, _BOUNDARY_SIGMA_MM).data > 0.5)
    shadow_rank = level + _SHADOW_FRACTION * (np.median(rank[wall]) - level) if wall.any() else 0
    fluid = _remove_shadow_leaks(fluid, inside.with_data(rank), shadow_rank, apex)
    grown = np.zeros(ranks.grid.shape, bool)
    grown[box] = (
        ndimage.binary_fill_holes(fluid.data | _find_reverberation(fluid, inside, apex))
        & inside.data
    )
    return grown


def _remove_shadow_leaks(fluid: Volume, ranks: Volume, shadow_rank: float, apex: Array) -> Volume:
    """Remove the voxels whose beams reach no wall, unless they lie between beams that do.

    A bubble's shadow hides the wall, so the tissue in it is as dark as the fluid.
    """
    exits, beams = _trace_beams(fluid, apex)
    distal = [sample_volume(ranks, exits + mm * beams, fill=np.nan) for mm in _SHADOW_OFFSETS_MM]
    has_wall = fluid.data.copy()
    has_wall[fluid.data] = ~(np.fmax.reduce(distal) < shadow_rank)
    closed = _close_mask(fluid.with_data(has_wall), _SHADOW_CLOSING_MM)
    return fluid.with_data(fluid.data & closed.data)


def _find_reverberation(fluid: Volume, inside: Volume, apex: Array) -> Array:
    """Return the thin layer that beams cross between entering the sweep and reaching `fluid`.

    A layer as thin at the sweep's side is tissue.
    """
    layer_mm = compute_distance_map(fluid) + compute_distance_map(inside.with_data(~inside.data))
    layer = layer_mm <= _NEAR_FIELD_MM
    points = fluid.grid.to_world(np.argwhere(layer))
    steps = _NEAR_FIELD_MM * (points - apex) / np.linalg.norm(points - apex, axis=1, keepdims=True)
    layer[layer] = sample_volume(fluid, points + steps, "nearest") & ~sample_volume(
        inside, points - steps, "nearest"
    )
    return np.asarray(layer)


def _include_debris(cavity: Volume) -> Volume:
    """Return `cavity` with the indentations that clots and bubbles leave in its wall filled."""
    extent = cavity.data.copy()
    if extent.any():
        box = cavity.find_bounding_box(2 * _DEBRIS_RADIUS_MM)
        extent[box] = _close_mask(cavity.crop_to_box(box), _DEBRIS_RADIUS_MM).data
    return cavity.with_data(extent)


def _close_mask(mask: Volume, radius: float) -> Volume:
    return erode_mask(dilate_mask(mask, radius), radius)


def _open_mask(mask: Volume, radius: float) -> Volume:
    return dilate_mask(erode_mask(mask, radius), radius)


def _split_components(mask: Volume) -> Iterator[Volume]:
    labels, count = ndimage.label(mask.data)
    return (mask.with_data(labels == label) for label in range(1, count + 1))
