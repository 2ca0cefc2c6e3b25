import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from bregma import Affine, Grid, Volume, read_image
from bregma.preprocessing.brain_extraction import estimate_head_pose
from bregma.preprocessing.deepbet_network import predict_brain_probability


@pytest.mark.filterwarnings("ignore:.*torch.jit.load")
def test_predict_brain_probability_matches_deepbet(t1, monkeypatch):
    from deepbet import BrainExtraction

    shape = (96, 96, 96)  # PyTorch needs 4 s at the full size.
    monkeypatch.setattr("bregma.preprocessing.deepbet_network._SEGMENTER_SHAPE", shape)
    expected = BrainExtraction(no_gpu=True).run_model(t1.data.astype(np.float32), shape=shape)
    assert (expected > 0.5).mean() > 0.05
    np.testing.assert_allclose(predict_brain_probability(t1.data), expected, atol=0.01)


def test_predict_brain_probability_is_zero_for_constant_image():
    assert not predict_brain_probability(np.ones((20, 20, 20), np.float32)).any()


def compute_pose_error(t1, degrees):
    """Return the largest change in mm of the pose when the header is rotated by `degrees`."""
    rotation = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    turn = Affine.from_linear((0, 0, 0), rotation)
    turned = Volume(t1.data, Grid(t1.grid.shape, turn.matrix @ t1.grid.affine))
    points = 60 * np.eye(3)
    errors = estimate_head_pose(turned)(points) - turn(estimate_head_pose(t1)(points))
    return np.abs(errors).max()


@pytest.mark.parametrize("degrees", [(0, 0, 180), (90, 0, 40)])
def test_estimate_head_pose_follows_rotated_header(real_data, degrees):
    t1 = read_image(real_data / "t1_flair/patient04/study1_T1W.nii.gz")
    assert compute_pose_error(t1, degrees) < 2


@pytest.mark.parametrize("degrees", [(90, 0, 0), (-90, 0, 180)])
def test_estimate_head_pose_exchanged_axes_need_no_global_search(real_data, degrees, monkeypatch):
    """An inverted pose, 113 mm off, scores 0.37 here. In another head it could reach the limit."""
    monkeypatch.setattr("bregma.preprocessing.brain_extraction._MIN_LOCAL_INFORMATION", 0)
    assert compute_pose_error(read_image(real_data / "freesurfer/mri/T1.mgz"), degrees) < 20
