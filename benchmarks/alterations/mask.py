"""`mask` on the real T1 and FLAIR pairs, with the T1 or its given mask altered.

The truth is the unaltered T1's mask, carried by the authors' transform. A result is wrong if it
loses over 25 mL of that mask or is displaced by over 2 mm, and right under 10 mL and 1.5 mm. Loss
is counted beyond a tolerance of 2 mm, within which two extractions differ.
"""

from dataclasses import asdict
from functools import cache, partial

import numpy as np

import bregma
from alterations.records import Case, load_or_compute
from bregma import Affine
from bregma.geometry.morphology import dilate_mask
from bregma.simulation import artefacts
from harness import compute_mean_distance, load_real_pairs, transform_header

# Chosen before any limit was set. The zero-filled vertex passed at first, and left this set.
HELD_OUT_KINDS = {
    "fold-over",
    "side cropped",
    "signal dropout",
    "defacing",
    "incomplete given mask",
    "noise",
    "turned header",
    "FLAIR slab",
}
TURN = Affine.rigid((40, -70, 110), (30, -20, 10))


def keep_unaltered(pair):
    return {}


def roll_t1(pair, axis, overhang_mm):
    """Shift the field of view until `overhang_mm` of the brain wraps to its other end."""
    t1, brain = pair.t1.to_ras_layout(), pair.load_brain_mask().to_ras_layout()
    gap = t1.grid.shape[axis] - brain.find_bounding_box()[axis].stop
    shift = gap + round(overhang_mm / t1.grid.spacing[axis])
    grid = t1.grid.affine.copy()
    grid[:3, 3] -= shift * grid[:3, axis]
    return {"t1": bregma.Volume(np.roll(t1.data, shift, axis), bregma.Grid(t1.grid.shape, grid))}


def select_span(pair, axis, low_mm, high_mm):
    """Return the T1's indices that leave out these lengths of brain at each end of `axis`."""
    brain = pair.load_brain_mask().to_ras_layout()
    span, step = brain.find_bounding_box()[axis], brain.grid.spacing[axis]
    stop = min(span.stop - round(high_mm / step), brain.grid.shape[axis])
    return max(span.start + round(low_mm / step), 0), stop


def fold_t1(pair, axis, *lengths_mm):
    span = select_span(pair, axis, *lengths_mm)
    return {"t1": artefacts.add_wrap_around(pair.t1.to_ras_layout(), axis, *span)}


def crop_t1(pair, axis, *lengths_mm):
    box = [slice(None)] * 3
    box[axis] = slice(*select_span(pair, axis, *lengths_mm))
    return {"t1": pair.t1.to_ras_layout().crop_to_box(tuple(box))}


def zero_cap(pair, direction, volume_ml):
    cap = artefacts.select_cap(pair.load_brain_mask(), direction, volume_ml)
    return {"t1": pair.t1.with_data(pair.t1.data * ~cap)}


def get_point(pair, offset_mm):
    brain = pair.load_brain_mask()
    return brain.grid.to_world(np.argwhere(brain.data).mean(axis=0)) + offset_mm


def add_dropout(pair, offset_mm, radius_mm):
    return {"t1": artefacts.add_dropout(pair.t1, get_point(pair, offset_mm), radius_mm)}


def erase_from_mask(pair, offset_mm, volume_ml):
    brain = pair.load_brain_mask()
    ball = artefacts.select_ball(brain, get_point(pair, offset_mm), volume_ml)
    return {"t1_mask": brain.with_data(brain.data & ~ball)}


def add_noise(pair, fraction):
    sigma = fraction * float(np.median(pair.t1.data[pair.load_brain_mask().data]))
    return {"t1": artefacts.add_noise(pair.t1, sigma)}


def turn_header(pair):
    return {"t1": transform_header(pair.t1, TURN)}


def crop_flair(pair, start, stop):
    return {"flair": pair.flair.to_ras_layout().crop_to_box(np.s_[:, :, start:stop])}


