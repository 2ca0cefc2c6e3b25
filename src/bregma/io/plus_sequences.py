"""The PLUS toolkit's sequence files: 2D frames with per-frame transforms, as MetaImage or NRRD."""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from math import prod
from pathlib import Path

import numpy as np
from isal import isal_zlib

from bregma.compute import Array
from bregma.errors import InputError
from bregma.geometry import Volume
from bregma.geometry.compounding import MAX_FRAME_COUNT, compound_frames
from bregma.io import voxels
from bregma.io.files import AnyPath, check_file_size, wrap_read_errors
from bregma.io.provenance import parse_records

Edge = tuple[str, str]

_MAX_CALIBRATION_BYTES = 1 << 20
_MAX_TRANSFORM_COUNT = 100
# Heuristic bounds that exclude corrupt and singular matrices.
_MAX_MATRIX_ENTRY, _LAST_ROW_TOLERANCE, _MIN_PIXEL_MM = 1e6, 1e-5, 1e-6
_CALIBRATION_EDGE = ("Image", "Probe")
_WORLD_FRAMES = ("Ras", "RAS", "Reference", "Tracker")  # In order of preference.
_PIXEL_TYPES = {
    name: code
    for code, names in {
        "u1": ("met_uchar", "uint8", "uchar", "unsigned char"),
        "i2": ("met_short", "int16", "short"),
        "u2": ("met_ushort", "uint16", "ushort", "unsigned short"),
        "f4": ("met_float", "float"),
    }.items()
    for name in names
}


def read_probe_calibration(path: AnyPath) -> Array:
    """Read the ImageToProbe matrix from 16 numbers, or from a PLUS configuration file."""
    with wrap_read_errors(path, "a probe calibration"):
        check_file_size(path, _MAX_CALIBRATION_BYTES)
        text = Path(path).read_text("utf-8-sig", "replace")
        if text.lstrip().startswith("<"):
            from xml.etree import ElementTree

            element = ElementTree.fromstring(text).find(".//Transform[@From='Image'][@To='Probe']")
            text = "" if element is None else element.attrib["Matrix"]
        if (matrix := _parse_matrix(re.sub("#.*", "", text))) is None:
            raise InputError("expected the 4 x 4 matrix ImageToProbe, from pixels to mm")
        return matrix


def read_sequence(
    path: Path, header: str, data_offset: int, probe_calibration: Array | None
) -> Volume:
    """Reconstruct the valid frames. World coordinates are taken as RAS, as in 3D Slicer."""
    fields: dict[str, str] = {}
    frame_fields: dict[int, dict[str, str]] = defaultdict(dict)
    for key, value in re.findall(r"(?m)^([^:=\n]+)(?::=|[:=])(.*)", header):
        if match := re.fullmatch(r"Seq_Frame(\d{1,9})_(\w+)", key.strip()):
            frame_fields[int(match[1])][match[2]] = value.strip()
        else:
            fields[key.lower().replace(" ", "").strip()] = value.strip()
    names = sorted({name for entries in frame_fields.values() for name in entries})
    matches = (re.fullmatch(r"(\w+?)To([A-Z]\w*)Transform", name[:100]) for name in names)
    edges = [(match[1], match[2]) for match in matches if match]
    if len(edges) > _MAX_TRANSFORM_COUNT:
        raise InputError(
            f"the file names {len(edges)} transforms; the limit is {_MAX_TRANSFORM_COUNT}"
        )

    notes, constants = [], {}
    chain = _find_chain(edges)
    if probe_calibration is not None:
        tracked_edges = [edge for edge in edges if "Image" not in edge]
        if calibrated_chain := _find_chain([_CALIBRATION_EDGE, *tracked_edges]):
            chain, constants = calibrated_chain, {_CALIBRATION_EDGE: probe_calibration}
        else:
            notes.append("The probe calibration was not used, since the file has no probe pose.")
    if not chain:
        raise InputError(
            "expected a chain of transforms from Image to Reference or Tracker, received "
            f"{', '.join(map('To'.join, edges)) or 'none'}. Where only ImageToProbe is missing, "
            "specify the probe calibration in `probe_calibration`"
        )
    if chain[-1] == "Tracker":
        notes.append("Its poses are in the tracker's coordinates, with no patient reference.")

    frames = _read_frames(path, fields, data_offset)
    poses = {
        index: pose
        for index in range(len(frames))
        if (pose := _compose_pose(chain, frame_fields[index], constants)) is not None
    }
    if skipped_count := len(frames) - len(poses):
        notes.append(f"{skipped_count} of {len(frames)} frames are invalid, and were skipped.")
        frames = frames[list(poses)]
    volume = compound_frames(np.ascontiguousarray(frames), np.array(list(poses.values())))
    return replace(volume, notes=(*volume.notes, *notes), provenance=parse_records(header))


