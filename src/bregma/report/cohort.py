"""The cohort report, which lists cases by decreasing severity of verdict."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from bregma.report.blocks import Badge, Block, Cell, Figure, Highlight, Section, Table
from bregma.report.page import Summary, render_page
from bregma.report.tables import format_label
from bregma.verdict import SEVERITY, Verdict

# These limits keep the page within the documented 15 MB.
_MAX_PICTURE_BYTES = 10_000_000
_MAX_ROW_COUNT = 2000
_MAX_REASON_COUNT = 3


@dataclass(frozen=True)
class CohortCase:
    """One row of the cohort table, with `values` keyed by field name, such as mean_tre_mm.

    `outcome` is displayed instead of the verdict's status for a case that was not assessed.
    """

    name: str
    verdict: Verdict
    values: Mapping[str, Cell] = field(default_factory=dict)
    figure: Figure | None = None
    outcome: str = ""


def render_cohort_page(
    summary: Summary,
    title: str,
    cases: Sequence[CohortCase],
    measures: Sequence[Block],
    highlights: Sequence[Highlight] = (),
) -> str:
    """Render the cohort report, with `cases` stably sorted by decreasing severity of verdict."""
    status_counts = Counter(case.verdict.status for case in cases)
    cases = sorted(cases, key=lambda case: -SEVERITY[case.verdict.status])
    column_names = list(dict.fromkeys(name for case in cases for name in case.values))
    rows = [
        [
            case.name,
            Badge(case.outcome or case.verdict.status, case.verdict.status),
            *(case.values.get(name) for name in column_names),
            " ".join(
                case.verdict.reasons[: 1 if case.verdict.status == "pass" else _MAX_REASON_COUNT]
            ),
        ]
        for case in cases[:_MAX_ROW_COUNT]
    ]
    table = Table(["Case", "Verdict", *map(format_label, column_names), "Reasons"], rows)
    return render_page(
        summary,
        title,
        [
            Section("Cases, by review priority", [table]),
            Section("Statistics", measures),
            Section("Figures, in the same order", _collect_figures(cases)),
        ],
        highlights=[
            Highlight("Cases", len(cases)),
            Highlight("Failed", status_counts["fail"]),
            *highlights,
        ],
        measures=(),
    )


def _collect_figures(cases: Sequence[CohortCase]) -> list[Block]:
    blocks: list[Block] = []
    byte_count = 0
    for case in cases:
        if case.figure:
            byte_count += sum(len(picture.source) for picture in case.figure.pictures)
            if byte_count > _MAX_PICTURE_BYTES:
                return [
                    *blocks,
                    "Figures of the other cases are omitted to limit the file size.",
                ]
            blocks.append(replace(case.figure, caption=f"{case.name}: {case.verdict.status}"))
    return blocks
