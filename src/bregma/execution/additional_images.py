"""Resample additional images and label maps with the transform of the moving scan."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bregma.errors import InputError
from bregma.execution.run_context import RunContext
from bregma.geometry import Grid, Interpolation, Transform, Volume
from bregma.io.dicom.paths import get_series_name, is_dicom
from bregma.io.series import Series, open_series, write_series
from bregma.provenance import Provenance
from bregma.workflows.apply import (
    apply_transform,
    choose_interpolation,
    is_blank,
    transform_volumes,
)

_INTERPOLATION_BY_PREFIX: dict[str, Interpolation] = {"labels:": "label", "image:": "linear"}


class AdditionalImage(NamedTuple):
    """An image to resample with the moving scan."""

    volume: Volume
    interpolation: Interpolation
    series: Series | None = None  # If set, `volume` is its representative.


def name_additional_inputs(paths: Sequence[Path]) -> dict[str, Path]:
    """Map each output name, such as also/tumour, to its input path. Duplicates get a number."""
    paths_by_name: dict[str, Path] = {}
    for number, (path, _) in enumerate(map(_split_prefix, paths), 1):
        stem = Path(path.name.removesuffix(".GZ").removesuffix(".gz")).stem
        name = f"also/{get_series_name(path) if is_dicom(path) else stem}"
        while name.lower() in map(str.lower, paths_by_name):  # Some file systems ignore case.
            name = f"{name}_{number}"
        paths_by_name[name] = path
    return paths_by_name


def read_additional_images(run: RunContext, paths: Sequence[Path]) -> dict[str, AdditionalImage]:
    """Read the images before registration, so that an invalid or ambiguous one fails early."""
    series_by_name = {
        name: open_series(path) for name, path in name_additional_inputs(paths).items()
    }
    names, images = [name for name, series in series_by_name.items() if not series], {}
    volumes = iter(run.read_images(*names, inherit=False) if names else [])
    for (name, series), argument in zip(series_by_name.items(), paths, strict=True):
        path, explicit_interpolation = _split_prefix(argument)
        volume = (
            run.add_image(name, series.representative, inherit=False) if series else next(volumes)
        )
        if (interpolation := explicit_interpolation or choose_interpolation(volume)) is None:
            raise InputError(
                f"{path}: its values may be labels or intensities. "
                f"Give it in `also` as labels:{path} or as image:{path}"
            )
        images[name] = AdditionalImage(volume, interpolation, series)
    return images


def save_additional_images(
    run: RunContext,
    images: dict[str, AdditionalImage],
    transform: Transform,
    onto: Grid,
    prefix_directory: str = "",
) -> None:
    """Resample each image once onto the grid `onto`, and add it to the result of `run`."""
    for name, (volume, interpolation, series) in images.items():
        resampled = apply_transform(
            transform, volume, onto=onto, interpolation=interpolation, antialias=False
        )
        if is_blank(resampled, volume):
            run.add_note(
                f"{name}: it lies outside the output grid, so its resampled file is empty."
            )
        if series:
            write = partial(_write_resampled_series, series, transform, onto, interpolation)
            run.save_with_provenance(f"{prefix_directory}{name}.nii.gz", write)
        else:
            run.save(f"{prefix_directory}{name}.nii.gz", resampled)


def _write_resampled_series(
    series: Series,
    transform: Transform,
    onto: Grid,
    interpolation: Interpolation,
    path: Path,
    provenance: Provenance,
) -> None:
    volumes = (volume.inherit_provenance(provenance) for volume in series.read_volumes())
    write_series(transform_volumes(transform, volumes, onto, interpolation, False), series, path)


def _split_prefix(argument: Path) -> tuple[Path, Interpolation | None]:
    """Split a `labels:` or `image:` prefix from a path, unless a file has the prefixed name."""
    for prefix, interpolation in _INTERPOLATION_BY_PREFIX.items():
        if str(argument).startswith(prefix) and not Path(argument).exists():
            return Path(str(argument).removeprefix(prefix)).expanduser(), interpolation
    return Path(argument), None
