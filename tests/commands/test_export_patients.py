"""No image is filed under another patient, or with another modality, or with extra attributes."""

import shutil

import numpy as np
import pytest
from pydicom import dcmread
from pydicom.uid import CTImageStorage, PositronEmissionTomographyImageStorage

from bregma import (
    Affine,
    Grid,
    InputError,
    Verdict,
    Volume,
    apply_transform,
    read_image,
    resample,
    write_image,
    write_transform,
)
from bregma.commands.export import run_export
from bregma.commands.register import run_register
from bregma.execution.export_policy import DicomOptions
from bregma.execution.run_context import open_run
from bregma.geometry import sample_volume
from bregma.provenance import Provenance
from dicom_support import (
    assert_same_anatomy,
    create_classic_slices,
    create_dataset,
    create_multiframe_sweep,
    list_dciodvfy_errors,
    require_programs,
    save_datasets,
)
from support import make_oblique_grid, make_smooth_warp, make_texture, run_bregma, transform_header

pytestmark = pytest.mark.filterwarnings("ignore:Invalid value for VR")

GRID = make_oblique_grid((9, 10, 7), (1.2, 1.2, 2.5))
SCAN = Volume(make_texture(GRID).data.clip(0, 250).astype(np.int16), GRID)
MASK = SCAN.with_data((SCAN.data > 110).astype(np.uint8))
HEAD_GRID = make_oblique_grid((44, 44, 44), (2.5, 2.5, 2.5))
HEAD, OTHER_HEAD = (
    Volume(make_texture(HEAD_GRID, seed).data.astype(np.int16), HEAD_GRID) for seed in (1, 2)
)


def write_series(directory, volume=SCAN, **attributes):
    return save_datasets(create_classic_slices(volume, **attributes), directory)


def write_nifti(path, volume):
    write_image(volume, path)
    return path


def run_with_dicom(command, output_directory, name, image, **inputs):
    """Run the frame of `command` with --dicom, on an `image` that stands in for its result."""
    with open_run(
        command, output_directory, inputs=inputs, settings={}, dicom=DicomOptions(True)
    ) as run:
        run.read_images(*inputs)
        run.save(name, image)
        return run.commit(Verdict.from_reason("pass", "Fine."), {})


ANONYMOUS = {"PatientID": "ANONYMOUS", "PatientName": "Anonymous"}
DIFFERENT_PATIENTS = [
    ({}, {"PatientID": "B"}),
    ({"PatientID": ""}, {"PatientID": "", "PatientName": "Okafor^Ada"}),
    (ANONYMOUS | {"PatientSex": "F"}, ANONYMOUS | {"PatientSex": "M"}),
    (ANONYMOUS | {"PatientBirthDate": "19700101"}, ANONYMOUS | {"PatientBirthDate": "19810203"}),
    (ANONYMOUS, ANONYMOUS),
]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        *DIFFERENT_PATIENTS,
        ({}, {"PatientName": "Okafor^Ada"}),
        ({"IssuerOfPatientID": "North"}, {"IssuerOfPatientID": "South"}),
    ],
)
def test_export_refuses_series_of_other_patient(tmp_path, first, second):
    image, like = write_series(tmp_path / "a", **first), write_series(tmp_path / "b", **second)
    with pytest.raises(InputError, match="`ignore_patient_ids`") as refusal:
        run_export(image, like, tmp_path / "out")
    assert "Okafor" not in str(refusal.value)
    assert not (tmp_path / "out").exists()
    assert run_export(image, like, tmp_path / "out", ignore_patient_ids=True)["files"]


def test_export_accepts_respelled_name_of_same_patient(tmp_path):
    image = write_series(tmp_path / "a", PatientName="MULLER^ZOE^ANNA", PatientSex="F")
    like = write_series(tmp_path / "b", PatientBirthDate="19700101")
    assert not run_export(image, like, tmp_path / "out")["notes"]


@pytest.mark.parametrize(("first", "second"), DIFFERENT_PATIENTS)
def test_export_refuses_mask_derived_from_other_patient(tmp_path, first, second):
    own, other = write_series(tmp_path / "a", **first), write_series(tmp_path / "b", **second)
    mask = write_nifti(tmp_path / "m.nrrd", MASK.inherit_provenance(read_image(own).provenance))
    with pytest.raises(InputError, match="`ignore_patient_ids`"):
        run_export(mask, other, tmp_path / "out")
    run_export(mask, own, tmp_path / "out")
    with pytest.raises(InputError, match="`ignore_patient_ids`"):
        run_export(tmp_path / "out/seg.dcm", other, tmp_path / "again")


