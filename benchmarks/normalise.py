"""The figures of `normalise`: python benchmarks/normalise.py DATA [SECTION ...]"""

from itertools import combinations

import numpy as np

import bregma
from bregma.geometry.morphology import dilate_mask, erode_mask
from bregma.measure.lesion_volume import measure_lesion_volume
from bregma.preprocessing.template import load_mni_template
from cortex import LABELLED_PAIRS, compute_gyral_dice, time_peer
from cortex_cases import cache_result, load_t1
from harness import print_markdown_table, run_sections, time_bregma

SUBJECTS = ("1000", "1001", "1002")  # The settings were chosen on the other three.
LESION_CENTRES = ((30, -40, 35), (-28, 28, 15), (-40, -20, -8))  # in MNI152, one per subject
LESION_RADIUS_MM = 19.3  # 30 mL
LABEL_COUNT, FIRST_GYRUS_LABEL, MIN_VOXEL_COUNT = 256, 100, 100


def load_cropped_template():
    """Return the template without its empty margin, which would only slow the peers."""
    template = load_mni_template()
    return template.crop_to_box(template.find_bounding_box(5))


def normalise_subject(data_directory, temporary_directory, method, name):
    """Return the transform from the template to a subject, and its process's usage."""

    def run_process():
        if method != "bregma":
            images = load_cropped_template(), load_t1(data_directory, name)
            return time_peer(temporary_directory, method, *images)
        path = data_directory / f"labelled/{name}_T1_brain.nii.gz"
        usage = time_bregma("normalise", path, "--no-report", "-o", temporary_directory / name)
        return bregma.read_transform(temporary_directory / name / "transform.nii.gz"), usage

    return cache_result(f"mni-{method}-{name}", run_process)


def compute_mean_dice(first, second):
    """Return the mean Dice of the gyri and of the other labels that both label maps have."""
    first_counts, second_counts, shared_counts = (
        np.bincount(labels.ravel(), minlength=LABEL_COUNT)[1:]
        for labels in (first, second, first[first == second])
    )
    dice = 2 * shared_counts / np.maximum(first_counts + second_counts, 1)
    is_present = np.minimum(first_counts, second_counts) >= MIN_VOXEL_COUNT
    is_gyrus = np.arange(1, LABEL_COUNT) >= FIRST_GYRUS_LABEL
    return dice[is_present & is_gyrus].mean(), dice[is_present & ~is_gyrus].mean()


def measure_label_overlap(data_directory, temporary_directory):
    """Compare each pair of subjects' manual labels in the template's space."""
    grid = load_cropped_template().grid

    def compute_row(method):
        label_maps, times = [], []
        for name in SUBJECTS:
            transform, usage = normalise_subject(data_directory, temporary_directory, method, name)
            labels = bregma.read_labels(data_directory / f"labelled/{name}_labels.nii.gz")
            label_maps.append(bregma.resample_labels(labels, transform, onto=grid).data)
            times.append((usage.seconds, usage.cpu_seconds))
        dice = np.array([compute_mean_dice(*pair) for pair in combinations(label_maps, 2)])
        by_pair = ", ".join(f"{value:.3f}" for value in dice[:, 0])
        return method, by_pair, *(f"{value:.3f}" for value in dice.mean(axis=0)), *np.mean(times, 0)

    header = ("Method", "Gyri by pair", "Gyri", "Other labels", "Seconds", "CPU seconds")
    print_markdown_table(header, map(compute_row, ("bregma", "greedy", "ants")))


def measure_pairs(data_directory, temporary_directory):
    """Compare `register --model deformable` with greedy between subjects, as whole processes."""

    def compute_rows(pair):
        paths = [data_directory / f"labelled/{name}_T1_brain.nii.gz" for name in pair]
        output = temporary_directory / pair[0]
        usage = time_bregma("register", *paths, "--model", "deformable", "-o", output)
        results = {
            "bregma": (bregma.read_transform(output / "transform.nii.gz"), usage),
            "greedy": time_peer(temporary_directory, "greedy", *map(bregma.read_image, paths)),
        }
        for method, (transform, usage) in results.items():
            dice = compute_gyral_dice(data_directory, pair, transform)
            yield "/".join(pair), method, f"{dice:.3f}", usage.seconds, usage.cpu_seconds

    rows = (row for pair in LABELLED_PAIRS for row in compute_rows(pair))
    print_markdown_table(("Pair", "Method", "Gyri", "Seconds", "CPU seconds"), rows)


def compute_disagreements(first, second, mask):
    """Return the distances in the template between two transforms' images of a mask's voxels."""
    points = mask.grid.to_world(np.argwhere(mask.data)[::7])
    return np.linalg.norm(first.inverse()(points) - second.inverse()(points), axis=1)


def measure_stripping(data_directory, _):
    """Compare a whole head with its brain, stripped tightly by FreeSurfer's labels."""
    head = load_t1(data_directory, "freesurfer")
    labels = bregma.read_labels(data_directory / "freesurfer/mri/aparc+aseg.mgz").as_mask()
    brain = erode_mask(dilate_mask(labels, 3), 3)
    results = [bregma.normalise_scan(t1) for t1 in (head, head.with_data(head.data * brain.data))]
    distances = compute_disagreements(*(result.transform for result in results), labels)
    row = (
        distances.mean(),
        np.percentile(distances, 95),
        ", ".join(result.verdict.status for result in results),
        max(result.deformation.folding_percent for result in results),
    )
    print_markdown_table(("Mean, mm", "95th percentile", "Verdicts", "Folded, %"), [row])


def measure_lesion(data_directory, temporary_directory):
    """Plant a dark ball without mass effect, and compare with the healthy scan's transform."""

    def compute_rows(name, centre):
        healthy, _ = normalise_subject(data_directory, temporary_directory, "bregma", name)
        t1 = load_t1(data_directory, name)
        radii = np.linalg.norm(t1.grid.compute_points() - healthy(centre), axis=-1)
        lesion, brain = t1.with_data(radii < LESION_RADIUS_MM), t1.data > 0
        planted = t1.with_data(np.where(lesion.data, 0.4 * np.median(t1.data[brain]), t1.data))
        for exclude in (lesion, None):
            result = bregma.normalise_scan(planted, exclude=exclude)
            shells = (brain & ~lesion.data & (radii < LESION_RADIUS_MM + mm) for mm in (5, 10))
            shifts = (
                compute_disagreements(healthy, result.transform, t1.with_data(shell)).mean()
                for shell in shells
            )
            volumes = (
                measure_lesion_volume(lesion, transform).registered_volume_ml
                for transform in (result.transform, healthy)
            )
            yield name, exclude is not None, *shifts, *volumes, result.verdict.status

    header = ("Subject", "Excluded", "Within 5 mm", "Within 10 mm", "mL", "Healthy mL", "Verdict")
    cases = zip(SUBJECTS, LESION_CENTRES, strict=True)
    print_markdown_table(header, (row for case in cases for row in compute_rows(*case)))


if __name__ == "__main__":
    run_sections(
        labels=measure_label_overlap,
        pairs=measure_pairs,
        stripping=measure_stripping,
        lesion=measure_lesion,
    )
