"""A discriminator as every task uses it: samples to a list of feature maps, with heads on each."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastmcl.loss.head_list import discriminator_losses, generator_losses
from fastmcl.loss.maps import SummedLoss
from fastmcl.loss.modules import MCLHead
from fastmcl.tasks.penalties import r1_penalty

Maps = list[Tensor]
"""Each is `[N, F]`, or `[N, F, *positions]` for a patch discriminator."""


def as_maps(features: Tensor | Sequence[Tensor]) -> Maps:
    return [features] if isinstance(features, Tensor) else list(features)


class Critic:
    """A view of networks that the task owns, so that checkpoints keep the task's names for them."""

    def __init__(
        self,
        body: Callable[..., Tensor | Sequence[Tensor]],
        heads: Iterable[MCLHead],
        frozen: Callable[[Tensor], Any] = lambda samples: samples,
    ) -> None:
        """`frozen` comes before the body and learns nothing: the augmentation, or a pretrained network."""
        self.body, self.heads, self.frozen = body, list(heads), frozen

    def features(self, samples: Tensor, *conditions: Tensor) -> Maps:
        return self.learned_features(self.frozen(samples), *conditions)

    def learned_features(self, frozen_output: Any, *conditions: Tensor, **options: Any) -> Maps:
        return as_maps(self.body(frozen_output, *conditions, **options))

    def discriminator_loss(self, real: Maps, fake: Maps, **options: Any) -> SummedLoss:
        """`options` are those of `MCLHead.discriminator_loss`."""
        return discriminator_losses(self.heads, real, fake, **options)

    def generator_loss(self, fake: Maps, **options: Any) -> SummedLoss:
        return generator_losses(self.heads, fake, **options)

    def r1(self, real: Tensor, *conditions: Tensor, experts: Tensor | None = None) -> Tensor:
        """The unweighted penalty on each sample's best heads, or on the head that `experts` gives it."""

        def scores(samples: Tensor) -> list[Tensor]:
            pairs = zip(self.heads, self.features(samples, *conditions), strict=True)
            if experts is None:
                return [head.score(features) for head, features in pairs]
            return [
                head(features)[torch.arange(len(experts), device=experts.device), experts] for head, features in pairs
            ]

        return r1_penalty(scores, real)

    def best_heads(self, samples: Tensor, *conditions: Tensor) -> Tensor:
        """`[N]`: each sample's best head on the first map, or the commonest among its patches'."""
        features = self.features(samples, *conditions)[0]
        return self.heads[0].assign(features)[:, 0].reshape(len(features), -1).mode(1).values
