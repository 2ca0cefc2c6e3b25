"""ResViT against its authors' output at full size: python benchmarks/published.py DATA"""

import sys
from pathlib import Path

import numpy as np

from bregma.synthesis.resvit_pipeline import normalise_ultrasound, predict_volume
from harness import print_markdown_table, run_sections

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from published_support import assert_matches, load_fixture


def measure_reference_error(data, scratch):
    """Print each model's largest difference from the reference, and fail above the tolerance."""
    rows = []
    for name in ("resvit_25d", "resvit_3d"):
        config, network, expected = load_fixture(name, scratch)
        output = predict_volume(network, config, normalise_ultrasound(expected["e2e_us"])[0])
        assert_matches(expected, e2e_out=output)
        rows.append((name, f"{np.abs(output - expected['e2e_out']).max():.1e}"))
    print_markdown_table(("Model", "Largest difference"), rows)


if __name__ == "__main__":
    run_sections(reference=measure_reference_error)
