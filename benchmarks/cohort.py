"""`bregma bids` on a Dask cluster, on the real T1 and FLAIR pairs at seeded poses.

python benchmarks/cohort.py DATA survival     200 subjects, with processes killed
python benchmarks/cohort.py DATA throughput   against single commands in a loop
"""

import shutil
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil

from bregma import Affine, write_image
from bregma.io.summary import read_summary
from harness import (
    load_real_pairs,
    print_markdown_table,
    run_sections,
    time_bregma,
    transform_header,
)

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from cluster_support import count_finished_runs, run_with_failures, start_dask_cluster

DATASET_BY_SUFFIX = {"T1w": "raw", "FLAIR": "raw", "desc-brain_mask": "masks"}


def get_scan_path(root_directory, subject, suffix):
    return (
        root_directory
        / DATASET_BY_SUFFIX[suffix]
        / f"sub-{subject:03}/anat/sub-{subject:03}_{suffix}.nii.gz"
    )


def build_cohort(data_directory, root_directory, subject_count, pose_count):
    """Write a cohort in which subject n repeats subject n % pose_count.

    A serial run of the first `pose_count` subjects then gives every expected result.
    """
    pairs = load_real_pairs(data_directory)
    for subject in range(subject_count):
        paths = {
            suffix: get_scan_path(root_directory, subject, suffix) for suffix in DATASET_BY_SUFFIX
        }
        if subject >= pose_count:
            for suffix, path in paths.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.hardlink_to(get_scan_path(root_directory, subject % pose_count, suffix))
            continue
        pair = pairs[subject % len(pairs)]
        rng = np.random.default_rng(subject)
        pose = Affine.rigid(rng.uniform(-100, 100, 3), rng.uniform(-50, 50, 3))
        write_image(transform_header(pair.t1, pose), paths["T1w"])
        write_image(transform_header(pair.load_brain_mask(), pose), paths["desc-brain_mask"])
        shutil.copyfile(pair.paths[0], paths["FLAIR"])


def run_serial_commands(root_directory, subject_count):
    for subject in range(subject_count):
        t1, flair, brain = (
            get_scan_path(root_directory, subject, suffix) for suffix in DATASET_BY_SUFFIX
        )
        options = ["--t1-mask", brain, "--no-report", "-o", root_directory / f"serial/{subject}"]
        time_bregma("mask", t1, flair, *options)


def measure_survival(
    data_directory, root_directory, subject_count=200, pose_count=20, corrupt_index=77
):
    build_cohort(data_directory, root_directory, subject_count, pose_count)
    path = get_scan_path(root_directory, corrupt_index, "T1w")
    content = path.read_bytes()
    path.unlink()
    path.write_bytes(content[: len(content) // 2])
    run_serial_commands(root_directory, pose_count)

    output_directory, memory = root_directory / "out", []

    def record_memory(run, workers):
        time.sleep(0.5)
        if run.poll() is None:
            sizes = (
                psutil.Process(process.pid).memory_info().rss / 1e6 for process in (run, workers[0])
            )
            memory.append((count_finished_runs(output_directory), *sizes))

    options = ["--t1-masks", root_directory / "masks", "--no-report"]
    with start_dask_cluster(root_directory) as cluster:
        status = run_with_failures(
            root_directory / "raw", output_directory, *cluster, options, (30, 60), record_memory
        )

    identical_count, verdicts = 0, Counter()
    for subject in range(subject_count):
        name, serial_directory = (
            f"sub-{subject:03}",
            root_directory / f"serial/{subject % pose_count}",
        )
        record = read_summary(output_directory / "results" / name, f"{name}_mask.json")
        verdicts[record["outcome"]["status"]] += 1
        actual = [
            (output_directory / file).read_bytes()
            for file in record["files"]
            if not file.endswith("json")
        ]
        identical_count += actual == [
            (serial_directory / file).read_bytes() for file in ("mask.nii.gz", "transform.mat")
        ]
    print(
        f"Exit status {status}; {dict(verdicts)}; "
        f"{identical_count} equal to the serial run, byte for byte"
    )
    finished_counts, *sizes = np.transpose(memory)

    def compute_row(start):
        peaks = (
            f"{size[(finished_counts >= start) & (finished_counts < start + 50)].max():.0f}"
            for size in sizes
        )
        return f"{start}-{start + 49}", *peaks

    header = ("Subjects done", "Command's peak (MB)", "First worker's peak (MB)")
    print_markdown_table(header, map(compute_row, range(0, subject_count, 50)))


def measure_throughput(data_directory, root_directory, subject_count=10):
    build_cohort(data_directory, root_directory, subject_count, subject_count)
    run_serial_commands(root_directory, 1)  # Fills the compile cache.

    def run_bids(output_name, *options):
        command = [
            "bids",
            root_directory / "raw",
            root_directory / output_name,
            "participant",
            "--no-report",
        ]
        time_bregma(*command, "--t1-masks", root_directory / "masks", *options)
        assert count_finished_runs(root_directory / output_name) == subject_count

    def run_on_cluster():
        with start_dask_cluster(root_directory) as (address, start_worker):
            start_worker()
            start_worker()
            run_bids("cluster", "--scheduler", address)

    def compute_row(name, run):
        start_time = time.perf_counter()
        run()
        return name, time.perf_counter() - start_time

    variants = {
        "`bregma mask` in a loop": lambda: run_serial_commands(root_directory, subject_count),
        "`bregma bids`, two local workers": lambda: run_bids("local", "--workers", "2"),
        "`bregma bids`, a scheduler with two workers": run_on_cluster,
    }
    print_markdown_table(
        (f"{subject_count} subjects, start-up included", "Seconds"),
        map(compute_row, variants, variants.values()),
    )


if __name__ == "__main__":
    run_sections(survival=measure_survival, throughput=measure_throughput)
