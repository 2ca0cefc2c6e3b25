"""`register` and `check` on pairs of head scans: of one head, of two people, and to the template.

The error is the mean distance from the truth over the brain or, for a local alteration, over the
brain within 15 mm of its centre. One head's truth is the authors' transform or the simulated pose;
up to 1 mm is right and over 2 mm is wrong. Between two people, a registration is right or wrong by
the overlap of the brains or of manual labels, and is wrong once moved 5 mm from a right one.
"""

from dataclasses import asdict
from functools import cached_property, partial

import numpy as np

import bregma
from alterations import head_errors
from alterations.head_scans import (
    compute_pose_to_t1,
    create_generator,
    load_brain,
    load_scan,
)
from alterations.records import Case, load_or_compute
from bregma import Affine
from bregma.geometry import sample_volume
from bregma.registration.pyramid import sample_mask_points
from bregma.workflows.check import HeadChecker
from harness import apply_pose, compute_mean_distance, mirror_volume, sample_pose, transform_header

# Every case of a held-out pair counts as left out, as does every case of a held-out kind.
# Each pair maps to its dense models, which are too slow to run on all.
TUNING_PAIRS = {
    "ms01-FLAIR/ms01-T1": ("deformable",),
    "ms03-T1/ms03-T2": ("deformable",),
    "freesurfer-T1/freesurfer-PET": ("deformable",),
    "forrest-PET/forrest-T1": ("deformable",),
    "ms03-FLAIR/ms03-PET": ("deformable",),
    "ms20-FLAIR/ms20-PET": ("deformable",),
    "ms04-FLAIR/ms04-CT": (),
    "ms01-T1/ms04-T1": ("deformable",),
    "control0-T1/control1-T1": ("deformable",),
    "mni-T1/ms04-T1": ("deformable",),
    "ms01-FLAIR/freesurfer-T1": (),
    "forrest-T1/mni-T1": ("deformable",),
}
HELD_OUT_PAIRS = {
    "ms04-FLAIR/ms04-PET": ("deformable",),
    "ms01-PET/ms01-T1": ("deformable",),
    "ms20-T1/ms20-FLAIR": ("deformable",),
    "ms20-FLAIR/ms20-CT": (),
    "oasis1000-T1/oasis1001-T1": ("deformable",),
    "ms20-T1/ms03-T1": (),
    "control5-T1/ms20-FLAIR": ("deformable",),
    "mni-T1/remind-T1": (),
    "forrest-T1/forrest-CT": (),
    "oasis1002-T1/oasis1006-T1": ("cortical",),
}
# (right from, wrong under). A brain mask's Dice is 0.93-0.96 after a right affine.
BRAIN_DICE_LIMITS, LABEL_DICE_LIMITS = (0.92, 0.87), (0.4, 0.3)
LOCAL_RADIUS_MM = 15.0


