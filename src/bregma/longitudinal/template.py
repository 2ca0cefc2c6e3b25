"""An unbiased within-subject space, in which every visit is treated alike.

References:
    Reuter et al., Within-subject template estimation for unbiased longitudinal image analysis,
    NeuroImage, 2012.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bregma.compute import Array
from bregma.geometry import Affine, Grid, Volume, resample, resample_labels
from bregma.geometry.morphology import compute_distance_map, dilate_mask, erode_mask
from bregma.measure.brain_volume import WHOLE_BRAIN_RANGE_ML
from bregma.preprocessing.brain_extraction import extract_brain
from bregma.preprocessing.brain_preparation import detect_stripped_mask
from bregma.registration.linear import ScanPair, refine_symmetric
from bregma.registration.mutual_information import MutualInformation
from bregma.registration.pyramid import Pyramid, normalise_intensities, sample_mask_points

# These constants are heuristic.
_MIN_SPACING_MM = 1.0
_DRAFT_SPACING_MM = 1.5
_HEAD_MARGIN_MM = 8.0
_HEAD_SAMPLE_COUNT = 20_000
_MIN_FOREGROUND_INTENSITY = 0.1
_MIN_TISSUE_TO_MEDIAN_RATIO = 0.6
_PADDING_CORE_MM, _PADDING_REACH_MM = 1.5, 8.0
_SKULL_DISTANCE_RANGE_MM = (2.0, 12.0)
_EDGE_MARGIN_MM = 2.0


@dataclass(frozen=True)
class SubjectSpace:
    """The mean pose of a subject's visits.

    Attributes:
        transforms: The rigid transform from template points to each visit's points.
        draft: The mean of the visits, at low resolution and without bias correction.
        mask: The brain mask, on the template's grid.
        is_stripped: Whether each visit is skull-stripped.
    """

    transforms: list[Affine]
    draft: Volume
    mask: Volume
    is_stripped: list[bool]


def build_subject_space(scans: Sequence[Volume], poses: Sequence[Affine]) -> SubjectSpace:
    """Find the mean pose and the brain, from `poses` that map any common space to each scan."""
    pyramids = [Pyramid(scan, finest_spacing=_DRAFT_SPACING_MM) for scan in scans]
    heads = [sample_mask_points(pyramid.head, _HEAD_SAMPLE_COUNT) for pyramid in pyramids]
    poses = centre_transforms(poses, heads)
    points = np.concatenate([pose.inverse()(h) for pose, h in zip(poses, heads, strict=True)])
    spacing = max(round(min(float(scan.grid.spacing.min()) for scan in scans), 1), _MIN_SPACING_MM)
    grid = _build_lattice_grid(points, spacing)
    draft = _build_draft(scans, poses, _build_lattice_grid(points, max(spacing, _DRAFT_SPACING_MM)))
    stripped_masks = _detect_stripped_masks(scans)
    brains = [
        resample_labels(mask, pose, onto=grid).data
        for mask, pose in zip(stripped_masks, poses, strict=True)
        if mask is not None
    ]
    if len(brains) == len(scans):
        mask = Volume(np.any(brains, axis=0), grid)
    else:
        mask = resample_labels(extract_brain(draft), onto=grid)
    # The jaw and the neck move between visits, so the final poses are fitted to the brain.
    reference = Pyramid(draft, mask, finest_spacing=_DRAFT_SPACING_MM)
    poses = [
        refine_symmetric(ScanPair(reference, pyramid), pose, "rigid", MutualInformation)
        for pyramid, pose in zip(pyramids, poses, strict=True)
    ]
    is_stripped = [mask is not None for mask in stripped_masks]
    return SubjectSpace(centre_transforms(poses, heads), draft, mask, is_stripped)


def centre_transforms(transforms: Sequence[Affine], heads: Sequence[Array]) -> list[Affine]:
    """Move the common fixed space of rigid `transforms` to their mean position and rotation.

    `heads` holds (n, 3) points in each moving space, whose centroid is the centre of rotation.
    """
    from scipy.spatial.transform import Rotation

    pairs = zip(transforms, heads, strict=True)
    centre = np.mean([pose.inverse()(head.mean(axis=0, dtype=float)) for pose, head in pairs], 0)
    rotation = Rotation.from_matrix([pose.matrix[:3, :3] for pose in transforms]).mean()
    shift = np.mean([pose(centre) for pose in transforms], axis=0) - centre
    from_mean = Affine.from_linear(centre, rotation.as_matrix(), shift).inverse()
    return [Affine(pose.matrix @ from_mean.matrix) for pose in transforms]


def average_images(images: Sequence[Array]) -> Array:
    """Return the mean of the finite values at each voxel, and NaN where there are none."""
    total = np.sum([np.nan_to_num(image) for image in images], axis=0)
    count = np.sum([np.isfinite(image) for image in images], axis=0, dtype=np.float32)
    return np.asarray(total / np.where(count > 0, count, np.nan), np.float32)


def resample_visit(scan: Volume, transform: Affine, grid: Grid) -> Volume:
    """Resample `scan` onto the template's `grid`, with NaN outside its field of view."""
    return resample(scan, transform, onto=grid, interpolation="cubic", fill=np.nan)