@pytest.mark.parametrize("model", ["rigid", "affine", "deformable", "cortical"])
@pytest.mark.parametrize("role", ["moving", "converted", "also", "moving_mask"])
def test_register_with_dicom_refuses_other_patient(tmp_path, model, role):
    fixed, other = write_series(tmp_path / "a"), write_series(tmp_path / "b", PatientID="B")
    arguments = {
        "moving": {"moving": other},
        "converted": {"moving": write_nifti(tmp_path / "b.nii", read_image(other))},
        "also": {"moving": fixed, "also": [other]},
        "moving_mask": {"moving": fixed, "moving_mask": other},
    }[role]
    with pytest.raises(InputError, match="different patient IDs"):
        run_register(
            fixed, out=tmp_path / "out", model=model, dicom=DicomOptions(True), **arguments
        )


def test_export_compares_anatomy_without_provenance(tmp_path):
    like = write_series(tmp_path / "a", HEAD)
    other_contrast = write_nifti(tmp_path / "own.nii", HEAD.with_data(abs(HEAD.data - 90.5)))
    assert not run_export(other_contrast, like, tmp_path / "own")["notes"]
    with pytest.raises(InputError, match="it is of another patient"):
        run_export(write_nifti(tmp_path / "other.nii", OTHER_HEAD), like, tmp_path / "other")


@pytest.mark.parametrize(("level", "grid"), [(95, HEAD_GRID), (130, HEAD_GRID.with_spacing(2.0))])
def test_export_compares_mask_outline_without_provenance(tmp_path, level, grid):
    """Level 95 gives a mask of a brain's volume, and 130 a small one."""
    like = write_series(tmp_path / "a", HEAD)
    own, other = (
        write_nifti(tmp_path / f"{name}.nii", Volume(resample(head, onto=grid).data > level, grid))
        for name, head in (("own", HEAD), ("other", OTHER_HEAD))
    )
    assert not run_export(own, like, tmp_path / "own")["notes"]
    with pytest.raises(InputError, match="`ignore_patient_ids`"):
        run_export(other, like, tmp_path / "other")


def test_export_compares_anatomy_on_coarse_voxels(tmp_path):
    grid = make_oblique_grid((20, 20, 20), (8, 8, 8))
    own, other = (Volume(make_texture(grid, seed).data.astype(np.int16), grid) for seed in (1, 2))
    like = write_series(tmp_path / "a", own)
    mask = write_nifti(tmp_path / "mask.nii", own.with_data(own.data > 100))
    assert not run_export(mask, like, tmp_path / "own")["notes"]
    with pytest.raises(InputError, match="it is of another patient"):
        run_export(write_nifti(tmp_path / "other.nii", other), like, tmp_path / "other")


def test_dicom_option_compares_anatomy_of_unidentified_scan(tmp_path):
    fixed = write_series(tmp_path / "a", HEAD)
    for name, head, expected in (("own", HEAD, True), ("other", OTHER_HEAD, False)):
        moving = write_nifti(
            tmp_path / f"{name}.nii", transform_header(head, Affine.rigid(shift=(2, 1, 0)))
        )
        summary = run_with_dicom(
            "register", tmp_path / name, "registered.nii.gz", HEAD, fixed=fixed, moving=moving
        )
        assert (tmp_path / name / "dicom").exists() == expected
        assert ("`ignore_patient_ids`" in str(summary["notes"])) != expected


def test_export_undoes_deformation_before_comparing_anatomy(tmp_path):
    """Each result equals the fixed scan, but the second needed a deformation of up to 30 mm."""
    like = write_series(tmp_path / "a", HEAD)
    for amplitude in (0, 30):
        with open_run("register", tmp_path / str(amplitude), inputs={}, settings={}) as run:
            run.save("registered.nii.gz", HEAD)
            run.save("inverse.nii.gz", make_smooth_warp(HEAD_GRID, amplitude))
            run.commit(Verdict.from_reason("pass", "Fine."), {})
    assert run_export(tmp_path / "0/registered.nii.gz", like, tmp_path / "own")["verdict"] == "pass"
    with pytest.raises(InputError, match="it is of another patient"):
        run_export(tmp_path / "30/registered.nii.gz", like, tmp_path / "other")


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha", ".mgz"])
def test_export_obeys_provenance_in_copied_file(tmp_path, suffix):
    like, failed = write_series(tmp_path / "a"), Provenance("fail", synthetic=True)
    original = write_nifti(tmp_path / f"image{suffix}", SCAN.inherit_provenance(failed))
    copy = shutil.copy(original, tmp_path / f"copy{suffix}")
    result, _ = run_bregma("export", copy, "--like", like, "-o", tmp_path / "out")
    assert result.exit_code == 2
    assert "--force" in result.output
    assert run_export(copy, like, tmp_path / "out", force=True)["verdict"] == "fail"
    description = dcmread(tmp_path / "out/0001.dcm").SeriesDescription
    assert description == "SYNTHETIC FAILED CHECK image"
    exported = read_image(tmp_path / "out").provenance
    assert (exported.status, exported.synthetic) == ("fail", True)


