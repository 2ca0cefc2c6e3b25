"""Derived DICOM series that belong to the patient and study of a source series."""

import re
from collections.abc import Iterator
from copy import deepcopy
from datetime import datetime
from io import BytesIO
from typing import Any

import numpy as np
from pydicom import Dataset, FileMetaDataset
from pydicom.uid import (
    CTImageStorage,
    ExplicitVRLittleEndian,
    MRImageStorage,
    PositronEmissionTomographyImageStorage,
    generate_uid,
)
from pydicom.valuerep import format_number_as_ds

import bregma
from bregma.compute import Array
from bregma.geometry import Grid, Volume, resample
from bregma.io import voxels
from bregma.io.dicom.identity import normalise_date

PURPOSE = "Derived by Bregma for research. Not a medical device; not for diagnosis or treatment."

# Type 2 attributes: each must be present, if only empty.
_REQUIRED_STUDY_ATTRIBUTES = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyInstanceUID"),
    *("StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
    *("PatientPosition", "PositionReferenceIndicator"),
)
# These complete the allow-list: no other patient or study attribute is copied.
_OPTIONAL_STUDY_ATTRIBUTES = (
    *("IssuerOfPatientID", "StudyDescription", "PatientIdentityRemoved", "DeidentificationMethod"),
    *("DeidentificationMethodCodeSequence", "LongitudinalTemporalInformationModified"),
)
# What each modality's IOD requires. None is an empty type 2 attribute.
_MODALITY_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "MR": {
        "SOPClassUID": MRImageStorage,
        "ImageType": ["DERIVED", "SECONDARY", "OTHER"],
        "ScanningSequence": "RM",
        "SequenceVariant": "NONE",
        "MRAcquisitionType": "3D",
        **dict.fromkeys(("ScanOptions", "RepetitionTime", "EchoTime", "EchoTrainLength")),
    },
    "CT": {
        "SOPClassUID": CTImageStorage,
        "ImageType": ["DERIVED", "SECONDARY", "AXIAL"],
        **dict.fromkeys(("KVP", "AcquisitionNumber")),
    },
    "PT": {
        "SOPClassUID": PositronEmissionTomographyImageStorage,
        "ImageType": ["DERIVED", "PRIMARY"],
        "Units": "NONE",  # the dose and its timing are not carried, so no viewer may compute SUVs
        "CountsSource": "EMISSION",
        "SeriesType": ["STATIC", "IMAGE"],
        "DecayCorrection": "NONE",
        "FrameReferenceTime": 0,
        **dict.fromkeys(("CorrectedImage", "CollimatorType", "ActualFrameDuration")),
        **dict.fromkeys(("AcquisitionDate", "AcquisitionTime", "PatientOrientationCodeSequence")),
        "PatientGantryRelationshipCodeSequence": None,
        "RadiopharmaceuticalInformationSequence": None,
    },
}
# From RAS layout to DICOM's usual axial, coronal and sagittal slices: axis order, then signs.
_SLICE_ORIENTATIONS = (
    ((0, 1, 2), (-1, -1, 1)),
    ((0, 2, 1), (-1, -1, -1)),
    ((1, 2, 0), (-1, -1, 1)),
)
_MAX_STORED_VALUE = 32767
_MAX_DESCRIPTION_BYTES = 64
_WINDOW_PERCENTILE = 99.5  # Heuristic: the upper end of the display window.
_SQUARE_TOLERANCE_MM = 0.01  # Heuristic: a smaller deviation does not justify resampling.


def copy_study_attributes(source: Dataset) -> Dataset:
    """Return the allow-listed patient and study attributes, with invalid values made empty."""
    header = Dataset()
    header.SpecificCharacterSet = "ISO_IR 192"
    for keyword in (
        *_REQUIRED_STUDY_ATTRIBUTES,
        *(k for k in _OPTIONAL_STUDY_ATTRIBUTES if k in source),
    ):
        value = source.get(keyword) or ""
        # A person name keeps its source encoding unless it is converted to text.
        setattr(header, keyword, str(value) if keyword.endswith("Name") else deepcopy(value))
    for item in header.get("DeidentificationMethodCodeSequence") or []:
        item.decode()
    header.PatientBirthDate = normalise_date(header.PatientBirthDate)
    header.StudyDate = normalise_date(header.StudyDate)
    study_time = str(header.StudyTime).replace(":", "")
    is_time = re.fullmatch(r"([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?", study_time)
    header.StudyTime = study_time if is_time else ""
    header.PatientSex = header.PatientSex if header.PatientSex in ("M", "F", "O") else ""
    if not header.StudyInstanceUID:
        header.StudyInstanceUID = generate_uid(entropy_srcs=[str(source.get("SeriesInstanceUID"))])
    return header


def create_derived_header(
    source: Dataset, description: str, frame_of_reference: str | None, number_offset: int = 1000
) -> Dataset:
    """Return the attributes of a new series. `frame_of_reference` defaults to the source's."""
    header = copy_study_attributes(source)
    header.FrameOfReferenceUID = (
        frame_of_reference or source.get("FrameOfReferenceUID") or generate_uid(None)
    )
    header.SeriesInstanceUID = generate_uid(None)
    header.SeriesNumber = number_offset + int(source.get("SeriesNumber") or 0) % 100_000
    # The LO value representation excludes backslashes and control characters.
    printable = "".join(c if c.isprintable() and c != "\\" else " " for c in description)
    header.SeriesDescription = (
        printable.encode()[:_MAX_DESCRIPTION_BYTES].decode(errors="ignore").strip()
    )
    now = datetime.now()
    header.SeriesDate = header.ContentDate = f"{now:%Y%m%d}"
    header.SeriesTime = header.ContentTime = f"{now:%H%M%S}"
    header.Manufacturer = header.ManufacturerModelName = "Bregma"
    header.SoftwareVersions = bregma.__version__
    header.BodyPartExamined = "BRAIN"
    return header


