"""One call of a public analysis, which converts its inputs and keeps them for `save` and `plot`."""

import hashlib
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any, ParamSpec, TypeVar

from PIL.Image import Image

from bregma.execution.export_policy import DicomOptions
from bregma.execution.patient_identity import check_patient_hashes, check_same_patient
from bregma.execution.run_context import RunContext, RunHistory, describe_input, open_run
from bregma.execution.workflow_specs import WORKFLOW_SPECS
from bregma.geometry import Grid, Mesh, Transform, Volume
from bregma.io import conversion
from bregma.io.files import AnyPath
from bregma.io.summary import Summary
from bregma.progress import record_timings
from bregma.report.blocks import Figure
from bregma.report.plots import compose_plot, render_notebook_html
from bregma.result import Result
from bregma.verdict import Verdict

Parameters = ParamSpec("Parameters")
Value = TypeVar("Value")
ResultType = TypeVar("ResultType", bound=Result)


@dataclass(frozen=True)
class _Input:
    """A converted input, with the path of its file and that file's record when it was read."""

    value: object
    path: Path | None = None
    record: Summary | None = None


class Call:
    """The inputs of one analysis, by the roles that they have in the summary of `command`."""

    def __init__(
        self,
        command: str,
        settings: Mapping[str, object],
        *,
        ignore_patient_ids: bool = False,
        check_volumes: bool = False,
    ) -> None:
        self._command, self._settings = command, settings
        self._ignore_patient_ids = ignore_patient_ids
        self._inputs: dict[str, _Input] = {}
        self._timings: dict[str, float] = {}
        self._has_converted_image = False
        self._check_volumes = check_volumes

    def read_image(self, role: str, value: object) -> Volume:
        """Convert a scan."""
        return self._read_volume(role, value, conversion.convert_to_volume)

    def read_labels(self, role: str, value: object, *, allow_constant: bool = False) -> Volume:
        """Convert a label map or a mask."""
        return self._read_volume(
            role, value, conversion.convert_to_labels, allow_constant=allow_constant
        )

    def read_mask(self, role: str, value: object) -> Volume | None:
        """Convert an optional mask."""
        return None if value is None else self.read_labels(role, value).as_mask()

    def read_transform(self, role: str, value: object, fixed: Grid, moving: Grid) -> Transform:
        """Convert a transform between the two grids."""
        transform = conversion.convert_to_transform(value, role, fixed=fixed, moving=moving)
        return self.add_input(role, transform, conversion.find_source_file(value, role))

    def read_object(
        self, role: str, value: object, expected: type[Value], read: Callable[[Path], Value]
    ) -> Value:
        """Return an instance of `expected` as it is, or `read` one from a path."""
        if isinstance(value, expected):
            return self.add_input(role, value)
        if not conversion.is_path(value):
            raise conversion.create_type_error(value, role, f"{expected.__name__} or a path")
        return self.add_input(role, read(Path(value)), Path(value))

    def add_input(self, role: str, value: Value, path: Path | None = None) -> Value:
        """Record and return an input. Its file is hashed now, since it may change later."""
        self._inputs[role] = (
            _Input(value, path.absolute(), describe_input(path)) if path else _Input(value)
        )
        return value

    def get_path(self, role: str) -> Path | None:
        """Return the file of an input, or None if it has none."""
        return self._inputs[role].path

    def inherit_inputs(self, source: Result, prefix: str = "", **roles: str) -> dict[str, Volume]:
        """Record the inputs of an earlier result, and return its images by their new roles.

        `roles` renames inputs, and the others get `prefix`.
        """
        if not isinstance(source.presenter, _Presenter):
            return {}
        earlier = source.presenter.call
        inputs = {roles.get(role, prefix + role): item for role, item in earlier._inputs.items()}
        self._inputs |= inputs
        self._ignore_patient_ids |= earlier._ignore_patient_ids
        self._add_timings(earlier._timings)
        return _select_volumes(inputs)

    def run_workflow(
        self,
        workflow: Callable[Parameters, Value],
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> Value:
        """Refuse inputs of different patients as the command does, and call `workflow`."""
        spec = WORKFLOW_SPECS.get(self._command)
        # Version 0.1.0 accepted any volumes, and programs that pass only those keep working.
        is_checked = (
            self._has_converted_image or self._check_volumes
        ) and not self._ignore_patient_ids
        if is_checked and spec and spec.requires_same_patient(self._settings):
            check_same_patient((paths := self._get_paths()).values())
            check_patient_hashes(paths, _select_volumes(self._inputs))
        started = perf_counter()
        with record_timings() as timings:
            result = workflow(*args, **kwargs)
        self._add_timings(timings | {"total": perf_counter() - started})
        return result

    def bind_result(
        self,
        result: ResultType,
        draw: Callable[[], Sequence[Figure]],
        commit: Callable[..., Summary],
        *arguments: object,
        verdict: Verdict | None = None,
    ) -> ResultType:
        """Return `result`, plotted by `draw()` and saved by `commit(run, result, *arguments)`.

        Neither may be a closure, so that the result can be pickled. `verdict` replaces the
        result's own in the plot.
        """
        presenter = _Presenter(self, result, verdict or result.verdict, draw, commit, arguments)
        return result.with_presenter(presenter)

    @contextmanager
    def open_run(self, directory: Path) -> Iterator[RunContext]:
        """Start a run of the command that has read these inputs."""
        paths = self._get_paths()
        records = {
            role: item.record or {"path": str(paths[role]), "sha256": _compute_sha256(item.value)}
            for role, item in self._inputs.items()
        }
        with open_run(
            self._command,
            directory,
            inputs=paths,
            settings=self._settings,
            dicom=DicomOptions(ignore_patient_ids=self._ignore_patient_ids),
            history=RunHistory(records, self._timings),
        ) as run:
            for role, item in self._inputs.items():
                if isinstance(item.value, Volume):
                    run.add_image(role, item.value)
                elif isinstance(item.value, Mesh):
                    run.inherit_from(role, item.value)
            yield run

    def _read_volume(
        self, role: str, value: object, convert: Callable[..., Volume], **options: bool
    ) -> Volume:
        self._has_converted_image |= not isinstance(value, Volume)
        path = conversion.find_source_file(value, role)
        return self.add_input(role, convert(path or value, role, **options), path)

    def _get_paths(self) -> dict[str, Path]:
        return {
            role: item.path or Path(f"<{role} in memory>") for role, item in self._inputs.items()
        }

    def _add_timings(self, timings: Mapping[str, float]) -> None:
        for stage, seconds in timings.items():
            self._timings[stage] = self._timings.get(stage, 0) + seconds


@dataclass(frozen=True)
class _Presenter:
    call: Call
    result: Result
    verdict: Verdict
    draw: Callable[[], Sequence[Figure]]
    commit: Callable[..., Summary]
    arguments: tuple[object, ...]

    def save_result(self, directory: AnyPath, *, report: bool) -> Summary:
        with self.call.open_run(conversion.convert_to_path(directory, "directory")) as run:
            return self.commit(run, self.result, *self.arguments, report=report)

    def plot_result(self) -> Image:
        return compose_plot(self.verdict, self.draw())

    def render_html(self) -> str:
        return render_notebook_html(self.verdict, self.draw())


def _select_volumes(inputs: Mapping[str, _Input]) -> dict[str, Volume]:
    return {role: item.value for role, item in inputs.items() if isinstance(item.value, Volume)}


def _compute_sha256(value: Any) -> str:
    """Return a digest of an input that has no file."""
    contents = (value.data, value.grid.affine) if isinstance(value, Volume) else value
    return hashlib.sha256(pickle.dumps(contents, protocol=4)).hexdigest()