@require_programs("dciodvfy")
@pytest.mark.parametrize(
    ("modality", "sop_class"),
    [("CT", CTImageStorage), ("PT", PositronEmissionTomographyImageStorage)],
)
def test_export_keeps_modality(tmp_path, modality, sop_class):
    source = write_series(tmp_path / "source", Modality=modality, SOPClassUID=sop_class)
    mri, unmarked = write_series(tmp_path / "mri"), write_nifti(tmp_path / "plain.nii", SCAN)
    for index, (image, like, options) in enumerate(
        [
            (write_nifti(tmp_path / "converted.nii", read_image(source)), mri, {}),
            (unmarked, source, {}),
            (unmarked, mri, {"modality": modality}),
            (write_nifti(tmp_path / "mask.nii", MASK), source, {}),
        ]
    ):
        run_export(image, like, output_directory := tmp_path / str(index), **options)
        header = dcmread(output_directory / "0001.dcm")
        assert (header.Modality, header.SOPClassUID) == (modality, sop_class)
        assert not list_dciodvfy_errors(output_directory / "0001.dcm")
    assert_same_anatomy(read_image(tmp_path / "0"), SCAN)


def test_export_recognises_hounsfield_values(tmp_path):
    ct = SCAN.with_data(np.where(SCAN.data < 80, -1000, SCAN.data - 60))
    run_export(
        write_nifti(tmp_path / "ct.nii", ct), write_series(tmp_path / "mri"), tmp_path / "out"
    )
    assert dcmread(tmp_path / "out/0001.dcm").Modality == "CT"


@require_programs("dciodvfy")
def test_export_copies_only_allow_listed_attributes(tmp_path):
    method = create_dataset(
        CodeValue="113100", CodingSchemeDesignator="DCM", CodeMeaning="Profil général"
    )
    kept = {
        "PatientIdentityRemoved": "YES",
        "DeidentificationMethod": ["Basic profile", "Dates shifted"],
        "DeidentificationMethodCodeSequence": [method],
        "LongitudinalTemporalInformationModified": "MODIFIED",
    }
    private = dict.fromkeys(
        [
            "AdmittingDiagnosesDescription",
            "AdditionalPatientHistory",
            "PatientComments",
            "Occupation",
            "MedicalAlerts",
            "OtherPatientNames",
            "InstitutionName",
            "StationName",
            "Manufacturer",
        ],
        "CONFIDENTIAL",
    )
    like = write_series(tmp_path / "a", **kept, **private)
    run_export(write_nifti(tmp_path / "mask.nii", MASK), like, tmp_path / "out")
    for path in (tmp_path / "out/seg.dcm", tmp_path / "out/0001.dcm"):
        assert b"CONFIDENTIAL" not in path.read_bytes()
        assert {keyword: dcmread(path).get(keyword) for keyword in kept} == kept
        assert not list_dciodvfy_errors(path)


@require_programs("dciodvfy")
@pytest.mark.parametrize(
    ("shear", "attributes"),
    [
        (0, {"PatientBirthDate": "00000000", "PatientSex": "U"}),
        (0, {"PatientBirthDate": "***", "StudyDate": "***", "StudyTime": "***"}),
        (0, {"StudyInstanceUID": "", "FrameOfReferenceUID": "", "PatientName": ""}),
        (0.4, {"Modality": "CT", "SOPClassUID": CTImageStorage}),
    ],
)
def test_dicom_option_writes_seg_for_anonymised_or_tilted_source(tmp_path, shear, attributes):
    tilt = Affine.from_linear((0, 0, 0), [[1, 0, 0], [0, 1, shear], [0, 0, 1]])
    grid = Grid(GRID.shape, GRID.affine @ tilt.matrix)
    flair = write_series(tmp_path / "a", Volume(SCAN.data, grid), **attributes)
    run_with_dicom("mask", tmp_path / "out", "mask.nii.gz", Volume(MASK.data, grid), flair=flair)
    seg = tmp_path / "out/dicom/mask/seg.dcm"
    assert not list_dciodvfy_errors(seg) + list_dciodvfy_errors(seg.with_name("0001.dcm"))
    np.testing.assert_array_equal(
        sample_volume(read_image(seg), grid.compute_points(), "nearest"), MASK.data
    )
    frame = dcmread(seg).PerFrameFunctionalGroupsSequence[0]
    referenced = frame.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID
    expected = dcmread(flair / referenced).ImagePositionPatient
    np.testing.assert_allclose(frame.PlanePositionSequence[0].ImagePositionPatient, expected, 1e-4)


