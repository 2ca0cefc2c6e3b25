"""The Muon optimiser (Jordan et al., 2024), which needs a quarter of Adam's steps on the U-Net.

`torch.optim.Muon` does not accept convolution kernels.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from bregma.devices import enable_mixed_precision

_MOMENTUM = 0.9
_NEWTON_SCHULZ_ITERATIONS = 5
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ADAM_UPDATE_RMS = 0.2  # Matching Adam's update size lets both share a learning rate.


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with each layer's update orthogonalised."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__(weights, {"lr": 0.0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weight in group["params"]:
            momentum = self.state[weight].setdefault("mean", torch.zeros_like(weight))
            momentum.lerp_(weight.grad, 1 - _MOMENTUM)
            step = _orthogonalise_matrix(weight.grad.lerp(momentum, _MOMENTUM).flatten(1))
            scale = _ADAM_UPDATE_RMS * max(step.shape) ** 0.5
            weight.sub_(step.view(weight.shape), alpha=group["lr"] * scale)


def _orthogonalise_matrix(matrix: Tensor) -> Tensor:
    """Drive the singular values of `matrix` toward 1 by Newton-Schulz iteration."""
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-12)
    with enable_mixed_precision():
        for _ in range(_NEWTON_SCHULZ_ITERATIONS):
            gram = matrix @ matrix.T
            matrix = matrix.addmm(
                gram.addmm(gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear
            )
    return matrix
