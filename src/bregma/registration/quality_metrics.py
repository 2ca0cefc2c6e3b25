"""Registration quality metrics that are independent of the optimised similarity score."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from bregma.compute import Array
from bregma.geometry import Affine, Transform, sample_volume
from bregma.registration.block_matching import BlockMatches, fit_trimmed_rigid, match_blocks
from bregma.registration.descriptor_fit import fit_affine_by_descriptors, fit_mirrored_pose
from bregma.registration.linear import LinearFit, ScanPair
from bregma.registration.mind_ssc import MindDescriptors
from bregma.registration.pyramid import sample_mask_points
from bregma.registration.regional_shifts import HeadOverlap

Anatomy = Literal["same", "mirrored", "different"]

# Set on the tuning pairs of benchmarks/alterations/heads.py. Different subjects have up to 45% of
# their blocks in place. Their shared asymmetry is within 0.25 of zero, and one subject's is over
# 0.6.
_MIN_SAME_SUBJECT_IN_PLACE_FRACTION = 0.65
_MIN_SHARED_ASYMMETRY = 0.35
_MAX_MIRRORED_SHIFT_MM = 4.0  # beyond this, any verdict is a fail
_MAX_UNDEFORMED_SHIFT_MM = 1.0  # A right linear fit of two MRIs leaves a median of 0.4-0.7 mm.
_PEAK_QUANTILE = 0.998  # about 5 mL of a head
# The remaining constants are heuristic.
_MIN_BLOCK_COUNT = 6
_MIN_WEIGHT_QUANTILE = 0.25  # Blocks with a lower weight are left out of the rigid fit.
_OVERLAP_SAMPLE_COUNT, _DISTANCE_SAMPLE_COUNT = 4000, 1000


@dataclass(frozen=True)
class LocalAgreement:
    """A summary of the shifts that block matching finds in the overlap after registration.

    `in_place_fraction` of the `blocks` shift by at most one step. `consistent_fraction` follow one
    rigid transform, whose mean displacement is `residual_shift_mm`. `block_shift_mm` is the median
    shift. `prominence` is the z-score of the zero shift among all shifts. Blocks are weighted by
    the height of their score's peak.
    """

    blocks: int
    in_place_fraction: float = 0.0
    consistent_fraction: float = 0.0
    residual_shift_mm: float = np.nan
    block_shift_mm: float = np.nan
    prominence: float = 0.0


def compute_local_agreement(
    fixed: MindDescriptors, moving: MindDescriptors, block_size: int, search_radius: int
) -> LocalAgreement:
    """Match blocks of descriptors on one grid, with `moving` under the transform being tested."""
    return _summarise_matches(
        match_blocks(fixed.apply_mask(moving.inside.data), moving, block_size, search_radius)
    )


def _summarise_matches(matches: BlockMatches) -> LocalAgreement:
    if len(matches.centres) < _MIN_BLOCK_COUNT:
        return LocalAgreement(len(matches.centres))
    scores, centres = matches.scores.reshape(len(matches.centres), -1), matches.centres
    weights = (scores.max(axis=1) - np.median(scores, axis=1)) ** 2 + 1e-12
    weights /= weights.sum()
    shifts, is_informative = (
        matches.find_best_shifts(),
        weights >= np.quantile(weights, _MIN_WEIGHT_QUANTILE),
    )
    rigid_shifts = (
        fit_trimmed_rigid(centres[is_informative], shifts[is_informative])(centres) - centres
    )
    lengths = np.linalg.norm(shifts, axis=1)
    unshifted = scores[:, scores.shape[1] // 2]
    return LocalAgreement(
        len(centres),
        float(weights @ (lengths <= matches.step)),
        float(weights @ (np.linalg.norm(shifts - rigid_shifts, axis=1) <= matches.step)),
        float(np.linalg.norm(rigid_shifts, axis=1).mean()),
        float(np.quantile(lengths, 0.5, weights=weights, method="inverted_cdf")),
        float(weights @ ((unshifted - scores.mean(axis=1)) / (scores.std(axis=1) + 1e-9))),
    )


def compute_overlap_fraction(scans: ScanPair, transform: Transform) -> float:
    """Return the larger of the two fractions of one scan's head that the other scan covers."""
    directions = [
        (scans.fixed, scans.moving, transform),
        (scans.moving, scans.fixed, transform.linear.inverse()),
    ]
    return max(
        float(
            sample_volume(
                target.dilated_head,
                mapping(sample_mask_points(source.head, _OVERLAP_SAMPLE_COUNT)),
                "nearest",
            ).mean()
        )
        for source, target, mapping in directions
    )


