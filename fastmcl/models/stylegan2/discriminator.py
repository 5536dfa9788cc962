"""StyleGAN2's residual discriminator."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from fastmcl.errors import UserError
from fastmcl.layers.low_pass import LowPass
from fastmcl.layers.minibatch_stddev import MinibatchStdDev
from fastmcl.models.grid import base_grid
from fastmcl.models.registry import Inheritance, Weights
from fastmcl.models.stylegan2.equalised import Conv, Linear, activate
from fastmcl.models.stylegan2.settings import (
    DEFAULT_SETTINGS,
    Grid,
    StyleGan2Settings,
    discriminator_widths,
    resolutions,
)
from fastmcl.models.stylegan2.transfer import inherit_discriminator


class _Block(nn.Module):
    def __init__(self, widths: tuple[int, int], outputs: int, clamp: float, is_residual: bool) -> None:
        super().__init__()
        middle, inputs = widths
        self.conv, self.clamp = Conv(inputs, middle, 3), clamp
        self.down = nn.Sequential(LowPass(middle, padding=2), Conv(middle, outputs, 3, stride=2))
        self.skip = None
        if is_residual:
            self.skip = nn.Sequential(LowPass(inputs, padding=1, stride=2), Conv(inputs, outputs, 1, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        halved = self.down(activate(self.conv(x), clamp=self.clamp))
        if self.skip is None:
            return activate(halved, clamp=self.clamp)
        gain = math.sqrt(0.5)
        return activate(halved, gain, self.clamp * gain) + self.skip(x) * gain


class Discriminator(nn.Module):
    takes_joint_batch = True

    def __init__(
        self,
        channels: int,
        widths: dict[int, int],
        grid: Grid = (4, 4),
        classes: int = 0,
        settings: StyleGan2Settings = DEFAULT_SETTINGS,
    ) -> None:
        super().__init__()
        self.feature_count, pairs = discriminator_widths(widths, settings)
        self.resolutions, self.grid, is_residual = list(widths), grid, settings.discriminator == "resnet"
        self.clamp = settings.conv_clamp if settings.discriminator_clamp == "auto" else settings.discriminator_clamp
        self.from_image = Conv(channels, pairs[max(pairs)][1], 1)
        self.blocks = nn.Sequential(
            *(_Block(pairs[side], pairs[side // 2][1], self.clamp, is_residual) for side in [*pairs][:0:-1])
        )
        self.minibatch_stddev = MinibatchStdDev(settings.stddev_group)
        outputs, inputs = pairs[min(pairs)]
        self.conv = Conv(inputs + 1, outputs, 3)
        self.dense = Linear(math.prod(grid) * outputs, self.feature_count)
        self.projection = nn.Parameter(torch.zeros(classes, 2 * self.feature_count)) if classes else None
        self._freeze(settings.freeze_d)

    def _freeze(self, count: int) -> None:
        layers = [self.from_image, *(layer for layer in self.blocks.modules() if isinstance(layer, Conv))]
        if count > len(layers):
            raise UserError(f"stylegan2.freeze_d must be at most {len(layers)} at this size; got {count}")
        for layer in layers[:count]:
            layer.requires_grad_(False)

    def inherit(self, trained: Weights, sample: tuple[int, ...]) -> Inheritance:
        if base_grid(*sample[1:])[:2] != self.grid:  # With as many cells, the dense layer would fit and be scrambled.
            trained = {key: tensor for key, tensor in trained.items() if not key.startswith("dense.")}
        return inherit_discriminator(self.state_dict(), self.resolutions, trained, resolutions(*sample[1:]))

    def forward(self, images: Tensor, classes: Tensor | None = None, first_samples: int | None = None) -> Tensor:
        """With `first_samples`, that many images and the rest each get their own minibatch deviation."""
        x = self.blocks(activate(self.from_image(images), clamp=self.clamp))
        x = activate(self.conv(self.minibatch_stddev(x, first_samples)), clamp=self.clamp)
        features = activate(self.dense(x.permute(0, 2, 3, 1).flatten(1)))
        if self.projection is None:
            return features
        assert classes is not None
        # Under a linear head this is a projection discriminator: a shared output plus one for the class.
        gains, shifts = embedding(classes, self.projection).chunk(2, dim=1)
        return (features * (1 + gains) + shifts).to(features.dtype)
