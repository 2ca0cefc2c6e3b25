"""The weights of `fcd.classifier` in safetensors format, which is read without PyTorch."""

import hashlib
from dataclasses import dataclass
from functools import cache
from math import isfinite

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save

from bregma.compute import Array
from bregma.data import DATA_DIRECTORY
from bregma.errors import InputError
from bregma.io.files import AnyPath, check_file_size, wrap_read_errors, write_atomically

PATTERN_FILE = DATA_DIRECTORY / "pattern.safetensors"
CLASSIFIER_FORMAT, CLASSIFIER_VERSION = "bregma-fcd-classifier", 1
MAX_CLASSIFIER_BYTES = 20_000_000


@dataclass(frozen=True, eq=False)
class Classifier:
    """The weights of the network that classifies cortex, from `read_classifier`.

    Attributes:
        tensors: The parameters by name.
        scan_hashes: The SHA-256 of each training scan.
        min_threshold: The cluster strength that a mark must exceed with these weights, in addition
            to the norms' threshold. It comes from cross-validation, and is 0 without fine-tuning.
    """

    tensors: dict[str, Array]
    scan_hashes: frozenset[str]
    min_threshold: float = 0.0


def read_classifier(path: AnyPath = PATTERN_FILE) -> Classifier:
    """Read weights for `detect_dysplasia`.

    Args:
        path: A file from `bregma train --preset fcd`. The default is the one bundled with Bregma.

    Returns:
        The weights, with their training scans' hashes and their threshold.

    Raises:
        InputError: If the file is unreadable, holds another network or has non-finite values.
    """
    with wrap_read_errors(path, "a dysplasia classifier"):
        check_file_size(path, MAX_CLASSIFIER_BYTES)
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
        received = metadata.get("format"), metadata.get("format_version")
        if received != (expected := (CLASSIFIER_FORMAT, str(CLASSIFIER_VERSION))):
            raise InputError(
                f"expected the format and version {expected} of a dysplasia classifier, "
                f"received {received}"
            )
        tensors, threshold = load_file(path), float(metadata["min_threshold"])
        if _describe_tensors(tensors) != _describe_tensors(load_file(PATTERN_FILE)):
            raise InputError(
                "expected the bundled network's tensors, received other names or shapes"
            )
        if not (isfinite(threshold) and all(np.isfinite(item).all() for item in tensors.values())):
            raise InputError("expected finite weights, received NaN or infinite values")
        return Classifier(tensors, frozenset(metadata["scan_hashes"].split()), threshold)


def _describe_tensors(tensors: dict[str, Array]) -> dict[str, object]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


def write_classifier(classifier: Classifier, path: AnyPath) -> None:
    """Write `classifier` atomically, without any subject ID."""
    metadata = {
        "format": CLASSIFIER_FORMAT,
        "format_version": str(CLASSIFIER_VERSION),
        "scan_hashes": " ".join(sorted(classifier.scan_hashes)),
        "min_threshold": repr(float(classifier.min_threshold)),
    }
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(classifier.tensors, metadata))


@cache
def load_bundled_classifier() -> Classifier:
    """Return the bundled weights, which measure every control of the norms."""
    return read_classifier()


@cache
def compute_network_hash() -> str:
    """Return the bundled weights' abbreviated SHA-256, which norms and cached features record."""
    return hashlib.sha256(PATTERN_FILE.read_bytes()).hexdigest()[:12]
