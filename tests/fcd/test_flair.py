import numpy as np
import pytest

from bregma.fcd.features import FEATURE_LEVEL
from bregma.fcd.flair import calibrate_flair_scores
from bregma.geometry.meshes.sphere import get_icosphere

SPHERE = get_icosphere(FEATURE_LEVEL).vertices
CONTRALATERAL = np.roll(np.arange(2 * len(SPHERE)), len(SPHERE))


def select_left_patch(vertex, radius_mm):
    is_near = np.linalg.norm(SPHERE - SPHERE[vertex], axis=1) < radius_mm
    return np.concatenate([is_near, np.zeros_like(is_near)])


@pytest.mark.parametrize("noise_sd", [1, 2.5])
def test_calibrate_flair_scores_keeps_only_a_unilateral_outlier(noise_sd):
    z_scores = np.maximum(np.random.default_rng(0).normal(0, noise_sd, len(CONTRALATERAL)), 0)
    lesion, cap = select_left_patch(0, 35), select_left_patch(3, 10)
    assert not (lesion & cap).any()
    z_scores[lesion | cap | cap[CONTRALATERAL]] = 9 * noise_sd
    calibrated = calibrate_flair_scores(z_scores, np.ones(len(z_scores), bool), CONTRALATERAL)
    assert calibrated[lesion] == pytest.approx(9 * noise_sd)
    assert not calibrated[~lesion].any()
