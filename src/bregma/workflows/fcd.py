"""Detection of focal cortical dysplasia (FCD) by comparison of cortical features with norms."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from bregma.compute import Array
from bregma.cortex.reconstruction import Cortex
from bregma.errors import InputError
from bregma.fcd import map18
from bregma.fcd.classifier_file import Classifier
from bregma.fcd.clusters import Cluster, compute_vertex_scores, find_clusters
from bregma.fcd.extraction import FeatureExtractor
from bregma.fcd.features import SubjectFeatures
from bregma.fcd.flair import compute_flair_hyperintensity
from bregma.fcd.norms import Norms
from bregma.fcd.residuals import SurfaceProjector, compute_residual_maps
from bregma.fcd.scoring import compute_detection_threshold, compute_scores
from bregma.fcd.stability import list_candidates, measure_stability
from bregma.geometry import Transform, Volume
from bregma.progress import track_stage
from bregma.registration.linear import register_linear
from bregma.registration.quality_metrics import compute_quality_metrics
from bregma.registration.quality_rules import assess_head_registration
from bregma.result import Result
from bregma.types import Method
from bregma.verdict import Verdict
from bregma.workflows.cortex import reconstruct_cortex
from bregma.workflows.inputs import track_inputs

DIAGNOSIS_DISCLAIMER = (
    "This verdict is about the processing, not the patient. "
    "A list without a marked cluster doesn't exclude dysplasia, and a marked one isn't a diagnosis."
)
_MIGRATION_REASON = (
    "The norms were built with an earlier network. Their other features still apply, but the "
    "network's healthy values and the threshold come from Bregma's own adults, and age is not "
    "modelled. Build the norms again to calibrate the marks on their controls."
)
# By index in `SubjectFeatures.scanner`. The contrast is omitted, since the tissue scale removes it.
_SCANNER_STATISTIC_LABELS = {1: "sharpness of the grey-white border", 2: "cortical thickness"}
# Heuristic limits, beyond which the scan is considered incompatible with the norms.
_MAX_SCANNER_DEVIATION = 0.3
_MAX_MARKED_COUNT = 6


@dataclass(frozen=True)
class DysplasiaDetection(Result):
    """The result of `detect_dysplasia`, with every volume on the grid of `cortex.brain`.

    Attributes:
        cortex: The patient's cortical reconstruction.
        clusters: The candidate lesions, in order of rank.
        ranks: A label map with the rank of every candidate, whether or not it is marked.
        maps: The score, feature and residual maps by name.
        threshold: The cluster strength above which a candidate is marked.
        verdict: The verdict on the processing, which is not a diagnosis.
        to_flair: The transform from T1 points to FLAIR points, if a FLAIR was used.
        vertex_scores: Each score in `maps`, at the vertices of the left and the right hemisphere.
    """

    cortex: Cortex
    clusters: list[Cluster]
    ranks: Volume
    maps: dict[str, Volume]
    threshold: float
    verdict: Verdict
    to_flair: Transform | None = None
    vertex_scores: dict[str, list[Array]] = field(default_factory=dict)


@track_inputs
def detect_dysplasia(
    t1: Volume | Cortex,
    norms: Norms,
    *,
    flair: Volume | None = None,
    age: float | None = None,
    method: Method = "inflation",
    with_maps: bool = True,
    weights: Classifier | None = None,
) -> DysplasiaDetection:
    """Rank up to ten candidate clusters of focal cortical dysplasia in a T1."""
    if weights and method == "map18":
        raise InputError('expected no weights with the method "map18", which uses no network')
    cortex = t1 if isinstance(t1, Cortex) else reconstruct_cortex(t1)
    findings, threshold = (
        [cortex.verdict, *_assess_age(age, norms)],
        compute_detection_threshold(norms.control_strengths[method]),
    )
    if weights:
        threshold = max(threshold, weights.min_threshold)
    if norms.is_migrated and method == "inflation":
        findings.append(Verdict.from_reason("review", _MIGRATION_REASON))
    if cortex.brain.excluded is not None:
        reason = "The excluded region was not searched, and the pictures show the template there."
        findings.append(Verdict.from_reason("review", reason))
    if not cortex.hemispheres:
        empty_ranks = cortex.brain.mask.with_data(np.zeros(cortex.brain.mask.grid.shape, np.uint8))
        return DysplasiaDetection(
            cortex, [], empty_ranks, {}, threshold, Verdict.from_findings(findings)
        )
    flair_intensity = to_flair = None
    if flair is not None:
        flair_intensity, to_flair, verdict = register_flair(cortex, flair)
        findings.append(verdict)
    norms = norms.adjust_to_age(age)
    with track_stage("Measuring the cortex"):
        extractor = FeatureExtractor(cortex, flair_intensity, weights)
        features, warps = extractor.compute_features().align_to_cohort(norms.mean, norms.sd)
    with track_stage("Comparing with the norms"):
        if method == "map18":
            scores = compute_scores(
                replace(features, map18=map18.extract_features(cortex)), norms, method
            )
            candidates = list_candidates(scores)
        else:
            scores = compute_scores(features, norms, method)
            candidates = measure_stability(extractor, warps, norms, scores, threshold)
        projector = SurfaceProjector(cortex, warps)
        clusters, ranks, maps = find_clusters(
            projector, scores, candidates, threshold, norms.control_strengths[method], method
        )
        vertex_scores = compute_vertex_scores(projector, scores, maps, method)
    if with_maps:
        with track_stage("Deflating the norms"):
            is_lesion_expected = any(cluster.marked for cluster in clusters)
            maps |= compute_residual_maps(projector, norms, flair_intensity, is_lesion_expected)
    findings += _assess_norms_compatibility(features, norms, clusters)
    verdict = Verdict.from_findings(findings)
    return DysplasiaDetection(
        cortex,
        clusters,
        ranks,
        maps,
        threshold,
        Verdict(verdict.status, (*verdict.reasons, DIAGNOSIS_DISCLAIMER)),
        to_flair,
        vertex_scores,
    )


def register_flair(
    cortex: Cortex, flair: Volume
) -> tuple[Volume | None, Transform | None, Verdict]:
    """Return the normalised FLAIR, the T1-to-FLAIR transform and the registration's verdict.

    The first two are None if the verdict is `fail`.
    """
    with track_stage("Aligning the FLAIR"):
        fit = register_linear(cortex.brain.image, flair, fixed_mask=cortex.brain.mask)
        verdict = assess_head_registration(
            compute_quality_metrics(fit, fit.transform), fit.transform, require_same_subject=True
        )
        reasons = tuple(f"FLAIR: {reason}" for reason in verdict.reasons)
        if verdict.status == "fail":
            return (
                None,
                None,
                Verdict("fail", ("The FLAIR doesn't fit the T1, and was left out.", *reasons)),
            )
        return (
            compute_flair_hyperintensity(cortex, flair, fit.transform),
            fit.transform,
            Verdict(verdict.status, reasons),
        )


def _assess_age(age: float | None, norms: Norms) -> Iterator[Verdict]:
    """Yield `review` unless `age` is known to lie within the norms' supported ages."""
    if age is None:
        yield Verdict.from_reason(
            "review", "The patient's age is unknown, so the norms may be of another age group."
        )
    elif (supported_ages := norms.supported_ages) is None:
        yield Verdict.from_reason("review", "The norms don't record their controls' ages.")
    elif not supported_ages[0] <= age <= supported_ages[1]:
        yield Verdict.from_reason(
            "review",
            f"The age of {age:g} is outside the norms' "
            f"{supported_ages[0]:.3g} to {supported_ages[1]:.3g} years.",
        )


def _assess_norms_compatibility(
    features: SubjectFeatures, norms: Norms, clusters: list[Cluster]
) -> Iterator[Verdict]:
    """Yield `review` if scanner statistics or the cluster count suggest a domain shift."""
    for index, name in _SCANNER_STATISTIC_LABELS.items():
        ratio = features.scanner[index] / norms.mean.scanner[index]
        if abs(ratio - 1) > _MAX_SCANNER_DEVIATION:
            yield Verdict.from_reason(
                "review",
                f"The scan lies too far from the norms to be judged: "
                f"its {name} is {ratio:.0%} of theirs.",
            )
    if (marked_count := sum(cluster.marked for cluster in clusters)) > _MAX_MARKED_COUNT:
        yield Verdict.from_reason(
            "review",
            f"{marked_count} clusters are marked: "
            "the scan may be too unlike the norms, or have artefacts.",
        )
