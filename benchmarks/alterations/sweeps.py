"""`intraop`, and `check` on a sweep, on three RESECT cases with expert landmarks.

A result is wrong if its mean landmark error is over 1.5 mm worse than the unaltered result's. It
is right if it isn't, and also lies within 1.5 mm of the unaltered result over the whole sweep on
average: the landmarks alone can miss a displaced third. Anything else may get any verdict.
"""

import zlib
from dataclasses import asdict, replace
from functools import cache, partial

import numpy as np

import bregma
from alterations import sweep_inputs as alter
from alterations.records import Case, load_or_compute
from bregma import Affine, Grid, Warp
from bregma.ultrasound.quality_rules import estimate_error_bound
from harness import SWEEP_CASES, sample_direction, transform_header
from ultrasound import read_case

MAX_EXCESS_MM = 1.5
# The kind, its alteration, the number of cases per patient, and whether tuning left it out.
INTRAOP_KINDS = (
    ("unaltered", alter.keep_inputs, 1, False),
    ("far start", alter.move_start, 2, False),
    ("added sag", alter.add_sag, 2, False),
    ("MRI cropped", alter.crop_mri, 18, False),
    ("tracker jump", alter.add_tracker_jump, 8, False),
    ("MRI cut obliquely", alter.cut_mri_obliquely, 4, False),
    ("added sag, MRI cut", alter.add_sag_and_cut_mri, 6, False),
    ("MRI slab", alter.cut_mri_to_slab, 2, True),
    ("oblique jump with rotation", alter.add_oblique_jump, 3, True),
    ("tracker drift", alter.add_tracker_drift, 3, False),
    ("probe scale", alter.scale_sweep, 3, False),
    ("frames sheared", alter.shear_sweep, 2, True),
    ("tracker oscillation", alter.add_tracker_oscillation, 2, True),
    ("shadow", alter.add_shadow, 2, True),
    ("noise", alter.add_noise, 2, True),
    ("gamma", alter.change_gamma, 2, False),
    ("thick slices", alter.thicken_slices, 1, False),
    ("start beyond the limits", alter.exceed_capture_range, 1, True),
)
CHECK_OFFSETS_MM = (0, 4, 12, 30)
CHECK_BULGES_MM = (10, 25)


class Patient:
    """One case's scans and landmarks, and its unaltered result."""

    def __init__(self, data_directory, name):
        mri, ultrasound, on_sweep, on_mri = read_case(data_directory, name)
        self.inputs = alter.Inputs(mri, ultrasound)
        self.transform = bregma.correct_brain_shift(mri, ultrasound).transform
        self.landmarks = on_sweep.coordinates, on_mri.coordinates
        self.points = self.inputs.sample_sweep_points()

    def score_result(self, transform, inputs):
        """Return the Case fields `error_mm` and `is_right` of a transform between `inputs`."""
        error = compute_error(transform, inputs, *self.landmarks)
        excess = error - compute_error(self.transform, self.inputs, *self.landmarks)
        deviation = compute_error(transform, inputs, self.points, self.transform(self.points))
        is_right = False if excess > MAX_EXCESS_MM else (deviation <= MAX_EXCESS_MM or None)
        return {"error_mm": error, "is_right": is_right}


load_patient = cache(Patient)


def compute_error(transform, inputs, sweep_points, mri_points):
    fixed, moving = inputs.map_sweep_points(sweep_points), inputs.map_mri_points(mri_points)
    is_shown = np.isfinite(fixed).all(axis=1)
    return float(np.linalg.norm(transform(fixed[is_shown]) - moving[is_shown], axis=1).mean())


def create_case(workflow, result, **fields):
    return Case(
        workflow,
        "",
        False,
        status=result.verdict.status,
        stated_error_mm=estimate_error_bound(result.evidence),
        details={"evidence": asdict(result.evidence), "reasons": result.verdict.reasons},
        **fields,
    )


def run_alteration(alteration, index, patient, random):
    inputs = alteration(patient.inputs, index, random)
    result = bregma.correct_brain_shift(inputs.mri, inputs.ultrasound)
    return create_case("intraop", result, **patient.score_result(result.transform, inputs))


def run_mirrored(patient, random):
    inputs = alter.mirror_mri(patient.inputs, 0, random)
    result = bregma.correct_brain_shift(inputs.mri, inputs.ultrasound)
    return create_case("intraop", result, is_right=False)


def run_other_patient(path, patient, random):
    other = bregma.read_image(path)
    offset = patient.inputs.ultrasound.grid.centre - other.grid.centre
    result = bregma.correct_brain_shift(
        patient.inputs.mri, transform_header(other, Affine.rigid(shift=offset))
    )
    return create_case("intraop", result, is_right=False)


def run_check(amplitude_mm, sigma_mm, patient, random):
    """Check the unaltered result plus a Gaussian displacement, uniform if `sigma_mm` is inf."""
    grid = Grid.from_points(patient.points, 2.0, 40.0)
    distances = np.linalg.norm(grid.compute_points() - random.choice(patient.points), axis=-1)
    profile = amplitude_mm * np.exp(-((distances / sigma_mm) ** 2) / 2)
    displacement = Warp(profile[..., None] * sample_direction(random), grid)
    transform = (displacement @ patient.transform).to_warp(grid)
    result = bregma.check_transform(patient.inputs.ultrasound, patient.inputs.mri, transform)
    return create_case("check, sweep", result, **patient.score_result(transform, patient.inputs))


def list_runs(data_directory, patient_index):
    """Yield each run's kind, whether it is left out, its seed's name, and its function."""
    for kind, alteration, count, is_held_out in INTRAOP_KINDS:
        for index in range(count):
            name = f"{alteration.__name__}/{index}"
            yield kind, is_held_out, name, partial(run_alteration, alteration, index)
    yield "MRI mirrored", False, "mirrored", run_mirrored
    for path in sorted(data_directory.glob("ultrasound/sweeps_only/*"))[patient_index::3]:
        yield "another patient", False, path.name, partial(run_other_patient, path)
    for mm in CHECK_OFFSETS_MM:
        yield "field shifted", False, f"shift/{mm}", partial(run_check, mm, np.inf)
    for mm in CHECK_BULGES_MM:
        yield "field displaced locally", True, f"bulge/{mm}", partial(run_check, mm, 18.0)


def run_seeded(run, data_directory, subject, key):
    return run(
        load_patient(data_directory, subject), np.random.default_rng(zlib.crc32(key.encode()))
    )


def generate_cases(data_directory):
    for patient_index, subject in enumerate(SWEEP_CASES):
        for kind, is_held_out, name, run in list_runs(data_directory, patient_index):
            key = f"{subject}/{name}"
            compute = partial(run_seeded, run, data_directory, subject, key)
            (case,) = load_or_compute(f"sweeps/{key}", compute)
            yield replace(case, kind=kind, is_held_out=is_held_out, subject=subject)
