import numpy as np
import pytest
from scipy import ndimage

from bregma import Affine, InputError, read_image, read_transform, resample_labels, transfer_mask
from bregma.preprocessing.bias_field import correct_bias
from bregma.simulation.artefacts import select_ball
from shapes import make_ellipsoid
from support import FLAIR_POSE, transform_header

pytestmark = pytest.mark.memoise(
    "bregma.workflows.mask.estimate_head_pose",
    "bregma.workflows.mask.correct_bias",
    "bregma.workflows.mask.register_linear",
)


def compute_dice(first, second):
    return 2 * (first.data & second.data).sum() / (first.data.sum() + second.data.sum())


def test_transfer_mask_provided_mask_with_dilation(head, t1, flair):
    coarse = resample_labels(head.brain, onto=t1.grid.with_spacing(2.0))
    undilated, dilated = (transfer_mask(t1, flair, coarse, dilation=mm) for mm in (0, 4))
    assert undilated.verdict.status == "pass"
    assert (
        compute_dice(undilated.mask, resample_labels(head.brain, FLAIR_POSE, onto=flair.grid))
        > 0.985
    )
    distances = ndimage.distance_transform_edt(~undilated.mask.data, flair.grid.spacing)
    np.testing.assert_array_equal(dilated.mask.data, distances <= 4)


def test_transfer_mask_swapped_arguments(head, t1, flair):
    verdict = transfer_mask(
        flair, t1, resample_labels(head.brain, FLAIR_POSE, onto=flair.grid)
    ).verdict
    assert verdict.status == "fail"
    assert "Give the T1 first" in verdict.reasons[0]


def test_transfer_mask_misplaced_mask(head, t1, flair):
    misplaced = transform_header(head.brain, Affine.rigid(shift=(12, 0, 0)))
    assert transfer_mask(t1, flair, misplaced).verdict.status != "pass"
    with pytest.raises(InputError, match="outside the T1"):
        transfer_mask(t1, flair, transform_header(head.brain, Affine.rigid(shift=(900, 0, 0))))


def test_transfer_mask_t1_without_upper_brain(head, t1, flair):
    lower = np.s_[:, :, :98]
    verdict = transfer_mask(t1.crop_to_box(lower), flair, head.brain.crop_to_box(lower)).verdict
    assert verdict.status == "fail"
    assert "outside the T1's field of view" in verdict.reasons[0]
    assert "left and right frontal lobe" in verdict.reasons[0]


def test_transfer_mask_given_mask_omits_part_of_a_lobe(head, t1, flair):
    omitted = select_ball(head.brain, (-55, -10, -25), 35)
    result = transfer_mask(t1, flair, head.brain.with_data(head.brain.data & ~omitted))
    assert result.verdict.status == "review"
    assert "outside the mask, in the left temporal lobe" in result.verdict.reasons[0]
    assert 15 < result.brain.unmasked_ml < 35


def test_correct_bias_removes_gradient(head, t1):
    biased = t1.with_data(t1.data * np.exp(t1.grid.compute_points()[..., 0] / 150))
    white = head.tissues["white"] > 0.99
    before, after = (scan.data[white] for scan in (biased, correct_bias(biased, head.brain)))
    assert after.std() / after.mean() < 0.5 * before.std() / before.mean()


def test_transfer_mask_real_t1_with_large_rotation(real_data):
    directory, rotation = real_data / "t1_flair/patient20", Affine.rigid((160, 40, 0), (50, 0, 0))
    t1, flair = (read_image(directory / f"study2_{name}.nii.gz") for name in ("T1W", "FLAIR"))
    result = transfer_mask(transform_header(t1, rotation), flair)
    reference_transform = rotation @ read_transform(
        directory / "study2_T1W_intrastudy_to_FLAIR.txt"
    )
    assert result.verdict.status == "pass"
    assert 1200 < result.description.volume_ml < 1500
    assert (
        compute_dice(
            result.mask, resample_labels(result.t1_mask, reference_transform, onto=flair.grid)
        )
        > 0.98
    )


def test_correct_bias_leaves_thin_slab_unchanged(head, t1):
    slab = t1.crop_to_box(np.s_[:, :, 90:95])
    assert np.ptp(correct_bias(slab, head.brain, spacing=7).data - slab.data) < 1e-3


def test_transfer_mask_t2_passed_as_t1(head, flair):
    verdict = transfer_mask(head.simulate_mri("t2"), flair, head.brain).verdict
    assert verdict.status == "review"
    assert any("doesn't look like a T1" in reason for reason in verdict.reasons)
    assert not any("swapped" in reason for reason in verdict.reasons)


def test_transfer_mask_reports_small_mask(t1, flair):
    with pytest.raises(InputError, match="too little for a brain"):
        transfer_mask(t1, flair, make_ellipsoid(t1.grid, 15, (0, -15, 20)))
    verdict = transfer_mask(t1, flair, make_ellipsoid(t1.grid, 40, (0, -15, 20))).verdict
    assert verdict.status == "fail"
    assert any("holds 268 mL" in reason for reason in verdict.reasons)
    assert not any("swapped" in reason for reason in verdict.reasons)
