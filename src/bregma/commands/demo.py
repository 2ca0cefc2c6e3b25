"""`bregma demo`: run each workflow on simulated scans, and score it against the ground truth."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bregma.commands.fcd import run_fcd
from bregma.commands.intraop import run_intraop
from bregma.commands.mask import run_mask
from bregma.execution.run_context import open_run
from bregma.geometry import Affine, Grid, Points, Volume, resample_labels
from bregma.io.images import read_labels
from bregma.io.points import write_points
from bregma.io.provenance import SIMULATED_DESCRIPTION
from bregma.io.summary import Summary
from bregma.io.transforms import read_transform
from bregma.measure.agreement import compute_dice
from bregma.measure.detection import compute_detection_metrics
from bregma.progress import track_stage
from bregma.registration.pyramid import sample_mask_points
from bregma.simulation.head import simulate_brain, simulate_head
from bregma.simulation.lesions import Lesion, choose_site, plant
from bregma.simulation.sweep import Surgery, simulate_sweep
from bregma.verdict import Verdict

_FLAIR_GRID = Grid.from_centre((200, 240, 52), (0.95, 0.95, 3.0), (0, -12, 14))
_FLAIR_POSE = Affine.rigid((14, -5, 8), (4, -7, 5))
_SURGERY = Surgery(
    sag_mm=7.0, tracking=Affine.rigid((1, -2, 1), (2, -3, 2)), resected=True, rim_mm=3
)
_LESION_CENTRE_RAS_MM = (32, 12, 44)
_LESION_ML, _LESION_SEARCH_RADIUS_MM = 2.5, 12
_LANDMARK_COUNT, _ERROR_SAMPLE_COUNT = 20, 1000
_AGE_YEARS = 25  # The mean age of the MNI152 cohort, from which the patient is simulated.


class DemoResult(NamedTuple):
    """A workflow's result, and a sentence that compares it with the ground truth."""

    directory: Path
    summary: Summary
    comparison: str


def run_demo(
    out: Path, workflows: Collection[str] = (), *, report: bool = True
) -> Iterator[DemoResult]:
    """Write the scans to out/scans, and yield each workflow as it ends. By default, all run."""
    scan_directory = out / "scans"
    write_scans(scan_directory)
    for name, run_workflow in {
        "mask": _run_mask_demo,
        "intraop": _run_intraop_demo,
        "fcd": _run_fcd_demo,
    }.items():
        if name in workflows or not workflows:
            yield DemoResult(out / name, *run_workflow(scan_directory, out / name, report))


def write_scans(directory: Path) -> None:
    """Write a simulated tumour patient, before and during surgery, and a dysplasia patient."""
    with open_run("demo", directory, inputs={}, settings={}) as run:
        with track_stage("Simulating two patients from the MNI152 template"):
            head = simulate_head(tumour=True)
            t1, flair = (
                head.simulate_mri("t1"),
                head.simulate_mri("flair", _FLAIR_GRID, _FLAIR_POSE, seed=1),
            )
            sweep = simulate_sweep(t1, head.brain, head.tumour, _SURGERY)
            epilepsy_t1, lesion = _simulate_dysplasia()
        volumes = {
            "t1": t1,
            "flair": flair,
            "tumour": head.tumour,
            "ultrasound": sweep.ultrasound,
            "cavity": sweep.cavity,
            "epilepsy_t1": epilepsy_t1,
            "dysplasia": lesion,
        }
        for name, volume in volumes.items():
            run.save(f"{name}.nii.gz", volume, description=SIMULATED_DESCRIPTION)
        landmarks = Points(sample_mask_points(sweep.tissue, _LANDMARK_COUNT))
        run.save_with_writer(
            "landmarks.tag",
            lambda path: write_points(
                landmarks.apply_transform(sweep.truth), path, paired_with=landmarks
            ),
        )
        run.commit(
            Verdict.from_reason("review", "These scans are simulated, and show nobody."),
            {},
            is_verdict_stored=False,
        )


def _simulate_dysplasia() -> tuple[Volume, Volume]:
    """Return a skull-stripped T1 with a simulated dysplasia, and the lesion mask."""
    head = simulate_brain(seed=1)
    t1 = head.simulate_mri("t1")
    t1 = t1.with_data(t1.data * head.brain.data)
    is_near_centre = (
        np.linalg.norm(t1.grid.compute_points() - _LESION_CENTRE_RAS_MM, axis=-1)
        < _LESION_SEARCH_RADIUS_MM
    )
    cortex = t1.with_data(is_near_centre & (head.tissues["grey"] > 0.5))
    site = choose_site(t1, cortex, np.random.default_rng(0), sulcus=True)
    return plant(t1, Lesion("transmantle", site, _LESION_ML, strength=1.0))


def _run_mask_demo(scan_directory: Path, out: Path, report: bool) -> tuple[Summary, str]:
    summary = run_mask(
        scan_directory / "t1.nii.gz", scan_directory / "flair.nii.gz", out, report=report
    )
    points = sample_mask_points(read_labels(out / "mask.nii.gz").as_mask(), _ERROR_SAMPLE_COUNT)
    errors = read_transform(out / "transform.mat")(points) - _FLAIR_POSE(points)
    error = np.linalg.norm(errors, axis=1).mean()
    return summary, f"The mask lies {error:.2f} mm from its true place."


def _run_intraop_demo(scan_directory: Path, out: Path, report: bool) -> tuple[Summary, str]:
    summary = run_intraop(
        scan_directory / "t1.nii.gz",
        scan_directory / "ultrasound.nii.gz",
        out,
        landmarks=scan_directory / "landmarks.tag",
        tumour=scan_directory / "tumour.nii.gz",
        report=report,
    )
    before, after = (summary["measures"]["landmarks"][key] for key in ("before_mm", "tre_mm"))
    comparison = f"The landmarks' error went from {before:.1f} to {after:.1f} mm."
    if (name := "navigation/change.nii.gz") in summary["files"]:
        cavity = read_labels(scan_directory / "cavity.nii.gz")
        predicted = resample_labels(read_labels(out / name), onto=cavity.grid)
        comparison += (
            f" The cavity's Dice is {compute_dice(predicted.data > 0, cavity.data > 0):.2f}."
        )
    return summary, comparison


def _run_fcd_demo(scan_directory: Path, out: Path, report: bool) -> tuple[Summary, str]:
    summary = run_fcd(scan_directory / "epilepsy_t1.nii.gz", out, age=_AGE_YEARS, report=report)
    lesion, marked = read_labels(scan_directory / "dysplasia.nii.gz"), summary["measures"]["marked"]
    rank = compute_detection_metrics(
        read_labels(out / "candidates.nii.gz"), marked, lesion
    ).hit_rank
    x, y, z = lesion.compute_mask_centroid()
    outcome = (
        "No candidate found it"
        if rank is None
        else f"It has rank {rank}, and is {'marked' if rank <= marked else 'not marked'}"
    )
    other_count = marked - (rank is not None and rank <= marked)
    return summary, (
        f"A plain dysplasia of {_LESION_ML} mL was planted in the right frontal lobe, at RAS "
        f"{x:.0f}, {y:.0f}, {z:.0f}. {outcome}. Other marked clusters: {other_count}."
    )
