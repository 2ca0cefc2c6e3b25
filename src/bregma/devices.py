"""The device, precision and threads of every network. Importing this module imports PyTorch."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from bregma.compute import Array, Item, Result, limit_torch_threads, parallel_map

MEMORY_FORMATS = {2: torch.channels_last, 3: torch.channels_last_3d}


@cache
def get_device() -> torch.device:
    """Return this process's CUDA device if available, otherwise the CPU.

    Apple's MPS backend is never chosen: it lacks 3D operators before PyTorch 2.9, and is untested.
    """
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    limit_torch_threads()
    return torch.device("cpu")


def get_distributed_backend() -> str:
    """Return NCCL on CUDA where PyTorch includes it, which excludes Windows, and otherwise Gloo."""
    has_nccl = get_device().type == "cuda" and torch.distributed.is_nccl_available()
    return "nccl" if has_nccl else "gloo"


def enable_mixed_precision() -> AbstractContextManager[Any]:
    """Return a bfloat16 autocast context, disabled where slow emulation would be needed."""
    if get_device().type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability(get_device()) >= (8, 0)
    else:
        has_bfloat16 = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    return torch.autocast(get_device().type, torch.bfloat16, enabled=has_bfloat16)


def map_single_threaded(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Map `function` over `items` with one thread each, which is faster for small networks."""
    if get_device().type == "cuda":
        return [function(item) for item in items]
    thread_count = torch.get_num_threads()

    def run_single_threaded(item: Item) -> Result:
        torch.set_num_threads(1)  # The setting is local to the calling thread.
        return function(item)

    try:
        return parallel_map(run_single_threaded, items)
    finally:
        torch.set_num_threads(thread_count)


def to_device(values: Array | Tensor) -> Tensor:
    """Move a batch to the device, in channels-last memory format."""
    tensor = torch.as_tensor(values).to(get_device(), non_blocking=True)
    return tensor.contiguous(memory_format=MEMORY_FORMATS[tensor.ndim - 2])
