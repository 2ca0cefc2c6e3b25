"""Series as hospitals export them: with extra objects, echoes, uneven slices or no preamble."""

import subprocess
import sys

import numpy as np
import pytest
from pydicom import dcmread
from pydicom.fileset import FileSet
from pydicom.uid import CTImageStorage, RawDataStorage, generate_uid

from bregma import Grid, InputError, Volume, read_image
from bregma.execution.additional_images import name_additional_inputs
from dicom_support import (
    assert_same_anatomy,
    create_classic_slices,
    create_dataset,
    create_multiframe_sweep,
    require_programs,
    save_datasets,
)
from support import make_oblique_grid, make_texture

GRID = make_oblique_grid((6, 7, 12))
SCAN = Volume(make_texture(GRID).data.clip(0, 250).astype(np.int16), GRID)
SECOND_ECHO = SCAN.with_data(SCAN.data // 2)
SERIES = {"SeriesInstanceUID": "2.25.77", "SeriesNumber": 2}


def build_echoes():
    return (
        create_classic_slices(SCAN, EchoNumbers=1, EchoTime=10, **SERIES),
        create_classic_slices(SECOND_ECHO, EchoNumbers=2, EchoTime=100, **SERIES),
    )


def build_ct(thicknesses):
    """Return the slices of SCAN at the indices that are the keys, with thickness in slice steps."""
    slices = create_classic_slices(SCAN, SOPClassUID=CTImageStorage, Modality="CT")
    for index, thickness in thicknesses.items():
        slices[index].SliceThickness = f"{thickness * GRID.spacing[2]:.3f}"
    return [slices[index] for index in thicknesses]


@pytest.mark.parametrize("sop_class", [RawDataStorage, "1.3.46.670589.11.0.0.12.2"])
def test_read_image_ignores_non_image_object(tmp_path, sop_class):
    raw_data = create_classic_slices(SCAN, SOPClassUID=sop_class, **SERIES)[0]
    del raw_data[0x00280000:0x7FE10000]
    directory = save_datasets([raw_data, *create_classic_slices(SCAN, **SERIES)], tmp_path)
    assert_same_anatomy(read_image(directory), SCAN)


@pytest.mark.parametrize("image_type", ["LOCALIZER", "OTHER"])
def test_read_image_omits_localiser_with_note(tmp_path, image_type):
    crossing = SCAN.permute_axes((0, 2, 1))
    localiser = create_classic_slices(
        crossing, ImageType=["DERIVED", "PRIMARY", image_type], **SERIES
    )[3]
    volume = read_image(
        save_datasets([localiser, *create_classic_slices(SCAN, **SERIES)], tmp_path)
    )
    assert_same_anatomy(volume, SCAN)
    assert volume.notes == ("Localiser images left out of the series: 1.",)


@pytest.mark.parametrize("is_multi_frame", [False, True])
def test_read_image_lists_and_selects_echoes(tmp_path, is_multi_frame):
    datasets = [dataset for echo in build_echoes() for dataset in echo]
    if is_multi_frame:
        first, second = (
            create_multiframe_sweep(volume, **SERIES) for volume in (SCAN, SECOND_ECHO)
        )
        first.PerFrameFunctionalGroupsSequence.extend(second.PerFrameFunctionalGroupsSequence)
        for index, group in enumerate(first.PerFrameFunctionalGroupsSequence):
            group.MREchoSequence = [create_dataset(EffectiveEchoTime=10 if index < 12 else 100)]
        first.Modality, first.NumberOfFrames = "MR", 24
        first.PixelData += second.PixelData
        datasets = [first]
    save_datasets(datasets, tmp_path)
    for path in (tmp_path, f"{tmp_path}@2"):
        with pytest.raises(InputError, match=r"(?s)@2e1 .*x 12 .*TE 10 ms.*@2e2 .*TE 100 ms"):
            read_image(path)
    assert_same_anatomy(read_image(f"{tmp_path}@2e1"), SCAN)
    assert_same_anatomy(read_image(f"{tmp_path}@2e2"), SECOND_ECHO)


@pytest.mark.parametrize(("indices", "listed"), [((3, 7), "4, 8"), ((10, 11), "11, 12")])
@pytest.mark.parametrize("choice", ["", "@2e1"])
def test_read_image_refuses_mixed_echoes(tmp_path, indices, listed, choice):
    first, second = build_echoes()
    save_datasets([(second if index in indices else first)[index] for index in range(12)], tmp_path)
    with pytest.raises(InputError, match=f"slices {listed} of 12 are missing from echo 1.*echo 2"):
        read_image(f"{tmp_path}{choice}")


def test_read_image_tolerates_echo_time_jitter(tmp_path):
    slices = create_classic_slices(SCAN, EchoTime=100)
    slices[4].EchoTime = 101.2
    assert_same_anatomy(read_image(save_datasets(slices, tmp_path)), SCAN)


def test_read_image_resamples_uneven_ct(tmp_path):
    thicknesses = dict.fromkeys(range(6), 1) | dict.fromkeys((7, 9, 11), 2)
    volume = read_image(save_datasets(build_ct(thicknesses), tmp_path))
    expected = SCAN.data.astype(float)
    expected[..., 6::2] = (expected[..., 5:-1:2] + expected[..., 7::2]) / 2
    assert_same_anatomy(volume, SCAN.with_data(expected), 0.01)
    assert "resampled to 2.10 mm" in volume.notes[0]


@pytest.mark.parametrize(
    "thicknesses",
    [
        dict.fromkeys((0, 1, 3, 4, 5), 1) | dict.fromkeys((7, 9, 11), 2),
        dict.fromkeys(range(6), 1) | dict.fromkeys((9, 11), 2),
        dict.fromkeys((0, 1, 3, 4, 5), 2) | dict.fromkeys((7, 9, 11), 4),  # overlapping slices
    ],
)
def test_read_image_refuses_uneven_ct_with_missing_slice(tmp_path, thicknesses):
    with pytest.raises(InputError, match=r"a slice is missing|unevenly spaced"):
        read_image(save_datasets(build_ct(thicknesses), tmp_path))


@pytest.mark.parametrize("has_file_meta", [True, False])
def test_read_image_without_preamble(tmp_path, has_file_meta):
    for index, dataset in enumerate(create_classic_slices(SCAN)):
        path = tmp_path / f"IM{index}"
        if has_file_meta:
            dataset.save_as(path, enforce_file_format=True)
            path.write_bytes(path.read_bytes()[132:])
        else:
            del dataset.file_meta
            dataset.save_as(path, implicit_vr=True, little_endian=True)
    assert_same_anatomy(read_image(tmp_path), SCAN)


def test_read_image_from_dicomdir_path(tmp_path):
    file_set = FileSet()
    for dataset in create_classic_slices(SCAN, StudyTime="1200", StudyID="1"):
        file_set.add(dataset)
    file_set.write(tmp_path)
    for path in (tmp_path / "DICOMDIR", f"{tmp_path / 'DICOMDIR'}@1", tmp_path):
        assert_same_anatomy(read_image(path), SCAN)


@require_programs("dcmcjpeg", "dcmdjpeg")
def test_read_image_decodes_12_bit_jpeg_as_dcmtk_does(tmp_path, capfd):
    scan = Volume(SCAN.data[..., :3].astype(np.uint16) * 16, Grid((6, 7, 3), GRID.affine))
    scan.data[0, 0], scan.data[-1, -1] = 0, 4095  # dcmcjpeg stretches a narrower range
    slices = create_classic_slices(scan)
    for dataset in slices:
        dataset.BitsStored, dataset.HighBit = 12, 11
    (tmp_path / "decoded").mkdir()
    for path in list(save_datasets(slices, tmp_path / "jpeg").iterdir()):
        subprocess.run(["dcmcjpeg", "+ee", "+un", path, path], check=True)
        assert dcmread(path).file_meta.TransferSyntaxUID == "1.2.840.10008.1.2.4.51"
        subprocess.run(["dcmdjpeg", path, tmp_path / "decoded" / path.name], check=True)
    volume = read_image(tmp_path / "jpeg")
    assert_same_anatomy(volume, read_image(tmp_path / "decoded"))
    assert_same_anatomy(volume, scan, 100)
    assert not capfd.readouterr().err


def test_extra_inputs_names_dicom_by_modality_and_number(tmp_path):
    save_datasets(
        create_classic_slices(SCAN, SeriesNumber=303, SeriesInstanceUID=generate_uid()), tmp_path
    )
    save_datasets(create_classic_slices(SCAN, SeriesNumber=4), tmp_path)
    paths = [tmp_path.with_name(f"{tmp_path.name}@{number}") for number in (303, 4)]
    assert list(name_additional_inputs(paths)) == ["also/MR_303", "also/MR_4"]


def test_import_keeps_pydicom_warnings():
    program = (
        "import bregma.io.dicom.reader, pydicom; pydicom.Dataset().PatientBirthDate = 'invalid'"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert b"Invalid value for VR DA" in result.stderr
