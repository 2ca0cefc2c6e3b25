import json
import socket
import subprocess
import urllib.request

import highdicom
import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import dcmread

from bregma import Affine, Grid, InputError, Verdict, Volume, read_image, resample, write_image
from bregma.commands.export import run_export
from bregma.execution.export_policy import DicomOptions
from bregma.execution.run_context import open_run
from bregma.geometry import sample_volume
from bregma.io.itk_images import get_itk_grid
from cluster_support import wait_until
from dicom_support import (
    PATIENT_ID,
    PATIENT_NAME,
    assert_same_anatomy,
    convert_with_dcm2niix,
    create_classic_slices,
    create_multiframe_sweep,
    list_dciodvfy_errors,
    require_programs,
    save_datasets,
)
from support import LAYOUTS, apply_layout, make_oblique_grid, make_texture

GRID = make_oblique_grid((9, 10, 7), (1.2, 1.2, 2.5))
SCAN = Volume(make_texture(GRID).data.clip(0, 250).astype(np.int16), GRID)
SIGNED_SCAN = SCAN.with_data(SCAN.data - 100)
LABELS = SCAN.with_data(np.zeros(GRID.shape, np.uint8))
LABELS.data[1:6, 2:8, 1:3], LABELS.data[6:8, 1:3, 5] = 1, 5


@pytest.fixture
def source(tmp_path):
    return save_datasets(create_classic_slices(SCAN, SeriesNumber=4), tmp_path / "Müller")


def export_volume(volume, source, output_directory, **options):
    write_image(volume, output_directory.with_suffix(".nii"))
    run_export(output_directory.with_suffix(".nii"), source, output_directory, **options)
    return sorted(output_directory.glob("*.dcm"))


def read_with_gdcm(directory):
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)))
    return Volume(sitk.GetArrayFromImage(image).T, get_itk_grid(image))


def read_first_header(directory):
    return dcmread(min(path for path in directory.iterdir() if path.suffix != ".json"))


@require_programs("dciodvfy", "dcm2niix")
def test_run_export_preserves_geometry_in_every_layout(source, tmp_path):
    for index, layout in enumerate(LAYOUTS):
        output_directory = tmp_path / str(index)
        files = export_volume(apply_layout(SIGNED_SCAN, layout), source, output_directory)
        assert not list_dciodvfy_errors(files[index % len(files)])
        assert_same_anatomy(read_with_gdcm(output_directory), SIGNED_SCAN)
        assert_same_anatomy(
            convert_with_dcm2niix(output_directory, tmp_path / f"nii{index}")["1004"], SIGNED_SCAN
        )


@require_programs("dciodvfy", "dcm2niix")
@pytest.mark.parametrize(
    ("scale", "offset"), [(0.013, -1), (0.5, 0), (300, 0), (900, 0), (1.1, 1e5)]
)
def test_run_export_uses_one_rescale_for_any_range(source, tmp_path, scale, offset):
    volume = SCAN.with_data(SCAN.data * float(scale) + offset)
    files = export_volume(volume, source, tmp_path / "out")
    assert not list_dciodvfy_errors(files[0])
    headers = [dcmread(file) for file in files]
    assert len({(h.RescaleSlope, h.WindowCenter, h.WindowWidth) for h in headers}) == 1
    for loaded in (
        read_with_gdcm(tmp_path / "out"),
        convert_with_dcm2niix(tmp_path / "out", tmp_path / "n")["1004"],
    ):
        assert_same_anatomy(loaded, volume, 1e-4 * np.abs(volume.data).max())


@pytest.mark.parametrize(
    "axes", [np.diag([3, 1, 1]), np.diag([1, 1.4, 2]), [[1, 0, 0.5], [0, 1, 0], [0, 0, 1]]]
)
def test_run_export_resamples_to_square_pixels(source, tmp_path, axes):
    grid = Grid.from_centre((9, 9, 9), np.divide(axes, 2), GRID.centre)
    ramp = Volume(grid.compute_points() @ np.float32([1, 2, 3]), grid)
    export_volume(ramp, source, tmp_path / "out")
    loaded = read_with_gdcm(tmp_path / "out")
    assert loaded.grid.spacing[0] == pytest.approx(loaded.grid.spacing[1])
    points = grid.compute_points()[3:6, 3:6, 3:6]
    np.testing.assert_allclose(sample_volume(loaded, points), points @ [1, 2, 3], atol=0.01)


def test_run_export_joins_source_study_without_leaking_identity(source, tmp_path):
    (first, *_) = export_volume(
        SIGNED_SCAN, source, tmp_path / "out", synthetic=True, description="é\\" * 50
    )
    derived_header, source_header = dcmread(first), read_first_header(source)
    for keyword in ("PatientName", "PatientID", "StudyInstanceUID", "FrameOfReferenceUID"):
        assert derived_header[keyword] == source_header[keyword]
    assert derived_header.SeriesInstanceUID != source_header.SeriesInstanceUID
    assert (derived_header.Modality, derived_header.BitsAllocated) == ("MR", 16)
    assert derived_header.ImageType[:2] == ["DERIVED", "SECONDARY"]
    assert derived_header.SeriesDescription.startswith("SYNTHETIC é")
    summary = str(json.loads((tmp_path / "out/summary.json").read_text()))
    assert PATIENT_ID not in summary
    assert PATIENT_NAME[:6] not in summary


