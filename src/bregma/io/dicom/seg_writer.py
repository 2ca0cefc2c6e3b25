"""Masks and label maps as DICOM segmentations, through highdicom."""

from copy import deepcopy

import highdicom
import numpy as np
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid

import bregma
from bregma.errors import InputError
from bregma.geometry import Volume
from bregma.io import voxels
from bregma.io.dicom.series import Series
from bregma.io.dicom.writer import copy_study_attributes

MAX_SEGMENTS = 255

# What highdicom needs to reference a source image. It copies any patient attribute that it finds.
_REFERENCE_ATTRIBUTES = (
    *("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "Modality", "Rows", "Columns"),
    *("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "SliceThickness"),
    *("NumberOfFrames", "SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"),
    *("LossyImageCompression", "LossyImageCompressionRatio", "LossyImageCompressionMethod"),
)
_TISSUE = Code("85756007", "SCT", "Tissue")
_ALGORITHM = Code("1", "99BREGMA", "Exported by Bregma")


def encode_segmentation(labels: Volume, source: Series, shared: Dataset, name: str) -> Dataset:
    """Return one segment per positive label, ascending. `labels` is on the grid of `source`."""
    values = np.unique(labels.data[labels.data > 0])
    if not 0 < len(values) <= MAX_SEGMENTS:
        raise InputError(f"expected 1 to {MAX_SEGMENTS} labels, received {len(values)}")
    numbers = np.searchsorted(values, labels.data, side="right").astype(np.uint8)
    algorithm = highdicom.AlgorithmIdentificationSequence("Bregma", _ALGORITHM, bregma.__version__)
    segments = [
        highdicom.seg.SegmentDescription(
            number, f"{name} {int(value)}", _TISSUE, _TISSUE, "AUTOMATIC", algorithm
        )
        for number, value in enumerate(values, 1)
    ]
    affine, spacing = (voxels.LPS_FLIP @ labels.grid.affine)[:3], labels.grid.spacing
    cosines = (affine[:, :2] / spacing[:2]).T
    slice_spacing = abs(float(np.cross(*cosines) @ affine[:, 2]))
    # Explicit planes, since a highdicom.Volume cannot hold the shear of a tilted gantry.
    positions = affine[:, 3] + np.outer(range(labels.grid.shape[2]), affine[:, 2])
    dataset = highdicom.seg.Segmentation(
        source_images=_build_source_headers(source, shared),
        pixel_array=voxels.reverse_axes(numbers),
        pixel_measures=highdicom.PixelMeasuresSequence(
            spacing[[1, 0]].tolist(), slice_spacing, slice_spacing
        ),
        plane_orientation=highdicom.PlaneOrientationSequence("PATIENT", cosines.ravel().tolist()),
        plane_positions=[highdicom.PlanePositionSequence("PATIENT", p) for p in positions.tolist()],
        segmentation_type="BINARY",
        segment_descriptions=segments,
        series_instance_uid=generate_uid(None),
        series_number=shared.SeriesNumber,
        sop_instance_uid=generate_uid(None),
        instance_number=1,
        manufacturer=shared.Manufacturer,
        manufacturer_model_name=shared.ManufacturerModelName,
        software_versions=shared.SoftwareVersions,
        device_serial_number="0",
        series_description=shared.SeriesDescription,
        specific_character_set=shared.SpecificCharacterSet,
    )
    dataset.update(copy_study_attributes(shared))  # highdicom copies only patient and study
    dataset.pop("PatientPosition")  # which the segmentation IOD doesn't have
    return dataset


def _build_source_headers(source: Series, shared: Dataset) -> list[Dataset]:
    """Return the source's headers, reduced to the patient, study and reference attributes."""
    study_attributes = copy_study_attributes(shared)
    study_attributes.FrameOfReferenceUID = shared.FrameOfReferenceUID
    headers = []
    for original in source.headers.values():
        header = Dataset()
        header.update(study_attributes)
        for keyword in filter(original.__contains__, _REFERENCE_ATTRIBUTES):
            header.add(deepcopy(original[keyword]))
        _share_geometry(header)
        headers.append(header)
    # highdicom references either many single-frame files or one multi-frame file.
    return headers[:1] if "PerFrameFunctionalGroupsSequence" in headers[0] else headers


def _share_geometry(header: Dataset) -> None:
    """Copy per-frame geometry, as Siemens stores it, to the shared groups that highdicom reads."""
    if frames := header.get("PerFrameFunctionalGroupsSequence"):
        header.SharedFunctionalGroupsSequence = header.get("SharedFunctionalGroupsSequence") or [
            Dataset()
        ]
        for group in ("PixelMeasuresSequence", "PlaneOrientationSequence"):
            if group in frames[0]:
                header.SharedFunctionalGroupsSequence[0].add(frames[0][group])
