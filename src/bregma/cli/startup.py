"""Reduce start-up and shutdown time, which would exceed that of a rigid registration."""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

# Optional imports of Numba and nibabel, for features that Bregma doesn't use.
_UNUSED_MODULES = ("pydicom", "scipy.linalg")
_GC_THRESHOLD = 500_000
_M_ARENA_MAX = -8  # A parameter of glibc's `mallopt`.


@contextmanager
def configure_process() -> Iterator[None]:
    """Tune BLAS, malloc and the garbage collector for a process that runs only one command."""
    # Idle BLAS threads spin, and take cores from the kernels. Bregma's matrices are small.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if platform.libc_ver()[0] == "glibc":
        # Each thread's arena would retain its freed arrays, so memory would grow with the cores.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    # Importing creates no garbage, yet triggers a collection every 700 objects.
    gc.set_threshold(_GC_THRESHOLD)
    try:
        yield
    finally:
        gc.freeze()  # The last collections would visit every object only to free it.


def load_engine() -> None:
    """Import Numba and nibabel without the extras, which stay available to later imports."""
    blocked = [name for name in _UNUSED_MODULES if name not in sys.modules]
    sys.modules.update(dict.fromkeys(blocked))  # type: ignore[arg-type]
    try:
        import_module("nibabel")
        import_module("numba.np.arraymath")
    finally:
        for name in blocked:
            del sys.modules[name]
