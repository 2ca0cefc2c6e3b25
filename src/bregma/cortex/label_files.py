"""Labels on a surface's vertices, as GIFTI or as a FreeSurfer annotation."""

import re
import struct
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path

import numpy as np
from nibabel.freesurfer import io as freesurfer
from nibabel.gifti import gifti

from bregma.compute import Array
from bregma.cortex.parcellation import UNLABELLED, CorticalRegion, Parcellation
from bregma.cortex.surfaces import SIDES
from bregma.errors import InputError
from bregma.io.files import (
    AnyPath,
    create_suffix_error,
    has_suffix,
    wrap_read_errors,
    write_atomically,
)
from bregma.io.meshes import GIFTI_STRUCTURES, format_gifti_metadata, parse_gifti
from bregma.io.voxels import open_decompressed
from bregma.provenance import NO_PROVENANCE, Provenance
from bregma.types import Side

MAX_LABEL_FILE_BYTES = 20_000_000

_MAX_KEY = 2**30
_BACKGROUND_COLOUR = (25, 5, 25)
_BACKGROUND_NAME = re.compile(
    r"(?i)^(?:[lr]h?[_.-])?(?:unknown|unlabell?ed|none|\?+|background|corpus.?callosum)(?:-[lr]h)?$"
    r"|medial.?wall"
)


def read_surface_labels(path: AnyPath) -> tuple[Parcellation, Side | None]:
    """Return the labels of an .annot or .label.gii file, and the hemisphere that it declares.

    Unused table entries are dropped, and the medial wall becomes unlabelled.
    """
    with wrap_read_errors(path, "surface labels"):
        if not has_suffix(path, (".annot", ".gii", ".gii.gz")):
            raise create_suffix_error((".annot", ".label.gii"))
        with open_decompressed(Path(path)) as stream:
            contents = stream.read(MAX_LABEL_FILE_BYTES + 1)
        if len(contents) > MAX_LABEL_FILE_BYTES:
            raise InputError(f"the file exceeds the limit of {MAX_LABEL_FILE_BYTES:,} bytes")
        if has_suffix(path, [".annot"]):
            return _build_parcellation(*_parse_annotation(contents)), None
        labels, table, side = _parse_gifti_labels(contents)
        return _build_parcellation(labels, table), side


def write_surface_labels(
    parcellation: Parcellation, side: Side, path: AnyPath, provenance: Provenance = NO_PROVENANCE
) -> None:
    """Write a .label.gii or .annot file atomically."""
    table = {UNLABELLED: CorticalRegion("unknown", _BACKGROUND_COLOUR), **parcellation.regions}
    with write_atomically(path) as temporary_path:
        if temporary_path.suffix == ".annot":
            _write_annotation(parcellation.labels, table, temporary_path)
            return
        if temporary_path.suffix != ".gii":
            raise create_suffix_error((".annot", ".label.gii"))
        label_table = gifti.GiftiLabelTable()
        for key, region in table.items():
            red, green, blue = (channel / 255 for channel in region.colour)
            label_table.labels.append(gifti.GiftiLabel(key, red, green, blue, float(key > 0)))
            label_table.labels[-1].label = region.name
        image = gifti.GiftiImage(
            darrays=[gifti.GiftiDataArray(parcellation.labels.astype(np.int32), "label")],
            labeltable=label_table,
            meta=gifti.GiftiMetaData(
                format_gifti_metadata(provenance), AnatomicalStructurePrimary=GIFTI_STRUCTURES[side]
            ),
        )
        temporary_path.write_bytes(image.to_bytes())


def _write_annotation(labels: Array, table: Mapping[int, CorticalRegion], path: Path) -> None:
    """Write an annotation. It identifies regions by colour, so equal colours are made distinct."""
    names, codes = [], dict[int, None]()
    for key in range(max(table) + 1):
        # FreeSurfer's own aparc has this name at the one key that the atlas leaves unused.
        region = table.get(key, CorticalRegion("corpuscallosum", (120, 70, 50)))
        code = int.from_bytes(region.colour, "little")
        while code in codes or code == 0:
            code = (code + 1) % 2**24
        names.append(region.name)
        codes[code] = None
    colours = np.array([list(code.to_bytes(4, "little")) for code in codes])
    freesurfer.write_annot(path, labels, colours, names)


