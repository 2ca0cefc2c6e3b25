import numpy as np
import pytest
from scipy import ndimage

from bregma.geometry import IDENTITY, Affine, Grid, Volume
from bregma.report.blocks import Jump, Section, Table
from bregma.report.intraop import render_intraop_page
from bregma.report.layers import Edges, Scan, render_layers
from bregma.report.masks import render_mask_page
from bregma.report.page import render_page
from bregma.report.pictures import View, draw_slice
from bregma.report.registration import render_registration_page
from bregma.report.tables import format_label
from bregma.report.viewer import viewer
from browsing import build_summary, decode_pixels, extract_pictures, extract_volumes, open_report
from shapes import BRAIN_RADII, make_ellipsoid, make_simple_head
from support import (
    LAYOUTS,
    apply_layout,
    make_oblique_grid,
    make_smooth_warp,
    make_texture,
    transform_header,
)

GRID = make_oblique_grid((84, 76, 56), (2.6, 3.0, 3.6))
MARKUP = '</script><img src=x onerror="alert(1)"><b>{{ 7 * 7 }}'


@pytest.fixture(scope="module")
def head():
    """A head with a bright marker on the patient's left."""
    return make_simple_head(GRID)


def locate_marker(pixels):
    """Return the bright marker's horizontal position, from 0 at the left to 1 at the right."""
    patch = ndimage.binary_erosion(pixels.min(axis=2) > 240, iterations=4)
    return np.nonzero(patch)[1].mean() / pixels.shape[1]


@pytest.mark.parametrize("layout", LAYOUTS[::5])
def test_draw_slice_uses_neurological_convention(head, layout):
    scan = Scan.of(apply_layout(head, layout), "scan")
    view = View.around(scan.extent())
    for plane in ("axial", "coronal"):
        assert 0.25 < locate_marker(np.asarray(draw_slice(view, plane, [scan], 200))) < 0.4


def test_draw_slice_orients_anterior_and_superior(head):
    marked = head.with_data(head.data + 900 * make_ellipsoid(GRID, 12, (0, 40, 20)).data)
    scan = Scan.of(marked, "scan")
    view = View.around(scan.extent()).at((0, 40, 20))
    for plane, rightward in (("axial", False), ("coronal", False), ("sagittal", True)):
        grey = ndimage.uniform_filter(np.asarray(draw_slice(view, plane, [scan], 200))[..., 0], 15)
        row, column = np.argwhere(grey == grey.max()).mean(axis=0) / grey.shape
        assert row < 0.42
        assert (column > 0.6) == rightward


def test_render_layers_draws_edges_of_own_scan():
    grid = Grid.from_centre(60, 1.0)
    before = Scan.of(Volume(1 + make_ellipsoid(grid, 12).data * 1.0, grid), "Ball", local=True)
    after = before.with_transform(Affine.rigid(shift=(-8, 0, 0)))
    edges = {(0, 0, 0): Edges("Before", before), (8, 0, 0): Edges("After", after)}
    rendered = render_layers([before, *edges.values()], grid)
    for centre, layer in edges.items():
        offsets = grid.compute_points()[rendered[layer][1] > 0] - centre
        np.testing.assert_allclose(np.linalg.norm(offsets, axis=1), 12, atol=1.5)
        np.testing.assert_allclose(offsets.mean(axis=0), 0, atol=0.5)


