"""The report of `register` and `check`."""

import numpy as np

from bregma.geometry import Affine, Transform, Volume
from bregma.geometry.morphology import compute_depth_map
from bregma.report.blocks import Highlight, Section
from bregma.report.layers import PALETTE, DeformationGrid, Edges, Outline, Scan
from bregma.report.page import Summary, render_page
from bregma.report.pictures import View, three_planes
from bregma.report.viewer import viewer


def render_registration_page(
    summary: Summary,
    fixed: Volume,
    moving: Volume,
    transform: Transform,
    lesion: Volume | None = None,
) -> str:
    """Render the alignment of `moving` with `fixed`, before and after `transform`."""
    background, before = Scan.of(fixed, "Fixed"), Scan.of(moving, "Moving")
    after = before.with_transform(transform)
    view = View.around(background.extent()).offset_from_midline()
    edges, initial_edges = (Edges("Edges of the moving scan", scan) for scan in (after, before))
    figures = [
        three_planes(view, [background, edges], "After: the edges should follow the fixed scan"),
        three_planes(view, [after], "The moving scan, registered"),
        three_planes(
            view, [background, initial_edges], "Before: as the headers position the scans"
        ),
    ]
    if not isinstance(transform, Affine):
        grid_layer = DeformationGrid("8 mm grid", transform, 8.0)
        figures.append(three_planes(view, [after, grid_layer], "The deformation"))
    if lesion is not None:
        outline = Outline.of(lesion, "Excluded lesion", after, PALETTE[2])
        lesion_view = build_lesion_view(view, lesion, transform)
        figures.append(three_planes(lesion_view, [after, outline], "The lesion, registered"))
    viewer_block = viewer(view, [background], before=[before, initial_edges], after=[after, edges])
    return render_page(
        summary,
        "Check of a transform" if summary["command"] == "check" else "Registration",
        [Section("Alignment", figures), Section("Explore", [viewer_block])],
        highlights=[
            *build_displacement_highlights(transform, background),
            *build_lesion_highlights(summary),
        ],
    )


def build_lesion_view(view: View, lesion: Volume, transform: Transform) -> View:
    """Slice `view` at the lesion's deepest point, since its centroid may lie between its parts."""
    cropped = lesion.crop_to_box(lesion.find_bounding_box())
    depths = compute_depth_map(cropped)
    point = cropped.grid.to_world(np.unravel_index(depths.argmax(), depths.shape))
    return view.at(transform.inverse()(point))


def build_lesion_highlights(summary: Summary) -> list[Highlight]:
    """Return the excluded lesion's volume before and after registration, if there is one."""
    if not (lesion := summary["measures"].get("lesion")):
        return []
    return [
        Highlight("Lesion in the scan", lesion["volume_ml"], "mL"),
        Highlight("Lesion after registration", lesion["registered_volume_ml"], "mL"),
    ]


def build_displacement_highlights(transform: Transform, fixed: Scan) -> list[Highlight]:
    """Return the mean displacement over the visible head, and the rotation angle."""
    points = fixed.extent()
    distances = np.linalg.norm(transform(points) - points, axis=1)
    linear = transform.linear
    return [
        Highlight("Mean displacement from the initial alignment", float(distances.mean()), "mm"),
        Highlight("Rotation", "mirrored")
        if linear.is_reflection
        else Highlight("Rotation", linear.rotation_degrees, "degrees"),
    ]
