"""The published models on generated weights, and their authors' outputs."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from bregma.synthesis.network_factory import load_network
from bregma.synthesis.weights import read_weights

CHECKPOINTS = Path(__file__).parents[2] / "shared" / "checkpoints"


def generate_tensor(group, entry):
    if entry["fill"] != "normal":
        return torch.zeros(entry["shape"], dtype=torch.int64)
    rng = np.random.default_rng([0, zlib.crc32(f"{group}.{entry['key']}".encode())])
    values = (entry["mean"] + entry["std"] * rng.standard_normal(entry["shape"])).astype("<f4")
    assert zlib.crc32(values.tobytes()) == entry["crc32"]
    return torch.from_numpy(values)


def load_fixture(name, directory):
    """Return the config and network read from a generated .pth file, and the reference arrays."""
    if not CHECKPOINTS.is_dir():
        pytest.skip("the reference arrays (../shared/checkpoints) are not here")
    parameters = json.loads((CHECKPOINTS / f"{name}_parameters.json").read_text())
    checkpoint = {
        group: {entry["key"]: generate_tensor(group, entry) for entry in entries}
        for group, entries in parameters["state_dicts"].items()
        if group != "D"
    }
    torch.save(checkpoint | {"D": {}, "ep": 3, "vl1": np.float64(0.1)}, directory / "model.pth")
    weights = read_weights(directory / "model.pth")
    expected = np.load(CHECKPOINTS / f"{name}_reference.npz")
    return weights.config, load_network(weights).eval().requires_grad_(False), expected


def record_calls(module):
    calls = []
    module.register_forward_hook(lambda _, inputs, output: calls.append((inputs[0], output)))
    return calls


def assert_matches(expected, **arrays):
    for name, values in arrays.items():
        tolerance = {"rtol": 1e-4} if name == "e2e_window" else {"rtol": 0, "atol": 1e-4}
        actual = np.asarray(values, np.float64)
        np.testing.assert_allclose(actual, expected[name], err_msg=name, **tolerance)
