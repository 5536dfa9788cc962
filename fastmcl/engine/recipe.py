"""What a recipe declares, and all that the engine knows about a model."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from fastmcl.engine.orthogonal import Layers

Statistics = dict[str, Tensor]
"""A scalar is logged as its mean, and a vector of counts as shares."""


class Adam(NamedTuple):
    lr: float
    betas: tuple[float, float]
    weight_decay: float = 0.0
    clip_norm: float = 0.0
    """The largest norm of the gradient, over the networks of a phase that have this same limit; 0 never clips."""
    schedule: Callable[[Tensor], Tensor] | None = None
    """The step, a tensor on the device, to the fp32 multiple of `lr` that it uses."""
    orthogonalise: Layers = "none"
    """The layers whose gradients are orthogonalised first."""
    orthogonal_decay: float = 0.0
    """Weight decay for those layers, as a multiple of `lr`."""


class Staged(Protocol):
    def stage(self, step: int) -> None:
        """The host's part in getting a step's data. It queues copies and never waits for the device."""


@dataclass(frozen=True)
class Phase:
    name: str
    updates: tuple[str, ...]
    """The networks that this phase trains. The others are frozen while it runs."""
    draw: Callable[[Tensor], list[Tensor]]
    """The step, a tensor on the device, to this rank's data and noise. Each has the batch as its first axis."""
    loss: Callable[..., tuple[Tensor, Statistics]]
    """The step and what was drawn, to the loss and the statistics to log. It must not read a tensor's value."""
    period: int = 1
    """Run on every so-manyth step."""
    compilable: bool = True
    """False leaves the loss to eager PyTorch."""
    second_order: bool = False
    """True for a loss with a gradient inside it. It is traced together with its backward pass, and then compiled."""
    reuses: bool = False
    """Whether the output of the recipe's shared pass comes before what is drawn."""


@dataclass(frozen=True)
class SharedPass:
    """A network's forward pass that is made once, at the start of a step, for several phases.

    Of those, only the last may train the network, and no phase before it.
    """

    network: str
    draw: Callable[[Tensor], list[Tensor]]
    forward: Callable[..., Tensor | list[Tensor]]
    """From what was drawn."""


def passes(inputs: list[Tensor], count: int) -> list[tuple[Tensor, ...]]:
    """The inputs of each pass of gradient accumulation."""
    if count == 1:
        return [tuple(inputs)]  # A chunk of a shared pass's output would cost a copy in the backward pass.
    return list(zip(*(x.chunk(count) for x in inputs), strict=True))


def unfreeze_only(parameters: Mapping[str, list[nn.Parameter]], networks: tuple[str, ...]) -> None:
    """`parameters` holds each network's trained ones, by its name."""
    for name, trained in parameters.items():
        for parameter in trained:
            parameter.requires_grad_(name in networks)


@dataclass(frozen=True)
class Recipe:
    networks: dict[str, nn.Module]
    optimizers: dict[str, Adam]
    """By the name of the network that each trains."""
    phases: list[Phase]
    batches: Staged
    averaged: dict[str, float] = field(default_factory=dict)
    """The networks that get a moving average, with its decay."""
    shared: SharedPass | None = None
    average_ramp: int = 9
    """Until it reaches its decay's, an average's window is the steps so far divided by this."""
    schedule_steps: Tensor | None = None
    """The schedules' length. On the device, it can be set after the step has been compiled and timed."""

    @property
    def cycle(self) -> int:
        """After this many steps the phases repeat."""
        return math.lcm(*(phase.period for phase in self.phases))

    def inputs(self, phase: Phase, step: Tensor, shared_output: Tensor | list[Tensor] | None) -> list[Tensor]:
        """What the phase's loss takes after the step."""
        if not phase.reuses:
            return phase.draw(step)
        assert self.shared is not None and shared_output is not None
        outputs = [shared_output] if isinstance(shared_output, Tensor) else shared_output
        return [*(x if self.shared.network in phase.updates else x.detach() for x in outputs), *phase.draw(step)]

    def due(self, step: int) -> tuple[Phase, ...]:
        return tuple(phase for phase in self.phases if step % phase.period == 0)

    def kinds_of_step(self) -> list[tuple[Phase, ...]]:
        """The first has every phase."""
        return list(dict.fromkeys(map(self.due, range(self.cycle))))
