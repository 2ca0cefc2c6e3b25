"""Synthesis and the change mask: python benchmarks/synthesis.py DATA [SECTION ...]

The section `weights` trains what Bregma bundles, into benchmarks/.work/compact.safetensors.
"""

from dataclasses import replace
from itertools import islice

import numpy as np

import bregma
from bregma import resample, resample_labels
from bregma.commands.train import TrainingOptions, train
from bregma.geometry.filters import gaussian_filter_mm
from bregma.geometry.morphology import compute_depth_map, erode_mask
from bregma.measure.agreement import compute_dice
from bregma.measure.landmarks import compute_landmark_error
from bregma.measure.similarity import (
    compute_similarity_metrics,
    compute_spacing_sensitivity,
    compute_uncertainty_metrics,
)
from bregma.simulation.carving import add_cavity, add_shadow, sample_irregular_ball
from bregma.simulation.head import simulate_head
from bregma.simulation.sweep import Surgery, simulate_sweep
from bregma.synthesis.inference import predict_mri
from bregma.synthesis.pairs import TrainingPair
from bregma.synthesis.presets import PRESETS, Weights
from bregma.synthesis.published import predict_with_resvit
from bregma.synthesis.registered_pair import RegisteredPair
from bregma.synthesis.training import Trainer
from bregma.synthesis.weights import read_bundled_weights, read_weights, write_weights
from bregma.ultrasound.cavity_segmentation import segment_resection_cavity
from bregma.ultrasound.normalisation import NormalisedUltrasound
from bregma.ultrasound.sweep import analyse_sweep
from bregma.workflows.synthesis import anchor_on_synthesis
from harness import (
    SWEEP_CASES,
    WORK_DIRECTORY,
    get_remind_path,
    load_remind_head,
    print_markdown_table,
    run_sections,
    time_bregma,
)

REAL_PAIRS = (("Case2", "T1"), ("Case23", "T1"), ("Case24", "T1"), ("Case24", "FLAIR"))
SPACINGS = ((0.5, 0.5, 0.5), (0.66, 0.66, 1), (0.86, 0.86, 2), (1, 1, 1), (1, 1, 3))
# Gamma, gain, and the black level as a fraction of the median.
GREY_MAPS = (
    (1, 1, 0),
    (0.5, 1, 0),
    (2.2, 1, 0),
    (1, 3, 0),
    (1, 1, 0.5),
    (1.5, 0.5, 0.25),
    (2.2, 0.5, 0.5),
    (2.2, 3, 0.5),
    (0.5, 3, 0.5),
)
# The patch size, the batch size and a multiplier of the learning rate.
SHORT_RUNS = {"resvit-2.5d": (64, 3, 10), "resvit-3d": (24, 2, 6), "syndiff-2.5d": (64, 3, 10)}


def train_cached_weights(name, plan, sources=(), **options):
    path = WORK_DIRECTORY / f"{name}.safetensors"
    if not path.exists():
        train(sources, path, plan, cache=WORK_DIRECTORY / "pairs", **options)
    return path


def train_compact_weights(data_directory, excluded_case=None):
    """Pretrain on simulation, then fine-tune on the real pairs except `excluded_case`."""
    controls = data_directory / "controls"
    base = train_cached_weights(
        "base", TrainingOptions(steps=10000, validation=0), simulate=controls
    )
    plan = TrainingOptions(
        steps=1000, validation=0, leave_out=(excluded_case,) if excluded_case else ()
    )
    name = f"without-{excluded_case}" if excluded_case else "compact"
    return train_cached_weights(
        name, plan, [data_directory / "ultrasound"], simulate=controls, start=base
    )


def print_weights_path(data_directory, temporary_directory):
    print(train_compact_weights(data_directory))


def read_pair(data_directory, case, contrast):
    directory = data_directory / "ultrasound" / case
    return [bregma.read_image(directory / f"{case}-{n}.nii.gz") for n in (contrast, "US-before")]


def compute_whole_sweep_spearman(synthesis):
    """Return the rank correlation between the saved uncertainty and the saved image's error."""
    registered_pair = synthesis.pair
    prediction, is_valid = (
        resample(synthesis.image, onto=registered_pair.mri.grid),
        np.isfinite(registered_pair.mri.data),
    )
    error = np.abs(
        registered_pair.levels.normalise_intensities(prediction.data) - registered_pair.mri.data
    )[is_valid]
    return compute_uncertainty_metrics(synthesis.confidence.data[is_valid], error).spearman


