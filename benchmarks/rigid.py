"""Rigid registration and `mask` on real scans: python benchmarks/rigid.py DATA [SECTION ...]"""

from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

import bregma
from bregma import Affine, Grid, Volume
from bregma.geometry import IDENTITY
from bregma.measure.agreement import compute_dice
from bregma.preprocessing.bias_field import correct_bias
from bregma.registration.linear import register_linear
from bregma.registration.mutual_information import MutualInformation
from correlation_ratio import CorrelationRatio
from harness import (
    PEER_PYTHON,
    apply_pose,
    compute_mean_distance,
    get_remind_path,
    load_real_pairs,
    print_markdown_table,
    run_sections,
    sample_head_points,
    sample_pose,
    time_bregma,
    time_process,
    transform_header,
)

FAILURE_MM = 2.0
TOOLS = {
    "bregma": "Bregma",
    "greedy": "greedy, NMI, 100x50x10",
    "greedy_search": "greedy with `-search 1000 any 10`",
    "elastix": "elastix",
    "aladin": "reg_aladin",
    "ants": "ANTs Rigid",
}


def register_with_tool(tool, fixed, moving, temporary_directory):
    """Run `tool` as a process, and return its resource usage and its transform."""
    if tool == "bregma":
        run = time_bregma(
            "register", fixed, moving, "-o", temporary_directory / "out", "--no-report"
        )
        return run, bregma.read_transform(temporary_directory / "out/transform.mat")
    if tool == "aladin":
        outputs = (
            "-aff",
            temporary_directory / "peer.txt",
            "-res",
            temporary_directory / "peer.nii.gz",
        )
        run = time_process("reg_aladin", "-ref", fixed, "-flo", moving, "-rigOnly", *outputs)
    else:
        run = time_process(
            PEER_PYTHON,
            Path(__file__).with_name("peers.py"),
            tool,
            fixed,
            moving,
            temporary_directory,
        )
    if tool == "ants":
        return run, bregma.read_transform(temporary_directory / "peer.mat")
    return run, Affine(np.loadtxt(temporary_directory / "peer.txt"))


def sample_rotation(rng, centre):
    angles = rng.uniform(-90, 90, 3)
    return Affine.from_linear(centre, Rotation.from_euler("xyz", angles, degrees=True).as_matrix())


def measure_peers(data_directory, temporary_directory, *, is_turned=True):
    """Compare all tools, with each T1's header as it is, or turned by up to 90° about each axis."""
    pairs, rng = load_real_pairs(data_directory), np.random.default_rng(0)
    poses = [sample_rotation(rng, p.t1.grid.centre) if is_turned else IDENTITY for p in pairs]
    for pair, pose in zip(pairs, poses, strict=True):
        bregma.write_image(
            transform_header(pair.t1, pose), temporary_directory / f"{pair.name}.nii.gz"
        )
    register_with_tool("bregma", *pairs[0].paths, temporary_directory)  # fills the compile cache

    def compute_row(tool):
        runs, errors = [], []
        for pair, pose in zip(pairs, poses, strict=True):
            run, transform = register_with_tool(
                tool,
                pair.paths[0],
                temporary_directory / f"{pair.name}.nii.gz",
                temporary_directory,
            )
            runs.append(run)
            errors.append(compute_mean_distance(transform, pose @ pair.truth, pair.points))
        successful_errors = [error for error in errors if error <= FAILURE_MM]
        return (
            TOOLS[tool],
            np.median([run.seconds for run in runs]),
            np.median([run.cpu_seconds for run in runs]),
            round(max(run.megabytes for run in runs)),
            f"{len(errors) - len(successful_errors)}/{len(errors)}",
            np.median(successful_errors) if successful_errors else "",
        )

    print_markdown_table(
        ("Tool", "Seconds", "CPU seconds", "Peak MB", "Failures", "Median error of the rest, mm"),
        map(compute_row, TOOLS),
    )


