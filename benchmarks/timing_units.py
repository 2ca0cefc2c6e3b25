"""The workflows' times in units of greedy's rigid registration: timing_units.py DATA

Each is a whole process on two cores, with its report. The unit is greedy's median over the real T1
and FLAIR pairs, run in turn with `mask`. This takes about three minutes on an idle Linux machine.
PEER_PYTHON names a Python that has picsl_greedy.
"""

import os
import sys
from pathlib import Path

import numpy as np

from harness import (
    PEER_PYTHON,
    ProcessUsage,
    print_markdown_table,
    run_sections,
    time_bregma,
    time_process,
)

CORE_COUNT = 2
THREAD_VARIABLES = (
    "NUMBA_NUM_THREADS",
    "OMP_NUM_THREADS",
    "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS",
)
HEADS = {"studyforrest": "other_scanners/studyforrest_T1w.nii.gz", "MNE": "freesurfer/mri/T1.mgz"}


def measure_units(data_directory, temporary_directory):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORE_COUNT])
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(CORE_COUNT)))
    print(f"Compiling took {time_bregma('warmup').seconds:.0f} s.", file=sys.stderr)
    greedy = (PEER_PYTHON, Path(__file__).with_name("peers.py"), "greedy")
    greedy_runs, mask_runs = [], []
    for index, t1 in enumerate(sorted(data_directory.glob("t1_flair/*/*_T1W.nii.gz"))):
        flair = t1.with_name(t1.name.replace("T1W", "FLAIR"))
        greedy_runs.append(time_process(*greedy, flair, t1, temporary_directory))
        mask_runs.append(time_bregma("mask", t1, flair, "-o", temporary_directory / f"mask{index}"))
    unit, mask = (ProcessUsage(*np.median(runs, axis=0)) for runs in (greedy_runs, mask_runs))

    def format_row(name, scan, run):
        gigabytes = run.megabytes / 1000
        return name, scan, run.seconds / unit.seconds, run.seconds, run.cpu_seconds, gigabytes

    def generate_rows():
        yield format_row("greedy, rigid", f"Median of {len(greedy_runs)} pairs", unit)
        yield format_row("`mask`", f"Median of {len(mask_runs)} pairs", mask)
        for command in ("cortex", "fcd"):
            for name, path in HEADS.items():
                output_directory = temporary_directory / f"{command}-{name}"
                run = time_bregma(command, data_directory / path, "-o", output_directory)
                yield format_row(f"`{command}`", name, run)

    header = ("Command", "Scan", "Units", "Seconds", "CPU seconds", "Peak GB")
    print_markdown_table(header, generate_rows())


if __name__ == "__main__":
    run_sections(units=measure_units)
