"""Weights files in safetensors format, which holds no code and is read without PyTorch."""

import json
from dataclasses import asdict
from typing import get_args

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from bregma.data import DATA_DIRECTORY
from bregma.errors import InputError
from bregma.io.files import AnyPath, check_file_size, has_suffix, wrap_read_errors, write_atomically
from bregma.synthesis.presets import UNRECORDED_SCANS, Family, ModelConfig, Weights
from bregma.types import Contrast

WEIGHTS_FORMAT, WEIGHTS_VERSION = "bregma-weights", 1
MAX_WEIGHTS_BYTES = 2_000_000_000
_MAX_CONFIG_VALUES = {"width": 256, "blocks": 32, "patch": 1024, "context": 15}


def read_weights(path: AnyPath) -> Weights:
    """Read weights written by `write_weights`, or a published model's `.pth` checkpoint.

    Args:
        path: The weights file.

    Returns:
        The weights, with their model configuration and training history.

    Raises:
        InputError: If the file is too large or unreadable, describes an unsupported network, or has
            non-finite weights.
    """
    with wrap_read_errors(path, "weights"):
        check_file_size(path, MAX_WEIGHTS_BYTES)
        if has_suffix(path, [".pth", ".pt"]):
            from bregma.synthesis.published_weights import read_published_weights

            weights = read_published_weights(path)
        else:
            weights = _read_safetensors(path)
        if not all(np.isfinite(tensor).all() for tensor in weights.tensors.values()):
            raise InputError("expected finite weights, received NaN or infinite values")
        return weights


def _read_safetensors(path: AnyPath) -> Weights:
    with safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
        if metadata.get("format") != WEIGHTS_FORMAT:
            raise InputError("expected weights written by `bregma train`")
        if (version := metadata["format_version"]) != str(WEIGHTS_VERSION):
            raise InputError(
                f"expected format version {WEIGHTS_VERSION}, received {version}: "
                "the file is from a newer version of Bregma"
            )
        config = _parse_config(metadata)
        tensors = {name: file.get_tensor(name).astype(np.float32) for name in list(file.keys())}
    history = tuple(map(str, json.loads(metadata["trained_on"])))
    default_hashes = UNRECORDED_SCANS if "real pairs" in "".join(history) else ""
    return Weights(
        config, tensors, history, frozenset(metadata.get("scan_hashes", default_hashes).split())
    )


def read_bundled_weights() -> Weights:
    """Read the bundled compact generator for T1, T2 and FLAIR."""
    return read_weights(DATA_DIRECTORY / "compact.safetensors")


def write_weights(weights: Weights, path: AnyPath) -> None:
    """Write `weights` atomically, without any subject ID."""
    config = asdict(weights.config)
    metadata = {
        "format": WEIGHTS_FORMAT,
        "format_version": str(WEIGHTS_VERSION),
        "contrast": " ".join(config.pop("contrasts")),
        "design": json.dumps(config),
        "trained_on": json.dumps(weights.describe_training()),
        "scan_hashes": " ".join(sorted(weights.scan_hashes)),
    }
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in weights.tensors.items()}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(tensors, metadata))


def _parse_config(metadata: dict[str, str]) -> ModelConfig:
    fields = json.loads(metadata["design"])
    contrasts = tuple(metadata["contrast"].split())
    config = ModelConfig(**fields | {"spacing": tuple(fields["spacing"]), "contrasts": contrasts})
    if (
        config.family not in get_args(Family)
        or not set(contrasts) <= set(get_args(Contrast))
        or not all(1 <= fields[name] <= maximum for name, maximum in _MAX_CONFIG_VALUES.items())
        or not all(0.2 <= step <= 5 for step in config.spacing)
    ):
        raise InputError(f"unsupported model configuration: {config}")
    return config
