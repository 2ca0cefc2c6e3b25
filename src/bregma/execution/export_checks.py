"""Check the space, patient and modality of an image before export, and burn in outlines."""

import numpy as np

from bregma.errors import InputError
from bregma.geometry import IDENTITY, Affine, Grid, Volume, resample, sample_volume
from bregma.geometry.filters import downsample_volume
from bregma.geometry.morphology import erode_mask
from bregma.measure.brain_volume import WHOLE_BRAIN_RANGE_ML
from bregma.measure.edge_agreement import compute_edge_agreement
from bregma.measure.nmi import compute_controlled_nmi
from bregma.registration.linear import register_linear

# Heuristic. A head scan needs less overlap, since its anatomy is compared too.
_MIN_OVERLAP_FRACTION, _MIN_HEAD_OVERLAP_FRACTION = 0.8, 0.2
_MIN_HEAD_EXTENT_MM = 100.0  # Heuristic: a smaller patch has too little anatomy to compare.
_COMPARISON_SPACING_MM, _SHIFT_MM = 2.0, 5.0
_NMI_BIN_COUNT = 32
_GRID_TOLERANCE = 0.05  # Heuristic.
_OUTLINE_BRIGHTNESS = 1.25  # A multiple of the scan's intensity range.
_INTENSITY_RANGE_PERCENTILES = (0, 99.9)
# Limits of `compute_edge_agreement`, each set between the scores of one head and of two heads in
# benchmarks/hospital.py. That for CT and PET was set on blurred MRIs, and separates less well.
_MIN_AGREEMENT, _MIN_BRAIN_MASK_AGREEMENT, _MIN_CT_PET_AGREEMENT = 0.3, 0.11, 0.09
_EROSION_STEP_MM, _EROSION_COUNT = 2.0, 4  # A brain mask may have been dilated.
_EROSION_MARGIN = 1.05  # Keeps each radius above a whole number of voxels.
_MIN_REGISTERED_EXTENT_MM = 40.0  # Heuristic.
# The Hounsfield ranges of air and soft tissue. The fraction and the correlation are heuristic.
_AIR_HU, _SOFT_TISSUE_HU, _MIN_CT_FRACTION = (-1100, -900), (5, 100), 0.02
_MIN_SAME_MODALITY_CORRELATION = 0.9
_SAMPLE_COUNT = 200_000
_SOURCE_ADVICE = "`like` must be the series in the image's space: after `register`, the fixed scan"


def have_same_voxels(first: Grid, second: Grid) -> bool:
    """Return whether two grids have the same voxel centres, in any of the 48 axis layouts."""
    first_ras, second_ras = (
        grid.permute_axes(order).crop_to_box(flips)
        for grid in (first, second)
        for order, flips in [grid.find_ras_layout()]
    )
    return first_ras.matches(second_ras, _GRID_TOLERANCE)


def check_same_space(image: Volume, scan: Volume, *, is_labels: bool) -> None:
    """Raise InputError unless `image` is in the world space of `scan`.

    Any two heads scanned at the isocentre overlap, so a head image on a different grid must also
    have a higher normalised mutual information with `scan` than it has after a 5 mm translation.
    """
    if have_same_voxels(image.grid, scan.grid):
        return
    overlap = _compute_overlap_fraction(image, scan, only_labels=is_labels)
    if not is_labels:
        overlap = max(overlap, _compute_overlap_fraction(scan, image))
    # Two slabs of one head may overlap little, so their anatomy decides.
    is_head = (
        not is_labels and np.median(image.grid.spacing * image.grid.shape) > _MIN_HEAD_EXTENT_MM
    )
    if overlap < (_MIN_HEAD_OVERLAP_FRACTION if is_head else _MIN_OVERLAP_FRACTION):
        raise InputError(
            f"only {overlap:.0%} of it lies within the source series. {_SOURCE_ADVICE}"
        )
    if is_head:
        shifts = [
            Affine.rigid(shift=sign * _SHIFT_MM * axis) for axis in np.eye(3) for sign in (1, -1)
        ]
        downsampled = (
            downsample_volume(scan, _COMPARISON_SPACING_MM),
            downsample_volume(image, _COMPARISON_SPACING_MM),
        )
        scores = compute_controlled_nmi(*downsampled, [IDENTITY, *shifts], bins=_NMI_BIN_COUNT).nmi
        if scores is not None and scores[0] <= max(scores[1:]):
            raise InputError(
                f"its anatomy doesn't line up with the source series. {_SOURCE_ADVICE}"
            )


