"""DICOM as scanners write it, built without Bregma's writer, and outside tools that read it."""

import shutil
import subprocess

import numpy as np
import pytest
from pydicom import Dataset, FileMetaDataset
from pydicom.uid import (
    ExplicitVRLittleEndian,
    MRImageStorage,
    MultiFrameGrayscaleByteSecondaryCaptureImageStorage,
    generate_uid,
)

from bregma import read_image
from support import LPS

PATIENT_NAME, PATIENT_ID = "Müller^Zoë", "HOSP-4711"


def require_programs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {missing}")


def create_dataset(**fields):
    dataset = Dataset()
    for keyword, value in fields.items():
        setattr(dataset, keyword, value)
    return dataset


def format_decimals(values):
    return [f"{value:.7f}" for value in np.ravel(values)]


def _format_geometry(grid):
    affine = (LPS @ grid.affine)[:3]
    positions = [format_decimals(affine[:, 3] + k * affine[:, 2]) for k in range(grid.shape[2])]
    cosines = format_decimals((affine[:, :2] / grid.spacing[:2]).T)
    return positions, cosines, format_decimals(grid.spacing[[1, 0]])


def _create_series_fields(fields):
    return {
        "SpecificCharacterSet": "ISO_IR 100",
        "PatientName": PATIENT_NAME,
        "PatientID": PATIENT_ID,
        "StudyInstanceUID": "2.25.1234",
        "StudyDate": "20240102",
        "FrameOfReferenceUID": generate_uid(None),
        "SeriesInstanceUID": generate_uid(None),
        "SeriesNumber": 1,
    } | fields


def _create_image_dataset(pixels, **fields):
    dataset = create_dataset(**fields)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dataset.set_pixel_data(np.ascontiguousarray(pixels), "MONOCHROME2", 8 * pixels.itemsize)
    return dataset


def create_classic_slices(volume, **fields):
    positions, cosines, spacing = _format_geometry(volume.grid)
    shared = _create_series_fields({"SOPClassUID": MRImageStorage, "Modality": "MR"} | fields)
    shared |= {"ImageOrientationPatient": cosines, "PixelSpacing": spacing, "SliceThickness": 1}
    return [
        _create_image_dataset(pixels, ImagePositionPatient=position, InstanceNumber=n, **shared)
        for n, (pixels, position) in enumerate(zip(volume.data.T, positions, strict=True), 1)
    ]


def create_multiframe_sweep(volume, **fields):
    """Return an 8-bit multi-frame file with its geometry in functional groups, as in ReMIND."""
    positions, cosines, spacing = _format_geometry(volume.grid)
    shared = create_dataset(
        PlaneOrientationSequence=[create_dataset(ImageOrientationPatient=cosines)],
        PixelMeasuresSequence=[create_dataset(PixelSpacing=spacing, SliceThickness=1)],
    )
    return _create_image_dataset(
        volume.data.T.astype(np.uint8),
        SOPClassUID=MultiFrameGrayscaleByteSecondaryCaptureImageStorage,
        Modality="US",
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=[
            create_dataset(PlanePositionSequence=[create_dataset(ImagePositionPatient=p)])
            for p in positions
        ],
        **_create_series_fields({"SeriesDescription": "US_pre_dura"} | fields),
    )


def save_datasets(datasets, directory):
    """Save each data set under its UID, so that file names do not reveal the slice order."""
    directory.mkdir(parents=True, exist_ok=True)
    for dataset in datasets:
        dataset.save_as(directory / dataset.SOPInstanceUID, enforce_file_format=True)
    return directory


def convert_with_dcm2niix(directory, output_directory):
    """Return each series in `directory` by its series number."""
    output_directory.mkdir()
    command = ["dcm2niix", "-f", "%s", "-z", "n", "-o", output_directory, directory]
    subprocess.run(command, check=True, capture_output=True)
    return {path.stem: read_image(path) for path in output_directory.glob("*.nii")}


def list_dciodvfy_errors(path):
    report = subprocess.run(["dciodvfy", path], capture_output=True, check=False).stderr
    return [line for line in report.decode(errors="replace").splitlines() if "Error" in line]


def assert_same_anatomy(first, second, tolerance=0, *, mm=0.005):
    first, second = first.to_ras_layout(), second.to_ras_layout()
    assert first.grid.matches(second.grid, mm)
    np.testing.assert_allclose(first.data, second.data, rtol=0, atol=tolerance)
