import numpy as np
import pytest

from bregma import Affine, Grid, InputError, resample, resample_labels
from bregma.ultrasound.sweep import analyse_sweep, compute_speckle_ratio
from shapes import make_simple_head
from support import transform_header
from sweeps import create_blob_pair

_IMAGE = create_blob_pair(0).echoes.image
SWEEP = _IMAGE.with_data(50 * np.nan_to_num(_IMAGE.data))
INSIDE = SWEEP.data > 0


def add_outlier_voxel(data):
    data[28, 28, 24] = -1e6
    return data


def standardise_foreground(data):
    return np.where(INSIDE, (data - data[INSIDE].mean()) / data[INSIDE].std(), 0)


def resample_cubic(data):
    shift = Affine.rigid(shift=(0.05, 0.05, 0.05))
    return resample(SWEEP.with_data(data), shift, onto=SWEEP.grid, interpolation="cubic").data


@pytest.mark.parametrize(
    "corrupt",
    [
        add_outlier_voxel,
        standardise_foreground,
        resample_cubic,
        pytest.param(lambda data: data + 1e10, id="huge intercept"),
        pytest.param(lambda data: np.where(INSIDE, data, 255), id="white background"),
    ],
)
def test_analyse_sweep_any_background(corrupt):
    corrupted = SWEEP.with_data(corrupt(SWEEP.data.astype(float)))
    actual = analyse_sweep(corrupted)
    assert (
        resample_labels(actual.mask, onto=SWEEP.grid).data != INSIDE
    ).sum() < 0.06 * INSIDE.sum()
    values = resample(actual.image, onto=SWEEP.grid).data
    assert np.corrcoef(values[INSIDE], SWEEP.data[INSIDE])[0, 1] > 0.98
    assert compute_speckle_ratio(corrupted) == pytest.approx(compute_speckle_ratio(SWEEP), rel=0.1)


def test_extract_tissue_mask_outside_sweep_raises():
    displaced_mask = transform_header(SWEEP.as_mask(), Affine.rigid(shift=(200, 0, 0)))
    with pytest.raises(InputError, match="misses the sweep"):
        analyse_sweep(SWEEP).extract_tissue(displaced_mask)


def test_analyse_sweep_whole_head_raises():
    with pytest.raises(InputError, match="as a head does"):
        analyse_sweep(make_simple_head(Grid.from_centre((50, 60, 45), 3.0)))
