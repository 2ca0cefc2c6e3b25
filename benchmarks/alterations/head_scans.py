"""The scans of the head section by name, each with its brain mask, cached at about 1.2 mm."""

import zlib
from functools import cache

import numpy as np

import bregma
from alterations.modalities import compute_centroid, simulate_ct, simulate_pet
from bregma import Affine
from bregma.geometry.filters import downsample_volume
from bregma.preprocessing.brain_extraction import extract_brain
from bregma.preprocessing.template import load_mni_template
from harness import cache_image, get_remind_path

PATTERNS = {
    "ms01": "t1_flair/patient01/study1_{}.nii.gz",
    "ms01b": "t1_flair/patient01/study2_{}.nii.gz",
    "ms03": "t1_flair/patient03/study2_{}.nii.gz",
    "ms04": "t1_flair/patient04/study1_{}.nii.gz",
    "ms20": "t1_flair/patient20/study2_{}.nii.gz",
    "freesurfer": "freesurfer/mri/T1.mgz",
    "forrest": "other_scanners/studyforrest_T1w.nii.gz",
}
SUFFIXES = {"T1": "T1W", "T2": "T2W", "FLAIR": "FLAIR"}


def create_generator(name):
    """Return a random generator that depends only on `name`."""
    return np.random.default_rng(zlib.crc32(name.encode()))


def find_path(data, subject, contrast):
    if subject == "remind":
        return get_remind_path(data, contrast)
    if subject.startswith("control"):
        return sorted(data.glob("controls/*.gz"))[int(subject.removeprefix("control"))]
    if subject.startswith("oasis"):
        return data / f"labelled/{subject.removeprefix('oasis')}_T1_brain.nii.gz"
    return data / PATTERNS[subject].format(SUFFIXES[contrast])


@cache
def load_scan(data, name):
    """Return the scan named SUBJECT-CONTRAST. PET and CT are simulated from the subject's T1."""
    subject, contrast = name.split("-")
    if subject == "mni":
        return load_mni_template()

    def create_scan():
        if contrast not in ("PET", "CT"):
            return downsample_volume(bregma.read_image(find_path(data, subject, contrast)), 1.2)
        t1, random = load_scan(data, f"{subject}-T1"), create_generator(name)
        inputs = t1, load_brain(data, subject), compute_simulated_pose(data, name)
        if contrast == "PET":
            return simulate_pet(*inputs, random.uniform(5, 7), random)
        return simulate_ct(*inputs, random.choice([1.25, 2.5]), random.choice([0, 1024]), random)

    return bregma.read_image(cache_image(f"heads-{name}", create_scan))


@cache
def load_brain(data, subject):
    """Return the brain mask of a subject's T1."""
    t1 = load_scan(data, f"{subject}-T1")
    if subject.startswith(("mni", "control", "oasis")):
        return t1.with_data(t1.data > 0.1 * np.median(t1.data[t1.data > 0]))
    return bregma.read_labels(
        cache_image(f"heads-{subject}-brain", lambda: extract_brain(t1))
    ).as_mask()


def compute_simulated_pose(data, name):
    """Return the transform from a simulated scan to the T1 that it was made from."""
    random = create_generator(f"{name}-pose")
    centre = compute_centroid(load_brain(data, name.split("-")[0]))
    return Affine.rigid(random.normal(0, 6, 3), random.normal(0, 8, 3), centre)


def compute_pose_to_t1(data, name):
    """Return the true transform from a scan's points to those of its subject's T1."""
    subject, contrast = name.split("-")
    if contrast == "T1":
        return Affine.rigid()
    if contrast in ("PET", "CT"):
        return compute_simulated_pose(data, name)

    def read_from_flair(suffix):
        path = PATTERNS[subject].format(suffix).replace(".nii.gz", "_intrastudy_to_FLAIR.txt")
        return bregma.read_transform(data / path)

    to_t1 = read_from_flair("T1W")
    return to_t1 if contrast == "FLAIR" else to_t1 @ read_from_flair(SUFFIXES[contrast]).inverse()
