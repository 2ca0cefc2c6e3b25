import pytest

from bregma.geometry import IDENTITY
from bregma.registration.quality_metrics import LocalAgreement
from bregma.ultrasound.quality_rules import assess_sweep_registration
from bregma.ultrasound.regional_agreement import RegionalAgreement
from bregma.ultrasound.registration import SweepQualityMetrics


@pytest.mark.parametrize(("overlap_fraction", "expected"), [(0.21, "review"), (0.4, "pass")])
def test_assess_sweep_registration_small_overlap(overlap_fraction, expected):
    # With an overlap of 0.21, these metrics are those of a result that was 2 mm too far off.
    metrics = SweepQualityMetrics(
        LocalAgreement(15, 0.61, 0.54, 1.11, 1.9, 2.66),
        overlap_fraction,
        score=0.25,
        margin_ratio=1.87,
        mirrored_ratio=0.45,
        regional=RegionalAgreement(0.27, 2.66, 0.11),
        extrapolation_mm=9.8,
        unobserved_sag_mm=0.52,
    )
    assert assess_sweep_registration(metrics, IDENTITY, None).status == expected
