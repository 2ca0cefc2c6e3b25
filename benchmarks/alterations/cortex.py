"""`cortex` on real T1s, unaltered and with simulated artefacts and defects.

A case is wrong by construction: its alteration destroys or falsifies cortex, by the amount that
its details state. A wrong case stops before the surfaces if the scan's own findings already deny
it a pass, since later findings can only worsen the verdict.
"""

from dataclasses import asdict
from functools import cached_property, partial

import numpy as np

import bregma
from alterations.records import Case, load_or_compute
from bregma import Affine, Grid
from bregma.cortex.scan_quality import assess_scan_quality
from bregma.preprocessing.brain_preparation import prepare_brain
from bregma.simulation import artefacts
from bregma.verdict import Verdict
from bregma.workflows.cortex import analyse_scan, build_cortex
from cortex_cases import cache_result
from harness import transform_header

PATTERNS = {
    "forrest": "other_scanners/studyforrest_T1w.nii.gz",
    "sample": "freesurfer/mri/T1.mgz",
    "sub": "controls*/sub-{}_T1w.nii.gz",
    "labelled": "labelled/{}_T1_brain.nii.gz",
    "mindboggle": "mindboggle/{}_T1_brain.nii.gz",
    "patient": "flair_3d/patient{}_T1w.nii.gz",
    "remind": "formats/remind-022-preop.zip",
}
# Chosen before any limit was set. Repeated slices and wrap-around passed, and left this set.
HELD_OUT_KINDS = {
    "oblique thick slices",
    "isotropic blur",
    "signal dropout",
    "other cut",
    "tumour",
    "shading",
    "mild noise",
    "oblique resampling",
}


class Subject:
    """A real T1 in RAS layout. Each `add_` or `remove_` method returns an altered copy."""

    def __init__(self, data_directory, name):
        source, _, number = name.partition("-")
        (path,) = data_directory.glob(PATTERNS[source].format(number))
        self.name, self.is_stripped = name, source not in ("forrest", "sample", "remind")
        self.t1 = bregma.read_image(
            f"{path}@3D_AX_T1_postcontrast" if source == "remind" else path
        ).to_ras_layout()
        if self.is_stripped:
            self.t1 = self.t1.crop_to_box(self.t1.find_bounding_box(10))

    @cached_property
    def brain(self):
        if self.is_stripped:
            return self.t1.as_mask()
        brain = cache_result(f"{self.name}-brain-mask", lambda: prepare_brain(self.t1).mask)
        return bregma.resample_labels(brain, onto=self.t1.grid)

    def get_white_level(self):
        return float(np.percentile(self.t1.data[self.brain.data], 80))

    def get_point(self, offset_mm):
        return self.brain.grid.to_world(np.argwhere(self.brain.data).mean(axis=0)) + offset_mm

    def apply_artefact(self, function, *arguments):
        """Apply an acquisition artefact. A stripped scan is stripped again, as it would be."""
        altered = function(self.t1, *arguments)
        if not self.is_stripped:
            return altered
        return altered.with_data(np.maximum(altered.data, 1e-3) * self.brain.data)

    def add_noise(self, fraction):
        return self.apply_artefact(artefacts.add_noise, fraction * self.get_white_level())

    def add_dropout(self, offset_mm, radius_mm):
        return artefacts.add_dropout(self.t1, self.get_point(offset_mm), radius_mm)

    def add_ball(self, offset_mm, volume_ml, relative_level):
        ball = artefacts.select_ball(self.brain, self.get_point(offset_mm), volume_ml)
        level = self.get_white_level()
        noise = np.random.default_rng(0).normal(relative_level, 0.02, ball.sum())
        data = self.t1.data.astype(np.float32)
        data[ball] = level * noise
        return self.t1.with_data(data)

    def remove_cap(self, direction, volume_ml):
        cap = artefacts.select_cap(self.brain, direction, volume_ml)
        return self.t1.with_data(self.t1.data * ~cap)

    def add_wrap(self, axis, margin_mm):
        span = self.brain.find_bounding_box(margin_mm)[axis].indices(self.t1.grid.shape[axis])
        return artefacts.add_wrap_around(self.t1, axis, *span[:2])

    def add_shading(self, length_mm):
        heights = (self.t1.grid.compute_points() - self.t1.grid.centre) @ np.array(
            [0.6, -0.64, 0.48]
        )
        return self.t1.with_data(self.t1.data * np.exp(heights / length_mm))

    def add_rotation(self, degrees):
        turned = transform_header(self.t1, Affine.rigid(degrees, centre=self.t1.grid.centre))
        return bregma.resample(turned, onto=Grid.from_points(turned.grid.corners, 1.0))

    def add_motion(self, amplitude):
        return self.apply_artefact(artefacts.add_motion, amplitude)

    def add_ghosts(self, modulation, period, axis):
        return self.apply_artefact(artefacts.add_ghosts, modulation, period, axis)

    def add_thick_slices(self, *arguments):
        return self.apply_artefact(artefacts.thicken_slices, *arguments)

    def add_blur(self, spacing_mm):
        def blur(scan):
            coarse = bregma.resample(scan, onto=scan.grid.with_spacing(spacing_mm))
            return bregma.resample(coarse, onto=scan.grid, interpolation="cubic")

        return self.apply_artefact(blur)


