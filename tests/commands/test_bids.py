import csv
import json
import math
import os
import shutil
import threading

import numpy as np
import pytest
from typer.testing import CliRunner

from bids_support import get_validator_errors
from bregma import Affine, Grid, InputError, Volume, read_image, read_mesh, resample, write_image
from bregma.cli.main import app
from bregma.datasets.bids import find_scans
from bregma.datasets.bids_filters import matches_filter, read_bids_filters
from bregma.execution.parallel import Workers, map_as_completed
from bregma.execution.run_context import open_run
from bregma.preprocessing.template import load_mni_template
from bregma.verdict import Verdict
from cluster_support import read_derivatives, run_with_failures, start_dask_cluster
from cortex_support import build_simulated_cortex

SCANS = ["sub-01/ses-a", "sub-01/ses-b", "sub-02", "sub-03", "sub-04", "sub-05", "sub-bad"]
MASK = "sub-02/anat/sub-02_space-FLAIR_desc-brain_mask.nii.gz"


def get_scan_path(root, scan, suffix):
    return root / scan / "anat" / f"{scan.replace('/', '_')}_{suffix}.nii.gz"


def invoke_bids(root, output_directory, *options, level="participant"):
    arguments = [
        "bids",
        root / "raw",
        output_directory,
        level,
        "--t1-masks",
        root / "masks",
        "--workers",
        1,
    ]
    return CliRunner().invoke(app, list(map(str, [*arguments, *options])), catch_exceptions=False)


@pytest.fixture(scope="module")
def serial_cohort(tmp_path_factory):
    """A small simulated cohort with one corrupt subject, and its result from one process."""
    root = tmp_path_factory.mktemp("cohort")
    t1 = resample(load_mni_template(), onto=Grid.from_centre((48, 56, 48), 4, (0, -18, 8)))
    flair = np.interp(t1.data, [0, 0.3, 0.65, 1], [0, 0.1, 1, 0.6]).astype(np.float32)
    for seed, scan in enumerate(SCANS):
        pose = Affine.rigid(*np.random.default_rng(seed).uniform(-30, 30, (2, 3)))
        moved = Grid(t1.grid.shape, pose.matrix @ t1.grid.affine)
        write_image(Volume(t1.data, moved), get_scan_path(root / "raw", scan, "T1w"))
        write_image(
            Volume(t1.data > 0.2, moved), get_scan_path(root / "masks", scan, "desc-brain_mask")
        )
        write_image(t1.with_data(flair), get_scan_path(root / "raw", scan, "FLAIR"))
    corrupt = get_scan_path(root / "raw", "sub-bad", "T1w")
    corrupt.write_bytes(corrupt.read_bytes()[:5000])
    result = invoke_bids(root, root / "out")
    assert result.exit_code == 2
    assert "sub-bad_T1w.nii.gz: the file is cut off" in result.output
    return root


@pytest.fixture
def cohort_copy(serial_cohort, tmp_path):
    return shutil.copytree(serial_cohort, tmp_path / "copy")


def test_bids_names_and_describes_derivatives(serial_cohort):
    output_directory = serial_cohort / "out"
    assert (
        json.loads((output_directory / "dataset_description.json").read_text())["DatasetType"]
        == "derivative"
    )
    assert [name for name in read_derivatives(output_directory) if "ses-b" in name] == [
        f"sub-01/ses-b/anat/sub-01_ses-b_{suffix}"
        for suffix in (
            "from-T1w_to-FLAIR_mode-image_xfm.json",
            "from-T1w_to-FLAIR_mode-image_xfm.mat",
            "space-FLAIR_desc-brain_mask.json",
            "space-FLAIR_desc-brain_mask.nii.gz",
        )
    ]
    sidecar = json.loads((output_directory / MASK.replace("nii.gz", "json")).read_text())
    assert sidecar["Sources"][0] == "bids:raw:sub-02/anat/sub-02_T1w.nii.gz"
    truth = read_image(get_scan_path(serial_cohort / "masks", "sub-02", "desc-brain_mask")).data
    assert (read_image(output_directory / MASK).data == truth).mean() > 0.995
    assert "./results/sub-01/sub-01_ses-b_mask/report.html" in (
        output_directory / "sub-01.html"
    ).read_text("utf-8")


