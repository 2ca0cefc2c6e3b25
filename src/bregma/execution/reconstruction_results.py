"""Save a reconstruction in a result directory, and resume from such a directory."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from bregma.cortex.reconstruction_file import (
    StoredReconstruction,
    read_reconstruction,
    write_reconstruction,
)
from bregma.errors import InputError
from bregma.execution.run_context import RunContext
from bregma.io.files import compute_sha256, wrap_read_errors
from bregma.io.summary import SUMMARY_FILE_NAME, read_summary
from bregma.preprocessing.template import load_mni_template
from bregma.progress import track_stage
from bregma.verdict import Verdict
from bregma.workflows.inputs import add_findings

RECONSTRUCTION_FILE_NAME = "reconstruction.npz.gz"
_MNI_FIELD_SPACING_MM = 2.0  # The field is smooth, and inverting it at 1 mm takes seconds.


def save_reconstruction(run: RunContext, stored: StoredReconstruction) -> None:
    """Save the surfaces, their measures, the transform to MNI152 and the file to resume from."""

    run.save_with_provenance(RECONSTRUCTION_FILE_NAME, partial(write_reconstruction, stored))
    # As in `normalise`, the template is the fixed image.
    to_template = stored.cortex.brain.to_template
    mni_grid = load_mni_template().grid.with_spacing(_MNI_FIELD_SPACING_MM)
    run.save("mni_transform.nii.gz", to_template.inverse().to_warp(mni_grid))
    run.save("mni_inverse.nii.gz", to_template)
    for hemisphere in stored.cortex.hemispheres:
        for name in ("white", "pial", "sphere"):
            run.save(f"{hemisphere.side}.{name}.surf.gii", getattr(hemisphere, name))
        for name in ("thickness", "curvature", "depth", "cortex"):
            run.save(f"{hemisphere.side}.{name}.shape.gii", getattr(hemisphere, name))


def find_reconstruction(path: Path) -> Path | None:
    """Return the reconstruction file if `path` is a result of `cortex` or `fcd`, or else None.

    A result with a modified file is refused, since an edit to a surface would have no effect.
    """
    summary, file = read_summary(path), path / RECONSTRUCTION_FILE_NAME
    if summary is None or summary.get("command") not in ("cortex", "fcd"):
        if file.is_file():
            raise InputError(f"{path}: expected a finished result with a valid {SUMMARY_FILE_NAME}")
        return None
    if RECONSTRUCTION_FILE_NAME not in summary["files"] or not file.is_file():
        raise InputError(
            f"{path}: the result has no {RECONSTRUCTION_FILE_NAME}. Use the T1 as the input"
        )
    for name, expected_hash in summary["files"].items():
        if (path / name).is_file() and compute_sha256(path / name) != expected_hash:
            raise InputError(
                f"{path / name}: its SHA-256 differs from that in {SUMMARY_FILE_NAME}, so it has "
                "changed since Bregma wrote it. Use the T1 as the input"
            )
    return file


def load_reconstruction(path: Path) -> StoredReconstruction:
    """Read the file from `find_reconstruction`, with the verdict of its result."""
    with track_stage("Reading the reconstruction"):
        stored = read_reconstruction(path)
    verdict, summary = stored.cortex.verdict, read_summary(path.parent)
    # The verdict of `fcd` also covers the age and the FLAIR, which the new run replaces.
    if summary and summary["command"] == "cortex":
        with wrap_read_errors(path.parent / SUMMARY_FILE_NAME, "a summary"):
            verdict = add_findings(
                Verdict(summary["verdict"], tuple(summary["reasons"])), [verdict]
            )
    return replace(stored, cortex=replace(stored.cortex, verdict=verdict))
