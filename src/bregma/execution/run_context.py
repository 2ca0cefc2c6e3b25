"""The context of a command's run, which reads inputs, stages outputs and writes the summary.

with open_run("mask", out, inputs={"t1": t1, "flair": flair}, settings={...}) as run:
    result = transfer_mask(*run.read_images("t1", "flair"))
    run.save("mask.nii.gz", result.mask)
    return run.commit(result.verdict, {"volume_ml": ...}, report=renderer)
"""

import platform
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from functools import partial
from math import isfinite
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import bregma
from bregma.compute import Array, parallel_map
from bregma.errors import InputError
from bregma.execution.dicom_export import DICOM_DIRECTORY, encode_result, select_source_role
from bregma.execution.export_policy import (
    NO_EXPORT,
    DicomOptions,
    ExportImage,
    get_default_export_names,
)
from bregma.execution.output_directory import OutputDirectory, open_output_directory
from bregma.execution.patient_identity import check_patient_hashes, check_same_patient
from bregma.execution.reports import ReportRenderer
from bregma.execution.workflow_specs import WORKFLOW_SPECS
from bregma.geometry import Mesh, Points, Transform, Volume
from bregma.io import images
from bregma.io.dicom.paths import format_display_path, is_dicom
from bregma.io.files import AnyPath, compute_sha256
from bregma.io.meshes import write_mesh, write_vertex_values
from bregma.io.points import write_points
from bregma.io.summary import SUMMARY_FORMAT, Summary
from bregma.io.transforms import write_transform
from bregma.progress import record_timings, track_stage
from bregma.provenance import NO_PROVENANCE, HasProvenance, Provenance
from bregma.verdict import Verdict
from bregma.workflows.inputs import add_findings, assess_input

Output = Volume | Transform | Points | Mesh | Array

_IO_THREAD_COUNT = 2
_LIBRARIES = ("numpy", "numba", "nibabel", "scipy", "skimage", "SimpleITK", "torch", "pydicom")


class RunHistory(NamedTuple):
    """The input records and stage timings of an analysis that ran before its run was opened."""

    records: Mapping[str, Summary]
    timings: Mapping[str, float]


_NO_HISTORY = RunHistory({}, {})


