"""Open cavities, later sweeps and inpainting: python benchmarks/resection.py DATA [SECTION ...]"""

from itertools import product
from typing import get_args

import numpy as np

import bregma
from bregma import resample_labels
from bregma.geometry import sample_volume
from bregma.geometry.filters import gaussian_filter_mm
from bregma.geometry.morphology import dilate_mask, erode_mask
from bregma.measure.agreement import compute_dice
from bregma.registration.pyramid import sample_mask_points
from bregma.simulation.head import simulate_head
from bregma.simulation.later_sweep import simulate_later_sweep
from bregma.simulation.open_cavity import CavityContents, carve_open_cavity
from bregma.simulation.sweep import Surgery, simulate_sweep
from bregma.ultrasound.normalisation import NormalisedUltrasound
from bregma.ultrasound.sweep import analyse_sweep
from harness import (
    SWEEP_CASES,
    compute_mean_distance,
    print_markdown_table,
    run_sections,
    time_bregma,
)
from synthesis import read_pair, segment_cavity
from ultrasound import read_case

# Case numbers, shapes and the first seed. No rule was set on a cavity of the second split.
DEVELOPMENT_SPLIT = (2, 23, 1, 3, 5, 12), ("bowl", "flask", "collapsed"), 0
TEST_SPLIT = (24, 4, 6, 14, 25), ("lobed", "oblique"), 1000
CONTENTS = get_args(CavityContents)


def normalise_sweep(ultrasound):
    return NormalisedUltrasound.from_sweep(ultrasound, analyse_sweep(ultrasound), 0.5)


def carve_sweep(echoes, shape, contents, seed):
    """Return a sweep with a background of 0, and the masks of its cavity and rim."""
    carved = carve_open_cavity(echoes, shape, contents, np.random.default_rng(seed))
    return carved.image.with_data(np.nan_to_num(carved.image.data)), carved.cavity, carved.rim


def measure_open_cavities(data_directory, split):
    """Print the Dice of `change` and the marked rim, as if the MRI showed tissue everywhere."""
    (numbers, shapes, first_seed), scores = split, []
    for case_index, number in enumerate(numbers):
        path = next(data_directory.glob(f"ultrasound/*/Case{number}-US-before.nii.gz"))
        echoes = normalise_sweep(bregma.read_image(path))
        for index, contents in enumerate(CONTENTS):
            shape = shapes[(case_index + index) % len(shapes)]
            sweep, cavity, rim = carve_sweep(
                echoes, shape, contents, first_seed + 10 * case_index + index
            )
            actual = resample_labels(segment_cavity(sweep), onto=cavity.grid).data
            scores.append((compute_dice(actual, cavity.data), 100 * actual[rim.data].mean()))
    groups = {name: scores[index :: len(CONTENTS)] for index, name in enumerate(CONTENTS)}
    rows = []
    for name, group in (groups | {"All": scores}).items():
        dice, rim_percent = np.transpose(group)
        rows.append(
            (name, dice.mean(), np.median(dice), dice.min(), rim_percent.mean(), rim_percent.max())
        )
    header = ("Contents", "Mean Dice", "Median", "Lowest", "Rim marked, mean %", "Highest %")
    print_markdown_table(header, rows)


def measure_open_registration(data_directory, _):
    """Register case 2 with each kind of open cavity, against its result without one."""
    mri, ultrasound = read_pair(data_directory, "Case2", "T1")
    expected, echoes = bregma.correct_brain_shift(mri, ultrasound), normalise_sweep(ultrasound)
    points = sample_mask_points(expected.sweep.mask, 2000)

    def compute_row(index):
        shape = ("lobed", "bowl", "oblique")[index % 3]
        sweep = carve_sweep(echoes, shape, CONTENTS[index], 100 + index)[0]
        shift = bregma.correct_brain_shift(mri, sweep)
        distance_mm = compute_mean_distance(shift.transform, expected.transform, points)
        return shape, CONTENTS[index], distance_mm, shift.verdict.status

    header = ("Shape", "Contents", "Distance, mm", "Verdict")
    print_markdown_table(header, map(compute_row, range(len(CONTENTS))))