def test_dicom_option_keeps_result_if_encoding_fails(tmp_path, monkeypatch):
    def raise_error(dataset):
        raise ValueError(f"invalid name {dataset.PatientName}")

    monkeypatch.setattr("bregma.io.dicom.writer.encode_dataset", raise_error)
    flair = write_series(tmp_path / "a")
    summary = run_with_dicom("mask", tmp_path / "out", "mask.nii.gz", MASK, flair=flair)
    assert list(summary["files"]) == ["mask.nii.gz"]
    assert summary["notes"] == ["mask.nii.gz wasn't written as DICOM: ValueError."]


def test_dicom_option_numbers_series_distinctly(tmp_path):
    inputs = {
        "mri": write_series(tmp_path / "a"),
        "ultrasound": save_datasets([create_multiframe_sweep(SCAN)], tmp_path / "b"),
    }
    options = DicomOptions(export=True, synthetic=True)
    with open_run("intraop", tmp_path / "out", inputs=inputs, settings={}, dicom=options) as run:
        for name in ("mri", "simri", "updated"):
            run.save(f"navigation/{name}.nii.gz", SCAN)
        run.commit(Verdict.from_reason("pass", "Fine."), {})
    assert len({dcmread(path).SeriesNumber for path in tmp_path.glob("out/dicom/*/0001.dcm")}) == 3


@pytest.mark.parametrize("like", ["mri", "ultrasound"])
def test_export_checks_additional_image_of_intraop(tmp_path, like):
    inputs = {
        "mri": write_series(tmp_path / "a", HEAD),
        "ultrasound": save_datasets([create_multiframe_sweep(SCAN)], tmp_path / "b"),
    }
    with open_run("intraop", tmp_path / "out", inputs=inputs, settings={}) as run:
        run.read_images(*inputs)
        for name, head in {"mri": HEAD, "also/Okafor": HEAD, "also/other": OTHER_HEAD}.items():
            run.save(f"navigation/{name}.nii.gz", head)
        run.commit(Verdict.from_reason("pass", "Fine."), {})
    directory = tmp_path / "out/navigation/also"
    with pytest.raises(InputError, match="it is of another patient"):
        run_export(directory / "other.nii.gz", inputs[like], tmp_path / "other")
    summary = run_export(directory / "Okafor.nii.gz", inputs[like], tmp_path / "own")
    assert summary["measures"]["keeps_frame_of_reference"] == (like == "ultrasound")
    assert dcmread(tmp_path / "own/0001.dcm").SeriesDescription == "image"


def test_export_outline_keeps_marks_of_source_series(tmp_path):
    marked = SCAN.inherit_provenance(Provenance("fail", synthetic=True))
    image, like = write_nifti(tmp_path / "image.nii", marked), write_series(tmp_path / "a")
    run_export(image, like, tmp_path / "marked", force=True)
    mask = write_nifti(tmp_path / "mask.nii", MASK)
    run_export(mask, tmp_path / "marked", tmp_path / "out", force=True)
    description = dcmread(tmp_path / "out/0001.dcm").SeriesDescription
    assert description == "SYNTHETIC FAILED CHECK image burned in"


@pytest.mark.parametrize("suffix", [".mat", ".nii.gz"])
def test_export_refuses_image_moved_by_cross_subject_transform(tmp_path, suffix):
    """The moved image equals the series, as after a perfect deformation of another head."""
    like, path = write_series(tmp_path / "a", HEAD), tmp_path / f"transform{suffix}"
    transform = Affine(np.eye(4)).inherit_provenance(Provenance(cross_subject=True))
    write_transform(transform if suffix == ".mat" else transform.to_warp(HEAD_GRID), path)
    moved = write_nifti(tmp_path / "moved.nii.gz", apply_transform(path, HEAD, onto=HEAD_GRID))
    with pytest.raises(InputError, match="two different heads"):
        run_export(moved, like, tmp_path / "out")
    assert run_export(moved, like, tmp_path / "out", ignore_patient_ids=True)["files"]