@dataclass(frozen=True)
class RegionalAgreement:
    """How far regions of the overlap are from their best fit, and from the reference fit.

    The shifts are weighted quantiles over regions. A deviation is the distance from the reference
    fit, less what the images support; `peak_deviation_mm` is that of the worst few millilitres.
    """

    median_shift_mm: float = np.nan
    upper_quartile_shift_mm: float = np.nan
    prominence: float = 0.0
    mean_deviation_mm: float = np.nan
    peak_deviation_mm: float = np.nan


@dataclass(frozen=True)
class HeadQualityMetrics:
    """The quality metrics from which the verdict on two head scans is derived.

    The search's metrics describe its own best pose. `margin_ratio` is its score over the second
    best's, or None if there is no second candidate. `mirrored_ratio` is a mirrored scan's best
    score over its score. `anatomy` is the classification of the images at that pose.
    `shared_asymmetry` is None if block matching alone confirmed one subject. `low_resolution` is
    whether either scan is as blurred as a PET.
    """

    local: LocalAgreement
    overlap_fraction: float
    agreeing_starts: int
    margin_ratio: float | None
    mirrored_ratio: float
    distance_from_search_mm: float
    regional: RegionalAgreement
    anatomy: Anatomy
    shared_asymmetry: float | None
    low_resolution: bool


class HeadReference:
    """A linear fit of two head scans, against which any transform between them is measured."""

    def __init__(self, fit: LinearFit) -> None:
        self.fit = fit
        self._overlap = HeadOverlap.create(fit.scans, fit.transform)
        self._local = _summarise_overlap(self._overlap)

    @property
    def is_confirmed(self) -> bool:
        """Whether enough blocks are in place to confirm that the scans show one subject."""
        return self._local.in_place_fraction >= _MIN_SAME_SUBJECT_IN_PLACE_FRACTION

    @property
    def median_shift_mm(self) -> float:
        """The median distance of a region from its best fit."""
        return (
            np.inf if self._overlap is None else self._overlap.regions.compute_shift_quantile(0.5)
        )

    @cached_property
    def shared_asymmetry(self) -> float | None:
        """The effect size by which blocks match better than with left and right exchanged.

        Two scans of one subject share its asymmetry in any modality. Different subjects share
        almost none.
        """
        if self.is_confirmed or self._overlap is None:
            return None
        return self._overlap.compute_preference(fit_mirrored_pose(self.fit))

    @cached_property
    def anatomy(self) -> Anatomy:
        """Whether the scans show the same head, that head mirrored, or different heads."""
        asymmetry = self.shared_asymmetry or 0.0
        if self.is_confirmed or asymmetry >= _MIN_SHARED_ASYMMETRY:
            return "same"
        # After a poor fit, the mirrored pose can be better without being right.
        is_credible = self.median_shift_mm <= _MAX_MIRRORED_SHIFT_MM or self._mirrored_ratio > 1
        if asymmetry <= -_MIN_SHARED_ASYMMETRY and is_credible:
            return "mirrored"
        return "different"

    def compute_metrics(self, transform: Transform) -> HeadQualityMetrics:
        """Return the quality metrics of any `transform` from fixed to moving points."""
        fit, candidates = self.fit, self.fit.candidates
        if transform is fit.transform:
            overlap, local = self._overlap, self._local
        else:
            overlap = HeadOverlap.create(fit.scans, transform)
            local = _summarise_overlap(overlap)
        # No linear transform aligns two subjects this well, even if the search failed.
        is_same = (
            isinstance(transform, Affine)
            and local.in_place_fraction >= _MIN_SAME_SUBJECT_IN_PLACE_FRACTION
        )
        points = sample_mask_points(fit.scans.fixed.head, _DISTANCE_SAMPLE_COUNT)
        return HeadQualityMetrics(
            local,
            compute_overlap_fraction(fit.scans, transform),
            candidates.agreeing_start_count,
            candidates.margin_ratio if np.isfinite(candidates.margin_ratio) else None,
            self._mirrored_ratio,
            float(np.linalg.norm(transform(points) - fit.transform(points), axis=1).mean()),
            self._measure_regions(overlap, transform),
            "same" if is_same and self.anatomy == "different" else self.anatomy,
            self.shared_asymmetry,
            overlap is not None and overlap.is_low_resolution,
        )

    @cached_property
    def _mirrored_ratio(self) -> float:
        mirrored_score = self.fit.search.run_mirrored_search(self.fit.transform).information[0]
        return float(mirrored_score / max(self.fit.candidates.information[0], 1e-6))

    def _measure_regions(
        self, overlap: HeadOverlap | None, transform: Transform
    ) -> RegionalAgreement:
        if overlap is None:
            return RegionalAgreement()
        regions, deviations = overlap.regions, (0.0, 0.0)
        if self._overlap is not None and overlap is not self._overlap:
            points = self._overlap.points
            distances = np.linalg.norm(transform(points) - self.fit.transform(points), axis=1)
            deviations = _compute_deviations(self._overlap, overlap, distances)
        return RegionalAgreement(
            regions.compute_shift_quantile(0.5),
            regions.compute_shift_quantile(0.75),
            float(regions.weights @ regions.prominences),
            *deviations,
        )


