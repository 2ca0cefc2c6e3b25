import inspect
import json
import subprocess
import sys

import numpy as np
import pytest
from numba import typeof

from bregma.commands import warmup
from bregma.errors import InputError
from bregma.geometry.fields import apply_affine
from record_signatures import format_signature, iterate_kernels
from support import run_bregma

TABLE = json.loads(warmup.SIGNATURE_FILE.read_bytes())
COUNT_CACHE_USE = """
import numpy as np
from bregma.geometry.meshes import shape
from bregma.geometry import Mesh
shape.compute_vertex_normals(Mesh(np.eye(3), [[0, 1, 2]]))
stats = shape._accumulate_face_normals.stats
print(stats.cache_hits.total(), stats.cache_misses.total())
"""


def test_signature_file_matches_kernels():
    expected = {
        (module_name, name): {len(inspect.signature(dispatcher.py_func).parameters)}
        for module_name, name, dispatcher in iterate_kernels()
    }
    recorded = {
        (module_name, name): {len(warmup.parse_signature(text)) for text in signatures}
        for module_name, kernels in TABLE.items()
        for name, signatures in kernels.items()
    }
    assert recorded == expected, "run the kernel, and then tools/record_signatures.py"


def test_format_signature_round_trips():
    array = np.zeros((2, 3), np.float32)
    values = (1, 0.5, True, array, array > 0, array.T, array[:, 0], np.broadcast_to(array, (2, 3)))
    signature = tuple(map(typeof, values))
    assert warmup.parse_signature(format_signature(signature)) == signature


def test_warmup_fills_cache_for_later_process(tmp_path, monkeypatch):
    module_name, name = "bregma.geometry.meshes.shape", "_accumulate_face_normals"
    (path := tmp_path / "table.json").write_text(
        json.dumps({module_name: {name: TABLE[module_name][name]}})
    )
    monkeypatch.setattr(warmup, "SIGNATURE_FILE", path)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    result, _ = run_bregma("warmup")
    assert "Compiled 1 kernels, and found 0" in result.output
    assert subprocess.check_output([sys.executable, "-c", COUNT_CACHE_USE]).split() == [b"1", b"0"]


def test_compile_module_refuses_without_cache(monkeypatch):
    monkeypatch.setattr("numba.core.caching.Cache.cache_path", None)
    with pytest.raises(InputError, match="NUMBA_CACHE_DIR"):
        warmup.compile_module(apply_affine.__module__, {"apply_affine": []})
