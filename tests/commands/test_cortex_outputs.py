import csv
from dataclasses import replace

import numpy as np
import pytest

import bregma
from bregma.cortex.parcellation import CorticalRegion, Parcellation
from bregma.execution.bids_tables import write_group_tables
from bregma.execution.cortex_outputs import save_cortex_outputs
from bregma.execution.output_directory import open_output_directory
from bregma.execution.run_context import open_run
from bregma.report.bids import RunOutcome
from fsaverage_support import build_fsaverage_cortex


def read_table(path):
    with path.open(newline="") as stream:
        return list(csv.DictReader(stream, delimiter="\t"))


def save_outputs(output_directory, custom_regions=None):
    cortex = build_fsaverage_cortex()[0]
    with open_run("cortex", output_directory, inputs={}, settings={}) as run:
        save_cortex_outputs(
            run,
            cortex,
            cortex.brain.image,
            custom_regions=custom_regions,
            freesurfer=False,
        )
        run.commit(cortex.verdict, {})


def test_save_cortex_outputs_tabulates_a_custom_atlas(tmp_path):
    cortex = build_fsaverage_cortex()[0]
    left = Parcellation(np.ones(10242, int), {1: CorticalRegion("=A1", (1, 2, 3))})
    right = replace(left, regions={1: CorticalRegion("whole", (1, 2, 3))})
    save_outputs(tmp_path, cortex.parcellate({"lh": left, "rh": right}))
    rows = read_table(tmp_path / "cortex_stats.tsv")
    assert list(rows[0]) == ["hemisphere", "region", "thickness_mm", "area_mm2", "volume_ml"]
    assert [(row["hemisphere"], row["region"]) for row in rows] == [("lh", "'=A1"), ("rh", "whole")]
    areas = [float(row["area_mm2"]) for row in read_table(tmp_path / "aparc_stats.tsv")]
    assert sum(areas[34:]) == pytest.approx(float(rows[1]["area_mm2"]), rel=0.02)
    assert bregma.read_labels(tmp_path / "aparc+aseg.nii.gz").data.max() == 2035


def test_write_group_tables_joins_runs_that_did_not_fail(tmp_path):
    statuses = {"sub-01_ses-a_cortex": "review", "sub-02_cortex": "fail", "sub-03_cortex": "pass"}
    for name in statuses:
        save_outputs(tmp_path / "results" / name[:6] / name)
    outcomes = [RunOutcome(name, "cortex", status, []) for name, status in statuses.items()]
    with open_output_directory(tmp_path) as output:
        write_group_tables(outcomes, output)
        output.commit({})
    for name in ("cortex_stats.tsv", "volume_stats.tsv"):
        rows = read_table(tmp_path / "results/sub-03/sub-03_cortex" / name)
        runs = [
            ("sub-01", "ses-a", "sub-01_ses-a_cortex", "review"),
            ("sub-03", "n/a", "sub-03_cortex", "pass"),
        ]
        actual = [tuple(row.values()) for row in read_table(tmp_path / f"group_{name}")]
        assert actual == [(*run, *row.values()) for run in runs for row in rows]
    assert any(row["asymmetry_percent"].startswith("-") for row in rows)
