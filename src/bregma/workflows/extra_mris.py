"""Alignment of further MRI contrasts with the MRI that `intraop` corrects."""

from collections.abc import Sequence
from dataclasses import replace

from bregma.errors import InputError
from bregma.geometry import Grid, Volume
from bregma.progress import track_stage


def name_extra_mri(index: int) -> str:
    """Return the role of an extra MRI in a summary and in messages."""
    return f"extra_mri_{index + 1}"


def align_extra_mris(mri: Volume, extra_mris: Sequence[Volume]) -> dict[int, Volume]:
    """Return, by index, each of `extra_mris` whose rigid registration to `mri` passes.

    Sequences of one session can lie 2 mm apart, so headers aren't trusted. Only the grids move,
    which leaves one interpolation for the registration to the sweep.
    """
    aligned = {}
    for index, extra in enumerate(extra_mris):
        from bregma.workflows.register import register_scans

        with track_stage("Aligning an extra MRI"):
            try:
                registration = register_scans(mri, extra)
            except InputError as error:
                raise InputError(f"{name_extra_mri(index)}: {error}") from error
        if registration.verdict.status == "pass":
            to_mri = registration.transform.linear.inverse().matrix
            aligned[index] = replace(extra, grid=Grid(extra.grid.shape, to_mri @ extra.grid.affine))
    return aligned
