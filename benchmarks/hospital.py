"""DICOM against dcm2niix, the export's anatomy check, and `intraop --listen` against files.

python benchmarks/hospital.py DATA
"""

import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from bregma import read_image, resample
from bregma.execution.export_checks import matches_anatomy
from bregma.geometry import resample_labels
from bregma.geometry.filters import downsample_volume, gaussian_filter_mm
from bregma.io import igtl
from bregma.measure.edge_agreement import compute_edge_agreement
from bregma.preprocessing.brain_extraction import extract_brain
from bregma.registration.linear import register_linear
from harness import SWEEP_CASES, get_sweep_paths, print_markdown_table, run_sections, time_bregma

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from cluster_support import start_module
from dicom_support import convert_with_dcm2niix

REMIND_SERIES = (1, 2)


def measure_dicom_agreement(data_directory, temporary_directory):
    print_markdown_table(
        ("Series", "Voxels that differ", "Largest distance (mm)"),
        compare_with_dcm2niix(data_directory, temporary_directory),
    )


def compare_with_dcm2niix(data_directory, temporary_directory):
    for archive in sorted(data_directory.glob("formats/*.zip")):
        shutil.unpack_archive(archive, temporary_directory / archive.name)
        references = convert_with_dcm2niix(
            temporary_directory / archive.name, temporary_directory / archive.stem
        )
        for number, volume in sorted(references.items()):
            a, b = read_image(f"{archive}@{number}").to_ras_layout(), volume.to_ras_layout()
            distance = np.linalg.norm(a.grid.corners - b.grid.corners, axis=1).max()
            yield f"{archive.stem}@{number}", (a.data != b.data).sum(), f"{distance:.4f}"


def measure_patient_check(data_directory, temporary_directory):
    def summarise_pairs(label, pairs):
        is_labels = pairs[0][0].data.dtype == bool
        match_count = sum(bool(matches_anatomy(*pair, is_labels=is_labels)) for pair in pairs)
        scores = [] if is_labels else [compute_edge_agreement(*pair) for pair in pairs]
        score_range = f"{min(scores):.2f}-{max(scores):.2f}" if scores else ""
        return label, f"{match_count} of {len(pairs)}", score_range

    rows = (summarise_pairs(*group) for group in generate_patient_pairs(data_directory))
    print_markdown_table(("Image and series", "Accepted", "Edge agreement"), rows)


def generate_patient_pairs(data_directory):
    """Yield each label with its (image, series) pairs, at the 2 mm that the check works at."""

    def read_scans(pattern):
        return [
            downsample_volume(read_image(path), 2.0)
            for path in sorted(data_directory.glob(pattern))[:6]
        ]

    def align_pairs(images, scans, model="rigid", resampler=resample, resampled_images=None):
        return [
            (
                resampler(
                    moved, register_linear(scan, image, model=model).transform, onto=scan.grid
                ),
                scan,
            )
            for image, scan, moved in zip(images, scans, resampled_images or images, strict=True)
        ]

    t1s, flairs = (read_scans(f"t1_flair/*/*_{name}.nii.gz") for name in ("T1W", "FLAIR"))
    same_patient_pairs = align_pairs(t1s, flairs)
    yield "One patient: T1 and FLAIR", same_patient_pairs
    remind = [
        read_image(f"{data_directory}/formats/remind-022-preop.zip@{n}") for n in REMIND_SERIES
    ]
    (t2,) = read_scans("t1_flair/*/*_T2W.nii.gz")
    yield "One patient: T1 and T2, left out", align_pairs([t2, remind[0]], [t1s[2], remind[1]])
    yield (
        "One patient: T1 blurred to 7 mm, and FLAIR",
        [(gaussian_filter_mm(a, 3.0), b) for a, b in same_patient_pairs],
    )
    t1s = t1s[1:]  # the first two are one patient's
    others = [*t1s[1:], t1s[0]]
    yield "Two patients, aligned rigidly", align_pairs(others, t1s)
    yield "Two patients, aligned affinely", align_pairs(others, t1s, "affine")
    stripped = read_scans("controls_depression/*.nii.gz")
    pairs = align_pairs(stripped[1:], stripped[:-1], "affine")
    yield "Two patients' stripped brains, aligned affinely, left out", pairs
    masks = [extract_brain(t1) for t1 in t1s]
    yield "A brain mask and its own T1", list(zip(masks, t1s, strict=True))
    pairs = align_pairs(
        others, t1s, resampler=resample_labels, resampled_images=[*masks[1:], masks[0]]
    )
    yield "Another patient's brain mask, aligned rigidly", pairs


def measure_listener(data_directory, temporary_directory):
    def compute_row(case):
        mri, sweep, _ = get_sweep_paths(data_directory, case)
        command = ["-q", "intraop", mri, "--no-synthesis", "--no-report", "--force"]
        time_bregma(*command, sweep, "-o", temporary_directory / case)
        expected = read_image(temporary_directory / case / "navigation/mri.nii.gz")
        message = igtl.encode_image_message(read_image(sweep), "sweep")
        with start_module(
            "bregma", *command, "--listen", "--port", 0, stderr=subprocess.PIPE
        ) as server:
            port = next(line for line in server.stderr if b"Listening" in line).split(b":")[-1]
            with socket.create_connection(("127.0.0.1", int(port))) as connection:
                start_time = time.perf_counter()
                connection.sendall(message)
                igtl.receive_message(connection)  # the verdict
                reply_image = igtl.decode_image_message(*igtl.receive_message(connection))
                seconds = time.perf_counter() - start_time
        assert reply_image.grid.matches(expected.grid)
        return case, seconds, (reply_image.data != expected.data).sum()

    header = ("Case", "First sweep (s)", "Voxels that differ from the run on files")
    print_markdown_table(header, map(compute_row, SWEEP_CASES))


if __name__ == "__main__":
    run_sections(
        dicom=measure_dicom_agreement, patients=measure_patient_check, listening=measure_listener
    )
