"""`bregma warmup`: compile every kernel into the disk cache, ahead of its first use."""

import gc
import json
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from typing import Any, NamedTuple

from numba.core.sigutils import normalize_signature

from bregma.compute import get_thread_count
from bregma.data import DATA_DIRECTORY
from bregma.errors import InputError
from bregma.progress import track_stage

# The argument types that the commands use, by module and kernel; see tools/record_signatures.py.
SIGNATURE_FILE = DATA_DIRECTORY / "kernel_signatures.json"
# Each process repeats 2 s of start-up, and the slowest module takes about a sixth of the total.
_MAX_PROCESS_COUNT = 6


class KernelCounts(NamedTuple):
    """The numbers of kernel signatures that were compiled, and that were already in the cache."""

    compiled: int
    cached: int


def run_warmup() -> KernelCounts:
    """Compile all kernels, in processes because Numba holds a global lock while it compiles."""
    modules = json.loads(SIGNATURE_FILE.read_bytes())
    with (
        track_stage("Compiling for this processor"),
        # Garbage collection only slows these short-lived processes.
        ProcessPoolExecutor(get_process_count(), get_context("spawn"), gc.disable) as executor,
    ):
        counts = list(executor.map(compile_module, modules, modules.values()))
    return KernelCounts(*map(sum, zip(*counts, strict=True)))


def get_process_count() -> int:
    """Return the number of processes that may compile at once."""
    return min(get_thread_count(), _MAX_PROCESS_COUNT)


def compile_kernels(qualified_names: Iterable[str]) -> None:
    """Compile the named kernels in order, beside another process that may be compiling them too.

    Kernels with several signatures are skipped: two processes that saved different signatures at
    once would give both the same file name.
    """
    modules = json.loads(SIGNATURE_FILE.read_bytes())
    for qualified_name in qualified_names:
        module_name, _, name = qualified_name.rpartition(".")
        if len(signatures := modules.get(module_name, {}).get(name, ())) == 1:
            compile_module(module_name, {name: signatures})


def parse_signature(text: str) -> tuple[Any, ...]:
    """Parse argument types into the tuple that a call would use as its key in the cache."""
    return tuple(normalize_signature(f"({text},)")[0])


def compile_module(module_name: str, signatures_by_kernel: dict[str, list[str]]) -> KernelCounts:
    """Compile the kernels of one module, or load them from the cache."""
    compiled_count = cached_count = 0
    for name, signatures in signatures_by_kernel.items():
        dispatcher = getattr(import_module(module_name), name)
        if dispatcher.stats.cache_path is None:
            raise InputError("no cache directory is writable. Set NUMBA_CACHE_DIR to one that is")
        for signature in signatures:
            dispatcher.compile(parse_signature(signature))
        compiled_count += dispatcher.stats.cache_misses.total()
        cached_count += dispatcher.stats.cache_hits.total()
    return KernelCounts(compiled_count, cached_count)
