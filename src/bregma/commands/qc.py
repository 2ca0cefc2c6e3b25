"""`bregma qc`: describe and compare the brain masks of one image."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bregma.compute import parallel_map
from bregma.errors import InputError
from bregma.execution.reports import bind_report
from bregma.execution.run_context import RunContext, open_run
from bregma.geometry import Volume
from bregma.io.dicom.paths import format_display_path
from bregma.io.files import AnyPath
from bregma.io.redaction import replace_names
from bregma.io.summary import Summary
from bregma.io.transforms import read_transform
from bregma.measure.nmi import compute_controlled_nmi
from bregma.progress import track_stage
from bregma.types import TransformFormat
from bregma.workflows.qc import MaskQuality, inspect_masks

MAX_MASK_COUNT = 12


def run_qc(
    image: AnyPath,
    masks: Sequence[AnyPath],
    out: AnyPath,
    *,
    moving: AnyPath | None = None,
    transforms: Sequence[AnyPath] = (),
    transform_format: TransformFormat | None = None,
    report: bool = True,
) -> Summary:
    """Run E-QC. With `moving` and transforms from the image to it, add their controlled NMI."""
    if not 1 <= len(masks) <= MAX_MASK_COUNT:
        raise InputError(f"expected 1 to {MAX_MASK_COUNT} masks, received {len(masks)}")
    if bool(transforms) != (moving is not None):
        raise InputError("controlled NMI needs `moving`, and `transforms` once for each method")
    mask_inputs = {f"mask_{number}": path for number, path in enumerate(masks, 1)}
    inputs = {"image": image, **mask_inputs, "moving": moving}
    transform_inputs = {f"transform_{number}": path for number, path in enumerate(transforms, 1)}
    with open_run("qc", out, inputs=inputs | transform_inputs, settings={}) as run:
        (scan,) = run.read_images("image")
        with track_stage("Reading"):
            labels = parallel_map(run.read_labels, mask_inputs)
        masks_by_name = dict(
            zip(shorten_paths(masks), (label_map.as_mask() for label_map in labels), strict=True)
        )
        nmi = _compare_transforms(run, scan, transforms, transform_format) if transforms else {}
        quality = inspect_masks(scan, masks_by_name)
        return commit_mask_quality(run, quality, scan, masks_by_name, nmi, report=report)


def commit_mask_quality(
    run: RunContext,
    quality: MaskQuality,
    scan: Volume,
    masks: Mapping[str, Volume],
    nmi: Mapping[str, Any],
    *,
    report: bool,
) -> Summary:
    """Commit `run`, whose inputs mask_1, mask_2 and so on are `masks`, with any controlled NMI."""
    mask_roles = {name: f"mask_{number}" for number, name in enumerate(masks, 1)}
    renderer = bind_report(_render_report, scan, masks, mask_roles, enabled=report)
    return run.commit(quality.verdict, {**quality.to_records(), **nmi}, renderer)


def _render_report(
    summary: Summary,
    scan: Volume,
    masks: Mapping[str, Volume],
    mask_roles: Mapping[str, str],
) -> str:
    """Render the report with roles in place of file names, which may identify a patient."""
    from bregma.report.masks import render_qc_page

    redacted = {key: replace_names(summary[key], mask_roles) for key in ("reasons", "measures")}
    scores = redacted["measures"].get("controlled_nmi", ())
    for number, score in enumerate(scores, 1):
        score["transform"] = f"transform_{number}"
    return render_qc_page(
        summary | redacted, scan, {mask_roles[name]: masks[name] for name in masks}
    )


def shorten_paths(paths: Sequence[AnyPath]) -> list[str]:
    """Return the shortest path suffixes that are unique, or else numbered file names."""
    parts = [Path(format_display_path(path)).parts for path in paths]
    for length in range(1, max(map(len, parts)) + 1):
        names = [str(Path(*path_parts[-length:])) for path_parts in parts]
        if len(set(names)) == len(names):
            return names
    return [f"{path_parts[-1]} ({number})" for number, path_parts in enumerate(parts, 1)]


def _compare_transforms(
    run: RunContext, fixed: Volume, paths: Sequence[AnyPath], format: TransformFormat | None
) -> dict[str, Any]:
    (moving,) = run.read_images("moving")
    transforms = [
        read_transform(path, fixed=fixed.grid, moving=moving.grid, format=format) for path in paths
    ]
    with track_stage("Comparing the transforms"):
        comparison = compute_controlled_nmi(fixed, moving, transforms)
    scores = comparison.nmi or (None,) * len(paths)
    shared_fields = {
        "voxels": comparison.voxels,
        "bins": comparison.bins,
        "unavailable": comparison.unavailable,
    }
    return {
        "controlled_nmi": [
            {"transform": name, "nmi": score, **shared_fields}
            for name, score in zip(shorten_paths(paths), scores, strict=True)
        ]
    }