def matches_anatomy(image: Volume, scan: Volume, *, is_labels: bool) -> bool | None:
    """Return whether `image` shows the head in `scan` where it lies, or None if that is unknown.

    Labels smaller than a brain need not follow any edge, so they can only confirm a match.
    """
    if not is_labels:
        if (agreement := compute_edge_agreement(image, scan)) is None:
            return None
        if agreement >= _MIN_AGREEMENT:
            return True
        is_mri_pair = infer_modality(image, scan) == infer_modality(scan, scan) == "MR"
        return not is_mri_pair and agreement >= _MIN_CT_PET_AGREEMENT
    mask = image.as_mask()
    if mask.compute_mask_ml() < WHOLE_BRAIN_RANGE_ML[0]:
        return (compute_edge_agreement(mask, scan) or 0) >= _MIN_AGREEMENT or None
    is_match = None
    step_mm = max(_EROSION_STEP_MM, float(mask.grid.spacing.min()))
    for radius_mm in (index * step_mm * _EROSION_MARGIN for index in range(_EROSION_COUNT)):
        if (
            agreement := compute_edge_agreement(
                erode_mask(mask, radius_mm) if radius_mm else mask, scan
            )
        ) is None:
            break
        if is_match := agreement >= _MIN_BRAIN_MASK_AGREEMENT:
            break
    return is_match


def is_same_head(image: Volume, scan: Volume) -> bool:
    """Return whether two scans match after a rigid registration, or are too small to compare.

    A deformable transform would make any two heads alike, so a result's own is not used.
    """
    extents = [np.median(volume.grid.spacing * volume.grid.shape) for volume in (image, scan)]
    if min(extents) < _MIN_REGISTERED_EXTENT_MM:
        return True
    grid = downsample_volume(scan, _COMPARISON_SPACING_MM).grid
    resampled = resample(image, register_linear(scan, image).transform, onto=grid, fill=np.nan)
    return matches_anatomy(resampled, scan, is_labels=False) is not False


def infer_modality(image: Volume, scan: Volume) -> str:
    """Return MR, CT or PT: from provenance, Hounsfield values, or likeness to the source `scan`."""
    if (modality := image.provenance.modality) in ("MR", "CT", "PT"):
        return str(modality)
    subsampled = image.crop_to_box(image.grid.get_strided_box(_SAMPLE_COUNT))
    values = subsampled.data.ravel().astype(np.float64)
    fractions = [
        ((low < values) & (values < high)).mean() for low, high in (_AIR_HU, _SOFT_TISSUE_HU)
    ]
    if min(fractions) > _MIN_CT_FRACTION:
        return "CT"
    if scan.provenance.modality in ("CT", "PT"):
        pairs = np.array(
            [values, sample_volume(scan, subsampled.grid.compute_points(), fill=np.nan).ravel()]
        )
        pairs = pairs[:, np.isfinite(pairs).all(axis=0)]
        is_varied = pairs.size and np.ptp(pairs, axis=1).all()
        if is_varied and np.corrcoef(pairs)[0, 1] > _MIN_SAME_MODALITY_CORRELATION:
            return scan.provenance.modality
    return "MR"


def burn_in_outline(scan: Volume, labels: Volume) -> Volume:
    """Return `scan` with the outline of `labels` drawn above its highest intensity."""
    mask = labels.as_mask()
    outline = mask.data & ~erode_mask(mask, float(np.median(scan.grid.spacing))).data
    low, high = np.nanpercentile(scan.data, _INTENSITY_RANGE_PERCENTILES)
    high = high if high > low else np.nanmax(scan.data)
    outline_value = low + _OUTLINE_BRIGHTNESS * (high - low)
    if scan.data.dtype.kind != "f":
        high, outline_value = np.floor(high), np.ceil(outline_value)
    return scan.with_data(np.where(outline, outline_value, np.minimum(scan.data, high)))


def _compute_overlap_fraction(
    source: Volume, target: Volume, *, only_labels: bool = False
) -> float:
    """Return the fraction of the voxels, or labelled voxels, of `source` inside `target`."""
    if only_labels:
        source = source.crop_to_box(source.find_bounding_box())
    subsampled = source.crop_to_box(source.grid.get_strided_box(_SAMPLE_COUNT))
    points = subsampled.grid.compute_points()
    if only_labels and subsampled.as_mask().data.any():
        points = points[subsampled.as_mask().data]
    return float(
        sample_volume(target.with_data(np.ones(target.grid.shape, bool)), points, "nearest").mean()
    )
