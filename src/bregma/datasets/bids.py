"""Find anatomical scans in a BIDS dataset, and initialise a derivative dataset."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

import bregma
from bregma.errors import InputError
from bregma.io import nifti
from bregma.io.files import has_suffix, wrap_read_errors, write_atomically

RESULTS_DIRECTORY = "results"  # Complete output directories of the runs, outside the BIDS layout.
_BIDSIGNORE_PATTERNS = (
    RESULTS_DIRECTORY,
    "*.html",
    "group*.tsv",
    "*_xfm.*",
    "*_hemi-*",
    "*_clusters.*",
    "*_volumes.*",
)
# Heuristic, not fitted to data: the sorted extents of a field of view that holds an adult
# brain with a margin, the coverage that counts as equal to the best, and a 3D scan's slices.
_HEAD_EXTENTS_MM = (150.0, 170.0, 200.0)
_MIN_RELATIVE_COVERAGE = 0.9
_MAX_THIN_SLICE_MM = 2.0


@dataclass(frozen=True)
class BidsScan:
    """An image in a BIDS dataset, given by the dataset's root and the file's path."""

    dataset: Path
    path: Path

    @property
    def prefix(self) -> str:
        """The filename without its suffix, such as sub-01_ses-2_run-1."""
        return self.path.name.rpartition("_")[0]

    @property
    def relative_directory(self) -> str:
        """The directory relative to the dataset's root, such as sub-01/ses-2/anat."""
        return self.path.parent.relative_to(self.dataset).as_posix()

    @property
    def uri(self) -> str:
        """The BIDS URI by which a derivative's sidecar refers to this scan."""
        return f"bids:raw:{self.relative_directory}/{self.path.name}"

    def find_closest(self, candidates: Sequence["BidsScan"]) -> "BidsScan | None":
        """Return the scan in this session whose BIDS entities differ least from this scan's."""
        return min(self._get_peers(candidates), key=self._count_differences, default=None)

    def select_partner(self, candidates: Sequence["BidsScan"]) -> "BidsScan | None":
        """Return the best of `others` in this scan's session.

        Coverage of the head decides first, then thin slices, then the closest entities.
        """
        peers = self._get_peers(candidates)
        if len(peers) < 2:
            return next(iter(peers), None)
        geometry = {peer: _read_coverage_and_spacing(peer.path) for peer in peers}
        min_coverage = _MIN_RELATIVE_COVERAGE * max(coverage for coverage, _ in geometry.values())

        def get_rank(peer: BidsScan) -> tuple[float, ...]:
            coverage, spacing_mm = geometry[peer]
            defects = (coverage < min_coverage, spacing_mm > _MAX_THIN_SLICE_MM)
            return *defects, self._count_differences(peer), -coverage, spacing_mm

        return min(peers, key=get_rank)

    def _get_peers(self, candidates: Sequence["BidsScan"]) -> list["BidsScan"]:
        return [
            other for other in candidates if other.relative_directory == self.relative_directory
        ]

    def _count_differences(self, other: "BidsScan") -> int:
        return len(set(self.prefix.split("_")) ^ set(other.prefix.split("_")))


def _read_coverage_and_spacing(path: Path) -> tuple[float, float]:
    """Return the fraction of a head that the field of view spans, and the largest voxel side."""
    try:
        with wrap_read_errors(path, "an image"):
            header: Any = nibabel.load(path).header
            spacing = np.array(header.get_zooms()[:3], float)
            extents_mm = np.sort(spacing * header.get_data_shape()[:3])
            fractions = np.minimum(extents_mm / _HEAD_EXTENTS_MM, 1)
    except InputError:  # If the scan is selected all the same, its run reports the cause.
        return 0.0, inf
    return round(float(fractions.prod()), 2), round(float(spacing.max()), 2)


def find_subjects(dataset: Path, labels: Sequence[str] = ()) -> list[str]:
    """Return all subject directory names, or those of `labels` (the `sub-` prefix is optional)."""
    if not dataset.is_dir():
        raise InputError(f"{dataset}: expected the root directory of a BIDS dataset")
    available_subjects = sorted(path.name for path in dataset.glob("sub-*") if path.is_dir())
    if not available_subjects:
        raise InputError(f"{dataset}: expected a BIDS dataset, found no sub-* directory")
    requested_subjects = sorted({f"sub-{label.removeprefix('sub-')}" for label in labels})
    if missing_subjects := [name for name in requested_subjects if name not in available_subjects]:
        raise InputError(f"{dataset}: the dataset has no {', '.join(missing_subjects)}")
    return requested_subjects or available_subjects


def find_scans(
    dataset: Path, subject: str, suffix: str, sessions: Sequence[str] = ()
) -> list[BidsScan]:
    """Return the subject's magnitude images with `suffix`, in `sessions` or in all sessions."""
    requested_sessions = {f"ses-{label.removeprefix('ses-')}" for label in sessions}
    directories = [dataset / subject / "anat", *sorted((dataset / subject).glob("ses-*/anat"))]
    scans_by_stem = {
        path.name.partition(".")[0]: BidsScan(dataset, path)
        for directory in directories
        if not requested_sessions or directory.parent.name in requested_sessions
        for path in sorted(directory.glob(f"sub-*_{suffix}.*"))
        if has_suffix(path, nifti.SUFFIXES)
        and ("_part-" not in path.name or "_part-mag" in path.name)
    }
    return list(scans_by_stem.values())


def initialise_derivatives(output_directory: Path, dataset: Path) -> None:
    """Initialise `output_directory` as a derivative dataset, unless it contains another dataset."""
    path = output_directory / "dataset_description.json"
    if output_directory.resolve() == dataset.resolve() or (
        path.exists() and not _is_generated_by_bregma(path)
    ):
        raise InputError(
            f"{output_directory}: the directory contains another dataset. "
            "Choose a separate output directory"
        )
    description = {
        "Name": "Bregma",
        "BIDSVersion": "1.10.0",
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": "Bregma", "Version": bregma.__version__}],
        "DatasetLinks": {"raw": dataset.resolve().as_uri()},
    }
    if not path.exists():
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(description, indent=2) + "\n")
    ignore_file = output_directory / ".bidsignore"
    patterns = ignore_file.read_bytes().splitlines() if ignore_file.exists() else []
    if missing := [item for item in map(str.encode, _BIDSIGNORE_PATTERNS) if item not in patterns]:
        with write_atomically(ignore_file) as temporary_path:
            temporary_path.write_bytes(b"\n".join([*patterns, *missing, b""]))
    (output_directory / RESULTS_DIRECTORY).mkdir(exist_ok=True)


def _is_generated_by_bregma(description: Path) -> bool:
    with wrap_read_errors(description, "JSON"):
        generators = json.loads(description.read_bytes()).get("GeneratedBy", [])
        return any(generator.get("Name") == "Bregma" for generator in generators)
