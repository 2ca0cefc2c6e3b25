"""Brain extraction from a T1 in any pose, with deepbet's network."""

from functools import cache
from itertools import product

import numpy as np

from bregma.errors import InputError
from bregma.geometry import Affine, Grid, Volume, resample
from bregma.geometry.filters import downsample_volume
from bregma.geometry.morphology import (
    compute_distance_map,
    dilate_mask,
    erode_mask,
    extract_largest_component,
    fill_holes,
)
from bregma.preprocessing.deepbet_network import predict_brain_probability
from bregma.preprocessing.template import load_mni_template
from bregma.registration.linear import ScanPair, refine_symmetric
from bregma.registration.multistart import PoseSearch
from bregma.registration.mutual_information import MutualInformation
from bregma.registration.pyramid import normalise_intensities

_UPRIGHT_GRID = Grid.from_centre((176, 216, 184), 1.2, (0, -18, 8))
# The template is larger than most brains.
_TO_TYPICAL_SIZE = Affine(np.diag([0.92, 0.92, 0.92, 1]))
# Heuristic: the scalp's distance from the brain.
_SCALP_INNER_MM = 8
_SCALP_OUTER_MM = 14
# The search starts from the header's orientation, and pitched as heads are in a scanner. The best
# wrong poses are half turns that keep the left-right axis, such as one that exchanges anterior and
# inferior. So it also starts from each quarter turn about that axis, facing either way.
_START_ROTATIONS = np.array(
    [
        Affine.rigid((pitch, 0, 0)).matrix[:3, :3] * (sign, sign, 1)
        for pitch, sign in [*product((0, 90, 180, 270), (1, -1)), (-15, 1), (15, 1)]
    ]
)
# Below this, all rotations are searched. From 36 orientations, seven real heads without contrast
# agent score 0.42 to 0.52 when upright, and an inverted pose scores up to 0.38.
_MIN_LOCAL_INFORMATION = 0.4


@cache
def _build_head_template() -> Volume:
    """Return the template with a synthetic dark skull and bright scalp; face and neck are NaN."""
    downsampled = downsample_volume(load_mni_template(), 2.0)
    brain = resample(downsampled, onto=downsampled.grid.pad_by_margin(16))
    distance_mm = compute_distance_map(
        erode_mask(dilate_mask(brain.with_data(brain.data > 0.15), 12), 12), _SCALP_OUTER_MM + 1
    )
    _, y, z = np.moveaxis(brain.grid.compute_points(), -1, 0)
    head = np.where(
        (distance_mm > _SCALP_INNER_MM) & (distance_mm < _SCALP_OUTER_MM), 1, brain.data
    )
    head[(distance_mm > 4) & ((z < 0.3 * y - 35) | ((z < -5) & (y > 20)))] = np.nan
    return Volume(head, Grid(head.shape, _TO_TYPICAL_SIZE.matrix @ brain.grid.affine))


def estimate_head_pose(t1: Volume) -> Affine:
    """Estimate the rigid pose from the template, at a typical head size, to `t1` in any pose."""
    scans = ScanPair.from_volumes(_build_head_template(), t1)
    search = PoseSearch(scans.fixed, scans.moving, "rigid", MutualInformation)
    candidates = search.run_local_search(_START_ROTATIONS)
    if candidates.information[0] < _MIN_LOCAL_INFORMATION:
        candidates = search.run_multistart_search()
    pose = refine_symmetric(scans, Affine(candidates.poses[0]), "rigid", MutualInformation)
    return pose @ _TO_TYPICAL_SIZE


def extract_brain(t1: Volume, pose: Affine | None = None) -> Volume:
    """Return the mask of the brain and its CSF. `pose` is from `estimate_head_pose`, if known."""
    # The network was trained on upright heads only.
    pose = pose or estimate_head_pose(t1)
    upright = resample(normalise_intensities(t1), pose, onto=_UPRIGHT_GRID)
    probability = upright.with_data(predict_brain_probability(upright.data))
    inside = resample(probability, pose.inverse(), onto=t1.grid).data > 0.5
    if not inside.any():
        raise InputError("no brain was found in the T1")
    return t1.with_data(fill_holes(extract_largest_component(inside)))