def measure_sizes(data_directory, temporary_directory):
    """Compare with greedy from the header pose, on thick slices, at 1 mm and at 10x the voxels."""
    small = [get_remind_path(data_directory, "T2"), get_remind_path(data_directory, "T1")]
    large = [temporary_directory / "large-T2.nii.gz", temporary_directory / "large-T1.nii.gz"]
    for source, path in zip(small, large, strict=True):
        scan = bregma.read_image(source)
        fine = bregma.resample(scan, onto=scan.grid.with_spacing(scan.grid.spacing / 10 ** (1 / 3)))
        bregma.write_image(fine.with_data(np.rint(fine.data).astype(np.int16)), path)
    points = sample_head_points(bregma.read_image(small[0]))
    register_with_tool("bregma", *small, temporary_directory)

    def compare_with_greedy(name, paths, truth, points):
        (bregma_run, transform), (greedy_run, greedy_transform) = (
            register_with_tool(t, *paths, temporary_directory) for t in ("bregma", "greedy")
        )
        errors = [
            compute_mean_distance(estimate, truth, points) if truth else ""
            for estimate in (transform, greedy_transform)
        ]
        ratio = f"{greedy_run.seconds / bregma_run.seconds:.1f}"
        disagreement_mm = compute_mean_distance(transform, greedy_transform, points)
        return (
            name,
            bregma_run.seconds,
            greedy_run.seconds,
            ratio,
            round(bregma_run.megabytes),
            *errors,
            disagreement_mm,
        )

    def generate_rows():
        for pair in load_real_pairs(data_directory):
            yield compare_with_greedy(pair.name, pair.paths, pair.truth, pair.points)
        yield compare_with_greedy("ReMIND, 1 mm", small, None, points)
        run = register_with_tool("bregma", *large, temporary_directory)[0]
        yield "ReMIND, ten times the voxels", run.seconds, "", "", round(run.megabytes), "", "", ""

    header = ("Pair", "Bregma, s", "greedy, s", "Ratio", "Bregma, MB")
    print_markdown_table((*header, "Bregma, mm", "greedy, mm", "Apart, mm"), generate_rows())


def measure_poses(data_directory, _):
    """Register from 200 random poses, half of them with permuted or resampled voxels."""

    def compute_row(seed, pair):
        rng, transforms = np.random.default_rng(seed), []
        for mode in ("header", "permuted", "header", "resampled") * 10:
            pose = sample_pose(rng)
            fit = register_linear(pair.flair, apply_pose(pair.t1, pose, mode))
            transforms.append(pose.inverse() @ fit.transform)
        errors = np.array(
            [compute_mean_distance(estimate, pair.truth, pair.points) for estimate in transforms]
        )
        spread = max(
            compute_mean_distance(*transform_pair, pair.points[::10])
            for transform_pair in combinations(transforms, 2)
        )
        return pair.name, f"{(errors > FAILURE_MM).sum()}/{len(errors)}", np.median(errors), spread

    header = ("Pair", "Failures", "Median error, mm", "Largest gap between two poses, mm")
    print_markdown_table(
        header,
        (compute_row(*indexed_pair) for indexed_pair in enumerate(load_real_pairs(data_directory))),
    )


