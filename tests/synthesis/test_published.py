"""The published models against their authors' outputs on generated weights."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from bregma import InputError
from bregma.geometry import Affine, Grid, Volume
from bregma.synthesis.resvit_pipeline import normalise_ultrasound, predict_volume
from bregma.synthesis.virtual_imri_pipeline import run_virtual_imri
from bregma.synthesis.weights import read_weights
from published_support import assert_matches, load_fixture, record_calls


@pytest.mark.parametrize("name", ["resvit_25d", "resvit_3d"])
def test_predict_volume_reproduces_resvit_reference(name, tmp_path):
    config, network, expected = load_fixture(name, tmp_path)
    swin_calls = record_calls(network.arts[4].trans)
    output = network(torch.from_numpy(expected["x"]))
    assert_matches(
        expected, swin4_input=swin_calls[0][0], swin4_result=swin_calls[0][1], out=output
    )

    normalised, mask, window = normalise_ultrasound(expected["e2e_us"])
    assert_matches(expected, e2e_normalised=normalised, e2e_mask=mask, e2e_window=window)
    # benchmarks/published.py checks every slice, and the full cube size.
    if config.dimensions == 2:
        calls, output = record_calls(network), predict_volume(network, config, normalised[..., :3])
        assert_matches({"e2e_out": expected["e2e_out"][..., :2]}, e2e_out=output[..., :2])
        assert_matches(expected, e2e_slice0_input=calls[0][0], e2e_slice0_out=calls[0][1])
    else:
        output = predict_volume(network, replace(config, patch=32), normalised)
        assert_matches(expected, e2e_out_patch32=output)


def test_run_virtual_imri_reproduces_reference(tmp_path):
    _, network, expected = load_fixture("virtual_imri", tmp_path)
    inputs = torch.from_numpy(expected["x"])
    names = ("g2_out", "g2_m", "g2_c", "g2_cavity", "g2_base")
    outputs = dict(zip(names, network.g2(inputs), strict=True))
    assert_matches(expected, g1_field=network.g1(inputs), **outputs)

    ultrasound, mri = (
        Volume(expected[name], Grid(expected[name].shape, expected[f"{name}_affine"]))
        for name in ("e2e_us", "e2e_mr")
    )
    g1_calls, g2_calls = record_calls(network.g1), record_calls(network.g2)
    result = run_virtual_imri(network, ultrasound, mri, Affine(expected["e2e_T"]))
    assert_matches(
        expected,
        e2e_grid_affine=result.ultrasound.grid.affine,
        e2e_grid_us=result.ultrasound.data,
        e2e_fov=result.field_of_view,
        e2e_window=result.window,
        e2e_g1_input=g1_calls[0][0],
        e2e_g1_field=g1_calls[0][1],
        e2e_g2_w=g2_calls[0][0][:, 1:],
        e2e_g2_out=g2_calls[0][1].image,
        e2e_virtual=result.image,
        e2e_rewrite=result.rewrite,
        e2e_cavity=result.cavity,
        e2e_displacement=result.displacement_mm,
    )


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        ([1, 2], "expected a checkpoint of ResViT"),
        ({"G": Path("not a tensor")}, "only tensors and plain values"),
        ({"G": {"enc.1.bias": torch.zeros(4)}}, r"arts.0.cnn.b.1.bias: expected shape \(16,\)"),
        ({"G": {"enc.0.bias": torch.zeros(999)}}, "width of 2 to 48, received 999"),
    ],
)
def test_read_weights_refuses_other_checkpoints(checkpoint, message, tmp_path):
    torch.save(checkpoint, tmp_path / "model.pth")
    with pytest.raises(InputError, match=rf"model\.pth: .*{message}"):
        read_weights(tmp_path / "model.pth")
