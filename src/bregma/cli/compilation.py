"""Shorten a first run by compiling the command's kernels in other processes, on the other cores.

Numba compiles one kernel at a time in a process. The command compiles each kernel at its first use,
while the subprocesses fill the disk cache from the last one backwards. Neither waits for the other,
so a subprocess that fails only makes the run slower.
"""

import json
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from bregma.cli.startup import configure_process, load_engine
from bregma.data import DATA_DIRECTORY
from bregma.progress import log

# Each command's kernels in the order of their first use; see tools/record_kernel_order.py.
KERNEL_ORDER_FILE = DATA_DIRECTORY / "kernel_order.json"
_MIN_KERNELS_PER_PROCESS = 3  # A process takes as long to start as to compile two kernels.


def get_kernel_order_key(command_name: str, options: Mapping[str, Any]) -> str:
    """Return the key of a command in `KERNEL_ORDER_FILE`, which includes `register`'s model."""
    return f"register {options['model']}" if command_name == "register" else command_name


@contextmanager
def compile_in_background(key: str) -> Iterator[None]:
    """At the block's first cache miss, log it and start subprocesses, which end with the block."""
    from numba.core import event

    processes: list[subprocess.Popen[bytes]] = []

    class CompilationListener(event.Listener):  # type: ignore[misc]
        has_started = False

        def on_start(self, compilation: event.Event) -> None:
            if not self.has_started:  # Numba's compiler lock serialises these calls.
                self.has_started = True
                log.info("Compiling for this processor. Later runs skip this step.")
                if compilation.data["dispatcher"].stats.cache_path:
                    with suppress(OSError):  # The system may refuse another process.
                        processes.extend(_start_processes(key))

        def on_end(self, _: event.Event) -> None:
            pass

    try:
        with event.install_listener("numba:compile", CompilationListener()):
            yield
    finally:
        for process in processes:
            process.kill()  # Numba writes each cache file atomically.
            process.wait()


def _start_processes(key: str) -> Iterator[subprocess.Popen[bytes]]:
    """Divide the kernels of the command `key` among a process for each other core."""
    from bregma.commands.warmup import get_process_count

    names = json.loads(KERNEL_ORDER_FILE.read_bytes()).get(key, [])[::-1]
    count = min(get_process_count() - 1, len(names) // _MIN_KERNELS_PER_PROCESS)
    for index in range(count):
        yield subprocess.Popen(
            # -P keeps the working directory out of the import path.
            [sys.executable, "-P", "-m", __name__, *names[index::count]],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )


if __name__ == "__main__":
    with configure_process():
        load_engine()
        from bregma.commands.warmup import compile_kernels

        compile_kernels(sys.argv[1:])
