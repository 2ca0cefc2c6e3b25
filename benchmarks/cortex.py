"""The cortex's figures in docs/validation.md: python benchmarks/cortex.py DATA [SECTION ...]"""

import os
from dataclasses import astuple
from itertools import chain, product, starmap

import numpy as np

import bregma
from bregma.geometry.meshes.closest import ClosestPointLocator
from bregma.measure.agreement import compute_dice
from bregma.simulation.lesions import Lesion, plant
from bregma.workflows.cortex import reconstruct_cortex
from bregma.workflows.cortical import (
    compute_cortex_agreement,
    compute_curve_distances,
    register_brain_volumes,
    register_cortices,
)
from cortex_cases import (
    MINDBOGGLE_PAIRS,
    cache_result,
    find_t1_paths,
    load_cortex,
    load_t1,
    sample_separated_site,
)
from harness import PEER_PYTHON, print_markdown_table, run_sections, time_bregma, time_process

LABELLED_PAIRS = (("1000", "1001"), ("1002", "1006"), ("1007", "1008"))
SUBJECTS = ("1007",)
PEER_SCRIPTS = {
    "greedy": """
from picsl_greedy import Greedy3D
common = f"-V 0 -i {fixed} {moving} -m NCC 2x2x2 -n 100x50x10"
Greedy3D().execute(f"{common} -a -dof 12 -ia-image-centers -o {out}.txt")
Greedy3D().execute(f"{common} -it {out}.txt -o {out}.nii.gz")
""",
    "ants": """
import ants, shutil
found = ants.registration(ants.image_read(fixed), ants.image_read(moving), "SyN", random_seed=1)
for made, suffix in zip(found["fwdtransforms"], (".nii.gz", ".mat")):
    shutil.move(made, out + suffix)
""",
}


def compute_distances_to_mesh(mesh, points):
    """Return the distance in mm from each of (n, 3) `points` to the surface of `mesh`."""
    closest = ClosestPointLocator(mesh)(points).interpolate_values(mesh.vertices)
    return np.linalg.norm(closest - points, axis=1)


def measure_cpu_time(compute):
    """Return the result of `compute` and its CPU seconds, including child processes."""
    start_time = sum(os.times()[:4])
    return compute(), sum(os.times()[:4]) - start_time


def register_with_peer(temporary_directory, name, fixed, moving):
    """Register two volumes with the peer tool `name`, and return its transform."""
    return time_peer(temporary_directory, name, fixed, moving)[0]


def time_peer(temporary_directory, name, fixed, moving):
    """Return the transform from the peer tool `name`, and the usage of its process."""
    paths = [temporary_directory / file for file in ("fixed.nii.gz", "moving.nii.gz", name)]
    for volume, path in zip((fixed, moving), paths, strict=False):
        bregma.write_image(volume, path)
    script = "import sys; fixed, moving, out = sys.argv[1:]" + PEER_SCRIPTS[name]
    usage = time_process(PEER_PYTHON, "-c", script, *paths)
    if name == "greedy":
        linear = bregma.Affine(np.loadtxt(temporary_directory / "greedy.txt"))
    else:
        linear = bregma.read_transform(temporary_directory / "ants.mat")
    return linear @ bregma.read_transform(temporary_directory / f"{name}.nii.gz"), usage


def measure_surfaces(data_directory, _):
    """Compare surfaces with FreeSurfer's, excluding the medial wall, where its two coincide."""
    rows = []
    for hemisphere in load_cortex(data_directory, "freesurfer").hemispheres:
        white, pial = (
            bregma.read_mesh(data_directory / f"freesurfer/surf/{hemisphere.side}.{n}")
            for n in ("white", "pial")
        )
        in_cortex = np.linalg.norm(white.vertices - pial.vertices, axis=1) > 0.3
        for name, surface, reference in (
            ("white", hemisphere.white, white),
            ("pial", hemisphere.pial, pial),
        ):
            forward_distances = compute_distances_to_mesh(
                reference, surface.vertices[hemisphere.cortex]
            )
            backward_distances = compute_distances_to_mesh(surface, reference.vertices[in_cortex])
            rows.append(
                (
                    f"{hemisphere.side}.{name}",
                    (forward_distances.mean() + backward_distances.mean()) / 2,
                    np.percentile([*forward_distances, *backward_distances], 95),
                )
            )
    print_markdown_table(("Surface", "Mean distance, mm", "95th percentile"), rows)


def measure_topology(data_directory, _):
    def compute_row(name):
        result = load_cortex(data_directory, name)
        left, right = map(astuple, result.qualities)
        worst = np.maximum(left, right)
        eulers = f"{left[1]}, {right[1]}"
        return (
            name,
            min(left[0], right[0]),
            eulers,
            *worst[2:4],
            int(worst[4]),
            result.verdict.status,
        )

    header = ("Scan", "Vertices", "Euler", "White cuts, %", "Pial cuts, %", "Flipped", "Verdict")
    names = ("freesurfer", "studyforrest", *chain(*LABELLED_PAIRS, *MINDBOGGLE_PAIRS))
    print_markdown_table(header, map(compute_row, names))


def compute_gyral_dice(data_directory, pair, transform):
    paths = [
        f"{n.replace('-', '/')}_DKT31.nii.gz"
        if "mindboggle" in n
        else f"labelled/{n}_labels.nii.gz"
        for n in pair
    ]
    fixed, moving = (bregma.read_labels(data_directory / path) for path in paths)
    moved = bregma.resample_labels(moving, transform, onto=fixed.grid).data
    gyri = [label for label in np.unique(fixed.data) if label >= 100]
    return np.mean([compute_dice(fixed.data == label, moved == label) for label in gyri])


