"""A reconstruction stored without loss, as a gzipped NumPy archive that holds no pickle."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip

from bregma.cortex.defects import Defects
from bregma.cortex.hemisphere import Hemisphere
from bregma.cortex.image_quality import ImageQuality
from bregma.cortex.reconstruction import Cortex
from bregma.cortex.scan_quality import ScanQuality
from bregma.cortex.surface_quality import SurfaceQuality
from bregma.errors import InputError
from bregma.geometry import Affine, Grid, Mesh, Volume, Warp
from bregma.geometry.grid import NiftiForms
from bregma.io.files import wrap_read_errors, write_atomically
from bregma.io.provenance import format_record, parse_records
from bregma.preprocessing.brain_preparation import Brain
from bregma.preprocessing.tissue_segmentation import classify_tissue
from bregma.provenance import HasProvenance, Provenance
from bregma.verdict import Verdict

# Raise the version when a stored class changes its fields.
_FORMAT = {"format": "bregma-reconstruction", "format_version": 1}
_MAX_ARCHIVE_BYTES = 400_000_000  # An adult's is about a tenth of this.
_GEOMETRY_CLASSES = (Affine, Grid, Mesh, NiftiForms, Volume, Warp)
_CORTEX_CLASSES = (Brain, Defects, Hemisphere, ImageQuality, ScanQuality, SurfaceQuality, Verdict)
_STORED_CLASSES = {cls.__name__: cls for cls in (*_GEOMETRY_CLASSES, *_CORTEX_CLASSES)}


@dataclass(frozen=True)
class StoredReconstruction:
    """A reconstruction, with the grid of its T1 and the age in years from the T1's source."""

    cortex: Cortex
    t1_grid: Grid
    age: float | None


def write_reconstruction(stored: StoredReconstruction, path: Path, provenance: Provenance) -> None:
    """Write everything except `Cortex.tissue`, which is a function of `Cortex.brain`.

    The items that are read back have `provenance`, with the status of `Cortex.verdict`.
    """
    arrays: dict[str, Any] = {}
    contents = {
        "cortex": {
            field.name: _encode_value(getattr(stored.cortex, field.name), arrays)
            for field in fields(Cortex)
            if field.name != "tissue"
        },
        "t1_grid": _encode_value(stored.t1_grid, arrays),
        "age": stored.age,
        "provenance": format_record(replace(provenance, status=stored.cortex.verdict.status)),
    }
    archive = BytesIO()
    np.savez(archive, header=np.array(json.dumps(_FORMAT | contents)), **arrays)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(igzip.compress(archive.getbuffer(), 1, mtime=0))


def read_reconstruction(path: Path) -> StoredReconstruction:
    """Read a file that `write_reconstruction` wrote, and classify the tissue again."""
    with wrap_read_errors(path, "a reconstruction"):
        with igzip.open(path) as stream:
            archive = stream.read(_MAX_ARCHIVE_BYTES)
            if stream.read(1):
                raise InputError(f"expected at most {_MAX_ARCHIVE_BYTES} bytes when decompressed")
        arrays = _read_arrays(archive)
        header = json.loads(arrays["header"].item())
        if (received := {key: header[key] for key in _FORMAT}) != _FORMAT:
            raise InputError(f"expected {_FORMAT}, received {received}. Reconstruct it again")
        decode = partial(_decode_value, arrays, parse_records(header["provenance"]))
        values = {name: decode(item) for name, item in header["cortex"].items()}
        _validate_shapes(values["brain"], values["hemispheres"])
        cortex = Cortex(tissue=classify_tissue(values["brain"]), **values)
        return StoredReconstruction(cortex, decode(header["t1_grid"]), header["age"])


def _read_arrays(archive: bytes) -> dict[str, Any]:
    """Return the arrays of an uncompressed NumPy archive."""
    with np.load(BytesIO(archive)) as stored:
        if sum(member.file_size for member in stored.zip.infolist()) > len(archive):
            raise InputError("expected an archive whose members are not compressed")
        return dict(stored)


def _validate_shapes(brain: Brain, hemispheres: list[Hemisphere]) -> None:
    """Raise InputError unless arrays that kernels index together have matching shapes."""
    for volume in (brain.mask, brain.excluded or brain.mask):
        if not volume.grid.matches(brain.image.grid):
            raise InputError("expected the brain's masks on the grid of its image")
    for hemisphere in hemispheres:
        for name, value in vars(hemisphere).items():
            rows = value.vertices if isinstance(value, Mesh) else value
            if name != "side" and len(rows) != len(hemisphere.white.vertices):
                raise InputError(
                    f"expected {len(hemisphere.white.vertices)} vertices in "
                    f"{hemisphere.side}.{name}, received {len(rows)}"
                )


def _encode_value(value: Any, arrays: dict[str, Any]) -> Any:
    """Return `value` in JSON's types, with a reference to each array that is added to `arrays`."""
    if isinstance(value, np.ndarray | np.generic):
        arrays[key := str(len(arrays))] = value
        return {"array": key}
    if isinstance(value, list | tuple):
        items = [_encode_value(item, arrays) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if is_dataclass(value):
        if (name := type(value).__name__) not in _STORED_CLASSES:
            raise TypeError(f"expected a class in _STORED_CLASSES, received {name}")
        values = {
            field.name: _encode_value(getattr(value, field.name), arrays)
            for field in fields(value)
            if field.init and field.name != "provenance"
        }
        return {"class": name, "fields": values}
    return value


def _decode_value(arrays: Mapping[str, Any], provenance: Provenance, encoded: Any) -> Any:
    decode = partial(_decode_value, arrays, provenance)
    match encoded:
        case {"array": key}:
            return arrays[key][()]
        case {"tuple": items}:
            return tuple(decode(items))
        case {"class": name, "fields": values}:
            value = _STORED_CLASSES[name](**{key: decode(item) for key, item in values.items()})
            if isinstance(value, HasProvenance):
                return value.inherit_provenance(provenance)
            return value
        case list():
            return [decode(item) for item in encoded]
    return encoded
