"""A real glioma and real FLAIRs: python benchmarks/fcd_lesions.py DATA [SECTION ...]"""

from dataclasses import replace
from functools import partial

import numpy as np

import bregma
from bregma.fcd.clusters import find_clusters
from bregma.fcd.extraction import FeatureExtractor
from bregma.fcd.features import FEATURE_NAMES
from bregma.fcd.flair import compute_flair_hyperintensity
from bregma.fcd.residuals import SurfaceProjector
from bregma.fcd.scoring import compute_detection_threshold, compute_scores
from bregma.fcd.stability import list_candidates
from bregma.geometry import sample_volume
from bregma.simulation.lesions import Lesion, plant, plant_flair
from bregma.workflows.cortex import reconstruct_cortex
from bregma.workflows.fcd import register_flair
from cortex_cases import cache_result, sample_separated_site
from fcd import detect
from harness import print_markdown_table, run_sections

FLAIR_PATIENTS = ("patient07", "patient19")
FLAIR_VOLUMES_AND_CONTRASTS = ((12.0, 0.2), (3.0, 0.2), (1.0, 0.2), (3.0, 0.3), (1.0, 0.3))


def measure_glioma(data_directory, _):
    """Print the clusters of the ReMIND patient, whose SEG holds only the enhancing nodule."""
    source = data_directory / "formats/remind-022-preop.zip"
    t1, nodule = (bregma.read_image(f"{source}@{name}") for name in ("3D_AX_T1_postcontrast", 303))
    centre = nodule.grid.to_world(np.argwhere(nodule.data).mean(axis=0))
    cortex = cache_result("remind", partial(reconstruct_cortex, t1))
    clusters = detect(cortex).clusters
    rows = (
        (item.rank, item.marked, item.volume_ml, np.linalg.norm(item.centre - centre))
        for item in clusters
    )
    print_markdown_table(("Rank", "Marked", "mL", "From the nodule, mm"), rows)


def compute_flair_scores(cortex, hyperintensity):
    """Return the projector, and the scores with and without the FLAIR."""
    norms = bregma.read_norms()
    features, warps = (
        FeatureExtractor(cortex, hyperintensity)
        .compute_features()
        .align_to_cohort(norms.mean, norms.sd)
    )
    t1_only = replace(
        features, signs=np.where(np.array(FEATURE_NAMES) == "flair", np.nan, features.signs)
    )
    scores = [compute_scores(item, norms, "inflation") for item in (features, t1_only)]
    return SurfaceProjector(cortex, warps), *scores


def measure_real_flairs(data_directory, _):
    """Print what a real FLAIR adds to each cluster, and to lesions planted in the FLAIR alone."""
    strengths = bregma.read_norms().control_strengths["inflation"]
    raised_rows, planted_rows = [], []
    for name in FLAIR_PATIENTS:
        t1, flair, expert_mask = (
            bregma.read_image(data_directory / f"flair_3d/{name}_{kind}.nii.gz")
            for kind in ("T1w", "FLAIR", "lesions")
        )
        cortex = cache_result(name, partial(reconstruct_cortex, t1))
        hyperintensity, to_flair, _ = register_flair(cortex, flair)
        projector, scores, t1_scores = compute_flair_scores(cortex, hyperintensity)
        clusters, ranks, _ = find_clusters(
            projector,
            scores,
            list_candidates(scores),
            compute_detection_threshold(strengths),
            strengths,
            "inflation",
        )
        on_lesion = ranks.data[bregma.resample_labels(expert_mask.as_mask(), onto=ranks.grid).data]
        peaks = {float(scores.total[members[0]]): members[0] for members in scores.clusters}
        for cluster in clusters:
            peak = peaks[cluster.strength]
            values = cluster.strength, t1_scores.total[peak], scores.z_scores["flair"][peak]
            raised_rows.append((name, *values, cluster.marked, cluster.rank in on_lesion))

        rng, ribbon, masks = np.random.default_rng(700), cortex.compute_ribbon_mask(), {}
        for index, (volume_ml, contrast) in enumerate(FLAIR_VOLUMES_AND_CONTRASTS):
            centre = sample_separated_site(t1, ribbon, rng, masks, 50, sulcus=False)
            masks[centre] = plant(t1, Lesion("blurred", centre, volume_ml, 0, index))[1]
            flair = plant_flair(flair, masks[centre], contrast)
        _, scores, t1_scores = compute_flair_scores(
            cortex, compute_flair_hyperintensity(cortex, flair, to_flair)
        )
        for setting, mask in zip(FLAIR_VOLUMES_AND_CONTRASTS, masks.values(), strict=True):
            inside = sample_volume(mask, scores.points) > 0.5
            maxima = (item.total[inside].max(initial=0) for item in (t1_scores, scores))
            planted_rows.append((name, *setting, *maxima))
    print_markdown_table(
        ("Patient", "Strength", "From the T1", "FLAIR score", "Marked", "On a lesion"), raised_rows
    )
    print_markdown_table(("Patient", "mL", "Contrast", "From the T1", "With FLAIR"), planted_rows)


if __name__ == "__main__":
    run_sections(glioma=measure_glioma, flair=measure_real_flairs)
