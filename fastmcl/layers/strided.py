"""4×4 convolutions of stride 2 and padding 1, by Triton kernels wherever cuDNN is slow. torch is the reference."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

from fastmcl.device import as_current
from fastmcl.layers.operands import autocast, channels_last, refuse_second_derivative, with_bias

IMAGE_CHANNELS = 4


def _empty(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


def _empty_large(small: Tensor, weight: Tensor) -> Tensor:
    return _empty(small, small.shape[0], weight.shape[1], 2 * small.shape[2], 2 * small.shape[3])


def _empty_small(image: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return _empty(image, image.shape[0], weight.shape[0], image.shape[2] // 2, image.shape[3] // 2)


@torch.library.custom_op("fastmcl::double", mutates_args=())
def double_op(small: Tensor, weight: Tensor) -> Tensor:
    from fastmcl_kernels.strided import launch_double

    large = _empty_large(small, weight)
    with as_current(small.device):
        launch_double(channels_last(small), channels_last(weight), large)
    return large


@torch.library.custom_op("fastmcl::halve_image", mutates_args=())
def halve_image_op(image: Tensor, weight: Tensor, bias: Tensor | None, negative_slope: float) -> Tensor:
    from fastmcl_kernels.strided import launch_halve

    small = _empty_small(image, weight)
    with as_current(image.device):
        launch_halve(channels_last(image), channels_last(weight), bias, small, negative_slope)
    return small


@torch.library.custom_op("fastmcl::image_gradient", mutates_args=())
def image_gradient_op(image: Tensor, small: Tensor) -> Tensor:
    from fastmcl_kernels.strided import launch_image_gradient

    with as_current(image.device):
        return launch_image_gradient(channels_last(image), channels_last(small))


double_op.register_fake(_empty_large)
halve_image_op.register_fake(_empty_small)
image_gradient_op.register_fake(lambda image, small: _empty(small, small.shape[1], image.shape[1], 4, 4))


def _is_image(large: Tensor) -> bool:
    return large.shape[1] <= IMAGE_CHANNELS


def _halve(large: Tensor, weight: Tensor, bias: Tensor | None = None, negative_slope: float = 1.0) -> Tensor:
    """Only an image takes a bias and a slope."""
    return (
        halve_image_op(large, weight, bias, negative_slope) if _is_image(large) else conv2d(large, weight, None, 2, 1)
    )


def _weight_gradient(large: Tensor, small: Tensor, weight: Tensor) -> Tensor:
    if _is_image(large):
        return image_gradient_op(large, small)
    geometry, only_weight = ([2, 2], [1, 1], [1, 1], False, [0, 0], 1), [False, True, False]
    return torch.ops.aten.convolution_backward(small, large, weight, None, *geometry, only_weight)[1]


class _Halving(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, large: Tensor, weight: Tensor, bias: Tensor | None, negative_slope: float) -> Tensor:
        small = _halve(large, weight, bias, negative_slope)
        ctx.save_for_backward(large, weight, None if negative_slope == 1 else small)
        ctx.negative_slope = negative_slope
        return small

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("convolution")
        (large, weight, activated), needed = ctx.saved_tensors, ctx.needs_input_grad
        if activated is not None:
            grad = torch.where(activated > 0, grad, grad * ctx.negative_slope)
        grad = channels_last(grad)
        return (
            double_op(grad, weight) if needed[0] else None,
            _weight_gradient(large, grad, weight) if needed[1] else None,
            grad.sum((0, 2, 3), dtype=torch.float32) if needed[2] else None,
            None,
        )


class _Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, small: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(small, weight)
        return double_op(small, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("convolution")
        (small, weight), needed, grad = ctx.saved_tensors, ctx.needs_input_grad, channels_last(grad)
        with torch.autocast(grad.device.type, enabled=False):
            grad_small = _halve(grad, weight) if needed[0] else None
        return grad_small, _weight_gradient(grad, small, weight) if needed[1] else None


def _operands(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    x, weight = autocast(x, weight)
    return channels_last(x.to(weight.dtype)), channels_last(weight)


def is_strided(layer: nn.Module, x: Tensor) -> bool:
    """Whether the layer halves or doubles `x` exactly, as the kernels do."""
    if not isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) or layer.groups != 1 or any(layer.output_padding):
        return False
    geometry = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.padding_mode
    is_even = layer.transposed or x.shape[2] % 2 == x.shape[3] % 2 == 0
    return geometry == ((4, 4), (2, 2), (1, 1), (1, 1), "zeros") and is_even


def triton_doubled(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`conv_transpose2d(x, weight, bias, 2, 1)`."""
    return with_bias(_Doubling.apply(*_operands(x, weight)), bias)


def triton_halved(x: Tensor, weight: Tensor, bias: Tensor | None, negative_slope: float = 1.0) -> Tensor:
    """`leaky_relu(conv2d(x, weight, bias, 2, 1), negative_slope)`, for a slope that is not negative."""
    if _is_image(x):
        return _Halving.apply(*_operands(x, weight), bias, negative_slope)
    y = with_bias(_Halving.apply(*_operands(x, weight), None, 1.0), bias)
    return y if negative_slope == 1 else nn.functional.leaky_relu(y, negative_slope)
