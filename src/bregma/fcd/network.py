"""The layers of the dysplasia classifier. Importing this module imports PyTorch."""

from collections.abc import Mapping

import torch
from torch import nn
from torch.nn import functional

from bregma.compute import Array


class _BlockConvolution(nn.Conv3d):
    """A convolution whose stride is its width, as a matrix product, which is faster on a CPU."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        width, blocks = self.stride[0], input.movedim(1, -1)
        for axis in (3, 2, 1):
            blocks = blocks.unflatten(axis, (-1, width))
        blocks = blocks.permute(0, 1, 3, 5, 2, 4, 6, 7).flatten(4)
        return functional.linear(blocks, self.weight.movedim(1, -1).flatten(1)).movedim(-1, 1)


class PatternNetwork(nn.Sequential):
    """A network from 1 mm input channels to log odds every 4 mm.

    Its receptive field has a radius of about 15 mm.
    """

    def __init__(self) -> None:
        def build_layer(
            in_channels: int, out_channels: int, kernel_size: int, stride: int = 1
        ) -> nn.Module:
            convolution = (_BlockConvolution if kernel_size == stride else nn.Conv3d)(
                in_channels, out_channels, kernel_size, stride, (kernel_size - 1) // 2, bias=False
            )
            return nn.Sequential(convolution, nn.BatchNorm3d(out_channels), nn.ReLU(inplace=True))

        super().__init__(
            build_layer(8, 32, 2, 2),
            build_layer(32, 16, 1),
            build_layer(16, 24, 3),
            build_layer(24, 56, 2, 2),
            build_layer(56, 56, 3),
            build_layer(56, 56, 3),
            nn.Conv3d(56, 1, 1),
        )

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Array]) -> "PatternNetwork":
        """Return a network in evaluation mode with a copy of `tensors`."""
        network = cls()
        network.load_state_dict({name: torch.tensor(array) for name, array in tensors.items()})
        return network.eval()

    def get_tensors(self) -> dict[str, Array]:
        """Return a contiguous copy of the weights."""
        return {name: tensor.cpu().numpy().copy() for name, tensor in self.state_dict().items()}

    def get_filters(self) -> list[torch.Tensor]:
        """Return the kernels of every convolution except the last."""
        return [layer.weight for layer in self.modules() if isinstance(layer, nn.Conv3d)][:-1]
