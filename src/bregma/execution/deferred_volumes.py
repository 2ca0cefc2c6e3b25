"""Whole-head outputs that are computed as they are written, so that few are in memory at once."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from bregma.execution.run_context import RunContext
from bregma.geometry import Grid, Volume
from bregma.io.images import write_image
from bregma.provenance import Provenance

_MAX_CONCURRENT_VOXEL_COUNT = 40_000_000  # Three tasks on this many voxels take about 1 GB.
_large_volume_lock = threading.Lock()


def limit_memory_use(grid: Grid) -> AbstractContextManager[object]:
    """Return a context for a task that copies a volume on `grid`. Large ones run one at a time."""
    return _large_volume_lock if grid.size > _MAX_CONCURRENT_VOXEL_COUNT else nullcontext()


def save_deferred_volume(
    run: RunContext,
    name: str,
    grid: Grid,
    compute_volume: Callable[[], Volume],
    description: str = "",
) -> None:
    """Add the result of `compute_volume`, on `grid`, to `run`. It can't be exported as DICOM."""

    def write_volume(path: Path, provenance: Provenance) -> None:
        with limit_memory_use(grid):
            write_image(
                compute_volume().inherit_provenance(provenance), path, description=description
            )

    run.save_with_provenance(name, write_volume)
