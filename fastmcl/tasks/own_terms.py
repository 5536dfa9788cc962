"""Loss terms that a setting adds to either side's loss: `generator.terms.NAME = WEIGHT`."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from fastmcl.config import Config
from fastmcl.engine.recipe import Statistics
from fastmcl.errors import UserError
from fastmcl.registry import Registry
from fastmcl.tasks.critic import Maps


class TermInputs:
    """What a term may look at. Samples are as the networks see them: NCHW images in [-1, 1], or standard points."""

    def __init__(
        self,
        step: Tensor,
        real: Tensor,
        fake: Tensor,
        condition: Tensor | None,
        fake_features: Maps,
        real_features: Maps | Callable[[], Maps],
        fake_backbone: Sequence[Tensor] = (),
        real_backbone: Sequence[Tensor] = (),
    ) -> None:
        self.step = step
        """The steps done so far, as an int64 tensor on the device."""
        self.real, self.fake = real, fake
        self.condition = condition
        """What the generator was given beside its noise: classes, heads, captions' embeddings or images."""
        self.fake_features = fake_features
        """The critic's feature maps, on which its heads sit."""
        self._real_features = real_features
        self.fake_backbone, self.real_backbone = list(fake_backbone), list(real_backbone)
        """With paired images and a `critic.backbone`, that frozen network's maps."""

    @property
    def real_features(self) -> Maps:
        """In the generator's phase they cost a pass of the critic, so they are made only for a term that asks."""
        if not isinstance(self._real_features, list):
            self._real_features = self._real_features()
        return self._real_features


Term = Callable[[TermInputs], Tensor]
Function = TypeVar("Function", bound=Term)
TERMS: Registry[Term] = Registry("term", "fastmcl.tasks")


def register_term(name: str) -> Callable[[Function], Function]:
    """Decorate a function from `TermInputs` to one number. `generator.terms.NAME = WEIGHT` then adds it to the loss.

    So does `discriminator.terms.NAME`. It is compiled and captured with the step, so it must not read a tensor's value.
    """
    if not isinstance(name, str) or not (name.isidentifier() and name.isascii()):
        raise UserError('register_term needs a name of letters, digits and underscores, as in register_term("edges")')

    def register(function: Function) -> Function:
        TERMS.add(name, function, getattr(function, "__module__", None) or "")
        return function

    return register


class OwnTerms:
    """One side's. It is false if there are none."""

    def __init__(self, config: Config, side: str) -> None:
        self._side = side
        self._weights = {name: weight for name, weight in sorted(getattr(config, side).terms.items()) if weight}
        self._functions = {name: TERMS.get(name, f"a name in {side}.terms") for name in self._weights}

    def __bool__(self) -> bool:
        return len(self._weights) > 0

    def added_to(self, loss: Tensor, shown: Mapping[str, Tensor], inputs: TermInputs) -> tuple[Tensor, Statistics]:
        """The loss with the weighted terms, and the statistics with the unweighted ones."""
        values = {}
        for name, function in self._functions.items():
            setting, value = f"{self._side}.terms.{name}", function(inputs)
            if name in shown or name == "loss":
                raise UserError(f"{setting}: the log has a {name} already, so give the term another name")
            if not isinstance(value, Tensor) or value.ndim != 0:
                found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
                raise UserError(f"{setting} must return a tensor of one number, such as a mean; got {found}")
            if torch.is_grad_enabled() and not value.requires_grad:
                source = "fake or fake_features" if self._side == "generator" else "real_features or fake_features"
                raise UserError(f"{setting} has no gradient for the {self._side}; compute it from {source}")
            values[name] = value.float()
            loss = loss + self._weights[name] * values[name]
        return loss, {**shown, **values}


def check_terms(config: Config) -> None:
    """Only training needs them to be registered."""
    for side in ("generator", "discriminator"):
        OwnTerms(config, side)