def encode_slices(volume: Volume, shared: Dataset, modality: str = "MR") -> Iterator[Dataset]:
    """Yield classic 16-bit MR, CT or PT slices with square pixels and one window and rescale."""
    volume = resample_to_square_pixels(volume)
    stored, slope, intercept = _quantise_values(volume.data, allow_intercept=modality != "PT")
    affine, spacing = voxels.LPS_FLIP @ volume.grid.affine, volume.grid.spacing
    foreground = stored[stored > stored.min()] if stored.max() > stored.min() else stored
    low, high = (
        np.array([stored.min(), np.percentile(foreground, _WINDOW_PERCENTILE)]) * slope + intercept
    )

    series = deepcopy(shared)
    series.Modality, series.DerivationDescription = modality, PURPOSE
    for keyword, value in _MODALITY_ATTRIBUTES[modality].items():
        setattr(series, keyword, value)
    if modality == "PT":
        series.NumberOfSlices = stored.shape[2]
        del series.PatientPosition  # PatientOrientationCodeSequence replaces it
    series.ImageOrientationPatient = _format_decimals((affine[:3, :2] / spacing[:2]).T.ravel())
    series.PixelSpacing = _format_decimals(spacing[[0, 0]])
    series.SliceThickness, series.SpacingBetweenSlices = _format_decimals(spacing[[2, 2]])
    series.RescaleSlope, series.RescaleIntercept = _format_decimals(np.array([slope, intercept]))
    window = np.array([(low + high) / 2, max(high - low, 1)])
    series.WindowCenter, series.WindowWidth = _format_decimals(window)

    for index, pixels in enumerate(voxels.reverse_axes(stored)):
        dataset = Dataset()
        dataset.update(series)
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        dataset.set_pixel_data(pixels, "MONOCHROME2", 16, generate_instance_uid=False)
        dataset.SOPInstanceUID, dataset.InstanceNumber = generate_uid(None), index + 1
        dataset.ImagePositionPatient = _format_decimals(affine[:3, 3] + index * affine[:3, 2])
        if modality == "PT":
            dataset.ImageIndex = index + 1
        yield dataset


def encode_dataset(dataset: Dataset) -> bytes:
    """Return the content of a DICOM file, with its preamble and meta information."""
    dataset.save_as(buffer := BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


def resample_to_square_pixels(volume: Volume) -> Volume:
    """Return `volume` in slices with square pixels, resampled only if no plane has them."""
    volume = volume.to_ras_layout()
    spacing = volume.grid.spacing

    def rank_orientation(
        orientation: tuple[tuple[int, ...], tuple[int, ...]],
    ) -> tuple[bool, float]:
        column_spacing, row_spacing, slice_spacing = spacing[list(orientation[0])]
        return bool(np.isclose(column_spacing, row_spacing, rtol=1e-5)), round(slice_spacing, 3)

    order, signs = max(_SLICE_ORIENTATIONS, key=rank_orientation)
    volume = volume.permute_axes(order).crop_to_box(
        tuple(slice(None, None, sign) for sign in signs)
    )
    grid = volume.grid
    directions, triangular = np.linalg.qr(grid.affine[:3, :3])
    lengths = triangular.diagonal().copy()
    lengths[:2] = np.sign(lengths[:2]) * np.abs(lengths[:2]).min()
    if grid.matches(
        square_grid := Grid.from_centre(grid.shape, directions * lengths, grid.centre),
        _SQUARE_TOLERANCE_MM,
    ):
        return Volume(volume.data, square_grid)
    extent = np.ptp(grid.corners @ directions, axis=0)
    shape = np.ceil(extent / np.abs(lengths) - 1e-3) + 1
    voxels.check_size(tuple(shape.astype(int)))
    return resample(volume, onto=Grid.from_centre(shape, directions * lengths, grid.centre))


def _quantise_values(data: Array, *, allow_intercept: bool) -> tuple[Array, float, float]:
    """Return 16-bit values with their slope and intercept. Integers that fit are unchanged."""
    if data.dtype.kind == "f":
        data = np.where(np.isfinite(data), data, np.nanmin(data))
    low, high = float(data.min()), float(data.max())
    if data.dtype.kind != "f" or (data == np.rint(data)).all():
        dtype = voxels.select_smallest_dtype(data, (np.uint16, np.int16))
        if dtype.itemsize == 2:
            return data.astype(dtype), 1.0, 0.0
    # Zero stays zero, for viewers that ignore the rescale, unless the values lie far from it.
    intercept = low if allow_intercept and min(abs(low), abs(high)) > high - low else 0.0
    slope = max(abs(low - intercept), abs(high - intercept)) / _MAX_STORED_VALUE or 1.0
    stored = np.rint((data - intercept) / slope)
    return stored.astype(np.int16 if low < intercept else np.uint16), slope, intercept


def _format_decimals(values: Array) -> list[str]:
    return [format_number_as_ds(value) for value in (values + 0.0).tolist()]
