"""Saving a sweep in its result directory, and reading it back for the next sweep."""

from pathlib import Path

from bregma.errors import InputError
from bregma.execution.run_context import RunContext
from bregma.io.files import compute_sha256
from bregma.io.images import compute_input_sha256, read_image
from bregma.io.summary import read_summary
from bregma.io.transforms import read_transform
from bregma.ultrasound.sweep_history import RegisteredSweep

SWEEP_FILE = "sweep/image.nii.gz"
_RANKS_FILE, _TRANSFORM_FILE = "sweep/peak_ranks.nii.gz", "transform.nii.gz"


def save_registered_sweep(run: RunContext, sweep: RegisteredSweep) -> None:
    """Save what `read_previous_result` needs besides the transform."""
    run.save(SWEEP_FILE, sweep.image)
    run.save(_RANKS_FILE, sweep.peak_ranks)


def read_previous_result(directory: Path, mri: Path) -> RegisteredSweep | None:
    """Return the sweep of the `intraop` result in `directory`, or None if its verdict is `fail`.

    A result that was made from another file than `mri`, or whose files have changed, is refused.
    """
    summary = read_summary(directory)
    if summary is None or summary.get("command") != "intraop":
        raise InputError(f"{directory}: expected the result directory of an earlier intraop run")
    try:
        previous_hash = summary["inputs"]["mri"]["sha256"]
    except (KeyError, TypeError) as error:
        raise InputError(f"{directory}: its summary is damaged, and names no MRI") from error
    # An unreadable MRI has no hash, and its reader reports the cause.
    if compute_input_sha256(mri) not in (previous_hash, None):
        raise InputError(
            f"{directory}: the previous result was made from another MRI than {mri}. "
            "It must be of the same patient and the same MRI file"
        )
    if summary.get("verdict") == "fail":
        return None
    if SWEEP_FILE not in summary["files"]:
        raise InputError(f"{directory}: the result has no {SWEEP_FILE}. Run its sweep again")
    for name in (SWEEP_FILE, _RANKS_FILE, _TRANSFORM_FILE):
        path = directory / name
        if not path.is_file() or compute_sha256(path) != summary["files"].get(name):
            raise InputError(f"{path}: the file is missing, or has changed since it was written")
    return RegisteredSweep(
        read_image(directory / SWEEP_FILE),
        read_image(directory / _RANKS_FILE),
        read_transform(directory / _TRANSFORM_FILE),
    )
