"""Norms and weights in the formats of 0.1.0, from its headers and the bundled arrays."""

import hashlib
import json
from unittest.mock import Mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import bregma
from bregma.data import DATA_DIRECTORY
from shapes import make_simple_head
from support import run_bregma, save_volumes

# This digest proves that the bundled tensors are still the released ones.
WEIGHTS_SHA256 = "74c2ac48ebf32b5efc3aa728029a4a099b6553d0d37c7f3cf8b92ea0b0e8fc81"
CONTROL_NAMES = [f"sub-{number}_T1w" for number in range(52, 73) if number != 70]


class AnalysisStartedError(Exception):
    """Stops a command after it has loaded and validated its inputs."""


def hash_arrays(arrays):
    contents = b"".join(name.encode() + arrays[name].tobytes() for name in sorted(arrays))
    return hashlib.sha256(contents).hexdigest()


@pytest.fixture
def scan_paths(tmp_path):
    scan = make_simple_head(bregma.Grid.from_centre(40, 5))
    return save_volumes(tmp_path, first=scan, second=scan.with_data(2 * scan.data))


def write_released_norms(path):
    """Write norms with the header and the arrays of format 1 to `path`, and return the arrays."""
    with np.load(DATA_DIRECTORY / "norms.npz") as archive:
        arrays = {name: archive[name] + 1 for name in archive if name.startswith(("mean_", "sd_"))}
    arrays |= dict.fromkeys(("healthy_inflation", "healthy_map18"), np.ones((11, 10)))
    header = {
        "format": "bregma-norms",
        "format_version": 1,
        "bregma": "0.1.0",
        "network": "e4b83eef3b60",
        "ages": [22.0, 52.0],
        "sources": [
            {"t1": f"{name}.nii.gz", "sha256": ["0" * 64], "set_aside": None, "calibrates": True}
            for name in CONTROL_NAMES
        ],
    }
    np.savez(path, header=np.array(json.dumps(header)), **arrays)
    return arrays


def write_released_weights(path):
    """Write the weights of 0.1.0 to `path`, and return their tensors."""
    tensors = load_file(DATA_DIRECTORY / "compact.safetensors")
    assert hash_arrays(tensors) == WEIGHTS_SHA256
    simulation = f"600 sweeps simulated from {', '.join(CONTROL_NAMES)}"
    history = [
        f"10000 steps on {simulation}",
        f"1000 steps on 4 real pairs of Case2, Case23, Case24; {simulation}",
    ]
    metadata = {
        "format": "bregma-weights",
        "format_version": "1",
        "contrast": "flair t1 t2",
        "design": '{"family": "unet", "width": 16, "patch": 32, "dimensions": 3, '
        '"spacing": [1.25, 1.25, 1.25], "resized": false, "blocks": 1, "context": 5}',
        "trained_on": json.dumps(history),
    }
    save_file(tensors, path, metadata)
    return tensors


def test_fcd_migrates_released_norms(scan_paths, tmp_path, monkeypatch):
    path = tmp_path / "released.npz"
    arrays = write_released_norms(path)
    detect_dysplasia = Mock(side_effect=AnalysisStartedError)
    monkeypatch.setattr("bregma.commands.fcd.detect_dysplasia", detect_dysplasia)
    with pytest.raises(AnalysisStartedError):
        run_bregma("fcd", scan_paths[0], "--norms", path, "-o", tmp_path / "out")
    norms = detect_dysplasia.call_args.args[1]
    assert norms.ages == (22, 52)
    assert [source["t1"] for source in norms.sources] == [f"{n}.nii.gz" for n in CONTROL_NAMES]
    assert norms.is_migrated and norms.age_model is None
    for name in ("folds", "signs", "profiles", "map18"):
        np.testing.assert_array_equal(getattr(norms.mean, name), arrays[f"mean_{name}"])
    bundled = bregma.read_norms()
    np.testing.assert_equal(
        (norms.mean.pattern, norms.sd.pattern), (bundled.mean.pattern, bundled.sd.pattern)
    )
    np.testing.assert_equal(
        norms.control_strengths, bundled.control_strengths | {"map18": arrays["healthy_map18"]}
    )


def test_intraop_loads_released_weights(scan_paths, tmp_path, monkeypatch):
    path = tmp_path / "released.safetensors"
    tensors = write_released_weights(path)
    weights = bregma.read_weights(path)
    np.testing.assert_equal(weights.tensors, tensors)
    read_weights = Mock(wraps=bregma.read_weights)
    monkeypatch.setattr("bregma.synthesis.weights.read_weights", read_weights)
    monkeypatch.setattr(
        "bregma.commands.intraop.correct_brain_shift", Mock(side_effect=AnalysisStartedError)
    )
    with pytest.raises(AnalysisStartedError):
        run_bregma("intraop", *scan_paths, "--weights", path, "-o", tmp_path / "out")
    read_weights.assert_called_once_with(path)
