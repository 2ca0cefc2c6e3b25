"""Surfaces in GIFTI or FreeSurfer format, and per-vertex values in GIFTI."""

import re
import struct
import warnings
from base64 import b64decode, b64encode
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib
from nibabel.freesurfer import io as freesurfer
from nibabel.gifti import gifti

from bregma.compute import Array
from bregma.errors import InputError
from bregma.geometry import Affine, Grid, Mesh, Volume
from bregma.io import lta
from bregma.io.files import (
    AnyPath,
    create_suffix_error,
    has_suffix,
    wrap_read_errors,
    write_atomically,
)
from bregma.io.mesh_exports import MESH_ENCODERS
from bregma.io.provenance import METADATA_KEY, add_summary_verdict, format_record, parse_records
from bregma.measure.surface_fit import compute_boundary_consistency
from bregma.provenance import NO_PROVENANCE, Provenance
from bregma.types import SurfaceCoordinates

FREESURFER_SUFFIXES = (".white", ".pial", ".orig", ".smoothwm", ".inflated", ".sphere", ".surf")
_FREESURFER_MAGIC = b"\xff\xff\xfe"
_USE_REAL_RAS_TAG = struct.pack(">2i", 2, 1)
_NEGLIGIBLE_SHIFT_MM = 0.1  # Heuristic: well below a voxel.
# Set on one recon-all subject's white and pial surfaces, in position and shifted by c_ras.
_MIN_CONSISTENCY, _MIN_CONSISTENCY_MARGIN = 0.5, 0.2
_UNKNOWN_SPACE, _SCANNER_SPACE = 0, 1
# On this grid, FreeSurfer's surface RAS is scanner RAS.
_CONFORMED_GRID = Grid.from_centre(256, [[-1, 0, 0], [0, 0, 1], [0, -1, 0]], (0.5, -0.5, 0.5))
GIFTI_STRUCTURES = {"lh": "CortexLeft", "rh": "CortexRight"}


def is_mesh(path: AnyPath) -> bool:
    """Return whether a file is GIFTI, STL, VTK, or a FreeSurfer surface with any name."""
    if has_suffix(path, (".gii", *FREESURFER_SUFFIXES, *MESH_ENCODERS)):
        return True
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as stream:
        return stream.read(3) == _FREESURFER_MAGIC


def read_mesh(
    path: AnyPath, *, coordinates: SurfaceCoordinates | None = None, image: Volume | None = None
) -> Mesh:
    """Read a surface in scanner RAS. FreeSurfer's own coordinates are converted."""
    with wrap_read_errors(path, "a surface"):
        if has_suffix(path, MESH_ENCODERS):
            raise InputError("STL and VTK are output formats. Give a GIFTI or FreeSurfer surface")
        is_gifti = has_suffix(path, [".gii"])
        mesh = _read_gifti(path, coordinates, image) if is_gifti else _read_freesurfer(path)
        return mesh.inherit_provenance(add_summary_verdict(mesh.provenance, path))


def write_mesh(mesh: Mesh, path: AnyPath) -> None:
    """Write a surface atomically, with its provenance."""
    with write_atomically(path) as temporary_path:
        if temporary_path.suffix == ".gii":
            space = gifti.GiftiCoordSystem(_SCANNER_SPACE, _SCANNER_SPACE, np.eye(4))
            points = gifti.GiftiDataArray(
                mesh.vertices.astype(np.float32),
                "pointset",
                encoding="B64BIN",
                coordsys=space,
                meta=_format_hemisphere_metadata(temporary_path),
            )
            faces = gifti.GiftiDataArray(mesh.faces, "triangle", encoding="B64BIN")
            meta = gifti.GiftiMetaData(format_gifti_metadata(mesh.provenance))
            image = gifti.GiftiImage(darrays=[points, faces], meta=meta)
            temporary_path.write_bytes(_compress_arrays(image.to_bytes()))
        elif temporary_path.suffix in FREESURFER_SUFFIXES:
            write_freesurfer_surface(mesh, _CONFORMED_GRID, temporary_path)
        elif temporary_path.suffix in MESH_ENCODERS:
            temporary_path.write_bytes(MESH_ENCODERS[temporary_path.suffix](mesh))
        else:
            raise create_suffix_error((".gii", *FREESURFER_SUFFIXES, *MESH_ENCODERS))


def write_freesurfer_surface(mesh: Mesh, grid: Grid, path: Path) -> None:
    """Write `mesh`, whose vertices are already in the surface RAS of `grid`."""
    info = {"head": [2, 0, 20], "valid": "1", "filename": "none", **lta.compute_volume_info(grid)}
    stamp = f"created by bregma {format_record(mesh.provenance)}".rstrip()
    freesurfer.write_geometry(path, mesh.vertices, mesh.faces, stamp, info)


