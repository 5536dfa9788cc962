"""What the loss takes and gives, for one feature map and for several."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class FeatureMap(NamedTuple):
    """One map's features and heads."""

    ranked: Tensor | None
    """The rows that choose experts: the real ones for the discriminator, the fakes for the generator."""
    plain: Tensor | None
    """The discriminator's fakes."""
    weight: Tensor | None
    bias: Tensor | None
    target: Tensor | None = None
    """The generator's constant log q. None means uniform."""

    @staticmethod
    def of(inputs: tuple[Tensor | None, ...], weight: Tensor | None, bias: Tensor | None) -> "FeatureMap":
        """From the discriminator's `(real, fake)` or the generator's `(fake,)`."""
        return FeatureMap(inputs[0], inputs[1] if len(inputs) > 1 else None, weight, bias)

    def with_target(self, target: Tensor) -> "FeatureMap":
        return FeatureMap(self.ranked, self.plain, self.weight, self.bias, target)


class SharedInputs(NamedTuple):
    """What is the same for every map."""

    generator: bool
    labels: Tensor | None
    """The expert of each sample of the ranked rows."""
    fake_labels: Tensor | None
    """The same for the plain rows."""
    balance_scale: float | Tensor
    lcnn_scale: float | Tensor


class LossOutput(NamedTuple):
    """A loss to backpropagate, and its statistics for a log."""

    loss: Tensor
    """The weighted sum of the terms, and the only output with a gradient."""
    terms: dict[str, Tensor]
    """Each term by name, unweighted."""
    log_share: Tensor
    """`[M]`: the log of each head's mean softmax share of the real rows, or for the generator of the fake rows."""
    counts: Tensor
    """`[M]`, int64: the rows for which each head was an expert."""


class SummedLoss(NamedTuple):
    """The loss of several feature maps."""

    loss: Tensor
    """The sum of the maps' losses."""
    maps: list[LossOutput]
    """Each map's own loss and statistics."""


def total(terms: Sequence[Tensor | LossOutput | SummedLoss]) -> Tensor:
    losses = [term if isinstance(term, Tensor) else term.loss for term in terms]
    return losses[0] if len(losses) == 1 else torch.stack(losses).sum()


def summed(outputs: list[LossOutput]) -> SummedLoss:
    return SummedLoss(total(outputs), outputs)