class RunContext:
    """One run of a command. Outputs are written by `commit`, since each stores the verdict."""

    def __init__(
        self,
        command: str,
        inputs: dict[str, Path],
        settings: Mapping[str, object],
        dicom: DicomOptions,
        output: OutputDirectory,
        timings: dict[str, float],
        executor: ThreadPoolExecutor,
        *,
        same_patient: bool,
        history: RunHistory,
    ) -> None:
        self._command, self._inputs, self._settings, self._dicom = command, inputs, settings, dicom
        self._output, self._timings, self._executor = output, timings, executor
        timings.update(history.timings)
        self._started = time.perf_counter() - timings.pop("total", 0)
        self._records = {
            name: executor.submit(dict, history.records[name])
            if name in history.records
            else executor.submit(describe_input, path)
            for name, path in inputs.items()
        }
        self._grids: dict[str, dict[str, object]] = {}
        self._files: dict[str, Future[str]] = {}
        self._to_export: dict[str, ExportImage] = {}
        self._same_patient = same_patient
        self._volumes: dict[str, Volume] = {}
        self._notes: list[str] = []
        self._inherited = NO_PROVENANCE
        self._input_findings: list[Verdict] = []
        self._writers: dict[str, Callable[[Path, Provenance], object]] = {}
        self._written_with: dict[str, Provenance] = {}

    def read_images(self, *names: str, inherit: bool = True) -> list[Volume]:
        """Read the named inputs in parallel.

        `inherit` is False for an input that affects no output except its own resampled copy.
        """
        with track_stage("Reading"):
            volumes = parallel_map(images.read_image, [self._inputs[name] for name in names])
        return [self._record_image(n, v, inherit) for n, v in zip(names, volumes, strict=True)]

    def add_image(self, name: str, volume: Volume, *, inherit: bool = True) -> Volume:
        """Record the named input, which the caller has read, as `read_images` does."""
        return self._record_image(name, volume, inherit)

    def read_labels(self, name: str, *, inherit: bool = True) -> Volume:
        """Read the named input as a label map."""
        return self._record_image(name, images.read_labels(self._inputs[name]), inherit)

    def read_mask(self, name: str, *, inherit: bool = True) -> Volume | None:
        """Read the named input as a Boolean mask on its own grid, or return None if absent."""
        if name not in self._inputs:
            return None
        labels = self.read_labels(name, inherit=inherit)
        return replace(labels.as_mask(), notes=labels.notes)

    def inherit_from(self, name: str, *items: HasProvenance) -> None:
        """Make the verdict and every output inherit the provenance of the input `name`."""
        for item in items:
            self._inherited = self._inherited.merge(item.provenance)
            self._input_findings += assess_input(name, item)

    def add_note(self, text: str) -> None:
        """Add a note to the summary, unless it is already there."""
        if text not in self._notes:
            self._notes.append(text)

    def save(self, name: str, output: Output, *, description: str = "") -> None:
        """Add a file to the result, such as "navigation/mri.nii.gz". An array is a .shape.gii."""
        self.save_with_provenance(name, partial(_write_output, output, description))
        if self._dicom.export and isinstance(output, Volume):
            self._to_export[name] = ExportImage(output, name, None, "SYNTHETIC" in description)

    def save_with_provenance(self, name: str, write: Callable[[Path, Provenance], object]) -> None:
        """Add a file that `write` creates from its path and the provenance of the result."""
        self._output.stage_file(name)  # Fail early if the name is taken.
        self._writers[name] = write
        self._written_with.pop(name, None)

    def save_with_writer(self, name: str, write: Callable[[Path], object]) -> None:
        """Add a file that `write` creates at the given path, in a background thread."""
        path = self._output.stage_file(name)

        def write_and_hash() -> str:
            write(path)
            return compute_sha256(path)

        self._files[name] = self._executor.submit(write_and_hash)

    def save_bytes(self, name: str, content: bytes) -> None:
        """Add a file that is already encoded."""
        self.save_with_writer(name, lambda path: path.write_bytes(content))

    def create_workspace(self) -> Path:
        """Create a temporary directory beside the result, which is deleted when the run ends."""
        return self._output.create_workspace()

    def commit(
        self,
        verdict: Verdict,
        measures: object,
        report: ReportRenderer | None = None,
        *,
        pending: str = "",
        is_verdict_stored: bool = True,
    ) -> Summary:
        """Write the outputs, report.html and summary.json, and replace the previous result.

        `measures` is a mapping or a dataclass, in which a non-finite number becomes null. `pending`
        is a note on the synthetic images that a later commit will add. `is_verdict_stored` is False
        if the files are inputs to which the verdict does not apply.
        """
        verdict = add_findings(verdict, self._input_findings)
        status = verdict.status if is_verdict_stored else None
        self._start_writing(Provenance(status).merge(self._inherited))
        inputs = {
            role: record.result() | self._grids.get(role, {})
            for role, record in self._records.items()
        }
        if self._dicom.export:
            self._export_dicom(verdict, inputs, synthetic=self._dicom.synthetic and not pending)
        summary: Summary = _to_json_value(
            {
                **SUMMARY_FORMAT,
                "command": self._command,
                "verdict": verdict.status,
                "reasons": verdict.reasons,
                "notes": [*self._notes, pending] if pending else self._notes,
                "measures": measures,
                "inputs": inputs,
                "settings": self._settings,
                "versions": _get_versions(),
                "timings": self._get_timings(),
            }
        )
        if report is not None:
            with track_stage("Drawing the report"):
                html = report(summary | {"files": list(self._files)})
            self.save_with_writer(
                "report.html", lambda path: path.write_text(html, "utf-8", "replace")
            )
        with track_stage("Writing"):
            summary["files"] = {name: digest.result() for name, digest in self._files.items()}
        summary["timings"] = self._get_timings()
        self._output.commit(summary)
        return summary

    def _start_writing(self, provenance: Provenance) -> None:
        """Write each output, unless an earlier commit wrote it with the same provenance."""
        for name, write in self._writers.items():
            if self._written_with.get(name) != provenance:
                self._written_with[name] = provenance
                self.save_with_writer(name, partial(_call_writer, write, provenance))

    def _export_dicom(self, verdict: Verdict, inputs: Summary, *, synthetic: bool) -> None:
        # The series of an earlier commit are marked with its verdict, so they are dropped.
        self._files = {
            n: f for n, f in self._files.items() if not n.startswith(f"{DICOM_DIRECTORY}/")
        }
        if verdict.status == "fail" and not self._dicom.force:
            self.add_note(
                "No DICOM was written, since the verdict is `fail`. `force` overrides that."
            )
            return
        with track_stage("Encoding DICOM"):
            for name in get_default_export_names(self._command, synthetic=synthetic):
                if name not in self._to_export or not self._to_export[name].volume.data.any():
                    self.add_note(f"{name} is absent or empty, so it wasn't written as DICOM.")
                    continue
                item = self._to_export[name]
                volume = item.volume.inherit_provenance(self._written_with[name])
                is_synthetic = item.declared_synthetic or volume.provenance.synthetic
                item = ExportImage(volume, name, verdict.status, is_synthetic)
                files, failure = encode_result(
                    self._command, item, self._inputs, self._volumes, inputs, self._dicom
                )
                if failure:
                    self.add_note(failure)
                for file, content in files.items():
                    self.save_bytes(file, content)

    def _record_image(self, name: str, volume: Volume, inherit: bool) -> Volume:
        """Check an input's patient, and record its grid, notes and provenance."""
        if self._same_patient or self._dicom.export:
            self._volumes[name] = volume
        if self._same_patient:
            check_patient_hashes(self._inputs, self._volumes)
        self._grids[name] = {"shape": volume.grid.shape, "affine": volume.grid.affine}
        for note in volume.notes:
            self.add_note(f"{name}: {note}")
        if volume.provenance.synthetic:
            self.add_note(f"{name}: it is marked as synthetic, and so is what is derived from it.")
        if inherit:
            self.inherit_from(name, volume)
        elif (status := volume.provenance.status) in ("review", "fail"):
            self.add_note(f"{name}: its verdict is `{status}`, which its resampled copy inherits.")
        return volume

    def _get_timings(self) -> dict[str, float]:
        timings = self._timings | {"total": time.perf_counter() - self._started}
        return {name: round(seconds, 3) for name, seconds in timings.items()}


