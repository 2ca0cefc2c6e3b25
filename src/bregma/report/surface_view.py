"""Orthographic rendering of a mesh with diffuse shading."""

import numpy as np

from bregma.compute import Array, kernel
from bregma.geometry import Mesh
from bregma.geometry.meshes.shape import compute_vertex_normals

# Each view's rightward and upward directions in RAS.
VIEW_AXES = {
    "left": ((0, -1, 0), (0, 0, 1)),
    "right": ((0, 1, 0), (0, 0, 1)),
    "above": ((1, 0, 0), (0, 1, 0)),
    "below": ((-1, 0, 0), (0, 1, 0)),
}
_AMBIENT_LIGHT, _DIFFUSE_LIGHT = 0.25, 0.75
_MARGIN_PIXELS = 4


def render_surface(mesh: Mesh, colours: Array, view: str, pixels_per_mm: float = 3.0) -> Array:
    """Render (n, 3) vertex `colours` in 0-255 from `view`, as (height, width, 3) RGB on black."""
    right, up = np.array(VIEW_AXES[view])
    view_normal = np.cross(right, up)
    screen_vertices = mesh.vertices @ np.stack([-up, right, view_normal], axis=1) * pixels_per_mm
    screen_vertices -= screen_vertices.min(axis=0) - _MARGIN_PIXELS
    light = _AMBIENT_LIGHT + _DIFFUSE_LIGHT * np.abs(compute_vertex_normals(mesh) @ view_normal)
    pixels = np.zeros(
        (*(screen_vertices.max(axis=0)[:2] + (_MARGIN_PIXELS + 1)).astype(int), 3), np.uint8
    )
    _rasterise_faces(
        screen_vertices, mesh.faces, colours * light[:, None], np.zeros(pixels.shape[:2]), pixels
    )
    return pixels


@kernel
def _rasterise_faces(
    vertices: Array, faces: Array, colours: Array, z_buffer: Array, pixels: Array
) -> None:
    """Rasterise triangles into `pixels` with a z-buffer and barycentric colour interpolation."""
    for face in range(len(faces)):
        a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
        ya, yb, yc = vertices[a, 0], vertices[b, 0], vertices[c, 0]
        xa, xb, xc = vertices[a, 1], vertices[b, 1], vertices[c, 1]
        area = (yb - ya) * (xc - xa) - (xb - xa) * (yc - ya)
        for y in range(int(min(ya, yb, yc)), int(max(ya, yb, yc)) + 1):
            for x in range(int(min(xa, xb, xc)), int(max(xa, xb, xc)) + 1):
                u = ((y - ya) * (xc - xa) - (x - xa) * (yc - ya)) / area
                v = ((yb - ya) * (x - xa) - (xb - xa) * (y - ya)) / area
                w = 1 - u - v
                z = w * vertices[a, 2] + u * vertices[b, 2] + v * vertices[c, 2]
                if u >= 0 and v >= 0 and w >= 0 and z > z_buffer[y, x]:
                    z_buffer[y, x] = z
                    for channel in range(3):
                        pixels[y, x, channel] = (
                            w * colours[a, channel]
                            + u * colours[b, channel]
                            + v * colours[c, channel]
                        )
