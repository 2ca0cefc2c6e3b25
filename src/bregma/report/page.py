"""The layout shared by all reports: verdict, figures, measures and provenance."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from itertools import count
from pathlib import PurePath
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from bregma.io.redaction import replace_names
from bregma.report.blocks import Block, Figure, Highlight, Section, SurfaceViewer, Table, Viewer
from bregma.report.layers import BACKDROP
from bregma.report.tables import build_record_tables, format_label, format_number

Summary = Mapping[str, Any]

_MAX_LISTED_INPUTS = 16
_MAX_HEADING_INPUTS = 5
_DIGEST_LENGTH = 12


def render_page(
    summary: Summary,
    title: str,
    sections: Sequence[Section],
    *,
    highlights: Sequence[Highlight] = (),
    measures: Sequence[Block] | None = None,
) -> str:
    """Render a self-contained HTML report, in which all text is escaped.

    Each input is identified by its role and hash, and never by its path or file name.

    Args:
        summary: The contents of a summary.json.
        title: The page's heading.
        sections: The content that follows the verdict. Empty sections are omitted.
        highlights: The key measures to display beside the verdict.
        measures: Blocks that replace the tables generated from `summary["measures"]`.

    Returns:
        The HTML document.
    """
    summary = _redact_summary(summary)
    if measures is None:
        measures = list(build_record_tables(summary["measures"]))
    sections = [*sections, Section("Measures", measures), _build_provenance_section(summary)]
    input_labels = [f"{role} {digest}" for role, digest in summary["inputs"].items()]
    return render_template(
        "report.html",
        title=title,
        summary=summary,
        subject=input_labels
        if len(input_labels) <= _MAX_HEADING_INPUTS
        else [f"{input_labels[0]} and {len(input_labels) - 1} more files"],
        highlights=[item for item in highlights if item.value is not None],
        sections=[section for section in sections if section.blocks],
        has_viewer=any(_has_block(part, Viewer) for part in sections),
        has_surface_viewer=any(_has_block(part, SurfaceViewer) for part in sections),
        has_conventions=any(
            picture.radiological_source
            for part in sections
            for block in part.blocks
            if isinstance(block, Figure)
            for picture in block.pictures
        ),
        first_figure_section=next((part for part in sections if _has_block(part, Figure)), None),
    )


def render_template(name: str, **values: object) -> str:
    """Render the package's template `name`, escaping every value."""
    return _create_environment().get_template(name).render(values)


def _has_block(section: Section, kind: type) -> bool:
    return any(isinstance(block, kind) for block in section.blocks)


def _redact_summary(summary: Summary) -> Summary:
    """Return `summary` without paths, and with `inputs` as a short hash for each role."""
    roles: dict[str, str] = {}
    digests, extra_numbers = {}, count(1)
    for key, record in summary["inputs"].items():
        # The key of an additional image holds its file name, as in also/tumour.
        role = f"also_{next(extra_numbers)}" if key.startswith("also/") else key
        roles |= dict.fromkeys((key, record["path"], PurePath(record["path"]).name), role)
        digests[role] = (record["sha256"] or "unreadable")[:_DIGEST_LENGTH]
    texts = {key: replace_names(summary[key], roles) for key in ("reasons", "notes", "settings")}
    return {**summary, **texts, "inputs": digests}


def _build_provenance_section(summary: Summary) -> Section:
    inputs = list(summary["inputs"].items())
    if len(inputs) > _MAX_LISTED_INPUTS:
        inputs[_MAX_LISTED_INPUTS:] = [("Other inputs", "in summary.json")]
    versions = ", ".join(f"{name} {version}" for name, version in summary["versions"].items())
    tables = [
        Table(("Input", "SHA-256 prefix"), inputs),
        *build_record_tables(summary["settings"], "Settings"),
        Table(
            (),
            [(format_label(name), seconds) for name, seconds in summary["timings"].items()],
            "Seconds",
        ),
    ]
    blocks: list[Block] = [*(table for table in tables if table.rows), f"Versions: {versions}."]
    return Section("Inputs and settings", blocks)


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("bregma.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = format_number
    environment.globals.update(asset=_read_asset, backdrop=BACKDROP)
    return environment


def _read_asset(name: str) -> Markup:
    return Markup((files("bregma.report") / name).read_text("utf-8"))
