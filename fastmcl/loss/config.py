"""The loss's settings."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal, get_args

Kind = Literal["bce", "lsgan", "hinge"]
Reduction = Literal["mean", "batchmean", "sum"]
Backend = Literal["auto", "triton", "torch"]

MAX_HEADS = 256
DISCRIMINATOR_TERMS = ("expert", "fake", "non_expert", "balance", "sparsity", "lcnn_real", "lcnn_fake", "load")
GENERATOR_TERMS = ("expert", "non_expert", "balance")


@dataclass(frozen=True)
class LossConfig:
    """Which adversarial loss to use, and the weight of each term. docs/loss.md defines them."""

    kind: Kind = "bce"
    experts: int = 1
    """k: how many heads each sample trains as its experts."""
    alpha: float = 0.01
    """Weight of the non-experts' soft-label term."""
    tau: float = 1.0
    """Temperature of the softmax that gives each head's share."""
    beta_d: float = 0.5
    """Weight of the discriminator's balance term."""
    beta_g: float = 1.0
    """Weight of the generator's balance term."""
    gamma: float = 0.0
    """Weight of the L1 term on the real rows' outputs."""
    lcnn_real: float = 0.0
    """Weight of the real rows' squared logits."""
    lcnn_fake: float = 0.0
    """Weight of the fake rows' squared logits."""
    reduction: Reduction = "mean"
    beta_load: float = 0.5
    """Weight of the discriminator's load term, which keeps every head in use. 0 gives the paper's loss."""
    own: float = 0.8
    """With `fake_labels`: the share of a fake's weight that goes to its own expert. The rest goes to all heads."""

    def __post_init__(self) -> None:
        if self.kind not in get_args(Kind):
            raise unknown_kind(self.kind)
        if self.reduction not in get_args(Reduction):
            raise ValueError(f"reduction must be one of {', '.join(get_args(Reduction))}; got {self.reduction!r}")
        check_count("experts", self.experts, MAX_HEADS)
        object.__setattr__(self, "experts", int(self.experts))
        for name in ("alpha", "tau", "beta_d", "beta_g", "gamma", "lcnn_real", "lcnn_fake", "beta_load"):
            value = getattr(self, name)
            if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
                raise ValueError(f"{name} must be a finite number that is not negative; got {value!r}")
            object.__setattr__(self, name, float(value))
        if self.tau == 0:
            raise ValueError("tau must be above 0")
        if not isinstance(self.own, Real) or not 0 <= self.own <= 1:
            raise ValueError(f"own must be a number from 0 to 1; got {self.own!r}")
        object.__setattr__(self, "own", float(self.own))


def unknown_kind(kind: object) -> ValueError:
    """The error to raise for a loss kind that is not listed."""
    return ValueError(f"kind must be one of {', '.join(get_args(Kind))}; got {kind!r}")


def check_count(name: str, value: object, most: float = math.inf) -> None:
    """Raise a ValueError unless `value` is a whole number from 1 to `most`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= most:
        allowed = "of at least 1" if most == math.inf else f"from 1 to {most}"
        raise ValueError(f"{name} must be a whole number {allowed}; got {value!r}")