def crop_slab(scan, rng):
    count, size = round(30 / scan.grid.spacing[2]), scan.grid.shape[2]
    first = rng.integers(size // 5, size - count - size // 8)
    return scan.crop_to_box(np.s_[:, :, first : first + count])


def add_neck(scan, rng):
    """Append a column 130 mm long and twice as bright as the scalp below the lowest slice."""
    count, (nx, ny, nz) = round(130 / scan.grid.spacing[2]), scan.grid.shape
    x, y = (np.indices((nx, ny)) - [[[nx / 2]], [[0.58 * ny]]]) * scan.grid.spacing[:2, None, None]
    texture = ndimage.gaussian_filter(rng.normal(size=(nx, ny, count)), 4)
    neck = np.percentile(scan.data, 99) * (2 + 0.4 * texture / texture.std())
    data = np.concatenate([neck * (np.hypot(x, y) < 55)[..., None], scan.data], axis=2)
    affine = scan.grid.affine @ Affine.rigid(shift=(0, 0, -count)).matrix
    return Volume(data.astype(np.float32), Grid((nx, ny, nz + count), affine))


def add_background_noise(scan, rng):
    outline = ndimage.gaussian_filter(scan.data.astype(float), (3, 3, 0)) > scan.data.mean() / 2
    head = ndimage.binary_fill_holes(outline, np.ones((3, 3, 1)))
    noise = rng.uniform(0, 1.2 * np.median(scan.data[head]), head.shape)
    return scan.with_data(np.where(head, scan.data, noise).astype(np.float32))


def strip_skull(scan, brain):
    return scan.with_data(scan.data * brain.data)


def measure_degraded_inputs(data_directory, _):
    """Register every pair under each degradation, from four poses."""
    pairs = load_real_pairs(data_directory)

    def get_flair_mask(pair):
        return bregma.resample_labels(pair.load_brain_mask(), pair.truth, onto=pair.flair.grid)

    degradations = {
        "T1 cut to a 30 mm slab": lambda pair, rng: (pair.flair, crop_slab(pair.t1, rng)),
        "FLAIR cut to a 30 mm slab": lambda pair, rng: (crop_slab(pair.flair, rng), pair.t1),
        "T1 with a long bright neck": lambda pair, rng: (pair.flair, add_neck(pair.t1, rng)),
        "T1 with noise for air": lambda pair, rng: (
            pair.flair,
            add_background_noise(pair.t1, rng),
        ),
        "T1 skull-stripped": lambda pair, _: (
            pair.flair,
            strip_skull(pair.t1, pair.load_brain_mask()),
        ),
        "FLAIR skull-stripped": lambda pair, _: (
            strip_skull(pair.flair, get_flair_mask(pair)),
            pair.t1,
        ),
    }

    def compute_row(name):
        rng, errors, passes = np.random.default_rng(0), [], []
        for pair in pairs * 4:
            (fixed, moving), pose = degradations[name](pair, rng), sample_pose(rng)
            result = bregma.register_scans(fixed, transform_header(moving, pose))
            errors.append(compute_mean_distance(result.transform, pose @ pair.truth, pair.points))
            passes.append(result.verdict.status == "pass")
        failed, passed = np.array(errors) > FAILURE_MM, np.array(passes)
        counts = (failed & passed).sum(), f"{(~failed & passed).sum()}/{(~failed).sum()}"
        return name, f"{failed.sum()}/{len(errors)}", np.median(errors), *counts

    header = ("Input", "Failures", "Median error, mm", "Failures that pass", "Successes that pass")
    print_markdown_table(header, map(compute_row, degradations))


def measure_mask_transfer(data_directory, temporary_directory):
    """Compare the command's mask with its T1 mask resampled by the reference transform."""
    pairs = load_real_pairs(data_directory)
    time_bregma("mask", *pairs[0].paths[::-1], "-o", temporary_directory)

    def compute_row(pair):
        run = time_bregma("mask", *pair.paths[::-1], "-o", temporary_directory)
        actual, source = (
            bregma.read_labels(temporary_directory / f"{n}.nii.gz") for n in ("mask", "t1_mask")
        )
        expected = bregma.resample_labels(source, pair.truth, onto=actual.grid)
        overlap = compute_dice(actual.data > 0, expected.data > 0)
        return pair.name, run.seconds, round(run.megabytes), f"{overlap:.4f}"

    print_markdown_table(
        ("Pair", "Seconds, with the report", "Peak MB", "Dice"), map(compute_row, pairs)
    )


def measure_ablation(data_directory, _):
    """Remove each of the paper's three design choices in turn, on 30 rotated headers."""
    pairs = load_real_pairs(data_directory)
    corrected = {pair.name: correct_bias(pair.t1, pair.load_brain_mask()) for pair in pairs}
    variants = {
        "All three": (True, MutualInformation, True),
        "Stripped T1": (False, MutualInformation, True),
        "Correlation ratio": (True, CorrelationRatio, True),
        "No wide search": (True, MutualInformation, False),
        "None of the three": (False, CorrelationRatio, False),
    }

    def compute_row(name):
        (is_whole_head, metric, wide), rng, errors = variants[name], np.random.default_rng(0), []
        for pair in pairs * 6:
            t1 = (
                corrected[pair.name]
                if is_whole_head
                else strip_skull(corrected[pair.name], pair.load_brain_mask())
            )
            pose = sample_rotation(rng, t1.grid.centre)
            transform = register_linear(
                pair.flair, transform_header(t1, pose), metric=metric, global_search=wide
            ).transform
            errors.append(compute_mean_distance(transform, pose @ pair.truth, pair.points))
        return (
            name,
            f"{sum(error > FAILURE_MM for error in errors)}/{len(errors)}",
            np.median(errors),
        )

    print_markdown_table(("Variant", "Failures", "Median error, mm"), map(compute_row, variants))


if __name__ == "__main__":
    run_sections(
        peers=measure_peers,
        peers_own_pose=partial(measure_peers, is_turned=False),
        sizes=measure_sizes,
        poses=measure_poses,
        hard_inputs=measure_degraded_inputs,
        mask=measure_mask_transfer,
        ablation=measure_ablation,
    )