def evaluate_real_pair(data_directory, case, contrast):
    """Return one row for each table of `measure_real_pairs`."""
    mri, ultrasound = read_pair(data_directory, case, contrast)
    shift, name = bregma.correct_brain_shift(mri, ultrasound), f"{case} {contrast}"
    initial_weights = read_weights(train_compact_weights(data_directory, excluded_case=case))
    synthesis = bregma.synthesise_mri(shift, ultrasound, initial_weights, adapt=True)
    measures, held_out = synthesis.measures, synthesis.measures.held_out
    scores, baseline = held_out.synthesis, max(held_out.constant_psnr_db, held_out.lookup_psnr_db)
    fidelity = [name, scores.psnr_db, baseline, held_out.gain_db, scores.ncc, scores.mae]
    checks = [name, held_out.confidence.spearman, held_out.confidence.ause]
    checks.append(compute_whole_sweep_spearman(synthesis))
    checks.append(measures.ncc_of_ultrasound_and_synthesis)
    mri_points, sweep_points = bregma.read_landmark_pairs(
        next(data_directory.glob(f"ultrasound/{case}/*.tag"))
    )
    network = read_weights(
        train_cached_weights("synthmorph", TrainingOptions("synthmorph", steps=200))
    )
    shifts = [shift, *(anchor_on_synthesis(shift, synthesis, w) for w in (None, network))]
    errors = [
        compute_landmark_error(item.transform, sweep_points, mri_points).tre_mm for item in shifts
    ]
    return [*fidelity, scores.ssim_inside], [*checks, measures.change_percent], [name, *errors]


def measure_real_pairs(data_directory, temporary_directory):
    fidelity, checks, errors = zip(
        *(evaluate_real_pair(data_directory, *pair) for pair in REAL_PAIRS), strict=True
    )
    print_markdown_table(
        ("Pair", "PSNR", "Better baseline", "Gain", "NCC", "MAE", "SSIM inside"), fidelity
    )
    coherence = ("NCC of US and synthesis", "Changed %")
    print_markdown_table(("Pair", "Spearman", "AUSE", "Whole sweep", *coherence), checks)
    print_markdown_table(
        ("Landmark error", "Default", "Anchored by optimising", "By network"), errors
    )


def sample_lesion(brain, rng, radius):
    """Sample an irregular ball of `radius` mm just below the superior surface of `brain`."""
    coarse = gaussian_filter_mm(resample(brain, onto=brain.grid.with_spacing(3.0)), 4.0)
    depth = compute_depth_map(coarse.with_data(coarse.data > 0.5))
    candidate_points = coarse.grid.to_world(np.argwhere(np.abs(depth - radius - 5) < 2))
    centre = rng.choice(
        candidate_points[candidate_points[:, 2] > np.percentile(candidate_points[:, 2], 65)]
    )
    grid = bregma.Grid.from_points(centre[None], 1.0, 2 * radius)
    return sample_irregular_ball(grid, centre, radius, rng)


def generate_heads(data_directory):
    """Yield a name, an MRI, its brain mask and a mask to resect."""
    for seed, name in enumerate(("T2", "T1")):
        mri, mask = load_remind_head(data_directory, name)
        yield f"Real {name}", mri, mask, sample_lesion(mask, np.random.default_rng(seed), 15)
    head = simulate_head(1, tumour=True)
    for contrast in ("t2", "flair"):
        yield f"Simulated {contrast.upper()}", head.simulate_mri(contrast), head.brain, head.tumour


def register_pair(mri, ultrasound):
    shift = bregma.correct_brain_shift(mri, ultrasound)
    return RegisteredPair.from_registration(mri, ultrasound, shift.sweep, shift.transform, 1.0)


def measure_resections(data_directory, temporary_directory):
    """Segment simulated resections with 6 mm of sag, a shadow and posterior enhancement."""

    def generate_rows():
        for number, (name, *head) in enumerate(generate_heads(data_directory)):
            for rim, blood in ((0, False), (3, True), (5, True)):
                surgery = Surgery(resected=True, rim_mm=rim, blood=blood)
                seed = 10 * number + rim
                simulated = simulate_sweep(*head, surgery, bright_fluid="T2" in name, seed=seed)
                segmentation = register_pair(head[0], simulated.ultrasound).change.cavity
                cavity, residual_tumour, shadow = (
                    resample_labels(mask, onto=segmentation.grid).data
                    for mask in (simulated.cavity, simulated.tumour, simulated.shadow)
                )
                marked = [
                    100 * segmentation.data[m].mean() if m.any() else ""
                    for m in (residual_tumour, shadow & ~cavity)
                ]
                yield name, rim, compute_dice(segmentation.data, cavity), *marked

    print_markdown_table(
        ("MRI", "Rim mm", "Dice", "Rim marked %", "Shadow marked %"), generate_rows()
    )


