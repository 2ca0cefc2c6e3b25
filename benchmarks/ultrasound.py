"""`intraop` without synthesis: python benchmarks/ultrasound.py DATA [SECTION ...]"""

import json

import nibabel
import numpy as np
from scipy import optimize, stats

import bregma
from bregma import Affine, Grid, Volume, Warp
from bregma.geometry import sample_volume
from bregma.geometry.morphology import compute_depth_map, compute_distance_map, erode_mask
from bregma.io.points import write_points
from bregma.measure.jacobian import compute_jacobian_statistics
from bregma.measure.landmarks import compute_landmark_error
from bregma.registration.pyramid import sample_mask_points
from bregma.simulation.sweep import Surgery, simulate_sweep
from bregma.synthesis.levels import mask_padding
from bregma.ultrasound.sweep import analyse_sweep
from harness import (
    SWEEP_CASES,
    compute_mean_distance,
    get_remind_path,
    get_sweep_paths,
    load_remind_head,
    print_markdown_table,
    run_sections,
    sample_direction,
    time_bregma,
    time_process,
    transform_header,
)

REGISTRATION_ONLY_OPTIONS = ("--no-synthesis", "--no-report")


def estimate_flair_offset(slab, t1):
    """Return the shift from FLAIR points to T1 points that maximises mutual information."""
    slab, t1 = mask_padding(slab), mask_padding(t1)
    points = sample_mask_points(slab.with_data(np.isfinite(slab.data)), 30_000)
    # Points off the lattice keep interpolation from favouring whole-voxel shifts.
    points = points + np.random.default_rng(0).uniform(-0.5, 0.5, points.shape)
    # A fixed set of points keeps the overlap from changing with the shift.
    points = points[
        sample_volume(erode_mask(t1.with_data(np.isfinite(t1.data)), 4.0), points, "nearest")
    ]
    flair_values = sample_volume(slab, points, fill=np.nan)

    def compute_cost(shift):
        values = np.stack([flair_values, sample_volume(t1, points + shift, fill=np.nan)])
        ranks = stats.rankdata(values[:, np.isfinite(values).all(axis=0)], axis=1)
        joint = np.histogram2d(*ranks, bins=24)[0]
        marginal_entropy = stats.entropy(joint.sum(axis=0)) + stats.entropy(joint.sum(axis=1))
        return stats.entropy(joint.ravel()) - marginal_entropy

    options = {"initial_simplex": np.vstack([np.zeros(3), np.eye(3)]), "xatol": 0.01}
    return optimize.minimize(compute_cost, np.zeros(3), method="Nelder-Mead", options=options).x


def read_case(data_directory, case):
    """Return the MRI, the sweep and the landmarks, with case 2's moved from its FLAIR to its T1."""
    mri, ultrasound, tag = get_sweep_paths(data_directory, case)
    mri_points, sweep_points = bregma.read_landmark_pairs(tag)
    mri = bregma.read_image(mri)
    if case == "Case2":
        slab = bregma.read_image(data_directory / "ultrasound/slabs/Case2-FLAIR-slab.nii.gz")
        mri_points = mri_points.apply_transform(
            Affine.rigid(shift=estimate_flair_offset(slab, mri))
        )
    return mri, bregma.read_image(ultrasound), sweep_points, mri_points


def run_reg_aladin(mri, ultrasound, directory):
    """Run reg_aladin with the challenge's winning settings, into affine.txt in `directory`."""
    options = []
    for path, name in ((ultrasound, "rmask"), (mri, "fmask")):
        bregma.write_image(bregma.read_image(path).as_mask(), directory / f"{name}.nii.gz")
        options += [f"-{name}", directory / f"{name}.nii.gz"]
    options += ["-ref", ultrasound, "-flo", mri, "-res", directory / "result.nii.gz"]
    rigid = "-noSym -nac -ln 2 -lp 10"
    return time_process("reg_aladin", *options, *rigid.split(), "-aff", directory / "affine.txt")


