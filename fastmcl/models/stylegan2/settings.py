"""StyleGAN2's own settings, and the layers' widths that follow from them."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from pydantic import Field

from fastmcl.config.schema import register_settings
from fastmcl.config.values import Count, Probability, Section, Weight, Whole
from fastmcl.errors import UserError
from fastmcl.models.grid import base_grid

WIDTH_KEYS = (
    "stylegan2.generator_widths", "stylegan2.discriminator_widths", "stylegan2.mapping_widths",
    "stylegan2.class_code_size",
)  # fmt: skip

Grid = tuple[int, int]
"""Rows and columns."""
Pairs = dict[int, tuple[int, int]]
"""For each resolution, the widths of its two feature maps. The first is the one further from the image."""


@register_settings("stylegan2")
class StyleGan2Settings(Section):
    wide_up_to: Count = 32
    """The largest side with `model.width` channels: 32 is the paper's configuration E, and 64 its F."""
    generator_widths: list[Count] = Field(default=[])
    """[Each layer's channels](stylegan2.md#layer-widths), in place of what `model.width` gives."""
    discriminator_widths: list[Count] = Field(default=[])
    """The same for the discriminator."""
    mapping_widths: list[Count] = Field(default=[])
    """The outputs of each mapping layer, in place of `model.latent`. The last is the size of a style."""
    class_code_size: Count | Literal["auto"] = "auto"
    """The size of a class's embedding; by default `model.latent`."""
    mixing: Probability = 0.9
    """How often a training sample mixes two styles."""
    discriminator: Literal["resnet", "orig"] = "resnet"
    """Blocks with a skip connection, or without one, as NVIDIA's CIFAR-10 networks have them."""
    stddev_group: Count = 4
    """At most this many samples share a minibatch standard deviation."""
    conv_clamp: Weight = 256.0
    """The largest output of a convolution, which keeps fp16 from overflowing; 0 sets no limit."""
    discriminator_clamp: Weight | Literal["auto"] = "auto"
    """The discriminator's own limit; by default `stylegan2.conv_clamp`."""
    freeze_d: Whole = 0
    """[FreezeD](stylegan2.md#freezed): how many of the discriminator's first layers keep the weights of
    `--init-from`."""


DEFAULT_SETTINGS = StyleGan2Settings()


def resolutions(height: int, width: int) -> list[int]:
    """What each stage is called: the power of two nearest to the side of a square of its area."""
    rows, columns, doublings = base_grid(height, width)
    first = 2 ** round(math.log2(rows * columns) / 2)
    return [first << stage for stage in range(doublings + 1)]


def channels_by_side(size: int, width: int, wide_up_to: int) -> dict[int, int]:
    """From 4 px up. Past `wide_up_to` the channels halve as the side doubles."""
    return {2**p: max(1, min(width, width * wide_up_to // 2**p)) for p in range(2, size.bit_length())}


def _pairs(usual: Mapping[int, int], listed: Sequence[int]) -> Pairs:
    by_side = {4 << index: pair for index, pair in enumerate(zip(listed[::2], listed[1::2], strict=True))}
    return {side: by_side.get(side, (width, width)) for side, width in usual.items()}


def generator_widths(usual: Mapping[int, int], settings: StyleGan2Settings) -> Pairs:
    listed = settings.generator_widths
    if len(listed) % 2:
        raise UserError(f"stylegan2.generator_widths takes two widths for each resolution; got {len(listed)}")
    return _pairs(usual, listed)


def discriminator_widths(usual: Mapping[int, int], settings: StyleGan2Settings) -> tuple[int, Pairs]:
    """The dense layer's, and the convolutions'."""
    dense, *listed = settings.discriminator_widths or [usual[min(usual)]]
    if len(listed) % 2:
        raise UserError(
            "stylegan2.discriminator_widths takes the dense layer's width, and then two for each resolution; "
            f"got {1 + len(listed)}"
        )
    return dense, _pairs(usual, listed)


def mapping_widths(latent: int, depth: int, settings: StyleGan2Settings) -> list[int]:
    widths = settings.mapping_widths or [latent] * depth
    if len(widths) != depth:
        raise UserError(f"stylegan2.mapping_widths lists {len(widths)} layers, but model.depth is {depth}")
    return widths
