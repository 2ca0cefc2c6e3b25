"""The manual's pictures, cut from the demo's reports: python docs/pictures/make.py DEMO

DEMO is the output directory of `bregma demo`. A cortex and a registration are added to it.
"""

import base64
import io
import re
import sys
from pathlib import Path

from PIL import Image

from bregma.commands.cortex import run_cortex
from bregma.commands.register import run_register

WIDTH = 840
# Each picture's report, and for each row a text in its figure, or in a heading above that figure.
PICTURES = {
    "registration": ("register", ["Before: as the headers", "After: the edges"]),
    "mask": ("mask", ["The outline should follow"]),
    "intraop": ("intraop", ["Before: as tracked", "After: the MRI"]),
    "synthesis": ("intraop", ["The cavity in the", "Updated: the real", "SYNTHETIC in the cavity"]),
    "cortex": ("cortex", ["Surfaces on the scan", "Thickness, 1"]),
    "fcd": ("fcd", ["<h2>1. ", "Curvilinear reformatting"]),
}


def extract_figure_row(page, text):
    """Return the images between `text` and the end of its figure, joined horizontally."""
    figure = page[page.index(text) :].partition("</figure>")[0]
    encoded_images = re.findall(r'base64,([^"]+)"(?![^>]*class="radiological")', figure)
    images = [Image.open(io.BytesIO(base64.b64decode(data))) for data in encoded_images]
    height = round(WIDTH / sum(image.width / image.height for image in images))
    strip, left = Image.new("RGB", (WIDTH, height)), 0
    for image in images:
        width = -(-image.width * height // image.height)
        strip.paste(image.resize((width, height), Image.Resampling.LANCZOS), (left, 0))
        left += width
    return strip


def main(demo_directory):
    if not (demo_directory / "cortex").exists():
        run_cortex(demo_directory / "scans/epilepsy_t1.nii.gz", demo_directory / "cortex")
    run_register(
        demo_directory / "scans/flair.nii.gz",
        demo_directory / "scans/t1.nii.gz",
        demo_directory / "register",
    )
    for name, (directory, texts) in PICTURES.items():
        page = (demo_directory / directory / "report.html").read_text("utf-8")
        rows = [extract_figure_row(page, text) for text in texts]
        picture, top = Image.new("RGB", (WIDTH, sum(strip.height for strip in rows))), 0
        for strip in rows:
            picture.paste(strip, (0, top))
            top += strip.height
        picture.save(Path(__file__).with_name(f"{name}.jpg"), quality=80, optimize=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
