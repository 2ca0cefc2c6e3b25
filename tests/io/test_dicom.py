import shutil
import zipfile

import gdcm
import numpy as np
import pytest
from pydicom import dcmread
from pydicom.encaps import encapsulate, generate_frames

from bregma import Affine, Grid, InputError, Volume, read_image, read_labels
from bregma.io.dicom.paths import open_dicom_series
from dicom_support import (
    PATIENT_ID,
    assert_same_anatomy,
    convert_with_dcm2niix,
    create_classic_slices,
    create_multiframe_sweep,
    format_decimals,
    require_programs,
    save_datasets,
)
from support import LAYOUTS, apply_layout, make_oblique_grid, make_texture

GRID = make_oblique_grid((6, 7, 8))
SCAN = Volume(make_texture(GRID).data.clip(0, 250).astype(np.int16), GRID)
RAMP_GRID = make_oblique_grid((64, 48, 2))  # GDCM crashes when it compresses much smaller slices.
RAMP = Volume(np.indices(RAMP_GRID.shape).sum(axis=0, dtype=np.int16) - 50, RAMP_GRID)


def test_read_image_preserves_geometry_in_every_layout(tmp_path):
    for index, layout in enumerate(LAYOUTS):
        directory = save_datasets(
            create_classic_slices(apply_layout(SCAN, layout)), tmp_path / str(index)
        )
        assert_same_anatomy(read_image(directory), SCAN)


def test_read_image_gantry_tilt_gives_sheared_grid(tmp_path):
    shear = Affine.from_linear((0, 0, 0), [[1, 0, 0], [0, 1, 0.4], [0, 0, 1]])
    tilted = Volume(SCAN.data, Grid(GRID.shape, GRID.affine @ shear.matrix))
    assert_same_anatomy(read_image(save_datasets(create_classic_slices(tilted), tmp_path)), tilted)


def test_read_image_applies_per_slice_rescale(tmp_path):
    slices = create_classic_slices(SCAN, RescaleIntercept=-1000)
    for slope, dataset in enumerate(slices, 1):
        dataset.RescaleSlope = slope
    expected = SCAN.with_data(SCAN.data * np.arange(1, 9) - 1000)
    assert_same_anatomy(read_image(save_datasets(slices, tmp_path)), expected)


def test_read_image_tolerates_position_jitter(tmp_path):
    slices, random = create_classic_slices(SCAN), np.random.default_rng(0)
    for dataset in slices:
        dataset.ImagePositionPatient = format_decimals(
            dataset.ImagePositionPatient + random.uniform(-1e-3, 1e-3, 3)
        )
    assert_same_anatomy(read_image(save_datasets(slices, tmp_path)), SCAN)


def test_read_image_zip_equals_directory_with_unrelated_files(tmp_path):
    directory = save_datasets(create_classic_slices(SCAN), tmp_path / "a@b" / "deep")
    (directory / "README.txt").write_text("notes")
    (directory / "._0001.dcm").write_text("macOS")
    archive = shutil.make_archive(tmp_path / "scan", "zip", directory.parent)
    assert_same_anatomy(read_image(archive), SCAN)
    assert (
        open_dicom_series(archive).compute_sha256()
        == open_dicom_series(f"{directory.parent}@1").compute_sha256()
    )


def test_read_image_lists_and_selects_series(tmp_path):
    save_datasets(create_classic_slices(SCAN, SeriesDescription="T1 post"), tmp_path)
    sweep = SCAN.with_data(SCAN.data // 2)
    save_datasets([create_multiframe_sweep(sweep, SeriesNumber=7)], tmp_path)
    for path in (str(tmp_path), f"{tmp_path}@9"):
        with pytest.raises(InputError, match=r"(?s)Choose.*@1 .*T1 post.*@7 .*US_pre") as raised:
            read_image(path)
        assert PATIENT_ID not in str(raised.value)
    assert_same_anatomy(read_image(f"{tmp_path}@t1 post"), SCAN)
    assert_same_anatomy(read_image(f"{tmp_path}@7"), sweep)


def create_attribute_remover(keyword):
    def corrupt(slices):
        delattr(slices[2], keyword)
        return slices

    return corrupt


def shift_slice(slices):
    slices[3].ImagePositionPatient[2] += 0.5
    return slices


def rotate_slice(slices):
    slices[0].ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
    return slices


def negate_spacing(slices):
    for dataset in slices:
        dataset.PixelSpacing = [1, -1]
    return slices


def duplicate_slice(slices):
    return slices + create_classic_slices(SCAN, SeriesInstanceUID=slices[0].SeriesInstanceUID)[4:5]


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda slices: slices[:3] + slices[4:], r"missing.* 4\.20 mm after slice 3"),
        (duplicate_slice, "slices 5 and 6 are duplicates"),
        (shift_slice, "unevenly spaced: slice 4"),
        (rotate_slice, "differ in orientation"),
        (negate_spacing, "damaged position, orientation or pixel spacing"),
        (create_attribute_remover("ImagePositionPatient"), "left and right are unknown"),
        (create_attribute_remover("ImageOrientationPatient"), "left and right are unknown"),
        (create_attribute_remover("PixelData"), "truncated"),
        (lambda slices: slices[:1], "single 2D slice"),
        (lambda slices: [], "no DICOM image"),
    ],
)
def test_read_image_refuses_invalid_series(tmp_path, corrupt, cause):
    with pytest.raises(InputError, match=f"scan: .*{cause}"):
        read_image(save_datasets(corrupt(create_classic_slices(SCAN)), tmp_path / "scan"))