def generate_cavity_variants(normalised, rng):
    """Yield a real sweep with each of four kinds of cavity, then with a shadow and no cavity."""
    image, depth = normalised.image, compute_depth_map(normalised.inside)
    for variant in ("saline", "blood", "dimmed", "noise", "shadow"):
        radius = rng.uniform(7, 12)
        centre = image.grid.to_world(
            rng.choice(np.argwhere(depth > min(radius + 3, depth.max() - 2)))
        )
        cavity = sample_irregular_ball(image.grid, centre, radius, rng)
        if variant == "shadow":
            yield add_shadow(image, centre, radius / 2, normalised.apex, rng), None
        elif variant == "dimmed":
            yield (
                image.with_data(image.data * (1 - 0.85 * gaussian_filter_mm(cavity, 1.0).data)),
                cavity,
            )
        elif variant == "noise":
            noise = 0.25 * rng.rayleigh(0.8, depth.shape) + 0 * image.data
            yield image.with_data(np.where(cavity.data, noise, image.data)), cavity
        else:
            yield add_cavity(image, cavity, normalised.apex, rng, blood=variant == "blood"), cavity


def measure_inserted_cavities(data_directory, temporary_directory):
    """Print Dice, or the percentage of the sweep marked where there is no cavity.

    A sweep without an MRI is assumed to be all tissue, so marked ventricles count as errors.
    """

    def generate_rows():
        for seed, path in enumerate(sorted(data_directory.glob("ultrasound/*/*US-before.nii.gz"))):
            case, ultrasound = path.name.split("-")[0], bregma.read_image(path)
            normalised = NormalisedUltrasound.from_sweep(ultrasound, analyse_sweep(ultrasound), 0.5)
            csf_fraction = normalised.image.with_data(np.zeros_like(normalised.image.data))
            if case in SWEEP_CASES:
                registered_pair = register_pair(*read_pair(data_directory, case, SWEEP_CASES[case]))
                csf_fraction = registered_pair.mri.with_data(
                    registered_pair.levels.compute_non_tissue_fraction(
                        registered_pair.levels.denormalise_intensities(registered_pair.mri.data)
                    )
                )
            row, inside = [case], normalised.inside.data
            for image, cavity in [
                (normalised.image, None),
                *generate_cavity_variants(normalised, np.random.default_rng(100 + seed)),
            ]:
                segmentation = segment_resection_cavity(
                    NormalisedUltrasound(image, normalised.probe), csf_fraction
                ).cavity.data
                row.append(
                    compute_dice(segmentation, cavity.data & inside)
                    if cavity
                    else 100 * segmentation[inside].mean()
                )
            yield row

    print_markdown_table(
        ("Sweep", "As it is %", "Saline", "Blood", "Dimmed", "Noise", "Shadow %"), generate_rows()
    )


def apply_grey_map(ultrasound, gamma, gain, black_fraction):
    """Apply gamma and gain, clip at 255, and subtract `black_fraction` of the median.

    An 8-bit sweep stays in 8 bits. Voxels that reach 0 can't be told from the background.
    """
    values = np.clip(255 * gain * (ultrasound.data / np.float32(255)) ** gamma, 0, 255)
    values = np.maximum(values - black_fraction * np.median(values[values > 0]), 0)
    is_8_bit = ultrasound.data.dtype == np.uint8
    return ultrasound.with_data(np.round(values).astype(np.uint8) if is_8_bit else values)


def segment_cavity(ultrasound):
    """Segment a sweep as if its MRI showed tissue everywhere, which is the strictest test."""
    normalised = NormalisedUltrasound.from_sweep(ultrasound, analyse_sweep(ultrasound), 0.5)
    return segment_resection_cavity(
        normalised, normalised.image.with_data(np.zeros_like(normalised.image.data))
    ).cavity


