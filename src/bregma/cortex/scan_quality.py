"""Measures of a T1 that precede the surfaces, and the verdict on them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bregma.compute import run_concurrently
from bregma.cortex.defects import Defects, find_defects, find_exposed_white
from bregma.cortex.image_quality import ImageQuality, measure_image_quality
from bregma.geometry import Volume, sample_volume
from bregma.geometry.morphology import compute_distance_map
from bregma.preprocessing.atlas import Region, load_region_atlas
from bregma.preprocessing.brain_preparation import Brain
from bregma.preprocessing.location import describe_location, describe_mask_location
from bregma.preprocessing.template import load_mni_template
from bregma.preprocessing.tissue_segmentation import Tissue
from bregma.verdict import Verdict

_STRIDE_3 = (slice(None, None, 3),) * 3

# Pairs are (review, fail). The ranges are those of 12 intact T1s from six data sets.
_MAX_VOXEL_SIDE_MM = (1.55, 2.5)
_MAX_RESOLUTION_MM = (2.1, 2.5)  # Intact: up to 1.7. Slices of 3 or 4 mm: from 2.4.
_MAX_ARTEFACT_RATIO = (0.14, 0.25)  # Intact: up to 0.1. Motion of 1 mm and 1 degree: from 0.17.
_MAX_OUTSIDE_VIEW_PERCENT = (1.0, 10.0)
_MAX_HYPERINTENSE_ML = 5.0  # Intact: up to 1.1. A contrast T1: 15.
_MAX_WRAPPED_ML = 2.0
_MAX_MISSING_ML = 3.5
_MAX_EXPOSED_WHITE_ML = 0.8  # Intact: up to 0.25.
_MAX_FLAT_CUT_CM2 = 5.0  # Intact: up to 2. With 9 mL off the frontal poles: from 9.
_MAX_CAVITY_ML = 12.0  # Intact: 0. A simulated brain with wide fissures: 9.
_MAX_LESION_ML = 8.0  # Intact: 0. Most dysplasias are smaller.
# The rest are heuristic.
_MIN_T1_CONTRAST = 0.08
_MIN_PURE_PRIOR = 0.8
_MIN_TISSUE_PRIOR = 0.7
_MISSING_DISTANCE_MM = 4


@dataclass(frozen=True)
class ScanQuality:
    """The quality measures of a T1, which do not depend on the surfaces.

    `contrast` is (white - grey) / white where the template expects those tissues.
    `outside_view_percent` is the cerebrum outside the field of view. Truncation shows in
    `missing_ml`, the template's cerebrum that maps over 4 mm outside the brain, or in
    `bare_white_ml`, the white matter exposed at its edge. Each `_location` names sides and lobes,
    and is empty if there is nothing to locate.
    """

    largest_voxel_side_mm: float
    contrast: float
    outside_view_percent: float
    outside_view_location: str
    missing_ml: float
    missing_location: str
    bare_white_ml: float
    bare_white_location: str
    image: ImageQuality
    defects: Defects

    @property
    def is_t1(self) -> bool:
        """Whether white matter is clearly brighter than grey."""
        return self.contrast > _MIN_T1_CONTRAST


def measure_scan_quality(t1: Volume, brain: Brain, tissue: Tissue) -> ScanQuality:
    """Measure the contrast, coverage, artefacts and defects of `t1`."""
    atlas, from_template = load_region_atlas().crop_to_box(_STRIDE_3), brain.to_template.inverse()
    points, cerebrum = atlas.grid.compute_points(), atlas.data >= Region.WHITE
    grey, white = (load_mni_template(kind).data[_STRIDE_3] * cerebrum for kind in ("gm", "wm"))
    grey_level, white_level = (
        np.median(sample_volume(brain.image, from_template(points[prior > _MIN_PURE_PRIOR])))
        for prior in (grey, white)
    )
    # Use the linear part: the deformable transform would compress the template into the remnant.
    points = points[grey + white > _MIN_TISSUE_PRIOR]
    expected = from_template.linear(points)
    outside = np.isnan(sample_volume(t1, expected, fill=np.nan))
    missing = (
        sample_volume(
            brain.mask.with_data(compute_distance_map(brain.image, 2 * _MISSING_DISTANCE_MM)),
            expected,
            fill=np.inf,
        )
        > _MISSING_DISTANCE_MM
    )
    image_quality, defects, exposed = run_concurrently(
        lambda: measure_image_quality(t1, brain, tissue.regions),
        lambda: find_defects(brain, tissue.regions, 1 - tissue.contrast),
        lambda: find_exposed_white(brain, tissue),
    )
    return ScanQuality(
        float(t1.grid.spacing.max()),
        float((white_level - grey_level) / max(white_level, 1e-6)),
        100 * float(outside.mean()),
        describe_location(points[outside]),
        float(missing.sum() * atlas.grid.voxel_volume / 1000),
        describe_location(points[missing]),
        exposed.compute_mask_ml(),
        describe_mask_location(exposed, brain.to_template.linear),
        image_quality,
        defects,
    )


def assess_scan_quality(scan: ScanQuality) -> Iterator[Verdict]:
    """Yield a verdict for each limit that `scan` exceeds, and a passing one if it is a T1."""
    if not scan.is_t1:
        yield Verdict.from_reason(
            "fail", "This doesn't look like a T1: white matter is no brighter than grey."
        )
    yield from _assess_resolution(scan)
    if scan.outside_view_percent > _MAX_OUTSIDE_VIEW_PERCENT[0]:
        yield Verdict.from_reason(
            "fail" if scan.outside_view_percent > _MAX_OUTSIDE_VIEW_PERCENT[1] else "review",
            f"The brain is cut off: about {scan.outside_view_percent:.0f}% of the cerebrum lies "
            f"outside the scan, in {scan.outside_view_location}.",
        )
    elif scan.is_t1:
        yield from _assess_missing_tissue(scan)
    if scan.is_t1:
        yield from _assess_intensities(scan)
        yield Verdict.from_reason(
            "pass",
            f"The scan resolves about {scan.image.resolution_mm:.1f} mm, and no strong artefact "
            "or missing part of the brain was found.",
        )


def _assess_resolution(scan: ScanQuality) -> Iterator[Verdict]:
    """Report coarse voxels or, if the voxels are fine, a coarse effective resolution."""
    side_mm, image = scan.largest_voxel_side_mm, scan.image
    advice = (
        "too coarse for cortex that is 2 to 3 mm thick. Surfaces need slices of 1.5 mm or less."
    )
    if side_mm > _MAX_VOXEL_SIDE_MM[0]:
        yield Verdict.from_reason(
            "fail" if side_mm > _MAX_VOXEL_SIDE_MM[1] else "review",
            f"Voxels of {side_mm:.1f} mm are {advice}",
        )
    elif scan.is_t1 and image.resolution_mm > _MAX_RESOLUTION_MM[0]:
        yield Verdict.from_reason(
            "fail" if image.resolution_mm > _MAX_RESOLUTION_MM[1] else "review",
            f"The scan resolves at best {image.resolution_mm:.1f} mm along the "
            f"{image.resolution_axis} axis, as after motion or the resampling of thick slices. "
            f"That is {advice}",
        )


def _assess_missing_tissue(scan: ScanQuality) -> Iterator[Verdict]:
    """Report a cavity, and the most specific evidence of a cut."""
    defects, cut = scan.defects, "Part of the brain seems cut off"
    if defects.cavity_ml > _MAX_CAVITY_ML:
        yield Verdict.from_reason(
            "review",
            f"At least {defects.cavity_ml:.0f} mL of {defects.cavity_location} shows no tissue, as "
            "after a resection, a cut or signal loss. The surfaces around it are not cortex.",
        )
    if defects.flat_cut_cm2 > _MAX_FLAT_CUT_CM2:
        yield Verdict.from_reason(
            "review",
            f"{cut}, as by defacing: it ends in a plane of {defects.flat_cut_cm2:.0f} square cm, "
            f"in {defects.flat_cut_location}.",
        )
    elif scan.missing_ml > _MAX_MISSING_ML:
        yield Verdict.from_reason(
            "review",
            f"{cut}: at least {scan.missing_ml:.1f} mL is missing, in {scan.missing_location}.",
        )
    elif scan.bare_white_ml > _MAX_EXPOSED_WHITE_ML:
        yield Verdict.from_reason(
            "review",
            f"{cut}: {scan.bare_white_ml:.1f} mL of white matter has no cortex over it, in "
            f"{scan.bare_white_location}.",
        )


def _assess_intensities(scan: ScanQuality) -> Iterator[Verdict]:
    """Report signal that the tissue classification would misread."""
    image, defects = scan.image, scan.defects
    if image.wrapped_ml > _MAX_WRAPPED_ML:
        yield Verdict.from_reason(
            "review",
            f"Wrap-around folds the scalp onto about {image.wrapped_ml:.0f} mL of brain, in "
            f"{image.wrapped_location}.",
        )
    if image.hyperintense_ml > _MAX_HYPERINTENSE_ML:
        yield Verdict.from_reason(
            "review",
            f"{image.hyperintense_ml:.0f} mL is much brighter than white matter, as with a "
            f"contrast agent or wrap-around, most of all in {image.hyperintense_location}. "
            "The surfaces may follow it. Use a T1 without either.",
        )
    if image.artefact_ratio > _MAX_ARTEFACT_RATIO[0]:
        yield Verdict.from_reason(
            "fail" if image.artefact_ratio > _MAX_ARTEFACT_RATIO[1] else "review",
            f"Deep white matter varies by {image.artefact_ratio:.0%} of the contrast among the "
            f"gyri, where up to {_MAX_ARTEFACT_RATIO[0]:.0%} is expected, most of all in "
            f"{image.artefact_location}. The usual causes are motion, ghosts and noise.",
        )
    if defects.lesion_ml > _MAX_LESION_ML:
        yield Verdict.from_reason(
            "review",
            f"At least {defects.lesion_ml:.0f} mL of white matter in {defects.lesion_location} is "
            "as dark as grey matter, as in a tumour or oedema. It may be taken for cortex.",
        )
