"""3D Slicer's .seg.nrrd, which stores segments that may overlap in separate layers."""

import re

import numpy as np

from bregma.compute import Array
from bregma.errors import InputError
from bregma.io import voxels

_MAX_SEGMENT_COUNT = 1000


def parse_segments(header: str) -> dict[int, dict[str, str]]:
    """Return each segment's fields by its index, which is empty for any other NRRD."""
    segments: dict[int, dict[str, str]] = {}
    for index, key, value in re.findall(r"(?m)^Segment(\d{1,9})_(\w+):=(.*)", header):
        segments.setdefault(int(index), {})[key] = value.strip()
    return dict(sorted(segments.items()))


def merge_layers(layers: Array, segments: dict[int, dict[str, str]]) -> tuple[Array, str]:
    """Return one label map for `layers`, whose last axis is the layer, and a note on its labels.

    The stored label values are kept if they are distinct. An overlap goes to the smaller segment.
    """
    if len(segments) > _MAX_SEGMENT_COUNT:
        raise InputError(
            f"the file has {len(segments)} segments; the limit is {_MAX_SEGMENT_COUNT}"
        )
    # Before Slicer 4.11, each segment had its own layer and neither field.
    indices = [int(fields.get("Layer", index)) for index, fields in segments.items()]
    values = [int(fields.get("LabelValue", 1)) for fields in segments.values()]
    if not all(0 <= index < layers.shape[-1] for index in indices):
        raise InputError(f"expected layers below {layers.shape[-1]}, received {indices}")
    is_distinct = len(set(values)) == len(values) and min(values) > 0
    labels = values if is_distinct else list(range(1, len(values) + 1))
    counts = [np.count_nonzero(layers[..., i] == v) for i, v in zip(indices, values, strict=True)]
    merged = np.zeros(layers.shape[:-1], voxels.select_smallest_dtype(np.array(labels)))
    for segment in np.argsort(counts, kind="stable")[::-1]:
        merged[layers[..., indices[segment]] == values[segment]] = labels[segment]
    note = f"Its segments became the labels {', '.join(map(str, labels))}, in the file's order."
    if overlap_count := sum(counts) - np.count_nonzero(merged):
        note += f" {overlap_count} overlapping voxels went to the smaller segment."
    return merged, note