@pytest.mark.parametrize("kept_fraction", [0, 0.3, 0.8, 0.99])
def test_read_image_refuses_truncated_last_slice(tmp_path, kept_fraction):
    slices = create_classic_slices(SCAN)
    last = save_datasets(slices, tmp_path) / slices[-1].SOPInstanceUID
    stored = last.read_bytes()
    last.rename(tmp_path / "last.dcm").write_bytes(stored[: int(kept_fraction * len(stored))])
    with pytest.raises(InputError):
        read_image(tmp_path)


def test_read_image_checks_limits_before_decompression(tmp_path, monkeypatch):
    sweep = create_multiframe_sweep(SCAN)
    sweep.Rows = sweep.Columns = 60_000
    with pytest.raises(InputError, match="60000 x 60000 x 8 voxels; the limit"):
        read_image(save_datasets([sweep], tmp_path / "huge"))
    monkeypatch.setattr("bregma.io.dicom.series.MAX_BYTES", 1_000_000)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.dcm", bytes(1_000_001))
    with pytest.raises(
        InputError, match=r"a\.zip: the archive decompresses to more than the limit"
    ):
        read_image(tmp_path / "a.zip")


@require_programs("dcm2niix")
@pytest.mark.parametrize("name", ["dicom-classic-sagittal", "dicom-enhanced", "remind-022-preop"])
def test_read_labels_real_series_match_dcm2niix(real_data, tmp_path, name):
    archive = real_data / "formats" / f"{name}.zip"
    shutil.unpack_archive(archive, tmp_path / "in")
    expected_volumes = convert_with_dcm2niix(tmp_path / "in", tmp_path / "out")
    assert len(expected_volumes) == (3 if "remind" in name else 1)
    for number, volume in expected_volumes.items():
        # dcm2niix takes the step from two neighbours, whose rounding adds up over the series.
        assert_same_anatomy(read_labels(f"{archive}@{number}"), volume, mm=0.05)


def compress_file(path, syntax):
    reader, change, writer = (
        gdcm.ImageReader(),
        gdcm.ImageChangeTransferSyntax(),
        gdcm.ImageWriter(),
    )
    reader.SetFileName(str(path))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer.SetFileName(str(path))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write()
    assert dcmread(path).file_meta.TransferSyntaxUID.is_compressed


@pytest.mark.parametrize(
    "syntax", ["JPEGLosslessProcess14_1", "JPEGLSLossless", "JPEG2000Lossless", "RLELossless"]
)
def test_read_image_compressed_real_slices(real_data, tmp_path, syntax):
    archive = real_data / "formats/dicom-classic-sagittal.zip"
    shutil.unpack_archive(archive, tmp_path)
    for path in tmp_path.rglob("*.dcm"):
        compress_file(path, syntax)
    assert_same_anatomy(read_image(tmp_path), read_image(archive))


@pytest.mark.parametrize(
    "syntax", ["JPEGLosslessProcess14_1", "JPEGLSLossless", "JPEG2000Lossless", "RLELossless"]
)
def test_read_image_compressed_slices_with_negative_values(tmp_path, syntax):
    for path in list(save_datasets(create_classic_slices(RAMP), tmp_path).iterdir()):
        compress_file(path, syntax)
    assert_same_anatomy(read_image(tmp_path), RAMP)


def test_read_image_real_multiframe_sweep(real_data, tmp_path):
    sweep = read_labels(real_data / "ultrasound/Case24/Case24-US-before.nii.gz")
    (path,) = save_datasets([create_multiframe_sweep(sweep)], tmp_path).iterdir()
    assert_same_anatomy(read_image(path), sweep)


@pytest.mark.filterwarnings("ignore:End of file")
@pytest.mark.parametrize(
    "syntax", ["JPEGLosslessProcess14_1", "JPEGLSLossless", "JPEG2000Lossless", "RLELossless"]
)
@pytest.mark.parametrize("is_container_intact", [False, True])
def test_read_image_refuses_truncated_compressed_slice(tmp_path, syntax, is_container_intact):
    path = min(save_datasets(create_classic_slices(RAMP), tmp_path).iterdir())
    compress_file(path, syntax)
    if is_container_intact:
        dataset = dcmread(path)
        (frame,) = generate_frames(dataset.PixelData, number_of_frames=1)
        dataset.PixelData = encapsulate([frame[:-40]])
        dataset.save_as(path)
    else:
        path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match="is truncated"):
        read_image(tmp_path)
