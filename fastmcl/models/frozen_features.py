"""Images as a pretrained critic sees them: its backbones' maps, standardised for the data, and each image's code."""

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

from fastmcl.models.backbone import Backbone

THUMBNAIL_SIDE, THUMBNAIL_WEIGHT = 4, 3.0
LATER_WEIGHT = 2.0
"""Of the further backbones' features in a description. They have fewer channels than the first."""
SPREAD_FLOOR = 0.1
"""As a part of a map's mean spread. It keeps a channel that hardly varies from being amplified."""


class FrozenFeatures(nn.Module):
    """Its state is what was measured on the data. The backbones are outside it, and so in no checkpoint."""

    channel_means: Tensor
    channel_gains: Tensor
    centre: Tensor
    basis: Tensor

    def __init__(self, backbones: list[Backbone], blank: Tensor, code_size: int) -> None:
        """`blank` is a batch of images of the right shape."""
        super().__init__()
        self.backbones = backbones
        self.shapes = [[tuple(x.shape[1:]) for x in backbone(blank)] for backbone in backbones]
        self._channels = [shape[0] for shapes in self.shapes for shape in shapes]
        self.register_buffer("channel_means", blank.new_zeros(sum(self._channels)))
        self.register_buffer("channel_gains", blank.new_ones(sum(self._channels)))
        size = self.describe(blank).shape[1]
        self.register_buffer("centre", blank.new_zeros(size))
        self.register_buffer("basis", blank.new_zeros(size, code_size))

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [x for backbone in self.backbones for x in backbone(images)]
        means, gains = (
            x[:, None, None].to(maps[0].dtype).split(self._channels) for x in (self.channel_means, self.channel_gains)
        )
        return [(x - mean) * gain for x, mean, gain in zip(maps, means, gains, strict=True)]

    def standardise(self, batches: list[Tensor]) -> None:
        """Give each channel a mean of 0 and a spread near 1 over these images. Call it once."""
        moments = [
            torch.cat(
                [torch.stack([x.float().mean((0, 2, 3)), x.float().square().mean((0, 2, 3))]) for x in self(images)], 1
            )
            for images in batches
        ]
        mean, square = torch.stack(moments).mean(0)
        spreads = (square - mean.square()).clamp(min=1e-6).sqrt().split(self._channels)
        self.channel_means.copy_(mean)
        self.channel_gains.copy_(torch.cat([1 / (x + SPREAD_FLOOR * x.mean()) for x in spreads]))

    def describe(self, images: Tensor, maps: list[Tensor] | None = None) -> Tensor:
        """Each map's mean, and a thumbnail."""
        maps, first = self(images) if maps is None else maps[: len(self._channels)], len(self.shapes[0])
        means = [x.mean((2, 3), dtype=torch.float32) for x in maps]
        thumbnail = avg_pool2d(images.float(), [max(1, side // THUMBNAIL_SIDE) for side in images.shape[2:]])
        later = (LATER_WEIGHT * x for x in means[first:])
        return torch.cat([*means[:first], *later, THUMBNAIL_WEIGHT * thumbnail.flatten(1)], 1)

    def codes(self, descriptions: Tensor) -> Tensor:
        return ((descriptions - self.centre) @ self.basis).float()
