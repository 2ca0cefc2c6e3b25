"""The output directory of a run, whose files are replaced as one transaction.

summary.json lists the files of a result with their hashes. A file that it does not list, or that
has been modified since, is never deleted or overwritten.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from bregma.errors import InputError
from bregma.io.files import compute_sha256
from bregma.io.summary import SUMMARY_FILE_NAME, SUMMARY_FORMAT, Summary, read_summary
from bregma.progress import log

_LOCK_FILE_NAME = ".bregma.lock"


def read_committed_summary(directory: Path, name: str = SUMMARY_FILE_NAME) -> Summary | None:
    """Read a summary under the directory's lock, and delete the staging files of a killed run."""
    if not (directory / name).parent.is_dir():
        return None
    with _lock_directory((directory / name).parent):
        if summary := read_summary(directory, name):
            staging, journal = _get_staging_paths(directory / name)
            shutil.rmtree(staging, ignore_errors=True)
            journal.unlink(missing_ok=True)
        return summary


class OutputDirectory:
    """Stages new files in a hidden directory until `commit` replaces the previous result.

    Several results can share a directory if each has its own `manifest` as its summary.
    """

    def __init__(self, path: Path, inputs: Iterable[Path], manifest: str) -> None:
        self.path, self._manifest = path, manifest
        self._staging, self._journal = _get_staging_paths(path / manifest)
        self._names: dict[str, None] = {}
        self._previous_files = self._list_previous_files()
        input_paths = {file.resolve() for file in inputs}
        for name in self._previous_files:
            if (path / name).resolve() in input_paths:
                raise InputError(
                    f"{path / name}: this input is part of the result that would be replaced. "
                    "Choose another output directory"
                )
        self._check_replaceable(manifest)
        self.discard()  # A killed run may have left staged files.

    def stage_file(self, name: str) -> Path:
        """Return the staging path of the file that `commit` will move to `name`."""
        self._check_replaceable(name)
        self._names[name] = None
        (self._staging / name).parent.mkdir(parents=True, exist_ok=True)
        return self._staging / name

    def create_workspace(self) -> Path:
        """Create a temporary directory on the same file system, which `discard` removes."""
        (directory := self._staging.absolute() / ".workspace").mkdir(parents=True, exist_ok=True)
        return directory

    def discard(self) -> None:
        """Delete the files staged so far."""
        self._names.clear()
        shutil.rmtree(self._staging, ignore_errors=True)

    def commit(self, summary: Summary) -> None:
        """Delete the previous result, and move the staged files into place, the summary last.

        Their hashes are added as `files`, unless `summary` already has that key. A second commit
        retains each file of the first that it lists and that has not been staged again.
        """
        files = summary.get("files") or {
            name: compute_sha256(self._staging / name) for name in self._names
        }
        text = json.dumps(SUMMARY_FORMAT | summary | {"files": files}, indent=2, allow_nan=False)
        self.stage_file(self._manifest).write_text(text + "\n")
        self._previous_files = self._list_previous_files()  # They may have changed during the run.
        for name in files:
            self._check_replaceable(name)
        temporary_journal = self._staging / self._journal.name
        temporary_journal.write_text(json.dumps([*self._previous_files.items(), *files.items()]))
        temporary_journal.replace(self._journal)
        retained = {name for name in files if not (self._staging / name).exists()}
        for name in [
            self._manifest,
            *(name for name in self._previous_files if name not in retained),
        ]:
            (self.path / name).unlink(missing_ok=True)
            _remove_empty_directories(self.path / parent for parent in Path(name).parents[:-1])
        for name in [*(name for name in files if name not in retained), self._manifest]:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self._staging / name).replace(self.path / name)
        self._journal.unlink()
        self._previous_files, self._names = dict(files), {}

    def _list_previous_files(self) -> dict[str, str]:
        """Return the hashes of the previous result's files, and raise if one was modified."""
        recorded_hashes = list(
            (read_summary(self.path, self._manifest) or {}).get("files", {}).items()
        )
        if self._journal.exists():
            recorded_hashes += map(tuple, json.loads(self._journal.read_bytes()))
        current_hashes = {
            name: compute_sha256(self.path / name)
            for name, _ in recorded_hashes
            if self._contains_file(name)
        }
        for name, digest in current_hashes.items():
            if (name, digest) not in recorded_hashes:
                raise InputError(
                    f"{self.path / name}: it has been changed since Bregma wrote it. "
                    "Move it away, or choose another output directory"
                )
        return current_hashes

    def _contains_file(self, name: str) -> bool:
        file = self.path / name
        return file.is_file() and file.resolve().is_relative_to(self.path.resolve())

    def _check_replaceable(self, name: str) -> None:
        """Raise InputError if writing `name` would overwrite a file that Bregma did not write."""
        if name in self._previous_files or (
            name == self._manifest and read_summary(self.path, self._manifest)
        ):
            return
        file = self.path / name
        directories = [self.path / parent for parent in Path(name).parents[:-1]]
        for conflict in [file, *(directory for directory in directories if not directory.is_dir())]:
            if os.path.lexists(conflict):
                raise InputError(
                    f"{conflict}: Bregma didn't write this file, and won't replace it. "
                    "Move it away, or choose another output directory"
                )


@contextmanager
def open_output_directory(
    path: Path, inputs: Iterable[Path] = (), manifest: str = SUMMARY_FILE_NAME
) -> Iterator[OutputDirectory]:
    """Lock the directory `path` for one run. Without a commit, it is left unchanged."""
    if path.exists() and not path.is_dir():
        raise InputError(f"{path}: expected a directory to write to, received a file")
    created = [directory for directory in (path / manifest).parents if not directory.exists()]
    (path / manifest).parent.mkdir(parents=True, exist_ok=True)
    try:
        with _lock_directory((path / manifest).parent):
            output = OutputDirectory(path, inputs, manifest)
            try:
                yield output
            finally:
                output.discard()
    finally:
        _remove_empty_directories(created)


def _get_staging_paths(summary_path: Path) -> tuple[Path, Path]:
    """Return the staging directory, and the journal that replaces the summary during a commit."""
    prefix = f".{summary_path.stem}"
    return summary_path.with_name(f"{prefix}.staging"), summary_path.with_name(
        f"{prefix}.replacing"
    )


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`, unless it is read-only or locks are unsupported."""
    lock_path = directory / _LOCK_FILE_NAME
    # Other accounts must be able to open the file. A soft lock would outlive a killed run.
    lock = FileLock(lock_path, mode=0o666, fallback_to_soft=False)
    with suppress(OSError, NotImplementedError):
        try:
            lock.acquire(blocking=False)
        except Timeout:
            log.info("Waiting for another run that writes to the same directory")
            lock.acquire()
    try:
        yield
    finally:
        # Deleted before the release, so that a waiting run locks a new file and never this one.
        # On Windows the deletion fails, and the release deletes the file.
        with suppress(OSError):
            lock_path.unlink()
        lock.release()


def _remove_empty_directories(directories: Iterable[Path]) -> None:
    with suppress(OSError):
        for directory in directories:
            directory.rmdir()