def test_viewer_controls_update_canvas(head, tmp_path):
    # The moving scan's spot is on the right until the transform rotates it by 180 degrees.
    rotation = Affine.rigid((0, 0, 180))
    moving = Volume(head.data, Grid(GRID.shape, rotation.matrix @ GRID.affine))
    locations = Section("Places", [Table((), [[Jump("The spot", (-30, 0, 0))]])])
    summary = build_summary(reasons=[MARKUP], settings={"name": MARKUP})
    background, before = (
        Scan.of(apply_layout(head, LAYOUTS[29]), "Fixed"),
        Scan.of(moving, "Moving"),
    )
    after = before.with_transform(rotation)
    viewer_block = viewer(
        View.around(background.extent()),
        [background],
        before=[before],
        after=[after, Edges("Edges", after)],
    )
    html = render_page(summary, "Title", [locations, Section("Explore", [viewer_block])])
    (tmp_path / "report.html").write_text(html, "utf-8")
    with open_report(tmp_path / "report.html") as page:

        def capture_axial_slice():
            screen = decode_pixels(page.locator("canvas").screenshot())
            return screen[12:-12, 12 : screen.shape[1] * 3 // 10]

        def count_orange_pixels(pixels):
            return (pixels[..., 0] - pixels[..., 2] > 120).sum()

        assert page.locator(".verdict li").inner_text() == MARKUP
        assert "not a medical device" in page.locator("footer").inner_text()
        page.get_by_text("The spot").click()
        assert page.locator("output").inner_text().startswith("L 30.0")
        assert count_orange_pixels(capture_axial_slice()) > 100
        page.locator("[name=layer]").uncheck()
        fixed = capture_axial_slice()
        assert count_orange_pixels(fixed) == 0
        assert locate_marker(fixed) < 0.45
        page.locator("[name=fade]").fill("1")
        assert locate_marker(capture_axial_slice()) == pytest.approx(locate_marker(fixed), abs=0.02)
        page.locator("[value=before]").check()
        assert locate_marker(capture_axial_slice()) > 0.55


def test_render_registration_page_embeds_before_and_after(head):
    rotation = Affine.rigid((0, 0, 180))
    volumes = extract_volumes(
        render_registration_page(build_summary(), head, transform_header(head, rotation), rotation)
    )
    for state, side in (("before", 1), ("after", -1)):
        volume = volumes["Moving", state]
        marker = volume.grid.to_world(np.argwhere(volume.data == volume.data.max()).mean(axis=0))
        assert side * marker[0] > 15


def test_render_mask_page_outline_matches_mask(head):
    mask = make_ellipsoid(GRID, BRAIN_RADII)
    html = render_mask_page(build_summary(), head, mask, head, IDENTITY)
    outline = extract_volumes(html)["Brain mask", ""]
    radii = np.linalg.norm(outline.grid.to_world(np.argwhere(outline.data)) / BRAIN_RADII, axis=1)
    assert np.abs(radii - 1).max() < 0.06
    assert html.index('class="verdict') < html.index("<img") < html.index('id="viewer"')


def test_render_intraop_page_maps_displacement(head):
    grid = Grid.from_centre(60, 0.8, (-30, 0, 10))
    sweep = make_ellipsoid(grid, 20, grid.centre)
    ultrasound = sweep.with_data(make_texture(grid).data * sweep.data)
    warp = make_smooth_warp(grid.with_spacing(3), 0.01, base=Affine.rigid(shift=(2.7, 0, 3.6)))
    html = render_intraop_page(build_summary(), ultrasound, sweep, head, warp)
    assert "Shift, 0 to 5 mm" in html
    codes = extract_volumes(html)["Shift", ""].data
    assert np.median(codes[codes > 0]) == pytest.approx(5 + 250 * 4.5 / 5, abs=1)
    volume = extract_volumes(html)["Ultrasound", ""]
    assert (volume.data > 1).sum() * volume.grid.voxel_volume == pytest.approx(33_510, rel=0.05)
    assert sum("5 mm grid" in text for text, _ in extract_pictures(html)) == 3


def test_render_intraop_page_limits_size_of_noise():
    grid = Grid.from_centre(200, 0.6)
    noise = Volume(np.random.default_rng(0).random(grid.shape, np.float32), grid)
    sweep = noise.with_data(np.ones(grid.shape, bool))
    html = render_intraop_page(build_summary(), noise, sweep, noise, Affine.rigid(shift=(1, 2, 3)))
    assert 6e6 < len(html.encode()) < 15e6


def test_render_page_shows_units_and_missing_reasons():
    mask = {"volume_ml": 1234.5, "hd95_mm": None, "unavailable": {"hd95_mm": "it is empty"}}
    html = render_page(build_summary(measures={"mask": mask, "rows": [{"a": 0.5}]}), "Title", [])
    assert all(
        text in html for text in ("Volume (mL)", "1234", "HD95 (mm)", "it is empty", "0.500")
    )
    assert "niivue" not in html
    assert format_label("mean_tre_mm") == "Mean TRE (mm)"
