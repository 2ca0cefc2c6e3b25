"""Helpers that open a report in Chromium, and extract its embedded pictures and volumes."""

import base64
import gzip
import io
import re
import shutil
from contextlib import contextmanager

import nibabel
import numpy as np
import pytest
from PIL import Image

from bregma.geometry import Grid, Volume

_CHROMIUM_FLAGS = (
    "--disable-quic --no-first-run --disable-background-networking --disable-component-update "
    "--disable-sync --enable-unsafe-swiftshader"
)


def build_summary(**overrides):
    summary = {"command": "register", "verdict": "review", "reasons": ["A reason."], "notes": []}
    empty_fields = {name: {} for name in ("measures", "inputs", "settings", "versions", "timings")}
    return summary | empty_fields | overrides


@contextmanager
def open_report(path):
    """Yield the page once its viewer is ready, and fail on any console error or network request."""
    from playwright.sync_api import sync_playwright

    names = ("chromium", "chromium-browser", "google-chrome")
    executable = next(filter(None, map(shutil.which, names)), None)
    if executable is None:
        pytest.skip("Chromium is not on PATH")
    errors = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=executable, args=_CHROMIUM_FLAGS.split()
        )
        page = browser.new_page(viewport={"width": 1100, "height": 800})
        page.set_default_timeout(120_000)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        allowed_prefixes = ("data:", "blob:", path.as_uri())
        page.on(
            "request",
            lambda request: request.url.startswith(allowed_prefixes) or errors.append(request.url),
        )
        page.goto(path.as_uri())
        if page.locator("#viewer").count():
            page.wait_for_selector("#viewer[data-ready]")
        yield page
        browser.close()
    assert not errors


def decode_pixels(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB")).astype(int)


def extract_pictures(html):
    """Return each picture's description and its (rows, columns, 3) pixels."""
    matches = re.findall(r'<img src="data:image/jpeg;base64,([^"]+)" alt="([^"]*)"', html)
    return [(text, decode_pixels(base64.b64decode(data))) for data, text in matches]


def extract_volumes(html):
    """Return the viewer's volumes by (name, state)."""
    pattern = r'<script type="application/gzip" data-name="([^"]*)".*? data-state="(\w*)".*?>(.*?)<'
    volumes = {}
    for name, state, data in re.findall(pattern, html):
        image = nibabel.Nifti1Image.from_bytes(gzip.decompress(base64.b64decode(data)))
        volumes[name, state] = Volume(np.asarray(image.dataobj), Grid(image.shape, image.affine))
    return volumes
