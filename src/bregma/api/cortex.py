"""The public functions that make or take a cortical reconstruction."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from bregma.api.call import Call
from bregma.api.types import ImageLike
from bregma.commands.cortex import commit_cortex
from bregma.cortex import atlas_file, freesurfer_subject
from bregma.cortex.parcellation import SurfaceAtlas
from bregma.cortex.reconstruction import Cortex
from bregma.cortex.surface_files import find_surfaces, read_surfaces
from bregma.datasets.ages import read_age
from bregma.geometry import Mesh, Volume
from bregma.io.conversion import (
    convert_to_path,
    convert_to_volume,
    create_type_error,
    is_path,
    require_type,
)
from bregma.io.files import AnyPath
from bregma.report.cortex import draw_cortex_overview
from bregma.workflows import cortex as workflow
from bregma.workflows.cortex import Surfaces


def reconstruct_cortex(
    t1: ImageLike,
    surfaces: Surfaces | AnyPath | None = None,
    *,
    brain_mask: ImageLike | None = None,
    exclude: ImageLike | None = None,
) -> Cortex:
    """Reconstruct the white and pial surfaces of a T1, and register them to fsaverage.

    Args:
        t1: A whole-head or skull-stripped T1-weighted scan.
        surfaces: Existing (white, pial) meshes for "lh" and "rh", in the T1's world coordinates, to
            use instead of reconstructed ones, or a directory with such files.
        brain_mask: The brain, on any grid in the T1's space, to use instead of extracting it.
        exclude: A mask of a tumour or cavity, which stays out of the labels and the tables.

    Returns:
        The brain mask, tissue maps, hemispheres and verdict. If no surface can be reconstructed,
            `hemispheres` is empty and the verdict is `fail`.

    Raises:
        InputError: If no brain can be extracted from `t1`, or a mask doesn't fit it.
    """
    directory = convert_to_path(surfaces, "surfaces") if is_path(surfaces) else None
    call = create_cortex_call(directory)
    scan = call.read_image("t1", t1)
    files = find_surfaces(directory) if directory else {}
    meshes = read_surfaces(files, scan) if files else surfaces
    if not (meshes is None or isinstance(meshes, Mapping)):
        raise create_type_error(surfaces, "surfaces", "a directory, or meshes by side")
    for side, pair in (meshes or {}).items():
        for role, mesh in zip((f"{side}.white", f"{side}.pial"), pair, strict=True):
            call.add_input(role, require_type(mesh, "surfaces", Mesh), files.get(role))
    result = call.run_workflow(
        workflow.reconstruct_cortex,
        scan,
        meshes,
        brain_mask=call.read_mask("brain_mask", brain_mask),
        exclude=call.read_mask("exclude", exclude),
    )
    return bind_cortex(call, result, scan)


def create_cortex_call(surfaces: Path | None = None) -> Call:
    """Start a call with the settings of `cortex`."""
    return Call("cortex", {"surfaces": surfaces, "freesurfer": False})


def bind_cortex(call: Call, cortex: Cortex, scan: Volume) -> Cortex:
    """Return the reconstruction of `scan`, the input "t1" of `call`, with `save` and `plot`."""
    draw = partial(draw_cortex_overview, cortex)
    return call.bind_result(cortex, draw, commit_cortex, scan, read_input_age(call))


def read_input_age(call: Call) -> float | None:
    """Return the age in the DICOM header or the BIDS dataset of the input "t1", if any."""
    return read_age(path) if (path := call.get_path("t1")) else None


def inherit_scan(call: Call, cortex: Cortex, role: str, prefix: str = "") -> Volume:
    """Record the T1 of `cortex` as the input `role`, or else its preprocessed image."""
    scans = call.inherit_inputs(cortex, prefix, t1=role)
    return scans.get(role) or call.add_input(role, cortex.brain.image)


def read_atlas(*paths: AnyPath) -> SurfaceAtlas:
    """Read an atlas on fsaverage3 to fsaverage, for `Cortex.parcellate`.

    Args:
        paths: The .annot or .label.gii files of both hemispheres, in any order. With one path,
            the other file is found by exchanging lh and rh, L and R, or left and right in its name.

    Returns:
        The labels of "lh" and "rh".

    Raises:
        InputError: If a file is missing or not on fsaverage, or its hemisphere is unknown or
            contradicts its contents.
    """
    return atlas_file.read_atlas(*(convert_to_path(path, "paths") for path in paths))


def write_freesurfer_subject(cortex: Cortex, t1: ImageLike, subject_directory: AnyPath) -> None:
    """Write a reconstruction as a FreeSurfer subject.

    Args:
        cortex: The result of `reconstruct_cortex(t1)`.
        t1: The scan, which is stored as mri/T1.mgz.
        subject_directory: The directory to create.

    Raises:
        InputError: If `cortex` has no surfaces, or `subject_directory` already has contents.
    """
    freesurfer_subject.write_freesurfer_subject(
        require_type(cortex, "cortex", Cortex),
        convert_to_volume(t1, "t1"),
        convert_to_path(subject_directory, "subject_directory"),
    )