def _find_chain(edges: list[Edge]) -> list[str]:
    """Return the shortest chain of coordinate frames from Image to the preferred world frame."""
    chains, queue = {"Image": ["Image"]}, ["Image"]
    for source in queue:
        for first, second in (*edges, *(edge[::-1] for edge in edges)):
            if first == source and second not in chains:
                chains[second] = [*chains[source], second]
                queue.append(second)
    return next((chains[name] for name in _WORLD_FRAMES if name in chains), [])


def _compose_pose(
    chain: list[str], entries: dict[str, str], constants: dict[Edge, Array]
) -> Array | None:
    """Return a frame's pose, or None if its image or any transform in `chain` is invalid."""
    if any(entries.get(key, "OK").upper() != "OK" for key in ("ImageStatus", "Status")):
        return None
    pose = np.eye(4)
    for source, target in pairwise(chain):
        if (matrix := constants.get((source, target))) is None:
            is_forward = f"{source}To{target}Transform" in entries
            name = f"{source}To{target}Transform" if is_forward else f"{target}To{source}Transform"
            matrix = _parse_matrix(entries.get(name, ""))
            if matrix is None or entries.get(f"{name}Status", "OK").upper() != "OK":
                return None
            matrix = matrix if is_forward else np.linalg.inv(matrix)
        pose = matrix @ pose
    return pose


def _parse_matrix(text: str) -> Array | None:
    """Return an affine matrix whose first two columns span a plane, or else None."""
    try:
        matrix = np.array(text.replace(",", " ").split(), float).reshape(4, 4)
    except ValueError:
        return None
    is_affine = (np.abs(matrix) < _MAX_MATRIX_ENTRY).all() and np.abs(
        matrix[3] - (0, 0, 0, 1)
    ).max() < _LAST_ROW_TOLERANCE
    if not is_affine or np.linalg.svd(matrix[:3, :2], compute_uv=False)[1] < _MIN_PIXEL_MM:
        return None
    return matrix


def _read_frames(path: Path, fields: dict[str, str], data_offset: int) -> Array:
    """Return (n, rows, columns) pixels in the orientation MF, which PLUS's transforms assume.

    ITK is not used: it reads a NRRD's frames as the components of one 2D image.
    """
    sizes = [int(size) for size in (fields.get("dimsize") or fields["sizes"]).split()]
    shape = [size for size in sizes if size != 1]
    if len(shape) != 3 or min(shape) < 1 or fields.get("elementnumberofchannels", "1") != "1":
        raise InputError(f"expected several greyscale 2D frames, received the sizes {sizes}")
    voxels.check_size(shape)
    if shape[2] > MAX_FRAME_COUNT:
        raise InputError(f"declares {shape[2]:,} frames; the limit is {MAX_FRAME_COUNT:,}")
    orientation = fields.get("ultrasoundimageorientation", "MF")
    if not re.fullmatch("[MU][FN][AD]?", orientation):
        raise InputError(f"expected the orientation MF, MN, UF or UN, received {orientation!r}")
    byte_order = (
        fields.get(k) for k in ("endian", "binarydatabyteordermsb", "elementbyteordermsb")
    )
    code = _PIXEL_TYPES[(fields.get("elementtype") or fields["type"]).lower()]
    dtype = np.dtype((">" if {"big", "True", "true"} & set(byte_order) else "<") + code)
    is_compressed = fields.get("compresseddata", "").lower() == "true"
    is_compressed |= {"raw": False, "gz": True, "gzip": True}[fields.get("encoding", "raw")]
    if (name := fields.get("elementdatafile") or fields.get("datafile", "LOCAL")) != "LOCAL":
        path, data_offset = path.parent / name, 0

    buffer, filled_count = np.empty(prod(shape) * dtype.itemsize, np.uint8), 0
    decompressor = isal_zlib.decompressobj(voxels.ZLIB_OR_GZIP)
    with path.open("rb") as stream:
        stream.seek(data_offset)
        if not is_compressed:
            filled_count = stream.readinto(buffer.data)
        while is_compressed and not decompressor.eof and (block := stream.read(1 << 16)):
            pixels = decompressor.decompress(block)
            if filled_count + len(pixels) > len(buffer):
                raise InputError(f"the file has more pixels than the declared sizes {sizes}")
            buffer.data[filled_count : filled_count + len(pixels)] = pixels
            filled_count += len(pixels)
    if filled_count < len(buffer) or (is_compressed and not decompressor.eof):
        raise InputError(voxels.TRUNCATED_MESSAGE)
    frames = buffer.view(dtype).reshape(shape[::-1]).astype(code, copy=False)
    return frames[:, :: -1 if "N" in orientation else 1, :: -1 if "U" in orientation else 1]
