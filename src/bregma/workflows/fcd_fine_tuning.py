"""Fine-tuning of the dysplasia classifier on outlined lesions, and its cross-validation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bregma.compute import Array
from bregma.cortex.reconstruction import Cortex
from bregma.errors import InputError
from bregma.fcd.augmentation import perturb_intensities, sample_patch_points
from bregma.fcd.classifier_file import Classifier
from bregma.fcd.clusters import Cluster
from bregma.fcd.extraction import remove_exterior
from bregma.fcd.network import PatternNetwork
from bregma.fcd.scoring import CANDIDATE_COUNT
from bregma.geometry import Volume, sample_volume
from bregma.geometry.morphology import compute_distance_map
from bregma.workflows.classifier_training import train_network

# These are heuristic.
_SEARCH_DEPTH_MM = 3.0
_UNLABELLED_MARGIN_MM = 4.0  # An outline is uncertain, so the tissue beside it has no label.
_LESION_WEIGHT, _REFERENCE_VOXEL_COUNT, _SIZE_EXPONENT = 40.0, 1500, 0.7
_ANCHOR_WEIGHT, _RATE_FACTOR = 0.08, 2.0
_CENTRE_SD_MM, _CENTRE_STRIDE = 6.0, 50
_PERTURBATION_AMPLITUDE = 0.5
_UNLABELLED, _HEALTHY, _LESION = 0, 1, 2


@dataclass(frozen=True, eq=False)
class TrainingSubject:
    """A tissue scale, each voxel's label, and some healthy and lesion points."""

    scale: Volume
    labels: Volume
    healthy_points: Array
    lesion_points: Array
    lesion_weight: float

    @classmethod
    def from_cortex(cls, cortex: Cortex, lesion: Volume | None) -> "TrainingSubject":
        """Label the cortex and the tissue under it. `lesion` is a mask on the brain's grid."""
        searched = cortex.compute_ribbon_mask(_SEARCH_DEPTH_MM)
        labels = np.where(searched.data, _HEALTHY, _UNLABELLED).astype(np.uint8)
        if lesion:
            if not (lesion.data & searched.data).any():
                raise InputError("expected a lesion mask that overlaps the cortex of the T1")
            labels[compute_distance_map(lesion, _UNLABELLED_MARGIN_MM) < _UNLABELLED_MARGIN_MM] = (
                _UNLABELLED
            )
            labels[lesion.data] = _LESION
        healthy_points, lesion_points = (
            searched.grid.to_world(np.argwhere(searched.data & (labels == label))[::_CENTRE_STRIDE])
            for label in (_HEALTHY, _LESION)
        )
        size_ratio = _REFERENCE_VOXEL_COUNT / max(int(np.sum(labels == _LESION)), 1)
        weight = _LESION_WEIGHT * min(size_ratio, 4) ** _SIZE_EXPONENT
        scale = remove_exterior(cortex.tissue)
        return cls(scale, searched.with_data(labels), healthy_points, lesion_points, weight)

    def sample_example(self, centres: Array, rng: np.random.Generator) -> Array:
        """Return a patch near one of `centres`, its lesion mask and its loss weights."""
        points = sample_patch_points(rng.choice(centres) + rng.normal(0, _CENTRE_SD_MM, 3), rng)
        # Cubic interpolation prefilters its whole input.
        box = self.scale.grid.find_enclosing_box(points[::9, ::9, ::9], 3)
        scale = sample_volume(self.scale.crop_to_box(box), points, "cubic")
        labels = sample_volume(self.labels, points, "nearest")
        weights = np.array([0, 1, self.lesion_weight])[labels]
        perturbed = perturb_intensities(scale, rng, _PERTURBATION_AMPLITUDE)
        return np.stack([perturbed, labels == _LESION, weights], dtype=np.float32)


def fine_tune_tensors(
    initial: Classifier, subjects: Sequence[TrainingSubject], step_count: int, seed: int = 0
) -> dict[str, Array]:
    """Return the tensors of `initial` after training on `subjects`, of whom some have a lesion."""
    rng, patients = (
        np.random.default_rng(seed),
        [item for item in subjects if len(item.lesion_points)],
    )

    def generate_batches() -> Iterator[Array]:
        while True:
            patient, other = (
                group[int(rng.integers(len(group)))] for group in (patients, subjects)
            )
            examples = (
                patient.sample_example(patient.lesion_points, rng),
                other.sample_example(other.healthy_points, rng),
            )
            yield np.stack(examples, axis=1)

    network = PatternNetwork.from_tensors(initial.tensors)
    for loss in train_network(
        network, generate_batches(), step_count, _ANCHOR_WEIGHT, _RATE_FACTOR
    ):
        if not np.isfinite(loss):
            raise InputError(f"expected a finite loss, received {loss}")
    return network.get_tensors()


def assign_folds(is_patient: Sequence[bool], fold_count: int, seed: int) -> Array:
    """Return each subject's fold index, with the patients spread evenly over the folds."""
    shuffled = np.random.default_rng(seed).permutation(len(is_patient))
    order = shuffled[np.argsort(~np.array(is_patient)[shuffled], kind="stable")]
    return np.argsort(order) % fold_count


def list_false_strengths(
    clusters: Sequence[Cluster], ranks: Volume, lesion: Volume | None
) -> Array:
    """Return the strengths of the clusters that miss `lesion`, padded with zeros."""
    lesion_ranks = set(ranks.data[lesion.data].tolist()) if lesion else set()
    strengths = [cluster.strength for cluster in clusters if cluster.rank not in lesion_ranks]
    return np.pad(np.array(strengths), (0, CANDIDATE_COUNT - len(strengths)))
