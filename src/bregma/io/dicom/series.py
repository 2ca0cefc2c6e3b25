"""Find the DICOM series in a directory, a zip archive or a file, and select one."""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from zipfile import ZipFile

from pydicom import Dataset

from bregma.errors import InputError
from bregma.io.dicom.decoding import parse_header
from bregma.io.dicom.frames import Frame, get_frame_count
from bregma.io.dicom.identity import PatientIdentity
from bregma.io.dicom.sources import DICOM_SUFFIXES, has_dicom_signature, split_series_selector
from bregma.io.dicom.stacks import find_localisers, is_image_object, split_echoes
from bregma.io.files import AnyPath, has_suffix

MAX_FILES = 50_000
MAX_BYTES = 4_000_000_000

_SCAN_LOCK = threading.Lock()


@dataclass(frozen=True)
class Series:
    """The files of one series, by their names within `source`, with their headers.

    Each echo of a multi-echo series is a Series with an `echo_index`, counted from 1, and the
    `frame_indices` of each file that belong to it. `defect` says why it must not be read.
    """

    source: Path
    headers: dict[str, Dataset]
    notes: tuple[str, ...] = ()
    echo_index: int | None = None
    echo_label: str = ""
    frame_indices: dict[str, list[int]] = field(default_factory=dict)
    defect: str = ""

    @property
    def header(self) -> Dataset:
        """The first file's header, for attributes that the whole series shares."""
        return next(iter(self.headers.values()))

    @property
    def identity(self) -> PatientIdentity:
        """The patient's identity, for comparison only: it must never be shown or stored."""
        return PatientIdentity.from_header(self.header)

    def get_frame_indices(self, name: str) -> Sequence[int]:
        """Return the indices of the frames of the file `name` that belong to this series."""
        return self.frame_indices.get(name) or range(get_frame_count(self.headers[name]))

    def list_frames(self) -> list[Frame]:
        """Return every slice, in the order of the files."""
        return [
            Frame(name, index, header)
            for name, header in self.headers.items()
            for index in self.get_frame_indices(name)
        ]

    def read_files(self) -> Iterator[tuple[str, bytes]]:
        """Yield each file's name and bytes."""
        with _open_source(self.source) as read_file:
            yield from ((name, read_file(name)) for name in self.headers)

    def compute_sha256(self) -> str:
        """Return the digest of the files' sorted digests, independent of names and archiving."""
        digests = sorted(hashlib.sha256(stored).digest() for _, stored in self.read_files())
        return hashlib.sha256(b"".join(digests)).hexdigest()


def find_series(path: AnyPath) -> Series:
    """Return the only series at `path`, or the one whose number, description or UID follows @."""
    source, selector = split_series_selector(path)
    if source.name.upper() == "DICOMDIR" and source.is_file():
        source = source.absolute().parent
    with _SCAN_LOCK:
        all_series = _scan_series(source.absolute(), _list_files(source))
    if not all_series:
        raise InputError("the input contains no DICOM image")
    matches = [
        series
        for series in all_series
        if selector is None or selector.lower() in _list_selectors(series)
    ]
    if len(matches) == 1:
        return matches[0]
    if selector is None:
        problem = f"the input contains {len(all_series)} series"
    else:
        problem = f"{len(matches) or 'no'} series match {selector!r}"
    if defect := next((series.defect for series in matches if series.defect), None):
        problem = f"{defect}.\n{problem.capitalize()}"
    numbers = [_list_selectors(series)[0] for series in all_series]
    keys = [
        number if number and numbers.count(number) == 1 else _list_selectors(series)[-1]
        for number, series in zip(numbers, all_series, strict=True)
    ]
    lines = (
        f"  @{key:4} {_format_series(series)}" for key, series in zip(keys, all_series, strict=True)
    )
    advice = f"Choose one by adding its number or description, as in {source.name}@{keys[0]}"
    raise InputError("\n".join([f"{problem}. {advice}", *lines]))


