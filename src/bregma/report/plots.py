"""A verdict and a report's figures as one image, or as HTML for a notebook."""

import base64
import io
import textwrap
from collections.abc import Sequence

import numpy as np
from markupsafe import Markup
from PIL import Image, ImageDraw, ImageFont

from bregma.report.blocks import Figure, LegendEntry, Picture
from bregma.report.layers import BACKDROP, Colour
from bregma.report.pictures import apply_colour_map
from bregma.verdict import Status, Verdict

_WIDTH_PIXELS, _MARGIN_PIXELS, _LINE_PIXELS = 1280, 12, 28
_FONT_PIXELS, _SWATCH_PIXELS = 19, 48
_CHARACTERS_PER_LINE = 115
_STATUS_COLOURS: dict[Status, Colour] = {
    "pass": (20, 110, 60),
    "review": (150, 90, 0),
    "fail": (175, 30, 30),
}
_NOTEBOOK_HTML = Markup(
    '<div><p><b style="background:rgb{};color:white;padding:.2em .6em">Verdict: {}</b></p>'
    '<ul>{}</ul><img src="{}" alt="{}" style="max-width:100%"></div>'
)


def compose_plot(verdict: Verdict, figures: Sequence[Figure]) -> Image.Image:
    """Return the verdict and its reasons, above each figure with its caption and legend."""
    banner = _draw_text(
        [f"Verdict: {verdict.status}", *verdict.reasons], _STATUS_COLOURS[verdict.status]
    )
    return _stack_strips([banner, _draw_figures(figures)])


def render_notebook_html(verdict: Verdict, figures: Sequence[Figure]) -> str:
    """Return a self-contained fragment with no script, in which all text is escaped."""
    reasons = Markup().join(Markup("<li>{}</li>").format(reason) for reason in verdict.reasons)
    picture = Picture.of(_draw_figures(figures), ". ".join(figure.caption for figure in figures))
    colour = _STATUS_COLOURS[verdict.status]
    return str(
        _NOTEBOOK_HTML.format(colour, verdict.status, reasons, picture.source, picture.description)
    )


def _draw_figures(figures: Sequence[Figure]) -> Image.Image:
    strips = []
    for figure in figures:
        strips.append(_draw_text([figure.caption], BACKDROP))
        for start in range(0, len(figure.pictures), figure.per_row):
            strips.append(_draw_row(figure.pictures[start : start + figure.per_row]))
        strips += map(_draw_legend_entry, figure.keys)
    return _stack_strips(strips)


def _draw_row(pictures: Sequence[Picture]) -> Image.Image:
    """Scale `pictures` to one height, at which they fill the plot's width."""
    available_width = _WIDTH_PIXELS - _MARGIN_PIXELS * (len(pictures) + 1)
    height = int(available_width / sum(picture.aspect for picture in pictures))
    # A black gutter keeps one picture's R apart from the next one's L.
    row, left = _create_strip(height + 2 * _MARGIN_PIXELS, (0, 0, 0)), _MARGIN_PIXELS
    for picture in pictures:
        image = Image.open(io.BytesIO(base64.b64decode(picture.source.partition(",")[2])))
        width = max(int(height * picture.aspect), 1)
        row.paste(image.resize((width, height), Image.Resampling.LANCZOS), (left, _MARGIN_PIXELS))
        left += width + _MARGIN_PIXELS
    return row


def _draw_legend_entry(entry: LegendEntry) -> Image.Image:
    strip = _create_strip(_LINE_PIXELS + _MARGIN_PIXELS // 2)
    levels = np.tile(np.linspace(0, 1, _SWATCH_PIXELS), (_FONT_PIXELS, 1))
    swatch = Image.fromarray(apply_colour_map(levels, entry.colours).astype(np.uint8))
    strip.paste(swatch, (_MARGIN_PIXELS, 8))
    _write_line(strip, entry.text, (_SWATCH_PIXELS + 2 * _MARGIN_PIXELS, 6))
    return strip


def _draw_text(paragraphs: Sequence[str], background: Colour) -> Image.Image:
    lines = [line for text in paragraphs for line in textwrap.wrap(text, _CHARACTERS_PER_LINE)]
    strip = _create_strip(len(lines) * _LINE_PIXELS + _MARGIN_PIXELS, background)
    for index, line in enumerate(lines):
        _write_line(strip, line, (_MARGIN_PIXELS, _MARGIN_PIXELS * 2 // 3 + index * _LINE_PIXELS))
    return strip


def _write_line(strip: Image.Image, text: str, position: tuple[int, int]) -> None:
    ImageDraw.Draw(strip).text(position, text, "white", ImageFont.load_default(_FONT_PIXELS))


def _create_strip(height: int, background: Colour = BACKDROP) -> Image.Image:
    return Image.new("RGB", (_WIDTH_PIXELS, height), background)


def _stack_strips(strips: Sequence[Image.Image]) -> Image.Image:
    return Image.fromarray(np.vstack([np.asarray(strip) for strip in strips]))
