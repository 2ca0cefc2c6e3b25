"""The scans of the cortex benchmarks, and a cache of slow results. Delete .work after a change."""

import pickle

import numpy as np

import bregma
from bregma.preprocessing.template import load_mni_template
from bregma.simulation.lesions import choose_site
from bregma.workflows.cortex import reconstruct_cortex
from harness import WORK_DIRECTORY

CACHE_DIRECTORY = WORK_DIRECTORY / "cortex"
MINDBOGGLE_PAIRS = (("mindboggle-1", "mindboggle-2"), ("mindboggle-3", "mindboggle-4"))


def cache_result(name, compute):
    path = CACHE_DIRECTORY / f"{name}.pickle"
    if not path.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(compute()))
    return pickle.loads(path.read_bytes())


def find_t1_paths(data_directory):
    """Return the path of every 1 mm T1 by name."""
    paths = sorted(data_directory.glob("labelled/*_T1_brain.nii.gz")) + sorted(
        data_directory.glob("controls/*.gz")
    )
    return {"freesurfer": data_directory / "freesurfer/mri/T1.mgz"} | {
        path.name.split("_")[0]: path for path in paths
    }


def load_t1(data_directory, name):
    if name == "studyforrest":
        return bregma.read_image(data_directory / "other_scanners/studyforrest_T1w.nii.gz")
    if name.startswith("mindboggle-"):
        return bregma.read_image(data_directory / f"{name.replace('-', '/')}_T1_brain.nii.gz")
    return (
        load_mni_template()
        if name == "template"
        else bregma.read_image(find_t1_paths(data_directory)[name])
    )


def load_cortex(data_directory, name):
    return cache_result(name, lambda: reconstruct_cortex(load_t1(data_directory, name)))


def sample_separated_site(image, ribbon, rng, other_centres, min_distance_mm, *, sulcus):
    """Sample a lesion centre more than `min_distance_mm` from each of `other_centres`."""
    while True:
        centre = choose_site(image, ribbon, rng, sulcus=sulcus)
        if all(
            np.linalg.norm(np.subtract(centre, other)) > min_distance_mm for other in other_centres
        ):
            return centre
