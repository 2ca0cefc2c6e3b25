import numpy as np
import pytest

from bregma.geometry import resample
from bregma.workflows.cortical import register_cortices
from cortex_support import TRUE_WARP, build_simulated_cortex, build_simulated_patient

pytestmark = pytest.mark.memoise("bregma.workflows.cortical.remove_thickening")


@pytest.fixture(scope="module")
def case():
    patient, healthy = build_simulated_patient(), build_simulated_cortex()[1]
    return patient.cortex, healthy, patient.site, register_cortices(patient.cortex, healthy)


def test_register_cortices_recovers_known_deformation(case):
    patient, _, _, result = case
    points = patient.brain.image.grid.compute_points()[patient.tissue.scale.data > 0.7][::50]
    moved = result.transform(points)
    assert np.median(np.linalg.norm(moved - TRUE_WARP(points), axis=1)) < 0.7
    assert np.mean(np.linalg.norm(result.transform.inverse()(moved) - points, axis=1) < 0.1) > 0.97
    assert result.verdict.status == "pass"
    assert result.measures.agreement.grey_dice > 0.93
    assert result.measures.deformation.folding_percent < 0.1


def test_register_cortices_preserves_thickening(case):
    patient, healthy, site, result = case
    scale = patient.tissue.clipped
    true_residual, residual = (
        resample(healthy.tissue.clipped, transform, onto=scale.grid).data - scale.data
        for transform in (TRUE_WARP, result.transform)
    )
    patch = (np.linalg.norm(TRUE_WARP(scale.grid.compute_points()) - site, axis=-1) < 12) & (
        true_residual > 0.3
    )
    assert patch.sum() > 300
    assert residual[patch].sum() > 0.8 * true_residual[patch].sum()
