"""Continue training the bundled dysplasia classifier: python tools/train_pattern.py T1 ...

The scans are healthy, and new lesions are simulated for each step.
"""

import sys
from collections import deque
from pathlib import Path

import numpy as np

from bregma import read_image, resample
from bregma.fcd.augmentation import PATCH_SIZE, perturb_intensities, sample_patch_points
from bregma.fcd.classifier import predict_log_odds
from bregma.fcd.classifier_file import PATTERN_FILE, Classifier, read_classifier, write_classifier
from bregma.fcd.network import PatternNetwork
from bregma.geometry import sample_volume
from bregma.geometry.filters import gaussian_filter_voxels
from bregma.geometry.morphology import compute_distance_map
from bregma.io.files import compute_sha256
from bregma.preprocessing.atlas import Region
from bregma.preprocessing.brain_preparation import prepare_brain
from bregma.preprocessing.tissue_segmentation import GREY_WHITE_LEVEL, classify_intensities
from bregma.workflows.classifier_training import train_network
from training_lesions import CUBE_RADIUS, add_lesion

STEP_COUNT = 1500
LESIONS_PER_PATCH = 8
HARD_NEGATIVE_COUNT, HARD_NEGATIVE_PROBABILITY = 100, 0.3
HARD_NEGATIVE_RADIUS_MM = 20


class PatchSampler:
    """Samples training patches from one healthy scan, often at the classifier's false positives."""

    def __init__(self, tissue, classifier):
        def compute_distance_to(mask):
            return compute_distance_map(tissue.scale.with_data(mask))

        is_cerebral = compute_distance_to(tissue.regions.data < Region.WHITE) > 3
        white_distance = compute_distance_to(is_cerebral & (tissue.scale.data > GREY_WHITE_LEVEL))
        self.search_mask = tissue.scale.with_data(
            is_cerebral & tissue.mask.data & (white_distance < 6)
        )
        # Finer voxels stay sharp under linear interpolation, which is much quicker than cubic.
        finer = tissue.scale.grid.with_spacing(0.5)
        self.scale = resample(tissue.scale, onto=finer, interpolation="cubic")
        is_interior = gaussian_filter_voxels(tissue.mask.data, 10.0) > 0.9
        self.centres = tissue.scale.grid.to_world(np.argwhere(self.search_mask.data & is_interior))
        log_odds = predict_log_odds(tissue.scale, classifier).crop_to_box(np.s_[::2, ::2, ::2])
        points = log_odds.grid.compute_points()
        is_searched = sample_volume(self.search_mask, points) > 0.5
        order = np.argsort(-log_odds.data[is_searched])
        self.hard_negatives = points[is_searched][order[:HARD_NEGATIVE_COUNT]]

    def sample_patch(self, rng, is_hard_negative):
        """Return a randomly posed, scaled and deformed patch, and its search mask."""
        centres = self.hard_negatives if is_hard_negative else self.centres
        points = sample_patch_points(centres[rng.integers(len(centres))] + rng.normal(0, 2, 3), rng)
        return sample_volume(self.scale, points), sample_volume(self.search_mask, points) > 0.5


def create_example(samplers, rng):
    """Return a patch, its lesion mask and its loss weights.

    Weights are zero at a lesion's rim, and higher in small lesions.
    """
    is_hard_negative = rng.random() < HARD_NEGATIVE_PROBABILITY
    scale, search_mask = samplers[rng.integers(len(samplers))].sample_patch(rng, is_hard_negative)
    border = np.argwhere(
        search_mask
        & (np.abs(scale - GREY_WHITE_LEVEL) < 0.1)
        & (gaussian_filter_voxels(scale < 1.1, 1.5) > 0.1)
    )
    if is_hard_negative:
        border = border[np.linalg.norm(border - PATCH_SIZE / 2, axis=1) > HARD_NEGATIVE_RADIUS_MM]
    # Dysplasia favours the bottom of a sulcus, which white matter wraps around.
    site_weights = (
        gaussian_filter_voxels(scale > GREY_WHITE_LEVEL, 3.0)[tuple(border.T)] ** 1.5 + 1e-6
    )
    scale, lesion_weight = (
        np.pad(scale, CUBE_RADIUS, "edge"),
        np.zeros((PATCH_SIZE + 2 * CUBE_RADIUS,) * 3, np.float32),
    )
    weights, tails = np.ones_like(lesion_weight), np.zeros_like(lesion_weight)
    for site in (
        rng.choice(border, LESIONS_PER_PATCH, p=site_weights / site_weights.sum())
        if len(border)
        else ()
    ):
        box = tuple(slice(low, low + 2 * CUBE_RADIUS + 1) for low in site)
        if not lesion_weight[box][8:-8, 8:-8, 8:-8].any():
            scale[box], new_weight, tail = add_lesion(scale[box], rng)
            tails[box] += tail
            lesion_weight[box] = np.maximum(lesion_weight[box], new_weight)
            weights[box][new_weight > 0.5] = (1500 / new_weight.sum()) ** 0.7
    scale, lesion_weight, weights, tails = (
        part[(slice(CUBE_RADIUS, -CUBE_RADIUS),) * 3]
        for part in (scale, lesion_weight, weights, tails)
    )
    lesion = (lesion_weight > 0.5) & (gaussian_filter_voxels(np.abs(scale - 1.3) < 0.4, 1.5) > 0.2)
    weights = (
        weights
        * search_mask
        * (lesion | (gaussian_filter_voxels(lesion_weight + tails, 1.5) < 0.03))
    )
    return np.stack([perturb_intensities(scale, rng), lesion, weights], dtype=np.float32)


def generate_batches(samplers, rng):
    """Yield a new example with a reoriented earlier one, as simulation costs as much as a step."""
    replay_buffer = deque(maxlen=300)
    while True:
        replay_buffer.append(create_example(samplers, rng))
        replayed = replay_buffer[rng.integers(len(replay_buffer))].transpose(
            0, *rng.permutation(3) + 1
        )
        yield np.stack([replay_buffer[-1], np.flip(replayed, rng.integers(1, 4))], axis=1)


def train_classifier(classifier, tissues, scan_hashes):
    samplers = [PatchSampler(tissue, classifier) for tissue in tissues]
    network, losses = PatternNetwork.from_tensors(classifier.tensors), []
    for loss in train_network(
        network, generate_batches(samplers, np.random.default_rng(0)), STEP_COUNT
    ):
        losses.append(loss)
        if len(losses) % 100 == 0:
            print(f"step {len(losses)}: loss {np.mean(losses[-100:]):.4f}", flush=True)
    return Classifier(network.get_tensors(), classifier.scan_hashes.union(scan_hashes))


if __name__ == "__main__":
    paths = [Path(word) for word in sys.argv[1:]]
    healthy_tissues = (classify_intensities(prepare_brain(read_image(path))) for path in paths)
    write_classifier(
        train_classifier(read_classifier(), healthy_tissues, map(compute_sha256, paths)),
        PATTERN_FILE,
    )
