"""Seconds of `qc`, and what a report adds to each command: python benchmarks/quality.py DATA"""

from statistics import median

import bregma
from bregma.geometry.morphology import dilate_mask, erode_mask
from harness import get_sweep_paths, print_markdown_table, run_sections, time_bregma

REPEAT_COUNT = 3


def write_qc_inputs(data_directory, temporary_directory):
    """Write a real 256³ head, its brain mask, and that mask rotated by 3 degrees."""
    t1 = bregma.read_image(data_directory / "freesurfer/mri/T1.mgz")
    brain = erode_mask(
        dilate_mask(bregma.read_labels(data_directory / "freesurfer/mri/aparc+aseg.mgz"), 5), 4
    )
    rotated = bregma.resample_labels(brain, bregma.Affine.rigid((3, 0, 0)), onto=brain.grid)
    paths = [temporary_directory / f"{name}.nii.gz" for name in ("t1", "brain", "turned")]
    for volume, path in zip((t1, brain, rotated), paths, strict=True):
        bregma.write_image(volume, path)
    return paths


def measure_reports(data_directory, temporary_directory):
    pair = data_directory / "t1_flair/patient04"
    commands = {
        "qc": write_qc_inputs(data_directory, temporary_directory),
        "register": [pair / "study1_FLAIR.nii.gz", pair / "study1_T1W.nii.gz"],
        "intraop": [*get_sweep_paths(data_directory, "Case23")[:2], "--no-synthesis"],
    }

    def compute_row(name, inputs):
        arguments = (name, *inputs, "-o", temporary_directory / name)
        time_bregma(*arguments)  # fills the compile cache
        seconds_without_report, seconds_with_report = (
            median(time_bregma(*arguments, *options).seconds for _ in range(REPEAT_COUNT))
            for options in (["--no-report"], [])
        )
        return (
            f"`{name}`",
            seconds_without_report,
            seconds_with_report,
            (temporary_directory / name / "report.html").stat().st_size / 1e6,
        )

    header = ("Command", "Seconds without the report", "With it", "Report, MB")
    print_markdown_table(header, (compute_row(*command) for command in commands.items()))


if __name__ == "__main__":
    run_sections(reports=measure_reports)
