"""A registration network after SynthMorph (Hoffmann et al., 2022) that predicts a velocity."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from bregma.synthesis.presets import ModelConfig

_SQUARING_COUNT = 4
_WINDOW_SIZE = 7


def _build_layer(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv3d(inputs, outputs, 3, stride, 1)
    nn.init.kaiming_normal_(convolution.weight, 0.2)
    return nn.Sequential(convolution, nn.LeakyReLU(0.2))


def _resize_to(values: Tensor, reference: Tensor) -> Tensor:
    resized: Tensor = functional.interpolate(values, reference.shape[2:], mode="trilinear")
    return resized


def _compute_local_mean(values: Tensor) -> Tensor:
    for axis in range(3):
        size = [_WINDOW_SIZE if other == axis else 1 for other in range(3)]
        padding = [n // 2 for n in size]
        values = functional.avg_pool3d(values, size, 1, padding, count_include_pad=False)
    return values


class SynthMorph(nn.Module):
    """Maps (batch, 2, x, y, z) fixed and moving images to a 3-channel velocity in voxels."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.width
        self.fine = nn.Sequential(_build_layer(8, width, 2), _build_layer(width, width))
        self.coarse = nn.Sequential(
            _build_layer(width, 2 * width, 2), _build_layer(2 * width, 2 * width)
        )
        self.joined, self.last = _build_layer(3 * width, width), nn.Conv3d(width + 3, 3, 3, 1, 1)
        nn.init.zeros_(self.last.weight)

    def forward(self, images: Tensor) -> Tensor:
        centred = images - _compute_local_mean(images)
        images = centred / (_compute_local_mean(centred**2).sqrt() + 0.02)
        # Optical flow terms as input features greatly shorten training.
        gradients = torch.cat(torch.gradient(images.mean(1, keepdim=True), dim=(2, 3, 4)), 1)
        force = gradients * (images[:, :1] - images[:, 1:])
        flow = _compute_local_mean(force) / (
            _compute_local_mean(gradients.square().mean(1, keepdim=True)) + 0.02
        )
        fine = self.fine(torch.cat([images, gradients, flow], 1))
        features = self.joined(torch.cat([fine, _resize_to(self.coarse(fine), fine)], 1))
        velocity = self.last(torch.cat([0.3 * features, _resize_to(flow, fine)], 1))
        return _resize_to(velocity.float(), images)


def warp_tensor(values: Tensor, displacement: Tensor) -> Tensor:
    """Sample (batch, channels, x, y, z) `values` at each voxel plus its displacement in voxels."""
    sizes = displacement.shape[2:]
    axes = [torch.arange(size, device=values.device) for size in sizes]
    positions = torch.stack(torch.meshgrid(axes, indexing="ij"), -1) + displacement.movedim(1, -1)
    normalised = 2 * positions / (positions.new_tensor(sizes) - 1) - 1
    return functional.grid_sample(
        values, normalised.flip(-1), padding_mode="border", align_corners=True
    )


def integrate_velocity(velocity: Tensor) -> Tensor:
    """Integrate a stationary velocity by scaling and squaring at half resolution."""
    displacement: Tensor = functional.avg_pool3d(velocity, 2) / 2 ** (_SQUARING_COUNT + 1)
    for _ in range(_SQUARING_COUNT):
        displacement = displacement + warp_tensor(displacement, displacement)
    return 2 * _resize_to(displacement, velocity)
