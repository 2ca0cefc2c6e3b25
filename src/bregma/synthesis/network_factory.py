"""Construction of networks, and conversion between networks and `Weights`."""

from collections.abc import Callable

import torch
from torch import nn

from bregma.compute import Array
from bregma.devices import MEMORY_FORMATS, get_device
from bregma.errors import InputError
from bregma.synthesis.networks.published_resvit import PublishedResViT
from bregma.synthesis.networks.resvit import ResViT
from bregma.synthesis.networks.syndiff import SynDiff
from bregma.synthesis.networks.synthmorph import SynthMorph
from bregma.synthesis.networks.unet import UNet
from bregma.synthesis.networks.virtual_imri import VirtualImri
from bregma.synthesis.presets import ModelConfig, Weights

NETWORK_CLASSES: dict[str, Callable[[ModelConfig], nn.Module]] = {
    "published_resvit": PublishedResViT,
    "virtual_imri": VirtualImri,
    "unet": UNet,
    "resvit": ResViT,
    "syndiff": SynDiff,
    "synthmorph": SynthMorph,
}


def move_network_to_device(network: nn.Module, config: ModelConfig) -> nn.Module:
    """Move `network` to the device, in the memory format of `to_device`."""
    memory_format = MEMORY_FORMATS[config.dimensions]
    moved: nn.Module = network.to(get_device(), memory_format=memory_format)  # type: ignore[call-overload]
    return moved


def build_network(config: ModelConfig) -> nn.Module:
    """Build a randomly initialised network on the device."""
    return move_network_to_device(NETWORK_CLASSES[config.family](config), config)


def load_network(weights: Weights) -> nn.Module:
    """Build the network of `weights.config` and load `weights.tensors` into it."""
    network = build_network(weights.config)
    try:
        network.load_state_dict(
            {name: torch.tensor(tensor) for name, tensor in weights.tensors.items()}
        )
    except RuntimeError as error:
        raise InputError(f"the tensor names or shapes do not match {weights.config}") from error
    return network


def export_tensors(network: nn.Module) -> dict[str, Array]:
    """Copy the state dictionary of `network` to NumPy arrays."""
    return {name: value.cpu().numpy().copy() for name, value in network.state_dict().items()}