def measure_label_overlap(data_directory, temporary_directory):
    def compute_row(pair):
        fixed, moving = (load_cortex(data_directory, name) for name in pair)
        images = [load_t1(data_directory, name) for name in pair]
        greedy, greedy_time = measure_cpu_time(
            lambda: register_with_peer(temporary_directory, "greedy", *images)
        )
        smooth, smooth_time = measure_cpu_time(lambda: register_brain_volumes(fixed, moving))
        result = register_cortices(fixed, moving)
        tissue = fixed.tissue.scale.grid.compute_points()[fixed.tissue.scale.data > 0.5][::20]
        round_trip = result.transform.inverse()(result.transform(tissue))
        return (
            "/".join(pair),
            *(
                f"{compute_gyral_dice(data_directory, pair, transform):.3f}"
                for transform in (greedy, smooth, result.transform)
            ),
            f"{greedy_time:.0f}, {smooth_time:.0f}",
            result.measures.deformation.folding_percent,
            100 * np.mean(np.linalg.norm(round_trip - tissue, axis=1) < 0.1),
        )

    header = (
        "Pair",
        "greedy",
        "Demons",
        "Cortical",
        "CPU s: greedy, Demons",
        "Folded, %",
        "Inverts, %",
    )
    pairs = LABELLED_PAIRS + MINDBOGGLE_PAIRS
    print_markdown_table(
        header,
        (cache_result(f"row-{pair[0]}", lambda pair=pair: compute_row(pair)) for pair in pairs),
    )


def simulate_thickening(data_directory, name):
    """Return a cortex with eight 2 mL patches thickened by 2 or 3 mm, and their centres."""
    image, ribbon = (
        load_t1(data_directory, name),
        load_cortex(data_directory, name).compute_ribbon_mask(),
    )
    rng, centres = np.random.default_rng(7), []
    while len(centres) < 8:
        centre = sample_separated_site(
            image, ribbon, rng, centres, 40, sulcus=len(centres) % 2 == 0
        )
        image = plant(image, Lesion("thickened", centre, 2.0, (2 + len(centres) // 4) / 3))[0]
        centres.append(centre)
    return reconstruct_cortex(image), centres


def format_patch_retention(
    template, healthy, patient, centres, healthy_transform, patient_transform
):
    """Format the fraction of each patch's residual that remains after registration.

    The reference is the residual under the healthy scan's transform.
    """
    clean, grid = healthy.tissue.clipped.data, healthy.tissue.scale.grid
    lesioned = bregma.resample(patient.tissue.clipped, onto=grid).data
    reference_residual, residual = (
        bregma.resample(template.tissue.clipped, transform, onto=grid, antialias=False).data
        - lesioned
        for transform in (healthy_transform, patient_transform)
    )
    points = grid.compute_points()
    patches = [
        (np.linalg.norm(points - centre, axis=-1) < 12) & (clean - lesioned > 0.3)
        for centre in centres
    ]
    fractions = [residual[patch].sum() / reference_residual[patch].sum() for patch in patches]
    return f"{np.mean(fractions):.0%} ({min(fractions):.0%} to {max(fractions):.0%})"


def measure_template_registration(data_directory, temporary_directory):
    def compute_rows(name):
        template, healthy = (
            load_cortex(data_directory, "template"),
            load_cortex(data_directory, name),
        )
        patient, centres = cache_result(
            f"thickened-{name}", lambda: simulate_thickening(data_directory, name)
        )
        images = healthy.brain.image, template.brain.image
        ants = register_with_peer(temporary_directory, "ants", *images)
        methods = {
            "ANTs SyN": [ants],
            "Demons": [
                register_brain_volumes(subject_cortex, template)
                for subject_cortex in (healthy, patient)
            ],
            "Cortical": [
                register_cortices(subject_cortex, template).transform
                for subject_cortex in (healthy, patient)
            ],
        }
        return [
            (
                name,
                method,
                *(
                    f"{x:.3f}"
                    for x in astuple(compute_cortex_agreement(healthy, template, results[0]))
                ),
                *compute_curve_distances(healthy, template, results[0]),
                format_patch_retention(template, healthy, patient, centres, *results)
                if results[1:]
                else "not measured",
            )
            for method, results in methods.items()
        ]

    header = ("Subject", "Method", "SSIM", "Grey Dice", "White Dice", "False positives, %")
    results = [
        compute_row
        for name in SUBJECTS
        for compute_row in cache_result(f"rows-{name}", lambda n=name: compute_rows(n))
    ]
    print_markdown_table((*header, "Sulci, mm", "Gyri, mm", "Patches keep"), results)


def measure_speed(data_directory, temporary_directory):
    def compute_row(command, name):
        return (
            command,
            name,
            *time_bregma(
                command,
                find_t1_paths(data_directory)[name],
                "-o",
                temporary_directory / command / name,
            ),
        )

    cases = product(("cortex", "fcd"), ("sub-61", "freesurfer"))
    print_markdown_table(
        ("Command", "Scan", "Seconds", "Memory, MB", "CPU seconds"), starmap(compute_row, cases)
    )


if __name__ == "__main__":
    run_sections(
        speed=measure_speed,
        surfaces=measure_surfaces,
        topology=measure_topology,
        labels=measure_label_overlap,
        template=measure_template_registration,
    )
