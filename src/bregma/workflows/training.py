"""Preparation of training pairs from a cohort's scans."""

from collections.abc import Sequence

import numpy as np

from bregma.errors import InputError
from bregma.geometry import Volume
from bregma.simulation.phantom import HealthyBrain
from bregma.simulation.phantom_sweep import simulate_phantom_sweep
from bregma.synthesis.fingerprint import compute_fingerprint
from bregma.synthesis.pairs import TrainingPair
from bregma.synthesis.presets import hash_voxels
from bregma.synthesis.registered_pair import RegisteredPair
from bregma.types import Contrast
from bregma.ultrasound.normalisation import NormalisedUltrasound
from bregma.workflows.intraop import correct_brain_shift

_SPLIT_SEED = 42


def register_training_pair(
    subject: str, mri: Volume, ultrasound: Volume, contrast: Contrast, spacing: float
) -> TrainingPair:
    """Register an MRI to its sweep, and exclude changed tissue from the target."""
    shift = correct_brain_shift(mri, ultrasound)
    if shift.verdict.status == "fail":
        raise InputError(f"the registration failed. {shift.verdict.reasons[0]}")
    registered = RegisteredPair.from_registration(
        mri, ultrasound, shift.sweep, shift.transform, spacing, contrast
    )
    scan_hashes = (hash_voxels(ultrasound), hash_voxels(mri), compute_fingerprint(registered.fine))
    return TrainingPair(
        subject, registered.echoes, {contrast: registered.target}, scan_hashes=scan_hashes
    )


def simulate_training_pair(
    subject: str, brain: HealthyBrain, spacing: float, seed: int
) -> TrainingPair:
    """Simulate a sweep of `brain` at `spacing` mm, with targets in every contrast."""
    sweep = simulate_phantom_sweep(brain, spacing, seed)
    ultrasound = NormalisedUltrasound(sweep.ultrasound, sweep.probe)
    return TrainingPair(subject, ultrasound, sweep.mris, simulated=True)


def split_by_subject(
    pairs: Sequence[TrainingPair], validation_fraction: float
) -> tuple[list[TrainingPair], list[TrainingPair]]:
    """Split `pairs` into training and validation sets with no subject in both.

    Simulated subjects are used for validation only if there is no real subject.
    """
    subjects = sorted(
        {pair.subject for pair in pairs if not pair.simulated} or {pair.subject for pair in pairs}
    )
    order = np.random.default_rng(_SPLIT_SEED).permutation(len(subjects))
    validation_subjects = {
        subjects[index]
        for index in order[: min(round(validation_fraction * len(order)), len(order) - 1)]
    }
    return (
        [pair for pair in pairs if pair.subject not in validation_subjects],
        [pair for pair in pairs if pair.subject in validation_subjects],
    )


def format_training_counts(pairs: Sequence[TrainingPair], steps: int) -> str:
    """Return the counts of a run's steps and pairs as text, without subject IDs."""
    simulated_count = sum(pair.simulated for pair in pairs)
    counts = {
        "steps": steps,
        "real pairs": len(pairs) - simulated_count,
        "sweeps simulated": simulated_count,
    }
    return ", ".join(f"{count} {unit}" for unit, count in counts.items() if count)
