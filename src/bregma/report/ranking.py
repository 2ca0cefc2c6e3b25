"""The page on which a reader ranks brain masks, blinded to their methods."""

import hashlib
from collections.abc import Mapping, Sequence

from bregma.geometry import Volume
from bregma.io.ranks import RANKS_FORMAT, RANKS_VERSION
from bregma.report.blocks import Figure
from bregma.report.layers import Outline, Scan
from bregma.report.page import render_template
from bregma.report.pictures import View, draw_slice_series, three_planes


def compute_panel_code(subject: str, method: str, mask_sha256: str) -> str:
    """Return a mask's blinded identifier, which can be recomputed only from the mask's hash."""
    return hashlib.sha256(repr((subject, method, mask_sha256)).encode()).hexdigest()[:16]


def draw_ranking_panel(scan: Scan, mask: Volume) -> Figure:
    """Draw one mask with a view and a colour that don't depend on the mask."""
    view = View.around(scan.extent()).offset_from_midline()
    layers = [scan, Outline.of(mask, "Mask", scan)]
    planes = three_planes(view, layers, pixels=380)
    series = draw_slice_series(view, layers, count=4, pixels=380)
    return Figure([*series.pictures, *planes.pictures[1:]], per_row=6)


def render_ranking_page(cases: Sequence[Mapping[str, Figure]]) -> str:
    """Render each case's panels, shuffling cases and panels by sorting on their blinded codes."""
    shuffled = sorted((sorted(case.items()) for case in cases), key=lambda case: case[-1][0])
    return render_template(
        "ranking.html", cases=shuffled, format=RANKS_FORMAT, format_version=RANKS_VERSION
    )
