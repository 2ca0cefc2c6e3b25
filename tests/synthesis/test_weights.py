import json
from dataclasses import replace

from safetensors import safe_open
from safetensors.numpy import save_file

from bregma import read_image, write_image
from bregma.synthesis.presets import hash_voxels
from bregma.synthesis.weights import read_bundled_weights, read_weights, write_weights
from support import LAYOUTS, apply_layout, make_oblique_grid, make_texture

RELEASED_HISTORY = "9 steps on 4 real pairs of Doe^Jane, H-17; 6 sweeps simulated from Roe_T1w"


def test_write_weights_drops_subject_ids_of_released_files(tmp_path):
    path, weights = tmp_path / "w.safetensors", read_bundled_weights()
    write_weights(weights, path)
    with safe_open(path, "numpy") as file:
        metadata = file.metadata() | {"trained_on": json.dumps([RELEASED_HISTORY])}
    del metadata["scan_hashes"]
    save_file(weights.tensors, path, metadata)
    released = read_weights(path)
    assert released.trained_on == (RELEASED_HISTORY,)
    write_weights(released, path)
    assert read_weights(path).trained_on == ("9 steps, 4 real pairs, 6 sweeps simulated",)


def test_was_trained_on_ignores_format_and_axis_order(tmp_path):
    scan, other_scan = (make_texture(make_oblique_grid(), seed) for seed in (0, 1))
    weights = replace(read_bundled_weights(), scan_hashes=frozenset([hash_voxels(scan)]))
    write_image(apply_layout(scan, LAYOUTS[29]), tmp_path / "scan.mgz")
    assert weights.was_trained_on(other_scan, read_image(tmp_path / "scan.mgz"))
    assert not weights.was_trained_on(other_scan)


def test_was_trained_on_recognises_bundled_training_cases(real_data):
    seen, unseen = (
        read_image(real_data / "ultrasound" / f"{name}-US-before.nii.gz")
        for name in ("Case24/Case24", "sweeps_only/Case3")
    )
    assert read_bundled_weights().was_trained_on(seen)
    assert not read_bundled_weights().was_trained_on(unseen)
