import os
import shutil
import subprocess
import sys
import threading
import time

import pytest
from threadpoolctl import ThreadpoolController

from bregma import compute

HELPER = "from bregma.compute import inlined\n@inlined\ndef get_value():\n    return {}\n"
KERNEL = """
from bregma.compute import kernel
from bregma.constants import OFFSET
from bregma.helper import get_value
@kernel
def compute_sum():
    return get_value() + OFFSET
"""
RUN = "from bregma.user import compute_sum as f; print(f(), sum(f.stats.cache_hits.values()))"


@pytest.fixture
def run_kernel(tmp_path):
    """A function that returns a kernel's result in a new process, and whether it was cached."""
    (package := tmp_path / "bregma").mkdir()  # It shadows the installed package.
    shutil.copy(compute.__file__, package)
    sources = {
        "__init__": "",
        "constants": "OFFSET = 0",
        "helper": HELPER.format(1),
        "user": KERNEL,
    }
    for name, source in sources.items():
        (package / f"{name}.py").write_text(source)

    def run_in_subprocess(**variables):
        inherited = {name: v for name, v in os.environ.items() if name != "NUMBA_CACHE_DIR"}
        command, environment = [sys.executable, "-Bc", RUN], inherited | variables
        value, hits = subprocess.check_output(command, cwd=tmp_path, env=environment).split()
        return int(value), hits == b"1"

    return run_in_subprocess


def test_kernel_replaces_cache_after_change_in_another_module(run_kernel, tmp_path):
    assert [run_kernel(), run_kernel()] == [(1, False), (1, True)]
    (tmp_path / "bregma/helper.py").write_text(HELPER.format(2))
    assert run_kernel() == (2, False)
    (tmp_path / "bregma/constants.py").write_text("OFFSET = 5")
    assert run_kernel() == (7, False)
    assert sorted(path.suffix for path in tmp_path.rglob("*.nb?")) == [".nbc", ".nbi"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no user IDs")
def test_kernel_uses_private_cache_if_home_is_read_only(run_kernel, tmp_path):
    blocked = tmp_path / "bregma/__pycache__"
    blocked.touch()  # Even root can't create a directory at a file's path.
    variables = {"HOME": blocked, "XDG_CACHE_HOME": blocked, "TMPDIR": tmp_path}
    assert [run_kernel(**variables), run_kernel(**variables)] == [(1, False), (1, True)]
    (tmp_path / f"bregma-cache-{os.getuid()}").chmod(0o777)
    assert run_kernel(**variables) == (1, False)


@pytest.fixture
def thread_pool(monkeypatch):
    """A pool of four cores, whatever the machine has."""
    monkeypatch.setattr(compute, "get_thread_count", lambda: 4)
    pool = compute._ThreadPool()
    monkeypatch.setattr(compute, "_get_thread_pool", lambda _: pool)
    yield pool
    assert pool._idle_core_count == 3


def test_parallel_map_nested_calls_use_idle_cores(thread_pool):
    barrier = threading.Barrier(4, timeout=60)

    def run_pair(first):
        return compute.parallel_map(lambda n: (barrier.wait(), n)[1], (first, first + 1))

    assert compute.parallel_map(run_pair, (0, 2)) == [[0, 1], [2, 3]]


def test_parallel_map_deep_nesting_keeps_order(thread_pool):
    def list_leaves(path):
        if len(path) == 6:
            time.sleep(0)  # Lets another thread run.
            return [path]
        branches = compute.parallel_map(list_leaves, [path + digit for digit in "012"])
        return [leaf for branch in branches for leaf in branch]

    leaves = list_leaves("")
    assert [int(leaf, 3) for leaf in leaves] == list(range(3**6))


def test_parallel_map_raises_error_of_first_item(thread_pool):
    barrier = threading.Barrier(4, timeout=60)

    def fail(index):
        barrier.wait()
        raise ValueError(f"item {index}")

    with pytest.raises(ValueError, match="item 0"):
        compute.parallel_map(fail, range(100))


def test_parallel_map_interrupt_stops_helpers(thread_pool):
    barrier, completed = threading.Barrier(2, timeout=60), []

    def run_task(_):
        barrier.wait()
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        for _ in range(2000):
            compute.parallel_map(time.sleep, [0.001])
        completed.append(True)

    with pytest.raises(KeyboardInterrupt):
        compute.parallel_map(run_task, range(2))
    thread_pool._executor.shutdown()
    assert not completed


def test_limit_blas_threads_overlapping_blocks_restore_thread_count():
    blas = ThreadpoolController().select(user_api="blas")

    def get_thread_counts():
        return {library["num_threads"] for library in blas.info()}

    first, second = compute.limit_blas_threads(), compute.limit_blas_threads()
    with blas.limit(limits=2):
        first.__enter__()  # Two threads can enter and leave in this order.
        second.__enter__()
        first.__exit__(None, None, None)
        assert 1 in get_thread_counts()
        second.__exit__(None, None, None)
        assert get_thread_counts() == {2}
