"""Dice of aparc+aseg, and the named sulci: python benchmarks/cortex_labels.py DATA [SECTION ...]"""

from itertools import starmap

import numpy as np

import bregma
from bregma.cortex.aparc_aseg import CORTEX_LABEL_OFFSETS
from bregma.cortex.parcellation import load_desikan_killiany
from bregma.cortex.sulci import SULCUS_BANKS, compute_sulcus_distances
from bregma.geometry.filters import gaussian_filter_mm
from bregma.measure.agreement import compute_dice
from bregma.preprocessing.structures import FREESURFER_LABELS, Structure
from bregma.simulation.atrophy import simulate_rescan
from bregma.workflows.cortical import register_cortices
from cortex_cases import MINDBOGGLE_PAIRS, cache_result, load_cortex, load_t1
from harness import print_markdown_table, run_sections

REGION_KEYS = {region.name: key for key, region in load_desikan_killiany("lh").regions.items()}
NOT_IN_DKT = ("bankssts", "frontalpole", "temporalpole")

# Desikan-Killiany regions, and Neuromorphometrics' right-side labels; the left are one higher.
# The central operculum and the occipital fusiform gyrus have no counterpart.
NEUROMORPHOMETRICS_GYRI = {
    "superiorfrontal": (190, 152, 192),
    "caudalmiddlefrontal rostralmiddlefrontal": (142,),
    "parsopercularis parstriangularis parsorbitalis": (162, 204, 164, 118),
    "lateralorbitofrontal medialorbitofrontal": (104, 136, 146, 178, 124, 140, 186),
    "precentral": (182,),
    "postcentral": (176,),
    "paracentral": (148, 150),
    "superiorparietal": (198,),
    "supramarginal": (194, 174),
    "inferiorparietal": (106,),
    "precuneus": (168,),
    "cuneus": (114,),
    "pericalcarine": (108,),
    "lingual": (134,),
    "lateraloccipital": (128, 144, 196, 156),
    "fusiform": (122,),
    "entorhinal": (116,),
    "parahippocampal": (170,),
    "inferiortemporal": (132,),
    "middletemporal": (154,),
    "superiortemporal": (200, 180, 184),
    "transversetemporal": (206,),
    "insula": (102, 172),
    "rostralanteriorcingulate caudalanteriorcingulate posteriorcingulate isthmuscingulate": (
        100,
        138,
        166,
    ),
}
# Neuromorphometrics' left and right labels.
DEEP_STRUCTURES = {
    Structure.THALAMUS: (60, 59),
    Structure.CAUDATE: (37, 36),
    Structure.PUTAMEN: (58, 57),
    Structure.PALLIDUM: (56, 55),
    Structure.HIPPOCAMPUS: (48, 47),
    Structure.AMYGDALA: (32, 31),
    Structure.ACCUMBENS: (30, 23),
}


def list_cortical_pairs(protocol):
    """Return Bregma's labels and the reference's for each region that the protocols share."""
    if protocol == "labelled":
        return [
            ([offset + REGION_KEYS[name] for name in names.split()], np.add(gyri, side == "lh"))
            for side, offset in CORTEX_LABEL_OFFSETS.items()
            for names, gyri in NEUROMORPHOMETRICS_GYRI.items()
        ]
    return [
        (offset + key, offset + key)
        for offset in CORTEX_LABEL_OFFSETS.values()
        for name, key in REGION_KEYS.items()
        if protocol == "freesurfer" or name not in NOT_IN_DKT
    ]


def compute_dice_row(data, protocol, name, reference_path):
    """Return the mean Dice of the cortical regions, and the Dice of each deep structure."""
    reference, result = (
        bregma.read_labels(data / protocol / reference_path),
        load_cortex(data, name),
    )
    actual = result.build_aparc_aseg(reference.grid).data
    is_labelled = (actual > 0) | (reference.data > 0)
    actual, expected = actual[is_labelled], reference.data[is_labelled]

    def compute_mean_dice(pairs, mask=...):
        first, second = actual[mask], expected[mask]
        return float(
            np.mean([compute_dice(np.isin(first, a), np.isin(second, b)) for a, b in pairs])
        )

    ribbons = actual >= 1000, expected >= (100 if protocol == "labelled" else 1000)
    pairs = list_cortical_pairs(protocol)
    scores = [compute_mean_dice(pairs), compute_mean_dice(pairs, ribbons[0] & ribbons[1])]
    scores.append(compute_dice(*ribbons))
    if protocol != "mindboggle":
        deep_scores = []
        for structure, manual_labels in DEEP_STRUCTURES.items():
            labels = FREESURFER_LABELS[structure][1:]
            expected_labels = manual_labels if protocol == "labelled" else labels
            deep_scores.append(compute_mean_dice(zip(labels, expected_labels, strict=True)))
        scores += [np.mean(deep_scores), *deep_scores]
    return name, *(f"{score:.3f}" for score in scores)


