"""Tissue segmentation and cortical surface reconstruction of a T1, registered to fsaverage."""

from collections.abc import Mapping

from bregma.compute import parallel_map
from bregma.cortex.hemisphere import build_hemisphere
from bregma.cortex.reconstruction import Cortex
from bregma.cortex.scan_quality import ScanQuality, assess_scan_quality, measure_scan_quality
from bregma.cortex.surface_quality import assess_surface_quality, measure_surface_quality
from bregma.cortex.surfaces import SIDES, NoSurfaceError
from bregma.geometry import Mesh, Volume
from bregma.preprocessing.brain_preparation import Brain, prepare_brain
from bregma.preprocessing.tissue_segmentation import Tissue, classify_tissue
from bregma.progress import track_stage
from bregma.types import Side
from bregma.verdict import Verdict
from bregma.workflows.inputs import track_inputs

Surfaces = Mapping[Side, tuple[Mesh, Mesh]]


@track_inputs
def reconstruct_cortex(
    t1: Volume,
    surfaces: Surfaces | None = None,
    *,
    brain_mask: Volume | None = None,
    exclude: Volume | None = None,
) -> Cortex:
    """Reconstruct the white and pial surfaces of a T1, and register them to fsaverage."""
    return build_cortex(*analyse_scan(t1, brain_mask, exclude), surfaces)


def analyse_scan(
    t1: Volume, brain_mask: Volume | None = None, exclude: Volume | None = None
) -> tuple[Brain, Tissue, ScanQuality]:
    """Extract the brain, segment its tissues and measure the scan's quality."""
    brain = prepare_brain(t1, brain_mask=brain_mask, exclude=exclude)
    with track_stage("Classifying tissue"):
        tissue = classify_tissue(brain)
        return brain, tissue, measure_scan_quality(t1, brain, tissue)


def build_cortex(
    brain: Brain, tissue: Tissue, scan_metrics: ScanQuality, surfaces: Surfaces | None = None
) -> Cortex:
    """Reconstruct, register and assess the surfaces from the results of `analyse_scan`."""
    findings = list(assess_scan_quality(scan_metrics))
    if not scan_metrics.is_t1:
        return Cortex(brain, tissue, [], scan_metrics, [], Verdict.from_findings(findings))
    try:
        with track_stage("Making surfaces"):
            provided_surfaces = surfaces or {}
            hemispheres = parallel_map(
                lambda side: build_hemisphere(
                    side, tissue, brain.to_template, provided_surfaces.get(side)
                ),
                SIDES,
            )
    except NoSurfaceError as error:
        return Cortex(
            brain,
            tissue,
            [],
            scan_metrics,
            [],
            Verdict.from_findings([*findings, Verdict.from_reason("fail", str(error))]),
        )
    with track_stage("Aligning the folds"):
        hemispheres = parallel_map(lambda hemisphere: hemisphere.align_to_template(), hemispheres)
    with track_stage("Checking"):
        qualities = parallel_map(
            lambda hemisphere: measure_surface_quality(hemisphere, tissue), hemispheres
        )
        findings += assess_surface_quality(hemispheres, qualities)
    if brain.excluded is not None:
        hemispheres = [hemisphere.exclude_lesion(brain.excluded) for hemisphere in hemispheres]
    return Cortex(
        brain, tissue, hemispheres, scan_metrics, qualities, Verdict.from_findings(findings)
    )
