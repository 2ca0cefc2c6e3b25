"""Landmarks and triangle meshes."""

from dataclasses import dataclass, field, replace

import numpy as np

from bregma.compute import Array
from bregma.errors import InputError
from bregma.geometry.transform import Transform
from bregma.provenance import NO_PROVENANCE, HasProvenance, Provenance


def _validate_points(points: Array) -> Array:
    """Return `points` as contiguous float64, or raise InputError unless finite and (n, 3)."""
    validated = np.ascontiguousarray(points, dtype=np.float64)
    if validated.ndim != 2 or validated.shape[1] != 3:
        raise InputError(f"expected points of shape (n, 3), received {validated.shape}")
    if not np.isfinite(validated).all():
        raise InputError(
            f"{np.count_nonzero(~np.isfinite(validated))} of the points' coordinates are not finite"
        )
    return validated


@dataclass(frozen=True, eq=False)
class Points(HasProvenance):
    """A set of landmarks.

    Attributes:
        coordinates: The (n, 3) positions in RAS mm.
        names: One name per point. The default is an empty string for each.
        provenance: How the points were produced.

    Raises:
        InputError: If `coordinates` is not a finite (n, 3) array, or `names` has another length.
    """

    coordinates: Array
    names: tuple[str, ...] = ()
    provenance: Provenance = NO_PROVENANCE

    def __post_init__(self) -> None:
        object.__setattr__(self, "coordinates", _validate_points(self.coordinates))
        object.__setattr__(self, "names", tuple(self.names) or ("",) * len(self))
        if len(self.names) != len(self):
            raise InputError(f"expected {len(self)} names, received {len(self.names)}")

    def __len__(self) -> int:
        return len(self.coordinates)

    def apply_transform(self, transform: Transform) -> "Points":
        """Map the points from the fixed space to the moving space.

        Args:
            transform: The transform to evaluate at each point.

        Returns:
            The points `transform(p)`, with the same names and the merged provenance.
        """
        transformed = replace(self, coordinates=transform(self.coordinates))
        return transformed.inherit_provenance(transform.provenance)


@dataclass(frozen=True, eq=False)
class Mesh(HasProvenance):
    """A triangle mesh.

    Attributes:
        vertices: The (n, 3) positions in RAS mm.
        faces: The (m, 3) vertex indices, wound anticlockwise when seen from outside.
        provenance: How the mesh was produced.

    Raises:
        InputError: If `vertices` is not a finite (n, 3) array, or `faces` is empty, is not (m, 3)
            or has an index out of range.
    """

    vertices: Array
    faces: Array
    provenance: Provenance = field(default=NO_PROVENANCE, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "vertices", _validate_points(self.vertices))
        object.__setattr__(self, "faces", np.ascontiguousarray(self.faces, dtype=np.int32))
        if self.faces.ndim != 2 or self.faces.shape[1] != 3 or not len(self.faces):
            raise InputError(f"expected faces of shape (m, 3), received {self.faces.shape}")
        if self.faces.min() < 0 or self.faces.max() >= len(self.vertices):
            raise InputError(
                f"expected faces with vertex indices from 0 to {len(self.vertices) - 1}, "
                f"received {self.faces.min()} to {self.faces.max()}"
            )

    def apply_transform(self, transform: Transform) -> "Mesh":
        """Map the vertices from the fixed space to the moving space.

        Args:
            transform: The transform to evaluate at each vertex.

        Returns:
            The transformed mesh. A reflection reverses the winding, so that normals stay outward.
        """
        faces = self.faces[:, ::-1] if transform.linear.is_reflection else self.faces
        transformed = replace(self, vertices=transform(self.vertices), faces=faces)
        return transformed.inherit_provenance(transform.provenance)
