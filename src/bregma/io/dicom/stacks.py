"""Separate what scanners store under one series UID: non-image objects, localisers and echoes."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from pydicom import Dataset
from pydicom.uid import UID

from bregma.errors import InputError
from bregma.io.dicom.frames import Frame, compute_normal

_LOCALISER_TYPES = {"LOCALIZER", "SCOUT", "PROJECTION IMAGE"}
_MAX_UNLABELLED_LOCALISERS = 3  # one for each plane
_MAX_LOCALISER_COSINE = 0.7  # a reference image crosses the slices, at 45 degrees or more
_ECHO_TIME_TOLERANCE = 0.03  # relative; the effective TE can vary between slices of one echo
_MIN_SLICE_GAP_MM = 0.05  # Heuristic: above the rounding error of positions.
_MAX_LISTED_SLICES = 10


@dataclass(frozen=True)
class Echo:
    """The frames of one echo, by file name. `defect` names the slices that it lacks."""

    label: str
    frame_indices: dict[str, list[int]]
    defect: str


def is_image_object(header: Dataset) -> bool:
    """Return whether a file is an image, even a truncated one, and not raw data or a report."""
    sop_class = UID(str(header.get("SOPClassUID") or "")).name
    if "Rows" in header:
        return "Spectroscopy" not in sop_class
    return not sop_class or "Image Storage" in sop_class


def find_localisers(headers: dict[str, Dataset]) -> set[str]:
    """Return the names of the localiser images among the slices of one series."""
    labelled = {
        name
        for name, header in headers.items()
        if not _LOCALISER_TYPES.isdisjoint(map(str, header.get("ImageType") or []))
    }
    localisers = labelled if len(labelled) < len(headers) else set()
    cosines = {
        name: str(header.get("ImageOrientationPatient"))
        for name, header in headers.items()
        if name not in localisers
    }
    ((modal_cosines, modal_count),) = Counter(cosines.values()).most_common(1)
    outliers = [name for name, value in cosines.items() if value != modal_cosines]
    if 0 < len(outliers) <= min(_MAX_UNLABELLED_LOCALISERS, modal_count // 4):
        modal_name = next(name for name, value in cosines.items() if value == modal_cosines)
        with suppress(InputError, ValueError):  # the reader reports invalid geometry
            modal_normal, *normals = (
                compute_normal(Frame(name, 0, headers[name]).get_plane())
                for name in (modal_name, *outliers)
            )
            if np.abs(np.array(normals) @ modal_normal).max() < _MAX_LOCALISER_COSINE:
                localisers.update(outliers)
    return localisers


def split_echoes(headers: dict[str, Dataset]) -> list[Echo]:
    """Return the echoes in order of echo time, or an empty list if there is only one."""
    if any(header.get("Modality") != "MR" for header in headers.values()):
        return []
    frames = [
        Frame(name, index, header)
        for name, header in headers.items()
        for index in range(len(header.get("PerFrameFunctionalGroupsSequence") or [None]))
    ]
    groups: dict[tuple[float, str], list[Frame]] = defaultdict(list)
    group_time = 0.0
    for frame in sorted(frames, key=_get_echo_time):
        if (echo_time := _get_echo_time(frame)) > group_time * (1 + _ECHO_TIME_TOLERANCE):
            group_time = echo_time
        groups[group_time, str(frame.header.get("EchoNumbers") or "")].append(frame)
    if len(groups) == 1:
        return []
    labelled = {
        f"echo {index} (TE {echo_time:g} ms)": groups[echo_time, number]
        for index, (echo_time, number) in enumerate(sorted(groups), 1)
    }
    defects: dict[str, str] = {}
    with suppress(InputError, ValueError):  # the reader reports invalid geometry
        defects = _describe_missing_slices(labelled)
    echoes = []
    for label, members in labelled.items():
        frame_indices = defaultdict(list)
        for frame in sorted(members, key=lambda frame: (frame.name, frame.index)):
            frame_indices[frame.name].append(frame.index)
        echoes.append(Echo(label, dict(frame_indices), defects.get(label, "")))
    return echoes


def _get_echo_time(frame: Frame) -> float:
    """Return the echo time in ms, or 0 if it is absent or invalid."""
    with suppress(TypeError, ValueError):
        value = frame.get_attribute("MREchoSequence", "EffectiveEchoTime") or frame.header.get(
            "EchoTime", 0
        )
        return float(np.nan_to_num(float(value)))
    return 0.0


def _describe_missing_slices(echoes: dict[str, list[Frame]]) -> dict[str, str]:
    """Return a message for each echo that lacks a slice position that another echo has."""
    normal = compute_normal(next(iter(echoes.values()))[0].get_plane())
    normal_offsets = {
        label: np.array([frame.get_plane()[2] @ normal for frame in frames])
        for label, frames in echoes.items()
    }
    ordered = np.sort(np.concatenate(list(normal_offsets.values())))
    positions = ordered[np.diff(ordered, prepend=-np.inf) > _MIN_SLICE_GAP_MM]
    present = {
        label: set(np.searchsorted(positions, values, side="right").tolist())
        for label, values in normal_offsets.items()
    }
    defects = {}
    for label, numbers in present.items():
        if missing := sorted(set(range(1, len(positions) + 1)) - numbers):
            listed = ", ".join(map(str, missing[:_MAX_LISTED_SLICES]))
            listed += ", ..." if len(missing) > _MAX_LISTED_SLICES else ""
            other = next(name for name in present if missing[0] in present[name])
            defects[label] = (
                f"the series mixes echoes: slices {listed} of {len(positions)} are missing from "
                f"{label}, and {other} has slice {missing[0]}"
            )
    return defects
