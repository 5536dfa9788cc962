"""The width of each StyleGAN2 layer: the one that the settings list, or else that of its resolution."""

from collections.abc import Mapping, Sequence

from fastmcl.config.stylegan2 import StyleGan2Settings
from fastmcl.errors import UserError

Pairs = dict[int, tuple[int, int]]
"""For each resolution, the widths of its two feature maps. The first is the one further from the image."""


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