def _parse_annotation(contents: bytes) -> tuple[Array, dict[int, CorticalRegion]]:
    """Parse an annotation; nibabel trusts its counts, and misnames regions after a table gap."""
    stream = BytesIO(contents)

    def read_integer() -> int:
        return int(struct.unpack(">i", stream.read(4))[0])

    def read_array(item_bytes: int) -> bytes:
        byte_count, remaining = read_integer() * item_bytes, len(contents) - stream.tell()
        if not 0 <= byte_count <= remaining:
            raise InputError(f"a field declares {byte_count} bytes, but {remaining} remain")
        return stream.read(byte_count)

    indices, codes = np.frombuffer(read_array(8), ">i4").reshape(-1, 2).T
    order = indices.argsort()
    if not np.array_equal(indices[order], np.arange(len(indices))):
        raise InputError("expected each vertex index exactly once")
    if stream.read(4) != struct.pack(">i", 1):
        raise InputError("the annotation has no colour table")
    entry_count = version = read_integer()
    if version == -2:
        read_integer()
    elif version <= 0:
        raise InputError(f"expected a colour table of version 1 or 2, received {-version}")
    read_array(1)
    if version == -2:
        entry_count = read_integer()
    table, keys_by_code = {}, dict[int, int]()
    for index in range(entry_count):
        key = read_integer() if version == -2 else index
        name = read_array(1).partition(b"\0")[0].decode("utf-8", "replace").strip()
        red, green, blue, _ = (read_integer() % 256 for _ in range(4))
        table[key] = CorticalRegion(name, (red, green, blue))
        keys_by_code.setdefault(red | green << 8 | blue << 16, key)
    used_codes, inverse = np.unique(codes[order], return_inverse=True)
    return np.array([keys_by_code.get(code, -1) for code in used_codes.tolist()])[inverse], table


def _parse_gifti_labels(contents: bytes) -> tuple[Array, dict[int, CorticalRegion], Side | None]:
    image = parse_gifti(contents)
    if len(image.darrays) != 1 or image.darrays[0].data.squeeze().ndim != 1:
        raise InputError(f"expected one 1D array of labels, received {len(image.darrays)} arrays")
    table = {}
    for entry in image.labeltable.labels:
        red, green, blue = (
            round(255 * min(max(0.5 if channel is None else channel, 0), 1))
            for channel in entry.rgba[:3]
        )
        table[entry.key] = CorticalRegion(getattr(entry, "label", ""), (red, green, blue))
    structure = {**image.darrays[0].meta, **image.meta}.get("AnatomicalStructurePrimary")
    side = next((side for side in SIDES if GIFTI_STRUCTURES[side] == structure), None)
    return image.darrays[0].data.ravel(), table, side


def _build_parcellation(labels: Array, table: Mapping[int, CorticalRegion]) -> Parcellation:
    keys, inverse = np.unique(labels, return_inverse=True)
    if not (np.abs(keys.astype(float)) < _MAX_KEY).all() or (keys % 1).any():
        raise InputError(f"expected integer labels below {_MAX_KEY}, received other values")
    keys, regions = keys.astype(np.int32), {}
    for index, key in enumerate(keys.tolist()):
        region = table.get(key)
        if not (region and region.name) and key > 0:
            red, green, blue = (64 + key * factor % 192 for factor in (53, 101, 151))
            region = CorticalRegion(f"label_{key}", (red, green, blue))
        if not (region and region.name) or key < 0 or _BACKGROUND_NAME.search(region.name):
            keys[index] = UNLABELLED
        else:
            keys[index] = key or keys[-1] + 1
            regions[int(keys[index])] = region
    if not regions:
        raise InputError("expected at least one labelled region, received none")
    return Parcellation(keys[inverse], regions)
