"""Encode a result's images as DICOM series in the study of their source series."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from bregma.errors import InputError
from bregma.execution.export_policy import DicomOptions, ExportImage
from bregma.execution.patient_identity import OVERRIDE_ADVICE, have_same_patient_id
from bregma.execution.workflow_specs import WORKFLOW_SPECS
from bregma.geometry import Volume, resample_labels
from bregma.io.dicom.paths import is_dicom, open_dicom_series
from bregma.io.images import read_image
from bregma.io.redaction import format_redacted_error
from bregma.io.summary import Summary

if TYPE_CHECKING:
    from bregma.io.dicom.series import Series

DICOM_DIRECTORY = "dicom"

# Added to the source's series number, so that each exported series has its own.
_IMAGE_NUMBER_OFFSET, _SEG_NUMBER_OFFSET = 1000, 2000
_SYNTHETIC_NUMBER_OFFSETS = {"simri": 3000, "updated": 4000}


def select_source_role(command: str, inputs: Mapping[str, Path]) -> str:
    """Return the role of the DICOM input under whose study the export of `command` is filed."""
    roles = WORKFLOW_SPECS[command].reference_inputs
    for role in roles:
        if role in inputs and is_dicom(inputs[role]):
            return role
    raise InputError(
        f"`dicom` files the result with its source, so the {' or '.join(roles).upper()} input "
        "must be DICOM. For a converted scan, use `bregma export` afterwards"
    )


def encode_result(
    command: str,
    item: ExportImage,
    paths: Mapping[str, Path],
    volumes: Mapping[str, Volume],
    input_records: Summary,
    options: DicomOptions,
) -> tuple[dict[str, bytes], str | None]:
    """Return the files under dicom/ for one image of a result, or else a note on why not.

    `paths`, `volumes` and `input_records` describe the run's inputs by role. No error is raised,
    since that would discard the finished result.
    """
    spec = WORKFLOW_SPECS[command]
    role, reference_role = select_source_role(command, paths), spec.reference_inputs[0]
    try:
        if not options.ignore_patient_ids:
            _check_second_scan(role, spec.second_scan or "", paths, volumes)
        frame_uid = (
            None
            if role == reference_role
            else derive_sweep_frame_uid(input_records[reference_role]["sha256"])
        )
        files = encode_series(
            item,
            open_dicom_series(paths[role]),
            volumes.get(role) or read_image(paths[role]),
            is_labels=item.is_known_labels,
            frame_of_reference=frame_uid,
        )
        return {f"{DICOM_DIRECTORY}/{item.stem}/{name}": content for name, content in files}, None
    except Exception as error:
        # A library's message may quote a patient attribute, and summaries are shared.
        cause = format_redacted_error(error, paths)
        return {}, f"{item.name} wasn't written as DICOM: {cause}."


def _check_second_scan(
    role: str, second_role: str, paths: Mapping[str, Path], volumes: Mapping[str, Volume]
) -> None:
    """Check by anatomy that two input scans are of one patient, unless they share an ID."""
    from bregma.execution.export_checks import is_same_head

    if second_role not in volumes or have_same_patient_id(paths[role], paths[second_role]):
        return
    if not is_same_head(volumes[second_role], volumes[role]):
        raise InputError(
            f"neither a patient ID nor their anatomy shows that the inputs {role} and "
            f"{second_role} are of one patient. {OVERRIDE_ADVICE}"
        )


def encode_series(
    item: ExportImage,
    source: "Series",
    scan: Volume,
    *,
    is_labels: bool,
    frame_of_reference: str | None = None,
    title: str | None = None,
) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each file. `scan` is the image of `source`."""
    from bregma.execution.export_checks import burn_in_outline, infer_modality
    from bregma.io.dicom.seg_writer import encode_segmentation
    from bregma.io.dicom.writer import create_derived_header, encode_dataset, encode_slices

    image, description = item.volume, item.format_description(title)
    if is_labels:
        labels = resample_labels(image, onto=scan.grid)
        header = create_derived_header(source.header, description, None, _SEG_NUMBER_OFFSET)
        yield "seg.dcm", encode_dataset(encode_segmentation(labels, source, header, item.title))
        # The copy shows the pixels of `scan`, so it also bears the marks of `scan`.
        image = burn_in_outline(scan, labels).inherit_provenance(scan.provenance, image.provenance)
        description = f"{replace(item, volume=image).format_description(title)} burned in"
    modality = infer_modality(scan if is_labels else image, scan)
    number_offset = _SYNTHETIC_NUMBER_OFFSETS.get(item.stem, _IMAGE_NUMBER_OFFSET)
    header = create_derived_header(source.header, description, frame_of_reference, number_offset)
    for dataset in encode_slices(image, header, modality):
        yield f"{dataset.InstanceNumber:04}.dcm", encode_dataset(dataset)


def derive_sweep_frame_uid(sweep_sha256: str) -> str:
    """Derive a Frame of Reference UID from the hash of a sweep that is not DICOM."""
    # The root 2.25 takes an integer of up to 128 bits (DICOM PS3.5, B.2).
    return f"2.25.{int(sweep_sha256[:30], 16)}"
