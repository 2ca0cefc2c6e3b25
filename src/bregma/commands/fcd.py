"""`bregma fcd`: compute feature maps and ranked dysplasia candidates from a T1."""

from dataclasses import asdict, fields
from functools import partial
from pathlib import Path

import numpy as np

from bregma.cortex.reconstruction_file import StoredReconstruction
from bregma.datasets.ages import MAX_AGE_YEARS, read_age
from bregma.errors import InputError
from bregma.execution.deferred_volumes import save_deferred_volume
from bregma.execution.export_policy import NO_EXPORT, DicomOptions
from bregma.execution.reconstruction_results import (
    find_reconstruction,
    load_reconstruction,
    save_reconstruction,
)
from bregma.execution.reports import bind_report
from bregma.execution.run_context import RunContext, open_run
from bregma.fcd.classifier_file import read_classifier
from bregma.fcd.clusters import Cluster
from bregma.fcd.norms import Norms
from bregma.fcd.norms_file import DEFAULT_NORMS, read_norms
from bregma.geometry import Grid, Volume, resample, resample_labels
from bregma.io.summary import Summary
from bregma.io.tables import write_table
from bregma.types import Method
from bregma.workflows.fcd import DysplasiaDetection, detect_dysplasia

_MAP_STEPS_PER_UNIT = 256  # Quantised maps compress several times better.


def run_fcd(
    t1: Path,
    out: Path,
    *,
    flair: Path | None = None,
    norms: Path | None = None,
    weights: Path | None = None,
    age: float | None = None,
    method: Method = "inflation",
    dicom: DicomOptions = NO_EXPORT,
    report: bool = True,
) -> Summary:
    """Compare a patient's cortex with norms, which by default are Bregma's own.

    `t1` is a scan, or the result directory of `cortex` or `fcd`, whose reconstruction is reused.
    Without `age`, it is read from the T1's DICOM header or BIDS dataset.
    """
    if age is not None and not 0 <= age < MAX_AGE_YEARS:
        raise InputError(f"expected an age in years, received {age}")
    control_norms = read_norms(norms or DEFAULT_NORMS)
    classifier = read_classifier(weights) if weights else None
    reconstruction_path = find_reconstruction(t1)
    stored = load_reconstruction(reconstruction_path) if reconstruction_path else None
    source_age = stored.age if stored else read_age(t1)
    age = source_age if age is None else age
    inputs = {"cortex": reconstruction_path} if stored else {"t1": t1}
    with open_run(
        "fcd",
        out,
        inputs={**inputs, "flair": flair, "norms": norms or DEFAULT_NORMS, "weights": weights},
        settings={"age": age, "method": method},
        dicom=dicom,
    ) as run:
        if stored:
            run.add_image("cortex", stored.cortex.brain.image)
        roles = [role for role, is_read in (("t1", not stored), ("flair", flair)) if is_read]
        images = dict(zip(roles, run.read_images(*roles), strict=True))
        grid = stored.t1_grid if stored else images["t1"].grid
        result = detect_dysplasia(
            stored.cortex if stored else images["t1"],
            control_norms,
            flair=images.get("flair"),
            age=age,
            method=method,
            weights=classifier,
        )
        return commit_detection(
            run, result, grid, images.get("flair"), source_age, control_norms, method, report=report
        )


def commit_detection(
    run: RunContext,
    result: DysplasiaDetection,
    grid: Grid,
    flair: Volume | None,
    source_age: float | None,
    control_norms: Norms,
    method: Method,
    *,
    report: bool,
) -> Summary:
    """Add the files of `result` to `run` on the T1's `grid`, and commit it."""
    save_reconstruction(run, StoredReconstruction(result.cortex, grid, source_age))
    _save_scores(run, result, grid)
    marked_count = sum(cluster.marked for cluster in result.clusters)
    _save_clusters(run, result, grid, marked_count)
    registered_flair = None
    if flair is not None and result.to_flair is not None:
        registered_flair = resample(flair, result.to_flair, onto=grid)
        run.save("flair_registered.nii.gz", registered_flair)
        run.save("flair_transform.mat", result.to_flair)

    renderer = bind_report(
        "bregma.report.fcd:render_fcd_page",
        result.cortex,
        result.clusters,
        result.ranks,
        result.maps,
        result.vertex_scores,
        registered_flair,
        enabled=report,
    )
    measures = {
        "marked": marked_count,
        "threshold": result.threshold,
        "clusters": result.clusters,
        "norms": {
            "controls": sum(not source["set_aside"] for source in control_norms.sources),
            "calibrating": len(control_norms.control_strengths[method]),
            "ages": control_norms.ages,
        },
        "cortex": result.cortex.summarise_measures(),
    }
    return run.commit(result.verdict, measures, renderer)


def _save_scores(run: RunContext, result: DysplasiaDetection, grid: Grid) -> None:
    # Most of a head's grid lies outside the brain's, on which all maps are.
    box = grid.find_enclosing_box(result.ranks.grid.corners, grid.spacing)

    def resample_map(image: Volume) -> Volume:
        resampled = resample(image, onto=grid.crop_to_box(box))
        data = np.zeros(grid.shape, np.float32)
        data[box] = np.round(resampled.data * _MAP_STEPS_PER_UNIT) / _MAP_STEPS_PER_UNIT
        return Volume(data, grid, provenance=resampled.provenance)

    for name, image in result.maps.items():
        save_deferred_volume(run, f"{name}.nii.gz", grid, partial(resample_map, image))
    for name, sides in result.vertex_scores.items():
        for hemisphere, values in zip(result.cortex.hemispheres, sides, strict=True):
            run.save(f"{hemisphere.side}.{name}.shape.gii", values)


def _save_clusters(
    run: RunContext, result: DysplasiaDetection, grid: Grid, marked_count: int
) -> None:
    ranks = resample_labels(result.ranks, onto=grid)
    run.save("candidates.nii.gz", ranks)
    run.save("clusters.nii.gz", ranks.with_data(ranks.data * (ranks.data <= marked_count)))
    # The columns label, r, a and s make the table a point file that declares its axes.
    rows = [
        asdict(cluster)
        | {"label": f"{cluster.rank} {cluster.side} {cluster.region}"}
        | dict(zip("ras", cluster.centre, strict=True))
        for cluster in result.clusters
    ]
    columns = [*(field.name for field in fields(Cluster)), "label", *"ras"]
    run.save_with_writer("clusters.tsv", lambda path: write_table(rows, path, columns=columns))
