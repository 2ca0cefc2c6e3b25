"""The Python examples in the manual of 0.1.0, whose copies must never be edited."""

import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
from typer.main import get_command

import bregma
from bregma.cli.main import app
from bregma.geometry.filters import downsample_volume
from bregma.simulation.sweep import Surgery, simulate_sweep
from browsing import build_summary, extract_pictures, extract_volumes
from support import FLAIR_POSE, compute_mean_distance, save_volumes

EXAMPLE_DIRECTORY = Path(__file__).parent / "released_examples"


def run_examples(page_name, **namespace):
    """Execute the examples of one page with the given variables, and return all variables."""
    exec((EXAMPLE_DIRECTORY / f"{page_name}.txt").read_text("utf-8"), namespace)
    return namespace


def test_python_examples_recover_known_transform(head, t1, flair, tmp_path, monkeypatch):
    scans = {"t1": downsample_volume(t1, 3.0), "flair": downsample_volume(flair, 3.0)}
    save_volumes(tmp_path, tumour=head.tumour, **scans)
    monkeypatch.chdir(tmp_path)
    variables = run_examples("python")
    assert compute_mean_distance(bregma.read_transform("transform.mat"), FLAIR_POSE) < 1
    assert bregma.read_labels("tumour_on_flair.nii.gz").grid.matches(scans["flair"].grid)
    np.testing.assert_allclose(variables["back"], [[0, 10, 20]], atol=1e-6)


def test_reports_example_embeds_pictures_and_volumes(head, t1):
    peak = head.tumour.grid.to_world(np.argwhere(head.tumour.data).mean(axis=0))
    html = run_examples(
        "reports",
        t1=downsample_volume(t1, 3.0),
        lesion=head.tumour,
        peak=peak,
        summary=build_summary(),
    )["html"]
    assert len(extract_pictures(html)) == 3
    outline = extract_volumes(html)["Lesion", ""]
    centroid = outline.grid.to_world(np.argwhere(outline.data).mean(axis=0))
    np.testing.assert_allclose(centroid, peak, atol=3)


def test_synthesis_example_returns_updated_mri(head, t1):
    sweep = simulate_sweep(t1, head.brain, head.tumour, Surgery(4))
    variables = run_examples("synthesis", bregma=bregma, mri=t1, ultrasound=sweep.ultrasound)
    # Nothing was resected, so the updated MRI is the registered one.
    np.testing.assert_array_equal(variables["updated"].data, variables["shift"].navigation.mri.data)


def test_cohorts_example_builds_valid_command(tmp_path, monkeypatch):
    jobqueue, run_process = MagicMock(), MagicMock()
    jobqueue.SLURMCluster().__enter__().scheduler_address = "scheduler-address"
    (tmp_path / "dataset").mkdir()
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "dask_jobqueue", jobqueue)
        patch.setattr("subprocess.run", run_process)
        run_examples("cohorts")
    _, command_name, *arguments = run_process.call_args.args[0]
    context = get_command(app).commands[command_name].make_context(command_name, arguments)
    assert context.params["scheduler"] == "scheduler-address"
