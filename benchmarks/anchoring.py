"""The paper's ablations of the anchored stage: python benchmarks/anchoring.py DATA [SECTION ...]

Resections are simulated, so the true transform and both segmentations are known. The section
`network` first trains the preset synthmorph for 200 steps.
"""

import numpy as np

import bregma
from bregma import Affine, Warp, resample, resample_labels
from bregma.commands.train import TrainingOptions
from bregma.geometry.morphology import compute_distance_map
from bregma.measure.jacobian import compute_jacobian_statistics
from bregma.registration.pyramid import sample_mask_points
from bregma.simulation.head import simulate_head
from bregma.simulation.sweep import Surgery, simulate_sweep
from bregma.synthesis.anchoring import estimate_residual_warp
from bregma.synthesis.weights import read_weights
from harness import compute_mean_distance, print_markdown_table, run_sections
from synthesis import train_cached_weights

SEEDS = (11, 12)
SCALES, FUSION_WEIGHTS = (4, 2, 1), (0.15, 0.30, 0.55)
DECAY_MM = 10.0


def create_weightings(cavity, tumour):
    """Return the factors by which the paper multiplies the fixed image."""
    decay = np.exp(-compute_distance_map(cavity) / DECAY_MM)
    return {
        "Uniform": 1,
        "Without the cavity": ~cavity.data,
        "Without cavity and tumour": ~(cavity.data | tumour.data),
        "Tumour doubled": 1 + tumour.data,
        "Decay from the cavity": decay * (1 + 0.5 * tumour.data),
    }


def run_composed_cascade(fixed, moving, weights):
    total = Affine.rigid()
    for scale in SCALES:
        warped = resample(moving, total, onto=moving.grid, fill=np.nan)
        total = total @ estimate_residual_warp(fixed, warped, weights, scale)
    return total


def run_fused_cascade(fixed, moving, weights):
    warps = [estimate_residual_warp(fixed, moving, weights, scale) for scale in SCALES]
    vectors = sum(w * warp.vectors for w, warp in zip(FUSION_WEIGHTS, warps, strict=True))
    return Warp(vectors, warps[0].grid)


def evaluate_resection(seed, weights):
    """Return each variant's mean error in mm in the tissue, and its residual's SDLogJ."""
    head = simulate_head(seed, spacing=1.5, tumour=True)
    mri, surgery = head.simulate_mri("t1"), Surgery(resected=True, rim_mm=3)
    sweep = simulate_sweep(mri, head.brain, head.tumour, surgery, seed=seed)
    shift = bregma.correct_brain_shift(mri, sweep.ultrasound)
    synthesis = bregma.synthesise_mri(shift, sweep.ultrasound, adapt=False, contrast="t1")
    pair, points = synthesis.pair, sample_mask_points(sweep.tissue, 4000)
    moving, grid = pair.mri, pair.mri.grid
    predicted = resample(synthesis.image, onto=grid, fill=np.nan).data
    masks = (resample_labels(mask, onto=grid) for mask in (sweep.cavity, sweep.tumour))
    fixed = {
        name: moving.with_data(pair.levels.normalise_intensities(predicted * factor))
        for name, factor in create_weightings(*masks).items()
    }
    residuals = {
        "Not anchored": Affine.rigid(),
        **{name: estimate_residual_warp(image, moving, weights) for name, image in fixed.items()},
        "Composed cascade": run_composed_cascade(fixed["Uniform"], moving, weights),
        "Fused cascade": run_fused_cascade(fixed["Uniform"], moving, weights),
    }
    return {
        name: (
            compute_mean_distance(shift.transform @ residual, sweep.truth, points),
            compute_jacobian_statistics(residual.to_warp(grid), pair.echoes.inside).sd_log_jacobian,
        )
        for name, residual in residuals.items()
    }


def measure_ablations(weights):
    results = [evaluate_resection(seed, weights) for seed in SEEDS]
    rows = [(name, *np.mean([result[name] for result in results], axis=0)) for name in results[0]]
    print_markdown_table(("Variant", "Mean error, mm", "SDLogJ"), rows)


def measure_network_ablations(*_):
    path = train_cached_weights("synthmorph", TrainingOptions("synthmorph", steps=200))
    measure_ablations(read_weights(path))


if __name__ == "__main__":
    run_sections(demons=lambda *_: measure_ablations(None), network=measure_network_ablations)