@require_programs("dciodvfy")
@pytest.mark.parametrize("multi_frame", [False, True])
def test_run_export_writes_labels_as_seg_and_outline(source, tmp_path, multi_frame):
    source = (
        save_datasets([create_multiframe_sweep(SCAN)], tmp_path / "us") if multi_frame else source
    )
    *slices, seg = export_volume(apply_layout(LABELS, LAYOUTS[29]), source, tmp_path / "out")
    assert not list_dciodvfy_errors(seg) + list_dciodvfy_errors(slices[0])
    decoded = highdicom.seg.segread(seg).get_volume(combine_segments=True)
    affine = np.diag([-1, -1, 1, 1]) @ decoded.affine
    expected = np.minimum(LABELS.data, 2)
    for loaded in (Volume(decoded.array, Grid(decoded.shape, affine)), read_image(seg)):
        np.testing.assert_array_equal(
            sample_volume(loaded, GRID.compute_points(), "nearest"), expected
        )
    burned = sample_volume(
        read_image(f"{tmp_path / 'out'}@{dcmread(slices[0]).SeriesNumber}"), GRID.compute_points()
    )
    bright = burned > SCAN.data.max() + 1
    assert bright[1, 2:8, 1].all()
    assert not bright[3, 5, 1]
    assert not bright[LABELS.data == 0].any()


def test_run_export_rejects_misaligned_image(tmp_path):
    head = make_texture(make_oblique_grid((40, 40, 40), (3, 3, 3)))
    source = save_datasets(
        create_classic_slices(head.with_data(head.data.astype(np.int16))), tmp_path / "dicom"
    )
    other_grid = make_oblique_grid((50, 50, 50), (2.5, 2.5, 2.5), (0, 0, 0))
    assert export_volume(resample(head, onto=other_grid), source, tmp_path / "same")
    distant_grid = Grid(GRID.shape, Affine.rigid(shift=(200, 0, 0)).matrix @ GRID.affine)
    for volume, cause in (
        (Volume(SCAN.data, distant_grid), "only 0% of it"),
        (Volume(LABELS.data, distant_grid), "only 0% of it"),
        (resample(head, Affine.rigid(shift=(0, 6, 0)), onto=other_grid), "doesn't line up"),
    ):
        with pytest.raises(InputError, match=f"out.nii: .*{cause}"):
            export_volume(volume, source, tmp_path / "out")
        assert not (tmp_path / "out").exists()


def test_dicom_option_requires_dicom_source(source, tmp_path):
    def run_mask(flair):
        options = {"inputs": {"flair": flair}, "settings": {}, "dicom": DicomOptions(export=True)}
        with open_run("mask", tmp_path / "out", **options) as run:
            run.save("mask.nii.gz", LABELS.as_mask())
            run.commit(Verdict.from_reason("pass", "Fine."), {})

    run_mask(source)
    seg = read_image(tmp_path / "out/dicom/mask/seg.dcm")
    np.testing.assert_array_equal(
        sample_volume(seg, GRID.compute_points(), "nearest"), LABELS.data > 0
    )
    write_image(SCAN, tmp_path / "flair.nii")
    with pytest.raises(InputError, match="FLAIR input must be DICOM"):
        run_mask(tmp_path / "flair.nii")


def write_intraop_result(output_directory, mri, ultrasound, status="pass", **options):
    inputs = {"mri": mri, "ultrasound": ultrasound}
    dicom = DicomOptions(**options)
    with open_run(
        "intraop", output_directory, inputs=inputs, settings={}, same_patient=True, dicom=dicom
    ) as run:
        scan, _ = run.read_images("mri", "ultrasound")
        for name in ("mri", "simri"):
            run.save(f"navigation/{name}.nii.gz", scan)
        return run.commit(Verdict.from_reason(status, "Because."), {})


@pytest.fixture
def sweep(tmp_path):
    return save_datasets(
        [create_multiframe_sweep(SCAN.crop_to_box(np.s_[2:, 2:, 2:]))], tmp_path / "us"
    )


def test_dicom_option_navigation_uses_sweep_frame_of_reference(source, sweep, tmp_path):
    write_intraop_result(tmp_path / "a", source, sweep, export=True)
    assert [path.name for path in (tmp_path / "a/dicom").iterdir()] == ["mri"]
    frame = read_first_header(sweep).FrameOfReferenceUID
    assert read_first_header(tmp_path / "a/dicom/mri").FrameOfReferenceUID == frame
    run_export(tmp_path / "a/navigation/simri.nii.gz", sweep, tmp_path / "b")
    assert read_first_header(tmp_path / "b").FrameOfReferenceUID == frame
    assert read_first_header(tmp_path / "b").SeriesDescription == "SYNTHETIC navigation simri"


