"""Run E-QC on each subject's brain masks and compare the methods (`bregma evaluate TABLE`)."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bregma.commands.qc import MAX_MASK_COUNT
from bregma.datasets.mask_table import SubjectFiles, read_cohort_table
from bregma.errors import InputError
from bregma.execution.parallel import IN_PROCESS, Workers, map_ordered, record_error
from bregma.execution.reports import bind_report
from bregma.execution.run_context import RunContext, open_run
from bregma.geometry import Volume
from bregma.io.files import AnyPath
from bregma.io.images import compute_input_sha256, read_image, read_labels
from bregma.io.ranks import read_ranks
from bregma.io.summary import Summary
from bregma.io.tables import write_table
from bregma.io.transforms import read_transform
from bregma.measure.nmi import compute_controlled_nmi
from bregma.report.blocks import Block, Figure
from bregma.report.cohort import CohortCase, render_cohort_page
from bregma.report.masks import SubjectFigures, draw_subject
from bregma.report.ranking import compute_panel_code, render_ranking_page
from bregma.report.tables import build_list_table
from bregma.types import TransformFormat
from bregma.workflows.cohort import MethodComparison, SubjectQuality, compare_methods
from bregma.workflows.qc import inspect_masks

_Inspection = tuple[SubjectQuality, SubjectFigures | None, list[Exception]]

_TABLE_TITLES = {
    "failures": "Gross failures: as in the table, or else absent, rotated or outside the head",
    "preferences": "Readers' ranks",
    "paired_tests": "Paired tests of first minus second; q is the false discovery rate",
    "agreement": "Agreement, which is not accuracy",
}


def evaluate_masks(
    table: AnyPath,
    output_directory: AnyPath,
    *,
    ranks: Sequence[AnyPath] = (),
    transform_format: TransformFormat | None = None,
    workers: Workers = IN_PROCESS,
    report: bool = True,
) -> Summary:
    """Evaluate a table of masks. `ranks` are files that readers saved from ranking.html."""
    cohort = read_cohort_table(Path(table).absolute())
    if len(cohort.methods) > MAX_MASK_COUNT:
        raise InputError(
            f"{table}: expected at most {MAX_MASK_COUNT} methods, received {len(cohort.methods)}"
        )
    codes = {
        (files.name, method): compute_panel_code(
            files.name, method, compute_input_sha256(path) or ""
        )
        for files in cohort.subjects
        for method, path in files.masks.items()
    }
    reader_ranks = _unblind_ranks(ranks, codes)
    inputs = {"table": table, **{f"ranks_{number}": path for number, path in enumerate(ranks, 1)}}
    for files in cohort.subjects:
        inputs |= {f"{files.name}: {column}": path for column, path in files.get_paths().items()}

    with open_run(
        "evaluate", output_directory, inputs=inputs, settings={"methods": cohort.methods}
    ) as run:
        if cohort.ignored_columns:
            run.add_note(f"Ignored columns without masks: {', '.join(cohort.ignored_columns)}")
        job = partial(_inspect_subject, cohort.methods, transform_format, report)
        results = map_ordered(job, cohort.subjects, workers)
        inspected = list(map(_record_errors, cohort.subjects, results))
        subjects = [replace(subject, ranks=reader_ranks[subject.name]) for subject, _ in inspected]
        pictures = {
            subject.name: subject_pictures
            for subject, subject_pictures in inspected
            if subject_pictures
        }
        if not any(subject.quality for subject in subjects):
            raise InputError(f"{table}: no subject can be evaluated. {subjects[0].problems[0]}")
        for subject in subjects:
            for note in subject.notes:
                run.add_note(f"{subject.name}: {note}")
        comparison = compare_methods(subjects, cohort.methods)
        measures = _save_tables(run, subjects, comparison)
        if panels := [
            {codes[name, method]: panel for method, panel in subject_pictures.panels.items()}
            for name, subject_pictures in pictures.items()
            if subject_pictures.panels
        ]:
            ranking_html = render_ranking_page(panels)
            run.save_with_writer(
                "ranking.html", lambda path: path.write_text(ranking_html, "utf-8")
            )

        overviews = {name: subject_pictures.overview for name, subject_pictures in pictures.items()}
        renderer = bind_report(_render_page, subjects, comparison, overviews, enabled=report)
        return run.commit(comparison.verdict, measures, renderer)


def _record_errors(
    files: SubjectFiles, inspection: _Inspection | Exception
) -> tuple[SubjectQuality, SubjectFigures | None]:
    """Add the errors of `inspection` to its subject's problems, with roles in place of paths."""
    if isinstance(inspection, Exception):
        inspection = SubjectQuality(files.name, None), None, [inspection]
    subject, pictures, errors = inspection
    problems = [record_error(files.name, error, files.get_paths()) for error in errors]
    return replace(subject, problems=(*subject.problems, *problems)), pictures