def run_niftyreg(mri, ultrasound, directory):
    """Run reg_aladin, then the paper's deformable stage."""
    linear = run_reg_aladin(mri, ultrasound, directory)
    affine, grid, field = (directory / name for name in ("affine.txt", "grid.nii", "field.nii"))
    options = ["-ref", ultrasound, "-flo", mri, "-res", directory / "result.nii.gz"]
    options += ["-rmask", directory / "rmask.nii.gz", "-aff", affine, "-cpp", grid]
    deformable = "--mindssc 1 -sx 5 -be 0.005"
    spline = time_process("reg_f3d", *options, *deformable.split())
    time_process("reg_transform", "-ref", ultrasound, "-disp", grid, field)
    image = nibabel.load(field)
    warp = Warp(image.get_fdata()[:, :, :, 0], Grid(image.shape[:3], image.affine))
    return (Affine(np.loadtxt(affine)), linear.cpu_seconds), (
        warp,
        linear.cpu_seconds + spline.cpu_seconds,
    )


def measure_peers(data_directory, temporary_directory):
    """Print the mean landmark error in mm, and in brackets that without the mean offset."""
    rows = {}
    time_bregma(
        "intraop",
        *get_sweep_paths(data_directory, "Case24")[:2],
        "-o",
        temporary_directory / "out",
        *REGISTRATION_ONLY_OPTIONS,
    )
    for case in SWEEP_CASES:
        paths, (_, _, sweep_points, mri_points) = (
            get_sweep_paths(data_directory, case),
            read_case(data_directory, case),
        )
        landmarks = temporary_directory / "landmarks.tag"
        write_points(mri_points, landmarks, paired_with=sweep_points)
        run = time_bregma(
            "intraop",
            *paths[:2],
            "--landmarks",
            landmarks,
            "-o",
            temporary_directory / "out",
            *REGISTRATION_ONLY_OPTIONS,
        )
        measures = json.loads((temporary_directory / "out/summary.json").read_text())["measures"]
        aladin, f3d = run_niftyreg(*paths[:2], temporary_directory)
        landmark_fit = Affine.from_point_pairs(
            sweep_points.coordinates, mri_points.coordinates, rigid=True
        )
        baselines = {
            "As tracked": (Affine.rigid(), None),
            "reg_aladin": aladin,
            "then reg_f3d": f3d,
            "Rigid fit to the landmarks themselves": (landmark_fit, None),
        }
        results = {
            name: (vars(compute_landmark_error(t, sweep_points, mri_points)), s)
            for name, (t, s) in baselines.items()
        }
        results["Bregma, linear stage"] = measures["landmarks_after_linear_stage"], None
        results["Bregma"] = measures["landmarks"], run.cpu_seconds
        for name, result in results.items():
            rows.setdefault(name, []).append(result)

    def compute_row(name):
        errors = np.array([(e["tre_mm"], e["without_mean_offset_mm"]) for e, _ in rows[name]])
        cells = [
            f"{error_mm:.2f} ({centred_error_mm:.2f})"
            for error_mm, centred_error_mm in (*errors, errors.mean(axis=0))
        ]
        return name, *cells, ", ".join(f"{s:.1f}" for _, s in rows[name] if s)

    print_markdown_table(("Method", *SWEEP_CASES, "Mean", "CPU seconds"), map(compute_row, rows))


def perturb_mri(mri, centre, rng):
    """Pad the MRI asymmetrically, and move it by up to 15 mm and 10 degrees."""
    pads = rng.integers(0, 30, (3, 2))
    affine = mri.grid.affine @ Affine.rigid(shift=-pads[:, 0]).matrix
    padded = Volume(np.pad(mri.data, pads), Grid(tuple(mri.grid.shape + pads.sum(axis=1)), affine))
    degrees, shift = (sample_direction(rng) * limit * rng.random() ** (1 / 3) for limit in (10, 15))
    pose = Affine.rigid(degrees, shift, centre)
    return transform_header(padded, pose), pose


