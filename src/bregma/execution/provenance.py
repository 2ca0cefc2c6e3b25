"""Read inputs and log their notes and provenance, for commands that write no summary."""

from pathlib import Path

from bregma.geometry import Grid, Mesh, Volume
from bregma.io.dicom.paths import format_display_path
from bregma.io.images import read_image
from bregma.io.meshes import read_mesh
from bregma.io.series import Series, open_series
from bregma.progress import log
from bregma.provenance import Provenance
from bregma.types import SurfaceCoordinates


def read_image_with_notes(
    path: Path, *, allow_constant: bool = False, probe_calibration: Path | None = None
) -> Volume:
    """Read an image, and log the reader's notes."""
    image = read_image(path, allow_constant=allow_constant, probe_calibration=probe_calibration)
    return _log_notes(path, image)


def read_image_or_series(
    path: Path, *, allow_constant: bool = False
) -> tuple[Volume, Series | None]:
    """Return an image, or a 4D series with its representative volume, and log the notes."""
    if series := open_series(path):
        return _log_notes(path, series.representative), series
    return read_image_with_notes(path, allow_constant=allow_constant), None


def read_surface(path: Path, coordinates: SurfaceCoordinates | None, image: Path | None) -> Mesh:
    """Read a surface. `image` is its scan, which can resolve ambiguous coordinates."""
    scan = read_image_or_series(image, allow_constant=True)[0] if image else None
    return read_mesh(path, coordinates=coordinates, image=scan)


def read_grid(path: Path | None) -> Grid | None:
    """Return the grid of the image at `path`, or None if `path` is None."""
    return read_image_or_series(path, allow_constant=True)[0].grid if path else None


def _log_notes(path: Path, image: Volume) -> Volume:
    for note in image.notes:
        log.warning("Note: %s: %s", format_display_path(path), note)
    return image


def warn_about_provenance(path: Path, provenance: Provenance) -> None:
    """Log a verdict other than `pass` and the synthetic mark of the input at `path`."""
    if provenance.status in ("review", "fail"):
        log.warning(
            "Note: %s: its verdict is `%s`, which the output inherits.",
            format_display_path(path),
            provenance.status,
        )
    if provenance.synthetic:
        log.warning(
            "Note: %s: it is marked as synthetic, and so is the output.", format_display_path(path)
        )
