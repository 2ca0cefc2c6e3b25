"""Estimation of a normative model from healthy controls, with one control in memory at a time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import compress, repeat

import numpy as np

from bregma.errors import InputError
from bregma.fcd.features import SubjectFeatures
from bregma.fcd.norms import MIN_CONTROL_COUNT, FeatureMoments, Norms
from bregma.fcd.scoring import METHODS, compute_scores
from bregma.progress import track_stage

# Heuristic: the number of passes that register the controls to their mean folding pattern.
_REFINEMENT_COUNT = 2


def build_norms(
    records: Callable[[], Iterable[SubjectFeatures]],
    *,
    calibrating: Sequence[bool] = (),
    ages: Sequence[float | None] = (),
) -> Norms:
    """Estimate the controls' feature statistics and the null distribution of cluster strengths.

    The folding template is refined iteratively, and the null distribution is leave-one-out.
    `records` is called once per pass over the controls. `calibrating` selects the controls that
    contribute to the null distribution; by default all do. `ages` are in years, where known.
    """
    with track_stage("Averaging the controls"):
        moments = FeatureMoments.from_subjects(records(), ages)
    if moments.subject_count < MIN_CONTROL_COUNT:
        raise InputError(
            f"norms need at least {MIN_CONTROL_COUNT} usable controls, "
            f"received {moments.subject_count}"
        )
    template, ages = None, ages or [None] * moments.subject_count

    def iterate_registered(is_selected: Sequence[bool] = ()) -> Iterable[SubjectFeatures]:
        for features in compress(records(), is_selected or repeat(True)):
            yield features.align_to_cohort(template.mean, template.sd)[0] if template else features

    for _ in range(_REFINEMENT_COUNT):
        with track_stage("Refining the template"):
            template = moments.compute_norms()
            moments = FeatureMoments.from_subjects(iterate_registered(), ages)
    with track_stage("Leaving each control out"):
        strengths = []
        calibration_ages = compress(ages, calibrating or repeat(True))
        for features, age in zip(iterate_registered(calibrating), calibration_ages, strict=True):
            leave_one_out_norms = (
                moments.add_subject(features, -1, age).compute_norms().adjust_to_age(age)
            )
            strengths.append(
                [
                    compute_scores(features, leave_one_out_norms, method).get_peak_strengths()
                    for method in METHODS
                ]
            )
    return replace(
        moments.compute_norms(),
        control_strengths=dict(zip(METHODS, np.swapaxes(strengths, 0, 1), strict=True)),
    )
