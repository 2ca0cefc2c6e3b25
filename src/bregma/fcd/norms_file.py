"""Norms and cached subject features, as NumPy archives without pickles."""

import json
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

import bregma
from bregma.data import DATA_DIRECTORY
from bregma.errors import InputError
from bregma.fcd.age_model import AGE_FIELDS, AgeModel
from bregma.fcd.classifier_file import compute_network_hash
from bregma.fcd.features import SubjectFeatures
from bregma.fcd.norms import Norms
from bregma.fcd.scoring import METHODS
from bregma.io.files import AnyPath, wrap_read_errors, write_atomically

DEFAULT_NORMS = DATA_DIRECTORY / "norms.npz"
NORMS_FORMAT, NORMS_VERSION = "bregma-norms", 2
_PROFILE_STEPS_PER_UNIT = 256  # Quantised profiles take a third less space.


def write_norms(norms: Norms, path: AnyPath) -> None:
    """Write `norms` atomically, with means and standard deviations as float16."""
    header = {
        "format": NORMS_FORMAT,
        "format_version": NORMS_VERSION,
        "bregma": bregma.__version__,
        "network": compute_network_hash(),
        "ages": norms.ages,
        "mean_age": norms.age_model and norms.age_model.mean_years,
        "sources": norms.sources,
    }
    arrays = {
        f"{statistic}_{name}": values.astype(np.float16)
        for statistic in ("mean", "sd")
        for name, values in vars(getattr(norms, statistic)).items()
    }
    for name in ("mean_profiles", "sd_profiles"):
        arrays[name] = np.round(arrays[name] * _PROFILE_STEPS_PER_UNIT) / _PROFILE_STEPS_PER_UNIT
    slopes = norms.age_model.slopes if norms.age_model else {}
    arrays |= {f"slope_{name}": values.astype(np.float16) for name, values in slopes.items()}
    arrays |= {f"healthy_{method}": values for method, values in norms.control_strengths.items()}
    _write_archive(arrays | {"header": np.array(json.dumps(header))}, path)


def read_norms(path: AnyPath = DEFAULT_NORMS) -> Norms:
    """Read a normative model for `detect_dysplasia`.

    Args:
        path: A norms file. The default is the one bundled with Bregma.

    Returns:
        The controls' feature statistics and calibration strengths. Norms from an earlier network
            are migrated, which `Norms.is_migrated` records.

    Raises:
        InputError: If the file is unreadable, or has an unknown format version.
    """
    norms, network_hash = _read_archive(path)
    return norms if network_hash == compute_network_hash() else _migrate_norms(norms)


def _read_archive(path: AnyPath) -> tuple[Norms, str]:
    """Return the norms of format 1 or 2 as they are stored, and their network's hash."""
    with wrap_read_errors(path, "norms"), np.load(path) as stored:
        header = json.loads(stored["header"].item())
        if header["format"] != NORMS_FORMAT or header["format_version"] not in (1, NORMS_VERSION):
            raise InputError(
                f"expected norms of format version 1 or {NORMS_VERSION}, "
                f"received {header['format_version']}. Build them again"
            )
        age_model = None
        if header.get("mean_age") is not None:
            slopes = {name: stored[f"slope_{name}"].astype(np.float32) for name in AGE_FIELDS}
            age_model = AgeModel(float(header["mean_age"]), slopes)
        norms = Norms(
            _parse_features(stored, "mean_"),
            _parse_features(stored, "sd_"),
            {method: stored[f"healthy_{method}"] for method in METHODS},
            header["sources"],
            tuple(header["ages"]) if header["ages"] else None,
            age_model,
        )
        return norms, header["network"]


def _migrate_norms(norms: Norms) -> Norms:
    """Replace what another network measured with the bundled norms' values.

    The other features are standardised within each subject, so they remain comparable.
    """
    bundled = _read_archive(DEFAULT_NORMS)[0]
    return replace(
        norms,
        mean=replace(norms.mean, pattern=bundled.mean.pattern),
        sd=replace(norms.sd, pattern=bundled.sd.pattern),
        control_strengths=norms.control_strengths
        | {"inflation": bundled.control_strengths["inflation"]},
        age_model=None,
        is_migrated=True,
    )


def write_features(features: SubjectFeatures, path: Path) -> None:
    """Cache one control's `features`, so that building norms can resume."""
    _write_archive(vars(features), path)


def read_features(path: Path) -> SubjectFeatures:
    """Read a file that `write_features` wrote."""
    with wrap_read_errors(path, "a control's features"), np.load(path) as stored:
        return _parse_features(stored, "")


def _parse_features(stored: Any, prefix: str) -> SubjectFeatures:
    return SubjectFeatures(
        *(stored[prefix + field.name].astype(np.float32) for field in fields(SubjectFeatures))
    )


def _write_archive(arrays: dict[str, Any], path: AnyPath) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as stream:
        np.savez_compressed(stream, **arrays)
