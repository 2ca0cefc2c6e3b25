"""The scans of the dysplasia benchmarks, healthy and with planted lesions."""

from functools import partial
from typing import NamedTuple

import numpy as np

import bregma
from bregma.geometry.filters import downsample_volume, gaussian_filter_mm
from bregma.preprocessing.atlas import LOBES, load_region_atlas
from bregma.preprocessing.brain_preparation import find_brain
from bregma.preprocessing.template import load_mni_template
from bregma.registration.linear import register_linear
from bregma.simulation.lesions import KINDS, Lesion, plant
from bregma.simulation.scanner import Scanner, sample_scanner, simulate_scan
from bregma.workflows.cortex import reconstruct_cortex
from cortex_cases import cache_result, load_t1, sample_separated_site
from unseen_lesions import UNSEEN_KINDS, insert_unseen_lesion

OASIS_SCANS = ("1000", "1001", "1002", "1006", "1007", "1008", *(f"mindboggle-{n}" for n in "1234"))
OTHER_SCANNER_SCANS = ("studyforrest", "freesurfer", *OASIS_SCANS)
STRENGTHS = (0.4, 0.7, 1.0)
LESIONS_PER_SCAN = 6
LARGE_VOLUMES_ML = (15.0, 8.0, 3.0, 1.5, 0.7, 0.4)
NEW_KINDS = ("bright_white",)


class Case(NamedTuple):
    """A scan and the kinds of its lesions. `number` is the seed, and cycles the strengths."""

    name: str
    number: int = 0
    kinds: tuple[str, ...] = ()
    is_rescan: bool = False


def create_cases(first_number, names, kinds):
    return tuple(Case(name, number, kinds) for number, name in enumerate(names, first_number))


HEALTHY_CASES = tuple(map(Case, OTHER_SCANNER_SCANS))
# These are for development, and pass through a simulated scanner.
SIMULATOR_CASES = create_cases(100, ("sub-61", "sub-62", "sub-63"), KINDS)
OWN_SCANNER_CASES = create_cases(500, ("sub-67", "sub-68", "sub-69"), UNSEEN_KINDS)
OTHER_SCANNER_CASES = (
    *create_cases(505, ("studyforrest", "1002", "1006", "1007"), UNSEEN_KINDS),
    *create_cases(510, ("mindboggle-1", "1000", "1001", "1008", "mindboggle-3"), UNSEEN_KINDS),
)
RESCAN_CASES = (OWN_SCANNER_CASES[0], *OTHER_SCANNER_CASES[:2], *OTHER_SCANNER_CASES[5:7])
NEW_KIND_CASES = (
    *create_cases(700, ("sub-61", "sub-62"), NEW_KINDS),
    *create_cases(703, ("sub-67", "1000"), NEW_KINDS),
)


def insert_bright_white_lesion(t1, lesion):
    """Brighten the tissue by up to 20%, which no training lesion of the classifier does."""
    mask = plant(t1, Lesion("blurred", lesion.centre, lesion.volume_ml, 0, 1))[1]
    gain = 1 + 0.2 * lesion.strength * gaussian_filter_mm(mask, 1.0).data
    return t1.with_data(t1.data * gain), mask


LESION_GENERATORS = {
    KINDS: plant,
    UNSEEN_KINDS: insert_unseen_lesion,
    NEW_KINDS: insert_bright_white_lesion,
}


def locate_cortex(image):
    """Return a coarse mask of the atlas's lobes, which is independent of the reconstruction."""
    coarse = downsample_volume(image, 3.0)
    to_template = register_linear(coarse, load_mni_template(), model="affine").transform
    regions = bregma.resample_labels(load_region_atlas(), to_template, onto=coarse.grid)
    return regions.with_data(np.isin(regions.data, LOBES) & (coarse.data > 0))


def plant_lesions(data_directory, case):
    """Return a stripped scan with lesions at least 45 mm apart, and each lesion's mask."""
    image, brain_mask = find_brain(load_t1(data_directory, case.name))
    image = image.with_data(image.data * brain_mask.data).crop_to_box(
        brain_mask.find_bounding_box(6)
    )
    rng, sites, masks = np.random.default_rng(case.number), locate_cortex(image), {}
    is_large = case.kinds == KINDS
    for index in range(LESIONS_PER_SCAN):
        kind = case.kinds[(case.number + index) % len(case.kinds)]
        others, is_sulcal = [lesion.centre for lesion in masks], kind in ("sulcus", "sulcal")
        centre = sample_separated_site(
            image, sites, rng, others, 55 if is_large else 45, sulcus=is_sulcal
        )
        volume_ml = (
            LARGE_VOLUMES_ML[index]
            if is_large
            else float(np.exp(rng.uniform(np.log(0.3), np.log(5))))
        )
        strength = STRENGTHS[(index + 2 * case.number) % len(STRENGTHS)]
        lesion = Lesion(kind, centre, volume_ml, strength, case.number + index)
        image, mask = LESION_GENERATORS[case.kinds](image, lesion)
        masks[lesion] = mask.crop_to_box(mask.find_bounding_box())
    return (simulate_scan(image, sample_scanner(rng), rng) if is_large else image), masks


def load_scan(data_directory, case):
    """Return the T1 of `case`, and the masks of its lesions."""
    image, masks = load_t1(data_directory, case.name), {}
    if case.kinds:
        image, masks = cache_result(
            f"planted-{case.number}", partial(plant_lesions, data_directory, case)
        )
    if case.is_rescan:
        image = simulate_scan(image, Scanner(), np.random.default_rng(case.number))
    return image, masks


def get_cache_key(case):
    return f"{case.name}-{case.number}{'-rescan' * case.is_rescan}"


def load_patient(data_directory, case):
    """Return the reconstruction of `case`, and the masks of its lesions."""

    def reconstruct():
        image, masks = load_scan(data_directory, case)
        return reconstruct_cortex(image), masks

    return cache_result(f"patient-{get_cache_key(case)}", reconstruct)
