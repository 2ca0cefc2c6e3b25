import numpy as np
import pytest

from bregma.registration.ct import estimate_water_level


@pytest.mark.parametrize("offset", [0, 1024, 32768])
def test_estimate_water_level_any_offset(head, offset):
    hu_by_tissue = {"grey": 37, "white": 30, "fluid": 8, "tumour": 25, "bone": 1200, "muscle": 50}
    above_air = sum(
        (hu_by_tissue.get(name, -90) + 1000) * fraction for name, fraction in head.tissues.items()
    )
    ct = head.brain.with_data(np.rint(above_air - 1000 + offset))
    assert estimate_water_level(ct) == pytest.approx(offset, abs=6)


@pytest.mark.parametrize("gain", [1, 2, 2.5, 3, 4, 6])
def test_estimate_water_level_mri(t1, flair, gain):
    for scan in (t1, flair):
        assert estimate_water_level(scan.with_data(scan.data * float(gain))) is None
