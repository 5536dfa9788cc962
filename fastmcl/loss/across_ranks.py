"""What the loss exchanges between ranks."""

import math
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


class _GlobalShare(torch.autograd.Function):
    """The value is the global log share. The gradient is this rank's part of it, times the rank count."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, gathered: Tensor) -> Tensor:
        log_share = gathered.logsumexp(dim=0) - math.log(gathered.shape[0])
        ctx.save_for_backward((local - log_share).exp())
        return log_share

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError("the loss has no second derivative across ranks; use MCLHead.score for a penalty")
        return grad * ctx.saved_tensors[0], None


def _gather(local: Tensor, group: dist.ProcessGroup) -> Tensor:
    gathered = [torch.empty_like(local) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, local, group=group)
    return torch.stack(gathered)


def global_log_share(local: Tensor, group: dist.ProcessGroup) -> Tensor:
    """The log share over every rank's rows, such that the ranks' mean gradient is the whole batch's."""
    return _GlobalShare.apply(local, _gather(local.detach(), group))


def global_log_share_and_counts(local: Tensor, counts: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Tensor]:
    """`global_log_share`, and the counts over every rank's rows as floats, from one collective."""
    log_shares, all_counts = _gather(torch.stack([local.detach(), counts.to(local.dtype)]), group).unbind(dim=1)
    return _GlobalShare.apply(local, log_shares), all_counts.sum(dim=0)


class Replica:
    """Keeps one module's parameters equal on every rank, whether or not DDP wraps it."""

    def __init__(self) -> None:
        self.broadcast_done = False
        self.averaged: list[nn.Parameter] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Replica, ()  # A copy of the module has new parameters, with no hooks.

    def broadcast_once(self, module: nn.Module, group: dist.ProcessGroup) -> None:
        """Give every rank the parameters and buffers of rank 0, unless that has been done."""
        if not self.broadcast_done:
            torch.compiler.disable(self._broadcast)(module, group)

    def average_gradients(self, module: nn.Module, group: dist.ProcessGroup) -> None:
        """Hook the parameters themselves, so that a penalty through `score` is averaged as well as the loss."""
        for parameter in module.parameters():
            if parameter.requires_grad and not any(parameter is hooked for hooked in self.averaged):
                torch.compiler.disable(self._hook)(module, parameter, group)

    def _broadcast(self, module: nn.Module, group: dist.ProcessGroup) -> None:
        for tensor in (*module.parameters(), *module.buffers()):
            received = tensor.detach().clone(memory_format=torch.contiguous_format)
            dist.broadcast(received, group_src=0, group=group)
            tensor.data.copy_(received)  # Through .data, so that a graph built before this call can still run.
        self.broadcast_done = True

    def _hook(self, module: nn.Module, parameter: nn.Parameter, group: dist.ProcessGroup) -> None:
        # Held strongly, a destroyed group would keep its threads, which can abort the process as it exits.
        held = weakref.ref(group)

        def average(grad: Tensor | None) -> Tensor | None:
            if grad is None or not module.training:
                return grad
            if (alive := held()) is None:
                raise RuntimeError("the process group over which this head averages its gradients has been destroyed")
            mean = (grad.detach() / dist.get_world_size(alive)).contiguous()
            dist.all_reduce(mean, group=alive)
            return mean

        parameter.register_hook(average)
        self.averaged.append(parameter)