def list_cases(data):
    """Return the protocol, scan name and reference file of every labelled scan."""
    cases = [("freesurfer", "freesurfer", "mri/aparc+aseg.mgz")]
    for path in sorted(data.glob("mindboggle/*_DKT31.nii.gz")):
        cases.append(("mindboggle", f"mindboggle-{path.name.split('_')[0]}", path.name))
    for path in sorted(data.glob("labelled/*_labels.nii.gz")):
        cases.append(("labelled", path.name.split("_")[0], path.name))
    return cases


def measure_regions(data, _):
    header = ("Scan", "Cortical regions", "Within both ribbons", "Ribbon", "Deep structures")
    names = [FREESURFER_LABELS[structure][0] for structure in DEEP_STRUCTURES]
    print_markdown_table(
        (*header, *names), (compute_dice_row(data, *case) for case in list_cases(data))
    )


def measure_sulci(data, _):
    """Each sulcus's distance in mm, averaged over both sides of the Mindboggle pairs."""

    def compute_distances(*pair):
        fixed, moving = (load_cortex(data, name) for name in pair)
        result = register_cortices(fixed, moving)
        affine = moving.brain.to_template.linear.inverse() @ fixed.brain.to_template.linear
        return [
            [(row.left_mm, row.right_mm) for row in compute_sulcus_distances(fixed, moving, found)]
            for found in (affine, result.demons_transform, result.transform)
        ]

    distances = np.mean(list(starmap(compute_distances, MINDBOGGLE_PAIRS)), axis=(0, 3))
    rows = [*zip(SULCUS_BANKS, *distances, strict=True), ("Mean", *distances.mean(axis=1))]
    print_markdown_table(("Sulcus", "Affine", "Demons", "Cortical"), rows)


def simulate_blurred_rescan(scan):
    """Return `scan` in a new pose, with 0.4 mm of blur, a bias field and 2% of Rician noise."""
    noise_sd = 0.02 * np.percentile(scan.data[scan.data > scan.data.mean()], 75)
    blurred = gaussian_filter_mm(scan, 0.4)
    return simulate_rescan(blurred, np.random.default_rng(0), noise_sd=noise_sd)[0]


def measure_rescans(data_directory, _):
    """Print the differences in regional thickness and deep volumes after a simulated rescan."""

    def compute_row(name):
        rescan = cache_result(
            f"{name}-rescan",
            lambda: bregma.reconstruct_cortex(
                simulate_blurred_rescan(load_t1(data_directory, name))
            ),
        )
        pair = load_cortex(data_directory, name), rescan
        stats = [cortex.compute_region_stats() for cortex in pair]
        changes = np.diff([[row.thickness_mm for row in rows] for rows in stats], axis=0)[0]
        worst = stats[0][np.abs(changes).argmax()]
        deep_names = [FREESURFER_LABELS[structure][0] for structure in DEEP_STRUCTURES]
        first, second = np.array(
            [
                [
                    row.volume_ml
                    for row in cortex.compute_structure_stats()
                    if row.structure in deep_names
                ]
                for cortex in pair
            ]
        )
        thickness = (np.abs(changes).mean(), changes.mean(), np.abs(changes).max())
        return (
            name,
            *(f"{mm:.3f}" for mm in thickness),
            worst.region,
            100 * np.abs(second / first - 1).mean(),
        )

    print_markdown_table(
        ("Scan", "Mean difference, mm", "Bias, mm", "Largest, mm", "In", "Deep volumes, %"),
        map(compute_row, ("freesurfer", "studyforrest")),
    )


if __name__ == "__main__":
    run_sections(regions=measure_regions, sulci=measure_sulci, rescans=measure_rescans)
