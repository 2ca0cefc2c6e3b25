"""4D NIfTI and MGH series, read and written one volume at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from bregma.errors import InputError
from bregma.geometry import Volume
from bregma.io import mgh, nifti, voxels
from bregma.io.fields import is_field
from bregma.io.files import create_suffix_error, has_suffix, wrap_read_errors, write_atomically
from bregma.io.images import mark_missing_voxels
from bregma.io.provenance import add_summary_verdict, mark_description

MAX_VOLUME_COUNT = 32_767  # The largest size in a NIfTI-1 header.
_MGH_SUFFIXES = (".mgz", ".mgh")


@dataclass(frozen=True)
class Series:
    """A 4D file, and its first volume that isn't constant, which represents it in checks."""

    path: Path
    time_axis: voxels.TimeAxis
    representative: Volume

    def read_volumes(self) -> Iterator[Volume]:
        """Yield each volume, with the provenance of `representative`."""
        with wrap_read_errors(self.path, "a 4D series"):
            for volume in _read_volumes(self.path):
                yield volume.inherit_provenance(self.representative.provenance)


def open_series(path: Path) -> Series | None:
    """Return the series at `path`, or None if it is not a 4D NIfTI or MGH file."""
    is_mgh = has_suffix(path, _MGH_SUFFIXES)
    is_nifti = has_suffix(path, nifti.SUFFIXES + nifti.PAIR_SUFFIXES)
    if not (is_mgh or is_nifti) or not path.is_file() or is_field(path):
        return None
    with wrap_read_errors(path, "an image"):
        if (time_axis := (mgh if is_mgh else nifti).read_time_axis(path)) is None:
            return None
        if time_axis.volume_count > MAX_VOLUME_COUNT:
            raise InputError(
                f"declares {time_axis.volume_count:,} volumes; the limit is {MAX_VOLUME_COUNT:,}"
            )
        for volume in _read_volumes(path):
            if np.fmin.reduce(volume.data, None) < np.fmax.reduce(volume.data, None):
                provenance = add_summary_verdict(volume.provenance, path)
                return Series(path, time_axis, replace(volume, provenance=provenance))
        raise InputError("every volume of the series is constant")


def write_series(volumes: Iterable[Volume], source: Series, path: Path) -> None:
    """Write `volumes`, derived from those of `source`, atomically as a 4D NIfTI."""
    with write_atomically(path) as temporary_path:
        if not has_suffix(path, nifti.SUFFIXES):
            raise create_suffix_error(nifti.SUFFIXES)
        first = next(remaining := iter(volumes))
        # The type must also hold the later volumes, whose ranges are not yet known.
        dtype = np.promote_types(source.representative.data.dtype, first.data.dtype)
        dtype = np.dtype(np.float64) if dtype.itemsize == 8 else dtype
        blocks = (volume.data for volume in chain([first], remaining))
        description = mark_description("", first.provenance)
        nifti.write_series(first, blocks, dtype, source.time_axis, temporary_path, description)


def _read_volumes(path: Path) -> Iterator[Volume]:
    for volume in (mgh if has_suffix(path, _MGH_SUFFIXES) else nifti).read_volumes(path):
        yield mark_missing_voxels(volume) if np.isinf(volume.data).any() else volume
