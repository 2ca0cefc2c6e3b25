from dataclasses import replace

import numpy as np
import pytest
import torch

from bregma.synthesis import inference, published
from bregma.synthesis.network_factory import build_network, export_tensors, load_network
from bregma.synthesis.networks import syndiff
from bregma.synthesis.networks.published_resvit import PublishedResViT
from bregma.synthesis.networks.swin import WindowAttention
from bregma.synthesis.presets import PRESETS, ModelConfig, TrainingPhase, Weights
from bregma.synthesis.published import predict_with_resvit
from bregma.synthesis.training import Trainer
from sweeps import create_blob_pair

GENERATORS = ["compact", "resvit-2.5d", "resvit-3d", "syndiff-2.5d"]


@pytest.fixture(autouse=True)
def torch_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("preset", GENERATORS)
def test_trainer_beats_constant_baseline_on_unseen_sweep(preset):
    config, training_config = PRESETS[preset]
    patch = 24 if config.dimensions == 3 else 32
    config = replace(config, width=6, patch=patch, blocks=3, contrasts=("t1",))
    phases = tuple(replace(phase, rate=1.5e-3) for phase in training_config.phases)
    training_config = replace(training_config, phases=phases, steps=70, batch=2, accumulation=1)
    trainer = Trainer(config, training_config, [create_blob_pair(0), create_blob_pair(1)])
    assert np.isfinite(list(trainer.run_steps())).all()
    unseen = create_blob_pair(2)
    inside, truth = unseen.echoes.inside.data, unseen.targets["t1"].data
    weights = Weights(config, trainer.get_tensors())
    if config.family == "published_resvit":
        prediction = predict_with_resvit(weights, unseen.echoes, truth[inside])
    else:
        (prediction,) = inference.predict_mri(weights, unseen.echoes, pass_count=1)
    assert np.mean((prediction.image.data - truth)[inside] ** 2) < 0.85 * truth[inside].var()


@pytest.mark.parametrize("preset", GENERATORS)
def test_trainer_supports_odd_width(preset):
    config, training_config = PRESETS[preset]
    config = replace(config, width=3, patch=32, blocks=3, contrasts=("t1",))
    training_config = replace(training_config, steps=1, batch=1, accumulation=1)
    (loss,) = Trainer(config, training_config, [create_blob_pair(0)]).run_steps()
    assert np.isfinite(loss)


@pytest.mark.parametrize(
    ("preset", "expected"), [("resvit-2.5d", 18_253_761), ("resvit-3d", 23_778_113)]
)
def test_resvit_preset_has_published_parameter_count(preset, expected):
    with torch.device("meta"):
        network = PublishedResViT(PRESETS[preset][0])
    assert sum(parameter.numel() for parameter in network.parameters()) == expected


@pytest.mark.parametrize(("dimensions", "expected"), [(2, -23.986), (3, -70.717)])
def test_load_network_reproduces_resvit_of_first_release(dimensions, expected):
    config, rng = ModelConfig("resvit", 2, 32, dimensions, blocks=3), np.random.default_rng(0)
    tensors = {
        name: rng.normal(0, 0.5, tensor.shape).astype("f4")
        for name, tensor in sorted(export_tensors(build_network(config)).items())
    }
    inputs = rng.normal(size=(1, config.inputs, *(36, 20, 12)[:dimensions])).astype("f4")
    output = load_network(Weights(config, tensors))(torch.from_numpy(inputs)).detach().numpy()
    assert np.sum(output * rng.normal(size=output.shape)) == pytest.approx(expected, abs=0.01)


def test_published_resvit_output_unchanged_by_enabling_attention():
    network = build_network(replace(PRESETS["resvit-2.5d"][0], width=4))
    slices = torch.randn(1, 3, 36, 44)
    enabled, network.attention = network(slices), False
    assert torch.allclose(enabled, network(slices), atol=1e-5)


@pytest.mark.parametrize(("shift", "receptive_field"), [(0, slice(4, 8)), (2, slice(2, 6))])
def test_window_attention_stays_within_window(shift, receptive_field):
    layer, features = WindowAttention(8, 3, 4, shift), torch.randn(1, 9, 10, 11, 8)
    perturbed = features.clone()
    perturbed[0, 5, 5, 5, 0] += 3
    expected = torch.zeros(9, 10, 11, dtype=bool)
    expected[receptive_field, receptive_field, receptive_field] = True
    assert torch.equal((layer(perturbed) - layer(features))[0].abs().amax(-1) > 1e-6, expected)


def test_sample_posterior_matches_forward_distribution():
    clean, step = torch.full((4, 1, 200, 200), 0.7), torch.arange(4)
    previous, noisier = syndiff.sample_forward_pair(clean, step)
    reversed_step = syndiff.sample_posterior(clean, noisier, step, torch.randn_like(clean))
    for moment in (lambda x: x, lambda x: x**2, lambda x: x * noisier):
        assert torch.allclose(
            moment(reversed_step).mean((2, 3)), moment(previous).mean((2, 3)), atol=0.04
        )


class IdentityNetwork(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config

    def forward(self, inputs):
        middle = self.config.context // 2 if self.config.dimensions == 2 else 0
        return inputs[:, [middle] * self.config.outputs]


@pytest.mark.parametrize("preset", GENERATORS)
def test_predict_mri_preserves_voxel_positions(preset, monkeypatch):
    config = replace(PRESETS[preset][0], patch=24 if preset == "resvit-3d" else 64)
    config = replace(config, family=config.family.removeprefix("published_"))
    monkeypatch.setattr(inference, "load_network", lambda weights: IdentityNetwork(config))
    pair = create_blob_pair(0)
    target = pair.targets["t1"]
    echoes = replace(pair.echoes, image=target.with_data((1 + target.data) / (1 - target.data)))
    (prediction,) = inference.predict_mri(Weights(config, {}), echoes)
    middle = np.s_[18:38, 18:38, 8:36]
    assert np.abs(prediction.image.data - target.data)[middle].mean() < 0.03
    assert prediction.deviation.data[middle].max() < 2e-3


@pytest.mark.parametrize("preset", ["resvit-2.5d", "resvit-3d"])
def test_predict_with_resvit_preserves_voxel_positions(preset, monkeypatch):
    config = replace(PRESETS[preset][0], patch=24 if preset == "resvit-3d" else 64)
    monkeypatch.setattr(published, "load_network", lambda weights: IdentityNetwork(config))
    pair = create_blob_pair(0)
    image = pair.targets["t1"].with_data(1 + pair.targets["t1"].data)
    echoes = replace(pair.echoes, image=image)
    prediction = predict_with_resvit(Weights(config, {}), echoes, np.array([-1 / 3, 1 / 3]))
    middle = np.s_[18:38, 18:38, 8:36]
    assert (
        np.corrcoef(prediction.image.data[middle].ravel(), image.data[middle].ravel())[0, 1] > 0.98
    )


def test_trainer_updates_transformer_only_in_second_phase():
    config, training_config = PRESETS["resvit-2.5d"]
    config = replace(config, width=2, patch=32, contrasts=("t1",))
    training_config = replace(
        training_config,
        phases=(TrainingPhase(1, 1e-2, False), TrainingPhase(1, 1e-2)),
        steps=6,
        batch=1,
    )
    trainer = Trainer(config, training_config, [create_blob_pair(0)])
    name = "arts.4.trans.layers.0.attn.qkv.weight"
    initial = trainer.get_tensors()[name]
    changed = [
        not np.array_equal(trainer.get_tensors()[name], initial) for _ in trainer.run_steps()
    ]
    assert changed[:3] == [False] * 3 and changed[-1]
