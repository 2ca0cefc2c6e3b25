"""`bregma norms`: build a normative model from the T1s of healthy controls."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

import bregma
from bregma.datasets.ages import read_age
from bregma.errors import InputError
from bregma.execution.parallel import IN_PROCESS, Workers, map_as_completed, record_error
from bregma.fcd.classifier_file import compute_network_hash, load_bundled_classifier
from bregma.fcd.extraction import extract_features
from bregma.fcd.norms import MIN_CONTROL_COUNT, Norms
from bregma.fcd.norms_file import NORMS_VERSION, read_features, write_features, write_norms
from bregma.io.files import (
    check_not_an_input,
    check_writable,
    create_suffix_error,
    has_suffix,
    write_atomically,
)
from bregma.io.images import compute_input_sha256, read_image
from bregma.progress import log
from bregma.workflows.cortex import reconstruct_cortex
from bregma.workflows.fcd import register_flair
from bregma.workflows.norms import build_norms


@dataclass(frozen=True)
class Control:
    """A control's scans and its feature cache file, which is named by their hashes."""

    t1: Path
    flair: Path | None
    hashes: tuple[str, ...]
    record: Path

    @classmethod
    def from_paths(cls, t1: Path, flair: Path | None, cache_directory: Path) -> "Control":
        """Hash the scans, and name their cache file in `cache_directory`."""
        hashes = [_hash_input(path) for path in (t1, flair) if path]
        versions = (bregma.__version__, compute_network_hash(), f"{NORMS_VERSION}.npz")
        name = "-".join([*(digest[:20] for digest in hashes), *versions])
        return cls(
            t1.absolute(),
            flair and flair.absolute(),
            tuple(hashes),
            cache_directory.absolute() / name,
        )


def get_cache_directory(out: Path) -> Path:
    """Return the directory of cached features, from which an interrupted run resumes."""
    return out.with_name(f"{out.name}.records")


def run_norms(
    t1s: Sequence[Path],
    out: Path,
    *,
    flairs: Sequence[Path] = (),
    ages: tuple[float, float] | None = None,
    workers: Workers = IN_PROCESS,
) -> Norms:
    """Build norms. An unusable control is excluded, with the reason in `sources`.

    `sources` follows the order of `t1s`. Each control's age is read from DICOM or BIDS, and
    `ages` replaces their range.
    """
    if len(t1s) < MIN_CONTROL_COUNT:
        raise InputError(f"norms need at least {MIN_CONTROL_COUNT} controls, received {len(t1s)}")
    if flairs and len(flairs) != len(t1s):
        raise InputError(f"expected a FLAIR for each of the {len(t1s)} T1s, received {len(flairs)}")
    if ages and not 0 <= ages[0] <= ages[1]:
        raise InputError(f"expected the youngest age and then the oldest, received {ages}")
    if not has_suffix(out, [".npz"]):  # Otherwise a glob after -o could overwrite a control.
        raise InputError(f"{out}: {create_suffix_error(['.npz'])}")
    check_writable(out)
    check_not_an_input(out, [*t1s, *flairs])
    pairs = zip_longest(t1s, flairs)
    controls = [Control.from_paths(t1, flair, get_cache_directory(out)) for t1, flair in pairs]

    first_index_by_hash = {
        control.hashes[0]: index for index, control in reversed(list(enumerate(controls)))
    }
    unique_indices, exclusion_reasons = (
        sorted(first_index_by_hash.values()),
        dict.fromkeys(range(len(controls)), "It was given twice."),
    )
    for index, outcome in map_as_completed(
        _cache_control_features, [controls[index] for index in unique_indices], workers
    ):
        control = controls[unique_indices[index]]
        if isinstance(outcome, Exception):
            paths = {"t1": control.t1, "flair": control.flair, "record": control.record}
            outcome = record_error(_get_role(unique_indices[index]), outcome, paths)
        else:
            log.info("%s: %s", _get_role(unique_indices[index]), outcome or "measured")
        exclusion_reasons[unique_indices[index]] = outcome
    usable = [control for index, control in enumerate(controls) if not exclusion_reasons[index]]
    if len(usable) < MIN_CONTROL_COUNT:
        reasons = "".join(
            f"\n  {controls[index].t1}: {reason}"
            for index, reason in exclusion_reasons.items()
            if reason
        )
        raise InputError(
            f"norms need {MIN_CONTROL_COUNT} usable controls, but these were set aside:{reasons}"
        )

    calibrating = _select_calibration_controls(usable)
    sources = [
        {
            "t1": _get_role(index),
            "sha256": control.hashes,
            "set_aside": exclusion_reasons[index] or None,
            "calibrates": not exclusion_reasons[index] and calibrating[control],
        }
        for index, control in enumerate(controls)
    ]
    control_ages = [read_age(control.t1) for control in usable]
    norms = build_norms(
        lambda: (read_features(control.record) for control in usable),
        calibrating=list(calibrating.values()),
        ages=control_ages,
    )
    norms = replace(norms, sources=sources, ages=ages or _get_age_range(control_ages))
    write_norms(norms, out)
    return norms


def _get_role(index: int) -> str:
    return f"control_{index + 1}"


def _get_age_range(control_ages: Sequence[float | None]) -> tuple[float, float] | None:
    """Return the range of the known ages, which the controls cover at least."""
    ages = [age for age in control_ages if age is not None]
    return (min(ages), max(ages)) if ages else None


def _hash_input(path: Path) -> str:
    """Return the hash of a scan or, if it is unreadable, of its path."""
    return compute_input_sha256(path) or hashlib.sha256(bytes(path.absolute())).hexdigest()


def _select_calibration_controls(controls: Sequence[Control]) -> dict[Control, bool]:
    """Return whether each control calibrates the detection threshold.

    The classifier has fewer false positives on its training scans, so these are excluded if enough
    other controls remain.
    """
    training_hashes = load_bundled_classifier().scan_hashes
    is_held_out = {control: control.hashes[0] not in training_hashes for control in controls}
    if sum(is_held_out.values()) >= MIN_CONTROL_COUNT:
        return is_held_out
    log.warning(
        "The network learnt from these controls, so new scans may get more marks than they."
    )
    return dict.fromkeys(controls, True)


def _cache_control_features(control: Control) -> str:
    """Cache the features of `control`, and return the reason for its exclusion or else ""."""
    exclusion_path = control.record.with_suffix(".txt")
    if control.record.exists():
        return ""
    if exclusion_path.exists():
        return exclusion_path.read_text("utf-8")
    cortex, flair_intensities = reconstruct_cortex(read_image(control.t1)), None
    verdict = cortex.verdict
    if control.flair and verdict.status == "pass":
        flair_intensities, _, verdict = register_flair(cortex, read_image(control.flair))
    if verdict.status == "pass":
        write_features(extract_features(cortex, flair_intensities), control.record)
        return ""
    with write_atomically(exclusion_path) as temporary_path:
        temporary_path.write_text(" ".join(verdict.reasons), "utf-8")
    return " ".join(verdict.reasons)
