"""The released PyTorch checkpoints of ResViT-2.5D, ResViT-3D and Virtual iMRI."""

import pickle
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from bregma.errors import InputError
from bregma.io.files import AnyPath
from bregma.synthesis.network_factory import NETWORK_CLASSES
from bregma.synthesis.presets import PRESETS, UNRECORDED_SCANS, VIRTUAL_IMRI, ModelConfig, Weights

# A checkpoint's validation loss may be a NumPy scalar, pickled by NumPy 1 or 2.
_NUMPY_SCALAR: Any = np.float64().__reduce__()[0]
_SAFE_GLOBALS: list[Any] = [
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),
    _NUMPY_SCALAR,
    np.dtype,
    np.dtypes.Float32DType,
    np.dtypes.Float64DType,
]


def read_published_weights(path: AnyPath) -> Weights:
    """Read the generator of a checkpoint without running any code that the file holds."""
    try:
        with torch.serialization.safe_globals(_SAFE_GLOBALS):
            checkpoint = torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError("expected a checkpoint of only tensors and plain values") from error
    config, state, pair_count = _identify_model(checkpoint)
    with torch.device("meta"):
        expected = NETWORK_CLASSES[config.family](config).state_dict()
    # The relative position index is a constant, which the network computes.
    state = {name: tensor for name, tensor in state.items() if not name.endswith(".rpi")}
    for name in sorted(expected.keys() | state.keys()):
        shapes = [
            tuple(group[name].shape) if name in group else None for group in (expected, state)
        ]
        if shapes[0] != shapes[1]:
            raise InputError(f"tensor {name}: expected shape {shapes[0]}, received {shapes[1]}")
    tensors = {name: tensor.detach().float().numpy() for name, tensor in state.items()}
    return Weights(config, tensors, (f"{pair_count} real pairs",), frozenset([UNRECORDED_SCANS]))


def _identify_model(checkpoint: object) -> tuple[ModelConfig, dict[str, torch.Tensor], int]:
    """Return the config, the generator's tensors, and the authors' count of training pairs."""
    match checkpoint:
        case {"g1": dict() as g1, "g2": dict() as g2}:
            state = {
                f"{group}.{name}": tensor
                for group, tensors in (("g1", g1), ("g2", g2))
                for name, tensor in tensors.items()
            }
            config, first_bias, pair_count = VIRTUAL_IMRI, state["g2.u.inc.c1.bias"], 84
        case {"G": {"enc.1.bias": first_bias} as state}:
            config, pair_count = PRESETS["resvit-2.5d"][0], 122
        case {"G": {"enc.0.bias": first_bias} as state}:
            config, pair_count = PRESETS["resvit-3d"][0], 122
        case _:
            raise InputError("expected a checkpoint of ResViT-2.5D, ResViT-3D or Virtual iMRI")
    if not 2 <= len(first_bias) <= config.width:
        raise InputError(f"expected a width of 2 to {config.width}, received {len(first_bias)}")
    return replace(config, width=len(first_bias)), dict(state), pair_count
