"""Train the ribbon network: python tools/train_ribbon.py FREESURFER_SUBJECT T1 [T1 ...]

The T1s are model-labelled by surfaces fitted to their intensities. FreeSurfer's subject gives its
own surfaces, of the left hemisphere only, so that the right one can measure the result.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import bregma
from bregma.devices import enable_mixed_precision, get_device
from bregma.preprocessing.atlas import Region
from bregma.preprocessing.brain_preparation import prepare_brain
from bregma.preprocessing.tissue_segmentation import classify_intensities
from bregma.synthesis.muon import Muon
from ribbon_labels import build_intensity_surfaces, build_training_map, find_unreliable_voxels
from ribbon_model import RibbonNetwork
from ribbon_samples import SampleGenerator, prepare_brain_arrays

_PEAK_LEARNING_RATE = 2e-3
_WARMUP_STEPS = 50
_DECAY_FRACTION = 0.75
_CHECKPOINT_STEPS = 250
_FREESURFER_PROBABILITY = 0.3


def label_brain(t1_path, surface_directory=None):
    """Return the training map of a T1, with FreeSurfer's left surfaces if they are given."""
    brain = prepare_brain(bregma.read_image(t1_path))
    tissue = classify_intensities(brain)
    pairs = build_intensity_surfaces(tissue)
    if surface_directory is None:
        return build_training_map(brain, tissue, pairs, find_unreliable_voxels(tissue, pairs))
    pairs[0] = [bregma.read_mesh(surface_directory / f"lh.{name}") for name in ("white", "pial")]
    # FreeSurfer cuts the medial wall elsewhere.
    is_deep = np.isin(tissue.regions.data, range(Region.VENTRICLE, Region.WHITE))
    return build_training_map(brain, tissue, pairs, is_deep | (tissue.midline_distance.data > 0))


def compute_loss(network, image, regions, fractions, weight):
    """Return the weighted cross-entropy of the two surfaces' partial volumes."""
    with enable_mixed_precision():
        logits = network(image.contiguous(memory_format=torch.channels_last_3d), regions)
    losses = functional.binary_cross_entropy_with_logits(logits, fractions, reduction="none")
    return (losses * weight).mean()


def train_network(network, generator, step_count, batch_size, output_path):
    """Train `network`, and keep the moving average of its weights in `output_path`."""
    network.to(generator.device, memory_format=torch.channels_last_3d)
    average = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(0.99))
    hidden = (network.encoder, network.downsample, network.upsample, network.decoder)
    kernels = [value for part in hidden for value in part.parameters() if value.ndim > 1]
    others = [value for value in network.parameters() if not any(value is k for k in kernels)]
    optimisers = [Muon(kernels), torch.optim.Adam(others, betas=(0.9, 0.99))]
    losses = []
    for step in range(1, step_count + 1):
        samples = [generator.draw_sample() for _ in range(batch_size)]
        loss = compute_loss(network, *map(torch.stack, zip(*samples, strict=True)))
        network.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        schedule = min(step / _WARMUP_STEPS, 1, (1 - step / step_count) / _DECAY_FRACTION)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = _PEAK_LEARNING_RATE * schedule
            optimiser.step()
        average.update_parameters(network)
        losses.append(loss.detach())
        if step % _CHECKPOINT_STEPS == 0 or step == step_count:
            print(f"step {step}: {torch.stack(losses[-_CHECKPOINT_STEPS:]).mean():.4f}", flush=True)
            state = average.module.state_dict()
            tensors = {name: value.half().contiguous().cpu() for name, value in state.items()}
            save_file(tensors, output_path, {"steps": str(step)})


def build_generator(training_maps, size):
    """Return the sample generator of `training_maps`, of which FreeSurfer's is the first."""
    brains = [prepare_brain_arrays(training_map) for training_map in training_maps]
    other_count = len(brains) - 1
    others = [(1 - _FREESURFER_PROBABILITY) / other_count] * other_count
    return SampleGenerator(brains, [_FREESURFER_PROBABILITY, *others], size, get_device())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("freesurfer_subject", type=Path)
    parser.add_argument("t1", type=Path, nargs="+")
    parser.add_argument("--output", type=Path, default="ribbon.safetensors")
    parser.add_argument("--steps", type=int, default=4500)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--size", type=int, default=48, help="edge of a sample in mm")
    arguments = parser.parse_args()
    subject = arguments.freesurfer_subject
    maps = [label_brain(subject / "mri" / "T1.mgz", subject / "surf")]
    generator = build_generator([*maps, *map(label_brain, arguments.t1)], arguments.size)
    torch.manual_seed(0)
    train_network(
        RibbonNetwork(), generator, arguments.steps, arguments.batch_size, arguments.output
    )


if __name__ == "__main__":
    main()
