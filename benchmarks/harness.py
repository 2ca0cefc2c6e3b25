"""Shared benchmark code: real scans, seeded poses, process timing and Markdown tables."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

import bregma
from bregma import Affine, Grid, Volume
from bregma.preprocessing.brain_extraction import extract_brain
from bregma.registration.pyramid import Pyramid, sample_mask_points

WORK_DIRECTORY = Path(__file__).parent / ".work"
PEER_PYTHON = os.environ.get("PEER_PYTHON", str(WORK_DIRECTORY / "peers/bin/python"))
SWEEP_CASES = {"Case2": "T1", "Case23": "T1", "Case24": "FLAIR"}


class ProcessUsage(NamedTuple):
    seconds: float
    megabytes: float
    cpu_seconds: float = 0.0


def time_process(*command, success_codes=(0,)):
    """Run a whole process, and measure its wall time, peak memory and CPU time."""
    with tempfile.NamedTemporaryFile("r") as report:
        # GNU time, since a child forked from this process would inherit its peak memory.
        timed_command = ["time", "-q", "-f", "%M %U %S", "-o", report.name, *map(str, command)]
        start_time = time.perf_counter()
        process = subprocess.run(timed_command, capture_output=True)
        seconds = time.perf_counter() - start_time
        if process.returncode not in success_codes:
            sys.exit(process.stderr.decode())
        kilobytes, user, system = map(float, report.read().split())
        return ProcessUsage(seconds, kilobytes / 1000, user + system)


def time_bregma(*arguments):
    return time_process(sys.executable, "-m", "bregma", *arguments, success_codes=(0, 3))


def print_markdown_table(header, rows):
    """Print a Markdown table, flushing each row as it is computed."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        cells = (
            f"{cell:.2f}" if isinstance(cell, float | np.floating) else str(cell) for cell in row
        )
        print(f"| {' | '.join(cells)} |", flush=True)


def run_sections(**sections):
    """Run the sections named after DATA on the command line, or all of them.

    Each keyword is a section's name. Its function receives the data directory and a temporary
    directory.
    """
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(sections):
        sys.exit(f"usage: {sys.argv[0]} DATA [{' '.join(sections)}]")
    for name in sys.argv[2:] or sections:
        with tempfile.TemporaryDirectory() as temporary_directory:
            sections[name](Path(sys.argv[1]), Path(temporary_directory))


def cache_image(name, create_image):
    """Return the path of a cached image, calling `create_image` if it doesn't exist."""
    path = WORK_DIRECTORY / f"{name}.nii.gz"
    if not path.exists():
        WORK_DIRECTORY.mkdir(exist_ok=True)
        bregma.write_image(create_image(), path)
    return path


class ReferencePair:
    """A real T1 and FLAIR, the data set's reference transform, and points in the FLAIR's head."""

    def __init__(self, reference):
        stem = reference.name.split("_")[0]
        self.patient, self.name = reference.parent.name, f"{reference.parent.name}-{stem}"
        self.paths = [reference.parent / f"{stem}_{suffix}.nii.gz" for suffix in ("FLAIR", "T1W")]
        self.flair, self.t1 = map(bregma.read_image, self.paths)
        self.truth = bregma.read_transform(reference)
        self.points = sample_head_points(self.flair)

    def load_brain_mask(self):
        return bregma.read_labels(cache_image(self.name, lambda: extract_brain(self.t1))).as_mask()


def load_real_pairs(data_directory):
    return [
        ReferencePair(path)
        for path in sorted(data_directory.glob("t1_flair/*/*_T1W_intrastudy_to_FLAIR.txt"))
    ]


def get_remind_path(data_directory, contrast):
    """Return the path of the ReMIND patient's 1 mm "T1" or "T2", converted to NIfTI."""
    series = {"T1": "3D_AX_T1_postcontrast", "T2": "3D_AX_T2_SPACE"}[contrast]
    source = data_directory / f"formats/remind-022-preop.zip@{series}"
    return cache_image(f"remind-{contrast}", lambda: bregma.read_image(source))


def load_remind_head(data_directory, contrast):
    """Return a ReMIND scan and its brain mask, which is extracted from the T1."""
    scan = bregma.read_image(get_remind_path(data_directory, contrast))

    def compute_brain_mask():
        if contrast == "T1":
            return extract_brain(scan)
        t1, mask = load_remind_head(data_directory, "T1")
        pose = bregma.register_scans(scan, t1).transform
        return bregma.resample_labels(mask, pose, onto=scan.grid)

    return scan, bregma.read_labels(
        cache_image(f"remind-{contrast}-brain", compute_brain_mask)
    ).as_mask()


def get_sweep_paths(data_directory, case):
    """Return the paths of the MRI, the sweep and the landmarks of a RESECT case."""
    names = (f"{SWEEP_CASES[case]}.nii.gz", "US-before.nii.gz", "MRI-beforeUS.tag")
    return [data_directory / "ultrasound" / case / f"{case}-{name}" for name in names]


def sample_head_points(scan):
    return sample_mask_points(Pyramid(scan, finest_spacing=1.5).head, 5000).astype(float)


def compute_mean_distance(first, second, points):
    """Return the mean distance in mm between `points` mapped by the two transforms."""
    return float(np.linalg.norm(first(points) - second(points), axis=1).mean())


def sample_direction(rng):
    vector = rng.normal(size=3)
    return vector / np.linalg.norm(vector)


def sample_pose(rng):
    """Sample a uniformly random rotation with a translation of up to 100 mm."""
    rotation = Rotation.random(rng=rng).as_matrix()
    return Affine.from_linear((0, 0, 0), rotation, sample_direction(rng) * rng.uniform(0, 100))


def transform_header(volume, pose):
    """Apply `pose` to the affine of `volume`, leaving the voxels unchanged."""
    return Volume(volume.data, Grid(volume.grid.shape, pose.matrix @ volume.grid.affine))


def apply_pose(volume, pose, mode):
    """Move `volume` by `pose`. The `mode` is "header", "permuted" or "resampled"."""
    moved = transform_header(volume, pose)
    if mode == "permuted":
        return moved.permute_axes((2, 0, 1)).crop_to_box(np.s_[::-1, :, ::-1])
    if mode == "resampled":
        return bregma.resample(moved, onto=Grid.from_points(moved.grid.corners, 1.4))
    return moved


def mirror_volume(volume):
    """Flip the left-right axis, as a faulty format conversion does."""
    ras_volume = volume.to_ras_layout()
    return ras_volume.with_data(ras_volume.data[::-1])
