"""Map a function over subjects: in this process, in local processes or on a Dask cluster."""

import gc
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol, TypeVar

import numba

from bregma.compute import get_thread_count
from bregma.errors import InputError, format_error
from bregma.io.files import AnyPath
from bregma.io.redaction import format_redacted_error
from bregma.progress import log


class _HasName(Protocol):
    @property
    def name(self) -> str: ...


Item = TypeVar("Item")
NamedItem = TypeVar("NamedItem", bound=_HasName)
Result = TypeVar("Result")

_BYTES_PER_WORKER = 3_000_000_000  # Heuristic.
_MAX_QUEUED_TASKS = 1000  # Submitted to the scheduler at a time.
_CONNECT_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class Workers:
    """The workers to use: `count` local processes, or the cluster at `scheduler`.

    A count of 1 runs in this process, without Dask. The default count gives each process
    `threads_per_worker` cores (1 by default), and keeps all of them within `memory_bytes`.
    """

    count: int | None = None
    scheduler: str | None = None
    threads_per_worker: int | None = None
    memory_bytes: int | None = None


IN_PROCESS = Workers(1)


def limit_cpu_count(cpu_count: int) -> None:
    """Lower `get_thread_count`, which local workers share, to at most `cpu_count`."""
    os.environ["NUMBA_NUM_THREADS"] = str(min(cpu_count, get_thread_count()))
    numba.config.reload_config()


def record_error(name: str, error: Exception, paths: Mapping[str, AnyPath | None]) -> str:
    """Log the whole `error` of the item `name`, and return a sentence that holds no path."""
    log.warning("%s: %s", name, format_error(error))
    return f"{format_redacted_error(error, paths).rstrip('.')}."


def map_ordered(
    function: Callable[[NamedItem], Result], items: Sequence[NamedItem], workers: Workers
) -> list[Result | Exception]:
    """Return each item's result or exception in input order, and log each completion."""
    results = {}
    for index, result in map_as_completed(function, items, workers):
        results[index] = result
        log.info("[%d/%d] %s", len(results), len(items), items[index].name)
    return [results[index] for index in range(len(items))]


def map_as_completed(
    function: Callable[[Item], Result], items: Sequence[Item], workers: Workers
) -> Iterator[tuple[int, Result | Exception]]:
    """Yield each item's index with its result or exception, in order of completion.

    On workers, `function` must be importable, `items` must be picklable and paths must be absolute.
    """
    if workers.scheduler is None and _get_local_worker_count(workers, len(items)) == 1:
        yield from (
            (index, _call_catching_errors(function, item)) for index, item in enumerate(items)
        )
        return
    from distributed import as_completed

    with ExitStack() as stack:
        client = _create_client(workers, len(items), stack)
        pending, indices = iter(enumerate(items)), {}
        running = as_completed(loop=client.loop)

        def submit(count: int) -> None:
            for index, item in islice(pending, count):
                future = client.submit(_call_catching_errors, function, item, pure=False)
                indices[future.key] = index
                running.add(future)

        submit(_MAX_QUEUED_TASKS)
        for future in running:
            try:
                result = future.result()
            except Exception as error:  # The task has crashed several workers in a row.
                result = error
            yield indices.pop(future.key), result
            future.release()
            submit(1)


def _call_catching_errors(function: Callable[[Item], Result], item: Item) -> Result | Exception:
    try:
        return function(item)
    except Exception as error:
        return error.with_traceback(None)  # Its frames would keep images in memory.
    finally:
        gc.collect()  # Images in reference cycles are too few objects to trigger a collection.


def _get_local_worker_count(workers: Workers, item_count: int) -> int:
    if workers.count is None and item_count > 1:
        from distributed.system import MEMORY_LIMIT

        memory_bytes = min(workers.memory_bytes or MEMORY_LIMIT, MEMORY_LIMIT)
        max_by_cores = get_thread_count() // (workers.threads_per_worker or 1)
        return max(min(max_by_cores, memory_bytes // _BYTES_PER_WORKER, item_count), 1)
    return max(min(workers.count or 1, item_count), 1)


def _create_client(workers: Workers, item_count: int, stack: ExitStack) -> Any:
    import dask
    from distributed import Client, LocalCluster

    if workers.scheduler is not None:
        try:
            client = stack.enter_context(
                Client(workers.scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
            )
        except (OSError, ValueError) as error:
            raise InputError(f"{workers.scheduler}: no Dask scheduler answers there") from error
        if not client.nthreads():
            log.warning("Waiting for the cluster's first worker")
        return client
    worker_count = _get_local_worker_count(workers, item_count)
    threads_per_process = str(max(get_thread_count() // worker_count, 1))
    limits = {f"{name}_NUM_THREADS": threads_per_process for name in ("NUMBA", "OMP", "MKL")}
    # Dask would also leave these limits in the environment of this process.
    stack.callback(os.environ.update, dict(os.environ))
    stack.callback(os.environ.clear)
    stack.enter_context(dask.config.set({"distributed.nanny.pre-spawn-environ": limits}))
    cluster = LocalCluster(
        n_workers=worker_count,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        memory_limit=0,
        silence_logs=logging.ERROR,
    )
    return stack.enter_context(Client(stack.enter_context(cluster), set_as_default=False))
