"""The ribbon network in PyTorch, for training. `bregma.preprocessing.ribbon_network` runs it."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from bregma.preprocessing.atlas import Region
from bregma.preprocessing.ribbon_network import MAX_TISSUE_INTENSITY, combine_terms

_WIDTHS = (32, 48, 64)  # at 2, 4 and 8 mm


class ResidualBlock(nn.Module):
    """Two convolutions that start as the identity, so that training needs no normalisation."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Conv3d(channel_count, channel_count, 3, 1, 1) for _ in range(2)
        )
        nn.init.zeros_(self.second.weight)

    def forward(self, features: Tensor) -> Tensor:
        residual: Tensor = self.second(functional.relu(self.first(features), inplace=True))
        return features + residual


class RibbonNetwork(nn.Module):
    """A residual U-Net whose head gives the coefficients of `combine_terms`."""

    def __init__(self) -> None:
        super().__init__()
        finest = _WIDTHS[0]
        self.stem = nn.Conv3d(1, finest, 4, 2, 1)
        self.region_embedding = nn.Embedding(Region.WHITE + 1, finest)
        nn.init.normal_(self.region_embedding.weight, std=0.1)
        self.encoder = nn.ModuleList(
            [
                nn.Sequential(nn.ReLU(inplace=True), nn.Conv3d(finest, finest, 3, 1, 1)),
                *(ResidualBlock(width) for width in _WIDTHS[1:]),
            ]
        )
        self.downsample = nn.ModuleList(nn.Conv3d(*pair, 2, 2) for pair in pairwise(_WIDTHS))
        self.upsample = nn.ModuleList(
            nn.ConvTranspose3d(*pair, 2, 2) for pair in pairwise(reversed(_WIDTHS))
        )
        self.decoder = nn.ModuleList(ResidualBlock(width) for width in reversed(_WIDTHS))
        self.head = nn.ConvTranspose3d(finest, 8, 2, 2)

    def forward(self, image: Tensor, regions: Tensor) -> Tensor:
        """Return the (batch, 2, x, y, z) logits of lying inside the white and the pial surface.

        Args:
            image: (batch, 1, x, y, z) at 1 mm, 1 in white matter and 0 outside the brain mask.
            regions: (batch, x / 2, y / 2, z / 2) `Region` values of the registered atlas.
        """
        # The lobes share one embedding, since the atlas's gyri are not the subject's.
        prior = self.region_embedding(regions.clamp(max=Region.WHITE)).permute(0, 4, 1, 2, 3)
        features, skips = self.encoder[0](self.stem(4 * image - 2) + prior), []
        for level, downsample in enumerate(self.downsample):
            skips.append(features)
            features = self.encoder[level + 1](downsample(features))
        features = self.decoder[0](features)
        for level, upsample in enumerate(self.upsample):
            features = self.decoder[level + 1](upsample(features) + skips.pop())
        coefficients = self.head(features).float().transpose(0, 1).contiguous()
        clipped = image.clamp(max=MAX_TISSUE_INTENSITY)
        local_mean = functional.avg_pool3d(clipped, 3, 1, 1)
        logits = combine_terms(coefficients, image[:, 0], clipped[:, 0], local_mean[:, 0])
        return torch.stack(logits, dim=1)
