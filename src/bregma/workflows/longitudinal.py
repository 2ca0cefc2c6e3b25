"""Comparison of a subject's visits in an unbiased within-subject template."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import TypeVar

import numpy as np

from bregma.compute import Array
from bregma.errors import InputError
from bregma.geometry import IDENTITY, Affine, Volume, resample
from bregma.geometry.filters import downsample_volume
from bregma.geometry.grid import Box
from bregma.longitudinal.boundary_shift import measure_tissue_volumes
from bregma.longitudinal.matching import MatchedVisits, match_bias_fields, match_t1_visits
from bregma.longitudinal.quality_rules import ComparisonMetrics, assess_comparison
from bregma.longitudinal.template import (
    SubjectSpace,
    average_images,
    build_subject_space,
    find_coverage,
    measure_skull_scales,
    resample_visit,
)
from bregma.measure.background import estimate_background_level
from bregma.preprocessing.contrast import compute_white_to_grey_ratio
from bregma.preprocessing.template import load_mni_template
from bregma.progress import track_stage
from bregma.registration.linear import register_linear
from bregma.registration.quality_metrics import compute_quality_metrics
from bregma.registration.quality_rules import assess_head_registration
from bregma.result import Result
from bregma.verdict import Verdict
from bregma.workflows.inputs import assess_input, track_inputs

Item = TypeVar("Item")

# Heuristic: every visit is held in memory several times.
MAX_VISIT_COUNT = 30
# These are heuristic.
_MIN_COMPARED_ML = 50.0
_BRAIN_MARGIN_MM = 8.0
_CONTRAST_SPACING_MM = 3.0
_PERCENT = np.float32(100)


@dataclass(frozen=True)
class VolumeChange:
    """One visit's volume of brain tissue in the compared region, relative to the first visit's.

    Attributes:
        brain_ml: The volume of grey and white matter.
        change_ml: Its difference from the first visit's.
        change_percent: That difference in percent. Atrophy is negative.
        skull_change_percent: The change of the skull's volume, or None if a visit is stripped.
        change_relative_to_skull_percent: `change_percent` with the skull's volume held constant.
    """

    brain_ml: float
    change_ml: float
    change_percent: float
    skull_change_percent: float | None
    change_relative_to_skull_percent: float | None


@dataclass(frozen=True)
class AlignedScan:
    """One scan of one visit in the template's space.

    Attributes:
        transform: The rigid transform from template points to the scan's points.
        registered: The scan on the template's grid, with its own intensities.
        difference: The intensity-matched scan minus the first of its contrast, in percent of white
            matter's intensity. It is 0 outside the compared brain, and None for that first scan.
    """

    transform: Affine
    registered: Volume
    difference: Volume | None


@dataclass(frozen=True)
class Visit:
    """One visit in the template's space.

    Attributes:
        t1: Its T1.
        flair: Its FLAIR, if it has one.
        volume: Its brain volume, and the change since the first visit.
    """

    t1: AlignedScan
    flair: AlignedScan | None
    volume: VolumeChange


@dataclass(frozen=True)
class VisitComparison(Result):
    """The result of `compare_visits`.

    Attributes:
        template: The mean of the T1s at their mean pose, with a median of 100 in the brain.
        mask: The brain mask that all visits share, on the template's grid.
        compared_mask: The part of `mask` that every T1 covers.
        visits: The visits, in the order given.
        verdict: The status and its reasons.
        evidence: The metrics of how comparable the visits are.
    """

    template: Volume
    mask: Volume
    compared_mask: Volume
    visits: tuple[Visit, ...]
    verdict: Verdict
    evidence: ComparisonMetrics


def check_visit_count(scan_count: int, flair_count: int) -> None:
    """Raise InputError unless there are enough scans, and a FLAIR entry for each or for none."""
    if not 2 <= scan_count <= MAX_VISIT_COUNT:
        raise InputError(f"expected 2 to {MAX_VISIT_COUNT} scans, received {scan_count}")
    if flair_count not in (0, scan_count):
        raise InputError(
            f"expected `flairs` once for each of the {scan_count} scans, received {flair_count}"
        )


def name_visit_inputs(scans: Sequence[Item], flairs: Sequence[Item | None]) -> dict[str, Item]:
    """Return the T1s and the FLAIRs that are present, by their roles t1_1, flair_1 and so on."""
    return {
        f"{contrast}_{number}": item
        for contrast, items in (("t1", scans), ("flair", flairs))
        for number, item in enumerate(items, 1)
        if item is not None
    }


def split_visit_inputs(inputs: Mapping[str, Item]) -> tuple[list[Item], list[Item | None]]:
    """Return each visit's T1, and each visit's FLAIR or None, from `name_visit_inputs`."""
    numbers = range(1, sum(role.startswith("t1_") for role in inputs) + 1)
    return [inputs[f"t1_{n}"] for n in numbers], [inputs.get(f"flair_{n}") for n in numbers]


@track_inputs
def compare_visits(
    scans: Sequence[Volume], flairs: Sequence[Volume | None] = ()
) -> VisitComparison:
    """Align one subject's T1s in an unbiased template, and measure the change of brain volume."""
    check_visit_count(len(scans), len(flairs))
    backgrounds = [float(estimate_background_level(scan)) for scan in scans]
    signals = [s.with_data(s.subtract_level(b)) for s, b in zip(scans, backgrounds, strict=True)]
    with track_stage("Aligning the visits"):
        poses, findings = _register_to_largest(scans)
    with track_stage("Building the template"):
        space = build_subject_space(signals, poses)
        mask, transforms = space.mask, space.transforms
        images, coverages = [], []
        for signal, transform, is_stripped in zip(
            signals, transforms, space.is_stripped, strict=True
        ):
            images.append(resample_visit(signal, transform, mask.grid))
            coverages.append(find_coverage(signal, transform, space, is_stripped=is_stripped))
        coverage = mask.with_data(np.all([item.data for item in coverages], axis=0))
        compared_mask = mask.with_data(mask.data & coverage.data)
        if (compared_ml := compared_mask.compute_mask_ml()) < _MIN_COMPARED_ML:
            raise InputError(
                f"the scans have {compared_ml:.0f} mL of brain in common, expected at least "
                f"{_MIN_COMPARED_ML:.0f} mL. Check that they are scans of one head"
            )
    with track_stage("Matching intensities"):
        box = mask.find_bounding_box(_BRAIN_MARGIN_MM)
        scaled = [i.with_data(i.data / np.nanmedian(i.data[compared_mask.data])) for i in images]
        matched = match_t1_visits(
            [image.crop_to_box(box) for image in scaled],
            mask.crop_to_box(box),
            coverage.crop_to_box(box),
        )
        template = _average_visits(scaled, coverages, matched)
    with track_stage("Measuring"):
        tissue = measure_tissue_volumes(matched, mask.crop_to_box(box))
        skull_scales = None if any(space.is_stripped) else measure_skull_scales(signals, space)
        voxel_sides = np.sort([scan.grid.spacing for scan in scans])
        evidence = ComparisonMetrics(
            float(compared_ml / mask.compute_mask_ml()),
            float(np.ptp(matched.level_offsets, axis=0).max()),
            tissue.enhancing_ml,
            None if skull_scales is None else float(100 * np.ptp(skull_scales)),
            float((voxel_sides.max(axis=0) / voxel_sides.min(axis=0)).max()),
            float(voxel_sides.max()),
            _measure_t1_contrast(template, mask),
        )
    aligned_flairs, flair_findings = _align_flairs(scans, flairs, space, matched, box)
    differences = _subtract_first(matched.images, mask, box)
    visits = tuple(
        Visit(
            AlignedScan(
                transforms[index],
                _restore_background(images[index], backgrounds[index]),
                differences[index],
            ),
            aligned_flairs.get(index),
            _compute_volume_change(tissue.volumes_ml, skull_scales, index),
        )
        for index in range(len(scans))
    )
    findings += [*flair_findings, *assess_comparison(evidence), *_assess_inputs(scans, flairs)]
    verdict = Verdict.from_findings(findings)
    return VisitComparison(template, mask, compared_mask, visits, verdict, evidence)


