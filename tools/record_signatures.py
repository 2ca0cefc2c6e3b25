"""Update the kernel signatures that `bregma warmup` compiles, from the kernel cache.

Run the commands that use a new or changed kernel, and then: python tools/record_signatures.py
A kernel that is not in the cache keeps its entry.
"""

import json
from importlib import import_module
from pathlib import Path

from numba import types
from numba.extending import is_jitted

import bregma
from bregma.commands.warmup import SIGNATURE_FILE


def iterate_kernels():
    """Yield the module name, name and dispatcher of each kernel in the package."""
    package_directory = Path(bregma.__file__).parent
    for path in sorted(package_directory.rglob("*.py")):
        if "@kernel" in path.read_text("utf-8"):
            parts = path.relative_to(package_directory.parent).with_suffix("").parts
            module = import_module(".".join(parts))
            for name, value in sorted(vars(module).items()):
                is_kernel = is_jitted(value) and value.targetoptions.get("nogil")
                if is_kernel and value.__module__ == module.__name__:
                    yield module.__name__, name, value


def format_type(numba_type):
    """Return an expression for `numba_type` that Numba can parse, such as float32[:, ::1]."""
    if isinstance(numba_type, types.Array) and numba_type.mutable and numba_type.layout == "C":
        return f"{numba_type.dtype}[{':, ' * (numba_type.ndim - 1)}::1]"
    return repr(numba_type)


def format_signature(signature):
    return ", ".join(map(format_type, signature))


def read_cached_signatures(dispatcher):
    index = dispatcher._cache._cache_file._load_index()  # Numba has no public reader.
    return sorted({format_signature(key[0]) for key in index})


def record_signatures(read_signatures=read_cached_signatures):
    earlier, table = json.loads(SIGNATURE_FILE.read_bytes()), {}
    for module_name, name, dispatcher in iterate_kernels():
        if signatures := read_signatures(dispatcher) or earlier.get(module_name, {}).get(name):
            table.setdefault(module_name, {})[name] = signatures
        else:
            print(f"{module_name}.{name} has never run, so its signature is unknown")
    SIGNATURE_FILE.write_text(json.dumps(table, indent=1) + "\n")


if __name__ == "__main__":
    record_signatures()