def measure_initialisations(data_directory, _):
    """Compare 20 seeded initial poses per case with that case's unperturbed result."""

    def compute_row(case):
        mri, ultrasound, sweep_points, _ = read_case(data_directory, case)
        reference, rng = bregma.correct_brain_shift(mri, ultrasound), np.random.default_rng(0)
        mask_points, distances, pass_count, folded_count = (
            sample_mask_points(reference.sweep.mask, 4000),
            [],
            0,
            0,
        )
        for _ in range(20):
            moved, pose = perturb_mri(mri, ultrasound.grid.centre, rng)
            result = bregma.correct_brain_shift(moved, ultrasound)
            transforms = result.transform, pose @ reference.transform
            distances.append(
                [
                    compute_mean_distance(*transforms, points)
                    for points in (sweep_points.coordinates, mask_points)
                ]
            )
            pass_count += result.verdict.status == "pass"
            folded_count += compute_jacobian_statistics(result.transform).folding_percent > 0
        return case, *np.max(distances, axis=0), f"{pass_count}/20", folded_count

    header = ("Case", "Largest gap at the landmarks, mm", "Over the sweep, mm", "Pass", "Folded")
    print_markdown_table(header, map(compute_row, SWEEP_CASES))


def simulate_resection(mri, brain, seed, *, bright_fluid):
    """Simulate 10 mm of sag over a cavity at the convexity. Odd seeds add a tracking error."""
    rng, points, depth = (
        np.random.default_rng(seed),
        mri.grid.compute_points(),
        compute_depth_map(brain),
    )
    offsets = points - points[brain.data].mean(axis=0)
    sites = points[
        (np.abs(depth - 16) < 1) & (offsets[..., 2] > 20) & (np.abs(offsets[..., 0]) > 18)
    ]
    site = sites[rng.integers(len(sites))]
    blob = np.linalg.norm((points - site) / rng.uniform(11, 15, 3), axis=-1) < 1
    tracking = Affine.rigid(*rng.normal(0, 2.5, (2, 3)) * (seed % 2), site)
    surgery = Surgery(10.0, tracking, resected=True, rim_mm=seed % 3 * 2.0, blood=seed % 4 > 1)
    sweep = simulate_sweep(
        mri, brain, mri.with_data(blob), surgery, bright_fluid=bright_fluid, seed=seed
    )
    return sweep, tracking


def compute_rigid_and_deformable_errors(result, truth, points):
    """Return the residual error of the best rigid fit, and the error of `result`, in mm."""
    rigid = Affine.from_point_pairs(points, truth(points), rigid=True)
    return compute_mean_distance(rigid, truth, points), compute_mean_distance(
        result.transform, truth, points
    )


def measure_simulated_sag(data_directory, _):
    """Measure the error on resections simulated from the real ReMIND T2."""
    t2, brain = load_remind_head(data_directory, "T2")
    height = compute_distance_map(brain)
    skull = t2.grid.to_world(np.argwhere((height > 4) & (height < 9))[::50])

    def compute_row(seed):
        sweep, tracking = simulate_resection(t2, brain, 10 + seed, bright_fluid=True)
        result = bregma.correct_brain_shift(t2, sweep.ultrasound)
        points, bone = (
            sample_mask_points(sweep.tissue, 4000).astype(float),
            tracking.inverse()(skull),
        )
        skull_deformation = np.linalg.norm(result.transform(bone) - result.tracking(bone), axis=1)
        round_trip = np.linalg.norm(result.inverse(result.transform(points)) - points, axis=1)
        return (
            seed,
            *compute_rigid_and_deformable_errors(result, sweep.truth, points),
            result.shift.estimated_error_mm,
            " to ".join(
                f"{compute_mean_distance(t, tracking, bone):.1f}"
                for t in (Affine.rigid(), result.transform)
            ),
            np.percentile(skull_deformation, 99),
            np.percentile(round_trip, 99),
            compute_jacobian_statistics(result.transform).least_jacobian,
            result.verdict.status,
        )

    header = ("Seed", "Best rigid, mm", "Bregma, mm", "Its own estimate, mm", "Skull's error, mm")
    extra = ("Skull bent, p99 mm", "Inverse, p99 mm", "Least Jacobian", "Verdict")
    print_markdown_table((*header, *extra), map(compute_row, range(6)))