def _assess_inputs(scans: Sequence[Volume], flairs: Sequence[Volume | None]) -> Iterator[Verdict]:
    """Yield the findings on each input's provenance and header, and on repeated inputs."""
    inputs = name_visit_inputs(scans, flairs)
    for role, scan in inputs.items():
        yield from assess_input(role, scan)
    for first, second in combinations(inputs, 2):
        if np.array_equal(inputs[first].data, inputs[second].data, equal_nan=True):
            yield Verdict.from_reason(
                "review", f"The inputs {first} and {second} have identical voxels."
            )


def _restore_background(signal: Volume, background: float) -> Volume:
    return signal.with_data(np.nan_to_num(signal.data) + np.float32(background))


def _register_rigid(fixed: Volume, moving: Volume, label: str) -> tuple[Affine, Verdict]:
    """Register two scans that must show one head, and start each reason with `label`."""
    try:
        fit = register_linear(fixed, moving)
    except InputError as error:
        raise InputError(f"{label}: {error}") from error
    verdict = assess_head_registration(
        compute_quality_metrics(fit, fit.transform), fit.transform, require_same_subject=True
    )
    return fit.transform, replace(verdict, reasons=tuple(f"{label}: {r}" for r in verdict.reasons))


def _register_to_largest(scans: Sequence[Volume]) -> tuple[list[Affine], list[Verdict]]:
    """Register each scan to the one with the largest field of view, to initialise the template."""
    anchor = int(np.argmax([scan.grid.size * scan.grid.voxel_volume for scan in scans]))
    poses, findings = [IDENTITY] * len(scans), []
    for index, scan in enumerate(scans):
        if index != anchor:
            first, second = sorted((anchor + 1, index + 1))
            label = f"Visits {first} and {second}"
            poses[index], verdict = _register_rigid(scans[anchor], scan, label)
            findings.append(verdict)
    return poses, findings


