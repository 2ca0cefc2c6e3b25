"""Run a command, and record the order in which it first uses its kernels.

python tools/record_kernel_order.py mask t1.nii.gz flair.nii.gz -o /tmp/mask

A first run compiles them in the background. An outdated list only makes that run slower.
"""

import json
import os
from contextlib import contextmanager
from unittest.mock import patch

os.environ["NUMBA_NUM_THREADS"] = "1"  # With more threads, the order would vary.

from numba.core.dispatcher import Dispatcher

from bregma.cli import main
from bregma.cli.compilation import KERNEL_ORDER_FILE


@contextmanager
def record_kernel_order(key):
    """Store under `key` the kernels that the block compiles or loads from the cache."""
    names, compile_signature = {}, Dispatcher.compile

    def record_and_compile(dispatcher, signature):
        if dispatcher.targetoptions.get("nogil") and dispatcher.__module__.startswith("bregma."):
            names[f"{dispatcher.__module__}.{dispatcher.__name__}"] = None
        return compile_signature(dispatcher, signature)

    with patch.object(Dispatcher, "compile", record_and_compile):
        yield
    table = json.loads(KERNEL_ORDER_FILE.read_bytes()) | {key: list(names)}
    KERNEL_ORDER_FILE.write_text(json.dumps(table, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    with patch.object(main, "compile_in_background", record_kernel_order):
        main.main()
