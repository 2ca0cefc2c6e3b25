"""Compilation of Numba kernels, and the thread pool that runs them.

Kernels release the GIL and run on a thread pool. This compiles and loads several times faster than
Numba's `parallel=True`, and is safe to call from any thread.
"""

import os
import stat
import tempfile
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])
Item = TypeVar("Item")
Result = TypeVar("Result")

# All fast-math flags except nnan and ninf, because non-finite values mark missing data.
_JIT_OPTIONS = {
    "fastmath": {"afn", "arcp", "contract", "nsz", "reassoc"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}
_THREADS_PER_CORE = 4
_blas_limits: list[Any] = []
_blas_lock = threading.Lock()
_helper_state = threading.local()


def kernel(function: Function) -> Function:
    """Decorate `function` to compile on first use, with a disk cache if a directory is writable."""
    # Numba watches only the kernel's own file, but names its cache files after `__qualname__`.
    function.__qualname__ += f"_{_compute_source_checksum()}"
    compiled = numba.njit(nogil=True, **_JIT_OPTIONS)(function)
    try:
        compiled.enable_caching()
    except RuntimeError:  # The package and the user's home are both read-only.
        if cache_directory := _create_private_cache_directory():
            numba.config.CACHE_DIR = str(cache_directory)
            compiled.enable_caching()
    if cache_path := compiled.stats.cache_path:
        _remove_stale_cache_files(cache_path)
    return cast(Function, compiled)


@cache
def _compute_source_checksum() -> str:
    """Return the CRC-32 of the package's sources, whose constants and helpers kernels embed."""
    checksum = 0
    for directory, subdirectories, names in os.walk(Path(__file__).parent):
        subdirectories[:] = sorted(set(subdirectories) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith(".py") and not name.startswith("."):  # Editors add hidden links.
                checksum = zlib.crc32(Path(directory, name).read_bytes(), checksum)
    return f"{checksum:08x}"


@cache
def _remove_stale_cache_files(cache_path: str) -> None:
    """Delete the Numba index and data files in `cache_path` that came from other sources."""
    for path in Path(cache_path).glob("*.nb[ic]"):
        if _compute_source_checksum() not in path.name:
            with suppress(OSError):  # Another process may delete it first.
                path.unlink()


def _create_private_cache_directory() -> Path | None:
    """Return a temporary directory that only this user can write, since cached code is run."""
    try:
        directory = Path(tempfile.gettempdir(), f"bregma-cache-{os.getuid()}")
        directory.mkdir(mode=0o700, exist_ok=True)
        status = directory.lstat()
    except (OSError, AttributeError):  # Windows has no user IDs.
        return None
    return (
        directory
        if (status.st_uid, status.st_mode) == (os.getuid(), stat.S_IFDIR | 0o700)
        else None
    )


def inlined(function: Function) -> Function:
    """Decorate `function` to be inlined into the kernels that call it."""
    return cast(
        Function, numba.njit(forceinline=True, no_cpython_wrapper=True, **_JIT_OPTIONS)(function)
    )


def get_thread_count() -> int:
    """Return the number of cores available to this process, or `NUMBA_NUM_THREADS` if set."""
    return int(numba.config.NUMBA_NUM_THREADS)


def limit_torch_threads() -> None:
    """Import PyTorch and limit its thread count to `get_thread_count()`."""
    import torch

    torch.set_num_threads(min(torch.get_num_threads(), get_thread_count()))


class _ThreadPool:
    """Threads that help whichever callers have items left, while a core is idle."""

    def __init__(self) -> None:
        # A thread that waits for its helpers lends its core, so there are more threads than cores.
        self._executor = ThreadPoolExecutor(_THREADS_PER_CORE * get_thread_count(), "bregma")
        self._idle_core_count, self._lock = get_thread_count() - 1, threading.Lock()

    def _release_cores(self, count: int) -> None:
        with self._lock:
            self._idle_core_count += count

    def start_helpers(self, work: Callable[[], None], max_count: int) -> list[Future[None]]:
        """Run `work` on up to `max_count` idle cores."""
        with self._lock:
            count = max(min(self._idle_core_count, max_count), 0)
            self._idle_core_count -= count

        def run_and_release() -> None:
            try:
                work()
            finally:
                self._release_cores(1)

        return [self._executor.submit(run_and_release) for _ in range(count)]

    def join_helpers(self, helpers: list[Future[None]]) -> None:
        """Cancel the `helpers` that have not started, wait for the rest, and raise their error."""
        started = [helper for helper in helpers if not helper.cancel()]
        self._release_cores(len(helpers) - len(started) + 1)
        try:
            for helper in started:
                helper.result()
        finally:
            self._release_cores(-1)


@cache
def _get_thread_pool(process_id: int) -> _ThreadPool:
    """Return the pool of `process_id`; each process needs its own, as a fork drops threads."""
    return _ThreadPool()


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map `function` over `items`, in the calling thread and on any idle cores. Calls may nest.

    The results are in order. After an error no further item starts, and the first item's is raised.
    After Ctrl-C, the items in progress stop at their next call of this function.
    """
    interrupt = getattr(_helper_state, "interrupt", None) or threading.Event()
    if interrupt.is_set():
        raise KeyboardInterrupt
    pending = deque(enumerate(items))
    if len(pending) < 2 or get_thread_count() == 1:
        return [function(item) for _, item in pending]
    results: list[Any] = [None] * len(pending)
    errors: dict[int, Exception] = {}

    def run_next_item() -> None:
        try:
            index, item = pending.popleft()
        except IndexError:  # Another thread took the last one.
            return
        try:
            results[index] = function(item)
        except Exception as error:
            errors[index] = error
            pending.clear()

    def run_items() -> None:
        _helper_state.interrupt = interrupt
        while pending:
            run_next_item()

    pool, helpers = _get_thread_pool(os.getpid()), []
    try:
        while pending:
            helpers += pool.start_helpers(run_items, len(pending) - 1)
            run_next_item()
        if helpers:
            pool.join_helpers(helpers)
    except KeyboardInterrupt:
        interrupt.set()
        raise
    finally:
        pending.clear()
    if errors:
        raise errors[min(errors)]
    return results


def run_concurrently(*tasks: Callable[[], Any]) -> list[Any]:
    """Return the results of independent `tasks`, which should be listed longest first."""
    return parallel_map(lambda task: task(), tasks)


def parallel_for(function: Callable[..., object], count: int, *arguments: object) -> None:
    """Call `function(start, stop, *arguments)` on chunks of `range(count)`, on the thread pool.

    The chunks depend on the thread count, so each index must be computed independently.
    """
    chunk_count = max(1, min(count, get_thread_count()))
    parallel_map(
        lambda chunk: function(
            count * chunk // chunk_count, count * (chunk + 1) // chunk_count, *arguments
        ),
        range(chunk_count),
    )


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread within the block, since its idle threads spin and slow kernels."""
    # The limit is process-wide and threads leave in any order, so they share one stack.
    with _blas_lock:
        _blas_limits.append(_get_blas_controller().limit(limits=1))
    try:
        yield
    finally:
        with _blas_lock:
            _blas_limits.pop().restore_original_limits()
