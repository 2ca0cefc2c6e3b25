"""Measures of the reconstructed surfaces, and the verdict on them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bregma.cortex.hemisphere import Hemisphere
from bregma.cortex.spherical_mapping import load_folding_template, resample_to_icosphere
from bregma.cortex.surfaces import get_side_name
from bregma.geometry import sample_volume
from bregma.geometry.meshes.intersections import find_intersecting_faces
from bregma.geometry.meshes.shape import (
    compute_euler_characteristic,
    compute_vertex_areas,
    compute_vertex_normals,
)
from bregma.geometry.meshes.unflip import find_flipped_faces
from bregma.preprocessing.tissue_segmentation import Tissue
from bregma.verdict import Verdict

# The limits are heuristic, and lie well outside the values measured in healthy adults.
_MIN_BORDER_STEP = 0.3
_MAX_INTERSECTING_PERCENT = 0.1
_MIN_THICKNESS_MM = 1.7
_MAX_THICKNESS_MM = 3.6
_MIN_FOLDING_CORRELATION = 0.7
_MIN_AREA_RATIO = 0.88


@dataclass(frozen=True)
class SurfaceQuality:
    """The quality measures of one hemisphere's surfaces.

    `border_step` is the decrease of the tissue scale from 1 mm below to 1 mm above the white
    surface. `folding_correlation` compares sulcal depth with the template's. The registration
    maximises it, so only a low value is informative.
    """

    vertices: int
    euler_number: int
    intersecting_white_percent: float
    intersecting_pial_percent: float
    flipped_on_sphere: int
    area_cm2: float
    median_thickness_mm: float
    border_step: float
    folding_correlation: float


def measure_surface_quality(hemisphere: Hemisphere, tissue: Tissue) -> SurfaceQuality:
    """Measure one hemisphere's surfaces."""
    vertices, normals = (
        hemisphere.white.vertices[hemisphere.cortex],
        compute_vertex_normals(hemisphere.white)[hemisphere.cortex],
    )
    step = sample_volume(tissue.scale, vertices - normals) - sample_volume(
        tissue.scale, vertices + normals
    )
    depths = (
        resample_to_icosphere(hemisphere.sphere, hemisphere.depth),
        load_folding_template(hemisphere.side)[0][:, 0],
    )
    return SurfaceQuality(
        len(hemisphere.white.vertices),
        compute_euler_characteristic(hemisphere.white),
        100 * float(find_intersecting_faces(hemisphere.white).mean()),
        100 * float(find_intersecting_faces(hemisphere.pial).mean()),
        int(find_flipped_faces(hemisphere.sphere).sum()),
        float(compute_vertex_areas(hemisphere.white)[hemisphere.cortex].sum()) / 100,
        float(np.median(hemisphere.thickness[hemisphere.cortex])),
        float(np.median(step)),
        float(np.corrcoef(*depths)[0, 1]),
    )


def assess_surface_quality(
    hemispheres: Sequence[Hemisphere], qualities: Sequence[SurfaceQuality]
) -> Iterator[Verdict]:
    """Yield a verdict for each limit that the surfaces exceed, and then a passing one."""
    for hemisphere, quality in zip(hemispheres, qualities, strict=True):
        name = f"The {get_side_name(hemisphere.side)} hemisphere"
        if quality.border_step < _MIN_BORDER_STEP:
            yield Verdict.from_reason(
                "fail", f"{name}'s white surface doesn't lie on a grey-white border."
            )
        if quality.flipped_on_sphere:
            yield Verdict.from_reason(
                "review", f"{name} has {quality.flipped_on_sphere} flipped triangles on the sphere."
            )
        intersecting_percent = max(
            quality.intersecting_white_percent, quality.intersecting_pial_percent
        )
        if intersecting_percent >= _MAX_INTERSECTING_PERCENT:
            yield Verdict.from_reason(
                "review",
                f"{name}'s surfaces cut themselves at {intersecting_percent:.2f}% of faces.",
            )
        if not _MIN_THICKNESS_MM < quality.median_thickness_mm < _MAX_THICKNESS_MM:
            yield Verdict.from_reason(
                "review",
                f"{name}'s cortex is {quality.median_thickness_mm:.1f} mm thick, which is unusual.",
            )
        if quality.folding_correlation < _MIN_FOLDING_CORRELATION:
            yield Verdict.from_reason(
                "review",
                f"{name}'s folds match the template poorly "
                f"(correlation {quality.folding_correlation:.2f}).",
            )
    smaller, larger = sorted(quality.area_cm2 for quality in qualities)
    if smaller < _MIN_AREA_RATIO * larger:
        yield Verdict.from_reason(
            "review", f"The hemispheres' areas differ: {smaller:.0f} and {larger:.0f} square cm."
        )
    yield Verdict.from_reason(
        "pass", "Both hemispheres' surfaces follow the tissue, with a usual thickness and area."
    )
