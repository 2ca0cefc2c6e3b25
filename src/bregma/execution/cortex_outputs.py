"""Save the outputs of `bregma cortex` that derive from the surfaces, such as regional tables."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from bregma.compute import run_concurrently
from bregma.cortex.freesurfer_subject import build_subject_writers
from bregma.cortex.label_files import write_surface_labels
from bregma.cortex.parcellation import Parcellation
from bregma.cortex.reconstruction import Cortex
from bregma.cortex.regional_stats import RegionStats, StructureStats
from bregma.cortex.surfaces import SIDES
from bregma.execution.run_context import RunContext
from bregma.geometry import Volume
from bregma.io.tables import write_table


def save_cortex_outputs(
    run: RunContext,
    cortex: Cortex,
    t1: Volume,
    *,
    custom_regions: Sequence[Parcellation] | None,
    freesurfer: bool,
) -> None:
    """Save the parcellations, tables and derived surfaces, and optionally a FreeSurfer subject.

    `custom_regions` replaces Desikan-Killiany in cortex_stats.tsv.
    """
    # Several outputs need each of these cached properties, so they are computed first.
    run_concurrently(
        lambda: cortex.segmentation,
        lambda: cortex.parcellations,
        lambda: cortex.inflated_surfaces,
    )
    aparc_aseg, region_stats, structure_stats, resampled = run_concurrently(
        lambda: cortex.build_aparc_aseg(t1.grid),
        lambda: cortex.compute_region_stats(custom_regions),
        cortex.compute_structure_stats,
        cortex.resample_to_fsaverage5,
    )
    _save_labels(run, "aparc", cortex, cortex.parcellations)
    _save_table(run, "cortex_stats.tsv", region_stats)
    if custom_regions:
        _save_labels(run, "atlas", cortex, custom_regions)
        _save_table(run, "aparc_stats.tsv", cortex.compute_region_stats())
    run.save("aparc+aseg.nii.gz", aparc_aseg)
    _save_table(run, "volume_stats.tsv", structure_stats)
    for index, side in enumerate(SIDES):
        run.save(f"{side}.midthickness.surf.gii", cortex.midthickness_surfaces[index])
        run.save(f"{side}.inflated.surf.gii", cortex.inflated_surfaces[index])
        for name, values in resampled[index].items():
            run.save(f"fsaverage5/{side}.{name}.shape.gii", values)
    if freesurfer:
        for name, write in build_subject_writers(cortex, t1).items():
            run.save_with_provenance(f"freesurfer/{name}", write)


def _save_labels(
    run: RunContext, name: str, cortex: Cortex, parcellations: Sequence[Parcellation]
) -> None:
    for hemisphere, parcellation in zip(cortex.hemispheres, parcellations, strict=True):
        write = partial(write_surface_labels, parcellation, hemisphere.side)
        run.save_with_provenance(f"{hemisphere.side}.{name}.label.gii", write)


def _save_table(run: RunContext, name: str, rows: Sequence[RegionStats | StructureStats]) -> None:
    def write(path: Path) -> None:
        write_table(map(asdict, rows), path)

    run.save_with_writer(name, write)
