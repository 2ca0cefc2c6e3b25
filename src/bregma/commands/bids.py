"""`bregma bids`: run workflows on a BIDS dataset, skipping completed jobs."""

import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

import bregma
from bregma.datasets.bids import RESULTS_DIRECTORY, find_subjects, initialise_derivatives
from bregma.errors import InputError, format_error
from bregma.execution.bids_jobs import T1_MASK_SUFFIX, BidsSettings, Job, plan_jobs
from bregma.execution.bids_tables import write_group_tables
from bregma.execution.output_directory import (
    OutputDirectory,
    open_output_directory,
    read_committed_summary,
)
from bregma.execution.parallel import Workers, map_as_completed
from bregma.io.files import wrap_read_errors
from bregma.io.images import compute_input_sha256, read_image, read_labels
from bregma.io.redaction import format_redacted_error
from bregma.io.summary import Summary, read_summary
from bregma.io.tables import write_table
from bregma.preprocessing.template import MNI_SPACE
from bregma.progress import log
from bregma.report.bids import RunOutcome, draw_thumbnails, render_group_page, render_subject_page
from bregma.workflows.mask import check_dilation

_DERIVATIVES_KEPT = "The derivatives of the previous run are kept, since its inputs are unchanged."


def run_participants(
    settings: BidsSettings, labels: Sequence[str], workers: Workers
) -> Counter[str]:
    """Run the incomplete jobs, and count all jobs by verdict, `error` and `kept` (cached)."""
    subjects = _find_runnable_subjects(settings, labels)
    _check_options(settings)
    initialise_derivatives(settings.out, settings.dataset)
    counts: Counter[str] = Counter()
    results = map_as_completed(partial(_run_subject, settings), subjects, workers)
    for completed_count, (index, outcomes) in enumerate(results, 1):
        if isinstance(outcomes, Exception):
            outcomes = [(RunOutcome(subjects[index], "", "error", [format_error(outcomes)]), False)]
        for outcome, is_cached in outcomes:
            counts.update([outcome.status, *["kept"] * is_cached])
            if outcome.status == "error":
                log.warning("%s: error. %s", outcome.name, outcome.reasons[0])
            else:
                status = f"{outcome.status}, from an earlier run" if is_cached else outcome.status
                log.info("[%d/%d] %s: %s", completed_count, len(subjects), outcome.name, status)
    return counts


def run_group(settings: BidsSettings, labels: Sequence[str]) -> Counter[str]:
    """Write group.tsv and group.html, with a row for each of the dataset's jobs."""
    subjects = find_subjects(settings.dataset, labels)
    if not any((settings.out / RESULTS_DIRECTORY).glob("sub-*/*.json")):
        raise InputError(f"{settings.out}: it holds no results. Run the participant level first")
    outcomes = [outcome for subject in subjects for outcome in _read_outcomes(settings, subject)]
    with open_output_directory(settings.out, manifest=f"{RESULTS_DIRECTORY}/group.json") as output:
        write_table((outcome.to_row() for outcome in outcomes), output.stage_file("group.tsv"))
        write_group_tables(outcomes, output)
        if settings.report:
            output.stage_file("group.html").write_text(
                render_group_page(outcomes), "utf-8", "replace"
            )
        output.commit({"command": "bids"})
    return Counter(outcome.status for outcome in outcomes)


def _find_runnable_subjects(settings: BidsSettings, labels: Sequence[str]) -> list[str]:
    subjects = find_subjects(settings.dataset, labels)
    skipped = [subject for subject in subjects if not plan_jobs(subject, settings)]
    if len(skipped) == len(subjects):
        raise InputError(
            f"{settings.dataset}: no subject has the scans for {', '.join(settings.workflows)}"
            + (f" in session {', '.join(settings.sessions)}" if settings.sessions else "")
        )
    if skipped:
        log.warning("Skipped because scans are missing: %s", ", ".join(skipped))
    return sorted(set(subjects) - set(skipped))


def _check_options(settings: BidsSettings) -> None:
    """Raise InputError for an option that would make every job fail."""
    if "mask" in settings.workflows:
        check_dilation(settings.dilation)
        if settings.t1_masks and not any(settings.t1_masks.glob(f"sub-*/**/*{T1_MASK_SUFFIX}")):
            raise InputError(f"{settings.t1_masks}: it holds no subject's *{T1_MASK_SUFFIX}")
    if "fcd" in settings.workflows and settings.norms:
        from bregma.fcd.norms_file import read_norms

        read_norms(settings.norms)