@contextmanager
def open_run(
    command: str,
    out: AnyPath,
    *,
    inputs: Mapping[str, AnyPath | None],
    settings: Mapping[str, object],
    same_patient: bool = False,
    dicom: DicomOptions = NO_EXPORT,
    history: RunHistory = _NO_HISTORY,
) -> Iterator[RunContext]:
    """Start a run of `command` in the output directory `out`, omitting inputs that are None.

    The inputs must be of one patient if `same_patient` is set, if the command's `WorkflowSpec`
    requires it or if DICOM is exported. Unless the block calls `commit`, `out` is left unchanged.
    """
    input_paths = {name: Path(path) for name, path in inputs.items() if path is not None}
    if spec := WORKFLOW_SPECS.get(command):
        same_patient = same_patient or spec.requires_same_patient(settings)
    same_patient = (same_patient or dicom.export) and not dicom.ignore_patient_ids
    if same_patient:
        check_same_patient(input_paths.values())
    if dicom.export:
        select_source_role(command, input_paths)
    if dicom != NO_EXPORT:
        settings = {**settings, "dicom": dicom}
    with (
        open_output_directory(Path(out), input_paths.values()) as output,
        record_timings() as timings,
        ThreadPoolExecutor(_IO_THREAD_COUNT, "bregma-files") as executor,
    ):
        try:
            yield RunContext(
                command,
                input_paths,
                settings,
                dicom,
                output,
                timings,
                executor,
                same_patient=same_patient,
                history=history,
            )
        except InputError as error:
            # A workflow sees volumes, so it can't name their files.
            if not input_paths or any(path.name in str(error) for path in input_paths.values()):
                raise
            files = ", ".join(f"{name}: {path}" for name, path in input_paths.items())
            raise InputError(f"{error} ({files})") from error
        finally:
            executor.shutdown(cancel_futures=True)  # An error need not wait for the hashes.


def describe_input(path: Path) -> dict[str, Any]:
    """Return the path and hash of an input file, as the summary lists them."""
    record = {"path": format_display_path(path), "sha256": images.compute_input_sha256(path)}
    return {**record, "dicom": True} if is_dicom(path) else record


def _call_writer(
    write: Callable[[Path, Provenance], object], provenance: Provenance, path: Path
) -> None:
    write(path, provenance)


def _write_output(output: Output, description: str, path: Path, provenance: Provenance) -> None:
    if isinstance(output, HasProvenance):
        output = output.inherit_provenance(provenance)
    match output:
        case Volume():
            images.write_image(output, path, description=description)
        case Transform():
            write_transform(output, path)
        case Points():
            write_points(output, path)
        case Mesh():
            write_mesh(output, path)
        case _:
            write_vertex_values(output, path, provenance)


def _get_versions() -> dict[str, str]:
    """Return the versions of the imported libraries, which is faster than package metadata."""
    library_versions = {
        name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES
    }
    versions = {"bregma": bregma.__version__, "python": platform.python_version()}
    return versions | {name: str(version) for name, version in library_versions.items() if version}


def _to_json_value(value: Any) -> Any:
    """Convert `value` recursively to the types of strict JSON."""
    if isinstance(value, np.ndarray | np.generic):
        return _to_json_value(value.tolist())
    if is_dataclass(value):
        return {field.name: _to_json_value(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, float) and not isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value
