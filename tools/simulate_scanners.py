"""Image each control on a simulated scanner: python tools/simulate_scanners.py DATA OUT

OUT becomes a BIDS dataset with ages, for `train_pattern.py` and `bregma norms`.
"""

import sys
from pathlib import Path

import numpy as np

import bregma
from bregma.io.tables import read_rows, write_table
from bregma.simulation.scanner import sample_scanner, simulate_scan

COHORTS = ("controls", "controls_depression")


def simulate_subject(t1, subject):
    """Return `t1` on the scanner that the number of `subject` seeds."""
    rng = np.random.default_rng(int(subject.removeprefix("sub-")))
    return simulate_scan(t1, sample_scanner(rng), rng)


def write_dataset(data_directory, output_directory):
    participants = []
    for cohort in COHORTS:
        for row in read_rows(data_directory / cohort / "participants.tsv", ("participant_id",))[1]:
            subject = row["participant_id"]
            t1 = bregma.read_image(data_directory / cohort / f"{subject}_T1w.nii.gz")
            path = output_directory / subject / f"anat/{subject}_T1w.nii"
            bregma.write_image(simulate_subject(t1, subject), path)
            participants.append(row)
    write_table(participants, output_directory / "participants.tsv")


if __name__ == "__main__":
    write_dataset(*map(Path, sys.argv[1:]))