def _run_subject(settings: BidsSettings, subject: str) -> list[tuple[RunOutcome, bool]]:
    """Run a subject's jobs, and return each outcome with whether it was cached."""
    outcomes = [_run_job(settings, subject, job) for job in plan_jobs(subject, settings)]
    _update_subject_page(settings, subject)
    return [(outcome.without_picture(), is_cached) for outcome, is_cached in outcomes]


def _update_subject_page(settings: BidsSettings, subject: str) -> None:
    """Write the subject's page if its content has changed.

    The page has its own cache key, since a run may be killed between a job's record and the page.
    """
    outcomes = list(_read_outcomes(settings, subject))
    manifest, key = (
        f"{RESULTS_DIRECTORY}/{subject}/page.json",
        _compute_cache_key(settings, list(map(vars, outcomes))),
    )
    if _read_cached_record(settings, manifest, key):
        return
    with open_output_directory(settings.out, manifest=manifest) as output:
        if settings.report:
            html = render_subject_page(subject, outcomes)
            output.stage_file(f"{subject}.html").write_text(html, "utf-8", "replace")
        output.commit({"command": "bids", "key": key})


def _run_job(settings: BidsSettings, subject: str, job: Job) -> tuple[RunOutcome, bool]:
    """Run `job` unless its record is current, and return its outcome and whether it was cached."""
    result_name = f"{RESULTS_DIRECTORY}/{subject}/{job.name}"
    hashes = {name: compute_input_sha256(path) for name, path in job.inputs.items()}
    manifest, key = f"{result_name}.json", _compute_cache_key(settings, [hashes, job.options])
    record = _read_cached_record(settings, manifest, key)
    if record and record["outcome"]["status"] != "error":
        # A killed run with other settings may have replaced the result, but not yet its record.
        result = read_committed_summary(settings.out / result_name)
        if result and result["files"] == record["result_files"]:
            return RunOutcome(**record["outcome"]), True
    with open_output_directory(settings.out, manifest=manifest) as output:
        reusable_entries = _get_reusable_entries(settings, result_name, hashes)
        try:
            outcome, files = _execute_job(settings, result_name, job, output)
        except Exception as error:
            # The commit deletes every earlier derivative that it doesn't list.
            output.discard()
            cause = format_redacted_error(error, {**job.inputs, "output": settings.out})
            notes = [_DERIVATIVES_KEPT] if reusable_entries else []
            stored_outcome = RunOutcome(job.name, job.workflow, "error", [cause, *notes])
            output.commit(
                {"command": "bids", "key": key, "outcome": vars(stored_outcome), **reusable_entries}
            )
            return replace(
                stored_outcome, reasons=[format_error(error)]
            ), False  # for the terminal only
        entries = {"outcome": vars(outcome), "inputs": hashes, "result_files": files}
        output.commit({"command": "bids", "key": key, **entries})
    return outcome, False


def _get_reusable_entries(
    settings: BidsSettings, result_name: str, hashes: Mapping[str, str | None]
) -> Summary:
    """Return the earlier record's `files` and `inputs`, unless an input has changed since.

    A hash of None belongs to an input that is unreadable now, which doesn't show a change.
    """
    record = read_summary(settings.out, f"{result_name}.json")
    if not record or record["outcome"]["status"] == "fail":
        return {}
    previous_hashes = record.get("inputs")
    if previous_hashes is None:  # Bregma 0.1.0 stored the hashes only in the result's summary.
        result = read_summary(settings.out / result_name)
        if not result or result["files"] != record.get("result_files"):
            return {}
        previous_hashes = {role: item["sha256"] for role, item in result["inputs"].items()}
        if "norms" not in hashes:
            previous_hashes.pop("norms", None)
    is_unchanged = previous_hashes.keys() <= hashes.keys() and all(
        digest in (None, previous_hashes.get(role)) for role, digest in hashes.items()
    )
    files = {name: item for name, item in record["files"].items() if (settings.out / name).exists()}
    return {"files": files, "inputs": previous_hashes} if is_unchanged and files else {}


