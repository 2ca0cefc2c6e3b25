"""Plan the jobs of `bregma bids`: which workflow runs on which of a subject's scans."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from bregma.datasets.ages import read_age
from bregma.datasets.bids import BidsScan, find_scans
from bregma.datasets.bids_filters import EntityFilter, matches_filter
from bregma.datasets.bids_sessions import select_session_scans, sort_sessions
from bregma.errors import InputError
from bregma.execution.workflow_specs import WORKFLOW_SPECS, BidsSpec
from bregma.workflows.longitudinal import name_visit_inputs, split_visit_inputs

T1_MASK_SUFFIX = "_desc-brain_mask.nii.gz"

_TEMPLATE_FILE = "template.nii.gz"
_BIDS_SUFFIX_BY_ROLE = {"t1": "T1w", "flair": "FLAIR"}
_BIDS_SPECS = {name: spec.bids for name, spec in WORKFLOW_SPECS.items() if spec.bids}


@dataclass(frozen=True)
class BidsSettings:
    """The settings for every subject. Paths are absolute, since workers may run on other hosts."""

    dataset: Path
    out: Path
    workflows: tuple[str, ...] = ("mask",)
    sessions: tuple[str, ...] = ()
    t1_masks: Path | None = None
    dilation: float = 0.0
    report: bool = True
    norms: Path | None = None
    filters: Mapping[str, EntityFilter] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    """One run of one workflow, whose derivatives are named after `scan` and lie on its grid.

    The workflow's command takes `inputs` and `options` as keyword arguments. A job with a
    `missing_input_reason` is recorded as an error without being run.
    """

    workflow: str
    scan: BidsScan
    inputs: Mapping[str, Path]
    sources: tuple[BidsScan, ...]
    options: Mapping[str, object]
    missing_input_reason: str | None = None

    @property
    def name(self) -> str:
        """The unique name of the job, such as sub-01_ses-2_mask."""
        return f"{self.scan.prefix}_{self.workflow}"

    @property
    def spec(self) -> BidsSpec:
        """The BIDS names and group measures of the workflow."""
        return _BIDS_SPECS[self.workflow]

    @property
    def spatial_reference(self) -> str:
        """The BIDS URI of the image on whose grid the derivatives lie."""
        return self.scan.uri

    def get_arguments(self) -> dict[str, object]:
        """Return the keyword arguments of the workflow's command."""
        return {**self.inputs, **self.options}

    def get_derivatives(self) -> Iterator[tuple[str, str, str]]:
        """Yield each published file's name in the result, and its BIDS prefix and suffix."""
        for name, suffix in self.spec.derivatives.items():
            yield name, f"{self.scan.relative_directory}/{self.scan.prefix}_", suffix

    def get_background(self, result: Path) -> Path:
        """Return the image under the outline in the thumbnail of the directory `result`."""
        return self.scan.path


@dataclass(frozen=True)
class SubjectJob(Job):
    """One run on all of a subject's sessions, which `options["labels"]` lists in order."""

    @property
    def subject(self) -> str:
        """The subject's directory name, such as sub-01."""
        return self.scan.relative_directory.partition("/")[0]

    @property
    def name(self) -> str:
        return f"{self.subject}_{self.workflow}"

    @property
    def spatial_reference(self) -> str:
        suffix = self.spec.derivatives[_TEMPLATE_FILE]
        return f"bids::{self.subject}/anat/{self.subject}_{suffix}"

    def get_arguments(self) -> dict[str, object]:
        scans, flairs = split_visit_inputs(self.inputs)
        return {"scans": scans, "flairs": flairs, **self.options}

    def get_derivatives(self) -> Iterator[tuple[str, str, str]]:
        subject = self.subject
        for name, suffix in self.spec.derivatives.items():
            yield name, f"{subject}/anat/{subject}_", suffix
        for number, session in enumerate(cast(list[str], self.options["labels"]), 1):
            prefix = f"{subject}/{session}/anat/{subject}_{session}_"
            for name, suffix in self.spec.visit_derivatives.items():
                yield f"visit_{number}/{name}", prefix, suffix

    def get_background(self, result: Path) -> Path:
        return result / _TEMPLATE_FILE


