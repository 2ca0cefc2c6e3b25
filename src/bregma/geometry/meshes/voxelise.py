"""Conversion of a closed mesh to the fraction of each voxel that it encloses."""

import numpy as np

from bregma.compute import Array, kernel
from bregma.geometry import Grid, Mesh, Volume

_RAYS_PER_AXIS = 3
# Offsets in ray spacings, so that no ray passes exactly through a vertex or an edge.
_RAY_OFFSETS = (0.5 + 1.1e-4, 0.5 + 1.7e-4)


def voxelise_mesh(mesh: Mesh, grid: Grid) -> Volume:
    """Return the fraction of each voxel of `grid` that lies inside a closed, outward mesh."""
    vertices = np.asarray(grid.to_index(mesh.vertices), np.float64) + 0.5
    out, box = np.zeros(grid.shape, np.float32), grid.get_box(vertices.min(0) - 1, vertices.max(0))
    vertices -= [axis.start for axis in box]
    vertices[:, :2] = vertices[:, :2] * _RAYS_PER_AXIS - _RAY_OFFSETS
    increments = np.zeros(np.add(out[box].shape, (0, 0, 2)), np.float32)
    _accumulate_ray_crossings(vertices, mesh.faces, increments, _RAYS_PER_AXIS)
    handedness = np.sign(np.linalg.det(grid.affine[:3, :3]))
    fractions = increments[..., :-2].cumsum(axis=2) * np.float32(handedness / _RAYS_PER_AXIS**2)
    out[box] = np.clip(fractions, 0, 1).round(4)
    return Volume(out, grid)


@kernel
def _accumulate_ray_crossings(
    vertices: Array, faces: Array, increments: Array, rays_per_axis: int
) -> None:
    """Add the change in winding number where each ray along the last axis crosses a face."""
    ray_count_x = increments.shape[0] * rays_per_axis
    ray_count_y = increments.shape[1] * rays_per_axis
    for face in faces:
        ax, ay, az = vertices[face[0]]
        bx, by, bz = vertices[face[1]]
        cx, cy, cz = vertices[face[2]]
        area = (bx - ax) * (cy - ay) - (by - ay) * (cx - ax)
        if area == 0:
            continue
        winding = -1.0 if area > 0 else 1.0
        for x in range(max(int(min(ax, bx, cx)), 0), min(int(max(ax, bx, cx)) + 1, ray_count_x)):
            for y in range(
                max(int(min(ay, by, cy)), 0), min(int(max(ay, by, cy)) + 1, ray_count_y)
            ):
                weight_b = ((x - ax) * (cy - ay) - (y - ay) * (cx - ax)) / area
                weight_c = ((bx - ax) * (y - ay) - (by - ay) * (x - ax)) / area
                if weight_b < 0 or weight_c < 0 or weight_b + weight_c > 1:
                    continue
                z = az + weight_b * (bz - az) + weight_c * (cz - az)
                z = min(max(z, 0.0), increments.shape[2] - 2.0)
                column, index = increments[x // rays_per_axis, y // rays_per_axis], int(z)
                column[index] += winding * (index + 1 - z)
                column[index + 1] += winding * (z - index)