def _read_cached_record(settings: BidsSettings, manifest: str, key: str) -> Summary | None:
    """Return an earlier run's record if it has the cache key `key` and all its files exist."""
    record = read_committed_summary(settings.out, manifest)
    if not record or record.get("key") != key:
        return None
    return record if all((settings.out / name).exists() for name in record["files"]) else None


def _compute_cache_key(settings: BidsSettings, sources: object) -> str:
    """Hash `sources` with Bregma's version and the report setting, independently of paths."""
    key_fields = [bregma.__version__, sources, settings.report]
    return hashlib.sha256(json.dumps(key_fields, sort_keys=True).encode()).hexdigest()


def _execute_job(
    settings: BidsSettings, result_name: str, job: Job, output: OutputDirectory
) -> tuple[RunOutcome, dict[str, str]]:
    """Run `job`, stage its derivatives, and return its outcome and its result's file hashes."""
    if job.missing_input_reason:
        raise InputError(job.missing_input_reason)
    result = settings.out / result_name
    module = import_module(f"bregma.commands.{job.workflow}")
    run_workflow = getattr(module, f"run_{job.workflow}")
    summary = run_workflow(**job.get_arguments(), out=result, report=settings.report)
    if summary["verdict"] != "fail":
        _stage_derivatives(job, result, summary, output)
    values = {
        k: v for k, v in job.spec.get_values(summary["measures"]).items() if type(v) in (int, float)
    }
    thumbnail = report = None
    if settings.report:
        report = f"{result_name}/report.html"
        outline = read_labels(result / job.spec.outline, allow_constant=True)
        thumbnail = draw_thumbnails(read_image(job.get_background(result)), outline)
    reasons = [*summary["reasons"], *summary["notes"]]
    outcome = RunOutcome(
        job.name, job.workflow, summary["verdict"], reasons, values, report, thumbnail
    )
    return outcome, summary["files"]


def _stage_derivatives(job: Job, result: Path, summary: Summary, output: OutputDirectory) -> None:
    """Copy the files of `result` to their BIDS names, each with its sidecars."""
    for name, prefix, suffix in job.get_derivatives():
        if name not in summary["files"]:
            continue
        shutil.copyfile(result / name, output.stage_file(prefix + suffix))
        stem = prefix + suffix.partition(".")[0]
        sidecar = json.dumps(_build_sidecar(job, suffix, summary), indent=2)
        output.stage_file(f"{stem}.json").write_text(sidecar + "\n")
        if stem.endswith("_dseg"):  # Without this table, BIDS reads the labels as tissue classes.
            names = enumerate(["Background", *job.spec.get_label_names(summary["measures"])])
            rows = [{"index": index, "name": label} for index, label in names]
            write_table(rows, output.stage_file(f"{stem}.tsv"))


def _build_sidecar(job: Job, suffix: str, summary: Summary) -> dict[str, object]:
    is_in_template = suffix.startswith(f"space-{MNI_SPACE}_") or f"_to-{MNI_SPACE}_" in suffix
    is_scan = suffix.endswith(("_T1w.nii.gz", "_FLAIR.nii.gz"))
    return {
        "Sources": [source.uri for source in job.sources],
        **({} if is_in_template else {"SpatialReference": job.spatial_reference}),
        **({"SkullStripped": summary["measures"]["skull_stripped"]} if is_scan else {}),
        **({"Type": "Brain"} if suffix.endswith("_mask.nii.gz") else {}),
        "Verdict": summary["verdict"],
        "Reasons": summary["reasons"],
        "Settings": summary["settings"],
    }


def _read_outcomes(settings: BidsSettings, subject: str) -> Iterator[RunOutcome]:
    """Yield the subject's recorded outcomes, and then `missing` for each job without a record."""
    recorded = set()
    for path in sorted((settings.out / RESULTS_DIRECTORY / subject).glob("sub-*.json")):
        if record := read_summary(path.parent, path.name):
            recorded.add(path.stem)
            with wrap_read_errors(path, "a record of a run"):
                outcome = RunOutcome(**record["outcome"])
            yield outcome
    for job in plan_jobs(subject, settings):
        if job.name not in recorded:
            yield RunOutcome(
                job.name, job.workflow, "missing", ["The job has not been run to completion."]
            )