def test_bids_mask_derivatives_pass_validator(cohort_copy):
    (cohort_copy / "out/.bidsignore").write_text(
        "results/\n*.html\nnotes.txt"
    )  # of an older version
    (cohort_copy / "out/notes.txt").write_text("The user's own file.")
    invoke_bids(cohort_copy, cohort_copy / "out", "--participant-label", "02")
    invoke_bids(cohort_copy, cohort_copy / "out", level="group")
    (cohort_copy / "out/sub-02/anat/sub-02_invalid.txt").write_text("The validator must find this.")
    errors = get_validator_errors(cohort_copy / "out")
    assert errors == [("NOT_INCLUDED", "/sub-02/anat/sub-02_invalid.txt")]


def test_run_participants_stores_errors_without_paths(cohort_copy):
    invoke_bids(cohort_copy, cohort_copy / "out", level="group")
    for name in ("group.tsv", "group.html", "sub-bad.html", "results/sub-bad/sub-bad_mask.json"):
        text = (cohort_copy / "out" / name).read_text("utf-8")
        assert "t1: the file is cut off" in text and "T1w.nii.gz" not in text


@pytest.mark.parametrize("is_released_record", [False, True])
def test_run_participants_keeps_derivatives_until_inputs_change(
    cohort_copy, monkeypatch, is_released_record
):
    def raise_memory_error(**_):
        raise MemoryError

    record_path = cohort_copy / "out/results/sub-02/sub-02_mask.json"
    if is_released_record:
        record = json.loads(record_path.read_text())
        del record["inputs"]
        record_path.write_text(json.dumps(record))
    expected = read_derivatives(cohort_copy / "out")
    monkeypatch.setattr("bregma.commands.mask.run_mask", raise_memory_error)
    monkeypatch.setattr("bregma.__version__", "99")
    for _ in range(2):
        result = invoke_bids(cohort_copy, cohort_copy / "out", "--participant-label", "02")
        assert (result.exit_code, "MemoryError" in result.output) == (2, True)
        assert read_derivatives(cohort_copy / "out") == expected
    shutil.copy(
        get_scan_path(cohort_copy / "raw", "sub-03", "T1w"),
        get_scan_path(cohort_copy / "raw", "sub-02", "T1w"),
    )
    invoke_bids(cohort_copy, cohort_copy / "out", "--participant-label", "02")
    assert not (cohort_copy / "out/sub-02").exists()


def test_run_participants_keeps_failed_results_out_of_anat(cohort_copy):
    flair = read_image(path := get_scan_path(cohort_copy / "raw", "sub-02", "FLAIR"))
    write_image(flair.with_data(np.random.default_rng(0).random(flair.grid.shape)), path)
    result = invoke_bids(
        cohort_copy, cohort_copy / "out", "--participant-label", "02", "--no-report"
    )
    assert result.exit_code == 3
    assert not (cohort_copy / "out/sub-02").exists()
    assert (cohort_copy / "out/results/sub-02/sub-02_mask/mask.nii.gz").exists()


