import nibabel
import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from bregma.datasets.fcd_bids import find_lesion_cases, has_lesion_masks
from bregma.datasets.resect_remind import find_sweep_cases, write_submission
from bregma.datasets.training_pairs import find_training_pairs
from bregma.errors import InputError
from bregma.geometry import Affine, resample
from support import LAYOUTS, apply_layout, make_oblique_grid, make_smooth_warp, make_texture


def create_empty_files(directory, names):
    for name in names.split():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def test_find_sweep_cases_resect_layout(tmp_path):
    create_empty_files(
        tmp_path / "RESECT",
        """NIFTI/Case12/MRI/Case12-T1.nii.gz NIFTI/Case12/US/Case12-US-before.nii.gz
        NIFTI/Case2/MRI/Case2-T1.nii.gz NIFTI/Case2/MRI/Case2-FLAIR.nii.gz
        NIFTI/Case2/US/Case2-US-during.nii.gz NIFTI/Case2/US/Case2-US-after.nii.gz
        NIFTI/Case2/US/._Case2-US-before.nii.gz NIFTI/Case2/Landmarks/Case2-MRI-afterUS.tag
        MINC/Case2/US/Case2-US-after.mnc MINC/Case2/Landmarks/Case2-MRI-afterUS.tag
        NIFTI/Case3/US/Case3-US-before.nii.gz""",
    )
    cases, unpaired_sweeps = find_sweep_cases(tmp_path)
    assert [(case.name, case.mri.name, len(case.landmarks)) for case in cases] == [
        ("Case2-after", "Case2-FLAIR.nii.gz", 1),
        ("Case2-during", "Case2-FLAIR.nii.gz", 0),
        ("Case12-before", "Case12-T1.nii.gz", 0),
    ]
    assert [path.name for path in unpaired_sweeps] == ["Case3-US-before.nii.gz"]


def test_find_training_pairs_uses_one_format_per_resect_patient(tmp_path):
    create_empty_files(
        tmp_path,
        """MINC/Case1-US-before.mnc MINC/Case1-T1.mnc NIFTI/Case1-US-before.nii
        NIFTI/Case1-T1.nii.gz MINC/Case2-US-before.mnc MINC/Case2-T1.mnc NIFTI/Case2-FLAIR.nii""",
    )
    assert [(pair.ultrasound.name, pair.mri.name) for pair in find_training_pairs(tmp_path)] == [
        ("Case1-US-before.nii", "Case1-T1.nii.gz"),
        ("Case2-US-before.mnc", "Case2-T1.mnc"),
    ]


def test_find_sweep_cases_rejects_missing_or_duplicate_cases(tmp_path):
    with pytest.raises(InputError, match="named as in RESECT"):
        find_sweep_cases(tmp_path)
    for copy in "ab":
        create_empty_files(tmp_path / copy, "Case1-T1.nii Case1-US-before.nii")
    with pytest.raises(InputError, match="2 copies of Case1-before"):
        find_sweep_cases(tmp_path)


def test_find_lesion_cases_pairs_mask_with_its_scan(tmp_path):
    create_empty_files(
        tmp_path,
        """sub-1/anat/sub-1_T1w.nii.gz sub-1/anat/._sub-1_T1w.nii.gz
        sub-1/anat/sub-1_acq-a_FLAIR.nii.gz sub-1/anat/sub-1_acq-b_FLAIR.nii.gz
        sub-1/anat/sub-1_acq-b_FLAIR_roi.nii.gz sub-1/anat/._sub-1_acq-b_FLAIR_roi.nii.gz
        sub-2/ses-1/anat/sub-2_ses-1_T1w.nii sub-2/ses-2/anat/sub-2_ses-2_T1w.nii
        sub-2/ses-2/anat/sub-2_ses-2_T1w_roi.nii sub-3/anat/sub-3_T1w.nii""",
    )
    assert has_lesion_masks(tmp_path)
    first, second, control = find_lesion_cases(tmp_path)
    assert [path.name for path in (first.t1, first.flair, first.lesion, second.t1)] == [
        "sub-1_T1w.nii.gz",
        "sub-1_acq-b_FLAIR.nii.gz",
        "sub-1_acq-b_FLAIR_roi.nii.gz",
        "sub-2_ses-2_T1w.nii",
    ]
    assert (first.is_drawn_on_t1, second.is_drawn_on_t1, control.is_patient) == (False, True, False)


def test_write_submission_matches_challenge_convention(tmp_path):
    moving = apply_layout(make_texture(make_oblique_grid((40, 44, 36)), sigma=3), LAYOUTS[19])
    grid = moving.grid
    truth = make_smooth_warp(grid, base=Affine.rigid((3, -2, 4), (2, -1, 1.5), grid.centre))
    write_submission(truth, grid, grid, tmp_path / "disp.nii.gz")
    field = nibabel.load(tmp_path / "disp.nii.gz").get_fdata()
    assert field.shape == (*grid.shape, 3)
    indices = np.indices(grid.shape) + field.transpose(3, 0, 1, 2)
    expected = map_coordinates(moving.data, indices, order=1, cval=np.nan)
    inside = np.isfinite(expected)
    assert inside.mean() > 0.7
    assert np.abs(expected - resample(moving, truth, onto=grid).data)[inside].max() < 0.3