def find_coverage(
    scan: Volume, transform: Affine, space: SubjectSpace, *, is_stripped: bool = False
) -> Volume:
    """Return the template's voxels at which `scan` has reliable data.

    This omits the outermost slices, and zero padding where the template has brain tissue.
    """
    grid, draft = space.mask.grid, space.draft
    is_valid = np.isfinite(scan.data)
    if is_stripped and not all(space.is_stripped):
        is_valid &= scan.data != 0
    for axis in range(3):
        np.moveaxis(is_valid, axis, 0)[[0, -1]] = False
    covered = resample(scan.with_data(is_valid), transform, onto=grid, interpolation="nearest")
    if not is_stripped:
        is_zero = resample(
            scan.with_data(scan.data == 0), transform, onto=draft.grid, interpolation="nearest"
        )
        brain = resample_labels(space.mask, onto=draft.grid).data
        tissue = draft.data > _MIN_TISSUE_TO_MEDIAN_RATIO * np.nanmedian(draft.data[brain])
        core = erode_mask(is_zero, _PADDING_CORE_MM).data & brain & tissue
        if core.any():
            padding = is_zero.data & dilate_mask(draft.with_data(core), _PADDING_REACH_MM).data
            padding_mask = dilate_mask(draft.with_data(padding), float(scan.grid.spacing.max()))
            covered = covered.with_data(
                covered.data & ~resample_labels(padding_mask, onto=grid).data
            )
    return erode_mask(covered, _EDGE_MARGIN_MM)


def measure_skull_scales(scans: Sequence[Volume], space: SubjectSpace) -> Array:
    """Return the volume of each visit's skull relative to the template's, by an affine fit."""
    distance = compute_distance_map(resample_labels(space.mask, onto=space.draft.grid))
    low, high = _SKULL_DISTANCE_RANGE_MM
    shell = space.draft.with_data((distance > low) & (distance < high))
    reference = Pyramid(space.draft, shell, finest_spacing=_DRAFT_SPACING_MM)
    fits = [
        refine_symmetric(
            ScanPair(reference, Pyramid(scan, finest_spacing=_DRAFT_SPACING_MM)),
            pose,
            "affine",
            MutualInformation,
        )
        for scan, pose in zip(scans, space.transforms, strict=True)
    ]
    return np.array([np.linalg.det(fit.matrix) for fit in fits])


def _detect_stripped_masks(scans: Sequence[Volume]) -> list[Volume | None]:
    """Return the brain mask of each skull-stripped scan, and None for each other scan."""
    masks = [detect_stripped_mask(scan) for scan in scans]
    if not any(masks):
        return masks
    # On its own, a stripped brain that the field of view cuts can't be told from a slab.
    return [
        mask or (scan.as_mask() if scan.compute_mask_ml() <= WHOLE_BRAIN_RANGE_ML[1] else None)
        for scan, mask in zip(scans, masks, strict=True)
    ]


def _build_lattice_grid(points: Array, spacing: float) -> Grid:
    """Return a RAS grid around `points`, whose voxel centres are multiples of `spacing`."""
    low = np.floor((points.min(axis=0) - _HEAD_MARGIN_MM) / spacing).astype(int)
    high = np.ceil((points.max(axis=0) + _HEAD_MARGIN_MM) / spacing).astype(int)
    return Grid.from_centre(high - low + 1, spacing, (low + high) / 2 * spacing)


def _build_draft(scans: Sequence[Volume], poses: Sequence[Affine], grid: Grid) -> Volume:
    """Average the scans at equal median intensity, treating zero padding as missing."""
    images = []
    for scan, pose in zip(scans, poses, strict=True):
        image = resample(normalise_intensities(scan), pose, onto=grid, fill=np.nan).data
        images.append(np.where(image > 0, image, np.nan))
    shared = np.all([image > _MIN_FOREGROUND_INTENSITY for image in images], axis=0)
    scales = [np.median(image[shared]) if shared.any() else 1 for image in images]
    mean = average_images([image / scale for image, scale in zip(images, scales, strict=True)])
    return Volume(np.nan_to_num(mean), grid)
