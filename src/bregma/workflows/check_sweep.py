"""Quality assessment of any tool's transform from an ultrasound sweep to an MRI."""

from dataclasses import replace
from functools import partial

import numpy as np

from bregma.compute import run_concurrently
from bregma.errors import InputError
from bregma.geometry import Affine, Transform, Volume
from bregma.geometry.morphology import erode_mask
from bregma.measure.jacobian import JacobianStatistics, compute_jacobian_statistics
from bregma.registration.quality_metrics import LocalAgreement
from bregma.ultrasound.discontinuity import measure_discontinuity
from bregma.ultrasound.quality_rules import assess_sweep_registration
from bregma.ultrasound.registration import SweepQualityMetrics, SweepRegistration
from bregma.ultrasound.sweep import analyse_sweep, crop_mri_to_sweep
from bregma.verdict import Verdict

# Heuristic: the rim of the sweep that the Jacobian statistics exclude.
_EDGE_MARGIN_MM = 3.4


def check_sweep_transform(
    ultrasound: Volume, mri: Volume, transform: Transform
) -> tuple[Verdict, SweepQualityMetrics, JacobianStatistics | None]:
    """Return the verdict on `transform`, its quality metrics and its Jacobian statistics."""
    sweep = analyse_sweep(ultrasound)
    deformation = None
    if not isinstance(transform, Affine):
        # The edge is excluded because the field expands there, between brain and skull.
        interior = erode_mask(
            sweep.working.with_data(np.isfinite(sweep.working.data)), _EDGE_MARGIN_MM
        )
        deformation = compute_jacobian_statistics(
            transform.to_warp(interior.grid.with_spacing(1.0)), interior
        )
    crop_mri = partial(crop_mri_to_sweep, mri, sweep)
    try:
        registration = SweepRegistration(
            sweep.extract_tissue(), sweep.anechoic, crop_mri, transform.linear
        )
    except InputError:  # The transform maps the sweep outside the MRI, which is a verdict.
        evidence = SweepQualityMetrics(LocalAgreement(blocks=0), overlap_fraction=0.0)
    else:
        candidates, mirrored_score = run_concurrently(
            registration.search_poses, partial(registration.score_mirrored_mri, mri.grid)
        )
        evidence = registration.compute_metrics(transform, candidates, mirrored_score, sweep.probe)
        evidence = replace(evidence, discontinuity=measure_discontinuity(sweep.image))
    return assess_sweep_registration(evidence, transform, deformation), evidence, deformation
