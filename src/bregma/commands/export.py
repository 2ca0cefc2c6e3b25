"""`bregma export`: write an image as a DICOM series in the study of its source series."""

from dataclasses import replace
from pathlib import Path

from bregma.errors import InputError
from bregma.execution.dicom_export import derive_sweep_frame_uid, encode_series
from bregma.execution.export_checks import (
    check_same_space,
    have_same_voxels,
    is_same_head,
    matches_anatomy,
)
from bregma.execution.export_policy import (
    NO_VERDICT_REASON,
    STORED_VERDICT_REASON,
    DicomOptions,
    ExportImage,
    find_parent_result,
    prepare_export_image,
)
from bregma.execution.patient_identity import OVERRIDE_ADVICE, have_same_patient_id
from bregma.execution.run_context import open_run
from bregma.execution.workflow_specs import WORKFLOW_SPECS
from bregma.geometry import Grid, Volume, Warp, resample
from bregma.io.dicom.paths import is_dicom
from bregma.io.dicom.series import Series, find_series
from bregma.io.files import AnyPath
from bregma.io.images import read_image, round_labels
from bregma.io.summary import Summary
from bregma.io.transforms import read_transform
from bregma.progress import track_stage
from bregma.types import Modality
from bregma.verdict import Verdict
from bregma.workflows.apply import is_label_map


def run_export(
    image: AnyPath,
    like: AnyPath,
    out: AnyPath,
    *,
    labels: bool | None = None,
    description: str | None = None,
    synthetic: bool = False,
    modality: Modality | None = None,
    force: bool = False,
    ignore_patient_ids: bool = False,
) -> Summary:
    """Write .dcm files: an image series or, for labels, a SEG and a series with their outline.

    `labels` overrides the detection of label maps. `synthetic` marks an image from another tool as
    synthetic. `ignore_patient_ids` skips the check that the image is of the series' patient.
    """
    image = Path(image)
    settings = {"labels": labels, "synthetic": synthetic, "force": force}
    with open_run(
        "export",
        out,
        inputs={"image": image, "like": like},
        settings=settings,
        same_patient=True,
        dicom=DicomOptions(ignore_patient_ids=ignore_patient_ids),
    ) as run:
        volume, scan = run.read_images("image", "like")
        if modality:
            volume = replace(volume, provenance=replace(volume.provenance, modality=modality))
        if not is_dicom(like):
            raise InputError(f"{like}: expected the DICOM series that the image was made from")
        source, item = find_series(like), prepare_export_image(image, volume, force=force)
        if labels is None:
            labels = item.is_known_labels or is_label_map(volume)
        item = replace(
            item,
            volume=round_labels(volume) if labels else volume,
            declared_synthetic=item.declared_synthetic or synthetic,
        )
        try:
            with track_stage("Checking that the image lies on the series"):
                frame_uid = _select_frame_of_reference(image, item.volume, source, scan, labels)
                if not ignore_patient_ids and not _confirm_patient(
                    image, item, Path(like), scan, is_labels=labels
                ):
                    run.add_note("Only its position shows that the image is of this patient.")
            with track_stage("Encoding"):
                for name, content in encode_series(
                    item,
                    source,
                    scan,
                    is_labels=labels,
                    frame_of_reference=frame_uid,
                    title=description,
                ):
                    run.save_bytes(name, content)
        except InputError as error:
            raise InputError(f"{image}: {error}") from error
        measures = {"labels": labels, "keeps_frame_of_reference": frame_uid is None}
        return run.commit(_get_inherited_verdict(image, item), measures)


def _select_frame_of_reference(
    image: Path, volume: Volume, source: Series, scan: Volume, is_labels: bool
) -> str | None:
    """Return a new Frame of Reference UID, or None if the image shares that of `source`.

    An image in an unrelated space raises InputError.
    """
    summary, name = find_parent_result(image) or ({}, "")
    if summary.get("command") == "normalise" and name != "mask.nii.gz":
        raise InputError("it lies in a template's space, and not in that of the source series")
    if name.startswith("navigation/"):
        sweep, mri = (
            summary["inputs"][role] for role in WORKFLOW_SPECS["intraop"].reference_inputs
        )
        if _is_input(sweep, source, scan):
            return None
        if _is_input(mri, source, scan) and not is_labels:
            return derive_sweep_frame_uid(sweep["sha256"])
        raise InputError("the source series is neither the sweep nor the MRI that it was made from")
    check_same_space(volume, scan, is_labels=is_labels)
    return None