def add_simulated_sag(ultrasound, rng):
    """Add 10 mm of sag to a real sweep, off centre and unlike the registration's sag model."""
    sweep = analyse_sweep(ultrasound)
    inward = sample_mask_points(sweep.mask, 2000).mean(axis=0) - sweep.probe
    inward /= np.linalg.norm(inward)
    grid = Grid.from_points(ultrasound.grid.corners, 2.0, 20.0)
    offsets = (
        grid.compute_points()
        - sweep.probe
        - 6 * inward
        - 6 * np.cross(inward, sample_direction(rng))
    )
    depth = offsets @ inward
    lateral_distance = np.linalg.norm(offsets - depth[..., None] * inward, axis=-1)
    profile = np.exp(-((lateral_distance / 30) ** 2) / 2) / (1 + (np.maximum(depth, 0) / 25) ** 2)
    sag = Warp(-10 * profile[..., None] * Affine.rigid(20 * sample_direction(rng))(inward), grid)
    onto = ultrasound.grid.pad_by_margin(10)
    inside = bregma.resample_labels(sweep.mask, sag, onto=onto).data
    return Volume(bregma.resample(ultrasound, sag, onto=onto).data * inside, onto), sag


def measure_added_sag(data_directory, _):
    """Measure the recovery of a known sag added to real sweeps, relative to their own result."""

    def generate_rows():
        for case in SWEEP_CASES:
            mri, ultrasound, _, _ = read_case(data_directory, case)
            reference = bregma.correct_brain_shift(mri, ultrasound).transform
            for seed in range(3):
                deformed, sag = add_simulated_sag(ultrasound, np.random.default_rng(seed))
                result = bregma.correct_brain_shift(mri, deformed)
                points = sample_mask_points(result.sweep.mask, 4000).astype(float)
                yield (
                    case,
                    seed,
                    *compute_rigid_and_deformable_errors(result, reference @ sag, points),
                    result.verdict.status,
                )

    print_markdown_table(
        ("Case", "Seed", "Best rigid, mm", "Bregma, mm", "Verdict"), generate_rows()
    )


def measure_native_resolution(data_directory, temporary_directory):
    """Time a simulated sweep at 0.13 x 0.13 x 0.5 mm against the whole ReMIND T2."""
    sweep, _ = simulate_resection(*load_remind_head(data_directory, "T2"), 11, bright_fluid=True)
    grid = sweep.ultrasound.grid.pad_by_margin(8).with_spacing((0.13, 0.13, 0.5))
    raw = bregma.resample(sweep.ultrasound, onto=grid, interpolation="nearest")
    bregma.write_image(raw, temporary_directory / "raw.nii.gz")
    arguments = (
        "intraop",
        get_remind_path(data_directory, "T2"),
        temporary_directory / "raw.nii.gz",
        "-o",
        temporary_directory / "out",
        *REGISTRATION_ONLY_OPTIONS,
    )
    time_bregma(*arguments)
    run, transform = (
        time_bregma(*arguments),
        bregma.read_transform(temporary_directory / "out/transform.nii.gz"),
    )
    error = compute_mean_distance(transform, sweep.truth, sample_mask_points(sweep.tissue, 4000))
    size = " x ".join(map(str, grid.shape))
    print_markdown_table(
        ("Sweep", "Seconds", "Peak MB", "Error, mm"),
        [(size, run.seconds, round(run.megabytes), error)],
    )


if __name__ == "__main__":
    run_sections(
        peers=measure_peers,
        starts=measure_initialisations,
        simulated_sag=measure_simulated_sag,
        added_sag=measure_added_sag,
        raw_size=measure_native_resolution,
    )
