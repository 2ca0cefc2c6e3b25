"""Binary STL and legacy VTK meshes, in LPS and with the header tag that 3D Slicer reads."""

import numpy as np

from bregma.geometry import Mesh
from bregma.io.provenance import mark_description

# A rotation by 180 degrees, so faces keep their winding.
_RAS_TO_LPS = np.array([-1, -1, 1])
_STL_FACE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attributes", "<u2")])


def encode_stl(mesh: Mesh) -> bytes:
    """Return the contents of a binary STL file."""
    from bregma.geometry.meshes.shape import normalise_vectors  # Its kernels slow start-up.

    corners = (mesh.vertices * _RAS_TO_LPS)[mesh.faces]
    records = np.zeros(len(corners), _STL_FACE)
    records["corners"] = corners
    records["normal"] = normalise_vectors(
        np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    )
    header = _format_header(mesh).ljust(80)
    return header + len(records).to_bytes(4, "little") + records.tobytes()


def encode_vtk(mesh: Mesh) -> bytes:
    """Return the contents of a binary VTK polydata file."""
    polygons = np.insert(mesh.faces, 0, 3, axis=1)
    return b"\n".join(
        [
            b"# vtk DataFile Version 4.2",
            _format_header(mesh),
            b"BINARY\nDATASET POLYDATA",
            b"POINTS %d float" % len(mesh.vertices),
            (mesh.vertices * _RAS_TO_LPS).astype(">f4").tobytes(),
            b"POLYGONS %d %d" % (len(polygons), polygons.size),
            polygons.astype(">i4").tobytes(),
            b"",
        ]
    )


def _format_header(mesh: Mesh) -> bytes:
    return mark_description("Bregma output. SPACE=LPS", mesh.provenance).encode()


MESH_ENCODERS = {".stl": encode_stl, ".vtk": encode_vtk}