def _confirm_patient(
    path: Path, item: ExportImage, like: Path, scan: Volume, *, is_labels: bool
) -> bool:
    """Refuse an image of another head. Return False if only its position supports a match."""
    if have_same_patient_id(path, like):
        return True
    if item.volume.provenance.cross_subject:
        raise InputError(
            "it derives from a registration between two different heads, so it may be of another "
            f"patient. {OVERRIDE_ADVICE}"
        )
    summary, name = find_parent_result(path) or ({}, "")
    directory, provenance = path.resolve().parents[name.count("/")], item.volume.provenance
    if name.startswith("navigation/also/") and not is_labels:  # `intraop` has not examined it.
        corrected_mri = read_image(directory / "navigation/mri.nii.gz")
        if matches_anatomy(item.volume, corrected_mri, is_labels=False) is False:
            raise InputError(
                "its anatomy doesn't line up with the MRI of its result: it is of another patient, "
                f"or isn't registered to that MRI. {OVERRIDE_ADVICE}"
            )
    is_derived = any(map(provenance.has_source, scan.provenance.source_hashes))
    is_sweep = scan.provenance.modality == "US"
    # Of all results, only those of `register` can show another head than the series that they name.
    is_own_result = summary.get("command", "register") != "register"
    if is_derived and (is_labels or is_own_result or is_sweep):
        return True
    if name.startswith("navigation/"):  # `_select_frame_of_reference` has matched the input.
        undeformed = directory / "preop/mri.nii.gz"
        if _is_input(summary["inputs"]["ultrasound"], find_series(like), scan):
            return False
        image = read_image(undeformed) if undeformed.exists() else item.volume
        is_match = matches_anatomy(image, scan, is_labels=False)
    elif summary.get("command") == "fcd" and not is_labels:  # A score map shows no anatomy.
        is_match = None
    elif name == "registered.nii.gz" and (directory / "inverse.nii.gz").exists():
        inverse = read_transform(directory / "inverse.nii.gz")  # Deformation makes heads alike.
        assert isinstance(inverse, Warp)
        is_match = is_same_head(resample(item.volume, inverse, onto=inverse.grid), scan)
    else:
        is_match = matches_anatomy(item.volume, scan, is_labels=is_labels)
    if is_match is False:
        raise InputError(
            f"its anatomy doesn't line up with the source series: it is of another patient, or "
            f"isn't registered to that series. {OVERRIDE_ADVICE}"
        )
    # Without anatomy, the provenance must not name only other series, and labels need the grid.
    is_identified = bool(provenance.patient_hashes & scan.provenance.patient_hashes)
    is_foreign = bool(provenance.source_hashes) and not is_derived and not is_identified
    is_off_grid = is_labels and not have_same_voxels(item.volume.grid, scan.grid)
    if is_match is None and (is_foreign or is_off_grid):
        raise InputError(
            "neither its provenance nor its anatomy shows that it is of the same patient as the "
            f"source series. {OVERRIDE_ADVICE}"
        )
    return bool(is_match) or is_derived or is_identified


def _is_input(record: Summary, source: Series, scan: Volume) -> bool:
    """Return whether `record` describes `source`, by hash or, for a converted file, by grid."""
    if record.get("dicom"):
        return bool(record["sha256"] == source.compute_sha256())
    return have_same_voxels(Grid(record["shape"], record["affine"]), scan.grid)


def _get_inherited_verdict(image: Path, item: ExportImage) -> Verdict:
    if item.status is None:
        return Verdict.from_reason("review", NO_VERDICT_REASON)
    if (parent_result := find_parent_result(image)) and parent_result[0]["verdict"] == item.status:
        return Verdict(item.status, tuple(parent_result[0]["reasons"]))
    return Verdict.from_reason(item.status, STORED_VERDICT_REASON)
