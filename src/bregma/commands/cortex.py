"""`bregma cortex`: compute tissue maps and registered cortical surfaces from a T1."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from bregma.cortex.atlas_file import find_atlas_files, read_atlas
from bregma.cortex.parcellation import Parcellation
from bregma.cortex.reconstruction import Cortex
from bregma.cortex.reconstruction_file import StoredReconstruction
from bregma.cortex.surface_files import find_surfaces, read_surfaces
from bregma.datasets.ages import read_age
from bregma.execution.cortex_outputs import save_cortex_outputs
from bregma.execution.deferred_volumes import save_deferred_volume
from bregma.execution.reconstruction_results import save_reconstruction
from bregma.execution.reports import bind_report
from bregma.execution.run_context import RunContext, open_run
from bregma.geometry import Grid, Volume, resample, resample_labels
from bregma.io.summary import Summary
from bregma.progress import track_stage
from bregma.workflows.cortex import reconstruct_cortex


def run_cortex(
    t1: Path,
    out: Path,
    *,
    surfaces: Path | None = None,
    brain_mask: Path | None = None,
    exclude: Path | None = None,
    atlas: Sequence[Path] = (),
    freesurfer: bool = False,
    report: bool = True,
) -> Summary:
    """Reconstruct the cortex, or with `surfaces` register those that another program made."""
    surface_files = find_surfaces(surfaces) if surfaces else {}
    atlas_files = (
        {f"{side_name}.atlas": path for side_name, path in find_atlas_files(*atlas).items()}
        if atlas
        else {}
    )
    with open_run(
        "cortex",
        out,
        inputs={
            "t1": t1,
            "brain_mask": brain_mask,
            "exclude": exclude,
            **surface_files,
            **atlas_files,
        },
        settings={"surfaces": surfaces, "freesurfer": freesurfer},
    ) as run:
        (scan,) = run.read_images("t1")
        imported_surfaces = read_surfaces(surface_files, scan) if surface_files else None
        for side, meshes in (imported_surfaces or {}).items():
            run.inherit_from(f"{side} surfaces", *meshes)
        result = reconstruct_cortex(
            scan,
            imported_surfaces,
            brain_mask=run.read_mask("brain_mask"),
            exclude=run.read_mask("exclude"),
        )
        regions = result.parcellate(read_atlas(*atlas)) if atlas else None
        return commit_cortex(
            run, result, scan, read_age(t1), regions, freesurfer=freesurfer, report=report
        )


def commit_cortex(
    run: RunContext,
    result: Cortex,
    scan: Volume,
    age: float | None,
    regions: Sequence[Parcellation] | None = None,
    *,
    freesurfer: bool = False,
    report: bool,
) -> Summary:
    """Add the files of `result` to `run`, and commit it. `regions` are those of another atlas."""
    if result.hemispheres:
        with track_stage("Measuring regions"):
            save_cortex_outputs(run, result, scan, custom_regions=regions, freesurfer=freesurfer)
    _save_volumes(run, result, scan.grid)
    save_reconstruction(run, StoredReconstruction(result, scan.grid, age))
    renderer = bind_report(
        "bregma.report.cortex:render_cortex_page", result, regions, enabled=report
    )
    return run.commit(result.verdict, result.summarise_measures(), renderer)


def _save_volumes(run: RunContext, result: Cortex, grid: Grid) -> None:
    tissue = result.tissue
    run.save("mask.nii.gz", resample_labels(tissue.mask, onto=grid))
    if result.scan.is_t1:
        maps = {"tissue": tissue.clipped, **result.tissue_fractions}
        for name, image in maps.items():
            save_deferred_volume(run, f"{name}.nii.gz", grid, partial(resample, image, onto=grid))
        regions = tissue.regions.with_data(tissue.regions.data * tissue.mask.data)
        run.save("regions.nii.gz", resample_labels(regions, onto=grid))
