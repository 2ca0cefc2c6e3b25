"""The verdict on a synthetic MRI and its cavity."""

from typing import TYPE_CHECKING

import numpy as np
from scipy import ndimage

from bregma.geometry import Volume
from bregma.geometry.morphology import compute_depth_map
from bregma.synthesis.fingerprint import TrainingOverlap
from bregma.ultrasound.cavity_segmentation import MAX_OPENING_DEPTH_MM
from bregma.verdict import Verdict

if TYPE_CHECKING:
    from bregma.synthesis.holdout import FidelityMetrics

# 2 dB removes 37% of the baseline's squared error. Of the four real pairs, both limits separate
# the three T1s (2.2 dB and 0.59 at least) from the FLAIR that shows no anatomy (0.3 dB, 0.22).
_MIN_GAIN_DB, _MIN_NCC = 2.0, 0.5
_OVERLAP_REASONS = {
    "seen": "The weights were trained on this patient's scans",
    "unknown": "The weights don't record all their training scans, which may include these",
}


def assess_synthesis(
    fidelity: "FidelityMetrics | None", overlap: TrainingOverlap, cavity: Volume, sweep_mask: Volume
) -> Verdict:
    """Return the verdict from the blocks' scores, and from `cavity` on `sweep_mask`'s grid."""
    return _add_cavity_finding(_assess_fidelity(fidelity, overlap), cavity, sweep_mask)


def assess_inpainting(cavity: Volume, sweep_mask: Volume) -> Verdict:
    """Return the verdict on the default synthesis, given `cavity` on `sweep_mask`'s grid."""
    reason = (
        "The synthetic MRI is the pre-operative one, except in a cavity that fixed rules find. "
        "It doesn't show any other change."
    )
    return _add_cavity_finding(Verdict.from_reason("pass", reason), cavity, sweep_mask)


def _add_cavity_finding(verdict: Verdict, cavity: Volume, sweep_mask: Volume) -> Verdict:
    if not _has_enclosed_component(cavity, sweep_mask):
        return verdict
    reason = (
        "A region drawn as fluid has no visible opening to the surface. It may be a cyst and not "
        "a resection cavity: check `change` against the ultrasound."
    )
    return Verdict.from_findings([verdict, Verdict.from_reason("review", reason)])


def _assess_fidelity(fidelity: "FidelityMetrics | None", overlap: TrainingOverlap) -> Verdict:
    if overlap != "none":
        reason = f"{_OVERLAP_REASONS[overlap]}, so the synthetic MRI has no independent check."
        return Verdict.from_reason("review", reason)
    if fidelity is None:
        return Verdict.from_reason(
            "review", "The sweep is too small to check the synthetic MRI in."
        )
    gain_db, ncc = fidelity.gain_db, fidelity.synthesis.ncc
    if not (gain_db >= _MIN_GAIN_DB and ncc >= _MIN_NCC):
        return Verdict.from_reason(
            "review",
            f"In held-out blocks, the synthetic MRI gains {gain_db:+.1f} dB on a constant image or "
            f"a lookup of the ultrasound, and correlates {ncc:.2f} with the real MRI. A pass needs "
            f"{_MIN_GAIN_DB:.0f} dB and {_MIN_NCC}. Don't read anatomy from `simri`.",
        )
    return Verdict.from_reason(
        "pass",
        f"In held-out blocks, the synthetic MRI is {gain_db:.1f} dB closer to the "
        "pre-operative one than simple baselines are. That says nothing about changed tissue.",
    )


def _has_enclosed_component(cavity: Volume, sweep_mask: Volume) -> bool:
    if not cavity.data.any():
        return False
    labels = ndimage.label(cavity.data)[0]
    superficial = cavity.data & (compute_depth_map(sweep_mask) <= MAX_OPENING_DEPTH_MM)
    return len(np.unique(labels[superficial])) < int(labels.max())
