"""The participant and group reports of a BIDS run."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import bregma
from bregma.geometry import Volume
from bregma.report.blocks import Cell, Figure, Link, Picture, Table
from bregma.report.cohort import CohortCase, render_cohort_page
from bregma.report.layers import Outline, Scan
from bregma.report.page import Summary
from bregma.report.pictures import View, three_planes
from bregma.report.tables import format_label
from bregma.verdict import SEVERITY, Status, Verdict

_VERDICT_STATUSES: dict[str, Status] = {status: status for status in SEVERITY}
_VERDICT_STATUSES |= {"error": "fail", "missing": "review"}
_THUMBNAIL_PIXELS = 300
_MAX_MEASURE_COLUMNS = 3


@dataclass(frozen=True)
class RunOutcome:
    """The outcome of one run, in JSON types; `status` is a verdict, `error` or `missing`."""

    name: str
    workflow: str
    status: str
    reasons: list[str]
    values: dict[str, Any] = field(default_factory=dict)
    report: str | None = None
    picture: list[dict[str, Any]] | None = None

    def without_picture(self) -> "RunOutcome":
        """Return a copy without the thumbnails, which is cheap to send between processes."""
        return replace(self, picture=None)

    def to_row(self) -> dict[str, object]:
        """Return this run's row of group.tsv."""
        subject, *entities = self.name.split("_")
        return {
            "participant_id": subject,
            "session_id": next((entity for entity in entities if entity.startswith("ses-")), None),
            "name": self.name,
            "workflow": self.workflow,
            "verdict": self.status,
            "reasons": " ".join(self.reasons),
            **self.values,
        }


def draw_thumbnails(image: Volume, labels: Volume) -> list[dict[str, Any]]:
    """Draw the contour of `labels` on three orthogonal slices of `image`, as JSON records."""
    scan = Scan.of(image, "Image").include_brain_masks(labels)
    layers = [scan, Outline.of(labels.as_mask(), "Outline", scan)]
    figure = three_planes(
        View.around(scan.extent()).offset_from_midline(), layers, pixels=_THUMBNAIL_PIXELS
    )
    return [vars(picture) for picture in figure.pictures]


def render_subject_page(subject: str, outcomes: Sequence[RunOutcome]) -> str:
    """Render the runs of one subject, with links to their full reports."""
    cases = [_build_case(outcome) for outcome in outcomes]
    verdict = Verdict.from_findings(case.verdict for case in cases)
    return render_cohort_page(_build_summary(verdict), subject, cases, [])


def render_group_page(outcomes: Sequence[RunOutcome]) -> str:
    """Render all runs of the cohort, sorted by decreasing severity of verdict."""
    cases = [_build_case(outcome) for outcome in outcomes]
    statuses = [outcome.status for outcome in outcomes]
    counts = [f"{statuses.count(status)} {status}" for status in sorted(set(statuses))]
    status: Status = "pass" if set(statuses) == {"pass"} else "review"
    verdict = Verdict.from_reason(status, f"Of {len(cases)} runs: {', '.join(counts)}.")
    rows: list[list[Cell]] = []
    for workflow, name in dict.fromkeys(
        (outcome.workflow, name) for outcome in outcomes for name in outcome.values
    ):
        values = [
            outcome.values[name]
            for outcome in outcomes
            if outcome.workflow == workflow and name in outcome.values
        ]
        rows.append(
            [workflow, format_label(name), len(values), *np.percentile(values, (0, 50, 100))]
        )
    table = Table(["Workflow", "Measure", "Runs", "Minimum", "Median", "Maximum"], rows)
    return render_cohort_page(_build_summary(verdict), "Cohort", cases, [table] if rows else [])


def _build_case(outcome: RunOutcome) -> CohortCase:
    status = _VERDICT_STATUSES[outcome.status]
    values: dict[str, Cell] = dict(list(outcome.values.items())[:_MAX_MEASURE_COLUMNS])
    if outcome.report:
        values["report"] = Link("Open", outcome.report)
    figure = Figure([Picture(**fields) for fields in outcome.picture]) if outcome.picture else None
    return CohortCase(
        outcome.name, Verdict(status, tuple(outcome.reasons)), values, figure, outcome.status
    )


def _build_summary(verdict: Verdict) -> Summary:
    empty_fields: dict[str, Any] = {"notes": [], "inputs": {}, "settings": {}, "timings": {}}
    versions = {"bregma": bregma.__version__}
    return {
        "verdict": verdict.status,
        "reasons": verdict.reasons,
        "versions": versions,
        **empty_fields,
    }