@pytest.mark.parametrize(
    "options",
    [
        "--participant-label 01 02 --session-label a",
        "--session_label a z --participant_label=01 02 --n_cpus 99 --mem_mb 8000 -w scratch",
        "--participant_label sub-01 --participant-label 02 --session-id ses-a --mem 8G "
        "--skip_bids_validator --nprocs 99 --omp-nthreads 2 --mem_gb 8 --notrack",
        "--bids-filter-file FILTER --skip-bids-validation",
    ],
)
def test_bids_accepts_usual_options(cohort_copy, monkeypatch, options):
    filter_path = cohort_copy / "filter.json"
    filter_path.write_text('{"flair": {"session": "a"}, "bold": {"task": "rest"}}')
    monkeypatch.setattr("bregma.execution.parallel.limit_cpu_count", lambda _: None)
    arguments = [filter_path if argument == "FILTER" else argument for argument in options.split()]
    result = invoke_bids(cohort_copy, cohort_copy / "out", *arguments)
    assert result.exit_code == 0
    assert "sub-01_ses-a_mask" in result.output and "(1 from an earlier run)" in result.output


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"acquisition": "mprage", "run": 1, "suffix": "T1w", "datatype": "anat"}, True),
        ({"acq": ["slab", "mprage"], "ceagent": None, "session": "*"}, True),
        ({"acquisition": None}, False),
        ({"run": 10}, False),
        ({"ceagent": "*"}, False),
    ],
)
def test_matches_filter_compares_entities(tmp_path, query, expected):
    (tmp_path / "filter.json").write_text(json.dumps({"t1w": query}))
    entity_filter = read_bids_filters(tmp_path / "filter.json")["T1w"]
    scan_path = tmp_path / "anat/sub-1_ses-a_acq-mprage_run-01_T1w.nii.gz"
    assert matches_filter(scan_path, entity_filter) == expected


@pytest.mark.parametrize(
    "text", ["[]", '{"t1": {}}', '{"t1w": {"aquisition": "x"}}', '{"t1w": {"run": {}}}']
)
def test_read_bids_filters_refuses_unknown_content(tmp_path, text):
    (tmp_path / "filter.json").write_text(text)
    with pytest.raises(InputError, match=r"filter\.json: expected"):
        read_bids_filters(tmp_path / "filter.json")