_OPTION_GETTERS: dict[str, Callable[[BidsSettings, BidsScan], object]] = {
    "dilation": lambda settings, scan: settings.dilation,
    "age": lambda settings, scan: read_age(scan.path),
}


def plan_jobs(subject: str, settings: BidsSettings) -> list[Job]:
    """Return a job for each selected workflow and each of the subject's reference scans."""
    scans_by_role = {
        role: [
            scan
            for scan in find_scans(settings.dataset, subject, suffix, settings.sessions)
            if matches_filter(scan.path, settings.filters.get(suffix, {}))
        ]
        for role, suffix in _BIDS_SUFFIX_BY_ROLE.items()
    }
    if unknown := set(settings.workflows) - set(_BIDS_SPECS):
        raise InputError(f"expected workflows among {', '.join(_BIDS_SPECS)}, received {unknown}")
    return [
        job
        for workflow in settings.workflows
        for job in (
            _plan_subject_job(workflow, settings.dataset / subject, scans_by_role)
            if _BIDS_SPECS[workflow].visit_derivatives
            else _plan_workflow_jobs(workflow, scans_by_role, settings)
        )
    ]


def _plan_subject_job(
    workflow: str, subject_directory: Path, scans_by_role: Mapping[str, list[BidsScan]]
) -> Iterator[Job]:
    """Yield one job for the sessions that have a T1, unless there are fewer than two."""
    t1s, flairs = (select_session_scans(scans_by_role[role]) for role in ("t1", "flair"))
    if len(t1s) < 2:
        return
    sessions, is_order_known = sort_sessions(subject_directory, list(t1s))
    scans = name_visit_inputs([t1s[s] for s in sessions], [flairs.get(s) for s in sessions])
    yield SubjectJob(
        workflow,
        t1s[sessions[0]],
        {role: scan.path for role, scan in scans.items()},
        tuple(scans.values()),
        {"labels": sessions, "is_order_known": is_order_known},
    )


def _plan_workflow_jobs(
    workflow: str, scans_by_role: Mapping[str, list[BidsScan]], settings: BidsSettings
) -> Iterator[Job]:
    """Pair each reference scan with the best second scan of its session, preferably masked."""
    spec, bids = WORKFLOW_SPECS[workflow], _BIDS_SPECS[workflow]
    reference_role, second_role = spec.reference_inputs[0], spec.second_scan or ""
    candidates = scans_by_role.get(second_role, [])
    mask_paths = {
        t1: settings.t1_masks / t1.relative_directory / f"{t1.prefix}{T1_MASK_SUFFIX}"
        for t1 in scans_by_role["t1"]
        if settings.t1_masks
    }
    masked = [scan for scan in candidates if scan in mask_paths and mask_paths[scan].exists()]
    for reference in scans_by_role[reference_role]:
        scans, missing_input_reason = {reference_role: reference}, None
        if second := reference.select_partner(masked) or reference.select_partner(candidates):
            scans[second_role] = second
        elif bids.requires_second_scan:
            missing_input_reason = f"Its session has no {_BIDS_SUFFIX_BY_ROLE[second_role]} image."
        optional_paths = {
            "t1_mask": mask_paths.get(scans["t1"]) if "t1" in scans else None,
            "norms": settings.norms,
        }
        inputs = {role: scan.path for role, scan in scans.items()}
        inputs |= {role: path for role in bids.optional_inputs if (path := optional_paths[role])}
        yield Job(
            workflow,
            reference,
            inputs,
            tuple(scans[role] for role in _BIDS_SUFFIX_BY_ROLE if role in scans),
            {name: _OPTION_GETTERS[name](settings, reference) for name in bids.options},
            missing_input_reason,
        )
