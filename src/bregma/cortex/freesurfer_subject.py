"""A reconstruction as a FreeSurfer subject directory, for nibabel, MNE-Python and Freeview."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from nibabel.freesurfer import io as freesurfer

from bregma.compute import Array
from bregma.cortex.label_files import write_surface_labels
from bregma.cortex.reconstruction import Cortex
from bregma.errors import InputError
from bregma.geometry import Grid, Mesh, Volume, resample, sample_volume
from bregma.geometry.meshes.shape import compute_vertex_areas
from bregma.io.files import AnyPath, write_atomically
from bregma.io.images import write_image
from bregma.io.meshes import write_freesurfer_surface
from bregma.provenance import Provenance

FileWriter = Callable[[Path, Provenance], object]

_CONFORMED_AXES = np.array([[-1, 0, 0], [0, 0, 1], [0, -1, 0]])
_WHITE_MATTER_INTENSITY = 110
# From FreeSurfer's CoordinateSystems page. talairach.xfm maps to MNI305.
_MNI305_TO_MNI152 = np.array(
    [
        [0.9975, -0.0073, 0.0176, -0.0429],
        [0.0146, 1.0009, -0.0024, 1.5496],
        [-0.0130, -0.0093, 0.9971, 1.1840],
        [0, 0, 0, 1],
    ]
)


def write_freesurfer_subject(cortex: Cortex, t1: Volume, subject_directory: AnyPath) -> None:
    """Write a reconstruction as a FreeSurfer subject."""
    directory = Path(subject_directory)
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"{directory}: expected a new or empty directory")
    for name, write in build_subject_writers(cortex, t1).items():
        write(directory / name, Provenance(cortex.verdict.status).merge(t1.provenance))


def build_subject_writers(cortex: Cortex, t1: Volume) -> dict[str, FileWriter]:
    """Return a writer for each file of the subject directory, by its relative path."""
    if not cortex.hemispheres:
        raise InputError("cortex has no surfaces, so there is no FreeSurfer subject to write")
    centre = np.rint(cortex.brain.image.grid.centre)
    grid = Grid.from_centre(256, _CONFORMED_AXES, centre - _CONFORMED_AXES.sum(axis=1) / 2)
    volumes = {
        "T1": _conform_image(t1, cortex, grid),
        "brain": _conform_image(cortex.brain.image, cortex, grid),
        "aparc+aseg": cortex.build_aparc_aseg(grid),
    }
    writers: dict[str, FileWriter] = {
        f"mri/{name}.mgz": partial(_write_volume, volume) for name, volume in volumes.items()
    }
    writers["mri/transforms/talairach.xfm"] = partial(_write_talairach, cortex)
    for hemisphere, parcellation, inflated in zip(
        cortex.hemispheres, cortex.parcellations, cortex.inflated_surfaces, strict=True
    ):
        side, faces = hemisphere.side, hemisphere.white.faces
        surfaces = {
            "white": hemisphere.white.vertices - centre,
            "pial": hemisphere.pial.vertices - centre,
            "midthickness": hemisphere.midthickness_vertices - centre,
            "inflated": inflated.vertices - inflated.vertices.mean(axis=0),
            "sphere": hemisphere.sphere.vertices,
            "sphere.reg": hemisphere.sphere.vertices,
        }
        for name, vertices in surfaces.items():
            writers[f"surf/{side}.{name}"] = partial(_write_surface, Mesh(vertices, faces), grid)
        measures = {
            "thickness": hemisphere.thickness,
            "curv": hemisphere.curvature,
            "sulc": hemisphere.depth,
            "area": compute_vertex_areas(hemisphere.white),
        }
        for name, values in measures.items():
            writers[f"surf/{side}.{name}"] = partial(_write_morphometry, values, len(faces))
        writers[f"label/{side}.aparc.annot"] = partial(write_surface_labels, parcellation, side)
        writers[f"label/{side}.cortex.label"] = partial(
            _write_label, hemisphere.cortex, surfaces["white"]
        )
    return writers


def _conform_image(image: Volume, cortex: Cortex, grid: Grid) -> Volume:
    """Resample `image` to FreeSurfer's grid and 8-bit intensity range."""
    scale = cortex.tissue.scale
    white_points = scale.grid.to_world(np.argwhere(scale.data > 1.9)[::10])
    background = np.nanpercentile(image.data[::3, ::3, ::3], 0.5)
    white = np.median(sample_volume(image, white_points)) - background
    scaled = image.with_data(
        image.subtract_level(background) * np.float32(_WHITE_MATTER_INTENSITY / white)
    )
    conformed = resample(scaled, onto=grid)
    return conformed.with_data(np.clip(np.rint(conformed.data), 0, 255).astype(np.uint8))


def _write_volume(volume: Volume, path: Path, provenance: Provenance) -> None:
    write_image(volume.inherit_provenance(provenance), path)


def _write_surface(mesh: Mesh, grid: Grid, path: Path, provenance: Provenance) -> None:
    with write_atomically(path) as temporary_path:
        write_freesurfer_surface(mesh.inherit_provenance(provenance), grid, temporary_path)


def _write_morphometry(values: Array, face_count: int, path: Path, _: Provenance) -> None:
    with write_atomically(path) as temporary_path:
        freesurfer.write_morph_data(temporary_path, values, face_count)


def _write_label(mask: Array, vertices: Array, path: Path, _: Provenance) -> None:
    rows = np.column_stack([np.flatnonzero(mask), vertices[mask], np.zeros(mask.sum())])
    with write_atomically(path) as temporary_path:
        header = f"#!ascii label, from subject bregma vox2ras=TkReg\n{len(rows)}"
        np.savetxt(temporary_path, rows, "%d %.3f %.3f %.3f %d", header=header, comments="")


def _write_talairach(cortex: Cortex, path: Path, _: Provenance) -> None:
    matrix = np.linalg.solve(_MNI305_TO_MNI152, cortex.brain.to_template.linear.matrix)
    rows = "\n".join(" ".join(f"{value:.6f}" for value in row) for row in matrix[:3])
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(
            f"MNI Transform File\n\nTransform_Type = Linear;\nLinear_Transform =\n{rows};\n"
        )
