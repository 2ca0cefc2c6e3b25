import re
from pathlib import Path

import numpy as np
import pytest

import bregma
from bregma.geometry.filters import downsample_volume
from support import FLAIR_POSE, compute_mean_distance, save_volumes

ROOT = Path(__file__).parents[2]


EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text("utf-8"), re.S)


@pytest.fixture
def example_files(head, t1, flair, tmp_path, monkeypatch):
    scans = {"t1": downsample_volume(t1, 3.0), "flair": downsample_volume(flair, 3.0)}
    save_volumes(tmp_path, tumour=head.tumour, **scans)
    monkeypatch.chdir(tmp_path)


def test_python_examples_recover_known_transform(example_files):
    namespace = {}
    for example in EXAMPLES:
        if "nilearn" not in example:
            exec(example, namespace)
    transform = bregma.read_transform("registration/transform.mat")
    assert compute_mean_distance(transform, FLAIR_POSE) < 1
    np.testing.assert_allclose(namespace["back"], [[0, 10, 20]], atol=1e-6)


def test_nilearn_example_cuts_through_tumour(example_files, head):
    pytest.importorskip("matplotlib").use("agg")
    (example,) = (example for example in EXAMPLES if "nilearn" in example)
    exec(example, namespace := {"bregma": bregma})
    centroid = head.tumour.grid.to_world(np.argwhere(head.tumour.data).mean(axis=0))
    expected = FLAIR_POSE.inverse()(centroid)
    np.testing.assert_allclose(namespace["display"].cut_coords, expected, atol=3)
    assert Path("tumour_on_flair.png").stat().st_size > 10_000


def test_documentation_links_resolve():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
