from dataclasses import replace

import numpy as np

from bregma.cortex.parcellation import CorticalRegion
from bregma.report.blocks import Section
from bregma.report.page import render_page
from bregma.report.surface_viewer import ScalarMap, build_surface_viewer
from browsing import build_summary, decode_pixels, open_report
from fsaverage_support import build_fsaverage_cortex


def test_build_surface_viewer_shows_each_side_with_its_own_values(tmp_path):
    cortex = build_fsaverage_cortex()[0]
    values = [np.zeros(10242), np.ones(10242)]
    scores = ScalarMap("Score", values, (0, 1), ((255, 0, 0), (0, 255, 0)))
    region = CorticalRegion("</script><b>", (1, 2, 3))
    regions = [replace(p, regions=dict.fromkeys(p.regions, region)) for p in cortex.parcellations]
    viewer = replace(build_surface_viewer(cortex, [scores], regions), initial_side="right")
    section = Section("Surfaces", [viewer])
    path = tmp_path / "report.html"
    path.write_text(render_page(build_summary(), "Cortex", [section]), "utf-8")
    with open_report(path) as page:
        root = page.locator("#surface-viewer[data-ready]")
        root.locator("canvas").dblclick()
        assert root.locator("output").text_content() == "Right, </script><b>, ≥ 1.0"
        root.get_by_label("Left").check()
        root.locator("canvas").dblclick()
        assert root.locator("output").text_content() == "Left, </script><b>, ≤ 0.0"
        root.get_by_label("Both").check()
        red, green, _ = np.moveaxis(decode_pixels(root.locator("canvas").screenshot()), -1, 0)
    centre = red.shape[1] / 2
    assert np.nonzero(red > green + 80)[1].mean() < centre - 30
    assert np.nonzero(green > red + 80)[1].mean() > centre + 30
