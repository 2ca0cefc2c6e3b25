"""The content blocks of a report. All text is escaped when the page is rendered."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from bregma.compute import Array
from bregma.report.layers import Colour


@dataclass(frozen=True)
class Picture:
    """A JPEG as a data URL, where `aspect` is its width divided by its height.

    `radiological_source` replaces `source` when the reader selects the radiological convention.
    """

    source: str
    aspect: float
    description: str
    radiological_source: str = ""

    @classmethod
    def of(cls, pixels: Array | Image.Image, description: str, quality: int = 85) -> "Picture":
        """Encode an image as a JPEG, without defacing or resizing it.

        Args:
            pixels: A Pillow image, or (rows, columns, 3) uint8 RGB values with the top row first.
            description: The alternative text.
            quality: The JPEG quality, from 0 to 100.

        Returns:
            The picture, for use in a `Figure`.
        """
        image = Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels
        stream = io.BytesIO()
        # Without chroma subsampling, thin coloured lines stay sharp.
        image.convert("RGB").save(stream, "JPEG", quality=quality, subsampling=0)
        source = "data:image/jpeg;base64," + base64.b64encode(stream.getvalue()).decode()
        return cls(source, image.width / image.height, description)


@dataclass(frozen=True)
class LegendEntry:
    """A colour or a colour map, and its label in a legend."""

    text: str
    colours: Sequence[Colour]


@dataclass(frozen=True)
class Figure:
    """Pictures in rows of `per_row`, with a caption, the legend `keys` and column `headings`."""

    pictures: Sequence[Picture]
    caption: str = ""
    keys: Sequence[LegendEntry] = ()
    per_row: int = 3
    headings: Sequence[str] = ()
    kind: ClassVar[str] = "figure"


@dataclass(frozen=True)
class Jump:
    """A table cell that moves the viewer's crosshair to a point in RAS mm."""

    text: str
    point: Sequence[float]
    kind: ClassVar[str] = "jump"


@dataclass(frozen=True)
class Badge:
    """A table cell that shows a word in the colour of `pass`, `review` or `fail`."""

    text: str
    status: str
    kind: ClassVar[str] = "badge"


@dataclass(frozen=True)
class Missing:
    """A table cell with no value, and the reason for that."""

    reason: str = ""
    kind: ClassVar[str] = "missing"


@dataclass(frozen=True)
class Link:
    """A table cell that links to a file by its path relative to the page."""

    text: str
    path: str
    kind: ClassVar[str] = "link"


Cell = str | int | float | Jump | Badge | Missing | Link | None


@dataclass(frozen=True)
class Table:
    """Rows of cells under an optional header. Numbers are rounded for display."""

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    caption: str = ""
    kind: ClassVar[str] = "table"


@dataclass(frozen=True)
class ViewerLayer:
    """A gzipped uint8 NIfTI in base64: 0 is transparent, 1 background, 5 to 255 the colour map.

    `state` is "before", "after" or empty.
    """

    name: str
    kind: str
    state: str
    colours: Sequence[Colour]
    data: str


@dataclass(frozen=True)
class Viewer:
    """The interactive slice viewer. A page may contain at most one."""

    layers: Sequence[ViewerLayer]
    centre: Sequence[float]
    kind: ClassVar[str] = "viewer"


@dataclass(frozen=True)
class SurfaceOverlay:
    """`indices` holds each vertex's entry in `colours` and `texts`, as uint16 in base64."""

    name: str
    key: LegendEntry | None
    colours: Sequence[Colour]
    texts: Sequence[str]
    indices: str


@dataclass(frozen=True)
class SurfaceViewer:
    """The 3D view of both hemispheres, of which a page holds one at most.

    `surfaces` holds int16 coordinates in units of `step_mm`, and `faces` uint16, in base64.
    """

    surfaces: Mapping[str, str]
    step_mm: float
    faces: str
    overlays: Sequence[SurfaceOverlay]
    initial_side: str = "left"
    kind: ClassVar[str] = "surface_viewer"

    def serialise(self) -> dict[str, Any]:
        """Return the fields in JSON's types."""
        return asdict(self)


Block = str | Figure | Table | Viewer | SurfaceViewer


@dataclass(frozen=True)
class Section:
    """A heading followed by paragraphs, figures, tables and viewers."""

    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Highlight:
    """A key measure that is displayed beside the verdict."""

    label: str
    value: float | str | None
    unit: str = ""
