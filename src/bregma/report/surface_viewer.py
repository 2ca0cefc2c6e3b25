"""Cortical surfaces and their overlays, encoded for NiiVue's 3D view."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bregma.compute import Array
from bregma.cortex.parcellation import Parcellation
from bregma.cortex.reconstruction import Cortex
from bregma.geometry.meshes.sphere import get_icosphere
from bregma.report.blocks import LegendEntry, SurfaceOverlay, SurfaceViewer
from bregma.report.layers import Colour
from bregma.report.pictures import apply_colour_map

# 40,962 vertices a side fit 16-bit indices, and make the size the same for any input mesh.
_DISPLAY_LEVEL = 6
_COORDINATE_STEP_MM = 0.02
_NEUTRAL_COLOUR: Colour = (150, 150, 150)


@dataclass(frozen=True)
class ScalarMap:
    """Each hemisphere's vertex values. With `hide_low`, those under `limits[0]` stay grey."""

    name: str
    values: Sequence[Array]
    limits: tuple[float, float]
    colours: Sequence[Colour]
    unit: str = ""
    hide_low: bool = False


def build_surface_viewer(
    cortex: Cortex, maps: Sequence[ScalarMap], parcellations: Sequence[Parcellation]
) -> SurfaceViewer:
    """Return the pial and inflated surfaces, upright, with `maps` and the regions as overlays.

    The block takes 2 MB, and 0.2 MB for each overlay.
    """
    sphere = get_icosphere(_DISPLAY_LEVEL).mesh
    coordinates = [
        hemisphere.locate_sphere_points(sphere.vertices) for hemisphere in cortex.hemispheres
    ]
    rows = np.arange(len(sphere.vertices))
    closest = [
        barycentric.corners[rows, barycentric.weights.argmax(axis=1)] for barycentric in coordinates
    ]

    def select_closest(values: Sequence[Array]) -> Array:
        return np.stack([side[indices] for side, indices in zip(values, closest, strict=True)])

    u, _, vt = np.linalg.svd(cortex.brain.to_template.linear.matrix[:3, :3])
    surfaces = {}
    pial_surfaces = [hemisphere.pial for hemisphere in cortex.hemispheres]
    for name, meshes in {"pial": pial_surfaces, "inflated": cortex.inflated_surfaces}.items():
        vertices = np.stack(
            [
                barycentric.interpolate_values(mesh.vertices) @ (u @ vt).T
                for mesh, barycentric in zip(meshes, coordinates, strict=True)
            ]
        )
        vertices -= (vertices.min(axis=1, keepdims=True) + vertices.max(axis=1, keepdims=True)) / 2
        surfaces[name] = _encode_array(np.rint(vertices / _COORDINATE_STEP_MM), "<i2")

    in_cortex = select_closest([hemisphere.cortex for hemisphere in cortex.hemispheres])
    overlays = [_encode_scalar_map(item, select_closest(item.values), in_cortex) for item in maps]
    indices = select_closest([side.compute_region_indices() for side in parcellations])
    indices[1] += np.where(indices[1] > 0, len(parcellations[0].regions), 0)
    regions = [region for side in parcellations for region in side.regions.values()]
    colours = [_NEUTRAL_COLOUR, *(region.colour for region in regions)]
    names = ["", *(region.name for region in regions)]
    overlays.append(SurfaceOverlay("Regions", None, colours, names, _encode_array(indices, "<u2")))
    faces = _encode_array(sphere.faces, "<u2")
    return SurfaceViewer(surfaces, _COORDINATE_STEP_MM, faces, overlays)


def _encode_scalar_map(scalar_map: ScalarMap, values: Array, in_cortex: Array) -> SurfaceOverlay:
    (low, high), levels = scalar_map.limits, np.linspace(0, 1, 101)
    is_shown = in_cortex & np.isfinite(values) & ((values >= low) | (not scalar_map.hide_low))
    indices = np.where(is_shown, 1 + np.rint(100 * np.clip((values - low) / (high - low), 0, 1)), 0)
    colours = [
        _NEUTRAL_COLOUR,
        *map(tuple, apply_colour_map(levels, scalar_map.colours).astype(int).tolist()),
    ]
    texts = [f"{low + level * (high - low):.1f} {scalar_map.unit}".strip() for level in levels]
    texts[0], texts[-1] = f"≤ {texts[0]}", f"≥ {texts[-1]}"
    key = LegendEntry(f"{low:g} to {high:g} {scalar_map.unit}".strip(), scalar_map.colours)
    return SurfaceOverlay(
        scalar_map.name, key, colours, ["", *texts], _encode_array(indices, "<u2")
    )


def _encode_array(values: Array, dtype: str) -> str:
    return base64.b64encode(values.astype(dtype).tobytes()).decode()
