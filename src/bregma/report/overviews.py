"""The figures by which a result's `plot` summarises an alignment or a set of masks."""

from collections.abc import Mapping

from bregma.geometry import Transform, Volume
from bregma.report.blocks import Figure
from bregma.report.layers import PALETTE, Edges, Outline, Scan
from bregma.report.pictures import View, draw_slice_series, three_planes


def draw_registration_overview(fixed: Volume, moving: Volume, transform: Transform) -> list[Figure]:
    """Draw the edges of `moving` on `fixed`, after and before `transform`."""
    background, before = Scan.of(fixed, "Fixed"), Scan.of(moving, "Moving")
    view = View.around(background.extent()).offset_from_midline()
    scans = {
        "After: the edges should follow the fixed scan": before.with_transform(transform),
        "Before: as the headers position the scans": before,
    }
    return [
        three_planes(view, [background, Edges("Edges of the moving scan", scan)], caption)
        for caption, scan in scans.items()
    ]


def draw_mask_overview(image: Volume, masks: Mapping[str, Volume]) -> list[Figure]:
    """Draw the contours of the first six `masks` on `image`."""
    background = Scan.of(image, "Image").include_brain_masks(*masks.values())
    view = View.around(background.extent()).offset_from_midline()
    outlines = (
        Outline.of(masks[name], name, background, colour)
        for name, colour in zip(masks, PALETTE, strict=False)
    )
    layers = [background, *outlines]
    return [
        three_planes(view, layers, "The outline should follow the brain's surface"),
        draw_slice_series(view, layers, "From inferior to superior", count=5),
    ]
