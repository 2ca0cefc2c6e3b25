"""Simulate and cache the inputs of timing.py, from seeds that nothing else uses."""

import sys
from functools import cache
from pathlib import Path

import numpy as np

import bregma
from bregma import Affine, Grid, Points
from bregma.geometry.meshes.isosurface import extract_isosurface
from bregma.simulation.head import simulate_brain, simulate_head
from bregma.simulation.noise import sample_random_warp
from bregma.simulation.sweep import Surgery, simulate_sweep
from harness import WORK_DIRECTORY

sys.path.append(str(Path(__file__).parents[1] / "tests"))

INPUT_DIRECTORY = WORK_DIRECTORY / "timing/inputs"
# The last has ten times the voxels of a usual scan of 256 x 256 x 176.
SPACINGS_MM = {"2mm": 2.0, "1mm": 1.0, "0.5mm": 0.5, "10x": 0.42}
_SEED = 900
_POSE = Affine.rigid((-9, 7, 12), (6, 3, -5))


def create_grid(size):
    spacing = SPACINGS_MM[size]
    return Grid.from_centre(np.ceil(np.array([184, 228, 208]) / spacing), spacing, (0, -12, 0))


def prepare_inputs(size):
    """Return the input directory for `size` or for "cohort", simulating it on first use."""
    directory = INPUT_DIRECTORY / size
    if not (directory / "built").exists():
        print(f"Simulating the inputs: {size}", file=sys.stderr)
        _write_cohort(directory) if size == "cohort" else _write_patient(directory, size)
        (directory / "built").touch()
    return directory


@cache
def _simulate_patient_head():
    return simulate_head(_SEED, tumour=True)


def _simulate_stripped_t1(number, grid=None):
    head = simulate_brain(_SEED + number)
    scan = head.simulate_mri("t1", grid, seed=number)
    return scan.with_data(scan.data * bregma.resample_labels(head.brain, onto=scan.grid).data)


def _write_patient(directory, size):
    from dicom_support import create_classic_slices, save_datasets

    head, grid = _simulate_patient_head(), create_grid(size)

    def write_volume(name, volume):
        bregma.write_image(volume, directory / f"{name}.nii.gz")
        return volume

    save_datasets(
        create_classic_slices(write_volume("t1", head.simulate_mri("t1", grid))),
        directory / "dicom",
    )
    write_volume("flair", head.simulate_mri("flair", grid, _POSE, seed=1))
    write_volume("rescan", head.simulate_mri("t1", grid, _POSE, seed=2))
    write_volume("stripped", _simulate_stripped_t1(0, grid))
    write_volume("turned", bregma.resample_labels(head.brain, Affine.rigid((3, 0, 0)), onto=grid))
    brain = write_volume("brain", bregma.resample_labels(head.brain, onto=grid))
    bregma.write_transform(_POSE, directory / "transform.mat")

    surgery = Surgery(tracking=Affine.rigid((2, 1, -1), (-2, 2, 3)), resected=True, rim_mm=2)
    sweep = simulate_sweep(
        head.simulate_mri("t1"), head.brain, head.tumour, surgery, seed=_SEED
    ).ultrasound
    sweep = bregma.resample(sweep, onto=sweep.grid.with_spacing(grid.spacing / 2), antialias=False)
    write_volume("sweep", sweep.with_data(np.rint(sweep.data).astype(np.uint8)))

    rng, coarse = np.random.default_rng(_SEED), grid.with_spacing(2 * grid.spacing)
    bregma.write_transform(
        sample_random_warp(grid, 15.0, 2.0, rng).to_warp(coarse), directory / "field.nii.gz"
    )
    inside = bregma.resample(brain, onto=coarse)
    bregma.write_mesh(
        extract_isosurface(inside.with_data(inside.data - 0.5)), directory / "brain.surf.gii"
    )
    points = Points(rng.uniform(-60, 60, (grid.size // 1000, 3)))
    bregma.write_points(points, directory / "points.csv")
    bregma.write_points(points, directory / "pairs.tag", paired_with=points.apply_transform(_POSE))


def _write_cohort(directory):
    for number in range(1, 6):
        bregma.write_image(_simulate_stripped_t1(number), directory / f"control{number}/t1.nii.gz")
    small = prepare_inputs("2mm")
    for subject in ("sub-1", "sub-2"):
        for name, suffix in {"t1": "T1w", "flair": "FLAIR"}.items():
            path = directory / f"bids/{subject}/anat/{subject}_{suffix}.nii.gz"
            bregma.write_image(bregma.read_image(small / f"{name}.nii.gz"), path)
    files = ",".join(f"../2mm/{name}.nii.gz" for name in ("t1", "brain", "turned"))
    rows = ["subject,image,ours,theirs", *(f"sub-{number},{files}" for number in range(10))]
    (directory / "masks.csv").write_text("\n".join(rows))
