"""Encoding of layers for NiiVue on one world-aligned grid, within a size limit."""

import base64
from collections.abc import Sequence

import nibabel
import numpy as np
from isal import igzip

from bregma.compute import parallel_map
from bregma.geometry import Grid
from bregma.report.blocks import Viewer, ViewerLayer
from bregma.report.layers import Layer, render_layers
from bregma.report.pictures import View

MAX_VIEWER_BYTES = 8_000_000
_MAX_LAYER_VOXEL_COUNT = 2_600_000
_MAX_TOTAL_VOXEL_COUNT = 11_000_000
_MIN_SPACING_MM = 0.5
_SPACING_SAFETY_FACTOR = 1.05
# Levels map to the codes 5 to 255 that viewer.js expects; the added 0.5 rounds to nearest.
_CODE_OFFSET, _CODE_RANGE = 5.5, 250


def viewer(
    view: View,
    layers: Sequence[Layer],
    *,
    before: Sequence[Layer] = (),
    after: Sequence[Layer] = (),
) -> Viewer:
    """Build the interactive viewer, downsampled as needed to fit `MAX_VIEWER_BYTES`.

    Args:
        view: The region to include, and the crosshair's initial position.
        layers: The background, then further layers. Scans get an opacity slider, and other layers
            get a checkbox.
        before: The layers that are visible when the reader selects "Before".
        after: The layers that are visible when the reader selects "After".

    Returns:
        The block, of which a page may contain one.
    """
    states = {"": layers, "before": before, "after": after}
    stack = [(state, layer) for state, group in states.items() for layer in group]
    stack.sort(key=lambda item: ("scan", "map", "line").index(item[1].kind))
    voxel_count = min(_MAX_LAYER_VOXEL_COUNT, _MAX_TOTAL_VOXEL_COUNT / len(stack))
    spacing = max(float(np.prod(view.high - view.low) / voxel_count) ** (1 / 3), _MIN_SPACING_MM)
    while True:
        encoded = _encode_layers(stack, Grid.from_points(np.stack([view.low, view.high]), spacing))
        size_ratio = sum(len(layer.data) for layer in encoded) / MAX_VIEWER_BYTES
        if size_ratio <= 1:
            return Viewer(encoded, view.centre.tolist())
        spacing *= _SPACING_SAFETY_FACTOR * size_ratio ** (1 / 3)


def _encode_layers(stack: Sequence[tuple[str, Layer]], grid: Grid) -> list[ViewerLayer]:
    rendered = render_layers((layer for _, layer in stack), grid)

    def encode_layer(item: tuple[str, Layer]) -> ViewerLayer:
        state, layer = item
        level, opacity = rendered[layer]
        if layer.kind == "scan":
            # The backdrop is opaque, or the scan beneath would show through at full fade.
            codes = np.where(opacity > 0, _CODE_OFFSET + _CODE_RANGE * level * opacity, 1)
        else:
            codes = np.where(opacity > 0, _CODE_OFFSET + _CODE_RANGE * level, 0)
        image = nibabel.Nifti1Image(codes.astype(np.uint8), grid.affine)
        image.header.set_xyzt_units("mm")
        data = base64.b64encode(igzip.compress(image.to_bytes(), 2, mtime=0)).decode()
        return ViewerLayer(layer.name, layer.kind, state, layer.colours, data)

    return parallel_map(encode_layer, stack)
