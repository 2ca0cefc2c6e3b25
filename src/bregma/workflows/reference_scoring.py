"""Scoring of a synthetic MRI against a real intra-operative one."""

from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np

from bregma.compute import Array
from bregma.errors import InputError
from bregma.geometry import Volume, resample
from bregma.geometry.morphology import dilate_mask
from bregma.measure.similarity import (
    SimilarityMetrics,
    UncertaintyMetrics,
    compute_lpips,
    compute_similarity_metrics,
    compute_uncertainty_metrics,
    normalise_by_reference,
)
from bregma.progress import log
from bregma.synthesis.levels import mask_padding
from bregma.workflows.intraop import BrainShift
from bregma.workflows.synthesis import Synthesis

_MIN_COVERAGE = 0.25  # Heuristic: the fraction of the sweep that both MRIs must cover.
_CAVITY_MARGIN_MM = 5.0
_QUANTILES = np.linspace(0.1, 0.9, 9)


@dataclass(frozen=True)
class ReferenceScores:
    """Similarity to the reference inside the sweep, at 0.5 mm.

    `shifted_mri` scores the registered MRI without synthesis, as the baseline. `lpips` is that of
    `simri`, or None without the optional package. `coverage` is the scored fraction of the sweep.
    """

    simri: SimilarityMetrics
    shifted_mri: SimilarityMetrics
    lpips: float | None
    confidence: UncertaintyMetrics
    coverage: float


def score_against_reference(
    shift: BrainShift, synthesis: Synthesis, reference: Volume
) -> ReferenceScores:
    """Score `synthesis` against `reference`, an MRI in the ultrasound's world coordinates.

    Two scans differ in gain, so one linear map, fitted to the quantiles of unchanged tissue, takes
    both scored images to the reference's intensities.
    """
    grid, inside = synthesis.image.grid, synthesis.pair.fine.inside.data
    expected = resample(mask_padding(reference), onto=grid, fill=np.nan).data
    shifted = resample(mask_padding(shift.preop.mri), shift.transform, onto=grid, fill=np.nan).data
    mask = inside & np.isfinite(expected) & np.isfinite(shifted)
    if (coverage := float(mask[inside].mean())) < _MIN_COVERAGE:
        raise InputError(
            f"the reference and the MRI cover {coverage:.0%} of the sweep, expected at least "
            f"{_MIN_COVERAGE:.0%}. The reference must be in the ultrasound's world frame"
        )
    is_unchanged = mask & ~dilate_mask(synthesis.change, _CAVITY_MARGIN_MM).data
    source, target = (np.quantile(image[is_unchanged], _QUANTILES) for image in (shifted, expected))
    gain, offset = np.polyfit(source, target, 1)
    simri, shifted, expected = (
        np.where(mask, values, 0)
        for values in (gain * synthesis.image.data + offset, gain * shifted + offset, expected)
    )
    error = np.abs(np.subtract(*normalise_by_reference(simri, expected, mask)))
    return ReferenceScores(
        compute_similarity_metrics(simri, expected, mask),
        compute_similarity_metrics(shifted, expected, mask),
        _compute_optional_lpips(simri, expected, mask),
        compute_uncertainty_metrics(
            resample(synthesis.confidence, onto=grid).data[mask], error[mask]
        ),
        coverage,
    )


def _compute_optional_lpips(image: Array, reference: Array, mask: Array) -> float | None:
    if find_spec("lpips") is None:
        return None
    try:
        return compute_lpips(image, reference, mask)
    except OSError as error:  # The package downloads AlexNet's weights on first use.
        log.warning("LPIPS was not computed: %s", error)
        return None