def test_dicom_option_marks_registered_synthetic_image(source, tmp_path):
    write_image(SCAN, tmp_path / "drawn.nii", description="SYNTHETIC in the whole sweep")
    inputs, dicom = {"fixed": source, "moving": tmp_path / "drawn.nii"}, DicomOptions(export=True)
    with open_run("register", tmp_path / "a", inputs=inputs, settings={}, dicom=dicom) as run:
        run.save("registered.nii.gz", run.read_images("fixed", "moving")[0])
        run.commit(Verdict.from_reason("pass", "Because."), {})
    assert (
        read_first_header(tmp_path / "a/dicom/registered").SeriesDescription
        == "SYNTHETIC registered"
    )


def test_dicom_option_navigation_never_uses_mri_frame_of_reference(source, sweep, tmp_path):
    write_image(read_image(sweep), tmp_path / "us.nii")
    write_intraop_result(tmp_path / "a", source, tmp_path / "us.nii", export=True, synthetic=True)
    run_export(tmp_path / "a/navigation/mri.nii.gz", source, tmp_path / "b")
    directories = (tmp_path / name for name in ("a/dicom/mri", "a/dicom/simri", "b"))
    (frame,) = {read_first_header(directory).FrameOfReferenceUID for directory in directories}
    assert frame != read_first_header(source).FrameOfReferenceUID
    unrelated_series = save_datasets(create_classic_slices(SCAN), tmp_path / "other")
    with pytest.raises(InputError, match="neither the sweep nor the MRI"):
        run_export(tmp_path / "a/navigation/mri.nii.gz", unrelated_series, tmp_path / "c")


def test_run_export_after_fail_requires_force(source, sweep, tmp_path):
    summary = write_intraop_result(tmp_path / "a", source, sweep, "fail", export=True)
    assert "`force`" in summary["notes"][0]
    with pytest.raises(InputError, match=r"Because\. Use `force`"):
        run_export(tmp_path / "a/navigation/mri.nii.gz", sweep, tmp_path / "b")
    assert not list(tmp_path.rglob("*.dcm"))
    write_intraop_result(tmp_path / "a", source, sweep, "fail", export=True, force=True)
    assert read_first_header(tmp_path / "a/dicom/mri").SeriesDescription.startswith("FAILED CHECK")


def test_commit_removes_export_after_later_fail(source, sweep, tmp_path):
    inputs, dicom = {"mri": source, "ultrasound": sweep}, DicomOptions(export=True)
    with open_run("intraop", tmp_path / "a", inputs=inputs, settings={}, dicom=dicom) as run:
        run.save("navigation/mri.nii.gz", SCAN)
        run.commit(Verdict.from_reason("pass", "Fine."), {}, pending="Anchoring follows.")
        assert list(tmp_path.glob("a/dicom/mri/*.dcm"))
        run.commit(Verdict.from_reason("fail", "It folds."), {})
    assert not (tmp_path / "a/dicom").exists()


def test_read_images_rejects_different_patients_unless_overridden(source, tmp_path):
    sweep = save_datasets([create_multiframe_sweep(SCAN, PatientID="XYZ-9")], tmp_path / "us")
    with pytest.raises(InputError, match="different patient IDs") as raised:
        write_intraop_result(tmp_path / "a", source, sweep)
    assert "XYZ-9" not in str(raised.value)
    summary = write_intraop_result(tmp_path / "a", source, sweep, ignore_patient_ids=True)
    assert summary["settings"]["dicom"]["ignore_patient_ids"]


@pytest.fixture
def orthanc(tmp_path):
    """Start a private Orthanc server, and yield a function that calls its REST API."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    settings, log = tmp_path / "orthanc.json", tmp_path / "orthanc.log"
    options = {"DicomServerEnabled": False, "RemoteAccessAllowed": False}
    options |= {"StorageDirectory": str(tmp_path / "db"), "HttpBindAddresses": ["127.0.0.1"]}

    def call_api(route, body=None):
        with opener.open(f"http://127.0.0.1:{port}/{route}", body) as reply:
            return json.load(reply)

    # While bound, the port is given to nobody else. Orthanc may share it, as nothing listens here.
    with socket.socket() as reserved_socket, log.open("w") as stream:
        reserved_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved_socket.bind(("127.0.0.1", 0))
        port = reserved_socket.getsockname()[1]
        settings.write_text(json.dumps(options | {"HttpPort": port}))
        with subprocess.Popen(["Orthanc", settings], stderr=stream) as server:
            try:
                wait_until(lambda: "has started" in log.read_text() or server.poll() is not None)
                assert server.poll() is None, log.read_text()
                yield call_api
            finally:
                server.kill()


@require_programs("Orthanc")
def test_run_export_is_filed_under_source_study_by_orthanc(source, tmp_path, orthanc):
    exported_paths = export_volume(SIGNED_SCAN, source, tmp_path / "a") + export_volume(
        LABELS, source, tmp_path / "b"
    )
    for path in [*source.iterdir(), *exported_paths]:
        assert orthanc("instances", path.read_bytes())["Status"] == "Success"
    (study,) = orthanc("studies?expand")
    assert len(study["Series"]) == 4
    assert study["PatientMainDicomTags"]["PatientName"] == PATIENT_NAME