def generate_cavity_sweeps(paths):
    """Yield each real sweep with a carved cavity, then simulated resections, with their masks."""
    for index, path in enumerate(paths):
        ultrasound = bregma.read_image(path)
        normalised = NormalisedUltrasound.from_sweep(ultrasound, analyse_sweep(ultrasound), 0.5)
        variants = generate_cavity_variants(normalised, np.random.default_rng(500 + index))
        image, cavity = next(islice(variants, index % 4, None))
        values = np.nan_to_num(image.data) * np.median(ultrasound.data[ultrasound.data > 0])
        yield image.with_data(values.astype(np.float32)), cavity
    head = simulate_head(2, spacing=1.5, tumour=True)
    for rim_mm in (0, 3):
        surgery = Surgery(resected=True, rim_mm=rim_mm, blood=rim_mm > 0)
        simulated = simulate_sweep(
            head.simulate_mri("t1"), head.brain, head.tumour, surgery, seed=rim_mm
        )
        yield simulated.ultrasound, simulated.cavity


def measure_grey_maps(data_directory, temporary_directory):
    """Count false cavities in the real sweeps, and score true ones, under each grey map."""
    paths = sorted(data_directory.glob("ultrasound/*/*US-before.nii.gz"))
    unoperated = [bregma.read_image(path) for path in paths]
    operated = list(generate_cavity_sweeps(paths))

    def generate_rows():
        for grey_map in GREY_MAPS:
            false_count = sum(
                segment_cavity(apply_grey_map(sweep, *grey_map)).data.any() for sweep in unoperated
            )
            scores = []
            for sweep, cavity in operated:
                segmentation = segment_cavity(apply_grey_map(sweep, *grey_map))
                scores.append(
                    compute_dice(
                        segmentation.data, resample_labels(cavity, onto=segmentation.grid).data
                    )
                )
            found_count = sum(score >= 0.7 for score in scores)
            yield *grey_map, int(false_count), found_count, np.median(scores), min(scores)

    found_title = f"Dice over 0.7, of {len(operated)}"
    titles = ("Gamma", "Gain", "Black level", "False cavities", found_title, "Median", "Lowest")
    print_markdown_table(titles, generate_rows())


def measure_cavity_appearance(data_directory, temporary_directory):
    """Print the cavity's median intensity, scaled from tissue (0) to the patient's CSF (1)."""

    def generate_rows():
        for case, contrast in (("Case23", "T1"), ("Case24", "FLAIR")):
            mri, ultrasound = read_pair(data_directory, case, contrast)
            normalised = NormalisedUltrasound.from_sweep(ultrasound, analyse_sweep(ultrasound), 0.5)
            image, cavity = next(generate_cavity_variants(normalised, np.random.default_rng(0)))
            ultrasound = image.with_data(np.nan_to_num(image.data))
            shift = bregma.correct_brain_shift(mri, ultrasound)
            initial_weights = read_weights(
                train_compact_weights(data_directory, excluded_case=case)
            )
            synthesis = bregma.synthesise_mri(shift, ultrasound, initial_weights)
            volumes, levels = synthesis.volumes(shift.navigation), synthesis.pair.levels
            inside = resample_labels(cavity, onto=volumes["simri"].grid).data
            images = (shift.navigation.mri, volumes["simri"], volumes["updated"])
            csf_fraction = [
                levels.compute_csf_fraction(np.median(item.data[inside])) for item in images
            ]
            yield (
                f"{case} {contrast}",
                *map(float, csf_fraction),
                compute_dice(volumes["change"].data, inside),
            )

    print_markdown_table(("Carved into", "MRI", "simri", "updated", "Dice"), generate_rows())


def simulate_training_pair(seed):
    """Simulate a sweep of a head with a tumour, and pair it with the T1."""
    head = simulate_head(seed, spacing=1.5, tumour=True)
    mri = head.simulate_mri("t1")
    simulated = simulate_sweep(mri, head.brain, head.tumour, Surgery(shadow=False), seed=seed)
    registered_pair = RegisteredPair.from_registration(
        mri, simulated.ultrasound, analyse_sweep(simulated.ultrasound), simulated.truth, 1.0
    )
    return TrainingPair(str(seed), registered_pair.echoes, {"t1": registered_pair.mri})


