"""Convolutions whose second derivative is made of ordinary convolutions.

PyTorch's own uses the whole image as a filter, for which cuDNN has no fast kernel. Here the input's gradient is the
transposed convolution, so a gradient penalty's backward pass needs only first derivatives.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastmcl.layers.operands import autocast, with_bias


class Geometry(NamedTuple):
    """The arguments of `aten.convolution` that follow the tensors."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    def adjoint(self, x: Tensor, weight: Tensor) -> "Geometry":
        """The geometry that takes the output's gradient to that of `x`."""
        if self.transposed:
            return self._replace(transposed=False, output_padding=[0, 0])
        axes = zip(x.shape[2:], weight.shape[2:], self.stride, self.padding, self.dilation, strict=True)
        unread = [(side + 2 * pad - dilation * (taps - 1) - 1) % stride for side, taps, stride, pad, dilation in axes]
        return self._replace(transposed=True, output_padding=unread)


Method = Callable[[Tensor, Tensor, Geometry], Tensor]


def directly(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    return torch.convolution(x, weight, None, *geometry)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, geometry: Geometry, method: Method) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry, ctx.method = geometry, method
        return method(x, weight, geometry)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), geometry = ctx.saved_tensors, ctx.geometry
        grad_x = grad_weight = None
        with torch.autocast(x.device.type, enabled=False):
            if ctx.needs_input_grad[0]:
                # The slice drops what a dilated transposed convolution's output padding would add.
                grad_x = ctx.method(grad, weight, geometry.adjoint(x, weight))
                grad_x = grad_x if grad_x.shape == x.shape else grad_x[..., : x.shape[2], : x.shape[3]]
            if ctx.needs_input_grad[1]:
                only_weight = [False, True, False]
                grad_weight = torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, only_weight)[1]
        return grad_x, grad_weight, None, None


def _pair(value: int | Sequence[int]) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * 2 if len(values) == 1 else values


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, method: Method = directly) -> Tensor:
    """`method` computes the output, and from the adjoint geometry the input's gradient."""
    return with_bias(_Convolution.apply(*autocast(x, weight), geometry, method), bias)


def _conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    if isinstance(padding, str) or input.ndim != 4:
        return torch.conv2d(input, weight, bias, stride, padding, dilation, groups)
    geometry = Geometry(_pair(stride), _pair(padding), _pair(dilation), False, [0, 0], groups)
    return convolve(input, weight, bias, geometry)


def _conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    if input.ndim != 4:
        return torch.conv_transpose2d(input, weight, bias, stride, padding, output_padding, groups, dilation)
    geometry = Geometry(_pair(stride), _pair(padding), _pair(dilation), True, _pair(output_padding), groups)
    return convolve(input, weight, bias, geometry)


_REPLACEMENTS: dict[Any, Callable[..., Tensor]] = {torch.conv2d: _conv2d, torch.conv_transpose2d: _conv_transpose2d}


class TwiceDifferentiableConvolutions(TorchFunctionMode):
    """Inside this context, any network's 2-D convolutions are replaced. Their values and derivatives are the same."""

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if torch.is_grad_enabled():
            function = _REPLACEMENTS.get(function, function)
        return function(*args, **kwargs or {})