@pytest.mark.parametrize("extents_mm", [(200, 200, 60), (240, 240, 120), (256, 256, 180, 5)])
def test_select_partner_prefers_whole_head_with_thin_slices(tmp_path, extents_mm):
    def write_scan(ending, x_mm, y_mm, z_mm, slice_mm=2):
        grid = Grid.from_centre((x_mm // 2, y_mm // 2, z_mm // slice_mm), (2, 2, slice_mm))
        write_image(
            Volume(np.zeros(grid.shape, np.uint8), grid), get_scan_path(tmp_path, "sub-1", ending)
        )

    write_scan("acq-whole_T1w", 160, 240, 256)
    write_scan("T1w", *extents_mm)
    write_scan("FLAIR", 20, 20, 20)
    get_scan_path(tmp_path, "sub-1", "acq-damaged_T1w").write_text("")
    (flair,), t1s = (find_scans(tmp_path, "sub-1", suffix) for suffix in ("FLAIR", "T1w"))
    assert flair.select_partner(t1s).prefix == "sub-1_acq-whole"


def test_bids_group_lists_every_run_and_escapes_names(cohort_copy):
    added_subject = "sub-=1+1<b>"
    write_image(
        read_image(cohort_copy / "out" / MASK),
        get_scan_path(cohort_copy / "raw", added_subject, "FLAIR"),
    )
    assert invoke_bids(cohort_copy, cohort_copy / "out", level="group").exit_code == 0
    with (cohort_copy / "out/group.tsv").open(encoding="utf-8") as stream:
        rows = {row["name"]: row for row in csv.DictReader(stream, delimiter="\t")}
    assert len(rows) == len(SCANS) + 1
    assert (rows["sub-bad_mask"]["verdict"], rows[f"{added_subject}_mask"]["verdict"]) == (
        "error",
        "missing",
    )
    assert 1500 < float(rows["sub-01_ses-a_mask"]["volume_ml"]) < 2200
    page = (cohort_copy / "out/group.html").read_text("utf-8")
    assert added_subject not in page
    assert page.index("sub-bad_mask") < page.index("sub-=1+1&lt;b&gt;")
    assert '"badge review">missing<' in page


def test_bids_reruns_when_inputs_settings_or_version_change(cohort_copy, monkeypatch):
    def is_recomputed(*options):
        result = invoke_bids(
            cohort_copy, cohort_copy / "out", "--participant-label", "02", *options
        )
        return "from an earlier run" not in result.output

    assert not is_recomputed("sub-03")
    shutil.copy(
        get_scan_path(cohort_copy / "raw", "sub-03", "T1w"),
        get_scan_path(cohort_copy / "raw", "sub-02", "T1w"),
    )
    assert is_recomputed()
    assert is_recomputed("--dilate", 4)
    assert not is_recomputed("--dilate", 4)
    monkeypatch.setattr("bregma.__version__", "99")
    assert is_recomputed("--dilate", 4)


def test_bids_keeps_edited_mask_and_removes_stale_mask(cohort_copy):
    (cohort_copy / "out" / MASK).write_text("corrected by hand")
    for scan in ("sub-02", "sub-03"):
        get_scan_path(cohort_copy / "raw", scan, "T1w").write_text("")
    result = invoke_bids(cohort_copy, cohort_copy / "out", "--participant-label", "02", "03")
    assert "changed since Bregma wrote it" in result.output
    assert (cohort_copy / "out" / MASK).read_text() == "corrected by hand"
    assert not (cohort_copy / "out/sub-03").exists()


@pytest.mark.parametrize(
    ("output_directory", "options", "cause"),
    [
        ("new", ["--participant-label", "77"], "no sub-77"),
        ("new", ["--session-label", "z"], "no subject has the scans"),
        ("new", ["--workflow", "other"], "expected workflows among"),
        ("raw", [], "another dataset"),
    ],
)
def test_bids_rejects_invalid_arguments(serial_cohort, output_directory, options, cause):
    result = invoke_bids(serial_cohort, serial_cohort / output_directory, *options)
    assert (result.exit_code, cause in result.output) == (2, True)
    assert not (serial_cohort / output_directory / "results").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--dilate", -2], "a dilation of 0-50"),
        (["--t1-masks", "mistyped"], "mistyped: it holds no"),
        (["--workflow", "fcd", "--norms", "mistyped"], "mistyped: no such file"),
    ],
)
def test_bids_invalid_option_preserves_derivatives(cohort_copy, options, cause):
    before = list_relative_paths(cohort_copy), read_derivatives(cohort_copy / "out")
    result = invoke_bids(cohort_copy, cohort_copy / "out", *options)
    assert (result.exit_code, cause in result.output) == (2, True)
    assert (list_relative_paths(cohort_copy), read_derivatives(cohort_copy / "out")) == before


def test_bids_cortex_derivatives_preserve_laterality(tmp_path, monkeypatch):
    scan, cortex = build_simulated_cortex()
    monkeypatch.setattr("bregma.commands.cortex.reconstruct_cortex", lambda *_, **__: cortex)
    write_image(scan, get_scan_path(tmp_path / "raw", "sub-01", "T1w"))
    invoke_bids(tmp_path, tmp_path / "out", "--workflow", "cortex", "--no-report")
    directory = tmp_path / "out/sub-01/anat"
    left, right = (read_mesh(directory / f"sub-01_hemi-{side}_pial.surf.gii") for side in "LR")
    assert left.vertices[:, 0].mean() < right.vertices[:, 0].mean() - 30
    assert read_image(directory / "sub-01_label-GM_probseg.nii.gz").grid.matches(scan.grid)
    assert get_validator_errors(tmp_path / "out") == []


def test_select_partner_matches_closest_entities(tmp_path):
    directory = tmp_path / "sub-1/ses-a/anat"
    directory.mkdir(parents=True)
    for name in ("run-1_T1w", "run-2_part-phase_T1w", "run-2_part-mag_T1w", "run-2_FLAIR"):
        (directory / f"sub-1_ses-a_{name}.nii").touch()
    (flair,), t1s = (find_scans(tmp_path, "sub-1", suffix) for suffix in ("FLAIR", "T1w"))
    assert len(t1s) == 2
    assert flair.select_partner(t1s).prefix == "sub-1_ses-a_run-2_part-mag"


