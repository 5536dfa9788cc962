"""What the loss's launchers take and give for one feature map."""

from typing import NamedTuple

from torch import Tensor


class MapInputs(NamedTuple):
    """One map's rows, as `[N, F]` or `[N, F, positions]`, and its heads. With no weight the rows are the logits."""

    ranked: Tensor | None
    plain: Tensor | None
    weight: Tensor | None
    bias: Tensor | None

    @property
    def features(self) -> Tensor:
        """The first set of rows that is present."""
        features = self.plain if self.ranked is None else self.ranked
        assert features is not None
        return features

    @property
    def heads(self) -> int:
        return self.features.shape[1] if self.weight is None else self.weight.shape[0]


class Results(NamedTuple):
    """One map's loss and its statistics."""

    loss: Tensor
    terms: Tensor
    log_share: Tensor
    counts: Tensor


class Saved(NamedTuple):
    """What the forward pass leaves for the backward kernel."""

    logit_grads: Tensor
    """`[rows, M]`: d loss / d logit, without the balance and load terms, which need every row."""
    log_probs: Tensor
    """`[ranked rows, M]`: log softmax(s / tau)."""
    share_stats: Tensor
    """`[3, M]`: each head's largest `log_probs`, 1 / Σ exp(log_probs − that), and d loss / d log_share."""
