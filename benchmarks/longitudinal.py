"""Planted atrophy, simulated rescans, the order of the visits, and one real pair of visits."""

import time

import numpy as np

import bregma
from alterations.head_scans import create_generator, find_path
from bregma.geometry import IDENTITY
from bregma.preprocessing.bias_field import correct_bias
from bregma.preprocessing.brain_extraction import extract_brain
from bregma.simulation.atrophy import compute_atrophy_field, scale_atrophy_field, simulate_rescan
from bregma.workflows.longitudinal import compare_visits
from harness import cache_image, print_markdown_table, run_sections

# The method was tuned on "freesurfer", which is therefore not among these.
SUBJECTS = ("forrest", "remind", "ms20")
LOSSES_PERCENT = (0.5, 1.5, 3.0)
NOISE_FRACTION = 0.025  # of the brain's median intensity


def simulate_visits(data, subject, interpolations=("cubic", "linear"), losses=LOSSES_PERCENT):
    """Return a real T1, its simulated follow-ups, and the true change of each in percent."""
    scan, rng = bregma.read_image(find_path(data, subject, "T1")), create_generator(subject)
    path = cache_image(f"longitudinal-{subject}-brain", lambda: extract_brain(scan))
    cranium = bregma.read_labels(path).as_mask()
    corrected = correct_bias(scan, cranium).data
    threshold = np.percentile(corrected[cranium.data], (2, 40)).mean()  # between CSF and cortex
    tissue = scan.with_data(cranium.data & (corrected > threshold))
    field = compute_atrophy_field(tissue, cranium)
    changes = [(IDENTITY, 0.0, interpolation) for interpolation in interpolations]
    changes += [(*scale_atrophy_field(field, tissue, loss), "cubic") for loss in losses]
    noise_sd = NOISE_FRACTION * np.median(scan.data[cranium.data])
    rescans = [
        simulate_rescan(scan, rng, warp, noise_sd=noise_sd, interpolation=interpolation)[0]
        for warp, _, interpolation in changes
    ]
    return scan, rescans, [change for _, change, _ in changes]


def measure_atrophy(data, scratch):
    def create_rows():
        for subject in SUBJECTS:
            scan, rescans, expected = simulate_visits(data, subject)
            result = compare_visits([scan, *rescans])
            cells = [
                f"{visit.volume.change_percent:+.2f} ({truth:+.2f})"
                for visit, truth in zip(result.visits[1:], expected, strict=True)
            ]
            evidence = result.evidence
            yield subject, *cells, evidence.skull_change_percent, result.verdict.status

    losses = [f"{loss}% loss" for loss in LOSSES_PERCENT]
    header = ["Head", "Rescan", "Blurred rescan", *losses, "Skull range, %", "Verdict"]
    print_markdown_table(header, create_rows())


def average_slices(scan, count=3):
    """Return `scan` with each `count` axial slices averaged into one."""
    scan = scan.to_ras_layout()
    stop = scan.grid.shape[2] // count * count
    thick = scan.crop_to_box(np.s_[:, :, count // 2 : stop : count])
    return thick.with_data(scan.data[..., :stop].reshape(*thick.grid.shape, -1).mean(-1, "f4"))


def measure_thick_slices(data, scratch):
    """Measure two real scans with 3 mm slices, and 1 mm visits that are averaged to 3 mm."""

    def create_rows():
        for subject in ("forrest", "ms04", "ms20"):
            scan, rescans, expected = simulate_visits(data, subject, ["linear"], [3.0])
            scans = [average_slices(s) if subject == "forrest" else s for s in (scan, *rescans)]
            changes = [visit.volume.change_percent for visit in compare_visits(scans).visits[1:]]
            yield subject, *changes, expected[-1]

    print_markdown_table(["Head", "Blurred rescan", "Atrophy", "True atrophy"], create_rows())


def compute_order_distance(first, second, order):
    """Return the largest distance in mm between two results' mappings of a brain voxel."""
    points = first.mask.grid.to_world(np.argwhere(first.mask.data)[::50])
    return max(
        np.linalg.norm(
            first.visits[index].t1.transform(points) - visit.t1.transform(points), axis=1
        ).max()
        for index, visit in zip(order, second.visits, strict=True)
    )


def measure_order(data, scratch):
    scan, rescans, _ = simulate_visits(data, "forrest")
    real_pair = [bregma.read_image(find_path(data, name, "T1")) for name in ("ms01", "ms01b")]

    def create_rows():
        for name, scans in (("real pair", real_pair), ("forrest", [scan, *rescans[-2:]])):
            order = np.roll(range(len(scans)), 1)
            started = time.process_time()
            first = compare_visits(scans)
            seconds = time.process_time() - started
            second = compare_visits([scans[index] for index in order])
            volumes = [second.visits[index].volume.brain_ml for index in np.argsort(order)]
            yield (
                name,
                f"{compute_order_distance(first, second, order):.3f}",
                first.visits[-1].volume.change_percent,
                100 * (volumes[-1] / volumes[0] - 1),
                first.verdict.status,
                seconds,
            )

    header = ["Visits", "Largest distance, mm", "Change, %", "Reordered, %", "Verdict", "CPU s"]
    print_markdown_table(header, create_rows())


if __name__ == "__main__":
    run_sections(atrophy=measure_atrophy, slices=measure_thick_slices, order=measure_order)