def _average_visits(
    images: Sequence[Volume], coverages: Sequence[Volume], matched: MatchedVisits
) -> Volume:
    """Average the bias-matched visits, using a scan's margins only where no other has data."""
    grid = images[0].grid
    corrected = [
        image.data * np.exp(-resample(log_bias, onto=grid).data)
        for image, log_bias in zip(images, matched.log_biases, strict=True)
    ]
    is_uncovered = ~np.any([coverage.data for coverage in coverages], axis=0)
    for data, coverage in zip(corrected, coverages, strict=True):
        data[~(coverage.data | is_uncovered)] = np.nan
    return Volume(_PERCENT * np.maximum(np.nan_to_num(average_images(corrected)), 0), grid)


def _measure_t1_contrast(template: Volume, mask: Volume) -> float:
    brain = template.with_data(template.data * mask.data)
    pose = register_linear(
        downsample_volume(load_mni_template(), _CONTRAST_SPACING_MM), brain, model="affine"
    ).transform
    return compute_white_to_grey_ratio(brain, pose)


def _subtract_first(images: Sequence[Volume], mask: Volume, box: Box) -> list[Volume | None]:
    """Return None, and each later image minus the first. `images` fill `box` of the mask's grid."""
    differences: list[Volume | None] = [None]
    for image in images[1:]:
        data = np.zeros(mask.grid.shape, np.float32)
        data[box] = np.where(mask.data[box], np.nan_to_num(image.data - images[0].data), 0)
        differences.append(mask.with_data(_PERCENT * data))
    return differences


def _align_flairs(
    scans: Sequence[Volume],
    flairs: Sequence[Volume | None],
    space: SubjectSpace,
    matched: MatchedVisits,
    box: Box,
) -> tuple[dict[int, AlignedScan], list[Verdict]]:
    """Resample each FLAIR once, through its own visit's T1, and return them by visit index."""
    aligned, findings, covered_images = {}, [], []
    for index, flair in enumerate(flairs):
        if flair is None:
            continue
        with track_stage("Aligning the FLAIRs"):
            label = f"The T1 and FLAIR of visit {index + 1}"
            pose, verdict = _register_rigid(scans[index], flair, label)
            findings.append(verdict)
            transform = Affine(pose.matrix @ space.transforms[index].matrix)
            background = float(estimate_background_level(flair))
            signal = flair.with_data(flair.subtract_level(background))
            image = resample_visit(signal, transform, space.mask.grid)
            aligned[index] = AlignedScan(transform, _restore_background(image, background), None)
            is_covered = find_coverage(signal, transform, space).data[box] & matched.region.data
            covered_images.append(
                matched.region.with_data(np.where(is_covered, image.data[box], np.nan))
            )
    if len(aligned) > 1:
        with track_stage("Matching intensities"):
            images = match_bias_fields(covered_images, matched.white_weights)
            differences = _subtract_first(images, space.mask, box)
        for index, difference in zip(list(aligned), differences, strict=True):
            aligned[index] = replace(aligned[index], difference=difference)
    return aligned, findings


def _compute_volume_change(
    volumes_ml: Array, skull_scales: Array | None, index: int
) -> VolumeChange:
    ratio = float(volumes_ml[index] / volumes_ml[0])
    skull_ratio = None if skull_scales is None else float(skull_scales[index] / skull_scales[0])
    return VolumeChange(
        float(volumes_ml[index]),
        float(volumes_ml[index] - volumes_ml[0]),
        100 * (ratio - 1),
        None if skull_ratio is None else 100 * (skull_ratio - 1),
        None if skull_ratio is None else 100 * (ratio / skull_ratio - 1),
    )