def measure_previous(data_directory, _):
    """Print the error at expert landmarks outside the cavity, without and with the first sweep."""

    def generate_rows():
        for case_index, case in enumerate(SWEEP_CASES):
            mri, ultrasound, sweep_points, mri_points = read_case(data_directory, case)
            first, echoes = bregma.correct_brain_shift(mri, ultrasound), normalise_sweep(ultrasound)
            for index, shape in enumerate(TEST_SPLIT[1]):
                seed = 2 * case_index + index + 1
                later = simulate_later_sweep(
                    echoes, shape, CONTENTS[seed % len(CONTENTS)], np.random.default_rng(seed)
                )
                tissue = later.cavity.with_data((later.ultrasound.data > 0) & ~later.cavity.data)
                points = later.to_earlier.inverse()(sweep_points.coordinates)
                is_visible = sample_volume(tissue, points, "nearest")
                row = [case, shape]
                for previous in (None, first):
                    shift = bregma.correct_brain_shift(mri, later.ultrasound, previous=previous)
                    errors = shift.transform(points) - mri_points.coordinates
                    dense_error = compute_mean_distance(
                        shift.transform,
                        first.transform @ later.to_earlier,
                        sample_mask_points(tissue, 2000),
                    )
                    landmark_error = np.linalg.norm(errors[is_visible], axis=1).mean()
                    row += [landmark_error, dense_error, shift.verdict.status]
                yield row

    columns = product(("Without", "With"), ("landmarks", "against the first result", "verdict"))
    print_markdown_table(("Case", "Shape", *map(": ".join, columns)), generate_rows())


def compute_detail_correlation(first, second, mask):
    """Return the correlation in `mask` of two images, high-passed with a sigma of 2 mm."""
    details = (
        (image.data - gaussian_filter_mm(image, 2.0).data)[mask] for image in (first, second)
    )
    return float(np.corrcoef(*details)[0, 1])


def measure_default_synthesis(data_directory, temporary_directory):
    """Print the detail that `simri` keeps 3 mm from the cavity and beyond, and the CPU time."""

    def generate_cases():
        for case, contrast in (("Case23", "T1"), ("Case24", "FLAIR")):
            mri, ultrasound = read_pair(data_directory, case, contrast)
            sweep, cavity, _ = carve_sweep(normalise_sweep(ultrasound), "lobed", "haemostat", 0)
            yield f"{case} {contrast}", mri, sweep, cavity
        head = simulate_head(1, tumour=True)
        mri, surgery = head.simulate_mri("t2"), Surgery(resected=True, rim_mm=3)
        simulated = simulate_sweep(mri, head.brain, head.tumour, surgery, bright_fluid=True)
        yield "Simulated whole-head T2", mri, simulated.ultrasound, simulated.cavity

    def generate_rows():
        for name, mri, sweep, cavity in generate_cases():
            paths = [temporary_directory / f"{name} {role}.nii.gz" for role in ("mri", "sweep")]
            for volume, path in zip((mri, sweep), paths, strict=True):
                bregma.write_image(volume, path)
            output_directory = temporary_directory / name
            seconds = [
                time_bregma("intraop", *paths, "-o", output_directory, *options).cpu_seconds
                for options in (("--no-synthesis",), ())
            ]
            shifted, simri = (
                bregma.read_image(output_directory / f"navigation/{stem}.nii.gz")
                for stem in ("mri", "simri")
            )
            inside, changed = (
                resample_labels(mask, onto=shifted.grid).data
                for mask in (erode_mask(sweep.as_mask(), 3.0), dilate_mask(cavity, 3.0))
            )
            correlation = compute_detail_correlation(shifted, simri, inside & ~changed)
            yield name, correlation, *seconds, seconds[1] / seconds[0]

    header = ("MRI", "Detail correlation", "--no-synthesis, CPU s", "Default", "Ratio")
    print_markdown_table(header, generate_rows())


if __name__ == "__main__":
    run_sections(
        development=lambda directory, _: measure_open_cavities(directory, DEVELOPMENT_SPLIT),
        left_out=lambda directory, _: measure_open_cavities(directory, TEST_SPLIT),
        registration=measure_open_registration,
        previous=measure_previous,
        default=measure_default_synthesis,
    )