class ScanPairCases:
    """The cases of one pair, which is named FIXED/MOVING."""

    def __init__(self, data, name):
        self.data, self.name, self.names = data, name, name.split("/")
        self.subjects = [scan.split("-")[0] for scan in self.names]
        self.is_one_head = self.subjects[0] == self.subjects[1]
        modality = next((kind for kind in ("PET", "CT") if f"-{kind}" in name), "MRI")
        self.group = f"one head, {modality}" if self.is_one_head else "two people"
        self._registrations = {}

    @cached_property
    def scans(self):
        return [load_scan(self.data, name) for name in self.names]

    @cached_property
    def poses(self):
        return [compute_pose_to_t1(self.data, name) for name in self.names]

    @cached_property
    def truth(self):
        return self.poses[1].inverse() @ self.poses[0]

    @cached_property
    def checker(self):
        return HeadChecker(*self.scans)

    @cached_property
    def points(self):
        """Points that fill the brain, in each scan's space."""
        return [
            pose.inverse()(sample_mask_points(load_brain(self.data, subject), 5000).astype(float))
            for subject, pose in zip(self.subjects, self.poses, strict=True)
        ]

    def register_scans(self, model):
        if model not in self._registrations:
            self._registrations[model] = bregma.register_scans(*self.scans, model=model)
        return self._registrations[model]

    def create_case(self, workflow, kind, result, is_right, error_mm=None, *, is_held_out=False):
        # The limit on a low-resolution scan's deformation was set on every PET pair.
        is_tuned_on = workflow == "register deformable" and "PET" in self.group
        return Case(
            workflow,
            f"{self.group}: {kind}",
            not is_tuned_on and (is_held_out or self.name in HELD_OUT_PAIRS),
            is_right,
            result.verdict.status,
            error_mm,
            subject=self.name,
            details={
                "reasons": result.verdict.reasons,
                "evidence": asdict(result.evidence),
                "deformation": result.deformation and asdict(result.deformation),
            },
        )

    def classify_error(self, error_mm):
        right_mm, wrong_mm = (1.0, 2.0) if self.is_one_head else (1.5, 4.9)
        return True if error_mm <= right_mm else False if error_mm > wrong_mm else None

    def classify_overlap(self, transform):
        """Return whether a transform between two people is right, by Dice."""
        if self.name.count("oasis") == 2:
            dice, limits = self.compute_label_dice(transform), LABEL_DICE_LIMITS
        else:
            dice, limits = self.compute_brain_dice(transform), BRAIN_DICE_LIMITS
        return True if dice >= limits[0] else False if dice < limits[1] else None

    def compute_brain_dice(self, transform):
        sides = zip((1, 0), (transform, transform.inverse()), self.points, strict=True)
        first, second = (
            sample_volume(
                load_brain(self.data, self.subjects[other]),
                self.poses[other](mapping(points)),
                "nearest",
            ).mean()
            for other, mapping, points in sides
        )
        return 2 * first * second / (first + second + 1e-9)

    def compute_label_dice(self, transform):
        fixed, moving = (
            bregma.read_labels(self.data / f"labelled/{name.removeprefix('oasis')}_labels.nii.gz")
            for name in self.subjects
        )
        moved = bregma.resample(moving, transform, onto=fixed.grid, interpolation="nearest")
        first, second, shared = (
            np.bincount(labels.ravel().astype(int), minlength=256)[100:]
            for labels in (fixed.data, moved.data, fixed.data[fixed.data == moved.data])
        )
        return float(np.mean(2 * shared[first > 0] / (first + second)[first > 0]))

    def compute_registration(self, model):
        result = self.register_scans(model)
        create_case = partial(self.create_case, f"register {model}", "unaltered", result)
        if self.is_one_head:
            error_mm = compute_mean_distance(result.transform, self.truth, self.points[0])
            return create_case(self.classify_error(error_mm), error_mm)
        return create_case(model != "rigid" and self.classify_overlap(result.transform))

    def compute_reposed(self, how):
        pose = sample_pose(create_generator(f"{self.name} {how}"))
        model = "rigid" if self.is_one_head else "affine"
        moving = apply_pose(self.scans[1], pose, how)
        result = bregma.register_scans(self.scans[0], moving, model=model)
        transform = pose.inverse() @ result.transform
        create_case = partial(self.create_case, f"register {model}", "any pose", result)
        if not self.is_one_head:
            return create_case(self.classify_overlap(transform))
        error_mm = compute_mean_distance(transform, self.truth, self.points[0])
        return create_case(self.classify_error(error_mm), error_mm)

    def compute_mirrored(self, model):
        moving = transform_header(
            mirror_volume(self.scans[1]), sample_pose(create_generator(f"{self.name} {model}"))
        )
        result = bregma.register_scans(self.scans[0], moving, model=model)
        return self.create_case(f"register {model}", "mirrored", result, False)

    def compute_wrong_voxel_size(self, model):
        scaling = Affine.from_linear(self.scans[1].grid.centre, np.diag([1.05, 1.05, 1.05]))
        result = bregma.register_scans(
            self.scans[0], transform_header(self.scans[1], scaling), model=model
        )
        error_mm = compute_mean_distance(result.transform, scaling @ self.truth, self.points[0])
        is_right = self.classify_error(error_mm)
        return self.create_case(
            f"register {model}", "voxels 5% too large", result, is_right, error_mm, is_held_out=True
        )

    def compute_deformed(self, model):
        """Register after a smooth deformation of the fixed scan, by 2.5 mm on average."""
        fixed, moving = self.scans
        random = create_generator(f"{self.name} deformed")
        change, _ = head_errors.create_random_field(self.points[0], 2.5, random)
        deformed = bregma.resample(fixed, change, onto=fixed.grid)
        result = bregma.register_scans(deformed, moving, model=model)
        error_mm = compute_mean_distance(result.transform, self.truth @ change, self.points[0])
        return self.create_case(
            f"register {model}", "deformed", result, self.classify_error(error_mm), error_mm
        )

    def compute_checks(self, model):
        """Yield `check` on a right transform composed with each alteration."""
        base = self.truth if self.is_one_head else self.register_scans(model).transform
        if not self.is_one_head and not self.classify_overlap(base):
            return
        for kind in head_errors.select_kinds(is_one_head=self.is_one_head, model=model):
            for size in kind.sizes:
                random = create_generator(f"{self.name} {kind.name} {size}")
                error, centre = kind.create_error(self.points[0], size, random)
                points = self.points[0]
                if centre is not None:
                    points = points[np.linalg.norm(points - centre, axis=1) < LOCAL_RADIUS_MM]
                error_mm = compute_mean_distance(error, Affine.rigid(), points)
                yield self.create_case(
                    "check",
                    kind.name if self.is_one_head else f"{model}, {kind.name}",
                    self.checker.check_transform(self.compose_error(base, error)),
                    self.classify_error(error_mm),
                    error_mm,
                    is_held_out=kind.is_held_out,
                )

    def compose_error(self, base, error):
        """Return one matrix or one field, as another tool's file would hold."""
        if isinstance(error, Affine):
            return base @ error
        if isinstance(base, Affine):
            return (base @ error).to_warp(error.grid)
        return (base @ error).to_warp(self.scans[0].grid.with_spacing(2.0))

    def list_computations(self):
        """Return (method, argument) for each cached group of cases."""
        models = ("rigid", "affine", *(TUNING_PAIRS | HELD_OUT_PAIRS)[self.name])
        computations = [(self.compute_registration, model) for model in models]
        how = create_generator(self.name).choice(["header", "permuted", "resampled"])
        computations.append((self.compute_reposed, str(how)))
        if self.is_one_head:
            for method in (self.compute_mirrored, self.compute_wrong_voxel_size):
                computations += [(method, "rigid"), (method, "affine")]
            if "deformable" in models:
                computations.append((self.compute_deformed, "deformable"))
            return [*computations, (self.compute_checks, "rigid")]
        checked = (model for model in ("affine", "deformable") if model in models)
        return [*computations, *((self.compute_checks, model) for model in checked)]


def generate_cases(data, names=(*TUNING_PAIRS, *HELD_OUT_PAIRS)):
    for name in names:
        for method, argument in ScanPairCases(data, name).list_computations():
            key = f"heads/{name.replace('/', '+')}/{method.__name__}-{argument}"
            yield from load_or_compute(key, partial(method, argument))
