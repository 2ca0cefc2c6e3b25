"""A real Dask cluster on loopback, and a cohort run whose processes are killed midway."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

SINGLE_THREAD_ENVIRONMENT = os.environ | {
    f"{name}_NUM_THREADS": "1" for name in ("NUMBA", "OMP", "MKL")
}
_LOOPBACK_OPTIONS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@contextmanager
def start_module(*arguments, **options):
    """Run a Python module as a subprocess, and kill it on exit from the context."""
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
    with subprocess.Popen([sys.executable, "-m", *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, timeout_seconds=300):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, (
            f"the condition is still false after {timeout_seconds} s"
        )
        time.sleep(0.05)


@contextmanager
def start_dask_cluster(directory):
    """Yield the scheduler's address, and a function that starts a worker process."""
    scheduler_file = directory / "scheduler.json"
    with ExitStack() as stack:
        options = ["--port", 0, "--scheduler-file", scheduler_file, *_LOOPBACK_OPTIONS]
        stack.enter_context(start_module("dask", "scheduler", *options))
        wait_until(
            lambda: scheduler_file.exists() and scheduler_file.read_text().strip().endswith("}")
        )
        address = json.loads(scheduler_file.read_text())["address"]
        options = [
            address,
            "--nthreads",
            1,
            "--no-nanny",
            "--local-directory",
            directory,
            *_LOOPBACK_OPTIONS,
        ]
        yield (
            address,
            lambda: stack.enter_context(
                start_module("dask", "worker", *options, env=SINGLE_THREAD_ENVIRONMENT)
            ),
        )


def count_finished_runs(output_directory):
    return len(list(output_directory.glob("results/sub-*/sub-*.json")))


def run_with_failures(
    dataset, output_directory, address, start_worker, options, kill_at, on_poll=lambda *_: None
):
    """Kill a worker and then the run at the finished-run counts in `kill_at`, and resume.

    `on_poll` is called repeatedly with the run and the workers. Return the final exit status.
    """
    command = [
        "bregma",
        "bids",
        dataset,
        output_directory,
        "participant",
        "--scheduler",
        address,
        *options,
    ]
    workers = [start_worker(), start_worker()]

    def has_reached(count):
        on_poll(run, workers)
        return count_finished_runs(output_directory) >= count or run.poll() is not None

    with start_module(*command) as run:
        wait_until(lambda: has_reached(kill_at[0]), 3600)
        workers.pop().kill()
        workers.append(start_worker())
        wait_until(lambda: has_reached(kill_at[1]), 3600)
        assert run.poll() is None, "the run ended before it could be killed"
    with start_module(*command) as run:
        wait_until(lambda: has_reached(float("inf")), 3600)
        return run.returncode


def read_derivatives(output_directory):
    files = sorted(path for path in output_directory.glob("sub-*/**/*") if path.is_file())
    return {path.relative_to(output_directory).as_posix(): path.read_bytes() for path in files}