def _list_selectors(series: Series) -> list[str]:
    fields = ("SeriesNumber", "SeriesDescription", "SeriesInstanceUID")
    values = (series.header.get(field) for field in fields)
    names = ["" if value is None else str(value).lower() for value in values]
    if series.echo_index is None:
        return names
    return [f"{names[0]}e{series.echo_index}", *names, f"{names[-1]}e{series.echo_index}"]


def _format_series(series: Series) -> str:
    header = series.header
    slice_count = sum(len(series.get_frame_indices(name)) for name in series.headers)
    size = f"{header.get('Columns')} x {header.get('Rows')} x {slice_count}"
    description = f"{header.get('SeriesDescription') or ''!r} {series.echo_label}".strip()
    return f"{header.get('Modality', ''):4}{size:18}{description}"


def _list_files(source: Path) -> tuple[tuple[str, int, int], ...]:
    """Return each file's name, size, and CRC or modification time, as a cache key."""
    if _is_zip(source):
        with ZipFile(source) as archive:
            entries = [
                (i.filename, i.file_size, i.CRC) for i in archive.infolist() if not i.is_dir()
            ]
        if sum(size for _, size, _ in entries) > MAX_BYTES:
            raise InputError(
                f"the archive decompresses to more than the limit of {MAX_BYTES:,} bytes"
            )
    else:
        entries = []
        directory = source if source.is_dir() else source.parent
        for file in filter(Path.is_file, source.rglob("*")) if source.is_dir() else [source]:
            status = file.stat()
            entries.append((str(file.relative_to(directory)), status.st_size, status.st_mtime_ns))
            if len(entries) > MAX_FILES:
                break
    if len(entries) > MAX_FILES:
        raise InputError(f"the input contains more than the limit of {MAX_FILES:,} files")
    return tuple(sorted(entry for entry in entries if not Path(entry[0]).name.startswith("._")))


@lru_cache(maxsize=4)  # A run scans for the patient, the hash and the voxels.
def _scan_series(source: Path, listing: tuple[tuple[str, int, int], ...]) -> list[Series]:
    grouped: dict[tuple[str, ...], dict[str, Dataset]] = defaultdict(dict)
    with _open_source(source) as read_file:
        for name, size, _ in listing:
            if size > MAX_BYTES:
                raise InputError(f"{name} is larger than the limit of {MAX_BYTES:,} bytes")
            content = read_file(name)
            header = parse_header(content) if has_dicom_signature(content) else Dataset()
            if "SeriesInstanceUID" not in header:
                if has_suffix(name, DICOM_SUFFIXES) and "DirectoryRecordSequence" not in header:
                    raise InputError(f"{name} is cut off, or is not DICOM")
            elif is_image_object(header):
                keywords = ("SeriesInstanceUID", "PatientID", "PatientName")
                grouped[tuple(str(header.get(keyword)) for keyword in keywords)][name] = header
    all_series = [
        series
        for headers in grouped.values()
        if any("Rows" in header for header in headers.values())
        for series in _split_series(source, headers)
    ]
    return sorted(all_series, key=lambda series: int(series.header.get("SeriesNumber") or 0))


def _split_series(source: Path, headers: dict[str, Dataset]) -> list[Series]:
    """Return one Series for each echo of the files that share a series UID, without localisers."""
    localisers = find_localisers(headers)
    headers = {name: header for name, header in headers.items() if name not in localisers}
    notes = (f"Localiser images left out of the series: {len(localisers)}.",) if localisers else ()
    return [
        Series(
            source,
            {name: headers[name] for name in echo.frame_indices},
            notes,
            echo_index,
            echo.label,
            echo.frame_indices,
            echo.defect,
        )
        for echo_index, echo in enumerate(split_echoes(headers), 1)
    ] or [Series(source, headers, notes)]


def _is_zip(source: Path) -> bool:
    return has_suffix(source, [".zip"]) and not source.is_dir()


@contextmanager
def _open_source(source: Path) -> Iterator[Callable[[str], bytes]]:
    """Yield a function that reads a file of `source` by name, without extracting to disk."""
    if _is_zip(source):
        with ZipFile(source) as archive:
            yield archive.read
    else:
        directory = source if source.is_dir() else source.parent
        yield lambda name: (directory / name).read_bytes()