def capture_directory_states(run, directory, snapshot_directory, monkeypatch):
    """Snapshot `directory` before each filesystem operation, as a kill there would leave it."""
    states, copy_lock = [], threading.Lock()

    def wrap_with_snapshot(operation):
        def snapshot_then_call(*arguments, **options):
            if threading.current_thread() is threading.main_thread() and not copy_lock.locked():
                with copy_lock:
                    if not states or list_relative_paths(directory) != list_relative_paths(
                        states[-1]
                    ):
                        states.append(
                            shutil.copytree(directory, snapshot_directory / str(len(states)))
                        )
            return operation(*arguments, **options)

        return snapshot_then_call

    with monkeypatch.context() as patch:
        for name in ("mkdir", "replace", "rmdir", "unlink"):
            patch.setattr(os, name, wrap_with_snapshot(getattr(os, name)))
        run()
    return states


def list_relative_paths(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*"))


@pytest.mark.parametrize("resumed_with", ["the new settings", "the old settings"])
def test_bids_resumes_after_kill_at_any_step(serial_cohort, tmp_path, monkeypatch, resumed_with):
    def run_fake_mask(t1, flair, t1_mask, dilation, out, report):
        with open_run("mask", out, inputs={"t1": t1}, settings={}) as run:
            run.save_with_writer("transform.mat", lambda path: path.write_text(f"{dilation}"))
            return run.commit(
                Verdict.from_reason("review", f"Dilated by {dilation}."), {"mask": {}}
            )

    def run_and_read_outputs(output_directory, dilation):
        assert (
            invoke_bids(
                serial_cohort, output_directory, "--participant-label", "02", "--dilate", dilation
            ).exit_code
            == 0
        )
        files = [*output_directory.rglob("*.mat"), *output_directory.glob("*.html")]
        return list_relative_paths(output_directory), {
            path.name: path.read_bytes() for path in files
        }

    monkeypatch.setattr("bregma.commands.mask.run_mask", run_fake_mask)
    monkeypatch.setattr("bregma.commands.bids.read_labels", lambda *_, **__: None)
    monkeypatch.setattr("bregma.commands.bids.draw_thumbnails", lambda *_: None)
    output_directory, dilation = tmp_path / "out", 4 if resumed_with == "the new settings" else 0
    run_and_read_outputs(output_directory, 0)
    states = capture_directory_states(
        lambda: run_and_read_outputs(output_directory, 4), output_directory, tmp_path, monkeypatch
    )
    assert len(states) > 20
    expected = run_and_read_outputs(tmp_path / "undisturbed", dilation)
    assert f"Dilated by {dilation}.0.".encode() in expected[1]["sub-02.html"]
    assert [
        state.name for state in states if run_and_read_outputs(state, dilation) != expected
    ] == []


def test_bids_on_cluster_survives_killed_worker_and_run(serial_cohort, tmp_path):
    options = ["--t1-masks", serial_cohort / "masks"]
    with start_dask_cluster(tmp_path) as cluster:
        status = run_with_failures(
            serial_cohort / "raw", tmp_path / "out", *cluster, options, kill_at=(1, 3)
        )
    assert status == 2
    assert read_derivatives(tmp_path / "out") == read_derivatives(serial_cohort / "out")
    assert len(list((tmp_path / "out").glob("sub-*.html"))) == 6
    assert not list((tmp_path / "out").rglob(".*.staging"))


def test_map_as_completed_returns_results_and_errors():
    environment = dict(os.environ)
    results = dict(map_as_completed(math.sqrt, [4, -1, 9], Workers(2)))
    assert (results[0], type(results[1]), results[2]) == (2, ValueError, 3)
    assert dict(os.environ) == environment
