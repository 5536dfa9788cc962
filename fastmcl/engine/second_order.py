"""Compiling a loss that has a gradient inside it, such as R1.

torch.compile has no second derivative. So the loss and its own backward pass are traced together, down to plain
operators, and that one graph, which needs no autograd, is compiled.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastmcl.engine.failures import blaming_fairly

Loss = Callable[..., tuple[Tensor, dict[str, Tensor]]]


class _Deliver(torch.autograd.Function):
    """Hands finished gradients to autograd, so that they accumulate, and reach DDP, as any others do."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor | None], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return parameters[0].new_empty(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = tuple(ctx.gradients)
        ctx.gradients.clear()  # Autograd copies a gradient that anything else still holds.
        return None, *gradients


class TracedLoss:
    def __init__(self, loss: Loss, parameters: list[nn.Parameter], compile: Callable[[Any], Any]) -> None:
        self._loss, self._parameters, self._compile = loss, parameters, compile
        self._compiled: Any = None

    def __call__(self, upstream: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return a scalar whose `backward` leaves the gradients of `upstream` times the loss, the loss, and its terms.

        The first call also runs the loss once to trace it, which moves any buffers that it updates.
        """
        if self._compiled is None:
            self._compiled = self._compile(self._trace(upstream, *inputs))
        with torch.no_grad(), torch.autocast(upstream.device.type, enabled=False):  # The trace holds the casts.
            loss, statistics, gradients = self._compiled(upstream, *inputs)
        return _Deliver.apply(gradients, *self._parameters), loss, statistics

    def _with_gradients(self, upstream: Tensor, *inputs: Tensor) -> tuple[Any, ...]:
        loss, statistics = self._loss(*inputs)
        with torch.autocast(upstream.device.type, enabled=False):
            found = torch.autograd.grad(loss, self._parameters, upstream, allow_unused=True)
        pairs = zip(self._parameters, found, strict=True)
        gradients = [None if g is None else torch.empty_like(p).copy_(g) for p, g in pairs]  # In the weights' layout.
        return loss, statistics, gradients

    def _trace(self, *inputs: Tensor) -> torch.fx.GraphModule:
        from torch.fx.experimental.proxy_tensor import make_fx

        trace = make_fx(lambda *tensors: self._with_gradients(*tensors))
        traced = blaming_fairly(trace, self._with_gradients)(*inputs)
        for node in traced.graph.nodes:
            # The compiler chooses its own layouts, which a view would forbid.
            if node.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
                node.target = torch.ops.aten.reshape.default
        traced.recompile()
        return traced
