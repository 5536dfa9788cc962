"""The loss of a discriminator that gives several feature maps, each with heads of its own."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from fastmcl.loss.config import LossConfig
from fastmcl.loss.functional import DEFAULT_CONFIG
from fastmcl.loss.maps import SummedLoss, summed
from fastmcl.loss.modules import MCLHead, MCLLoss, Side, remembered_loss

Maps = Sequence[Tensor]


def discriminator_losses(heads: Iterable[MCLLoss], real: Maps | None, fake: Maps | None, **options: Any) -> SummedLoss:
    """Each head's `discriminator_loss` on its own map, with the same `options`, and their sum."""
    return _losses(list(heads), "discriminator", {"real": real, "fake": fake}, options)


def generator_losses(heads: Iterable[MCLLoss], fake: Maps, **options: Any) -> SummedLoss:
    """Each head's `generator_loss` on its own map, with the same `options`, and their sum."""
    return _losses(list(heads), "generator", {"fake": fake}, options)


def _one_for_each(name: str, maps: Maps | None, count: int) -> Sequence[Tensor | None]:
    if maps is None:
        return [None] * count
    if not isinstance(maps, list | tuple):
        raise ValueError(f"{name} must be a list of feature maps; got {type(maps).__name__}")
    if len(maps) != count or not count:
        raise ValueError(f"{name} has {len(maps)} feature maps, but there are heads for {count}")
    for index, features in enumerate(maps):
        if not isinstance(features, Tensor):
            raise ValueError(f"map {index}: {name} must be a tensor; got {type(features).__name__}")
    return maps


def _can_share_launches(heads: list[MCLLoss]) -> bool:
    """Whether the heads are distinct modules, with the same settings and no loss of their own."""
    first = heads[0]
    for index, head in enumerate(heads):
        for method in ("discriminator_loss", "generator_loss", "_loss"):
            if getattr(type(head), method, None) is not getattr(MCLLoss, method):
                return False
        if (head.config, head.backend, head.training) != (first.config, first.backend, first.training):
            return False
        if head._active_group() is not first._active_group() or any(head is other for other in heads[:index]):
            return False
    return True


def _losses(heads: list[MCLLoss], side: Side, halves: dict[str, Maps | None], options: dict[str, Any]) -> SummedLoss:
    pairs = list(zip(heads, *(_one_for_each(name, maps, len(heads)) for name, maps in halves.items()), strict=True))
    if len(heads) == 1 or not _can_share_launches(heads):
        return summed([getattr(head, f"{side}_loss")(*inputs, **options) for head, *inputs in pairs])
    for head in heads:
        head._before_loss()
    return remembered_loss(heads, [head(*inputs, loss="deferred") for head, *inputs in pairs], side, **options)


class MCLHeadList(nn.ModuleList):
    """An `MCLHead` or `MCLLoss` for each feature map. The maps may differ in size, dimensions, type and heads.

    Heads with the same config, backend and group share the kernels' launches.
    """

    @classmethod
    def from_layers(
        cls, layers: Iterable[nn.Module], heads: int = 10, config: LossConfig = DEFAULT_CONFIG, **options: Any
    ) -> "MCLHeadList":
        """`MCLHead.from_layer` of each layer, with its `options`."""
        return cls(MCLHead.from_layer(layer, heads, config, **options) for layer in layers)

    def discriminator_loss(self, real: Maps | None, fake: Maps | None, **options: Any) -> SummedLoss:
        """`options` are those of `MCLHead.discriminator_loss`, and apply to every map."""
        return self(real, fake, loss="discriminator", **options)

    def generator_loss(self, fake: Maps, **options: Any) -> SummedLoss:
        """`options` are those of `MCLHead.generator_loss`, and apply to every map."""
        return self(fake, loss="generator", **options)

    def forward(self, *inputs: Any, loss: Side | None = None, **options: Any) -> Any:
        """`heads(maps)` gives each map's logits. The loss methods come through here too, so that hooks see them."""
        heads: list[Any] = list(self)
        if loss is not None:
            return (generator_losses if loss == "generator" else discriminator_losses)(heads, *inputs, **options)
        (maps,) = inputs
        return [head(x) for head, x in zip(heads, _one_for_each("features", maps, len(heads)), strict=True)]
