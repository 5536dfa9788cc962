"""What our own autograd functions do around their arithmetic, as PyTorch's layers would."""

import torch
from torch import Tensor


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def autocast(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    device = x.device.type
    if not torch.is_autocast_enabled(device) or x.dtype == torch.float64:
        return x, weight
    return x.to(torch.get_autocast_dtype(device)), weight.to(torch.get_autocast_dtype(device))


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias.to(y.dtype)[:, None, None]


def refuse_second_derivative(layer: str) -> None:
    """Call it from a backward pass."""
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError(f"the Triton {layer} has no second derivative; mark the Phase as second_order")