def _inspect_subject(
    methods: Sequence[str],
    transform_format: TransformFormat | None,
    report: bool,
    files: SubjectFiles,
) -> _Inspection:
    """Inspect a subject's masks. An unusable file fails only its subject or its method."""
    image = read_image(files.image)
    errors: list[Exception] = []
    masks, problems = (
        {},
        [
            f"{method_name} gave no mask."
            for method_name in methods
            if method_name not in files.masks
        ],
    )
    notes = [f"image: {note}" for note in image.notes]
    for method, path in files.masks.items():
        try:
            labels = read_labels(path, allow_constant=True)
            masks[method] = labels.as_mask()
            notes += [f"{method}: {note}" for note in labels.notes]
        except InputError as error:
            errors.append(InputError(str(error)))  # No traceback, so images are freed.
    try:
        nmi = _compute_nmi_by_method(files, image, transform_format)
    except InputError as error:
        nmi = {}
        errors.append(InputError(str(error)))
    pictures = draw_subject(image, masks, methods) if report else None
    quality = inspect_masks(image, masks)
    subject = SubjectQuality(
        files.name, quality, tuple(problems), files.judged_failed, nmi, notes=notes
    )
    return subject, pictures, errors


def _compute_nmi_by_method(
    files: SubjectFiles, image: Volume, format: TransformFormat | None
) -> dict[str, float]:
    if not (files.moving and files.transforms):
        return {}
    moving = read_image(files.moving)
    transforms = [
        read_transform(path, fixed=image.grid, moving=moving.grid, format=format)
        for path in files.transforms.values()
    ]
    scores = compute_controlled_nmi(image, moving, transforms).nmi
    return dict(zip(files.transforms, scores, strict=True)) if scores else {}


def _unblind_ranks(
    paths: Sequence[AnyPath], codes: dict[tuple[str, str], str]
) -> dict[str, dict[str, list[int]]]:
    """Return the readers' ranks by subject and method, decoded from the blinded panel codes."""
    mask_by_code = {code: mask_key for mask_key, code in codes.items()}
    ranks: dict[str, dict[str, list[int]]] = defaultdict(dict)
    for path in paths:
        for code, rank in (item for case in read_ranks(path) for item in case.items()):
            if code not in mask_by_code:
                raise InputError(
                    f"{path}: a ranked mask is not in the table. A subject, a method "
                    "or a mask file has changed since the ranking page was made"
                )
            subject, method = mask_by_code[code]
            ranks[subject].setdefault(method, []).append(rank)
    return ranks


def _save_tables(
    run: RunContext, subjects: Sequence[SubjectQuality], comparison: MethodComparison
) -> dict[str, Any]:
    """Write the tables of subjects, masks and pairs, and return the summary's measures."""
    reviews = [
        {
            "subject": review.subject,
            "verdict": review.verdict.status,
            "doubtful": review.doubtful,
            "largest_z": review.largest_z,
            "reasons": " ".join(review.verdict.reasons),
        }
        for review in comparison.reviews
    ]
    tables = {
        "subjects": reviews,
        **{
            record_name: list(_generate_rows(subjects, record_name))
            for record_name in ("masks", "pairs")
        },
    }
    for name, rows in tables.items():
        if rows:
            run.save_with_writer(f"{name}.tsv", partial(write_table, rows))
    return {"subjects": reviews, **{name: getattr(comparison, name) for name in _TABLE_TITLES}}


def _generate_rows(
    subjects: Sequence[SubjectQuality], table_name: str
) -> Iterator[dict[str, object]]:
    for subject in subjects:
        for record in subject.quality.to_records()[table_name] if subject.quality else ():
            row: dict[str, object] = {"subject": subject.name}
            if table_name == "masks":
                method = row["method"] = record.pop("name")
                row["failed"] = subject.has_failed(method)
                record |= {
                    key: subject.get_measure(method, key) for key in ("controlled_nmi", "mean_rank")
                }
            reasons = "; ".join(
                f"{key}: {reason}" for key, reason in record.pop("unavailable").items()
            )
            record.pop("centroid_ras_mm" if table_name == "masks" else "slice_dice")
            yield row | record | {"unavailable": reasons}


def _render_page(
    summary: Summary,
    subjects: Sequence[SubjectQuality],
    comparison: MethodComparison,
    figures: dict[str, Figure],
) -> str:
    subjects_by_name, cases = {subject.name: subject for subject in subjects}, []
    for review in comparison.reviews:
        quality = subjects_by_name[review.subject].quality
        dice = (
            min((pair.dice for pair in quality.pairs.values()), default=None) if quality else None
        )
        verdict = review.verdict
        if not review.doubtful:
            verdict = replace(verdict, reasons=("No gross fault shows.",))
        values = {"lowest_dice": dice, "largest_robust_z": review.largest_z}
        cases.append(CohortCase(review.subject, verdict, values, figures.get(review.subject)))
    measures = summary["measures"]
    tables: list[Block] = [
        build_list_table(measures[table_name], title)
        for table_name, title in _TABLE_TITLES.items()
        if measures[table_name]
    ]
    return render_cohort_page(summary, "Brain masks of a cohort", cases, tables)
