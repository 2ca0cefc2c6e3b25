"""Build the template of cortical folding: python tools/build_folding.py T1 [T1 ...]

The scans' folds are aligned to fsaverage's, then twice to their own mean, and at last that mean
is put back on fsaverage, so that the template can't drift from it.
"""

import sys
from dataclasses import replace

import numpy as np

from bregma import read_image
from bregma.compute import parallel_map
from bregma.cortex import spherical_mapping
from bregma.cortex.hemisphere import build_hemisphere
from bregma.cortex.spherical_demons import MAP_LEVEL, register_spheres
from bregma.cortex.surfaces import SIDES
from bregma.geometry import Mesh
from bregma.geometry.meshes.sphere import get_icosphere
from bregma.preprocessing.brain_preparation import prepare_brain
from bregma.preprocessing.tissue_segmentation import classify_tissue
from build_templates import read_fsaverage5

FINE_SPHERE, STORED_SPHERE = get_icosphere(MAP_LEVEL), get_icosphere(MAP_LEVEL - 1)


def compute_folding_maps(path):
    brain = prepare_brain(read_image(path))
    tissue = classify_tissue(brain)
    hemispheres = parallel_map(
        lambda side: build_hemisphere(side, tissue, brain.to_template), SIDES
    )
    return [
        spherical_mapping.resample_to_icosphere(hemisphere.sphere, hemisphere.channels)
        for hemisphere in hemispheres
    ]


def align_maps(maps, mean, variance, scales=spherical_mapping.TEMPLATE_SCHEDULE):
    warp = register_spheres(mean, variance, maps[..., : mean.shape[1]], scales)
    warp = (
        get_icosphere(scales[-1].level)
        .locate_points(FINE_SPHERE.vertices)
        .interpolate_values(warp.vertices)
    )
    return FINE_SPHERE.locate_points(warp).interpolate_values(maps)


def build_group_template(side, maps):
    depth, curvature, white = (read_fsaverage5(n, side)[0] for n in ("sulc", "curv", "white"))
    channels = spherical_mapping.build_folding_channels(depth, curvature, white)
    reference = spherical_mapping.resample_to_icosphere(
        Mesh(*read_fsaverage5("sphere", side)), channels
    )
    # fsaverage's coordinates are in another template's space, so they count for little.
    reference_variance = np.tile(np.float32([0.5, 1, 200, 200, 200]), (len(reference), 1))
    mean, variance = reference, reference_variance
    for _ in range(3):
        group = np.array(
            parallel_map(
                lambda subject_maps, m=mean, v=variance: align_maps(subject_maps, m, v), maps
            )
        )
        mean, variance = (
            group.mean(axis=0),
            FINE_SPHERE.neighbours.smooth_values(group.var(axis=0), 4.0),
        )
        variance += 0.3 * variance.mean(axis=0)
    reference[:, :2] *= mean[:, :2].std(axis=0)
    scales = [replace(scale, stiffness=0.9) for scale in spherical_mapping.TEMPLATE_SCHEDULE]
    statistics = align_maps(np.hstack([mean, variance]), reference, reference_variance, scales)
    return np.hsplit(statistics[: len(STORED_SPHERE.vertices)].astype(np.float16), 2)


def write_template(subjects):
    arrays = {}
    for side, maps in zip(SIDES, zip(*subjects, strict=True), strict=True):
        arrays[f"{side}_mean"], arrays[f"{side}_variance"] = build_group_template(side, maps)
    np.savez_compressed(spherical_mapping.FOLDING_FILE, **arrays)


if __name__ == "__main__":
    write_template([compute_folding_maps(path) for path in sys.argv[1:]])
