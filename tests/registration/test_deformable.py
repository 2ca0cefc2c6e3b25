import tracemalloc

import numpy as np

from bregma import read_image
from bregma.geometry import IDENTITY
from bregma.registration.deformable import choose_metric, register_deformable
from bregma.registration.linear import register_linear
from support import compute_mean_distance


def test_register_deformable_small_moving_scan_bounds_memory(t1):
    crop = t1.crop_to_box(np.s_[30:70, 60:100, 80:120])
    fit = register_linear(t1, crop, global_search=False)
    tracemalloc.start()
    transform = register_deformable(t1, crop, fit, "mind")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1.5e9
    assert (
        compute_mean_distance(transform, IDENTITY, crop.grid.with_spacing(20).compute_points())
        < 0.5
    )


def test_choose_metric_t1_and_flair(t1, flair):
    assert choose_metric(register_linear(flair, t1, global_search=False)) == "mind"


def test_choose_metric_real_scans(real_data):
    def choose_metric_for(*names):
        scans = (read_image(real_data / f"t1_flair/patient{name}.nii.gz") for name in names)
        return choose_metric(register_linear(*scans, global_search=False))

    assert choose_metric_for("20/study2_FLAIR", "20/study2_T1W") == "mind"
    assert choose_metric_for("01/study1_FLAIR", "01/study2_FLAIR") == "lncc"
    assert choose_metric_for("03/study2_T1W", "20/study2_T1W") == "lncc"
