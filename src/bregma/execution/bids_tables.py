"""Concatenate the regional tables of a cohort's `cortex` results."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from bregma.datasets.bids import RESULTS_DIRECTORY
from bregma.execution.output_directory import OutputDirectory
from bregma.io.files import wrap_read_errors
from bregma.io.tables import read_rows, write_table
from bregma.report.bids import RunOutcome

_TABLE_NAMES = ("cortex_stats.tsv", "volume_stats.tsv")
_RUN_COLUMNS = ("participant_id", "session_id", "name", "verdict")
_TEXT_COLUMNS = ("hemisphere", "region", "structure")


def write_group_tables(outcomes: Sequence[RunOutcome], output: OutputDirectory) -> None:
    """Stage group_cortex_stats.tsv and group_volume_stats.tsv, without the runs that failed."""
    usable = [o for o in outcomes if o.workflow == "cortex" and o.status in ("pass", "review")]
    for name in _TABLE_NAMES:
        if rows := [
            row for outcome in usable for row in _read_run_table(output.path, outcome, name)
        ]:
            write_table(rows, output.stage_file(f"group_{name}"))


def _read_run_table(
    output_directory: Path, outcome: RunOutcome, name: str
) -> Iterator[dict[str, object]]:
    run = {column: outcome.to_row()[column] for column in _RUN_COLUMNS}
    path = output_directory / RESULTS_DIRECTORY / str(run["participant_id"]) / outcome.name / name
    if not path.exists():  # Results of version 0.1.0 have no tables.
        return
    with wrap_read_errors(path, "a table"):
        columns, rows = read_rows(path, _TEXT_COLUMNS)
        for row in rows:
            yield run | {
                column: row.get(column)
                if column in _TEXT_COLUMNS
                else float(row.get(column, "nan"))
                for column in columns
            }
