import json
import subprocess
import sys

import pytest
from numba.core import event

from bregma.cli import compilation
from bregma.cli.main import COMMANDS
from bregma.commands import warmup
from bregma.geometry.fields import apply_affine

SHAPE_MODULE = "bregma.geometry.meshes.shape"
KERNEL_NAMES = ("_normalise_rows", "_sort_by_counting")


@pytest.fixture
def processes(tmp_path, monkeypatch):
    """Return the list of started subprocesses, which get two kernels and an empty cache."""
    names = [f"{SHAPE_MODULE}.{name}" for name in (*KERNEL_NAMES, "_removed_kernel")]
    (path := tmp_path / "order.json").write_text(json.dumps({"mask": names}))
    monkeypatch.setattr(compilation, "KERNEL_ORDER_FILE", path)
    monkeypatch.setattr(warmup, "get_thread_count", lambda: 4)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    started, start_process = [], subprocess.Popen

    def record_process(*arguments, **options):
        started.append(start_process(*arguments, **options))
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", record_process)
    return started


def simulate_cache_miss():
    with event.trigger_event("numba:compile", {"dispatcher": apply_affine}):
        pass


def test_compile_in_background_fills_cache_silently(processes, tmp_path, capfd):
    with compilation.compile_in_background("mask"):
        assert not processes
        simulate_cache_miss()
        simulate_cache_miss()
        capfd.readouterr()
        assert [process.wait() for process in processes] == [0]
    cached = sorted(path.name for path in tmp_path.glob("cache/*/*.nbc"))
    assert all(name in file for name, file in zip(KERNEL_NAMES, cached, strict=True))
    assert capfd.readouterr() == ("", "")


def test_compile_in_background_ends_processes_on_interrupt(processes):
    with pytest.raises(KeyboardInterrupt), compilation.compile_in_background("mask"):
        simulate_cache_miss()
        raise KeyboardInterrupt
    assert [process.returncode not in (None, 0) for process in processes] == [True]


@pytest.mark.parametrize(
    ("target", "value"),
    [
        ("numba.core.caching.Cache.cache_path", None),
        ("bregma.commands.warmup.get_thread_count", lambda: 1),
        ("sys.executable", f"{sys.executable}-missing"),
    ],
)
def test_compile_in_background_without_cache_core_or_python(processes, monkeypatch, target, value):
    monkeypatch.setattr(target, value)
    with compilation.compile_in_background("mask"):
        simulate_cache_miss()
    assert not processes


def test_compile_kernels_skips_several_signatures(monkeypatch):
    compiled = []
    monkeypatch.setattr(warmup, "compile_module", lambda _, kernels: compiled.extend(kernels))
    names = ("_sum_corner_values", "_search_closest_faces")
    warmup.compile_kernels(f"bregma.geometry.meshes.closest.{name}" for name in names)
    assert compiled == ["_search_closest_faces"]


def test_kernel_order_file_matches_commands_and_kernels():
    table = json.loads(warmup.SIGNATURE_FILE.read_bytes())
    kernels = {f"{module}.{name}" for module, names in table.items() for name in names}
    for key, names in json.loads(compilation.KERNEL_ORDER_FILE.read_bytes()).items():
        assert key.split()[0] in COMMANDS
        assert set(names) <= kernels, f"run {key} with tools/record_kernel_order.py"