def write_vertex_values(
    values: Array, path: AnyPath, provenance: Provenance = NO_PROVENANCE
) -> None:
    """Write one value per vertex, such as thickness, as a .shape.gii file."""
    with write_atomically(path) as temporary_path:
        if temporary_path.suffix != ".gii":
            raise create_suffix_error([".shape.gii"])
        array = gifti.GiftiDataArray(np.asarray(values, np.float32), "shape")
        meta = gifti.GiftiMetaData(
            _format_hemisphere_metadata(temporary_path) | format_gifti_metadata(provenance)
        )
        image = gifti.GiftiImage(darrays=[array], meta=meta)
        temporary_path.write_bytes(image.to_bytes())


def parse_gifti(contents: bytes) -> Any:
    """Return the `GiftiImage` in `contents`."""
    if re.search(rb'Dimensionality="[^"]{2}', contents):  # nibabel would loop that many times.
        raise InputError("an array's number of dimensions is damaged")
    return gifti.GiftiImage.from_bytes(contents)


def format_gifti_metadata(provenance: Provenance) -> dict[str, str]:
    """Return the metadata entry that stores `provenance`, if there is any to store."""
    return {METADATA_KEY: record} if (record := format_record(provenance)) else {}


def _compress_arrays(xml: bytes) -> bytes:
    """Compress a GIFTI file's uncompressed arrays, several times faster than nibabel would."""

    def compress(match: re.Match[bytes]) -> bytes:
        return b"<Data>" + b64encode(isal_zlib.compress(b64decode(match[1])))

    xml = re.sub(rb"<Data>([^<]*)", compress, xml)
    return xml.replace(b'Encoding="Base64Binary"', b'Encoding="GZipBase64Binary"')


def _format_hemisphere_metadata(path: Path) -> dict[str, str]:
    structure = GIFTI_STRUCTURES.get(path.name.partition(".")[0])
    return {"AnatomicalStructurePrimary": structure} if structure else {}


def _read_gifti(path: AnyPath, coordinates: SurfaceCoordinates | None, scan: Volume | None) -> Mesh:
    contents = Path(path).read_bytes()
    image = parse_gifti(contents)
    points, faces = (image.get_arrays_from_intent(intent) for intent in ("pointset", "triangle"))
    if len(points) != 1 or len(faces) != 1:
        raise InputError("expected a surface: one array of vertices and one of triangles")
    space, meta = points[0].coordsys, points[0].meta
    mesh = Mesh(points[0].data, faces[0].data, provenance=parse_records(contents))
    if space.dataspace != _SCANNER_SPACE and space.xformspace == _SCANNER_SPACE:
        return mesh.apply_transform(Affine(space.xform))
    if space.dataspace == _UNKNOWN_SPACE and "VolGeomC_R" in meta and coordinates != "scanner":
        info = {f"{a.lower()}ras": [meta[f"VolGeom{a}_{b}"] for b in "RAS"] for a in "XYZC"}
        converted = mesh.apply_transform(_compute_surface_to_scanner(info))
        return converted if coordinates else _select_by_fit(mesh, converted, scan)
    return mesh


def _select_by_fit(stored: Mesh, converted: Mesh, image: Volume | None) -> Mesh:
    """Return the mesh that fits `image`. FreeSurfer 6.0 to 7.3 write one header for both."""
    shift = np.linalg.norm(converted.vertices - stored.vertices, axis=1).max()
    if shift <= _NEGLIGIBLE_SHIFT_MM:
        return converted
    advice = "Specify `coordinates='scanner'`, `coordinates='surface'` or the surface's image"
    if image is not None:
        scores = [compute_boundary_consistency(mesh, image) for mesh in (stored, converted)]
        if max(scores) >= max(_MIN_CONSISTENCY, min(scores) + _MIN_CONSISTENCY_MARGIN):
            return stored if scores[0] > scores[1] else converted
        advice = "The fit to the image is inconclusive. Convert the file with `coordinates` set"
    raise InputError(
        "the header does not state whether the vertices are in scanner RAS or FreeSurfer's surface "
        f"RAS, which differ by {shift:.1f} mm. {advice}"
    )


def _read_freesurfer(path: AnyPath) -> Mesh:
    with warnings.catch_warnings(action="ignore"):
        vertices, faces, info, stamp = freesurfer.read_geometry(
            path, read_metadata=True, read_stamp=True
        )
    with Path(path).open("rb") as stream:  # nibabel drops a footer that states scanner RAS.
        stamp_size = len(stream.readline() + stream.readline())
        stream.seek(stamp_size + 8 + 12 * (len(vertices) + len(faces)))
        if stream.read(8) == _USE_REAL_RAS_TAG:
            return Mesh(vertices, faces, provenance=parse_records(stamp))
    lta.check_volume_info(info)
    return Mesh(vertices, faces, provenance=parse_records(stamp)).apply_transform(
        _compute_surface_to_scanner(info)
    )


def _compute_surface_to_scanner(info: dict[str, Any]) -> Affine:
    """Return the map from surface RAS, which is centred on its volume and assumes LIA axes."""
    axes = np.array([info[key] for key in ("xras", "yras", "zras")], float).T
    return Affine.from_linear(
        (0, 0, 0), axes @ _CONFORMED_GRID.affine[:3, :3].T, np.array(info["cras"], float)
    )