# Each row is the kind, the pair, and the alteration with its arguments.
CASES = [
    ("real cropped T1", "01-study1", keep_unaltered),
    ("wrap-around", "04-study1", roll_t1, 1, 35),
    ("vertex cropped", "20-study2", crop_t1, 2, -99, 18),
    ("fold-over", "03-study2", fold_t1, 1, 15, -5),
    ("zero-filled vertex", "01-study2", zero_cap, (0, 0, 1), 50),
    ("signal dropout", "04-study1", add_dropout, (55, -10, 15), 32),
    ("defacing", "03-study2", zero_cap, (0, 0.9, -0.4), 40),
    ("incomplete given mask", "20-study2", erase_from_mask, (0, -45, -45), 60),
    ("side cropped", "01-study2", crop_t1, 0, 15, -99),
    ("unaltered", "01-study2", keep_unaltered),
    ("unaltered", "03-study2", keep_unaltered),
    ("unaltered", "04-study1", keep_unaltered),
    ("unaltered", "20-study2", keep_unaltered),
    ("noise", "20-study2", add_noise, 0.08),
    ("turned header", "03-study2", turn_header),
    ("FLAIR slab", "04-study1", crop_flair, 12, 38),
    ("wrap-around", "20-study2", roll_t1, 2, 30),
    ("wrap-around", "01-study2", roll_t1, 0, 25),
    ("wrap-around", "03-study2", roll_t1, 1, -8),
    ("vertex cropped", "04-study1", crop_t1, 2, -99, 30),
    ("fold-over", "20-study2", fold_t1, 0, 10, 10),
    ("fold-over", "04-study1", fold_t1, 1, -12, -12),
    ("zero-filled vertex", "04-study1", zero_cap, (0, -0.4, 1), 100),
    ("signal dropout", "20-study2", add_dropout, (0, 65, 5), 35),
    ("defacing", "01-study2", zero_cap, (0, 0.7, -0.7), 1),
    ("incomplete given mask", "03-study2", erase_from_mask, (-50, 15, -25), 45),
    ("side cropped", "04-study1", crop_t1, 0, -4, -4),
    ("noise", "01-study2", add_noise, 0.12),
    ("turned header", "20-study2", turn_header),
    ("FLAIR slab", "20-study2", crop_flair, 0, 28),
]


@cache
def load_pairs(data_directory):
    return {pair.name.removeprefix("patient"): pair for pair in load_real_pairs(data_directory)}


def generate_cases(data_directory):
    for kind, name, *alteration in CASES:
        run = partial(run_case, data_directory, kind, name, *alteration)
        yield from load_or_compute(f"mask/{kind}-{name}", run)


def run_case(data_directory, kind, name, alter, *arguments):
    pairs = load_pairs(data_directory)
    pair = pairs[name]
    inputs = {"t1": pair.t1, "flair": pair.flair} | alter(pair, *arguments)
    result = bregma.transfer_mask(**inputs)
    brain, to_brain = pair.load_brain_mask(), pair.truth
    if kind == "real cropped T1":  # Only the patient's other visit shows the whole brain.
        other = pairs["01-study2"]
        brain, to_brain = (
            other.load_brain_mask(),
            bregma.register_scans(pair.flair, other.t1).transform,
        )
    expected = bregma.resample_labels(brain, to_brain, onto=result.mask.grid)
    lost_ml = expected.with_data(
        expected.data & ~dilate_mask(result.mask, 2.0).data
    ).compute_mask_ml()
    truth = TURN @ pair.truth if alter is turn_header else pair.truth
    error_mm = compute_mean_distance(result.transform, truth, pair.points)
    is_wrong = lost_ml > 25 or error_mm > 2
    is_right = False if is_wrong else (lost_ml < 10 and error_mm < 1.5) or None
    details = {"lost_ml": lost_ml, "reasons": result.verdict.reasons, "brain": asdict(result.brain)}
    status = result.verdict.status
    return Case(
        "mask", kind, kind in HELD_OUT_KINDS, is_right, status, error_mm, None, name, details
    )
