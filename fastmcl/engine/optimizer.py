"""What happens to a phase's gradients and learning rates between the backward pass and Adam."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastmcl.engine.orthogonal import is_orthogonalised
from fastmcl.engine.recipe import Adam


def parameter_group(parameters: list[torch.nn.Parameter], adam: Adam, device: torch.device) -> dict[str, Any]:
    """A scheduled rate is a tensor on the device, so that a CUDA graph sees it change."""
    lr = adam.lr if adam.schedule is None else torch.tensor(adam.lr, device=device)
    return {"params": parameters, "lr": lr, "betas": adam.betas, "weight_decay": adam.weight_decay, "settings": adam}


def orthogonalise_gradients(
    optimizer: torch.optim.Optimizer, precision: str, transform: Callable[..., list[Tensor]]
) -> None:
    """`transform` is `orthogonalised`, compiled or not."""
    for group in optimizer.param_groups:
        adam = group["settings"]
        if weights := [p for p in group["params"] if p.grad is not None and is_orthogonalised(p, adam.orthogonalise)]:
            gradients = [p.grad for p in weights]
            evened = transform(gradients, [p.detach() for p in weights], adam.orthogonal_decay, precision)
            torch._foreach_copy_(gradients, evened)


def clip_and_schedule(optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler, step: Tensor) -> None:
    # Networks with the same limit share one norm, even where a lazy regulariser has given them different rates.
    by_limit: dict[float, list[Tensor]] = {}
    for group in optimizer.param_groups:
        adam = group["settings"]
        if adam.clip_norm:
            by_limit.setdefault(adam.clip_norm, []).extend(group["params"])
        if adam.schedule is not None:
            torch.mul(adam.schedule(step), adam.lr, out=group["lr"])
    if by_limit:
        scaler.unscale_(optimizer)
    for limit, parameters in by_limit.items():
        torch.nn.utils.clip_grad_norm_(parameters, limit)