def _compute_deviations(
    reference: HeadOverlap, tested: HeadOverlap, distances: Array
) -> tuple[float, float]:
    """Return the mean and peak of `distances`, at the reference's points, that lack support."""
    points, step = reference.points, tested.matches.step
    before, after = (overlap.regions.sample_shifts(points) for overlap in (reference, tested))
    deviations = np.maximum(distances - np.maximum(before - after, 0), 0)
    # The reference is uninformative where only the tested transform aligns the region.
    deviations[(after <= step) & (before > step)] = 0
    # A better match may be a real change too small for a region, or may be overfitting.
    is_better = sample_volume(tested.similarity, points) > sample_volume(
        reference.similarity, points
    )
    peak = np.quantile(np.where(is_better, deviations / 2, deviations), _PEAK_QUANTILE)
    # If the head really deformed, the reference is off everywhere by about the shift that the
    # tested transform removes, also where no structure shows it.
    reference_mm, tested_mm = (
        overlap.regions.compute_shift_quantile(0.5) for overlap in (reference, tested)
    )
    if reference_mm > _MAX_UNDEFORMED_SHIFT_MM:
        peak -= np.clip(reference_mm - tested_mm, 0, peak)
    return float(deviations.mean()), float(peak)


def _summarise_overlap(overlap: HeadOverlap | None) -> LocalAgreement:
    return LocalAgreement(0) if overlap is None else _summarise_matches(overlap.matches)


def compute_quality_metrics(fit: LinearFit, transform: Transform) -> HeadQualityMetrics:
    """Return the quality metrics of any `transform` between the two scans of `fit`."""
    return HeadReference(fit).compute_metrics(transform)


def create_affine_reference(fit: LinearFit) -> HeadReference:
    """Return the reference for an affine `fit`, refitted on descriptors unless it is confirmed."""
    reference = HeadReference(fit)
    if reference.is_confirmed:
        return reference
    return HeadReference(replace(fit, transform=fit_affine_by_descriptors(fit)))