# Each row is the kind, the subject, and the method of Subject with its arguments.
WRONG_CASES = [
    ("defacing", "forrest", Subject.remove_cap, (0, 0.95, -0.3), 9),
    ("cavity", "sub-53", Subject.add_ball, (-42, 15, 22), 31, 0.2),
    ("motion", "sub-54", Subject.add_motion, 1.5),
    ("thick slices", "sub-24", Subject.add_thick_slices, 4.0),
    ("oblique thick slices", "labelled-1001", Subject.add_thick_slices, 4.0, 2, (25, 15, 0)),
    ("repeated slices", "sub-25", Subject.add_thick_slices, 4.0, 2, (0, 0, 0), "nearest"),
    ("wrap-around", "forrest", Subject.add_wrap, 1, 2),
    ("signal dropout", "sub-55", Subject.add_dropout, (50, -15, 25), 24),
    ("other cut", "sub-26", Subject.remove_cap, (-1, 0, -0.3), 12),
    ("tumour", "sub-57", Subject.add_ball, (27, 20, 22), 25, 0.65),
    ("ghosts", "sample", Subject.add_ghosts, 0.5, 4, 1),
    ("heavy noise", "sub-27", Subject.add_noise, 0.2),
    ("isotropic blur", "sub-28", Subject.add_blur, 3.0),
    ("real thick slices", "patient-19", None),
    ("real contrast agent", "remind", None),
    ("real cut", "sub-56", None),
    ("defacing", "labelled-1002", Subject.remove_cap, (0, 1, 0), 9),
    ("cavity", "labelled-1007", Subject.add_ball, (45, 0, -22), 31, 0.25),
    ("motion", "labelled-1008", Subject.add_motion, 3.0),
    ("oblique thick slices", "sub-29", Subject.add_thick_slices, 3.0, 1, (20, 0, 30), "cubic"),
    ("signal dropout", "labelled-1001", Subject.add_dropout, (0, 70, 0), 25),
    ("other cut", "mindboggle-2", Subject.remove_cap, (0, 0, 1), 15),
]
RIGHT_CASES = [
    ("unaltered", "sub-58", None),
    ("unaltered", "sub-31", None),
    ("unaltered", "mindboggle-4", None),
    ("unaltered", "forrest", None),
    ("oblique resampling", "sub-32", Subject.add_rotation, (12, -8, 15)),
    ("mild noise", "labelled-1002", Subject.add_noise, 0.04),
    ("shading", "sub-59", Subject.add_shading, 250),
    ("unaltered", "sample", None),
]
# Clean scans that no limit was set on. Only the scan's own findings are assessed.
HELD_OUT_SCANS = (
    *(f"sub-{number}" for number in (33, 36, 44, 49, 61, 63, 68, 71)),
    *(f"labelled-{number}" for number in (1001, 1008)),
    "mindboggle-2",
)


def generate_cases(data_directory):
    for is_right, rows in ((False, WRONG_CASES), (True, RIGHT_CASES)):
        for kind, name, *alteration in rows:
            run = partial(run_case, data_directory, is_right, kind, name, *alteration)
            yield from load_or_compute(f"cortex/{kind}-{name}", run)
    for name in HELD_OUT_SCANS:
        run = partial(run_scan_checks, data_directory, name)
        yield from load_or_compute(f"cortex/scan checks-{name}", run)


def run_scan_checks(data_directory, name):
    *_, scan = analyse_scan(Subject(data_directory, name).t1)
    verdict = Verdict.from_findings(assess_scan_quality(scan))
    details = {"reasons": verdict.reasons, "scan": asdict(scan)}
    return Case(
        "cortex, scan only", "unaltered", True, True, verdict.status, None, None, name, details
    )


def run_case(data_directory, is_right, kind, name, alter, *arguments):
    subject = Subject(data_directory, name)
    brain, tissue, scan = analyse_scan(alter(subject, *arguments) if alter else subject.t1)
    verdict = Verdict.from_findings(assess_scan_quality(scan))
    has_surfaces = verdict.status == "pass"
    if has_surfaces:
        verdict = build_cortex(brain, tissue, scan).verdict
    details = {
        "alteration": [alter.__name__, *arguments] if alter else [],
        "has_surfaces": has_surfaces,
        "reasons": verdict.reasons,
        "scan": asdict(scan),
    }
    return Case(
        "cortex", kind, kind in HELD_OUT_KINDS, is_right, verdict.status, None, None, name, details
    )
