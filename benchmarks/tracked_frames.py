"""Tracked 2D frames: python benchmarks/tracked_frames.py DATA [SECTION ...]"""

import sys
import time
from pathlib import Path

import numpy as np

import bregma
from bregma import Affine
from bregma.measure.landmarks import compute_landmark_error
from bregma.workflows.intraop import correct_brain_shift
from harness import SWEEP_CASES, get_sweep_paths, print_markdown_table, run_sections

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from plus_support import sample_frames, write_sequence

PIXEL_NOISE, POSE_NOISE_MM, POSE_NOISE_DEGREES = 0.1, 0.2, 0.1


def measure_case(data, scratch, case, interpolation):
    """Return a table row for one real sweep, cut into 500 noisy frames of 640 x 480."""
    mri_path, sweep_path, tag_path = get_sweep_paths(data, case)
    mri, original = bregma.read_image(mri_path), bregma.read_image(sweep_path)
    scaled = original.with_data(original.data * np.float32(255 / original.data.max()))
    frames, poses = sample_frames(
        scaled, 500, (640, 480), noise=PIXEL_NOISE, interpolation=interpolation
    )
    random, centre = np.random.default_rng(1), original.grid.centre
    for pose in poses:
        rotation = Affine.rigid(random.normal(0, POSE_NOISE_DEGREES, 3)).matrix[:3, :3]
        pose[:3, 3] -= centre
        pose[:3] = rotation @ pose[:3]
        pose[:3, 3] += centre + random.normal(0, POSE_NOISE_MM, 3)
    path = write_sequence(scratch / "sweep.igs.mha", frames, {"ImageToReference": poses})
    started = time.process_time()
    reconstructed = bregma.read_image(path)
    cpu_seconds = time.process_time() - started
    on_mri, on_sweep = bregma.read_landmark_pairs(tag_path)
    results = [correct_brain_shift(mri, sweep) for sweep in (original, reconstructed)]
    points = original.grid.to_world(np.argwhere(original.data[::8, ::8, ::8] > 0) * 8)
    distances = np.linalg.norm(results[0].transform(points) - results[1].transform(points), axis=1)
    errors = [compute_landmark_error(r.transform, on_sweep, on_mri, None).tre_mm for r in results]
    return case, cpu_seconds, float(distances.mean()), *errors, results[1].verdict.status


def measure_reconstruction(data, scratch):
    """Registration of each reconstructed sweep, against that of the original.

    Cutting with `nearest` keeps the sweep's edge sharp; `linear` blends it with the background.
    """
    header = ("Case", "CPU s", "Mean difference, mm", "Original TRE", "Rebuilt TRE", "Verdict")
    rows = (
        (interpolation, *measure_case(data, scratch, case, interpolation))
        for interpolation in ("nearest", "linear")
        for case in SWEEP_CASES
    )
    print_markdown_table(("Cut", *header), rows)


if __name__ == "__main__":
    run_sections(reconstruction=measure_reconstruction)
