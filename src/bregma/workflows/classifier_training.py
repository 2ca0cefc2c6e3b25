"""Gradient descent on the dysplasia classifier, from existing weights."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import torch
from torch.nn import functional

from bregma.compute import Array
from bregma.devices import enable_mixed_precision, get_device, to_device
from bregma.fcd.classifier import STRIDE, compute_input_channels
from bregma.fcd.network import PatternNetwork
from bregma.synthesis.muon import Muon

# These are heuristic.
_LEARNING_RATES = 0.0008, 0.002  # For the convolution filters, and for the other parameters.
_WARMUP_STEP_COUNT = 20
_MAX_GRADIENT_NORM = 0.2


def train_network(
    network: PatternNetwork,
    batches: Iterable[Array],
    step_count: int,
    anchor_weight: float = 0.0,
    rate_factor: float = 1.0,
) -> Iterator[float]:
    """Update `network` in place, and yield each step's loss.

    A batch is (3, n, x, y, z): tissue scales, lesion masks and loss weights. `anchor_weight`
    penalises a change of the log odds in healthy tissue, on which the norms depend. `rate_factor`
    multiplies the learning rates.
    """
    # The normalisation statistics stay fixed, since two patches don't represent a brain.
    network.to(get_device(), memory_format=torch.channels_last_3d).eval()  # type: ignore[call-overload]
    initial = PatternNetwork.from_tensors(network.get_tensors()).to(get_device())
    filters = network.get_filters()
    other_parameters = [weight for weight in network.parameters() if weight not in set(filters)]
    optimisers = Muon(filters), torch.optim.Adam(other_parameters)
    for step, (scales, *masks) in enumerate(islice(batches, step_count)):
        lesion, weights = (
            functional.avg_pool3d(to_device(mask[:, None]), STRIDE) for mask in masks
        )
        inputs = to_device(np.moveaxis(np.stack(list(map(compute_input_channels, scales))), -1, 1))
        with enable_mixed_precision():
            logits = network(inputs).float()
        is_lesion, is_healthy = lesion > 0.5, lesion == 0
        loss = functional.binary_cross_entropy_with_logits(
            logits, is_lesion.float(), weights * (is_lesion | is_healthy)
        )
        if anchor_weight:
            with torch.no_grad():
                anchor = initial(inputs)
            drift = functional.smooth_l1_loss(logits, anchor, reduction="none")
            loss = loss + anchor_weight * (drift * weights * is_healthy).mean()
        network.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), _MAX_GRADIENT_NORM)
        schedule = min((step + 1) / _WARMUP_STEP_COUNT, 1 - step / step_count)
        for optimiser, rate in zip(optimisers, _LEARNING_RATES, strict=True):
            optimiser.param_groups[0]["lr"] = rate * rate_factor * schedule
            optimiser.step()
        yield loss.item()