def measure_generators(data_directory, temporary_directory):
    """Train each generator briefly at width 8 on two simulated heads, and score it on a third."""
    *pairs, test_pair = map(simulate_training_pair, range(3))
    truth = test_pair.targets["t1"].data
    inside, truth = np.isfinite(truth), np.nan_to_num(truth)
    constant = compute_similarity_metrics(
        np.full_like(truth, truth[inside].mean()), truth, inside
    ).psnr_db

    def generate_rows():
        for preset, (patch, batch, rate_factor) in SHORT_RUNS.items():
            model_config, training_config = PRESETS[preset]
            model_config = replace(model_config, width=8, patch=patch, blocks=3, contrasts=("t1",))
            # As at full size, a window spans about the whole sweep.
            model_config = (
                replace(model_config, spacing=(3.0,) * 3)
                if model_config.dimensions == 3
                else model_config
            )
            phases = tuple(
                replace(phase, rate=rate_factor * phase.rate) for phase in training_config.phases
            )
            training_config = replace(
                training_config,
                phases=phases,
                steps=300,
                batch=batch,
                accumulation=1,
            )
            list((training := Trainer(model_config, training_config, pairs)).run_steps())
            weights = Weights(model_config, training.get_tensors())
            if model_config.family == "published_resvit":
                prediction = predict_with_resvit(weights, test_pair.echoes, truth[inside])
            else:
                (prediction,) = predict_mri(weights, test_pair.echoes)
            scores = compute_similarity_metrics(prediction.image.data, truth, inside)
            yield preset, scores.psnr_db, constant, scores.ncc

    print_markdown_table(("Generator", "PSNR", "Constant", "NCC"), generate_rows())


def measure_spacing(data_directory, temporary_directory):
    """Print PSNR against the registered MRI as the sweep's spacing grows, without fine-tuning."""

    def generate_rows():
        for case, contrast in SWEEP_CASES.items():
            initial_weights, (mri, ultrasound) = (
                read_weights(train_compact_weights(data_directory, case)),
                read_pair(data_directory, case, contrast),
            )
            registered_pair, psnr = register_pair(mri, ultrasound), []
            grid, is_valid = (
                registered_pair.mri.grid,
                erode_mask(registered_pair.echoes.inside, 3).data
                & np.isfinite(registered_pair.mri.data),
            )
            for sizes in SPACINGS:
                coarse = resample(
                    registered_pair.fine.image, onto=grid.with_spacing(sizes), fill=np.nan
                )
                normalised = NormalisedUltrasound(
                    resample(coarse, onto=grid, fill=np.nan), registered_pair.echoes.probe
                )
                prediction = predict_mri(initial_weights, normalised, pass_count=1)[
                    initial_weights.config.contrasts.index(contrast.lower())
                ]
                psnr.append(
                    compute_similarity_metrics(
                        prediction.image.data, np.nan_to_num(registered_pair.mri.data), is_valid
                    ).psnr_db
                )
            yield case, *psnr, compute_spacing_sensitivity(SPACINGS, psnr)

    print_markdown_table(
        ("Pair", *(" x ".join(map(str, s)) for s in SPACINGS), "Sensitivity"), generate_rows()
    )


def measure_speed(data_directory, temporary_directory):
    """Time whole processes with reports, on a real whole-head T2 and a simulated resection."""
    _, mri, *masks = next(generate_heads(data_directory))
    simulated = simulate_sweep(mri, *masks, Surgery(resected=True), bright_fluid=True)
    bregma.write_image(simulated.ultrasound, sweep := temporary_directory / "us.nii.gz")
    write_weights(read_bundled_weights(), weights_path := temporary_directory / "ready.safetensors")
    command = (
        "intraop",
        get_remind_path(data_directory, "T2"),
        sweep,
        "-o",
        temporary_directory / "out",
    )

    def generate_rows():
        for name, options in (("Ready weights", ("--weights", weights_path)), ("Default", ())):
            run = time_bregma(*command, *options)
            images = [
                bregma.read_image(temporary_directory / f"out/navigation/{n}.nii.gz")
                for n in ("mri", "simri", "updated")
            ]
            inside = resample_labels(simulated.cavity, onto=images[0].grid).data
            yield name, *run, *(float(np.median(image.data[inside])) for image in images)

    print_markdown_table(
        ("Run", "Seconds", "MB", "CPU s", "Cavity in the MRI", "simri", "updated"), generate_rows()
    )


if __name__ == "__main__":
    run_sections(
        weights=print_weights_path,
        real=measure_real_pairs,
        resections=measure_resections,
        carved=measure_inserted_cavities,
        grey_maps=measure_grey_maps,
        appearance=measure_cavity_appearance,
        generators=measure_generators,
        spacing=measure_spacing,
        speed=measure_speed,
    )
